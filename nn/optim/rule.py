"""An optimizer's rule, bound to its settings: how it meets a dense Param, rows in memory, and a table."""

import dis
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.backend import CompileError, KernelGuard, frozen, row_gradients
from nn.core import state
from nn.core.param import Param
from nn.core.payload import Payload
from nn.core.table_param import TableParam
from nn.optim import entries
from nn.optim.constraints import Clamp, Constraint
from nn.optim.rule_kernel import is_builtin, is_elementwise, rule_kernel
from nn.optim.schedules import value_of
from storage.backend import Column

_layouts = itertools.count(1)
_STEPS = Column(state.ROW_STEPS, 1, np.int64)
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_RESERVED = ("value", "grad", "step", state.ROW_STEPS)
# One guard counts the changes over all compilations of a rule.
_guard_of = functools.lru_cache(256)(KernelGuard)


def _rebound(function: Any) -> set[str]:
    """The local names that a function assigns to, other than by an operator such as `-=`."""
    names: set[str] = set()
    for before, now in itertools.pairwise(dis.get_instructions(function)):
        if now.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            # From Python 3.13 one instruction may store a name, and then store or load another.
            stored = [now.argval] if isinstance(now.argval, str) else now.argval[: now.opname.count("STORE")]
            is_in_place = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
            names.update(stored[is_in_place:])
    return names


