"""Sums, means and sums of squares over any axes, and running sums."""

import math
from typing import Any

import numpy as np

from ag.core.broadcast import OuterAxes, inlined_if_narrow, locate, strides_within, take_innermost, walk
from ag.core.definition import ANY, FLOAT, NUMBER
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.linalg import fill
from ag.native.jit.intrinsics import Pointer, plus
from ag.native.jit.specialize import real
from ag.native.structs import Struct
from ag.ops.adjoints import linear_in
from ag.ops.rows import reduced_shape
from ag.ops.shapes import hashable
from ag.runtime.plan import Inlined, Result, Scratch
from ag.runtime.spec import FLOAT64, INT64, Dims, Spec

# Narrow rows that share their totals are taken several at a time, as one row of up to this length.
_WIDE = 128


class _Sizes(Struct):
    """The input is `blocks` blocks of m rows of n. `stride` and `step` are those of the totals along m and n."""

    size: int  # Of the result.
    count: int  # What the totals are divided by.
    blocks: int
    m: int
    stride: int
    n: int
    step: int


def _joined_rows(sizes: _Sizes) -> int:
    """How many rows are taken as one."""
    is_narrow = (sizes.stride == 0) & (sizes.step != 0) & (4 * sizes.n <= _WIDE)
    return _WIDE // max(sizes.n, 1) if is_narrow & (sizes.m * sizes.n >= 4 * _WIDE) else 1


def _term(x: Any, squares: int) -> Any:
    return type(x)(x * x) if squares else x


def _accumulate(totals: Pointer, x: Pointer, sizes: _Sizes, outer: OuterAxes, squares: int) -> None:
    """`totals` has room for a wide row after the results."""
    m, stride, n, step, joined = sizes.m, sizes.stride, sizes.n, sizes.step, _joined_rows(sizes)
    wide = totals + sizes.size
    for i in range(sizes.size + (_WIDE if joined > 1 else 0)):
        totals[i] = 0
    for block in range(sizes.blocks):
        first = totals + locate(outer, 0, block)
        for row in range(0, m, joined):
            total, run = wide if joined > 1 else first + row * stride, x + (block * m + row) * n
            if step == 0:
                partial = total[0]
                for i in range(n):
                    partial = plus(partial, type(partial)(_term(run[i], squares)))
                total[0] = partial
            else:
                for i in range(min(joined, m - row) * n):
                    total[i] += _term(run[i], squares)
        for i in range(joined * n if joined > 1 else 0):
            first[i % n] += wide[i]
            wide[i] = 0


def _sum_floats(
    out: Pointer, x: Pointer, totals: Pointer, sizes: _Sizes, outer: OuterAxes, squares: int
) -> None:
    _accumulate(totals, x, sizes, outer, squares)
    for i in range(sizes.size):
        out[i] = totals[i] / sizes.count


def _sum_integers(out: Pointer, x: Pointer, totals: Pointer, sizes: _Sizes, outer: OuterAxes) -> None:
    _accumulate(totals, x, sizes, outer, 0)
    for i in range(sizes.size):
        out[i] = totals[i]


def _spread(
    d_out: Pointer,
    x: Pointer,
    d_x: Pointer,
    unset_x: int,
    wide: Pointer,
    sizes: _Sizes,
    outer: OuterAxes,
    squares: int,
) -> None:
    m, stride, n, step, joined = sizes.m, sizes.stride, sizes.n, sizes.step, _joined_rows(sizes)
    scale = real(np.float64(1) / sizes.count)
    for block in range(sizes.blocks):
        first = d_out + locate(outer, 0, block)
        for i in range(joined * n if joined > 1 else 0):
            wide[i] = first[i % n]
        for row in range(0, m, joined):
            g, run = wide if joined > 1 else first + row * stride, d_x + (block * m + row) * n
            terms = x + (block * m + row) * n
            if step == 0:
                share = g[0]
                for i in range(n):
                    run[i] = (0.0 if unset_x else run[i]) + share * (2.0 * terms[i] if squares else scale)
            else:
                for i in range(min(joined, m - row) * n):
                    run[i] = (0.0 if unset_x else run[i]) + g[i] * (2.0 * terms[i] if squares else scale)


def _sum_narrow(out: Pointer, x: Pointer, rows: int, n: int, count: int, squares: int) -> None:
    for row in range(rows):
        total = np.float64(0)
        for i in range(n):
            total += _term(x[row * n + i], squares)
        out[row] = total / count


def _spread_narrow(
    d_out: Pointer, x: Pointer, d_x: Pointer, unset_x: int, rows: int, n: int, count: int, squares: int
) -> None:
    scale = real(np.float64(1) / count)
    for row in range(rows):
        for i in range(n):
            at = row * n + i
            d_x[at] = (0.0 if unset_x else d_x[at]) + d_out[row] * (2.0 * x[at] if squares else scale)


