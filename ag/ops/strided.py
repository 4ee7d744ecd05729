"""Copies through strides. Every operator that only rearranges elements plans one of these."""

import math
from collections.abc import Sequence

from ag.core.broadcast import is_repeated, locate, walk
from ag.kernels.linalg import add_to, copy
from ag.kernels.summation import carry, finish, sum_of
from ag.native.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import Shape, Spec

# A transposition goes in strips of so many rows, forwards and backwards, to use whole cache lines.
_BAND, _BAND_BACK = 64, 16


def strides_of(shape: Shape) -> list[int]:
    """The strides of a dense array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _read(
    out: Pointer, x: Pointer,
    start: int, blocks: int, outer: Pointer, m: int, stride: int, n: int, step: int,
) -> None:  # fmt: skip
    for block in range(blocks):
        source, target = x + (start + locate(outer, 0, block)), out + block * m * n
        if step == 1:
            for i in range(m):
                copy(target + i * n, source + i * stride, n)
        else:
            for first in range(0, m, _BAND):
                stop = min(first + _BAND, m)
                for j in range(0, n - 7, 8):  # A fixed count is unrolled into one wide store.
                    for i in range(first, stop):
                        for k in range(8):
                            target[i * n + j + k] = source[i * stride + (j + k) * step]
                for j in range(n - n % 8, n):
                    for i in range(first, stop):
                        target[i * n + j] = source[i * stride + j * step]


def _add_back(
    d_out: Pointer, d_x: Pointer,
    start: int, blocks: int, outer: Pointer, m: int, stride: int, n: int, step: int,
) -> None:  # fmt: skip
    for block in range(blocks):
        target, source = d_x + (start + locate(outer, 0, block)), d_out + block * m * n
        if step == 1:
            for i in range(m):
                add_to(target + i * stride, source + i * n, n)
        else:
            for first in range(0, m, _BAND_BACK):
                for j in range(n):
                    for i in range(first, min(first + _BAND_BACK, m)):
                        target[i * stride + j * step] += source[i * n + j]


def _add_back_repeated(
    d_out: Pointer, d_x: Pointer,
    start: int, blocks: int, outer: Pointer, m: int, stride: int, n: int, step: int,
) -> None:  # fmt: skip
    """`_add_back` for elements that were copied many times. Only transpositions have other steps than 0 and 1."""
    totals = 0
    for block in range(blocks):
        first = d_x + (start + locate(outer, 0, block))
        for i in range(m):
            row = block * m + i
            if step:
                add_to(first + i * stride, d_out + row * n, n)
            else:
                first[i * stride] += sum_of(n, d_out + row * n)
            totals = carry(totals, row, first + i * stride, n if step else 1)
    finish(totals)


def strided(
    x: Spec, sizes: Sequence[int], strides: Sequence[int], start: int = 0, shape: Sequence[int] | None = None
) -> Result:
    """Plans a copy of what `sizes`, `strides` and `start` select. It has `shape`, or else `sizes`."""
    rows, n, (step,), (axes, width, *outer) = walk(tuple(sizes), [strides])
    m, stride = outer[:2] if axes else (1, 0)  # The kernels take the two innermost axes as one block.
    return Result(
        sizes if shape is None else shape,
        x.dtype,
        kernels=(_read, _add_back_repeated if step in (0, 1) and is_repeated(sizes, strides) else _add_back),
        start=start,
        blocks=rows // m if rows else 0,
        outer=[max(axes - 1, 0), width, *outer[2:]],
        m=m,
        stride=stride,
        n=n,
        step=step,
    )


def reshaped(x: Spec, shape: Sequence[int]) -> Result:
    assert math.prod(shape) == x.size
    return strided(x, [x.size], [1], shape=shape)


def _pick(
    out: Pointer, x: Pointer, offsets: Pointer,
    start: int, rows: int, outer: Pointer, n: int, step: int, hop: int,
) -> None:  # fmt: skip
    for row in range(rows):
        source, at, run = x + (start + locate(outer, 0, row)), offsets + locate(outer, 1, row), out + row * n
        if step == 1 and hop == 0:
            copy(run, source + at[0], n)
        else:
            for i in range(n):
                run[i] = source[i * step + at[i * hop]]


def _add_to_picked(
    d_out: Pointer, d_x: Pointer, offsets: Pointer,
    start: int, rows: int, outer: Pointer, n: int, step: int, hop: int, repeated: int,
) -> None:  # fmt: skip
    totals = 0
    for row in range(rows):
        target, at = d_x + (start + locate(outer, 0, row)), offsets + locate(outer, 1, row)
        run = d_out + row * n
        if step == 1 and hop == 0:
            add_to(target + at[0], run, n)
            if repeated:
                totals = carry(totals, row, target + at[0], n)
        else:
            for i in range(n):
                place = target + (i * step + at[i * hop])
                place[0] += run[i]
                if repeated:
                    totals = carry(totals, row * n + i, place, 1)
    finish(totals)


def picked(
    x: Spec, sizes: Sequence[int], strides: Sequence[int], hops: Sequence[int], start: int = 0
) -> Result:
    """Like `strided`, with each element moved on by the operand `offsets`, whose strides are `hops`.

    The kernels trust the offsets, so they must come from an operator that has checked them.
    """
    rows, n, (step, hop), outer = walk(tuple(sizes), [strides, hops])
    kernels, repeated = (_pick, _add_to_picked), is_repeated(sizes, strides)
    return Result(
        sizes, x.dtype, kernels=kernels, start=start, rows=rows, outer=outer, n=n, step=step, hop=hop,
        repeated=repeated,
    )  # fmt: skip
