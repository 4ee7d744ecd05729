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
from ag.native.jit.intrinsics import Pointer, Words, call, copy_bytes, pointer, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES, real
from ag.native.memory import address, aligned_bytes, padded
from ag.native.structs import Ref, Struct
from ag.runtime import layout
from ag.runtime.binding import instruction_kernel
from ag.runtime.layout import (
    COLUMN,
    NativePlan,
    Row,
)
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import Shape
from ag.runtime.tape import Tape

_RESULT = -1  # As a slot's source.


class _Slot(Struct):
    """Describes one row of a batch's tape."""

    source: int  # The operand's position in a member, or _RESULT.
    runs: int  # A member's part of the stacked array is so many runs. An operand that all members share has none.
    run_bytes: int
    offset: int  # Of the stacked array, in the batch's values and in its gradients.
    plan: Ref[NativePlan]


class _NativeBatch(Struct):
    members: Ref[int]
    member_count: int
    forward: int  # The kernel.
    tape: Ref[Row]  # The stacked row, and then a row for each operand.
    operand_list: int
    slots: Ref[_Slot]
    stacked_values: int  # The address of the memory for them.
    stacked_gradients: int
    in_place: int  # The members' values lie as the stacked result does, so the kernel can write them.
    keeps_state: int  # The backward kernel reads what the forward kernel has left.
    has_run: int


_STACK_VALUES, _SPLIT_VALUES, _STACK_GRADIENTS = range(3)  # What `_copy` does.


def _part(batch: _NativeBatch, slot: _Slot, k: int, rows: Row, operands: Words) -> Row:
    """The row that holds member k's part of a slot."""
    member = rows[batch.members[k]]
    return member if slot.source == _RESULT else rows[operands[member.first_operand + slot.source]]


@Linked
def _copy(batch: _NativeBatch, slot: _Slot, rows: Row, operands: Words, at: int, action: int) -> None:
    """Between the stacked array `at` and the members' values or gradients."""
    count, size, splits = batch.member_count, slot.run_bytes, action == _SPLIT_VALUES
    for k in range(count):
        row = _part(batch, slot, k, rows, operands)
        part = row.grad if action == _STACK_GRADIENTS else row.value
        for run in range(slot.runs):
            own, stacked = part + run * size, at + (run * count + k) * size
            copy_bytes(own if splits else stacked, stacked if splits else own, size)


@Linked
def _begin(batch: _NativeBatch, rows: Row, operands: Words, computes: int) -> int:
    """Fills the tape and stacks the operands, and then perhaps runs the forward kernel."""
    tape = batch.tape
    for s in range(1 + batch.slots[0].plan.operand_count):
        slot, own = batch.slots[s], tape[s]
        first = _part(batch, slot, 0, rows, operands)
        own.plan, own.value = slot.plan if slot.runs else first.plan, first.value
        if slot.runs and not (s == 0 and batch.in_place):
            own.value = batch.stacked_values + slot.offset
            if s:
                _copy(batch, slot, rows, operands, own.value, _STACK_VALUES)
    status = call(batch.forward, tape, tape, batch.operand_list, 0) if computes else 0
    batch.has_run = status == 0
    return status


def _forward(row: Row, rows: Row, operands: Pointer) -> int:
    batch = _NativeBatch.at(row.batch)
    status = _begin(batch, rows, operands, 1)
    if status == 0 and not batch.in_place:
        _copy(batch, batch.slots[0], rows, operands, batch.tape[0].value, _SPLIT_VALUES)
    return status


def _find_gradients(batch: _NativeBatch, rows: Row, operands: Words) -> None:
    """Gives each operand in the tape its gradient, if any member wants one."""
    result = batch.tape[0]
    plan, result.unset = result.plan, 0
    for j in range(plan.operand_count):
        slot, own, gradient = batch.slots[j + 1], batch.tape[j + 1], 0
        if plan.differentiable >> j & 1:
            for k in range(batch.member_count):
                gradient = gradient or _part(batch, slot, k, rows, operands).grad
        if gradient and slot.runs:
            gradient = batch.stacked_gradients + slot.offset
            if plan.sets >> j & 1:
                result.unset |= 1 << j
            else:
                zero_bytes(gradient, own.plan.nbytes)
        own.grad = gradient


def _add_to_members(batch: _NativeBatch, slot: _Slot, rows: Row, operands: Words, stacked: Pointer) -> None:
    count, n = batch.member_count, slot.run_bytes // ITEM_BYTES
    for k in range(count):
        gradient = pointer(_part(batch, slot, k, rows, operands).grad, real)
        if gradient:
            for run in range(slot.runs):
                add_row(gradient + run * n, 1.0, stacked + (run * count + k) * n, n)


