"""How a kernel walks over operands that are broadcast against each other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.summation import SHORT
from ag.native.jit.intrinsics import Pointer
from ag.runtime.spec import Shape
from ag.symbolic.numbers import surely_equal


def broadcast_shapes(*shapes: Shape) -> Shape:
    whole = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, n in enumerate(shape, len(whole) - len(shape)):
            # A symbolic size needs no guard to meet itself or a plain 1.
            if surely_equal(whole[axis], 1):
                whole[axis] = n
            elif surely_equal(n, 1) or n == whole[axis]:
                pass
            elif whole[axis] == 1:
                whole[axis] = n
            elif n != 1:
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(whole)


def strides_within(shape: Shape, whole: Shape) -> list[int]:
    """The strides, in elements, of a dense array of `shape` that is broadcast to `whole`."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    return [0 if n == 1 else math.prod(padded[axis + 1 :]) for axis, n in enumerate(padded)]


def is_repeated(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a walk with these strides can meet an element so often that the sum of its gradient needs `carry`."""
    return math.prod(n for n, stride in zip(shape, strides, strict=True) if stride == 0) > SHORT


class Walk(NamedTuple):
    """`rows` runs of `n` elements. Along a run operand k has the stride `steps[k]`; `locate` finds its start."""

    rows: int
    n: int
    steps: tuple[int, ...]
    outer: list[int]


def walk(shape: Shape, strides: Sequence[Sequence[int]], runs: bool = True) -> Walk:
    """A walk over `shape` in C order, for operands with these strides. Axes are merged where they can be.

    Without `runs`, every element is a row of its own.
    """
    axes: list[list[int]] = []  # The innermost first, each as its size and then every operand's stride.
    for axis in reversed(range(len(shape))):
        steps = [stride[axis] for stride in strides]
        if axes and steps == [step * axes[-1][0] for step in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] != 1:
            axes.append([shape[axis], *steps])
    n, *steps = axes.pop(0) if runs and axes else [1] * (1 + len(strides))
    outer = [len(axes), 1 + len(strides), *(word for axis in axes for word in axis)]
    return Walk(math.prod(axis[0] for axis in axes) if n else 0, n, tuple(steps), outer)


def locate(outer: Pointer, k: int, row: int) -> int:
    """In a kernel: the offset of operand k at the start of a row of a `Walk`."""
    if outer[0] == 0:
        return 0
    axis, offset = outer + 2, 0
    for _ in range(outer[0] - 1):
        rest: Any = np.int64(np.uint64(row) // np.uint64(axis[0]))  # Unsigned division is quicker.
        offset += (row - rest * axis[0]) * axis[1 + k]
        row = rest
        axis = axis + outer[1]
    return offset + row * axis[1 + k]
