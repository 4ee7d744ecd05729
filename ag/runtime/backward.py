"""Plans a backward pass: which rows need a gradient, where each lies, and the order of the kernels.

Each pass takes time in proportion to the rows that it covers, however long the tape is.
"""

from ag.native.jit.builtin import IntegerMatrix, Integers, holding_the_gil
from ag.native.jit.intrinsics import Pointer, data_of, words
from ag.native.memory import ALIGNMENT
from ag.runtime.layout import (
    ABSENT,
    BACKWARD,
    COUNT,
    DIFFERENTIABLE,
    GRAD,
    HAS_NO_NODE,
    KERNEL,
    KIND,
    LAST_BIT,
    LOOKUP,
    MARK,
    NBYTES,
    OPERANDS,
    PLAN,
    ROW,
    SETS,
    STATE,
    UNSET,
    VARIABLE,
)

WANTED = -1  # In GRAD: the row needs a gradient and has no place for it yet.
NONE = -1  # As a row's batch or signature, and as the end of a list of rows.
SIZES = 1024  # Only places of fewer than so many units of ALIGNMENT are used again.


def plan_field(rows: Pointer, i: int, field: int) -> int:
    return words(rows[i * ROW + PLAN])[field]


def carries_gradient(rows: Pointer, i: int, k: int) -> bool:
    return plan_field(rows, i, DIFFERENTIABLE) >> min(k, LAST_BIT) & 1 == 1


@holding_the_gil
def reach(
    rows_at: int, operand_list: int, root: int, floor: int, mark: int, order: Integers, ends: Integers
) -> tuple[int, int]:
    """Lists in `order` the rows that a gradient can reach, last first, and in `ends` those that can keep one.

    Before `floor` only leaves count; they come at the end of `order`. Returns the lengths of both lists.
    """
    rows, operands = words(rows_at), words(operand_list)
    reached = kept = early = 0
    rows[root * ROW + MARK], rows[root * ROW + GRAD] = mark, 0
    for i in range(root, floor - 1, -1):
        if rows[i * ROW + MARK] != mark:
            continue
        order[reached] = i
        reached += 1
        for k in range(plan_field(rows, i, COUNT)):
            j = operands[rows[i * ROW + OPERANDS] + k]
            if j == ABSENT or rows[j * ROW + MARK] == mark:
                continue
            rows[j * ROW + GRAD] = 0
            if carries_gradient(rows, i, k):
                rows[j * ROW + MARK] = mark
                if j < floor and plan_field(rows, j, KIND) >= VARIABLE:
                    ends[early] = j
                    early += 1
    for k in range(early):
        order[reached + k] = ends[k]
    reached += early
    for k in range(reached):
        if plan_field(rows, order[k], KIND) >= LOOKUP:
            ends[kept] = order[k]
            kept += 1
    return reached, kept


def spread_need(rows: Pointer, operands: Pointer, order: Integers) -> None:
    for n in range(len(order) - 1, -1, -1):
        i = order[n]
        for k in range(plan_field(rows, i, COUNT)):
            if (
                carries_gradient(rows, i, k)
                and rows[operands[rows[i * ROW + OPERANDS] + k] * ROW + GRAD] != 0
            ):
                rows[i * ROW + GRAD] = WANTED


def room_of(rows: Pointer, i: int) -> int:
    return max((plan_field(rows, i, NBYTES) + ALIGNMENT - 1) & -ALIGNMENT, ALIGNMENT)


def _free(rows: Pointer, i: int, first_free: Pointer, next_free: Pointer, sizes: int) -> None:
    """Nobody can read the gradient of a row without a node, so its place joins the free list of its size."""
    size = room_of(rows, i) // ALIGNMENT
    if size < sizes and plan_field(rows, i, KIND) == KERNEL and rows[i * ROW + STATE] == HAS_NO_NODE:
        next_free[i], first_free[size] = first_free[size], i


def _place(rows: Pointer, i: int, first_free: Pointer, next_free: Pointer, sizes: int, nbytes: int) -> int:
    """Gives row i's gradient an offset. Takes and returns the number of bytes that are in use."""
    size = room_of(rows, i) // ALIGNMENT
    if size >= sizes or first_free[size] == NONE:
        rows[i * ROW + GRAD] = nbytes
        return nbytes + size * ALIGNMENT
    rows[i * ROW + GRAD] = rows[first_free[size] * ROW + GRAD]
    first_free[size] = next_free[first_free[size]]
    return nbytes


@holding_the_gil
def lay_out(
    rows_at: int, operand_list: int, order: Integers, clear: int, schedule: IntegerMatrix, batch_of: Integers,
    members: Integers, found: IntegerMatrix, first_free: Integers, next_free: Integers,
) -> tuple[int, int, int]:  # fmt: skip
    """Given the ends that are WANTED, writes the schedule, and in GRAD an offset for each gradient.

    Returns the lengths of `schedule` and `found`, and the number of bytes that the offsets need.

    The last five arrays are empty unless the graph is batched. `batch_of` has each row's batch, or NONE. The members
    of a batch share one instruction, which the caller writes: `found` gets the batch's number, the position of that
    instruction, and where its rows end in `members`. The free lists keep most of such a pass in the cache.
    """
    rows, operands = words(rows_at), words(operand_list)
    first, following, sizes = data_of(first_free), data_of(next_free), len(first_free)
    spread_need(rows, operands, order)
    if rows[order[0] * ROW + GRAD] == 0:
        return 0, 0, 0
    # The first offset is not 0, which means that there is no gradient.
    nbytes = _place(rows, order[0], first, following, sizes, ALIGNMENT)
    steps = count = listed = freed = 0
    for n in range(len(order)):
        i = order[n]
        batch = batch_of[i] if len(batch_of) else NONE
        if rows[i * ROW + GRAD] != 0 and plan_field(rows, i, KIND) < VARIABLE:
            rows[i * ROW + UNSET] = 0
            # A batch only adds to the gradients of its members' operands, so those must be cleared.
            sets = plan_field(rows, i, SETS) if batch == NONE else 0
            for k in range(plan_field(rows, i, COUNT)):
                j = operands[rows[i * ROW + OPERANDS] + k]
                if rows[j * ROW + GRAD] != WANTED or not carries_gradient(rows, i, k):
                    continue
                nbytes = _place(rows, j, first, following, sizes, nbytes)
                if sets >> min(k, LAST_BIT) & 1:
                    rows[i * ROW + UNSET] |= 1 << k
                else:
                    schedule[steps, 0], schedule[steps, 1] = clear, j
                    steps += 1
            if batch == NONE:
                schedule[steps, 0], schedule[steps, 1] = plan_field(rows, i, BACKWARD), i
                steps += 1
                _free(rows, i, first, following, sizes)
            else:
                members[listed] = i
                listed += 1
        if freed < listed and (n + 1 == len(order) or batch_of[order[n + 1]] != batch):
            found[count, 0], found[count, 1], found[count, 2] = batch, steps, listed
            count, steps = count + 1, steps + 1
            for k in range(freed, listed):
                _free(rows, members[k], first, following, sizes)
            freed = listed
    return steps, count, nbytes


@holding_the_gil
def relocate(rows_at: int, order: Integers, base: int) -> None:
    """Turns the offsets of `lay_out` into addresses."""
    rows = words(rows_at)
    for i in order:
        if rows[i * ROW + GRAD] != 0:
            rows[i * ROW + GRAD] += base
