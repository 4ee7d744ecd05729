"""Segments: many rows in one blob.

A segment holds, in this order: each row's key cell and values; each row's usage; each state column; the
bytes of string keys. So a lookup touches none of the optimizer's state.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from storage.format import keys as key_forms
from storage.format import layout
from storage.format.blobs import View, Writer
from storage.format.directory import live_rows
from storage.format.keys import NO_BYTES, NO_SPANS, HashedKeys
from storage.format.layout import COLUMNS, ID, LIVE, ROWS
from storage.format.types import Column

BATCH_BYTES = 8 << 20


class Batch(NamedTuple):
    """Whole rows. `arrays` holds the values and then each state column, all (rows, width)."""

    keys: HashedKeys
    usage: np.ndarray
    arrays: list[np.ndarray]

    def take(self, which: slice | np.ndarray) -> "Batch":
        return Batch(self.keys.take(which), self.usage[which], [array[which] for array in self.arrays])


def concatenate(parts: list[Batch]) -> Batch:
    return Batch(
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

    def regions(
        self, payload: np.ndarray, rows: int, columns: int
    ) -> tuple[np.ndarray, np.ndarray, list, int]:
        """Views of a segment's key cells, usage and arrays, and the byte at which its text starts."""
        at = 8 * rows * self.stride
        main = payload[:at].view(np.int64).reshape(rows, self.stride)
        usage = payload[at : at + 8 * rows].view(np.int64)
        arrays = [main[:, 1:].view(self.columns[0].dtype)[:, : self.columns[0].width]]
        at += 8 * rows
        for column in self.columns[1 : 1 + columns]:
            size = rows * row_bytes(column)
            arrays.append(payload[at : at + size].view(column.dtype).reshape(rows, column.width))
            at += _padded(size)
        return main[:, 0], usage, arrays, at


def write(writer: Writer, shape: RowFormat, batch: Batch, rows: np.ndarray | None = None) -> list[int]:
    """Writes a batch, or the listed rows of it, as segments, and gives the number of rows in each."""
    count = len(batch.usage if rows is None else rows)
    room = layout.BLOCK_BYTES - 8 * len(shape.columns)
    most = min(max(1, room // shape.stored_bytes), 1 << shape.row_bits)
    sizes, start = [], 0
    while start < count:
        span = slice(start, min(start + most, count))
        part = batch.take(span if rows is None else rows[span])
        if shape.text:
            ends = np.cumsum(part.keys.spans[:, 1] + shape.stored_bytes)
            part = part.take(slice(max(1, int(np.searchsorted(ends, room, "right")))))
        _write_one(writer, shape, part)
        sizes.append(len(part.usage))
        start += sizes[-1]
    return sizes


def _write_one(writer: Writer, shape: RowFormat, batch: Batch) -> None:
    rows, text_bytes = len(batch.usage), batch.keys.text_bytes()
    size = 8 * rows * (shape.stride + 1) + sum(_padded(rows * row_bytes(c)) for c in shape.columns[1:])
    payload = writer.buffer(_padded(size + text_bytes))
    if text_bytes % 8 or any(row_bytes(column) % 8 for column in shape.columns):
        payload[:] = 0  # no stray memory goes into the gaps
    cells, usage, arrays, text_start = shape.regions(payload, rows, len(shape.columns) - 1)
    usage[:] = batch.usage
    for target, source in zip(arrays, batch.arrays, strict=True):
        target[:] = source
    if shape.text:
        lengths = batch.keys.spans[:, 1]
        cells[:] = (text_start + np.cumsum(lengths) - lengths) << 32 | lengths
        payload[text_start : text_start + text_bytes] = key_forms.join_text(batch.keys.data, batch.keys.spans)
    else:
        cells[:] = batch.keys.tags
    writer.add()


def read(view: View, shape: RowFormat, entry: np.ndarray, what: str, *, columns: int, verify: bool) -> Batch:
    """The live rows of a segment with their first `columns` arrays. They may be views of the file."""
    payload, rows = view.payload(entry, what, verify=verify), int(entry[ROWS])
    if not verify:
        view.environment.will_read(8 * int(entry[layout.OFFSET]), 8 * rows * (shape.stride + 1))
    stored = int(entry[COLUMNS]) if entry[ID] >= shape.state_since else 0
    cells, usage, arrays, _ = shape.regions(payload, rows, min(stored, max(columns - 1, 0)))
    live = slice(None) if entry[LIVE] == rows else live_rows(entry)
    cells, arrays = np.ascontiguousarray(cells[live]), [array[live] for array in arrays[:columns]]
    arrays += [np.full((len(cells), c.width), c.fill, c.dtype) for c in shape.columns[len(arrays) : columns]]
    if not shape.text:
        return Batch(HashedKeys(cells, NO_SPANS, NO_BYTES), usage[live], arrays)
    spans = np.stack([cells >> 32 & 0xFFFFFFFF, cells & 0xFFFFFFFF], axis=1)
    if (spans[:, 0] + spans[:, 1] > len(payload)).any():
        raise view.damaged(f"a key in blob {entry[ID]} of {what} lies outside it")
    return Batch(key_forms.text_keys(payload, spans), usage[live], arrays)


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
