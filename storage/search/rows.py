"""Finds the rows that a search reads, and remembers where they are for as long as the table stays as it is."""

import weakref

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import copy_bytes
from ag.native.memory import address, aligned_bytes
from ag.sparse.requests import IN_FILE
from storage.engine import access
from storage.engine.open_table import OpenTable
from storage.format import segments
from storage.format.blobs import View
from storage.format.keys import HashedKeys
from storage.format.layout import CHECKED, LIVE
from storage.format.values import column, read_type
from storage.rows.keyspace import Keyspace
from storage.rows.scan import MOST_COPIED_BYTES, RowSpan, lasting_view, spans_in_memory
from storage.search import tiles
from storage.search.job import NativeRows

# So few rows are copied. Searching a copy needs no lock and no pin, which would take longer than the search.
SMALL_BYTES = 2 << 20

_NO_SPANS = np.empty((0, len(RowSpan.FIELDS)), np.int64)
_NO_SEGMENTS = np.empty(0, np.int64)


class Rows:
    """Some rows of one state of a table. `kept` is what the `spans` point into, beside the `numbers` of segments."""

    def __init__(
        self,
        table: OpenTable,
        count: int,
        spans: np.ndarray,
        kept: object,
        numbers: np.ndarray = _NO_SEGMENTS,
    ) -> None:
        settings = self.settings = table.settings
        self.count, self.spans, self._kept, self._numbers = count, spans, kept, numbers
        self.dtype, self.has_text = read_type(settings.dtype), settings.key_type == "str"
        self.longest_span = int(spans[:, RowSpan.word_of("row_count")].max(initial=1))
        self.version = table.current_token()
        self.is_in_file, self._changes = len(numbers) > 0, table.descriptor.native.changes
        if self.is_in_file:
            keyspace = table.keyspaces["rows"]
            self._epoch, self._checked = keyspace.native.epoch, keyspace.directory.entries[numbers, CHECKED]
        self._native = NativeRows.new(
            spans=address(spans), span_count=len(spans), row_count=count, dim=settings.dim, row_bytes=_row_bytes(table),
            stored={"float16": tiles.HALVES, "int8": tiles.BYTES}.get(settings.dtype, tiles.FLOATS),
            has_text=self.has_text, is_in_file=self.is_in_file,
            unknown=table.descriptor.special_key(settings.unknown_key),
            rounding=(settings.dim + 16) * float(np.finfo(self.dtype).eps),
        )  # fmt: skip
        self.address = self._native.address

    def is_current(self, table: OpenTable, keyspace: Keyspace) -> bool:
        """For rows in the file, it needs the store's lock. A lookup may since have found one of their pages damaged."""
        if self._changes != table.descriptor.native.changes or self.settings is not table.settings:
            return False
        return not self.is_in_file or (
            self._epoch == keyspace.native.epoch
            and not (self._checked & ~keyspace.directory.entries[self._numbers, CHECKED]).any()
        )


class Selection:
    """All rows of a table, or those of some keys."""

    def __init__(self, table: OpenTable, keys: HashedKeys | None = None) -> None:
        self.table, self.keys = table, keys
        # What was found ends with its keyspace, so that it keeps no replaced file mapped.
        self._found = weakref.WeakKeyDictionary[Keyspace, Rows]()

    def rows(self) -> tuple[Rows, View | None]:
        """The rows as they are now. If they lie in the file, they stay there while the view lasts."""
        table = self.table
        lock, keyspace = table.session.lock(), table.keyspaces.get("rows")
        if keyspace is not None and (rows := self._found.get(keyspace)) and not rows.is_in_file:
            table.check_open()
            if rows.is_current(table, keyspace):
                return rows, None
        with lock.exclusive:  # Neither `close` nor `refresh` may come between these.
            table.check_open()
            if (keyspace := table.keyspaces.get("rows")) is None:
                return Rows(table, 0, _NO_SPANS, None), None
            table.settle()
            if self.keys is not None and len(self.keys.tags):
                table.check_type(len(self.keys.spans) > 0)
            if not ((rows := self._found.get(keyspace)) and rows.is_current(table, keyspace)):
                self._found.clear()
                rows = _all_rows(table) if self.keys is None else _rows_of(table, keyspace, self.keys)
                self._found[keyspace] = rows
            return rows, lasting_view(keyspace, not table.session.readonly) if rows.is_in_file else None


def _row_bytes(table: OpenTable) -> int:
    return segments.row_bytes(column(table.settings.dim, table.settings.dtype))


def _is_small(table: OpenTable, count: int, text_bytes: int = 0) -> bool:
    return count * (_row_bytes(table) + 8) + text_bytes <= SMALL_BYTES


def _all_rows(table: OpenTable) -> Rows:
    scan = table.open_scan()
    assert scan is not None
    if not scan.count:
        return Rows(table, 0, _NO_SPANS, None)
    if not _is_small(table, scan.count, scan.most_text_bytes()):
        spans, kept = scan.spans()
        entries = table.keyspaces["rows"].directory.entries
        return Rows(table, scan.count, spans, kept, np.flatnonzero(entries[:, LIVE] > 0))
    batch = segments.concatenate(list(iter(scan.next, None)))
    values = aligned_bytes(batch.arrays[0].nbytes).reshape(scan.count, -1)
    values[...] = np.ascontiguousarray(batch.arrays[0]).view(np.uint8)
    return Rows(table, scan.count, *spans_in_memory(batch.keys, values))


@Native
def _gather(out: int, addresses: Integers, size: int) -> None:
    for i in range(len(addresses)):
        copy_bytes(out + i * size, addresses[i], size)


def _rows_of(table: OpenTable, keyspace: Keyspace, keys: HashedKeys) -> Rows:
    """Rows in the file are read where they lie, in the file's order. Those in the cache are copied."""
    size = _row_bytes(table)
    while True:
        file = keyspace.file
        addresses, slots = access.locate(table, keys)
        found = np.flatnonzero(addresses)
        found = found[np.unique(addresses[found], return_index=True)[1]]  # A key may have been given twice.
        if np.count_nonzero(slots[found] > IN_FILE) * size > MOST_COPIED_BYTES and not keyspace.is_committed:
            table.budget.flush([keyspace])
        elif address(keyspace.file) == address(file):  # A file that has grown may be mapped anew.
            break
    keys, addresses, slots = keys.take(found), addresses[found], slots[found]
    is_copied = (slots > IN_FILE) | _is_small(table, len(found))
    values = aligned_bytes(int(np.count_nonzero(is_copied)) * size).reshape(-1, size)
    _gather.call(address(values), addresses[is_copied], size)
    if is_copied.all():
        return Rows(table, len(found), *spans_in_memory(keys, values))
    addresses[is_copied] = address(values) + size * np.arange(len(values))
    spans, kept = spans_in_memory(keys, addresses)
    numbers = np.flatnonzero(np.bincount(IN_FILE - slots[~is_copied] >> keyspace.row_format.row_bits))
    return Rows(table, len(found), spans, (kept, values, file), numbers)
