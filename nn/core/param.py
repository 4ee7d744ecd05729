"""A trainable value with its gradient and its optimizer's state."""

import weakref
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np
import numpy.typing as npt

import storage
from ag import Node
from ag.backend import (
    FLOAT32,
    INT64,
    REPLAYED,
    Parameter,
    Trainable,
    as_array,
    explain_in_class,
    reads,
    row_gradients,
)
from nn.core import hints
from nn.core.payload import Payload
from nn.core.share import Share
from nn.core.state import OptimizerState
from nn.core.stored import keep
from storage.backend import Records

Kind = Literal["weight", "bias", "undefined"]


class Param(Parameter):
    """A value that is trained, its gradient, and its optimizer's state. Any number of threads may share it.

    Args:
        value: Copied. float32 and float64 arrays keep their type, and anything else becomes float32.
        name: Shown in errors and pictures. A module's paths do not depend on it.
        kind: "weight", "bias" or "undefined", for choosing Params by kind.
        requires_grad: False freezes it: gradients are ignored.
        store: Keeps the value and the payload there under `name`. A stored entry wins over `value`.
    """

    _takes_integers = False

    def __init__(
        self,
        value: npt.ArrayLike,
        *,
        name: str = "",
        kind: Kind = "undefined",
        requires_grad: bool = True,
        store: "storage.Store | None" = None,
    ) -> None:
        array = as_array(numbers_of(value))
        if array.dtype == object:
            raise TypeError("a Param holds numbers, not strings")
        if array.dtype.kind != "f":
            array = array.astype(INT64 if self._takes_integers else FLOAT32)
        super().__init__(array)
        self._path = ""  # Where a module last found it, for errors.
        self._store: storage.Store | None = None
        self._stored_as: str | None = None
        self._state: OptimizerState | None = None
        self._by_rows = False  # Whether lookups read it, so that each row needs a step count of its own.
        self._share: Share | None = None  # If it is only this process's rows of a larger Param.
        # A store that is dropped with its model commits after the garbage collector has run their finalizers, and
        # the cell's would free the value. The collector does not track arrays, so this one lasts to the true end.
        self._lifetime = np.empty(0)
        weakref.finalize(self._lifetime, id, self._cell).atexit = False
        self.name, self.kind = name, kind
        self._cell.native.trainable = bool(requires_grad)
        if store is not None:
            if not name:
                raise ValueError("a Param needs a name to be kept in a store")
            keep(store, {name: self})

    @property
    def name(self) -> str:
        """Its name in messages."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Param's name must be a str, got {type(name).__name__}")
        if self._stored_as is not None and self._stored_as == self.name != name:
            raise ValueError(
                f"Param {self.name!r} is kept in a store under that name, so it cannot be renamed"
            )
        self._name = name

    @property
    def kind(self) -> Kind:
        """What it is for, such as "weight" or "bias", by which `parameters(kind=)` chooses."""
        return self._kind

    @kind.setter
    def kind(self, kind: Kind) -> None:
        if kind not in get_args(Kind):
            raise ValueError(f"kind must be 'weight', 'bias' or 'undefined', got {kind!r}")
        self._kind = kind

    @property
    def requires_grad(self) -> bool:
        """Assign False to freeze it, which also discards its gradient."""
        reads.report(getattr, self, "requires_grad")
        return bool(self._cell.native.trainable)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        def change() -> None:
            self._cell.native.trainable = bool(wanted)
            if not wanted:
                self.zero_grad()

        self._cell.locked(change)
        Trainable._start_generation()

    @property
    def value(self) -> np.ndarray:
        """The current value, read-only and not copied. Later updates leave this array as it is."""
        if reads.state.listener is not None:
            raise RuntimeError(
                f"compile: {REPLAYED} the value of {self._label}. Use the Param itself as an operand"
            )
        return self._cell.read()

    @value.setter
    def value(self, value: Any) -> None:
        raise AttributeError(
            "a Param's value is read-only; call replace_value(v), or update(fn) to keep training"
        )

    def item(self) -> Any:
        """The value as a Python number. It must have one element."""
        if self.numel() != 1:
            raise ValueError(f"{self._label} of shape {self.shape} is not one number")
        return self.value.item()

    def __float__(self) -> float:
        return float(self.item())

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self._label} is neither true nor false; test `is not None`, or read .item()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        value = self.value
        if self.requires_grad:
            raise TypeError(
                f"{self._label} is trained, so it cannot be given to NumPy: no gradient would flow back. Use "
                "ag's operators on g.wrap(param). If only the numbers are wanted, pass param.value"
            )
        return np.array(value, dtype, copy=copy)

    @property
    def has_grad(self) -> bool:
        """Whether it has a gradient that no step has used."""
        reads.report(getattr, self, "has_grad")
        return self._cell.has_gradient

    @property
    def grad(self) -> np.ndarray | None:
        """A copy of the gradient since the last step, or None. Gradients of single rows are filled in."""
        return self._gradient()

    def accumulate_grad(self, gradient: npt.ArrayLike) -> None:
        """Adds to the gradient, unless the Param is frozen."""
        array = self._like(gradient, "accumulate_grad")
        if self.requires_grad:
            self._cell.add_gradient(array)

    def zero_grad(self) -> None:
        """Discards the gradient, so that `grad` is None."""
        self._cell.discard_gradient()

    def apply_delta(self, delta: npt.ArrayLike) -> None:
        """Subtracts `delta` from the value. Keeps the payload."""
        array = self._like(delta, "apply_delta")
        self.update(lambda value: value - array)

    def replace_value(self, value: npt.ArrayLike) -> None:
        """Sets a new value of the same shape. Clears the payload, which described the old one."""
        array = self._like(value, "replace_value")
        self._restore(array, None)

    def update(self, fn: Callable[[np.ndarray], npt.ArrayLike]) -> None:
        """Sets the value to `fn(value)`, with no other update in between. Keeps the payload and the gradient."""
        self._change(lambda: self._cell.write(self._like(fn(self.value), "update")))

    @property
    def payload(self) -> Payload | None:
        """A copy of the optimizer's state, or None before the first step."""
        reads.report(self._version)
        return self._cell.locked(lambda: self._state.payload() if self._state else None)

    def set_payload(self, payload: Payload | None) -> None:
        """Sets the optimizer's state to a copy of `payload`. The next step checks that it fits the rule."""
        if not isinstance(payload, Payload | None):
            raise TypeError(f"set_payload: expected an nn.Payload, got {type(payload).__name__}")
        self._restore(None, payload)

    def clear_payload(self) -> None:
        """Drops the optimizer's state."""
        self.set_payload(None)

    def __repr__(self) -> str:
        details = [repr(self.name)] if self.name else []
        details.append(str(self._plan.spec))
        if self._kind != "undefined":
            details.append(self._kind)
        if not self.requires_grad and not isinstance(self, Buffer):
            details.append("frozen")
        return f"<{type(self).__name__} {' '.join(details)}>"

    def __reduce__(self) -> Any:
        # A copy has the value and the payload. It has no gradient, and no store keeps it.
        return self._revive, (*self._snapshot(), self.name, self._kind, self.requires_grad, self._by_rows)

    @classmethod
    def _revive(
        cls, value: np.ndarray, payload: Payload | None, name: str, kind: Kind, trained: bool, by_rows: bool
    ) -> Self:
        param = cls.__new__(cls)
        Param.__init__(param, value, name=name, kind=kind, requires_grad=trained)
        param._by_rows = by_rows
        param.set_payload(payload)
        return param

    def _like(self, value: npt.ArrayLike, action: str) -> np.ndarray:
        array = as_array(numbers_of(value), self.dtype if self.dtype.kind == "f" else FLOAT32)
        if array.shape != self.shape:
            raise ValueError(
                f"{action}: {self._label} has shape {self.shape}, but the array has {array.shape}"
            )
        if array.dtype != self.dtype and not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{action}: {self._label} holds {self.dtype}, but the array holds {array.dtype}")
        return array

    # For the library: graphs, optimizers, lookups and stores.

    @property
    def _label(self) -> str:
        title, name = type(self).__name__, self.name or self._path
        return f"{title} {name!r}" if name else f"{title} #{self.id} {self._plan.spec}"

    def _gradient(self) -> np.ndarray | None:
        def read() -> np.ndarray | None:
            if not self.has_grad:
                return None
            dense = self._cell.native.has_gradient
            total = self._cell.gradient.copy() if dense else np.zeros(self.shape, self.dtype)
            if sparse := row_gradients.read(self._cell, self._label):
                total[sparse.keys] += sparse.rows
            return total

        reads.report(self._gradient_bytes)
        return self._cell.locked(read)

    def _gradient_bytes(self) -> bytes | None:
        """Stands in for a version of the gradient, since nothing counts its changes."""
        return None if (gradient := self._gradient()) is None else gradient.tobytes()

    def _kept_in(self) -> Records | None:
        return None if self._store is None else self._store._session.records

    def _check_writable(self) -> None:
        """A change that its store could never keep would be lost without a word."""
        if (store := self._store) is not None and (store.closed or store.readonly):
            condition = "closed" if store.closed else "read-only"
            serving = "To serve a model, run it with training=False. " if isinstance(self, Buffer) else ""
            raise ValueError(
                f"{self._label} is kept in the store {store.path}, which is {condition}. {serving}"
                "To change it, attach the model to a store that is open for writing, or use a copy.deepcopy"
            )

    def _change(self, action: Callable[[], None]) -> None:
        self._check_writable()
        self._cell.locked(action)

    def _snapshot(self) -> tuple[np.ndarray, Payload | None]:
        return self._cell.locked(lambda: (self._cell.read(), self.payload))

    def _restore(self, value: np.ndarray | None, payload: Payload | None) -> None:
        self._change(lambda: self._prepare_restore(value, payload)())

    def _prepare_restore(self, value: np.ndarray | None, payload: Payload | None) -> Callable[[], None]:
        """Allocates, and gives the function that sets the value and the payload. Both need the mutex."""
        state = OptimizerState(payload) if payload else None
        write = None if value is None else self._cell.prepare_write(value)

        def restore() -> None:
            if write is not None:
                write()
            self._set_state(state)

        return restore

    def _set_state(self, state: OptimizerState | None) -> None:
        self._cell.native.payload = 0  # Native code must never see the address of a state that is gone.
        self._state = state
        self._cell.native.payload = state.address if state else 0
        self._cell.native.changes += 1


def numbers_of(value: Any) -> Any:
    """For a call that only copies numbers, and so may take those of a Param or a node."""
    return value.value if isinstance(value, (Param, Node)) else value


def restore_payload(param: Param, payload: Payload | None) -> None:
    """`set_payload`, for a payload that belongs with weights that may be loaded after it."""
    param.set_payload(payload)
    if state := param._state:
        state.mark_restored()


def load_value(param: Param, value: np.ndarray) -> None:
    """`replace_value`, except that a payload from `restore_payload` stays if no step has used it."""
    if (state := param._state) and state.is_restored:
        param.update(lambda _: value)
    else:
        param.replace_value(value)


explain_in_class(Param, hints.PARAM)


class Buffer(Param):
    """A module's value that is saved and stored but never trained, such as a running mean. It may hold int64."""

    _takes_integers = True

    def __init__(self, value: npt.ArrayLike, *, name: str = "", store: "storage.Store | None" = None) -> None:
        super().__init__(value, name=name, requires_grad=False, store=store)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise ValueError(f"{self._label} cannot be trained; make it an nn.Param")
