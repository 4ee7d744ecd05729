"""The rows that changed since they were last written, and the budget that bounds them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ag.native.memory import address
from storage.format.keys import NO_SPANS, HashedKeys
from storage.format.segments import Batch, RowFormat, row_bytes
from storage.rows import slots as slot_kernels
from storage.rows.finding import TEXT_USED, TOTAL, USED

MAX_ROWS = 1 << 29  # slots are int32


class Memory(NamedTuple):
    """The cache's keys and their usage. `buckets` is a hash table of slot + 1."""

    buckets: np.ndarray
    tags: np.ndarray
    spans: np.ndarray
    data: np.ndarray
    usage: np.ndarray


class Cache:
    """Rows in the order in which they came, found through a hash table. It is emptied as a whole.

    The arrays grow in steps, but only the part that was ever filled takes memory, and counts.
    """

    row_bytes: int

    def __init__(self, shape: RowFormat) -> None:
        self.row_format = shape
        self.words = np.zeros(3, np.int64)  # What kernels know of it: see `finding`.
        self.release()

    @property
    def touched_bytes(self) -> int:
        return self.touched_rows * self.row_bytes + self.touched_text

    @property
    def used_bytes(self) -> int:
        return int(self.words[USED]) * self.row_bytes + int(self.words[TEXT_USED])

    def release(self) -> None:
        """Gives back the memory of an empty cache."""
        self._allocate(0, 0, None)
        self.touched_rows = self.touched_text = 0

    def clear(self) -> None:
        self.words[:TOTAL].fill(0)
        self.memory.buckets.fill(0)

    # Each of the next three gives a function that changes claimed slots, and cannot fail.

    def filling(
        self, slots: np.ndarray, values: np.ndarray, stamp: int = 0, *, overwrite: bool = False
    ) -> Callable[[], None]:
        """`values` is a C array of the rows' type. See `slots.fill`."""
        kernel = slot_kernels.fill.call
        return lambda: kernel(self.words, slots, address(values), stamp, overwrite)

    def counting(self, slots: np.ndarray, counts: np.ndarray, now: int) -> Callable[[], None]:
        return functools.partial(slot_kernels.count.call, self.words, slots, counts, now)

    def discarding(self, slots: np.ndarray) -> Callable[[], None]:
        return functools.partial(slot_kernels.discard.call, self.words, slots)

    def reshape(self, shape: RowFormat) -> None:
        """Adopts other state columns. Those that the old shape has too keep their content."""
        old, used = dict(zip(self.row_format.columns, self.arrays, strict=True)), self.words[USED]
        arrays = []
        for column in shape.columns:
            if column not in old:
                old[column] = np.empty((len(self.memory.tags), column.width), column.dtype)
                old[column][:used] = column.fill
            arrays.append(old[column])
        self._adopt(shape, arrays, self.memory)

    def extend(self, rows: int, text: int, budget: int) -> None:
        """Makes the first `rows` slots and `text` bytes usable."""
        if rows > len(self.memory.tags) or text > len(self.memory.data):
            most = min(MAX_ROWS, budget // self.row_bytes)
            self._allocate(
                max(len(self.memory.tags), _step(rows, most)),
                max(len(self.memory.data), _step(text, budget) if text else 0),
                self.batch(),
            )
        self.touched_rows, self.touched_text = max(self.touched_rows, rows), max(self.touched_text, text)

    def _allocate(self, rows: int, text: int, old: Batch | None) -> None:
        def moved(shape: tuple[int, ...], dtype: object, content: np.ndarray | None) -> np.ndarray:
            if content is not None and content.base is not None and content.base.shape == shape:
                return content.base
            array = np.empty(shape, dtype)  # type: ignore[call-overload]
            if content is not None:
                array[: len(content)] = content
            return array

        memory = Memory(
            np.zeros(1 << (2 * rows).bit_length(), np.int32),
            moved((rows,), np.int64, old and old.keys.tags),
            moved((rows, 2), np.int64, old and old.keys.spans) if self.row_format.text else NO_SPANS,
            moved((text,), np.uint8, old and old.keys.data),
            moved((rows,), np.int64, old and old.usage),
        )
        if old and len(old.usage):
            slot_kernels.fill_buckets.call(old.keys.tags, memory.buckets)
        columns = enumerate(self.row_format.columns)
        arrays = [moved((rows, c.width), c.dtype, old and old.arrays[i]) for i, c in columns]
        self._adopt(self.row_format, arrays, memory)

    def _adopt(self, shape: RowFormat, arrays: list[np.ndarray], memory: Memory) -> None:
        blanks = [np.full(column.width, column.fill, column.dtype) for column in shape.columns]
        words = [*self.words[:3].tolist(), address(memory.buckets), len(memory.buckets) - 1]
        words += [*map(address, memory[1:]), len(arrays)]
        words += [x for a, b in zip(arrays, blanks, strict=True) for x in (address(a), b.nbytes, address(b))]
        self.words = np.array(words, np.int64)
        self.row_format, self.arrays, self.blanks, self.memory = shape, arrays, blanks, memory
        # 16 for tag and usage, up to 16 for buckets, 8 for the row's index entry when it is written.
        self.row_bytes = 40 + 16 * self.row_format.text + sum(map(row_bytes, self.row_format.columns))

    def batch(self) -> Batch:
        """Views of the filled slots, deleted rows included."""
        used, memory = self.words[USED], self.memory
        keys = HashedKeys(memory.tags[:used], memory.spans[:used], memory.data[: self.words[TEXT_USED]])
        return Batch(keys, memory.usage[:used], [array[:used] for array in self.arrays])


def _step(needed: int, most: int) -> int:
    """Sizes go up by fours to `most`, so that a copy never holds more than a quarter of it twice."""
    size = max(needed, most)
    while size // 4 >= max(needed, 16):
        size //= 4
    return size


class Spillable(Protocol):
    cache: Cache

    def spill(self) -> None: ...


class Budget:
    """Shares `limit` bytes among the caches of a store."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.members: weakref.WeakSet[Spillable] = weakref.WeakSet()
        self.spills = 0

    def touched(self) -> int:
        return sum(member.cache.touched_bytes for member in self.members)

    def reserve(self, requests: Sequence[tuple[Spillable, int, int]]) -> None:
        """Makes room in each cache for more rows and bytes of text. If they do not fit, every cache is written out."""
        if not self._fits(requests):
            self.spills += 1
            for other in list(self.members):
                idle = 2 * other.cache.used_bytes < other.cache.touched_bytes
                other.spill()
                if idle:
                    other.cache.release()
            if not self._fits(requests):
                for other in self.members:
                    other.cache.release()
        for member, rows, text in requests:
            used, text_used, _ = member.cache.words[:3].tolist()
            member.cache.extend(used + rows, text_used + text, self.limit)

    def _fits(self, requests: Sequence[tuple[Spillable, int, int]]) -> bool:
        more = 0
        for member, rows, text in requests:
            cache = member.cache
            used, text_used, _ = cache.words[:3].tolist()
            if used + rows > MAX_ROWS:
                return False
            more += max(0, used + rows - cache.touched_rows) * cache.row_bytes
            more += max(0, text_used + text - cache.touched_text)
        return not more or self.touched() + more <= self.limit
