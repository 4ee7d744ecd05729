"""The next values of some Params, which no thread can read until the ranges of all ranks have arrived."""

from collections.abc import Mapping

import numpy as np

from ag.backend import (
    IntegerMatrix,
    Native,
    NativeCell,
    Ref,
    Struct,
    acquire,
    cell,
    copy_bytes,
    end_write,
    release,
    reserve,
    view_of,
)
from nn.core.param import Param

_unpin = cell.unpin  # A kernel cannot call a function through its module.


class _Member(Struct):
    cell: Ref[NativeCell]
    start: int  # This rank's range, in bytes.
    end: int
    draft: int  # Its address, while it is open.


@Native
def _open(table: IntegerMatrix) -> None:
    """Takes a spare version from each cell. A draft stays 0 if there is no memory."""
    for k in range(len(table)):
        row = _Member.of(table)[k]
        memory, start = row.cell, row.start
        acquire(memory.ref.mutex)
        if reserve(memory):
            copy_bytes(memory.spare + start, memory.current + start, row.end - start)
        row.draft, memory.spare = memory.spare, 0
        release(memory.ref.mutex)


@Native
def _close(table: IntegerMatrix, publish: bool) -> None:
    for k in range(len(table)):
        row = _Member.of(table)[k]
        memory, draft, row.draft = row.cell, row.draft, 0
        if draft:
            acquire(memory.ref.mutex)
            _unpin(memory.spare)
            memory.spare = draft
            if publish:
                end_write(memory, draft)
            release(memory.ref.mutex)


class Drafts:
    """The drafts of some Params. Each step opens them, fills them and closes them."""

    def __init__(self, ranges: Mapping[Param, slice]) -> None:
        self._params = list(ranges)
        rows = [
            _Member.values(
                cell=p._cell.address,
                start=own.start * p.dtype.itemsize,
                end=own.stop * p.dtype.itemsize,
                draft=0,
            )
            for p, own in ranges.items()
        ]
        self._table = np.array(rows, np.int64).reshape(-1, len(_Member.FIELDS))
        self._addresses = self._table[:, _Member.word_of("draft")].data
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
