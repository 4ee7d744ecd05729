"""Plans a backward pass: which rows need a gradient, where each lies, and the order of the kernels.

Each pass takes time in proportion to the rows that it covers, however long the tape is.
"""

from typing import Any

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import words
from ag.native.memory import ALIGNMENT
from ag.native.structs import Struct
from ag.runtime.layout import (
    ABSENT,
    KERNEL,
    LAST_BIT,
    LOOKUP,
    VARIABLE,
    Instruction,
    Row,
)

WANTED = -1  # In `Row.grad`: the row needs a gradient and has no place for it yet.
NONE = -1  # As a row's batch or signature, and as the end of a list of rows.
SIZES = 1024  # Only places of fewer than so many units of ALIGNMENT are used again.
_EMPTY = np.empty(0, np.int64)
NO_BATCHES: Any = _EMPTY, _EMPTY, 0, _EMPTY, _EMPTY  # The last arguments of `lay_out`.


class FoundBatch(Struct):
    """The members of a batch that get a gradient."""

    number: int
    position: int  # Of its instruction in the schedule.
    end: int  # Where its rows end in the list of all members.


def carries_gradient(rows: Row, i: int, k: int) -> bool:
    return rows[i].plan.differentiable >> min(k, LAST_BIT) & 1 == 1


@holding_the_gil
def reach(
    rows: Row, operand_list: int, root: int, floor: int, mark: int, order: Integers, ends: Integers
) -> tuple[int, int]:
    """Lists in `order` the rows that a gradient can reach, last first, and in `ends` those that can keep one.

    Before `floor` only leaves count; they come at the end of `order`. Returns the lengths of both lists.
    """
    operands = words(operand_list)
    reached = kept = early = 0
    rows[root].last_pass, rows[root].grad = mark, 0
    for i in range(root, floor - 1, -1):
        if rows[i].last_pass != mark:
            continue
        order[reached] = i
        reached += 1
        for k in range(rows[i].plan.operand_count):
            j = operands[rows[i].first_operand + k]
            if j == ABSENT or rows[j].last_pass == mark:
                continue
            rows[j].grad = 0
            if carries_gradient(rows, i, k):
                rows[j].last_pass = mark
                if j < floor and rows[j].plan.kind >= VARIABLE:
                    ends[early] = j
                    early += 1
    for k in range(early):
        order[reached + k] = ends[k]
    reached += early
    for k in range(reached):
        if rows[order[k]].plan.kind >= LOOKUP:
            ends[kept] = order[k]
            kept += 1
    return reached, kept


def _spread_need(rows: Row, operands: Integers, order: Integers) -> None:
    for n in range(len(order) - 1, -1, -1):
        i = order[n]
        for k in range(rows[i].plan.operand_count):
            if carries_gradient(rows, i, k) and rows[operands[rows[i].first_operand + k]].grad != 0:
                rows[i].grad = WANTED


def room_of(rows: Row, i: int) -> int:
    return max((rows[i].plan.nbytes + ALIGNMENT - 1) & -ALIGNMENT, ALIGNMENT)


def _free(rows: Row, i: int, first_free: Integers, next_free: Integers) -> None:
    """Nobody can read the gradient of a row without a node, so its place joins the free list of its size."""
    size = room_of(rows, i) // ALIGNMENT
    if size < len(first_free) and rows[i].plan.kind == KERNEL and rows[i].has_no_node:
        next_free[i], first_free[size] = first_free[size], i


def _place(rows: Row, i: int, first_free: Integers, next_free: Integers, nbytes: int) -> int:
    """Gives row i's gradient an offset. Takes and returns the number of bytes that are in use."""
    size = room_of(rows, i) // ALIGNMENT
    if size >= len(first_free) or first_free[size] == NONE:
        rows[i].grad = nbytes
        return nbytes + size * ALIGNMENT
    rows[i].grad = rows[first_free[size]].grad
    first_free[size] = next_free[first_free[size]]
    return nbytes


def lay_out(
    rows: Row, operands: Integers, order: Integers, clear: int, schedule: Instruction, batch_of: Integers,
    members: Integers, found: FoundBatch, first_free: Integers, next_free: Integers,
) -> tuple[int, int, int]:  # fmt: skip
    """Given the ends that are WANTED, writes the schedule, and in `grad` an offset for each gradient.

    Returns the lengths of `schedule` and `found`, and the number of bytes that the offsets need.

    The last five arguments are `NO_BATCHES` unless the graph is batched. `batch_of` has each row's batch, or NONE.
    The members of a batch share one instruction, which the caller writes: `found` says where, and which of `members`
    they are. The free lists keep most of such a pass in the cache.
    """
    _spread_need(rows, operands, order)
    if rows[order[0]].grad == 0:
        return 0, 0, 0
    # The first offset is not 0, which means that there is no gradient.
    nbytes = _place(rows, order[0], first_free, next_free, ALIGNMENT)
    steps = count = listed = freed = 0
    for n in range(len(order)):
        i = order[n]
        batch = batch_of[i] if len(batch_of) else NONE
        if rows[i].grad != 0 and rows[i].plan.kind < VARIABLE:
            rows[i].unset = 0
            # A batch only adds to the gradients of its members' operands, so those must be cleared.
            sets = rows[i].plan.sets if batch == NONE else 0
            for k in range(rows[i].plan.operand_count):
                j = operands[rows[i].first_operand + k]
                if rows[j].grad != WANTED or not carries_gradient(rows, i, k):
                    continue
                nbytes = _place(rows, j, first_free, next_free, nbytes)
                if sets >> min(k, LAST_BIT) & 1:
                    rows[i].unset |= 1 << k
                else:
                    schedule[steps].kernel, schedule[steps].row = clear, j
                    steps += 1
            if batch == NONE:
                schedule[steps].kernel, schedule[steps].row = rows[i].plan.backward, i
                steps += 1
                _free(rows, i, first_free, next_free)
            else:
                members[listed] = i
                listed += 1
        if freed < listed and (n + 1 == len(order) or batch_of[order[n + 1]] != batch):
            found[count].number, found[count].position, found[count].end = batch, steps, listed
            count, steps = count + 1, steps + 1
            for k in range(freed, listed):
                _free(rows, members[k], first_free, next_free)
            freed = listed
    return steps, count, nbytes


# A graph lays out every pass anew, and needs the machine code. `compile` does it once, and runs it as Python.
lay_out_natively = holding_the_gil(lay_out)


@holding_the_gil
def relocate(rows: Row, order: Integers, base: int) -> None:
    """Turns the offsets of `lay_out` into addresses."""
    for i in order:
        if rows[i].grad != 0:
            rows[i].grad += base
