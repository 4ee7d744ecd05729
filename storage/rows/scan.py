"""Reading a whole keyspace as it is at one moment, while others go on changing it."""

import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from ag.native.memory import address
from ag.native.structs import Ref, Struct
from storage.format import segments
from storage.format.blobs import View
from storage.format.keys import HashedKeys
from storage.format.layout import ALL_PAGES, CHECKED, DEAD, ID, LIVE, OFFSET, ROWS, SEAL, STRIDE, RowHeader
from storage.format.segments import KeyedRows
from storage.rows.cache import Cache
from storage.rows.keyspace import Keyspace

MOST_COPIED_BYTES = 4 * segments.BATCH_BYTES  # With more rows than this in the cache, a scan writes them out.
_SPAN_ROWS = 1024


class RowSpan(Struct):
    """Tells kernels where some rows are. Strides count bytes."""

    rows: int  # The address of the first one's values.
    row_stride: int
    row_count: int
    addresses: Ref[int]  # If the rows are scattered, the address of each, in place of `rows`. Otherwise null.
    cells: int  # The address of the first one's key.
    cell_stride: int
    text: int  # The address of the text that the keys refer to.
    text_bytes: int
    dead_bits: Ref[int]  # One for each row, or null if none is dead.


def lasting_view(keyspace: Keyspace, writable: bool) -> View:
    """While it lasts, the keyspace's present segments stay where they are."""
    return View.of_blobs(keyspace.view.file, keyspace.blobs.next_id) if writable else keyspace.view


class Scan:
    """Make it while nothing changes or writes the keyspace. Each `next` needs the store's lock shared.

    It leaves out the segments whose ids are below `first_blob`.
    """

    def __init__(self, keyspace: Keyspace, *, columns: int, writable: bool, first_blob: int = 0) -> None:
        self.view = lasting_view(keyspace, writable)
        self.row_format, self.count = keyspace.row_format, len(keyspace)
        self._what, self._columns, self._keyspace = keyspace.what, columns, weakref.ref(keyspace)
        directory = keyspace.loaded_directory()
        order = directory.in_order()
        wanted = (directory.entries[order, LIVE] > 0) & (directory.entries[order, ID] >= first_blob)
        self._numbers = order[wanted]
        self._entries = directory.entries[self._numbers]
        self._groups = segments.grouped(self._entries, self.row_format)
        self._cached = [_copy(cache, columns) for cache in (keyspace.cache, keyspace.frozen) if len(cache)]
        self._cached = [batch for batch in self._cached if len(batch.usage)]

    def most_text_bytes(self) -> int:
        """A bound on the text of all keys."""
        stored = int((self._entries[:, SEAL] >> 32).sum()) if self.row_format.text else 0
        return stored + sum(len(batch.keys.data) for batch in self._cached)

    def spans(self) -> tuple[np.ndarray, object]:
        """All rows where they lie, checked, instead of `next`; and what the spans point into.

        Call it before the keyspace can change. Whoever reads the rows must call `view.check` afterwards.
        """
        parts = [
            self._stored_spans(),
            *(spans_in_memory(batch.keys, batch.arrays[0]) for batch in self._cached),
        ]
        return np.concatenate([spans for spans, _ in parts]), parts

    def _stored_spans(self) -> tuple[np.ndarray, object]:
        if (self._entries[:, CHECKED] != ALL_PAGES).any() and (keyspace := self._keyspace()) is not None:
            self.view.check_whole(keyspace.directory.entries, self._numbers, CHECKED, self._what)
            self._entries = keyspace.directory.entries[self._numbers]
        entries, file = self._entries, self.view.file.mapped()
        sizes, is_earlier = entries[:, SEAL] >> 32, entries[:, STRIDE] == 0
        stride = np.where(is_earlier, self.row_format.earlier_stride, entries[:, STRIDE])
        if (entries[:, ROWS] * stride > sizes).any():
            raise self.view.damaged(f"the directory of {self._what} contradicts its blobs")
        payloads = address(file) + 8 * entries[:, OFFSET]
        bits = address(entries) + 8 * DEAD + entries.strides[0] * np.arange(len(entries))
        return _spans(
            len(entries), rows=payloads + np.where(is_earlier, 8, RowHeader.SIZE), row_stride=stride,
            row_count=entries[:, ROWS], cells=payloads, cell_stride=stride,
            text=payloads, text_bytes=sizes, dead_bits=bits,
        ), (file, entries)  # fmt: skip

    def next(self) -> KeyedRows | None:
        """A copy of some more rows, oldest first."""
        self.view.check()
        group = next(self._groups, None)
        if group is None:
            return self._cached.pop() if self._cached else None
        parts = segments.read(
            self.view, self.row_format, self._entries[group], self._what, columns=self._columns
        )
        batch = segments.concatenate(list(parts))
        self.view.check()
        return batch


def spans_in_memory(keys: HashedKeys, values: np.ndarray) -> tuple[np.ndarray, object]:
    """Spans, and what they point into. `values` is a matrix of stored rows, or the address of each."""
    cells = keys.spans[:, 0] << 32 | keys.spans[:, 1] if len(keys.spans) else keys.tags
    starts, stride = np.arange(0, len(cells), _SPAN_ROWS), values.strides[0]
    first = address(values) + starts * stride
    where = {"addresses": first} if values.ndim == 1 else {"rows": first, "row_stride": stride}
    return _spans(
        len(starts), **where, row_count=np.minimum(_SPAN_ROWS, len(cells) - starts), cells=address(cells) + 8 * starts,
        cell_stride=8, text=address(keys.data), text_bytes=len(keys.data),
    ), (cells, keys.data, values)  # fmt: skip


def _spans(count: int, **fields: np.ndarray | int) -> np.ndarray:
    """A matrix with a `RowSpan` in each row."""
    spans = np.zeros((count, len(RowSpan.FIELDS)), np.int64)
    for name, column in fields.items():
        spans[:, RowSpan.word_of(name)] = column
    return spans


def _copy(cache: Cache, columns: int) -> KeyedRows:
    batch = cache.live_rows(columns)
    return batch._replace(keys=batch.keys._replace(data=batch.keys.data.copy()))


def resized(batches: Iterable[KeyedRows], size: int) -> Iterator[KeyedRows]:
    """The same rows in batches of `size`, but for the last."""
    held: list[KeyedRows] = []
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
