"""Lays out the backward pass of a batched graph, as `ag.runtime.backward.lay_out` does for any other.

The members of a batch get one instruction. And a gradient that nobody can read, since its row has no node, leaves its
place to the next of its size, which keeps most of a pass in the cache.
"""

from ag.batching.agenda import NONE
from ag.native.jit import hot
from ag.native.jit.builtin import IntegerMatrix, Integers, holding_the_gil
from ag.native.jit.intrinsics import Pointer, data_of, words
from ag.native.memory import ALIGNMENT
from ag.runtime.backward import WANTED, carries_gradient, plan_field, room_of, spread_need
from ag.runtime.layout import (
    BACKWARD,
    COUNT,
    GRAD,
    HAS_NO_NODE,
    KERNEL,
    KIND,
    LAST_BIT,
    OPERANDS,
    ROW,
    SETS,
    STATE,
    UNSET,
    VARIABLE,
)

SIZES = 1024  # Only places of fewer than so many units of ALIGNMENT are used again.


def _free(rows: Pointer, i: int, first_free: Pointer, next_free: Pointer) -> None:
    """Each size has a list of the rows whose gradients' places are free."""
    size = room_of(rows, i) // ALIGNMENT
    if plan_field(rows, i, KIND) == KERNEL and rows[i * ROW + STATE] == HAS_NO_NODE and size < SIZES:
        next_free[i], first_free[size] = first_free[size], i


def _allocate(rows: Pointer, i: int, first_free: Pointer, next_free: Pointer, nbytes: int) -> int:
    """Takes and returns the number of bytes that are in use."""
    size = room_of(rows, i) // ALIGNMENT
    if size >= SIZES or first_free[size] == NONE:
        rows[i * ROW + GRAD] = nbytes
        return nbytes + size * ALIGNMENT
    rows[i * ROW + GRAD] = rows[first_free[size] * ROW + GRAD]
    first_free[size] = next_free[first_free[size]]
    return nbytes


@holding_the_gil
@hot
def lay_out(
    rows_at: int, operand_list: int, order: Integers, clear: int, batch_of: Integers, first_free: Integers,
    next_free: Integers, schedule: IntegerMatrix, members: Integers, found: IntegerMatrix,
) -> tuple[int, int, int]:  # fmt: skip
    """`batch_of` has each row's batch, or NONE. Returns the lengths of `schedule` and `found`, and the bytes needed.

    For each batch, `found` gets its number, the position of its instruction, which is left for the caller to write,
    and where its rows end in `members`.
    """
    rows, operands = words(rows_at), words(operand_list)
    first, following = data_of(first_free), data_of(next_free)
    spread_need(rows, operands, order)
    if rows[order[0] * ROW + GRAD] == 0:
        return 0, 0, 0
    nbytes = _allocate(rows, order[0], first, following, ALIGNMENT)
    steps = count = listed = freed = 0
    for n in range(len(order)):
        i = order[n]
        if rows[i * ROW + GRAD] != 0 and plan_field(rows, i, KIND) < VARIABLE:
            rows[i * ROW + UNSET] = 0
            # A batch only adds to the gradients of its members' operands, so those must be cleared.
            sets = plan_field(rows, i, SETS) if batch_of[i] == NONE else 0
            for k in range(plan_field(rows, i, COUNT)):
                j = operands[rows[i * ROW + OPERANDS] + k]
                if rows[j * ROW + GRAD] != WANTED or not carries_gradient(rows, i, k):
                    continue
                nbytes = _allocate(rows, j, first, following, nbytes)
                if sets >> min(k, LAST_BIT) & 1:
                    rows[i * ROW + UNSET] |= 1 << k
                else:
                    schedule[steps, 0], schedule[steps, 1] = clear, j
                    steps += 1
            if batch_of[i] == NONE:
                schedule[steps, 0], schedule[steps, 1] = plan_field(rows, i, BACKWARD), i
                steps += 1
                _free(rows, i, first, following)
            else:
                members[listed] = i
                listed += 1
        if freed < listed and (n + 1 == len(order) or batch_of[order[n + 1]] != batch_of[i]):
            found[count, 0], found[count, 1], found[count, 2] = batch_of[i], steps, listed
            count, steps = count + 1, steps + 1
            for k in range(freed, listed):
                _free(rows, members[k], first, following)
            freed = listed
    return steps, count, nbytes
