"""The rows that changed since they were last written."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ag.native.memory import address, aligned_bytes
from storage.format.keys import NO_SPANS, HashedKeys
from storage.format.layout import DELETED
from storage.format.segments import Batch, RowFormat, row_bytes
from storage.rows.descriptors import ROOM, TEXT_ROOM, TEXT_USED, USED
from storage.rows.slots import fill_buckets

MAX_ROWS = 1 << 29  # Slots are int32.


class Memory(NamedTuple):
    """The cache's keys and their usage. `buckets` is a hash table of slot + 1.

    While the cache is frozen, `moved` marks the rows that have gone on into the other cache.
    """

    buckets: np.ndarray
    tags: np.ndarray
    spans: np.ndarray
    data: np.ndarray
    usage: np.ndarray
    moved: np.ndarray


class Cache:
    """Rows in the order in which they came, found through a hash table. It is emptied as a whole.

    Its arrays have a fixed size, but only the part that it was given room for ever takes memory.
    """

    words: np.ndarray

    def __init__(
        self, shape: RowFormat, memory: Memory, arrays: list[np.ndarray], like: "Cache | None"
    ) -> None:
        """It goes on from the counts of `like`."""
        self.row_format, self.memory, self.arrays = shape, memory, arrays
        self.blanks = [np.full(column.width, column.fill, column.dtype) for column in shape.columns]
        words = [0] * 4 if like is None else like.words[:4].tolist()
        words += [address(memory.buckets), len(memory.buckets) - 1, *map(address, memory[1:]), len(arrays)]
        words += [
            x for a, b in zip(arrays, self.blanks, strict=True) for x in (address(a), b.nbytes, address(b))
        ]
        self.words = np.array(words, np.int64)
        # 17 for tag, usage and `moved`, up to 16 for buckets, and 8 for the row's index entry when it is written.
        self.row_bytes = 41 + 16 * shape.text + sum(map(row_bytes, shape.columns))

    @staticmethod
    def empty(shape: RowFormat, rows: int = 0, text: int = 0, like: "Cache | None" = None) -> "Cache":
        memory = Memory(
            np.zeros(1 << (2 * rows).bit_length(), np.int32),
            np.empty(rows, np.int64),
            np.empty((rows, 2), np.int64) if shape.text else NO_SPANS,
            np.empty(text, np.uint8),
            np.empty(rows, np.int64),
            np.empty(rows, np.bool_),
        )
        return Cache(shape, memory, [_column(rows, c.width, c.dtype) for c in shape.columns], like)

    def __len__(self) -> int:
        """The slots in use, those of deleted rows included."""
        return self.words.item(USED)

    @property
    def room_bytes(self) -> int:
        return self.words.item(ROOM) * self.row_bytes + self.words.item(TEXT_ROOM)

    @property
    def used_bytes(self) -> int:
        return len(self) * self.row_bytes + self.words.item(TEXT_USED)

    def shortfall(self, rows: int, text: int) -> tuple[int, int]:
        """How much more room it needs for so many more rows and bytes of text."""
        used, text_used, room, text_room = self.words[:4].tolist()
        return max(used + rows - room, 0), max(text_used + text - text_room, 0)

    def with_room(self, rows: int, text: int, budget: int) -> "Cache":
        """Itself or a larger copy, with room for so many rows and bytes of text beyond the room that it has."""
        rows, text = self.words.item(ROOM) + rows, self.words.item(TEXT_ROOM) + text
        cache, capacity, text_capacity = self, len(self.memory.tags), len(self.memory.data)
        if rows > capacity or text > text_capacity:
            capacity = max(capacity, _step(rows, min(MAX_ROWS, budget // self.row_bytes)))
            text_capacity = max(text_capacity, _step(text, budget) if text else 0)
            cache = Cache.empty(self.row_format, capacity, text_capacity, self)
            for target, source in zip(cache.filled(), self.filled(), strict=True):
                target[:] = source
            if len(self):
                fill_buckets.call(cache.memory.tags[: len(self)], cache.memory.buckets)
        cache.words[ROOM], cache.words[TEXT_ROOM] = rows, text
        return cache

    def reshaped(self, shape: RowFormat) -> "Cache":
        """The same rows with other state columns. Those that it has now keep their content."""
        arrays = dict(zip(self.row_format.columns, self.arrays, strict=True))
        for column in shape.columns:
            if column not in arrays:
                arrays[column] = _column(len(self.memory.tags), column.width, column.dtype)
                arrays[column][: len(self)] = column.fill
        return Cache(shape, self.memory, [arrays[column] for column in shape.columns], self)

    def clear(self) -> None:
        self.words[:ROOM].fill(0)
        self.memory.buckets.fill(0)

    def filled(self) -> list[np.ndarray]:
        keys, usage, arrays = self.batch()
        return [*keys, usage, self.memory.moved[: len(usage)], *arrays]

    def batch(self) -> Batch:
        """Views of the slots in use."""
        used, memory = len(self), self.memory
        keys = HashedKeys(memory.tags[:used], memory.spans[:used], memory.data[: self.words[TEXT_USED]])
        return Batch(keys, memory.usage[:used], [array[:used] for array in self.arrays])

    def live_slots(self) -> np.ndarray:
        return np.flatnonzero((self.memory.usage[: len(self)] != DELETED) & ~self.memory.moved[: len(self)])


def _column(rows: int, width: int, dtype: DTypeLike) -> np.ndarray:
    """It is aligned, so that a row lies in as few of the processor's cache lines as it can."""
    return aligned_bytes(rows * width * np.dtype(dtype).itemsize).view(dtype).reshape(rows, width)


def _step(needed: int, most: int) -> int:
    """Sizes go up by fours to `most`, so that a copy never holds more than a quarter of it twice."""
    size = max(needed, most)
    while size // 4 >= max(needed, 16):
        size //= 4
    return size
