"""Segments: many rows in one blob.

A row's key, usage, values and state lie together, so that one read from the disk brings them all. Formats 1 and 2 laid
a segment out column by column. Such a segment is still read, until its rows have moved on.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import address_of, copy_bytes, words, zero_bytes
from ag.native.memory import address
from ag.native.structs import Array, Struct, words_of
from ag.native.text import TextSpan
from storage.format import keys as key_forms
from storage.format import layout
from storage.format.account import Writer
from storage.format.blobs import View, full_bytes
from storage.format.checksums import page_checksums
from storage.format.directory import live_rows
from storage.format.keys import NO_BYTES, NO_SPANS, HashedKeys
from storage.format.layout import CHECKSUMS, COLUMNS, DEAD, ID, LIVE, ROWS, STRIDE, RowHeader
from storage.format.types import Column

BATCH_BYTES = 8 << 20
_MOST_TEXT_ROOM = 256


class KeyedRows(NamedTuple):
    """Whole rows. `arrays` holds the values and then each state column, all (rows, width)."""

    keys: HashedKeys
    usage: np.ndarray
    arrays: list[np.ndarray]

    def take(self, which: slice | np.ndarray) -> "KeyedRows":
        return KeyedRows(self.keys.take(which), self.usage[which], [array[which] for array in self.arrays])


def concatenate(parts: list[KeyedRows]) -> KeyedRows:
    return KeyedRows(
        key_forms.concatenate([part.keys for part in parts]),
        np.concatenate([part.usage for part in parts]),
        [np.concatenate(arrays) for arrays in zip(*(part.arrays for part in parts), strict=True)],
    )


def row_bytes(column: Column) -> int:
    return column.width * np.dtype(column.dtype).itemsize


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


class RowFormat(NamedTuple):
    """What a row is made of. `columns[0]` is the values. Segments older than `state_since` have no state."""

    text: bool
    columns: tuple[Column, ...]
    row_bits: int
    state_since: int = 0

    @staticmethod
    def new(values: Column, text: bool) -> "RowFormat":
        most = max(1, full_bytes() // (RowHeader.SIZE + _padded(row_bytes(values), 4)))
        return RowFormat(text, (values,), (most - 1).bit_length())

    @property
    def unit(self) -> int:
        """Rows start at multiples of this, so that their values are aligned."""
        return max(np.dtype(self.columns[0].dtype).itemsize, 4)

    @property
    def stored_bytes(self) -> int:
        """Bytes per row, without those of a string key."""
        return _padded(RowHeader.SIZE + sum(_padded(row_bytes(c), 4) for c in self.columns), self.unit)

    @property
    def earlier_stride(self) -> int:
        """The bytes from one key cell to the next in formats 1 and 2, where only the values follow a cell."""
        return 8 + _padded(row_bytes(self.columns[0]), 8)

    def regions(self, payload: np.ndarray, entry: np.ndarray, states: int) -> list[np.ndarray]:
        """Views of a segment's key cells, usage, values and first state columns, each (rows, width)."""
        rows, stride = int(entry[ROWS]), int(entry[STRIDE])
        columns = [Column("", 1, np.int64)] * 2 + list(self.columns[: 1 + states])
        if stride:
            starts = itertools.accumulate((_padded(row_bytes(c), 4) for c in columns), initial=0)
            places = [(start, stride) for start in starts]
        else:
            stride = self.earlier_stride
            places, at = [(0, stride), (rows * stride, 8), (8, stride)], rows * (stride + 8)
            for size in map(row_bytes, columns[3:]):
                places.append((at, size))
                at += _padded(rows * size, 8)
        return [
            np.ndarray((rows, c.width), c.dtype, payload, start, (step, np.dtype(c.dtype).itemsize))
            for c, (start, step) in zip(columns, places, strict=False)
        ]


class _Source(Struct):
    """An array with an item for each row of a batch."""

    start: int
    stride: int
    nbytes: int  # Of an item.


class _Sources(Struct):
    """The rows of a batch, and how they are to lie in a segment."""

    text: int  # The address that the spans of string keys count from.
    has_text: int
    stride: int
    # The last bytes of a row's stride, which take the text of the next row's key if that fits.
    text_room: int
    keys: _Source  # Integers, or `TextSpan`s.
    part_count: int
    parts: Array[_Source]  # The usage, the values, and each state column.


def _source(array: np.ndarray, nbytes: int) -> Any:
    return _Source.values(start=address(array), stride=array.strides[0], nbytes=nbytes)


