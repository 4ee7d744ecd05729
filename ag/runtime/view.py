"""Which elements of a dense array an operator selects, when it only rearranges them."""

import math
from collections.abc import Sequence
from typing import NamedTuple


def strides_of(shape: Sequence[int]) -> list[int]:
    """The strides of a dense array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class View(NamedTuple):
    """The elements at `start + sum(index * strides)`, for each index below `sizes` in C order."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0

    @staticmethod
    def of(shape: Sequence[int]) -> "View":
        return View(tuple(shape), tuple(strides_of(shape)))

    def permuted(self, order: Sequence[int]) -> "View":
        return View(tuple(self.sizes[k] for k in order), tuple(self.strides[k] for k in order), self.start)

    @property
    def is_contiguous(self) -> bool:
        return [stride for _, stride in self._merged_axes()] in ([], [1])

    @property
    def is_disjoint(self) -> bool:
        """Whether it surely selects no element twice."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for size, stride in self._merged_axes()):
            if stride <= reach:
                return False
            reach += stride * (size - 1)
        return True

    def covers(self, size: int) -> bool:
        """Whether it selects each of `size` elements once."""
        return math.prod(self.sizes) == size and self.is_disjoint

    def then(self, second: "View") -> "View | None":
        """The view that selects what `second`, which covers this one's result, selects from that. There may be none."""
        order = sorted(range(len(second.sizes)), key=lambda axis: -second.strides[axis])
        if second.start or 0 in second.sizes:
            return None
        if second.is_contiguous:
            return self
        axes, strides = self._merged_axes(), [0] * len(order)
        for axis in reversed(order):
            if (size := second.sizes[axis]) > 1:
                whole, strides[axis] = axes.pop()
                if whole % size:
                    return None
                if whole > size:
                    axes.append((whole // size, strides[axis] * size))
        return View(second.sizes, tuple(strides), self.start)

    def _merged_axes(self) -> list[tuple[int, int]]:
        """Sizes and strides, with as few axes as select the same."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if size != 1 and axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size != 1:
                axes.append((size, stride))
        return axes
