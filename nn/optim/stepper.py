"""Takes a step, and prepares what its kernel finds missing: a Param's payload, a table's state, or room in a cache.

The kernel does all that can fail before its first change, so a step is whole or has not happened.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ag.backend import TABLE_STATUSES, Routine, Trainable, address, critical, row_gradients
from nn.core.param import Param
from nn.core.table_param import TableParam
from nn.core.tree import Entry
from nn.optim import entries
from nn.optim.rule import Rule
from nn.optim.rule_kernel import FIRST_SETTING
from nn.optim.step_kernel import CAUSE_SHIFT, NativeStep, StepArguments
from storage.backend import NEEDS_ROOM, Demand, access, demand_of, make_room

_CAUSE = 1 << CAUSE_SHIFT

Clipping = tuple[float, float, float]  # The largest value, the largest norm, and that norm's p.


class Settings(NamedTuple):
    """The numbers for one step. If they come from schedules, `number` is the step that they hold for."""

    rules: np.ndarray
    clipping: Clipping
    number: int
    is_constrained: bool


class Division(NamedTuple):
    """This process's part of a step that several take together. No other thread may step meanwhile."""

    ranges: Mapping[Param, slice]  # Of these Params it updates only a range of the flat values.
    # For some of those, the address of values to update in place of their own.
    drafts: Mapping[Param, int]
    # What those Params and the tables add, in all processes, to the sum under the norm's root.
    counted: float


class Stepper:
    """Steps a fixed set of Params and tables. Threads share it, and it is made anew when that set changes."""

    def __init__(self, groups: Sequence[tuple[Rule, Sequence[Entry]]], counter: np.ndarray) -> None:
        self.generation = Trainable._generation
        self.handles = [entry for _, members in groups for entry in members]
        self.rules = [rule for rule, _ in groups]
        self.owners: dict[Entry, tuple[Rule, int]] = {}  # With where the rule's settings start.
        self.starts, start = list[int](), 0
        for rule, members in groups:
            self.starts.append(start)
            for entry in members:
                if entry in self.owners:
                    raise ValueError(
                        f"{entry._label} is claimed by both {self.owners[entry][0].label} and {rule.label}; "
                        "leave it out of one with parameters(exclude=...)"
                    )
                self.owners[entry] = rule, start
            start += FIRST_SETTING + len(rule.settings)
        # Every optimizer takes its locks in this order.
        self._entries = sorted(self.owners, key=lambda entry: entry.id)
        self._numbers = {entry: k for k, entry in enumerate(self._entries)}
        self._native = NativeStep(
            [(e, self.owners[e][0].layout, self.owners[e][1]) for e in self._entries], counter
        )

    def step_divided(self, settings: Settings, scale: float, division: Division) -> float | None:
        try:
            for param, own in division.ranges.items():
                left_out = param._cell.size - (own.stop - own.start)
                self._native.set_range(
                    self._numbers[param], True, division.drafts.get(param, 0), own.start, left_out
                )
            return self.step(settings, scale, division.counted)
        finally:
            for param in division.ranges.keys() & self._numbers.keys():
                self._native.set_range(self._numbers[param], False, 0, 0, 0)

    def step(self, settings: Settings, scale: float, counted: float = -1.0) -> float | None:
        """Returns the gradients' norm if they are clipped by it, or None if another thread took the step's number."""
        numbers, clipping, number, is_constrained = settings
        if is_constrained or clipping[1] < math.inf:
            self._load_kernels(settings)
        while True:
            outcome, norm = self._native.run(number, address(numbers), scale, *clipping, counted)
            if outcome == entries.OK:
                return norm
            if outcome % _CAUSE == entries.OVERTAKEN:
                return None
            self.slow_path(outcome)

    def routine(self, settings: Settings) -> tuple[Routine, StepArguments]:
        """See `NativeStep.routine`. The settings must hold for any step."""
        self._load_kernels(settings)
        return self._native.routine(address(settings.rules), settings.clipping)

    def _load_kernels(self, settings: Settings) -> None:
        if settings.is_constrained and not self._native.can_constrain:
            self._native.load_constraint_kernels()
        if settings.clipping[1] < math.inf and not self._native.can_clip:
            self._native.load_norm_kernels()

    def discard(self) -> None:
        with critical:
            for entry in self._entries:
                entry.zero_grad()

    def slow_path(self, outcome: int) -> None:
        """For a step that did not end well. Unless this raises, it was not taken and is to be tried again."""
        status, entry = outcome % _CAUSE, self._entries[outcome // _CAUSE]
        if status == entries.NON_FINITE:
            self.discard()
            raise FloatingPointError(
                f"the gradient of {entry._label} is not finite, so this step's gradients were discarded "
                "and nothing changed"
            )
        if status == entries.LARGE_NORM:
            self.discard()
            raise FloatingPointError(
                "the norm of the gradients overflows, so they were discarded and nothing changed"
            )
        if status == entries.UNPREPARED:
            self._prepare_rules()
        elif status == entries.NOT_KEPT:
            assert isinstance(entry, Param)
            entry._check_writable()
        elif status == NEEDS_ROOM:
            self._prepare_tables()
        elif status in TABLE_STATUSES and isinstance(entry, TableParam):
            if (newest := entry._cell.locked(lambda: row_gradients.newest(entry._cell))) is not None:
                access.slow_path(entry._open_table, status, newest)
        else:
            raise self.owners[entry][0].error_for(status, entry)

    def _prepare_rules(self) -> None:
        for k, entry in enumerate(self._entries):
            cell, rule = entry._cell.native, self.owners[entry][0]
            if has_rows := bool(cell.sparse_gradients):
                self._native.load_row_kernel(k)
            if has_rows or cell.has_gradient:
                self._native.set_kernel(k, rule.kernel(entry.dtype))
                if isinstance(entry, Param):
                    entry._cell.locked(functools.partial(rule.prepare, entry, entry._by_rows or has_rows))

    def _prepare_tables(self) -> None:
        """Room is made for all tables of a store at once, or the room for one could be taken from another."""
        demands: dict[object, list[Demand]] = defaultdict(list)
        due = [(k, entry) for k, entry in enumerate(self._entries) if isinstance(entry, TableParam)]
        found = [
            (k, entry, demand)
            for k, entry in due
            if (demand := entry._cell.locked(functools.partial(_demand, entry)))
        ]
        for _, entry, _ in found:
            self.owners[entry][0].check_table(entry)
        for k, entry, demand in found:
            if not self._native.has_state_of(k, entry._open_table.layout):
                lent = self.owners[entry][0].borrow_state(entry, demand.text is not None)
                entry._cell.locked(functools.partial(self._native.set_state, k, *lent))
            demands[entry._store].append(demand)
        for own in demands.values():
            make_room(own)


def _demand(entry: TableParam) -> Demand | None:
    """The kernel has just merged the sparse gradients. If more have come since, it will ask again."""
    newest = row_gradients.newest(entry._cell)
    return demand_of(entry._open_table, newest) if newest is not None and entry.requires_grad else None
