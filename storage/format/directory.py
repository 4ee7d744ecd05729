"""A table's list of segments, with a bit for each row that has died."""

import mmap

import numpy as np

from storage.errors import StoreError
from storage.format import layout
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

    def new_entries(self, references: np.ndarray, described: np.ndarray, dead: np.ndarray) -> np.ndarray:
        """`described` comes from `segments.write`. `dead` has a flag for each row of each segment."""
        entries, rows = np.zeros((len(described), self.entries.shape[1]), np.int64), described[:, ROWS]
        entries[:, :DEAD] = described
        entries[:, :REFERENCE_WORDS] = references
        if dead.any():
            bits = np.zeros((len(rows), 64 * (entries.shape[1] - DEAD)), np.bool_)
            for segment, part in zip(bits, np.split(dead, np.cumsum(rows[:-1], dtype=int)), strict=True):
                segment[: len(part)] = part
            entries[:, DEAD:] = np.packbits(bits, axis=1, bitorder="little").view(np.int64)
            entries[:, LIVE] -= np.count_nonzero(bits, axis=1)
        return entries

    def replace(self, removed: list[int], added: list[int], entries: np.ndarray) -> None:
        """Frees some numbers, and gives others their entries. Going row by row needs no memory, so it cannot fail."""
        for segment in removed:
            self.entries[segment].fill(0)
        for segment, entry in zip(added, entries, strict=True):
            self.entries[segment] = entry
        for segment in removed + added:
            self.dirty[segment] = True

    def kill(self, segment: int, rows: np.ndarray) -> None:
        """Marks live rows as dead."""
        np.bitwise_or.at(self.entries[segment], DEAD + (rows >> 6), np.int64(1) << (rows & 63))
        self.entries[segment, LIVE] -= len(rows)
        self.dirty[segment] = True

    def fullness(self, segments: np.ndarray) -> np.ndarray:
        """The live share of each segment. A small one counts as mostly empty, so that it gets merged."""
        size = (self.entries[segments, layout.SEAL] >> 32) / layout.BLOCK_BYTES
        return self.entries[segments, LIVE] / self.entries[segments, ROWS] * np.where(size < 0.5, size, 1.0)

    def save(self, writer: Writer) -> list[int]:
        """Writes the chunks that changed, and gives the list that `saved` makes current."""
        chunks = self.chunks + [0] * (len(self.entries) // self.chunk_rows - len(self.chunks))
        for chunk in np.flatnonzero(self.dirty.reshape(-1, self.chunk_rows).any(axis=1)):
            entries = self.entries[chunk * self.chunk_rows : (chunk + 1) * self.chunk_rows]
            stored = writer.buffer(entries.nbytes).view(np.int64).reshape(entries.shape)
            stored[:] = entries
            stored[:, CHECKED] = 0
            chunks[chunk] = writer.add()
        return chunks

    def saved(self, chunks: list[int]) -> None:
        self.chunks = chunks
        self.dirty.fill(False)


def live_rows(entry: np.ndarray) -> np.ndarray:
    dead = np.unpackbits(entry[DEAD:].view(np.uint8), count=int(entry[ROWS]), bitorder="little")
    return np.flatnonzero(dead == 0)


def is_live(entry: SegmentEntry, row: int, last_id: int) -> bool:
    """In a kernel: whether an index entry, of a run that ends with `last_id`, points at a live row."""
    # A segment that is younger than the run has taken over the number of one that is gone.
    known = (row < entry.rows) & (entry.id <= last_id)
    return known & (entry.dead[row >> 6] >> (row & 63) & 1 == 0)
