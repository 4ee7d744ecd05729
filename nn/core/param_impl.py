"""What lies behind a Param. Optimizers, stores and lookups work with this."""

import weakref
from collections.abc import Callable

import numpy as np

import storage
from ag.backend import Dense, Keeper, cell, reads
from nn.core import row_gradients
from nn.core.payload import Payload
from nn.core.share import Share
from nn.core.state import OptimizerState


class ParamImpl(Dense):
    """`title` is the name of the Param's class."""

    def __init__(self, value: np.ndarray, title: str) -> None:
        super().__init__(value)
        self.shape, self.dtype, self._title = value.shape, value.dtype, title
        self.path = ""  # Where a module last found it, for errors.
        self.store: storage.Store | None = None
        self.stored_as: str | None = None
        self.state: OptimizerState | None = None
        self.by_rows = False  # Whether lookups read it, so that each row needs a step count of its own.
        self.share: Share | None = None  # If it is only this process's rows of a larger Param.
        # A store that is dropped with its model commits after the garbage collector has run their finalizers, and
        # the cell's would free the value. The collector does not track arrays, so this one lasts to the true end.
        self._lifetime = np.empty(0)
        weakref.finalize(self._lifetime, id, self.cell).atexit = False

    @property
    def label(self) -> str:
        name = self.name or self.path
        return f"{self._title} {name!r}" if name else f"{self._title} #{self.id} {self.plan.spec}"

    @property
    def requires_grad(self) -> bool:
        reads.report(getattr, self, "requires_grad")
        return bool(self.cell.words[cell.TRAINABLE])

    @property
    def has_grad(self) -> bool:
        reads.report(getattr, self, "has_grad")
        return self.cell.has_gradient

    def gradient(self) -> np.ndarray | None:
        def read() -> np.ndarray | None:
            if not self.has_grad:
                return None
            dense = self.cell.words[cell.HAS_GRADIENT]
            total = self.cell.gradient.copy() if dense else np.zeros(self.shape, self.dtype)
            if part := row_gradients.read(self.cell, self.label):
                total[part.keys] += part.rows
            return total

        reads.report(self._gradient_bytes)
        return self.cell.locked(read)

    def _gradient_bytes(self) -> bytes | None:
        """Stands in for a version of the gradient, since nothing counts its changes."""
        return None if (gradient := self.gradient()) is None else gradient.tobytes()

    def zero_grad(self) -> None:
        self.cell.discard_gradient()

    def keeper(self) -> Keeper | None:
        return None if self.store is None else self.store._session.records

    def check_writable(self) -> None:
        """A change that its store could never keep would be lost without a word."""
        if (store := self.store) is not None and (store.closed or store.readonly):
            condition = "closed" if store.closed else "read-only"
            serving = "To serve a model, run it with training=False. " if self._title == "Buffer" else ""
            raise ValueError(
                f"{self.label} is kept in the store {store.path}, which is {condition}. {serving}"
                "To change it, attach the model to a store that is open for writing, or use a copy.deepcopy"
            )

    def change(self, action: Callable[[], None]) -> None:
        self.check_writable()
        self.cell.locked(action)

    def payload(self) -> Payload | None:
        reads.report(self.version)
        return self.cell.locked(lambda: self.state.payload() if self.state else None)

    def snapshot(self) -> tuple[np.ndarray, Payload | None]:
        return self.cell.locked(lambda: (self.cell.read(), self.payload()))

    def restore(self, value: np.ndarray | None, payload: Payload | None) -> None:
        self.change(lambda: self.prepare_restore(value, payload)())

    def prepare_restore(self, value: np.ndarray | None, payload: Payload | None) -> Callable[[], None]:
        """Allocates, and gives the function that sets the value and the payload. Both need the mutex."""
        state = OptimizerState(payload) if payload else None
        write = None if value is None else self.cell.prepare_write(value)

        def restore() -> None:
            if write is not None:
                write()
            self.set_state(state)

        return restore

    def set_state(self, state: OptimizerState | None) -> None:
        self.cell.words[cell.PAYLOAD] = 0  # Native code must never see the address of a state that is gone.
        self.state = state
        self.cell.words[cell.PAYLOAD] = state.address if state else 0
        self.cell.words[cell.CHANGES] += 1
