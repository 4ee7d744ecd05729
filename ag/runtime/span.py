"""Computes consecutive rows of a lazy graph with one schedule."""

import numpy as np

from ag.native.jit.builtin import IntegerMatrix, Integers, holding_the_gil
from ag.native.jit.intrinsics import words
from ag.native.memory import address, aligned_bytes, padded
from ag.runtime import layout
from ag.runtime.cell import Pin
from ag.runtime.host import Pending
from ag.runtime.layout import OPERANDS, PLAN, ROW, VALUE
from ag.runtime.plan import Plan
from ag.runtime.tape import Block, Tape

# What the kernels here know of each distinct plan. The last is where an alias starts in its operand.
_KIND, _KERNEL, _ROOM, _ALIAS = range(4)
_NO_ALIAS = -1


def _facts(plan: Plan, aliases: bool) -> tuple[int, ...]:
    """With `aliases`, a reshape or a contiguous slice lies within its operand, and its kernel does not run."""
    if aliases and plan.view is not None and plan.view.is_contiguous:
        return plan.kind, 0, 0, plan.view.start * plan.spec.dtype.itemsize * (plan.spec.size > 0)
    kernel = plan.forward or plan.load_forward()
    return plan.kind, kernel, padded(plan.room) if kernel else 0, _NO_ALIAS


@holding_the_gil
def _number_plans(rows_at: int, start: int, hashed: Integers, numbers: Integers, first_rows: Integers) -> int:
    """Numbers each row's plan, and lists the first row of each. Returns how many there are, or 0 if too many."""
    rows, count, mask = words(rows_at), 0, len(hashed) - 1
    for i in range(len(numbers)):
        plan = rows[(start + i) * ROW + PLAN]
        at = (plan >> 4) * 0x9E3779B1 >> 20 & mask
        while hashed[at] and rows[first_rows[hashed[at] - 1] * ROW + PLAN] != plan:
            at = at + 1 & mask
        if hashed[at] == 0:
            if 2 * count > mask:
                return 0
            first_rows[count], hashed[at] = start + i, count + 1
            count += 1
        numbers[i] = hashed[at] - 1
    return count


@holding_the_gil
def _lay_out(
    rows_at: int, operand_list: int, start: int, facts: IntegerMatrix, plan_numbers: Integers, kernels: Integers,
    order: Integers, at: int, schedule: IntegerMatrix,
) -> int:  # fmt: skip
    """Places the values from the address `at` on, and writes the schedule. Returns its length."""
    steps = 0
    for i in order:
        number, row = plan_numbers[i - start], words(rows_at) + i * ROW
        if facts[number, _ALIAS] != _NO_ALIAS:
            row[VALUE] = (
                words(rows_at)[words(operand_list)[row[OPERANDS]] * ROW + VALUE] + facts[number, _ALIAS]
            )
        elif facts[number, _KERNEL]:
            row[VALUE] = at
            at += facts[number, _ROOM]
        if kernels[i - start]:
            schedule[steps, 0], schedule[steps, 1] = kernels[i - start], i
            steps += 1
    return steps


class Span:
    """The rows from `start` to `stop`, none of which is a host call. Arrays about them begin with row `start`.

    Python works only for each distinct plan, and for each leaf and lookup. `keeps` says that no value is freed early.
    """

    def __init__(self, tape: Tape, start: int, stop: int, keeps: bool) -> None:
        self.tape, self.start, self.stop = tape, start, stop
        self.plan_numbers, first_rows = np.empty((2, stop - start), np.int64)
        count, size = 0, 16
        while not count:
            size *= 16
            count = _number_plans.call(
                tape.rows_at, start, np.zeros(size, np.int64), self.plan_numbers, first_rows
            )
        self.plans = [tape.plans[i] for i in first_rows[:count].tolist()]
        self._facts = np.array([_facts(plan, keeps) for plan in self.plans], np.int64)
        self._kinds, self.kernels, rooms = (
            self._facts[:, k].take(self.plan_numbers) for k in (_KIND, _KERNEL, _ROOM)
        )
        self._room = int(rooms.sum())

    def rows_where(self, mask: np.ndarray) -> np.ndarray:
        return mask.nonzero()[0] + self.start

    def lookups(self) -> np.ndarray:
        return self.rows_where(self._kinds == layout.LOOKUP)

    def run(self, order: np.ndarray) -> None:
        """Runs the `kernels` that are not 0. The values get their places in one new block, in this order of rows."""
        tape, start, block = self.tape, self.start, Block(aligned_bytes(self._room))
        for i in self.rows_where(self._kinds == layout.PARAM).tolist():
            pin = Pin(tape.params[i].cell)
            tape.place(i, pin, pin.address)
        owners = [block] * len(order)
        for i in self.rows_where(
            (self._kinds == layout.CONSTANT) | (self._kinds >= layout.VARIABLE)
        ).tolist():
            owners[i - start] = tape.buffers[i]
        tape.buffers[start : self.stop] = owners
        schedule = np.empty((len(order), 2), np.int64)
        steps = _lay_out.call(
            tape.rows_at, tape.operands_at, start, self._facts, self.plan_numbers, self.kernels, order,
            address(block.memory), schedule,
        )  # fmt: skip
        tape.run(schedule, 0, steps, steps, Pending())


def compute_in_order(tape: Tape, start: int, stop: int, keeps: bool) -> Span:
    span = Span(tape, start, stop, keeps)
    for i in span.lookups().tolist():
        tape.load_lookup(i)
    span.run(np.arange(start, stop))
    return span
