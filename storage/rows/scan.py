"""Reading a whole keyspace as it is at one moment, while others go on changing it."""

from collections.abc import Iterable, Iterator

from storage.format import segments
from storage.format.blobs import View
from storage.format.layout import LIVE
from storage.format.segments import Batch
from storage.rows.cache import Cache
from storage.rows.keyspace import Keyspace


class Scan:
    """Make it while nothing changes or writes the keyspace. Each `next` needs the store's lock shared."""

    def __init__(self, keyspace: Keyspace, *, columns: int, writable: bool, verify: bool = False) -> None:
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
        self._cached = [_copy(cache, columns) for cache in (keyspace.cache, keyspace.frozen)]
        self._cached = [batch for batch in self._cached if len(batch.usage)]

    def next(self) -> Batch | None:
        """A copy of some more rows, oldest first."""
        self._view.check()
        group = next(self._groups, None)
        if group is None:
            return self._cached.pop() if self._cached else None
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


def _copy(cache: Cache, columns: int) -> Batch:
    batch = cache.batch()
    batch = batch._replace(arrays=batch.arrays[:columns]).take(cache.live_slots())
    return batch._replace(keys=batch.keys._replace(data=batch.keys.data.copy()))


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
