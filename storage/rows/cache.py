"""The rows that changed since they were last written."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ag.native.memory import address, aligned_bytes
from ag.native.structs import words_of
from ag.native.text import TextSpan
from storage.format.keys import NO_SPANS, HashedKeys
from storage.format.layout import DELETED
from storage.format.segments import KeyedRows, RowFormat, row_bytes
from storage.format.types import Column
from storage.rows.descriptors import (
    CacheColumn,
    NativeCache,
    SlotHeader,
)
from storage.rows.slots import fill_buckets

MAX_ROWS = 1 << 29  # Slots are int32.
_HUGE_PAGE = 2 << 20
_TAG, _USAGE, _SPAN = map(SlotHeader.word_of, ("tag", "usage", "span"))
_NO_USAGE = DELETED - 1  # No row has it.


class Contents(NamedTuple):
    """A copy of some slots' usage, and of the bytes of their values."""

    usage: np.ndarray
    values: np.ndarray


_NO_CONTENTS = Contents(np.empty(0, np.int64), np.empty((0, 0), np.uint8))


class Cache:
    """Rows in the order in which they came, found through a hash table of slot + 1. It is emptied as a whole.

    A slot holds together the key, the usage, the values and the state. Rows lie far apart, so reading one costs
    mostly the translation of its address, and that is paid once. While the cache is frozen, `moved` marks the rows that
    have gone on into the other cache. Only the slots and the text that it was given room for ever take memory.

    If a commit has kept the cache as its tail, `committed` has what the slots held then.
    """

    def __init__(self, shape: RowFormat, rows: int = 0, text: int = 0) -> None:
        self.row_format, self.blanks = shape, [np.full(c.width, c.fill, c.dtype) for c in shape.columns]
        starts, size = [], SlotHeader.SIZE if shape.text else SlotHeader.offset_of("span")
        for column in shape.columns:
            starts.append(size)
            size += -(-row_bytes(column) // 8) * 8
        self._slots = slots = _allocate(rows * size).reshape(rows, size)
        header = slots.view(np.int64)
        self._tags, self.usage = header[:, _TAG], header[:, _USAGE]
        self._spans = header[:, _SPAN : _SPAN + len(TextSpan.FIELDS)] if shape.text else NO_SPANS
        self.arrays = [
            slots[:, start : start + blank.nbytes].view(blank.dtype)
            for start, blank in zip(starts, self.blanks, strict=True)
        ]
        self._values = slots[:, starts[0] : starts[0] + self.blanks[0].nbytes]
        self.committed = _NO_CONTENTS
        self._buckets, self._text = np.zeros(1, np.int32), np.empty(text, np.uint8)
        self.moved = np.empty(rows, np.bool_)
        columns = [
            CacheColumn.values(start=start, nbytes=blank.nbytes, blank_row=address(blank))
            for start, blank in zip(starts, self.blanks, strict=True)
        ]
        described = NativeCache.values(
            used=0, text_used=0, room=0, text_room=0, buckets=address(self._buckets),
            bucket_mask=len(self._buckets) - 1, slots=address(slots), slot_bytes=size, text=address(self._text),
            moved=address(self.moved), column_count=len(columns), columns=columns,
        )  # fmt: skip
        self._use(np.array(words_of(described), np.int64))
        # Buckets take up to 16 bytes and `moved` 1. Writing takes 40 more, for one of a keyspace's two caches.
        self.row_bytes = size + 37

    @classmethod
    def of_commit(cls, shape: RowFormat, rows: KeyedRows) -> "Cache":
        cache = cls._holding(shape, rows, shape.columns)
        cache.committed = cache.contents()
        return cache

    def _use(self, words: np.ndarray) -> None:
        self._words, self.native = words, NativeCache.of(words)

    def __len__(self) -> int:
        """The slots in use, those of deleted rows included."""
        return self.native.used

    @property
    def room_bytes(self) -> int:
        return self.native.room * self.row_bytes + self.native.text_room

    @property
    def used_bytes(self) -> int:
        return len(self) * self.row_bytes + self.native.text_used

    def shortfall(self, rows: int, text: int) -> tuple[int, int]:
        """How much more room it needs for so many more rows and bytes of text."""
        own = self.native
        return max(own.used + rows - own.room, 0), max(own.text_used + text - own.text_room, 0)

    def with_room(self, rows: int, text: int, budget: int) -> "Cache":
        """Itself or a larger copy, with room for so many rows and bytes of text beyond the room that it has."""
        rows, text = self.native.room + rows, self.native.text_room + text
        cache = self
        if rows > len(self._slots) or text > len(self._text):
            capacity = max(len(self._slots), _step(rows, min(MAX_ROWS, budget // self.row_bytes)))
            cache = Cache(self.row_format, capacity, max(len(self._text), _step(text, budget) if text else 0))
            cache._copy(self.batch(), self.row_format.columns)
            cache.committed = self.committed
        elif 2 * rows > len(self._buckets):
            cache = copy.copy(self)  # Lookups are using the old buckets.
            cache._use(self._words.copy())
        cache.set_room(rows, text)
        return cache

    def set_room(self, rows: int, text: int) -> None:
        if 2 * rows > len(self._buckets):
            self._buckets = _allocate(4 << (2 * rows - 1).bit_length()).view(np.int32)
            self._buckets.fill(0)
            self.native.buckets, self.native.bucket_mask = address(self._buckets), len(self._buckets) - 1
            if len(self):
                fill_buckets.call(self._tags[: len(self)].copy(), self._buckets)
        self.native.room, self.native.text_room = rows, text

    def reshaped(self, shape: RowFormat) -> "Cache":
        """A copy with other state columns, and no room to spare. Those that it has now keep their content."""
        cache = Cache._holding(shape, self.batch(), self.row_format.columns)
        cache.committed = self.committed
        return cache

    @staticmethod
    def _holding(shape: RowFormat, rows: KeyedRows, columns: Sequence[Column]) -> "Cache":
        count, text = len(rows.usage), len(rows.keys.data)
        cache = Cache(shape, count, text)
        cache._copy(rows, columns)
        cache.set_room(count, text)
        return cache

    def _copy(self, rows: KeyedRows, columns: Sequence[Column]) -> None:
        """Into a new cache, before `set_room`. Row i gets slot i."""
        (tags, spans, text), usage, arrays = rows
        if not (used := len(usage)):
            return
        self._tags[:used], self._spans[: len(spans)], self._text[: len(text)] = tags, spans, text
        self.usage[:used], self.moved[:used] = usage, False
        known = dict(zip(columns, arrays, strict=True))
        for column, array in zip(self.row_format.columns, self.arrays, strict=True):
            array[:used] = known.get(column, column.fill)
        self.native.used, self.native.text_used = used, len(text)

    def clear(self) -> None:
        self.native.used = self.native.text_used = 0
        self.committed = _NO_CONTENTS
        self._buckets.fill(0)

    def contents(self) -> Contents:
        used = len(self)
        return Contents(self.usage[:used].copy(), self._values[:used].copy())

    def are_changed(self) -> np.ndarray:
        """For each slot, whether the last commit lacks its row, or has another."""
        changed, (usage, values) = np.ones(len(self), np.bool_), self.committed
        if count := len(usage):
            changed[:count] = (self.usage[:count] != usage) | (self._values[:count] != values).any(axis=1)
        return changed

    def count_as_changed(self, slots: np.ndarray) -> None:
        """For rows that are set, perhaps to what they were."""
        if len(usage := self.committed.usage):
            usage[slots[(slots >= 0) & (slots < len(usage))]] = _NO_USAGE

    def batch(self) -> KeyedRows:
        """Views of the slots in use."""
        used = len(self)
        keys = HashedKeys(self._tags[:used], self._spans[:used], self._text[: self.native.text_used])
        return KeyedRows(keys, self.usage[:used], [array[:used] for array in self.arrays])

    def live_rows(self, columns: int | None = None) -> KeyedRows:
        """A copy with the first `columns` arrays, or all. Only its keys' text is still the cache's."""
        batch = self.batch()
        return batch._replace(arrays=batch.arrays[:columns]).take(self.live_slots())

    def live_slots(self) -> np.ndarray:
        return np.flatnonzero((self.usage[: len(self)] != DELETED) & ~self.moved[: len(self)])


def _allocate(size: int) -> np.ndarray:
    """A large block starts on a huge page, which halves the time of a random read. NumPy asks Linux for those."""
    if size < 2 * _HUGE_PAGE:
        return aligned_bytes(size)
    block = np.empty(size + _HUGE_PAGE, np.uint8)
    return block[-address(block) % _HUGE_PAGE :][:size]


def _step(needed: int, most: int) -> int:
    """Sizes go up by fours to `most`, so that a copy never holds more than a quarter of it twice."""
    size = max(needed, most)
    while size // 4 >= max(needed, 16):
        size //= 4
    return size