def _plan(x: Spec, *, dims: Dims, keepdim: bool, mean: bool, squares: bool = False) -> Result:
    axes = x.axes(dims)
    kept = reduced_shape(x, axes, True)
    rows, n, (step,), outer = walk(x.shape, [strides_within(kept, x.shape)])
    m, stride, outer = take_innermost(outer)
    size, count = math.prod(kept), math.prod(x.shape[axis] for axis in axes) if mean else 1
    shape, is_float, wide = reduced_shape(x, axes, keepdim), x.dtype.kind == "f", _WIDE if step else 0
    if is_float and not (step or outer.axis_count) and type(length := inlined_if_narrow(rows, n)) is Inlined:
        kernels = _sum_narrow, _spread_narrow
        return Result(
            shape, x.dtype, kernels=kernels, rows=rows, n=length, count=count, squares=Inlined(squares)
        )
    return Result(
        shape,
        x.dtype if is_float else INT64,
        kernels=(_sum_floats, _spread) if is_float else (_sum_integers, None),
        squares=Inlined(squares),
        # A float32 sum of millions of terms would lose most of its digits.
        totals=Scratch(size + wide, FLOAT64 if is_float else INT64),
        wide=Scratch(wide, x.dtype),
        sizes=_Sizes.values(
            size=size, count=count, blocks=rows // m if rows else 0, m=m, stride=stride, n=n, step=step
        ),
        outer=outer,
    )


def _squares_gradient(g: Node, out: Node, x: Node, *, dims: Dims, **others: bool) -> Node:
    return g.reshape(reduced_shape(x._spec, x._spec.axes(dims), True)) * (2.0 * x)


_SUM = Operator("sum", _plan, vjp=linear_in("x"), reads={"x": ()}, x=ANY)
_MEAN = Operator("mean", _plan, vjp=linear_in("x"), reads={"x": ()}, x=FLOAT)
_SQUARES = Operator("sum of squares", _plan, vjp=by_operand(x=_squares_gradient), x=FLOAT)


@takes_axis
def sum(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The sum over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return _SUM(x, dims=hashable(dim), keepdim=keepdim, mean=False)


@takes_axis
def mean(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The mean over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return _MEAN(x, dims=hashable(dim), keepdim=keepdim, mean=True)


def sum_of_squares(x: Node, axes: tuple[int, ...], keepdim: bool) -> Node:
    return _SQUARES(x, dims=axes, keepdim=keepdim, mean=False, squares=True)


def _running_sum(out: Pointer, x: Pointer, totals: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        total = type(totals[0])(0)
        for j in range(n):
            total += x[row * n + j]
            out[row * n + j] = total


def _running_sum_backward(d_out: Pointer, d_x: Pointer, unset_x: int, rows: int, n: int) -> None:
    for row in range(rows):
        total = np.float64(0)
        for j in range(n - 1, -1, -1):
            total += d_out[row * n + j]
            d_x[row * n + j] = real(total) if unset_x else d_x[row * n + j] + real(total)


def _running_rows(out: Pointer, x: Pointer, totals: Pointer, rows: int, n: int, width: int) -> None:
    for block in range(rows):
        fill(totals, 0, width)
        for j in range(block * n, (block + 1) * n):
            for i in range(width):
                totals[i] += x[j * width + i]
                out[j * width + i] = totals[i]


def _running_rows_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, totals: Pointer, rows: int, n: int, width: int
) -> None:
    for block in range(rows):
        fill(totals, 0, width)
        for j in range((block + 1) * n - 1, block * n - 1, -1):
            g, d = d_out + j * width, d_x + j * width
            for i in range(width):
                totals[i] += g[i]
                d[i] = real(totals[i]) if unset_x else d[i] + real(totals[i])


def _plan_cumsum(x: Spec, *, axis: int) -> Result:
    rows, n, width = x.around(axis)
    kernels = (_running_sum, _running_sum_backward) if width == 1 else (_running_rows, _running_rows_backward)
    totals = Scratch(width if x.size else 1, INT64 if x.dtype == INT64 else FLOAT64)
    return Result(
        x.shape, x.dtype, kernels=kernels, rows=rows if x.size else 0, n=n, width=width, totals=totals
    )


_CUMSUM = Operator("cumsum", _plan_cumsum, vjp=linear_in("x"), x=NUMBER)


@takes_axis
def cumsum(x: Operand, dim: int) -> Node:
    """The running sum along `dim`."""
    if dim is None:
        raise TypeError("cumsum: dim must be an integer, got None")
    return _CUMSUM(x, axis=hashable(dim))