def _backward(row: Row, rows: Row, operands: Pointer) -> int:
    batch = _NativeBatch.at(row.batch)
    tape, slots, result = batch.tape, batch.slots, batch.tape[0]
    status = 0 if batch.has_run else _begin(batch, rows, operands, batch.keeps_state)
    if status:
        return status
    result.grad = batch.stacked_gradients + slots[0].offset
    _copy(batch, slots[0], rows, operands, result.grad, _STACK_GRADIENTS)
    _find_gradients(batch, rows, operands)
    status = call(result.plan.backward, result, tape, batch.operand_list, 0)
    if status:
        return status
    for s in range(1, 1 + result.plan.operand_count):
        if slots[s].runs and tape[s].grad:
            _add_to_members(batch, slots[s], rows, operands, pointer(tape[s].grad, real))
    return 0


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
            slots.append(_Slot.values(source=source, runs=0, run_bytes=0, offset=0, plan=0))
            continue
        own = (
            plan
            if source == _RESULT
            else Plan("stack", layout.CONSTANT, Result(stacked.shape, stacked.dtype))
        )
        runs = _runs(part.shape, stacked.shape)
        slots.append(
            _Slot.values(
                source=source, runs=runs, run_bytes=part.nbytes // runs, offset=nbytes, plan=own.address
            )
        )
        plans.append(own)
        nbytes += padded(own.room)
    in_place = slots[0].runs == 1 and plan.room == plan.spec.nbytes == count * padded(member.room)
    keeps_state = plan.kind == layout.LOOKUP or plan.backward_reads(plan.differentiable)[1]
    return _Layout(plans, np.array(slots, np.int64), np.arange(1, len(slots)), nbytes, in_place, keeps_state)


class Batch:
    """`members` are rows of one signature. If they are lookups, `lookup` is the state of the stacked one."""

    def __init__(self, tape: Tape, members: np.ndarray, lookup: Lookup | None = None) -> None:
        self.members, self.first = members, members.item(0)
        if lookup is None and self.first in tape.lookups:
            lookup = tape.lookups[self.first].copy()
        self.lookup = lookup
        self._layout = laid = _layout(tape.plans[self.first], len(members))
        self._plan, self.nbytes = laid.plans[0], laid.nbytes
        self._values = aligned_bytes(laid.nbytes)
        self._memory = np.zeros(_NativeBatch.SIZE + Row.SIZE * len(laid.slots), np.uint8)
        self._native = native = _NativeBatch.at(at := address(self._memory))
        native.members, native.member_count = address(members), len(members)
        native.forward, native.keeps_state = self._plan.forward or self._plan.load_forward(), laid.keeps_state
        native.tape, native.operand_list = at + _NativeBatch.SIZE, address(laid.operand_list)
        native.slots, native.stacked_values = address(laid.slots), address(self._values)
        if lookup:
            lookup.load()
            Row.at(native.tape).lookup = lookup.address

    def part(self, tape: Tape, members: np.ndarray) -> "Batch":
        """Some of the members, for a backward pass. A lookup is not made again, since its table may have changed."""
        if self.lookup is None:
            return Batch(tape, members)
        order = np.argsort(self.members)
        chosen = order[np.searchsorted(self.members, members, sorter=order)]
        each = tape.plans[tape.operands(self.first)[0]].spec.size
        part = Batch(tape, members, self.lookup.select(np.add.outer(chosen * each, np.arange(each)).ravel()))
        part._native.keeps_state = False  # The state is there already, so the forward kernel need not run.
        return part

    def forward(self, tape: Tape) -> int:
        """The kernel to run on the first member's row. The members' values must lie one after another."""
        self._native.in_place = self._layout.in_place
        self._attach(tape)
        return _instruction(True)

    def backward(self, tape: Tape, gradients: np.ndarray) -> int:
        """As `forward`, which need not have run. `gradients` has `nbytes`, and may serve other batches too."""
        self._plan.load_backward()
        self._native.stacked_gradients = address(gradients)
        self._attach(tape)
        return _instruction(False, self._plan.spec.dtype)

    def _attach(self, tape: Tape) -> None:
        tape.rows[self.first, COLUMN.batch] = address(self._memory)
        if self.lookup:  # The slow path and the delivery find it there.
            tape.attach(self.first, self.lookup)
