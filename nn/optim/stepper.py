"""What one step does, in order: take the gradients, check them all, clip them, and apply each one's rule.

Every allocation and every write to the disk comes before the first change, so a step is whole or has not happened.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ag.backend import Trainable, address, cell, critical
from nn.core import row_kernels
from nn.core.param_impl import ParamImpl
from nn.core.row_gradients import Taken
from nn.core.table_param import TableImpl
from nn.core.tree import Entry, Impl, impls
from nn.optim import step_kernel as step
from nn.optim.rule import Rule
from nn.optim.rule_kernel import FIRST_SETTING
from storage.backend import Update, prepare, records_of

Clipping = tuple[float, float, float]  # The largest value, the largest norm, and that norm's p.


class Settings(NamedTuple):
    """The numbers for one step. If they come from schedules, `number` is the step that they hold for."""

    rules: np.ndarray
    clipping: Clipping
    number: int


class _Change(NamedTuple):
    """One table's or matrix's part of a step, ready to be made."""

    entry: Impl
    job: step.RowJob
    finish: list[Callable[[], None]]


class Stepper:
    """Steps a fixed set of Params and tables. Threads share it, and it is made anew when that set changes."""

    def __init__(self, groups: Sequence[tuple[Rule, Sequence[Entry]]], counter: np.ndarray) -> None:
        self.generation = Trainable.generation
        self.handles = [entry for _, entries in groups for entry in entries]
        self.rules = [rule for rule, _ in groups]
        self.owners: dict[Impl, tuple[Rule, int]] = {}  # With where the rule's settings start.
        start = 0
        for rule, entries in groups:
            for entry in impls(entries):
                if entry in self.owners:
                    raise ValueError(
                        f"{entry.label} is claimed by both {self.owners[entry][0].label} and {rule.label}; "
                        "leave it out of one with parameters(exclude=...)"
                    )
                self.owners[entry] = rule, start
            start += FIRST_SETTING + len(rule.settings)
        # Every optimizer takes its locks in this order.
        self._entries = sorted(self.owners, key=lambda entry: entry.id)
        self._params = [entry for entry in self._entries if isinstance(entry, ParamImpl)]
        self._places = {param: k for k, param in enumerate(self._params)}
        self._dense = step.DenseStep(
            [(p.cell, self.owners[p][0].layout, self.owners[p][1]) for p in self._params], counter
        )
        self._stored = [param for param in self._params if param.store is not None]
        stores = [e.store for e in self._entries]
        self._stores = sorted(
            {store for store in stores if store is not None}, key=lambda s: id(records_of(s))
        )

    def step(self, settings: Settings, scale: float, tables: float | None) -> float | None:
        """Returns the gradients' norm if they are clipped by it, or None if another thread took the step's number.

        Where tables are spread over processes, `tables` is their whole share of what that norm is the root of.
        """
        sparse = [entry for entry in self._entries if entry.pending_rows.queue]
        if not sparse and not self._stores:
            begun = self._begin(step.WHOLE, settings, scale, tables or 0.0)
            return begun and begun[1]
        with critical, contextlib.ExitStack() as held:
            for store in self._stores:
                held.enter_context(records_of(store).hold(for_rows=False))
                records_of(store).stepped = True
                if store.closed or store.readonly:
                    for param in self._stored:
                        if param.has_grad:
                            param.check_writable()
            for entry in sparse:
                held.enter_context(entry.pending_rows.stepping)
            due, total = self._take_rows(sparse, settings.clipping, tables)
            if (begun := self._begin(step.BEGIN, settings, scale, total)) is None:
                return None
            self._apply(due, settings, begun[0], held)
            return begun[1]

    def discard(self) -> None:
        with critical:
            for entry in self._entries:
                entry.zero_grad()

    def _non_finite(self, entry: Impl) -> FloatingPointError:
        self.discard()
        return FloatingPointError(
            f"the gradient of {entry.label} is not finite, so this step's gradients were discarded and nothing changed"
        )

    def _take_rows(
        self, sparse: list[Impl], clipping: Clipping, tables: float | None
    ) -> tuple[dict[Impl, Taken], float]:
        """The checked row gradients, and their share of what the norm is the root of."""
        due, total = {}, tables or 0.0
        for entry in sparse:
            if (taken := entry.pending_rows.take()) is None:
                continue
            if not entry.requires_grad:
                taken.finish()
                continue
            rows, rule = taken.gradient.rows, self.owners[entry][0]
            if not row_kernels.all_finite[rows.dtype](rows):
                raise self._non_finite(entry)
            if not isinstance(entry, ParamImpl):
                rule.check_table(entry)
            elif entry.cell.locked(functools.partial(_stays_sparse, rule, entry, taken)):
                self._dense.lock_for_rows(self._places[entry])
            else:
                continue
            due[entry] = taken
            if clipping[1] < math.inf and (tables is None or isinstance(entry, ParamImpl)):
                total = step.add_power_sum(total, rows, clipping[2])
        return due, total

    def _begin(
        self, parts: int, settings: Settings, scale: float, total: float
    ) -> tuple[float, float] | None:
        """Gives the scale after clipping, and the norm. A Param's first step has to make its payload here."""
        numbers, clipping, number = settings
        if clipping[1] < math.inf and not self._dense.can_clip:
            self._dense.load_norm_kernels()
        while True:
            status, k, clipped, norm = self._dense.run(
                parts, number, address(numbers), scale, *clipping, total
            )
            if status == step.OK:
                return clipped, norm
            if status == step.OVERTAKEN:
                return None
            if status == step.NON_FINITE:
                raise self._non_finite(self._params[k])
            self._check(status, self._params[k])
            for k, param in enumerate(self._params):
                if param.cell.words[cell.HAS_GRADIENT]:
                    rule = self.owners[param][0]
                    self._dense.set_kernel(k, rule.kernel(param.dtype))
                    param.cell.locked(functools.partial(rule.prepare, param, param.by_rows))

    def _apply(
        self, due: dict[Impl, Taken], settings: Settings, scale: float, held: contextlib.ExitStack
    ) -> None:
        """Goes on from BEGIN, and unlocks the Params."""
        limit = settings.clipping[0]
        arguments = 0, address(settings.rules), scale, limit, 0.0, 0.0, 0.0
        try:
            changes = self._prepare(due, settings.rules, held) if due else []
        except BaseException:
            self._dense.run(step.CANCEL | step.END, *arguments)
            raise
        status, k, _, _ = self._dense.run(step.APPLY if changes else step.APPLY | step.END, *arguments)
        if status != step.OK:
            self._check(status, self._params[k])
        for k, (entry, job, finish) in enumerate(changes, 1):
            status = job(scale, limit)
            # Also if a user's rule has raised: some rows have moved then, and must not move twice.
            for action in finish:
                action()
            if status != step.OK or k == len(changes):
                self._dense.run(step.END if status == step.OK else step.CANCEL | step.END, *arguments)
                self._check(status, entry)

    def _prepare(
        self, due: dict[Impl, Taken], numbers: np.ndarray, held: contextlib.ExitStack
    ) -> list[_Change]:
        """Locks the stores and brings the rows into memory. Only then is it known that they can all be changed."""
        updates: dict[Impl, Update] = {}
        for store in self._stores:
            if tables := [entry for entry in due if isinstance(entry, TableImpl) and entry.store is store]:
                held.enter_context(tables[0].rows.session.lock().exclusive)
                own = {
                    e: self.owners[e][0].table_update(e, due[e].gradient) for e in tables if e.requires_grad
                }
                prepare(list(own.values()))
                updates.update(own.items())
        changes = []
        for entry, taken in due.items():
            rule, start = self.owners[entry]
            if entry in updates:
                table_job = rule.table_job(updates[entry], taken.gradient, numbers[start:])
                changes.append(_Change(entry, table_job, [updates[entry].finish, taken.finish]))
            elif not isinstance(entry, ParamImpl):  # Another thread has just frozen the table.
                taken.finish()
            elif job := rule.param_job(entry, taken.gradient, numbers[start:]):
                changes.append(_Change(entry, job, [taken.finish]))
        return changes

    def _check(self, status: int, entry: Impl) -> None:
        self.owners[entry][0].check(status, entry)


def _stays_sparse(rule: Rule, param: ParamImpl, taken: Taken) -> bool:
    """A Param that is also used whole, as a tied output layer is, gets one dense update of the sum."""
    rule.kernel(param.dtype)
    if not param.cell.words[cell.HAS_GRADIENT] and (param.state is None or rule.prepare(param, True)):
        return True
    rule.fold(param, taken.gradient)
    taken.finish()
    return False