class Rule:
    def __init__(self, optimizer: Any, range_of: Callable[[str], tuple[float, float]]) -> None:
        """`range_of` gives a setting's lowest value, and the one that it must stay below."""
        self._range_of = range_of
        self.optimizer, self.label = optimizer, type(optimizer).__name__
        self._update = inspect.getattr_static(optimizer, "update")
        if not isinstance(self._update, staticmethod):
            raise TypeError(f"{self.label}.update must be a @staticmethod, since it is compiled")
        self._update = self._update.__func__
        self._guard = None if is_builtin(self._update) else _guard_of(f"{self.label}.update", self._update)
        if self._guard:
            self._version, self._update = self._guard.version(), frozen(self._update)
        self.state = self._state(2)
        self._check_state()
        names = tuple(inspect.signature(self._update).parameters)
        if "value" not in names or len(names) != self._update.__code__.co_argcount:
            raise TypeError(
                f"{self.label} needs a @staticmethod update(value, grad, ...) whose arguments are plain names"
            )
        if lost := _rebound(self._update) & {"value", *self.state}:
            name = min(lost)
            raise TypeError(
                f"{self.label}.update assigns to the name {name!r}, which would not change the array; "
                f"write {name}[:] = ... instead"
            )
        self._counts_steps = "step" in names
        self.settings = tuple(name for name in names if name not in ("value", "grad", "step", *self.state))
        if missing := [name for name in self.settings if not hasattr(optimizer, name)]:
            raise TypeError(
                f"{self.label}.update takes {missing[0]!r}, which is neither in state() nor an attribute"
            )
        self._given = operator.attrgetter("constraint", "constraint", *self.settings)  # Always a tuple.
        # All that a step depends on. While it stays equal, nothing is checked again.
        self.read: Callable[[Any], tuple[Any, ...]] = self._given
        if guard := self._guard:
            given = self._given
            self.read = lambda optimizer: (*given(optimizer), guard.version())
        self.layout = next(_layouts)

    def _state(self, width: int) -> dict[str, tuple[int, float]]:
        wanted = self.optimizer.state(width).items()
        return {name: size if isinstance(size, tuple) else (size, 0.0) for name, size in wanted}

    def _check_state(self) -> None:
        for name, (size, _) in self.state.items():
            if name in _RESERVED or not isinstance(size, int | np.integer) or size < 0:
                raise ValueError(
                    f"{self.label}.state must give lengths from 0, under names other than "
                    f"{', '.join(_RESERVED)}; got {name!r}: {size!r}"
                )

    def is_current(self) -> bool:
        """False once a setting has changed which state there is, as a momentum that leaves 0 does, or once a value
        that is compiled into a user's rule has changed."""
        return self.state == self._state(2) and (not self._guard or self._guard.version() == self._version)

    def is_elementwise(self, whole_rows: bool = False) -> bool:
        """Whether a Param can be updated in parts. If those are whole rows of a matrix, any constraint allows it."""
        constraint = self.optimizer.constraint
        return is_elementwise(self._update) and (whole_rows or isinstance(constraint, Clamp | None))

    def numbers(self, steps: int, epoch: int) -> list[float]:
        """The settings for one step, checked, as the kernel wants them."""
        constraint, _, *settings = self._given(self.optimizer)
        if not isinstance(constraint, Constraint | None):
            raise TypeError(
                f"constraint must be a Clamp, MaxNorm or UnitNorm of nn.optim, got {constraint!r}"
            )
        values = list(constraint._settings if constraint else (0, 0, 0))
        for name, setting in zip(self.settings, settings, strict=True):
            value: Any = value_of(setting, steps, epoch)
            if not isinstance(value, _NUMBERS):
                raise TypeError(
                    f"{self.label}: {name} must be a number or a function of the step, got {value!r}"
                )
            low, high = self._range_of(name)
            if not (math.isfinite(value) and low <= value < high):
                bounds = f" and at least {low}" if low > -math.inf else ""
                bounds += f" and below {high}" if high < math.inf else ""
                when = f" at step {steps}" * callable(setting)
                raise ValueError(f"{self.label}: {name} must be finite{bounds}, got {value}{when}")
            values.append(float(value))
        return values

    def kernel(self, dtype: np.dtype) -> int:
        try:
            return rule_kernel(self._update, tuple(self.state), self.settings, dtype)
        except CompileError as error:
            raise TypeError(f"{self.label}.update cannot be compiled by Numba: {error}") from None

    def _check_owner(self, entry: Param | TableParam, label: str | None) -> None:
        if label not in (None, self.label):
            raise ValueError(
                f"{entry._label} carries the state of {label}, which {self.label} cannot use. To start afresh, "
                "clear it: for p in model.parameters(): p.clear_payload()"
            )

    def prepare(self, param: Param, by_rows: bool) -> None:
        """Makes or checks a Param's payload, with its mutex held."""
        kept = param._state or state.OptimizerState(Payload(self.label, 0, {}))
        if kept.native.layout != self.layout:
            self._check_owner(param, kept.label)
            by_rows = len(param.shape) == 2 and (state.ROW_STEPS in kept.data or (by_rows and not kept.data))
            rows, width = param.shape if by_rows else (1, param._plan.spec.size)
            wanted = {
                name: (param.shape if size == width else (rows, size) if by_rows else (size,), fill)
                for name, (size, fill) in self._state(width).items()
            }
            try:
                kept.fit(self.layout, param.dtype, rows if by_rows else None, wanted)
            except ValueError as error:
                raise ValueError(
                    f"{self.label} cannot step {param._label}: {error}. Call clear_payload()"
                ) from None
            param._set_state(kept)

    def check_table(self, entry: TableParam) -> None:
        entry._open_table.check_writable()
        self._check_owner(entry, entry._open_table.rule)

    def borrow_state(self, entry: TableParam, text: bool) -> tuple[int, np.ndarray]:
        """Gives a table the rule's state. Returns its layout, and its `StateArrays`."""
        wanted = self._state(entry.table.dim)
        columns = [Column(name, size, entry.dtype, fill) for name, (size, fill) in wanted.items() if size]
        # A rule without state has no use for step counts, and its tables stay as small as their rows.
        counts_steps = self._counts_steps and bool(columns or not wanted)
        layout, numbers = entry._open_table.lend(text, columns + [_STEPS] * counts_steps, self.label)
        given, widths = iter(numbers), [size for size, _ in wanted.values()]
        listed = [next(given) if size else 0 for size in widths]
        return layout, state.in_columns(numbers[-1] if counts_steps else 0, listed, widths)

    def error_for(self, status: int, entry: Param | TableParam) -> Exception:
        if status == entries.NO_SPARE:
            return MemoryError(f"no memory for a new value of {entry._label}")
        if status == entries.FAILED:
            return RuntimeError(
                f"{self.label}.update raised an exception on {entry._label}, which is printed above"
            )
        if status == entries.OVERFLOW:
            # A FloatingPointError would say that nothing has changed, and that the batch can be skipped.
            return OverflowError(
                f"{self.label} would have made values of {entry._label}, or their state, infinite or NaN. Those stay "
                "as they were, and the others have taken the step. Lower lr, set clip_grad_norm, or keep eps above 0; "
                "if the state was not finite before, call clear_payload()"
            )
        if status == entries.NESTED:
            return RuntimeError(f"step() cannot be called from inside update() of {entry._label}")
        return row_gradients.error_for(status, entry._label)
