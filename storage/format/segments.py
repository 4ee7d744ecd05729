"""Segments: many rows in one blob.

A segment holds, in this order: each row's key cell and values; each row's usage; each state column; the
bytes of string keys. So a lookup touches none of the optimizer's state.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import copy_bytes, words
from ag.native.memory import address
from ag.native.structs import Array, Struct, words_of
from ag.native.text import TextSpan
from storage.format import keys as key_forms
from storage.format import layout
from storage.format.blobs import View, Writer
from storage.format.directory import live_rows
from storage.format.keys import NO_BYTES, NO_SPANS, HashedKeys
from storage.format.layout import COLUMNS, ID, LIVE, ROWS
from storage.format.types import Column

BATCH_BYTES = 8 << 20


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


def _padded(size: int) -> int:
    return (size + 7) & ~7


class RowFormat(NamedTuple):
    """What a row is made of. `columns[0]` is the values. Segments older than `state_since` have no state."""

    text: bool
    columns: tuple[Column, ...]
    row_bits: int
    state_since: int = 0

    @staticmethod
    def new(values: Column, text: bool) -> "RowFormat":
        most = max(1, layout.BLOCK_BYTES // (16 + _padded(row_bytes(values))))
        return RowFormat(text, (values,), (most - 1).bit_length())

    @property
    def stride(self) -> int:
        """Words from one key cell to the next."""
        return 1 + _padded(row_bytes(self.columns[0])) // 8

    @property
    def stored_bytes(self) -> int:
        """Bytes per row, without those of a string key."""
        return 8 * self.stride + 8 + sum(map(row_bytes, self.columns[1:]))

    def regions(self, payload: np.ndarray, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, list]:
        """Views of a segment's key cells, usage and arrays."""
        at = 8 * rows * self.stride
        main = payload[:at].view(np.int64).reshape(rows, self.stride)
        usage = payload[at : at + 8 * rows].view(np.int64)
        arrays = [main[:, 1:].view(self.columns[0].dtype)[:, : self.columns[0].width]]
        at += 8 * rows
        for column in self.columns[1 : 1 + columns]:
            size = rows * row_bytes(column)
            arrays.append(payload[at : at + size].view(column.dtype).reshape(rows, column.width))
            at += _padded(size)
        return main[:, 0], usage, arrays


class _Source(Struct):
    """An array with an item for each row of a batch."""

    start: int
    stride: int
    nbytes: int  # Of an item.


class _Sources(Struct):
    keys: _Source  # Integers, or `TextSpan`s.
    vectors: _Source
    other_count: int
    others: Array[_Source]  # The usage, and each state column.


def _source(array: np.ndarray, nbytes: int) -> Any:
    return _Source.values(start=address(array), stride=array.strides[0], nbytes=nbytes)


def write(writer: Writer, shape: RowFormat, batch: KeyedRows, rows: np.ndarray) -> list[int]:
    """Writes the listed rows of a batch as segments, and gives the number of rows in each."""
    room, stored = layout.BLOCK_BYTES - 8 * len(shape.columns), shape.stored_bytes
    widths = list(map(row_bytes, shape.columns))
    most, fixed = min(max(1, room // stored), 1 << shape.row_bits), 8 * (shape.stride + 1)
    values, *state = map(_source, batch.arrays, widths)
    keys, others = (
        _source(batch.keys.spans if shape.text else batch.keys.tags, 8),
        [_source(batch.usage, 8), *state],
    )
    sources = _Sources.values(keys=keys, vectors=values, other_count=len(others), others=others)
    fields = np.array(words_of(sources), np.int64)
    ends = np.concatenate([[0], np.cumsum(batch.keys.spans[rows, 1] + stored)]) if shape.text else None
    has_gaps, sizes, start = any(width % 8 for width in widths), [], 0
    while start < len(rows):
        count, text = min(most, len(rows) - start), 0
        if ends is not None:
            count = min(count, max(1, int(ends.searchsorted(ends[start] + room, "right")) - 1 - start))
            text = int(ends[start + count] - ends[start]) - count * stored
        size = count * fixed + sum(_padded(count * width) for width in widths[1:])
        payload = writer.buffer(_padded(size + text))
        if has_gaps or text % 8:
            payload[:] = 0  # No stray memory goes into the file.
        _pack.call(
            address(payload), fields, rows[start : start + count], address(batch.keys.data), size * shape.text
        )
        writer.add()
        sizes.append(count)
        start += count
    return sizes


@Native
def _pack(payload: int, fields: Integers, rows: Integers, data: int, text: int) -> None:
    """`fields` is a `_Sources`. The bytes of string keys go from `data` to the offset `text`, which is else 0."""
    sources = _Sources.of(fields)
    keys, vectors = sources.keys, sources.vectors
    stride = 8 + (vectors.nbytes + 7 & ~7)
    for i in range(len(rows)):
        key, cell = keys.start + rows[i] * keys.stride, words(payload + i * stride)
        if text:
            span = TextSpan.at(key)
            cell[0] = text << 32 | span.length
            copy_bytes(payload + text, data + span.start, span.length)
            text += span.length
        else:
            cell[0] = words(key)[0]
        copy_bytes(cell + 1, vectors.start + rows[i] * vectors.stride, vectors.nbytes)
    at = payload + len(rows) * stride
    for k in range(sources.other_count):
        other = sources.others[k]
        size = other.nbytes
        for i in range(len(rows)):
            copy_bytes(at + i * size, other.start + rows[i] * other.stride, size)
        at += len(rows) * size + 7 & ~7


def read(
    view: View, shape: RowFormat, entry: np.ndarray, what: str, *, columns: int, verify: bool
) -> KeyedRows:
    """The live rows of a segment with their first `columns` arrays. They may be views of the file."""
    payload, rows = view.payload(entry, what, verify=verify), int(entry[ROWS])
    if not verify:
        view.environment.will_read(8 * int(entry[layout.OFFSET]), 8 * rows * (shape.stride + 1))
    stored = int(entry[COLUMNS]) if entry[ID] >= shape.state_since else 0
    cells, usage, arrays = shape.regions(payload, rows, min(stored, max(columns - 1, 0)))
    live = slice(None) if entry[LIVE] == rows else live_rows(entry)
    cells, arrays = np.ascontiguousarray(cells[live]), [array[live] for array in arrays[:columns]]
    arrays += [np.full((len(cells), c.width), c.fill, c.dtype) for c in shape.columns[len(arrays) : columns]]
    if not shape.text:
        return KeyedRows(HashedKeys(cells, NO_SPANS, NO_BYTES), usage[live], arrays)
    spans = np.stack([cells >> 32 & 0xFFFFFFFF, cells & 0xFFFFFFFF], axis=1)
    if (spans[:, 0] + spans[:, 1] > len(payload)).any():
        raise view.damaged(f"a key in blob {entry[ID]} of {what} lies outside it")
    return KeyedRows(key_forms.text_keys(payload, spans), usage[live], arrays)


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
