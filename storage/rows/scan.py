"""Reading a whole keyspace as it is at one moment, while others go on changing it."""

from collections.abc import Iterable, Iterator

import numpy as np

from storage.format import segments
from storage.format.blobs import View
from storage.format.layout import DELETED, LIVE
from storage.format.segments import BATCH_BYTES, Batch
from storage.rows.keyspace import Keyspace


class Scan:
    """Make it with the store's lock held (exclusively, in a writer). Each `next` needs it shared."""

    def __init__(self, keyspace: Keyspace, *, columns: int, writable: bool, verify: bool = False) -> None:
        if keyspace.cache.used_bytes > 4 * BATCH_BYTES:
            keyspace.spill()
        self._view = View(keyspace.view.environment, pinned=True) if writable else keyspace.view
        self.row_format, self._what, self._columns, self._verify = (
            keyspace.row_format,
            keyspace.what,
            columns,
            verify,
        )
        directory = keyspace.loaded_directory()
        order = directory.in_order()
        self._entries = directory.entries[order[directory.entries[order, LIVE] > 0]]
        self._groups = segments.grouped(self._entries, self.row_format)
        cached = keyspace.cache.batch()
        cached = cached._replace(arrays=cached.arrays[:columns]).take(np.flatnonzero(cached.usage != DELETED))
        self._cached = [cached._replace(keys=cached.keys._replace(data=cached.keys.data.copy()))]

    def next(self) -> Batch | None:
        """A copy of some more rows, oldest first."""
        self._view.check()
        group = next(self._groups, None)
        if group is None:
            return self._cached.pop() if self._cached and len(self._cached[0].usage) else None
        batch = segments.concatenate(
            [
                segments.read(
                    self._view, self.row_format, entry, self._what, columns=self._columns, verify=self._verify
                )
                for entry in self._entries[group]
            ]
        )
        self._view.check()
        return batch


def resized(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same rows in batches of `size`, but for the last."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        start = 0
        while count + len(batch.usage) - start >= size:
            stop = start + size - count
            piece = batch.take(slice(start, stop))
            yield segments.concatenate([*held, piece]) if held else piece
            held, count, start = [], 0, stop
        if start < len(batch.usage):
            held.append(batch.take(slice(start, None)))
            count += len(batch.usage) - start
    if held:
        yield segments.concatenate(held)