def _text_room(lengths: np.ndarray, shape: RowFormat) -> int:
    """The most room for keys beside their rows that wastes no more than a 32nd, and half a unit for each."""
    unit, count = shape.unit, len(lengths)
    units = np.minimum(-(-lengths // unit), _MOST_TEXT_ROOM // unit + 1)
    rooms = unit * np.arange(min(int(units.max()), _MOST_TEXT_ROOM // unit) + 1)
    waste = rooms * count - np.cumsum(np.bincount(units, lengths))[: len(rooms)]
    allowed = (shape.stored_bytes * count + lengths.sum()) / 32 + count * unit / 2
    return int(rooms[waste <= allowed][-1])


def write(writer: Writer, shape: RowFormat, batch: KeyedRows, rows: np.ndarray) -> np.ndarray:
    """Writes the listed rows of a batch as segments. Gives their entries, without references and dead bits."""
    if not len(rows):
        return np.empty((0, DEAD), np.int64)
    lengths = batch.keys.spans[rows, 1] if shape.text else None
    text_room = 0 if lengths is None else _text_room(lengths, shape)
    stride, room = shape.stored_bytes + text_room, full_bytes() - text_room
    parts = [_source(batch.usage, 8), *map(_source, batch.arrays, map(row_bytes, shape.columns))]
    sources = _Sources.values(
        text=address(batch.keys.data), has_text=int(shape.text), stride=stride, text_room=text_room,
        keys=_source(batch.keys.spans if shape.text else batch.keys.tags, 8), part_count=len(parts), parts=parts,
    )  # fmt: skip
    fields, most = np.array(words_of(sources), np.int64), min(max(1, room // stride), 1 << shape.row_bits)
    ends = (
        None
        if lengths is None
        else np.concatenate([[0], np.cumsum(stride + lengths * (lengths > text_room))])
    )
    entries, start = [], 0
    while start < len(rows):
        count = min(most, len(rows) - start)
        size = count * stride
        if ends is not None:
            count = min(count, max(1, int(ends.searchsorted(ends[start] + room, "right")) - 1 - start))
            size = int(ends[start + count] - ends[start]) + text_room  # No row precedes the first one's key.
        payload, entry = writer.buffer(_padded(size, 8)), np.zeros(DEAD, np.int64)
        _pack.call(address(payload), len(payload), fields, rows[start : start + count])
        page_checksums.call(writer.next_id, address(payload), len(payload), address(entry) + 8 * CHECKSUMS)
        writer.add()
        entry[ROWS], entry[LIVE], entry[COLUMNS], entry[STRIDE] = count, count, len(shape.columns) - 1, stride
        entries.append(entry)
        start += count
    return np.array(entries)


@Native
def _pack(payload: int, size: int, fields: Integers, rows: Integers) -> None:
    """`fields` is a `_Sources`. The text that has no room beside its row follows the last row."""
    sources = _Sources.of(fields)
    keys, stride = sources.keys, sources.stride
    rest = len(rows) * stride
    zero_bytes(payload, size)  # No stray memory goes into the file.
    for i in range(len(rows)):
        key, row = keys.start + rows[i] * keys.stride, RowHeader.at(payload + i * stride)
        if sources.has_text:
            span = TextSpan.at(key)
            text = i * stride - span.length
            if i == 0 or span.length > sources.text_room:
                text, rest = rest, rest + span.length
            row.cell = text << 32 | span.length
            copy_bytes(payload + text, sources.text + span.start, span.length)
        else:
            row.cell = words(key)[0]
        at = address_of(row.ref.usage)
        for k in range(sources.part_count):
            part = sources.parts[k]
            copy_bytes(at, part.start + rows[i] * part.stride, part.nbytes)
            at += part.nbytes + 3 & ~3


def read(
    view: View, shape: RowFormat, entries: np.ndarray, what: str, *, columns: int
) -> Iterator[KeyedRows]:
    """The live rows of each segment, checked, with their first `columns` arrays. They may be views of the file."""
    for entry, payload in zip(entries, view.payloads(entries, what), strict=True):
        yield rows_in(payload, shape, entry, columns)


def rows_in(payload: np.ndarray, shape: RowFormat, entry: np.ndarray, columns: int) -> KeyedRows:
    stored = int(entry[COLUMNS]) if entry[ID] >= shape.state_since else 0
    live = slice(None) if entry[LIVE] == entry[ROWS] else live_rows(entry)
    regions = shape.regions(payload, entry, min(stored, max(columns - 1, 0)))
    cells, usage, *arrays = (region[live] for region in regions[: 2 + columns])
    cells = cells[:, 0].copy()
    arrays += [np.full((len(cells), c.width), c.fill, c.dtype) for c in shape.columns[len(arrays) : columns]]
    if not shape.text:
        return KeyedRows(HashedKeys(cells, NO_SPANS, NO_BYTES), usage[:, 0], arrays)
    # A checksum does not show that the file was written by a store, and kernels must not read beyond it.
    starts = np.minimum(cells >> 32 & 0xFFFFFFFF, len(payload))
    spans = np.stack([starts, np.minimum(cells & 0xFFFFFFFF, len(payload) - starts)], axis=1)
    return KeyedRows(key_forms.text_keys(payload, spans), usage[:, 0], arrays)


def grouped(entries: np.ndarray, shape: RowFormat) -> Iterator[slice]:
    """Cuts a list of directory entries into groups whose live rows fit in a batch."""
    text = (entries[:, layout.SEAL] >> 32) * entries[:, LIVE] // np.maximum(entries[:, ROWS], 1)
    ends = np.cumsum(np.maximum(entries[:, LIVE] * shape.stored_bytes, text))
    start = 0
    while start < len(ends):
        limit = BATCH_BYTES + (ends[start - 1] if start else 0)
        stop = max(start + 1, int(np.searchsorted(ends, limit, "right")))
        yield slice(start, stop)
        start = stop
