"""Hands out offsets in one block of memory, and takes them back."""

from collections import defaultdict

from ag.native.memory import ALIGNMENT, padded
from ag.symbolic.numbers import example, is_symbolic, surely_at_least, surely_equal

_LARGE = 1 << 16  # Smaller buffers are many, and are reused only at their own size.


class Arena:
    """Of the free buffers of one size it hands out the one freed last, which is the likeliest to be in the cache.

    Sizes and offsets may be symbolic. A buffer is then reused only where it is large enough in every call.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._small: dict[int, list[int]] = defaultdict(list)  # Free offsets, by size.
        self._large: dict[int, int] = {}  # Free sizes, by offset.
        self._sizes: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        size = padded(nbytes) if is_symbolic(nbytes) else max(padded(nbytes), ALIGNMENT)
        if _is_large(size):
            offset = self._take_large(size)
        else:
            offset = self._small[size].pop() if self._small[size] else self.extend(size)
        self._sizes[offset] = size
        return offset

    def extend(self, nbytes: int) -> int:
        """Room that nothing else has used."""
        self.nbytes += padded(nbytes)
        return self.nbytes - padded(nbytes)

    def free(self, offset: int) -> None:
        if _is_large(size := self._sizes.pop(offset)):
            self._large[offset] = size
        else:
            self._small[size].append(offset)

    def _take_large(self, size: int) -> int:
        if (offset := self._smallest_that_fits(size)) is None:
            self._merge_neighbours()
            offset = self._smallest_that_fits(size)
        if offset is None:
            last = (at for at, room in self._large.items() if surely_equal(at + room, self.nbytes))
            offset = next((at for at in last if surely_at_least(size, self._large[at])), self.nbytes)
            self.nbytes, self._large[offset] = offset + size, size
        if not surely_equal(rest := self._large.pop(offset) - size, 0):
            self._large[offset + size] = rest
        return offset

    def _smallest_that_fits(self, size: int) -> int | None:
        free = self._large
        likely = [offset for offset in reversed(free) if example(free[offset]) >= example(size)]
        likely.sort(key=lambda offset: example(free[offset]))
        return next((offset for offset in likely if surely_at_least(free[offset], size)), None)

    def _merge_neighbours(self) -> None:
        for offset in sorted(self._large, key=example, reverse=True):
            if offset in self._large:  # An empty one may sort before its neighbour, and have been merged.
                self._large[offset] += self._large.pop(offset + self._large[offset], 0)


def _is_large(size: int) -> bool:
    return is_symbolic(size) or size >= _LARGE
