"""How a kernel walks over operands that are broadcast against each other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.summation import SHORT
from ag.native.structs import Array, Struct, Values
from ag.runtime.plan import Inlined
from ag.runtime.spec import Shape
from ag.symbolic.numbers import surely_at_least, surely_equal

_NARROW, _MANY_ROWS = 8, 1024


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


def inlined_if_narrow(rows: int, n: int) -> int:
    """The length of a row, as a kernel's argument. It is `Inlined` for very many very short rows.

    Their loop is then unrolled, and the one over the rows is vectorised.
    """
    if surely_equal(n, 1) or surely_at_least(n, _NARROW + 1) or surely_at_least(_MANY_ROWS, rows):
        return n
    # In this order, most symbolic sizes need one guard, which nearly always holds.
    return Inlined(int(n)) if rows >= _MANY_ROWS * n and 1 < n <= _NARROW else n


class OuterAxes(Struct):
    """The axes that the rows of a `Walk` run over, the innermost first."""

    axis_count: int
    numbers: Array[int]  # The axes' sizes, and then each operand's strides along them.


def _outer_axes(axes: Sequence[Sequence[int]]) -> Values:
    """Each axis is its size and then every operand's stride."""
    return OuterAxes.values(axis_count=len(axes), numbers=[n for row in zip(*axes, strict=True) for n in row])


def take_innermost(outer: Values) -> tuple[int, int, Values]:
    """For one operand: the size and the stride of the innermost of the `OuterAxes`, and the other axes."""
    count = outer.axis_count
    (size, stride), *others = list(zip(outer.numbers[:count], outer.numbers[count:], strict=True)) or [(1, 0)]
    return size, stride, _outer_axes(others)


class Walk(NamedTuple):
    """`rows` runs of `n` elements. Along a run operand k has the stride `steps[k]`; `locate` finds its start."""

    rows: int
    n: int
    steps: tuple[int, ...]
    outer: Values  # Of `OuterAxes`.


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
    return Walk(math.prod(axis[0] for axis in axes) if n else 0, n, tuple(steps), _outer_axes(axes))


def locate(outer: OuterAxes, k: int, row: int) -> int:
    """In a kernel: the offset of operand k at the start of a row of a `Walk`."""
    count, sizes, offset = outer.axis_count, outer.numbers, 0
    if count == 0:
        return 0
    strides = sizes + (k + 1) * count
    for axis in range(count - 1):
        rest: Any = np.int64(np.uint64(row) // np.uint64(sizes[axis]))  # Unsigned division is quicker.
        offset += (row - rest * sizes[axis]) * strides[axis]
        row = rest
    return offset + row * strides[count - 1]
