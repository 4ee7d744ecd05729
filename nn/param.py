"""A trainable value with its gradient and its optimizer's state."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np
import numpy.typing as npt

import storage
from ag import recording
from ag.habits import explain_in_class
from ag.native import cell, reads
from ag.parameter import Keeper, Parameter
from ag.spec import FLOAT32, INT64, as_array
from nn import guards, habits
from nn.native.state import State
from nn.payload import Payload
from nn.sparse.gradient import PendingRows
from storage.backend import records_of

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
    _guard_holders = staticmethod(guards.guard_holders)
    _name: str

    def __init__(
        self,
        value: npt.ArrayLike,
        *,
        name: str = "",
        kind: Kind = "undefined",
        requires_grad: bool = True,
        store: "storage.Store | None" = None,
    ) -> None:
        array = as_array(value)
        if array.dtype == object:
            raise TypeError("a Param holds numbers, not strings")
        if array.dtype.kind != "f":
            array = array.astype(INT64 if self._takes_integers else FLOAT32)
        super().__init__(array)
        self._id = self._new_id()
        self._store: storage.Store | None = None
        self._stored_as: str | None = None
        self._state: State | None = None
        self._rows = PendingRows()
        self._by_rows = False  # Whether lookups read it, so that each row needs a step count of its own.
        self._path = ""  # Where a module last found it, for errors.
        self.name, self.kind = name, kind
        self._cell.words[cell.TRAINABLE] = bool(requires_grad)
        if store is not None:
            from nn.attachment import keep_named

            keep_named(self, store)

    @property
    def id(self) -> int:
        """A number that no other Param of this process has. Nothing changes it; a copy gets its own."""
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a Param's name must be a str, got {type(name).__name__}")
        if self._stored_as is not None and self._stored_as == self._name != name:
            raise ValueError(
                f"Param {self._name!r} is kept in a store under that name, so it cannot be renamed"
            )
        self._name = name

    @property
    def kind(self) -> Kind:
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
        return bool(self._cell.words[cell.TRAINABLE])

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        def change() -> None:
            self._cell.words[cell.TRAINABLE] = bool(wanted)
            if not wanted:
                self.zero_grad()

        self._cell.locked(change)
        self._changed()

    @property
    def value(self) -> np.ndarray:
        """The current value, read-only and not copied. Later updates leave this array as it is."""
        if reads.state.listener is not None:
            raise RuntimeError(
                f"{recording.REPLAYED} the value of {self._label}. Use the Param itself as an operand"
            )
        return self._cell.read()

    @value.setter
    def value(self, value: Any) -> None:
        raise AttributeError(
            "a Param's value is read-only; call replace_value(v), or update(fn) to keep training"
        )

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"{self._label} of shape {self.shape} is not one number")
        return self.value.item()

    def __float__(self) -> float:
        return float(self.item())

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self._label} is neither true nor false; test `is not None`, or read .item()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype, copy=copy)

    @property
    def has_grad(self) -> bool:
        reads.report(getattr, self, "has_grad")
        return bool(self._cell.words[cell.HAS_GRADIENT] or self._rows)

    @property
    def grad(self) -> np.ndarray | None:
        """A copy of the gradient since the last step, or None. Gradients of single rows are filled in."""

        def read() -> np.ndarray | None:
            if not self.has_grad:
                return None
            dense = self._cell.words[cell.HAS_GRADIENT]
            total = self._cell.gradient.copy() if dense else np.zeros(self.shape, self.dtype)
            for part in self._rows.peek():
                total[part.keys] += part.rows
            return total

        reads.report(self._gradient_bytes)
        return self._cell.locked(read)

    def accumulate_grad(self, gradient: npt.ArrayLike) -> None:
        """Adds to the gradient, unless the Param is frozen."""
        array = self._like(gradient, "accumulate_grad")
        if self.requires_grad:
            self._cell.add_gradient(array)

    def zero_grad(self) -> None:
        """Discards the gradient, so that `grad` is None."""

        def discard() -> None:
            self._cell.words[cell.HAS_GRADIENT] = 0
            self._rows.clear()

        self._cell.locked(discard)

    def apply_delta(self, delta: npt.ArrayLike) -> None:
        """Subtracts `delta` from the value. Keeps the payload."""
        array = self._like(delta, "apply_delta")
        self.update(lambda value: value - array)

    def replace_value(self, value: npt.ArrayLike) -> None:
        """Sets a new value of the same shape. Clears the payload, which described the old one."""
        array = self._like(value, "replace_value")
        self._change(lambda: self._prepare_restore(array, None)())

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
        self._change(lambda: self._prepare_restore(None, payload)())

    def clear_payload(self) -> None:
        self.set_payload(None)

    def __repr__(self) -> str:
        details = [repr(self._name)] * bool(self._name) + [str(self._plan.spec)]
        details += [self._kind] * (self._kind != "undefined")
        details += ["frozen"] * (not self.requires_grad and not isinstance(self, Buffer))
        return f"<{type(self).__name__} {' '.join(details)}>"

    def __reduce__(self) -> Any:
        # A copy has the value and the payload. It has no gradient, and no store keeps it.
        value, payload = self._snapshot()
        return type(self)._revive, (value, payload, self._name, self._kind, self.requires_grad, self._by_rows)

    @classmethod
    def _revive(
        cls, value: np.ndarray, payload: Payload | None, name: str, kind: Kind, trained: bool, by_rows: bool
    ) -> Self:
        param = cls.__new__(cls)
        Param.__init__(param, value, name=name, kind=kind, requires_grad=trained)
        param._by_rows = by_rows
        param.set_payload(payload)
        return param

    @property
    def _label(self) -> str:
        name = self._name or self._path
        return (
            f"{type(self).__name__} {name!r}"
            if name
            else f"{type(self).__name__} #{self._id} {self._plan.spec}"
        )

    def _like(self, value: npt.ArrayLike, action: str) -> np.ndarray:
        array = as_array(value, self.dtype if self.dtype.kind == "f" else FLOAT32)
        if array.shape != self.shape:
            raise ValueError(
                f"{action}: {self._label} has shape {self.shape}, but the array has {array.shape}"
            )
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{action}: {self._label} holds {self.dtype}, but the array holds {array.dtype}")
        return array

    def _change(self, action: Callable[[], None]) -> None:
        self._check_writable()
        self._cell.locked(action)

    def _keeper(self) -> Keeper | None:
        return None if self._store is None else records_of(self._store)

    def _check_writable(self) -> None:
        """A change that its store could never keep would be lost without a word."""
        if (store := self._store) is not None and (store.closed or store.readonly):
            condition = "closed" if store.closed else "read-only"
            raise ValueError(
                f"{self._label} is kept in the store {store.path}, which is {condition}. "
                "Open it for writing and attach the model, or change a copy.deepcopy of the Param"
            )

    def _snapshot(self) -> tuple[np.ndarray, Payload | None]:
        return self._cell.locked(lambda: (self._cell.read(), self.payload))

    def _prepare_restore(self, value: np.ndarray | None, payload: Payload | None) -> Callable[[], None]:
        """Allocates, and gives the function that sets the value and the payload. Both need the mutex."""
        state = State(payload) if payload else None
        write = None if value is None else self._cell.prepare_write(value)

        def restore() -> None:
            if write is not None:
                write()
            self._set_state(state)

        return restore

    def _set_state(self, state: State | None) -> None:
        self._cell.words[cell.PAYLOAD] = 0  # Native code must never see the address of a state that is gone.
        self._state = state
        self._cell.words[cell.PAYLOAD] = state.address if state else 0
        self._cell.words[cell.CHANGES] += 1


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


explain_in_class(Param, habits.PARAM)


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
