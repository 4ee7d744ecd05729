"""Where looked-up rows come from, and what Python does when a lookup's kernel stops."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ag.backend import (
    NO_MEMORY,
    OTHER_USE,
    Linked,
    Lookup,
    RequestHeader,
    error_for,
    free_memory,
    state_instruction,
)
from nn.core.param import Param
from nn.core.table_param import TableParam
from nn.core.tree import Entry
from nn.sparse import state
from nn.sparse.state import (
    LookupState,
)
from storage.backend import NOT_READY, access

_instruction = functools.cache(state_instruction)


class RowSource(Lookup):
    """The rows of one lookup, which are `dim` floats of `dtype`."""

    trainable: Entry

    def __init__(self, name: str, entry: Entry, dim: int, finder: Linked) -> None:
        self.name, self.trainable, self.dim, self.dtype = name, entry, dim, entry._cell.dtype
        self._finder, self._copies = finder, False
        native = self._native = LookupState.blank()
        self.address = native.address
        native.cell, native.row_bytes, native.padding = entry._cell.address, dim * self.dtype.itemsize, -1

    def take_strings(self) -> None:
        self._native.has_text = 1

    def keep_copies(self) -> None:
        """For a backward kernel that reads the rows."""
        self._copies = True

    def copy(self) -> Self:
        native = self._native.copy()
        native.request = native.copies = native.gradient = native.is_supplied = 0
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"_native": native, "address": native.address}
        return other

    def select(self, positions: np.ndarray) -> Self:
        other = self.copy()
        if status := state.select_keys.call(other.address, self.address, positions):
            raise error_for(status, self.trainable._label)
        return other

    def load(self) -> None:
        self._native.source = self._finder.address()
        self._native.copier = state.keep_copies.address() if self._copies else 0

    def slow_path(self, status: int, operand: Callable[[int], Any]) -> None:
        if status == state.BAD_WEIGHTS:
            shapes = operand(0).shape, operand(2).shape
            raise ValueError(f"{self.name}: keys of shape {shapes[0]} came with weights of shape {shapes[1]}")
        if status == state.BAD_OFFSETS:
            count, offsets = operand(0).size, operand(1)
            bad = 0 if offsets[0] else 1 + np.argmax((offsets[1:] < offsets[:-1]) | (offsets[1:] > count))
            raise ValueError(
                f"{self.name}: offsets must start at 0 and rise to at most the {count} keys, "
                f"but offset {bad} is {offsets[bad]}"
            )
        if status == NO_MEMORY:
            raise error_for(status, self.trainable._label)
        self._find(status, operand)

    def _find(self, status: int, operand: Callable[[int], Any]) -> None:
        raise NotImplementedError

    def release(self, free: Any = free_memory) -> None:
        native = self._native
        request, copies, native.request, native.copies = native.request, native.copies, 0, 0
        if request:
            free(request)
        if copies:
            free(copies)

    def __del__(self, free: Any = free_memory) -> None:  # At exit, globals may be gone.
        if "_native" in self.__dict__:
            self.release()
            if self._native.gradient:
                free(self._native.gradient)

    def release_kernel(self) -> int:
        return _instruction(state.release_rows, self.dtype)

    def delivery_kernel(self) -> int:
        return _instruction(state.deliver, self.dtype)


class ParamRows(RowSource):
    """The rows of a matrix in memory."""

    def __init__(self, name: str, weight: Param, padding: int | None) -> None:
        if not isinstance(weight, Param) or len(weight.shape) != 2:
            raise TypeError(f"{name}: the weight must be a Param of shape (rows, dim), got {weight!r}")
        super().__init__(name, weight, weight.shape[1], state.from_param)
        native, weight._by_rows = self._native, True
        native.row_count = weight.shape[0]
        self.padding, native.padding = padding, -1 if padding is None else padding
        self.signature = self.trainable, padding

    def take_strings(self) -> None:
        raise TypeError(f"{self.name}: keys must be integers; for strings use a Stored{self.name}")

    def _find(self, status: int, operand: Callable[[int], Any]) -> None:
        keys, count = operand(0), self._native.row_count
        bad = keys[(keys < 0) | (keys >= count)][0]
        raise IndexError(f"{self.name}: key {bad} is out of range for {count} rows, 0 to {count - 1}")


class TableRows(RowSource):
    """The rows of a stored table. In `training`, unknown keys get rows, and keys count towards their admission.

    Without `count`, the lookup leaves no trace but its gradient.
    """

    supplied: object = None  # What the sources point into, if the rows came from other processes.

    def __init__(self, name: str, entry: TableParam, training: bool, count: bool) -> None:
        open_table = self._open_table = entry._open_table
        self.router = open_table.session.router
        super().__init__(name, entry, entry.table.dim, state.from_python if self.router else state.from_table)
        native = self._native
        creates = training and count and entry._gains_rows
        native.table, native.create = open_table.descriptor.address, creates
        if count:
            native.count_mask, native.count_flag = (-1, 0) if training else (0, OTHER_USE)
        self.signature = self.trainable, training, count, creates
        if not self.router and open_table.settings.dtype != self.dtype:
            self.keep_copies()

    def create_no_rows(self) -> None:
        self._native.create = False

    def _has_current_request(self) -> bool:
        """Whether its request has the table's unknown key, which is known once the table is ready."""
        table, native = self._open_table, self._native
        if not (described := table.descriptor.native).ready:
            access.slow_path(table, NOT_READY, RequestHeader.at(native.request).copy())
        return described.unknown == native.unknown

    def _find(self, status: int, operand: Callable[[int], Any]) -> None:
        if status == state.FETCH:
            assert self.router
            lookups = [self, *(other for other, run in self.companions if run() == state.FETCH)]
            # Otherwise the kernels make their requests again.
            if sum(map(TableRows._has_current_request, lookups)) == len(lookups):  # type: ignore[arg-type]
                self.router(lookups)
            return
        open_table, request = self._open_table, RequestHeader.at(self._native.request).copy()
        if status == state.NEEDS_COPIER:
            self.keep_copies()
            return self.load()
        if status == NOT_READY:
            open_table.as_keys(operand(0).flat[:1])  # This names a key of the wrong type.
        access.slow_path(open_table, status, request)
