"""What one step does, in order: take the gradients, check them all, clip them, and apply each one's rule."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.native import cell
from ag.native.layout import address
from ag.parameter import Trainable
from nn.native import rows as row_kernels
from nn.native import step
from nn.native.rule import FIRST_SETTING
from nn.optim.rule import Rule, Scaling
from nn.param import Param
from nn.sparse.gradient import Taken
from nn.tree import Entry
from storage.backend import records_of

Clipping = tuple[float, float, float]  # The largest value, the largest norm, and that norm's p.


class Stepper:
    """Steps a fixed set of Params and tables. Threads share it, and it is made anew when that set changes."""

    def __init__(self, groups: Sequence[tuple[Rule, Sequence[Entry]]]) -> None:
        self.generation = Trainable._generation
        self.rules = [rule for rule, _ in groups]
        self.owners: dict[Entry, tuple[Rule, int]] = {}  # With where the rule's settings start.
        start = 0
        for rule, entries in groups:
            for entry in entries:
                if entry in self.owners:
                    raise ValueError(
                        f"{entry._label} is claimed by both {self.owners[entry][0].label} and {rule.label}; "
                        "leave it out of one with parameters(exclude=...)"
                    )
                self.owners[entry] = rule, start
            start += FIRST_SETTING + len(rule.settings)
        # Every optimizer takes its locks in this order.
        self._entries = sorted(self.owners, key=lambda entry: entry.id)
        self._params = [entry for entry in self._entries if isinstance(entry, Param)]
        self._dense = step.DenseStep(
            [(p._cell, self.owners[p][0].layout, self.owners[p][1]) for p in self._params]
        )
        self._stored = [param for param in self._params if param._store is not None]
        stores = [e._store if isinstance(e, Param) else e.table.store for e in self._entries]
        self._stores = sorted({store for store in stores if store is not None}, key=id)

    def step(self, settings: np.ndarray, scale: float, clipping: Clipping, tables: float | None) -> float:
        """Returns the gradients' norm, if they are clipped by it.

        Where tables are spread over processes, `tables` is their whole share of what that norm is the root of.
        """
        sparse = [entry for entry in self._entries if entry._rows.queue]
        if not sparse and not self._stores:
            return self._step_dense(settings, scale, clipping, tables or 0.0)[1]
        with contextlib.ExitStack() as held:
            for store in self._stores:
                held.enter_context(records_of(store).steps)  # Commits fall between steps.
                if store.closed or store.readonly:
                    for param in self._stored:
                        if param.has_grad:
                            param._check_writable()
            for entry in sparse:
                held.enter_context(entry._rows.stepping)
            return self._step_all(sparse, settings, scale, clipping, tables)

    def discard(self) -> None:
        for entry in self._entries:
            entry.zero_grad()

    def _spoiled(self, entry: Entry) -> FloatingPointError:
        self.discard()
        return FloatingPointError(
            f"the gradient of {entry._label} is not finite, so this step's gradients were discarded and nothing changed"
        )

    def _step_all(
        self,
        sparse: list[Entry],
        settings: np.ndarray,
        scale: float,
        clipping: Clipping,
        tables: float | None,
    ) -> float:
        due: list[tuple[Any, Taken]] = []
        total = tables or 0.0
        for entry in sparse:
            if (taken := entry._rows.take()) is None:
                continue
            if not entry.requires_grad:
                taken.finish()
                continue
            rows, rule = taken.gradient.rows, self.owners[entry][0]
            if not row_kernels.all_finite[rows.dtype](rows):
                raise self._spoiled(entry)
            if not isinstance(entry, Param):
                rule.check_table(entry)
            elif not entry._cell.locked(functools.partial(_stays_sparse, rule, entry, taken)):
                continue
            due.append((entry, taken))
            if clipping[1] < math.inf and (tables is None or isinstance(entry, Param)):
                total = step.add_power_sum(total, rows, clipping[2])

        scale, norm = self._step_dense(settings, scale, clipping, total)
        for entry, taken in due:
            rule, start = self.owners[entry]
            arguments = rule, entry, taken, settings[start:], Scaling(scale, clipping[0])
            if isinstance(entry, Param):
                entry._cell.locked(functools.partial(_update_rows, *arguments))
            else:
                _update_rows(*arguments)
        return norm

    def _step_dense(
        self, settings: np.ndarray, scale: float, clipping: Clipping, total: float
    ) -> tuple[float, float]:
        while True:
            status, k, clipped, norm = self._dense.run(address(settings), scale, *clipping, total)
            if status == step.OK:
                return clipped, norm
            if status == step.SPOILED:
                raise self._spoiled(self._params[k])
            self.owners[self._params[k]][0].check(status, self._params[k])
            for k, param in enumerate(self._params):
                if param._cell.words[cell.HAS_GRADIENT]:
                    rule = self.owners[param][0]
                    self._dense.set_kernel(k, rule.kernel(param.dtype))
                    param._cell.locked(functools.partial(rule.prepare, param, param._by_rows))


def _stays_sparse(rule: Rule, param: Param, taken: Taken) -> bool:
    """A Param that is also used whole, as a tied output layer is, gets one dense update of the sum."""
    rule.kernel(param.dtype)
    if not param._cell.words[cell.HAS_GRADIENT] and (param._state is None or rule.prepare(param, True)):
        return True
    rule.fold(param, taken.gradient)
    taken.finish()
    return False


def _update_rows(rule: Rule, entry: Entry, taken: Taken, settings: np.ndarray, scaling: Scaling) -> None:
    try:
        if isinstance(entry, Param):
            rule.update_param_rows(entry, taken.gradient, settings, scaling)
        else:
            rule.update_table(entry, taken.gradient, settings, scaling)
    finally:
        taken.finish()  # After a failure some rows may have moved, and must not move twice.
