"""Hands out offsets in one block of memory, and takes them back."""

from collections import defaultdict

from ag.native.memory import ALIGNMENT, padded

_LARGE = 1 << 16  # Smaller buffers are many, and are reused only at their own size.


class Arena:
    """Of the free buffers of one size it hands out the one freed last, which is the likeliest to be in the cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._small: dict[int, list[int]] = defaultdict(list)  # Free offsets, by size.
        self._large: dict[int, int] = {}  # Free sizes, by offset.
        self._sizes: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        size = max(padded(nbytes), ALIGNMENT)
        if size >= _LARGE:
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
        if (size := self._sizes.pop(offset)) >= _LARGE:
            self._large[offset] = size
        else:
            self._small[size].append(offset)

    def _take_large(self, size: int) -> int:
        if not any(room >= size for room in self._large.values()):
            self._merge_neighbours()
        fitting = (offset for offset in reversed(self._large) if self._large[offset] >= size)
        if (offset := min(fitting, key=self._large.__getitem__, default=None)) is None:
            offset = next((at for at, room in self._large.items() if at + room == self.nbytes), self.nbytes)
            self.nbytes, self._large[offset] = offset + size, size
        if rest := self._large.pop(offset) - size:
            self._large[offset + size] = rest
        return offset

    def _merge_neighbours(self) -> None:
        for offset in sorted(self._large, reverse=True):
            self._large[offset] += self._large.pop(offset + self._large[offset], 0)
