"""Runs several rows, the *members*, as one call of their operator on stacked operands.

A batch is one instruction in a schedule, on its first member's row. It stacks the operands that differ, calls the
kernel on a small tape of its own, and hands each member its part of the result. So an operator needs no kernel for
batches, and to everything else each member still has its own value and gradient.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ag.kernels.rows import add_row
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, Words, call, copy_bytes, pointer, words, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES, real
from ag.native.memory import address, aligned_bytes, padded
from ag.runtime import layout
from ag.runtime.binding import instruction_kernel
from ag.runtime.layout import (
    BACKWARD,
    BATCH,
    COUNT,
    DIFFERENTIABLE,
    GRAD,
    NBYTES,
    OPERANDS,
    PLAN,
    ROW,
    SETS,
    STATE,
    UNSET,
    VALUE,
)
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import Shape
from ag.runtime.tape import Tape

# The words of a batch. Its tape has the stacked row, and then a row for each operand.
_MEMBERS, _MEMBER_COUNT, _FORWARD_KERNEL, _OPERAND_LIST, _SLOTS = range(5)
_VALUES, _GRADIENTS = 5, 6  # The memory for stacked values, and for their gradients.
_IN_PLACE = 7  # The members' values lie as the stacked result does, so the kernel can write them.
_KEEPS_STATE = 8  # The backward kernel reads what the forward kernel has left.
_HAS_RUN = 9
_TAPE = 10

# A slot describes one row of that tape. A member's part of a stacked array is so many runs of so many bytes. An
# operand that all members share has no runs. The source is the operand's position in a member.
_SOURCE, _RUNS, _RUN_BYTES, _OFFSET, _SLOT_PLAN, _SLOT = range(6)
_RESULT = -1  # As a source.


def _part(batch: Words, slot: Words, k: int, rows: Words, operands: Words) -> Words:
    """The row that holds member k's part of a slot."""
    member = rows + words(batch[_MEMBERS])[k] * ROW
    return member if slot[_SOURCE] == _RESULT else rows + operands[member[OPERANDS] + slot[_SOURCE]] * ROW


@Linked
def _copy(batch: Words, slot: Words, rows: Words, operands: Words, field: int, at: int, stacks: int) -> None:
    """Between the stacked array `at` and the members' values or gradients. `stacks` is the direction."""
    count, size = batch[_MEMBER_COUNT], slot[_RUN_BYTES]
    for k in range(count):
        part = _part(batch, slot, k, rows, operands)[field]
        for run in range(slot[_RUNS]):
            own, stacked = part + run * size, at + (run * count + k) * size
            copy_bytes(stacked if stacks else own, own if stacks else stacked, size)


@Linked
def _begin(batch: Words, rows: Words, operands: Words, computes: int) -> int:
    """Fills the tape and stacks the operands, and then perhaps runs the forward kernel."""
    tape = batch + _TAPE
    for s in range(1 + words(words(batch[_SLOTS])[_SLOT_PLAN])[COUNT]):
        slot, own = words(batch[_SLOTS]) + s * _SLOT, tape + s * ROW
        first = _part(batch, slot, 0, rows, operands)
        own[PLAN], own[VALUE] = slot[_SLOT_PLAN] or first[PLAN], first[VALUE]
        if slot[_RUNS] and not (s == 0 and batch[_IN_PLACE]):
            own[VALUE] = batch[_VALUES] + slot[_OFFSET]
            if s:
                _copy(batch, slot, rows, operands, VALUE, own[VALUE], 1)
    status = call(batch[_FORWARD_KERNEL], tape, tape, batch[_OPERAND_LIST], 0) if computes else 0
    batch[_HAS_RUN] = status == 0
    return status


