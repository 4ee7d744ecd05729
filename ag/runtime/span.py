"""Computes consecutive rows of a lazy graph with one schedule."""

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import address_of, words
from ag.native.memory import address, aligned_bytes, padded
from ag.native.structs import Struct
from ag.runtime import layout
from ag.runtime.cell import Pin
from ag.runtime.host import Pending
from ag.runtime.layout import INSTRUCTION_WORDS, Instruction, Row
from ag.runtime.plan import Plan
from ag.runtime.tape import Block, Tape

_NO_ALIAS = -1


class _Facts(Struct):
    """What the kernels here know of each distinct plan."""

    kind: int
    kernel: int
    room: int
    alias_offset: int  # Where the value starts in its operand, or _NO_ALIAS.


_FOR_EACH_ROW = [_Facts.word_of(name) for name in ("kind", "kernel", "room")]


def _facts(plan: Plan, aliases: bool) -> tuple[int, ...]:
    """With `aliases`, a reshape or a contiguous slice lies within its operand, and its kernel does not run."""
    if aliases and plan.view is not None and plan.view.is_contiguous:
        offset = plan.view.start * plan.spec.dtype.itemsize if plan.spec.size else 0
        return _Facts.values(kind=plan.kind, kernel=0, room=0, alias_offset=offset)
    kernel = plan.forward or plan.load_forward()
    room = padded(plan.room) if kernel else 0
    return _Facts.values(kind=plan.kind, kernel=kernel, room=room, alias_offset=_NO_ALIAS)


@holding_the_gil
def _number_plans(rows: Row, start: int, hashed: Integers, numbers: Integers, first_rows: Integers) -> int:
    """Numbers each row's plan, and lists the first row of each. Returns how many there are, or 0 if too many."""
    count, mask = 0, len(hashed) - 1
    for i in range(len(numbers)):
        plan = address_of(rows[start + i].plan)
        at = (plan >> 4) * 0x9E3779B1 >> 20 & mask
        while hashed[at] and address_of(rows[first_rows[hashed[at] - 1]].plan) != plan:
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
    rows: Row, operand_list: int, start: int, facts: _Facts, plan_numbers: Integers, kernels: Integers,
    order: Integers, at: int, schedule: Instruction,
) -> int:  # fmt: skip
    """Places the values from the address `at` on, and writes the schedule. Returns its length."""
    steps = 0
    for i in order:
        known, row = facts[plan_numbers[i - start]], rows[i]
        if known.alias_offset != _NO_ALIAS:
            row.value = rows[words(operand_list)[row.first_operand]].value + known.alias_offset
        elif known.kernel:
            row.value = at
            at += known.room
        if kernels[i - start]:
            schedule[steps].kernel, schedule[steps].row = kernels[i - start], i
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
        self._kinds, self.kernels, rooms = (self._facts[:, k].take(self.plan_numbers) for k in _FOR_EACH_ROW)
        self._room = int(rooms.sum())

    def rows_where(self, mask: np.ndarray) -> np.ndarray:
        return mask.nonzero()[0] + self.start

    def lookups(self) -> np.ndarray:
        return self.rows_where(self._kinds == layout.LOOKUP)

    def run(self, order: np.ndarray) -> None:
        """Runs the `kernels` that are not 0. The values get their places in one new block, in this order of rows."""
        tape, start, block = self.tape, self.start, Block(aligned_bytes(self._room))
        for i in self.rows_where(self._kinds == layout.PARAM).tolist():
            pin = Pin(tape.params[i]._cell)
            tape.place(i, pin, pin.address)
        owners = [block] * len(order)
        for i in self.rows_where(
            (self._kinds == layout.CONSTANT) | (self._kinds >= layout.VARIABLE)
        ).tolist():
            owners[i - start] = tape.buffers[i]
        tape.buffers[start : self.stop] = owners
        schedule = np.empty((len(order), INSTRUCTION_WORDS), np.int64)
        steps = _lay_out.call(
            tape.rows_at, tape.operands_at, start, address(self._facts), self.plan_numbers, self.kernels, order,
            address(block.memory), address(schedule),
        )  # fmt: skip
        tape.run(schedule, 0, steps, steps, Pending())


def compute_in_order(tape: Tape, start: int, stop: int, keeps: bool) -> Span:
    span = Span(tape, start, stop, keeps)
    for i in span.lookups().tolist():
        tape.load_lookup(i)
    span.run(np.arange(start, stop))
    return span
