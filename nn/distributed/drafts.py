"""The next values of some Params, which no thread can read until the ranges of all ranks have arrived."""

from collections.abc import Mapping

import numpy as np

from ag.backend import (
    CURRENT,
    MUTEX,
    IntegerMatrix,
    Native,
    acquire,
    cell,
    copy_bytes,
    data_of,
    end_write,
    release,
    reserve,
    view_of,
    words,
)
from nn.core.param import Param

_SPARE, _unpin = cell.SPARE, cell.unpin

# A row for each Param: its cell, this rank's range in bytes, and the address of its draft while that is open.
_CELL, _START, _END, _DRAFT, _FIELDS = range(5)


@Native
def _open(table: IntegerMatrix) -> None:
    """Takes a spare version from each cell. A draft stays 0 if there is no memory."""
    for k in range(len(table)):
        row = data_of(table) + k * _FIELDS
        memory, start = words(row[_CELL]), row[_START]
        acquire(memory + MUTEX)
        if reserve(memory):
            copy_bytes(memory[_SPARE] + start, memory[CURRENT] + start, row[_END] - start)
        row[_DRAFT], memory[_SPARE] = memory[_SPARE], 0
        release(memory + MUTEX)


@Native
def _close(table: IntegerMatrix, publish: bool) -> None:
    for k in range(len(table)):
        row = data_of(table) + k * _FIELDS
        memory, draft, row[_DRAFT] = words(row[_CELL]), row[_DRAFT], 0
        if draft:
            acquire(memory + MUTEX)
            _unpin(memory[_SPARE])
            memory[_SPARE] = draft
            if publish:
                end_write(memory, draft)
            release(memory + MUTEX)


class Drafts:
    """The drafts of some Params. Each step opens them, fills them and closes them."""

    def __init__(self, ranges: Mapping[Param, slice]) -> None:
        self._params = list(ranges)
        rows = [
            (p._cell.address, own.start * p.dtype.itemsize, own.stop * p.dtype.itemsize, 0)
            for p, own in ranges.items()
        ]
        self._table = np.array(rows, np.int64).reshape(-1, _FIELDS)
        self._addresses = self._table[:, _DRAFT].data
        self._open, self._close = _open.call, _close.call

    def open(self) -> tuple[int, ...]:
        """Returns the drafts' addresses, with the current values in this rank's ranges. Call `close` even on errors."""
        self._open(self._table)
        addresses = tuple(self._addresses)
        if 0 in addresses:
            raise MemoryError(f"no memory for a new value of {self._params[addresses.index(0)]._label}")
        return addresses

    def values(self) -> list[np.ndarray]:
        return [
            view_of(at, p._cell.nbytes).view(p.dtype)
            for p, at in zip(self._params, self._addresses, strict=True)
        ]

    def close(self, publish: bool) -> None:
        self._close(self._table, publish)