def _forward(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    batch = words(row[BATCH])
    status = _begin(batch, rows, operands, 1)
    if status == 0 and not batch[_IN_PLACE]:
        _copy(batch, words(batch[_SLOTS]), rows, operands, VALUE, batch[_TAPE + VALUE], 0)
    return status


def _find_gradients(batch: Words, rows: Words, operands: Words) -> None:
    """Gives each operand in the tape its gradient, if any member wants one."""
    tape = batch + _TAPE
    plan, tape[UNSET] = words(tape[PLAN]), 0
    for j in range(plan[COUNT]):
        slot, own, gradient = words(batch[_SLOTS]) + (j + 1) * _SLOT, tape + (j + 1) * ROW, 0
        for k in range(batch[_MEMBER_COUNT] if plan[DIFFERENTIABLE] >> j & 1 else 0):
            gradient = gradient or _part(batch, slot, k, rows, operands)[GRAD]
        if gradient and slot[_RUNS]:
            gradient = batch[_GRADIENTS] + slot[_OFFSET]
            if plan[SETS] >> j & 1:
                tape[UNSET] |= 1 << j
            else:
                zero_bytes(gradient, words(own[PLAN])[NBYTES])
        own[GRAD] = gradient


def _add_to_members(batch: Words, slot: Words, rows: Words, operands: Words, stacked: Pointer) -> None:
    count, n = batch[_MEMBER_COUNT], slot[_RUN_BYTES] // ITEM_BYTES
    for k in range(count):
        gradient = pointer(_part(batch, slot, k, rows, operands)[GRAD], real)
        for run in range(slot[_RUNS] if gradient else 0):
            add_row(gradient + run * n, 1.0, stacked + (run * count + k) * n, n)


def _backward(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    batch = words(row[BATCH])
    tape, slots = batch + _TAPE, words(batch[_SLOTS])
    status = 0 if batch[_HAS_RUN] else _begin(batch, rows, operands, batch[_KEEPS_STATE])
    if status:
        return status
    tape[GRAD] = batch[_GRADIENTS] + slots[_OFFSET]
    _copy(batch, slots, rows, operands, GRAD, tape[GRAD], 1)
    _find_gradients(batch, rows, operands)
    plan = words(tape[PLAN])
    status = call(plan[BACKWARD], tape, tape, batch[_OPERAND_LIST], 0)
    for s in range(1, 1 + plan[COUNT] if status == 0 else 0):
        if slots[s * _SLOT + _RUNS] and tape[s * ROW + GRAD]:
            _add_to_members(batch, slots + s * _SLOT, rows, operands, pointer(tape[s * ROW + GRAD], real))
    return status


@functools.cache
def _instruction(forward: bool, dtype: np.dtype | None = None) -> int:
    return instruction_kernel(_forward if forward else _backward, dtype)


class _Layout(NamedTuple):
    """What all batches of one plan and one size have in common."""

    plans: list[Plan]  # The stacked row's, and those of its stacked operands.
    slots: np.ndarray
    operand_list: np.ndarray
    nbytes: int
    in_place: bool
    keeps_state: bool


def _runs(part: Shape, stacked: Shape) -> int:
    """The members lie along a new first axis, or else along the one that has grown."""
    if len(part) != len(stacked) or part == stacked or 0 in stacked:
        return 1
    return math.prod(part[: next(axis for axis, n in enumerate(part) if n != stacked[axis])])


@functools.lru_cache(4096)
def _layout(member: Plan, count: int) -> _Layout:
    stacking = member.stacking(count)
    assert stacking and stacking.plan.spec.nbytes == count * member.spec.nbytes
    plan, slots, plans, nbytes = stacking.plan, [], [], 0
    for source, part, stacked in [(_RESULT, member.spec, plan.spec), *stacking.operands]:
        if part is None or stacked is None:
            slots.append([source, 0, 0, 0, 0])
            continue
        own = (
            plan
            if source == _RESULT
            else Plan("stack", layout.CONSTANT, Result(stacked.shape, stacked.dtype))
        )
        runs = _runs(part.shape, stacked.shape)
        slots.append([source, runs, part.nbytes // runs, nbytes, own.address])
        plans.append(own)
        nbytes += padded(own.room)
    in_place = slots[0][_RUNS] == 1 and plan.room == plan.spec.nbytes == count * padded(member.room)
    keeps_state = plan.kind == layout.LOOKUP or plan.backward_reads(plan.differentiable)[1]
    return _Layout(plans, np.array(slots, np.int64), np.arange(1, len(slots)), nbytes, in_place, keeps_state)


class Batch:
    """`members` are rows of one signature. If they are lookups, `lookup` is the state of the stacked one."""

    def __init__(self, tape: Tape, members: np.ndarray) -> None:
        self.members, self.first = members, members.item(0)
        self.lookup = lookup = tape.lookups[self.first].copy() if self.first in tape.lookups else None
        self._layout = laid = _layout(tape.plans[self.first], len(members))
        self._plan, self.nbytes = laid.plans[0], laid.nbytes
        self._values = aligned_bytes(laid.nbytes)
        self._words = np.zeros(_TAPE + ROW * len(laid.slots), np.int64)
        self._words[:_HAS_RUN] = (
            address(members), len(members), self._plan.forward or self._plan.load_forward(),
            address(laid.operand_list), address(laid.slots), address(self._values), 0, 0, laid.keeps_state,
        )  # fmt: skip
        if lookup:
            lookup.load()
            self._words[_TAPE + STATE] = lookup.address

    def forward(self, tape: Tape) -> int:
        """The kernel to run on the first member's row. The members' values must lie one after another."""
        self._words[_IN_PLACE] = self._layout.in_place
        self._attach(tape)
        return _instruction(True)

    def backward(self, tape: Tape, gradients: np.ndarray) -> int:
        """As `forward`, which need not have run. `gradients` has `nbytes`, and may serve other batches too."""
        self._plan.load_backward()
        self._words[_GRADIENTS] = address(gradients)
        self._attach(tape)
        return _instruction(False, self._plan.spec.dtype)

    def _attach(self, tape: Tape) -> None:
        tape.rows[self.first, BATCH] = address(self._words)
        if self.lookup:  # Repairs and the delivery find it there.
            tape.attach(self.first, self.lookup)
