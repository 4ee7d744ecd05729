"""A table's list of segments, with a bit for each row that has died."""

import mmap
from typing import Any

import numpy as np

from storage.errors import StoreError
from storage.format.account import Writer
from storage.format.blobs import View
from storage.format.layout import (
    CHECKED,
    DEAD,
    ID,
    LIVE,
    PLACE_BITS,
    REFERENCE_WORDS,
    ROWS,
    STRIDE,
    SegmentEntry,
)

CHUNK_BYTES = 1 << 14


def _dead_words(row_bits: int) -> int:
    return -(-(1 << row_bits) // 64)


def earlier_chunk_rows(row_bits: int) -> int:
    """Formats 1 and 2 do not store it. Their entries have nothing between `columns` and `dead`."""
    return max(1, (1 << 14) // (8 * (STRIDE + _dead_words(row_bits))))


def _untouched_zeros(rows: int, width: int) -> np.ndarray:
    """Zeros that cost neither time nor memory until they are used."""
    if rows * width < 1 << 13:
        return np.zeros((rows, width), np.int64)
    return np.frombuffer(mmap.mmap(-1, 8 * rows * width, mmap.MAP_PRIVATE), np.int64).reshape(rows, width)


class Directory:
    """`entries[n]` describes segment n, and is all zeros if that number is free.

    It is stored in chunks. A chunk is read when one of its segments is first needed, and written by a
    commit only if it changed.
    """

    def __init__(self, row_bits: int, chunks: list[int], what: str, chunk_rows: int | None = None) -> None:
        self.row_bits, self.chunks, self._what = row_bits, chunks, what
        width = DEAD + _dead_words(row_bits)
        self.chunk_rows = chunk_rows or max(1, CHUNK_BYTES // (8 * width))
        self.entries = _untouched_zeros(len(chunks) * self.chunk_rows, width)
        self.loaded = np.zeros(len(self.entries), np.bool_)
        self.dirty = np.zeros(len(self.entries), np.bool_)
        self.complete = not chunks
        self._inherited = np.empty((0, REFERENCE_WORDS + 1), np.int64)

    def inherit_checks(self, earlier: "Directory") -> None:
        """Pages that were checked in an earlier commit of the same file need no second check."""
        known = self._inherited = np.zeros((len(earlier.entries), REFERENCE_WORDS + 1), np.int64)
        before, loaded = earlier._inherited[: len(known)], np.flatnonzero(earlier.loaded)
        known[: len(before)] = before
        known[loaded] = earlier.entries[loaded[:, None], [*range(REFERENCE_WORDS), CHECKED]]

    def load(self, view: View, segment: int) -> None:
        if self.loaded[segment]:
            return
        chunk = segment // self.chunk_rows
        span = slice(chunk * self.chunk_rows, (chunk + 1) * self.chunk_rows)
        data = view.read([self.chunks[chunk]], f"the directory of {self._what}")
        entries, stored = self.entries[span], np.frombuffer(data, np.int64).reshape(self.chunk_rows, -1)
        if stored.shape == entries.shape:
            entries[:] = stored
        else:
            entries[:, :STRIDE], entries[:, DEAD:] = stored[:, :STRIDE], stored[:, STRIDE:]
        if len(known := self._inherited[span]):
            same = np.flatnonzero((known[:, ID] == entries[: len(known), ID]) & (known[:, -1] != 0))
            entries[same, :REFERENCE_WORDS], entries[same, CHECKED] = known[same, :-1], known[same, -1]
        self.loaded[span] = True

    def load_all(self, view: View) -> None:
        if not self.complete:
            for segment in range(0, len(self.entries), self.chunk_rows):
                self.load(view, segment)
            self.complete = True

    def in_order(self) -> np.ndarray:
        """The numbers of the segments, oldest first."""
        used = np.flatnonzero(self.entries[:, ID])
        return used[np.argsort(self.entries[used, ID])]

    def free_numbers(self, count: int) -> np.ndarray:
        """Up to `count` of them."""
        return np.flatnonzero(self.entries[:, ID] == 0)[:count]

    def grow(self, count: int) -> None:
        """Adds at least `count` free numbers."""
        needed = len(self.entries) + count
        if needed << self.row_bits >= 1 << PLACE_BITS:
            raise StoreError(f"{self._what} is full: it has {len(self.entries):,} segments")
        roomy = min(max(needed, len(self.entries) * 5 // 4), (1 << PLACE_BITS - self.row_bits) - 1)
        size, old = -(-roomy // self.chunk_rows) * self.chunk_rows, len(self.entries)
        entries = _untouched_zeros(size, self.entries.shape[1])
        entries[:old] = self.entries
        loaded = np.concatenate([self.loaded, np.ones(size - old, np.bool_)])
        dirty = np.concatenate([self.dirty, np.ones(size - old, np.bool_)])
        self.entries, self.loaded, self.dirty = entries, loaded, dirty

    def places(self, segments: np.ndarray, rows: list[int]) -> np.ndarray:
        """The places of all rows of segments that have so many."""
        return np.arange(sum(rows)) + np.repeat((segments << self.row_bits) - (np.cumsum(rows) - rows), rows)

    def are_dead(self, places: np.ndarray) -> np.ndarray:
        rows = places & (1 << self.row_bits) - 1
        return self.entries[places >> self.row_bits, DEAD + (rows >> 6)] >> (rows & 63) & 1 == 1

    def new_entries(self, references: np.ndarray, described: np.ndarray) -> np.ndarray:
        """`described` comes from `segments.write`."""
        entries = np.zeros((len(described), self.entries.shape[1]), np.int64)
        entries[:, :DEAD] = described
        entries[:, :REFERENCE_WORDS] = references
        return entries

    def replace(self, entries: dict[int, Any]) -> None:
        """An entry of 0 frees a segment's number. Going row by row needs no memory, so it cannot fail."""
        for segment, entry in entries.items():
            self.entries[segment], self.dirty[segment] = entry, True

    def kill(self, segment: int, rows: np.ndarray) -> None:
        """Marks live rows as dead."""
        np.bitwise_or.at(self.entries[segment], DEAD + (rows >> 6), np.int64(1) << (rows & 63))
        self.entries[segment, LIVE] -= len(rows)
        self.dirty[segment] = True

    def save(self, writer: Writer) -> list[int]:
        """Writes the chunks that changed, and gives the list that `saved` makes current."""
        chunks = self.chunks + [0] * (len(self.entries) // self.chunk_rows - len(self.chunks))
        for chunk in dict.fromkeys((self.dirty.nonzero()[0] // self.chunk_rows).tolist()):
            entries = self.entries[chunk * self.chunk_rows : (chunk + 1) * self.chunk_rows]
            stored = writer.buffer(entries.nbytes).view(np.int64).reshape(entries.shape)
            stored[:] = entries
            stored[:, CHECKED] = 0
            chunks[chunk] = writer.add()
        return chunks

    def saved(self, chunks: list[int]) -> None:
        self.chunks = chunks
        self.dirty.fill(False)


def mark_dead(entries: list[np.ndarray], dead: np.ndarray) -> None:
    """For new entries. `dead` has a flag for each row of each."""
    if dead.any():
        for entry, end in zip(entries, np.cumsum([entry[ROWS] for entry in entries]), strict=True):
            bits = np.packbits(flags := dead[end - entry[ROWS] : end], bitorder="little")
            entry[DEAD:].view(np.uint8)[: len(bits)] = bits
            entry[LIVE] -= np.count_nonzero(flags)


def live_rows(entry: np.ndarray) -> np.ndarray:
    dead = np.unpackbits(entry[DEAD:].view(np.uint8), count=int(entry[ROWS]), bitorder="little")
    return np.flatnonzero(dead == 0)


def is_live(entry: SegmentEntry, row: int, last_id: int) -> bool:
    """In a kernel: whether an index entry, of a run that ends with `last_id`, points at a live row."""
    # A segment that is younger than the run has taken over the number of one that is gone.
    known = (row < entry.rows) & (entry.id <= last_id)
    return known & (entry.dead[row >> 6] >> (row & 63) & 1 == 0)
