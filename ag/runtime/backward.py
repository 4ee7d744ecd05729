"""Plans an eager graph's backward pass: which rows need a gradient, where each lies, and the order of the kernels.

Each pass takes time in proportion to the rows that it covers, however long the tape is.
"""

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import Pointer, words
from ag.native.memory import ALIGNMENT
from ag.runtime.layout import (
    ABSENT,
    BACKWARD,
    COUNT,
    DIFFERENTIABLE,
    GRAD,
    KIND,
    LAST_BIT,
    LOOKUP,
    MARK,
    NBYTES,
    OPERANDS,
    PLAN,
    ROW,
    SETS,
    UNSET,
    VARIABLE,
)

WANTED = -1  # In GRAD: the row needs a gradient and has no place for it yet.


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


@holding_the_gil
def lay_out(
    rows_at: int, operand_list: int, order: Integers, clear: int, schedule: Integers
) -> tuple[int, int]:
    """Given the ends that are WANTED, writes the schedule, and in GRAD an offset for each gradient.

    Returns the number of instructions, and of bytes that the offsets need.
    """
    rows, operands = words(rows_at), words(operand_list)
    spread_need(rows, operands, order)
    root = order[0]
    if rows[root * ROW + GRAD] == 0:
        return 0, 0
    rows[root * ROW + GRAD] = ALIGNMENT  # Not 0, which means that there is no gradient.
    size = ALIGNMENT + room_of(rows, root)
    steps = 0
    for i in order:
        if rows[i * ROW + GRAD] == 0 or plan_field(rows, i, KIND) >= VARIABLE:
            continue
        rows[i * ROW + UNSET] = 0
        for k in range(plan_field(rows, i, COUNT)):
            j = operands[rows[i * ROW + OPERANDS] + k]
            if rows[j * ROW + GRAD] != WANTED or not carries_gradient(rows, i, k):
                continue
            rows[j * ROW + GRAD] = size
            size += room_of(rows, j)
            if plan_field(rows, i, SETS) >> min(k, LAST_BIT) & 1:
                rows[i * ROW + UNSET] |= 1 << k
            else:
                schedule[2 * steps], schedule[2 * steps + 1] = clear, j
                steps += 1
        schedule[2 * steps], schedule[2 * steps + 1] = plan_field(rows, i, BACKWARD), i
        steps += 1
    return steps, size


@holding_the_gil
def relocate(rows_at: int, order: Integers, base: int) -> None:
    """Turns the offsets of `lay_out` into addresses."""
    rows = words(rows_at)
    for i in order:
        if rows[i * ROW + GRAD] != 0:
            rows[i * ROW + GRAD] += base
