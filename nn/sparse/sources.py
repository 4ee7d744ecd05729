"""Where looked-up rows come from, and where their gradients go."""

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ag.backend import Trainable, impl_of
from nn.core.param import Param
from nn.core.row_gradients import KeyList, RowGradient
from nn.core.table_param import TableParam
from nn.core.tree import Impl
from nn.sparse import kernels


class RowSource(Protocol):
    dim: int
    dtype: np.dtype
    trainable: Trainable

    def flatten(self, keys: np.ndarray) -> KeyList:
        """A graph's keys as flat keys of the right type."""

    def fetch(self, keys: KeyList) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the rows for keys without repeats, and which of them count as present."""

    def delivery(self, gradient: RowGradient) -> Callable[[], None]:
        """The function that adds a gradient to those that wait for a step."""


class ParamRows:
    """The rows of a matrix in memory."""

    def __init__(self, name: str, weight: Param, padding: int | None) -> None:
        if not isinstance(weight, Param) or len(weight.shape) != 2:
            raise TypeError(f"{name}: the weight must be a Param of shape (rows, dim), got {weight!r}")
        self._name, self._weight, self._padding = name, impl_of(weight), padding
        self.trainable: Trainable = self._weight
        self.dim, self.dtype = weight.shape[1], weight.dtype
        self._weight.by_rows = True

    def flatten(self, keys: np.ndarray) -> KeyList:
        if keys.dtype == object:
            raise TypeError(f"{self._name}: keys must be integers; for strings use a Stored{self._name}")
        return keys.flatten()  # A Buffer's value is read-only, which the kernels' signatures refuse.

    def fetch(self, keys: KeyList) -> tuple[np.ndarray, np.ndarray]:
        rows, count = np.empty((len(keys), self.dim), self.dtype), self._weight.shape[0]
        if (bad := kernels.copy_from_param[self.dtype](self._weight.cell.address, count, keys, rows)) >= 0:
            raise IndexError(
                f"{self._name}: key {keys[bad]} is out of range for {count} rows, 0 to {count - 1}"
            )
        return rows, np.asarray(keys) != (-1 if self._padding is None else self._padding)

    def delivery(self, gradient: RowGradient) -> Callable[[], None]:
        if self._padding is not None:  # Weight decay must not reach that row either.
            kept = np.asarray(gradient.keys) != self._padding
            gradient = RowGradient(*(np.asarray(part)[kept] for part in gradient))
        return functools.partial(_deliver, self._weight, gradient)


class TableRows:
    """The rows of a stored table. With `create`, unknown keys get rows."""

    def __init__(self, entry: TableParam, create: bool) -> None:
        self._entry, self._create, self._rows = impl_of(entry), create, impl_of(entry).rows
        self.trainable: Trainable = self._entry
        self.dim, self.dtype = entry.table.dim, entry.dtype
        self._router = self._rows.session.router

    def flatten(self, keys: np.ndarray) -> KeyList:
        if keys.dtype == object:
            return keys.ravel().tolist()
        return keys.flatten()

    def fetch(self, keys: KeyList) -> tuple[np.ndarray, np.ndarray]:
        if self._router:
            return self._router(self._entry, self._rows.as_keys(keys), self._create)
        self._entry.pending_rows.stepping.wait()  # A step holds the table, and helping it beats sleeping on it.
        rows, present = self._rows.fetch(self._rows.as_keys(keys), self._create)
        if rows.shape[1] != self.dim or rows.dtype != self.dtype:
            raise ValueError(
                f"{self._entry.label} was replaced by one of another width or type; build the model anew"
            )
        return rows, present

    def delivery(self, gradient: RowGradient) -> Callable[[], None]:
        if not self._create:  # Only training counts towards a key's admission.
            gradient = gradient._replace(counts=np.zeros_like(gradient.counts))
        return functools.partial(_deliver, self._entry, gradient)


def _deliver(entry: Impl, gradient: RowGradient) -> None:
    if entry.requires_grad:
        entry.pending_rows.add(gradient)
