"""The tape as native code sees it."""

from types import SimpleNamespace
from typing import Annotated

from ag.native.structs import Array, Ref, SharedWith, Struct

# Kinds of plan. From LOOKUP on, a gradient can end in the row.
# An ASSEMBLED value has no kernel: its operands lie side by side within it, and so do their gradients.
CONSTANT, KERNEL, HOST, ASSEMBLED, LOOKUP, VARIABLE, PARAM = range(7)

# An optional operand that was left out. A row of zeros lies before row 0, so it reads as a null pointer.
ABSENT = -1

LAST_BIT = 62  # Where a field has one bit for each operand, this one stands for all further operands.


class NativePlan(Struct):
    """It is shared by all rows that apply one operator to the same shapes."""

    kind: int
    backward: int  # The address of the gradient kernel, or 0 until it is compiled.
    nbytes: int  # Of the value.
    operand_count: int
    differentiable: int  # One bit per operand.
    sets: int  # One bit per operand: the kernel can set its gradient, which saves clearing it.
    size: int  # The number of elements in the value.
    forward_strip: int  # The kernels of a row that is split over the cores: see `fusion`.
    backward_strip: int
    cell: int  # Of a Param.
    # A word for each of the kernels' arguments. Lists and structs follow, and their word says where, counted in words
    # from the start of the plan.
    arguments: Array[int]


class Row(Struct):
    """One node. A kernel gets the tape as `rows`, and the lists of all rows' operands as `operands`."""

    plan: Ref[NativePlan]
    value: int  # The address of its value, which its scratch space follows.
    first_operand: int  # Where its list starts in `operands`. An operand is a row number, or ABSENT.
    has_no_node: int  # It lies within a call of an `ag.function`, and is not one of the results.
    grad: int  # The address of its gradient, or 0 if the last backward pass that reached it needed none.
    last_pass: int  # The number of that pass.
    unset: int  # One bit per operand: its gradient holds nothing yet, and this row's kernel must set it.
    # Of the first member of a batch, whose own kernel does not run.
    batch: Annotated[int, SharedWith("unset")]

    # A row has at most one of these, by its kind.
    lookup: int  # The address of a lookup's state.
    alias_offset: Annotated[int, SharedWith("lookup")]  # Where an alias starts in its operand.
    # A Param's `grad`, while it has borrowed the cell's buffer.
    own_grad: Annotated[int, SharedWith("lookup")]


class Instruction(Struct):
    """A schedule is an array of these."""

    kernel: int  # Its address, or 0 for work that Python must do.
    row: int


# Python holds the tape and schedules as matrices of int64, as in `tape.rows[i, COLUMN.value]`.
ROW_WORDS, INSTRUCTION_WORDS = Row.SIZE // 8, Instruction.SIZE // 8
COLUMN = SimpleNamespace(**{name: kind.word_of(name) for kind in (Row, Instruction) for name in kind.FIELDS})
