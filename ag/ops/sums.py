"""Sums and means over any axes, and running sums."""

import math

import numpy as np

from ag.core.broadcast import OuterAxes, locate, strides_within, take_innermost, walk
from ag.core.definition import FLOAT, NUMBER
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer, plus
from ag.native.jit.specialize import real
from ag.native.structs import Struct
from ag.ops.adjoints import linear_in
from ag.ops.rows import along, reduced_shape, rows_of
from ag.ops.shapes import hashable
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, INT64, Dims, Spec

_WIDE = (
    128  # Narrow rows that share their totals are taken several at a time, as one row of up to this length.
)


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


def _accumulate(totals: Pointer, x: Pointer, sizes: _Sizes, outer: OuterAxes) -> None:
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
                    partial = plus(partial, type(partial)(run[i]))
                total[0] = partial
            else:
                for i in range(min(joined, m - row) * n):
                    total[i] += run[i]
        for i in range(joined * n if joined > 1 else 0):
            first[i % n] += wide[i]
            wide[i] = 0


def _sum_floats(out: Pointer, x: Pointer, totals: Pointer, sizes: _Sizes, outer: OuterAxes) -> None:
    _accumulate(totals, x, sizes, outer)
    for i in range(sizes.size):
        out[i] = totals[i] / sizes.count


def _sum_integers(out: Pointer, x: Pointer, totals: Pointer, sizes: _Sizes, outer: OuterAxes) -> None:
    _accumulate(totals, x, sizes, outer)
    for i in range(sizes.size):
        out[i] = totals[i]


def _spread(
    d_out: Pointer, d_x: Pointer, unset_x: int, wide: Pointer, sizes: _Sizes, outer: OuterAxes
) -> None:
    m, stride, n, step, joined = sizes.m, sizes.stride, sizes.n, sizes.step, _joined_rows(sizes)
    scale = real(np.float64(1) / sizes.count)
    for block in range(sizes.blocks):
        first = d_out + locate(outer, 0, block)
        for i in range(joined * n if joined > 1 else 0):
            wide[i] = first[i % n]
        for row in range(0, m, joined):
            g, run = wide if joined > 1 else first + row * stride, d_x + (block * m + row) * n
            if step == 0:
                share = g[0]
                for i in range(n):
                    run[i] = (0.0 if unset_x else run[i]) + share * scale
            else:
                for i in range(min(joined, m - row) * n):
                    run[i] = (0.0 if unset_x else run[i]) + g[i] * scale


def _plan(x: Spec, *, dims: Dims, keepdim: bool, mean: bool) -> Result:
    axes = x.axes(dims)
    kept = reduced_shape(x, axes, True)
    rows, n, (step,), outer = walk(x.shape, [strides_within(kept, x.shape)])
    m, stride, outer = take_innermost(outer)
    size, count = math.prod(kept), math.prod(x.shape[axis] for axis in axes) if mean else 1
    wide = _WIDE if step else 0
    return Result(
        reduced_shape(x, axes, keepdim),
        x.dtype,
        kernels=(_sum_integers, None) if x.dtype == INT64 else (_sum_floats, _spread),
        # A float32 sum of millions of terms would lose most of its digits.
        totals=Scratch(size + wide, INT64 if x.dtype == INT64 else FLOAT64),
        wide=Scratch(wide, x.dtype),
        sizes=_Sizes.values(
            size=size, count=count, blocks=rows // m if rows else 0, m=m, stride=stride, n=n, step=step
        ),
        outer=outer,
    )


_SUM = Operator("sum", _plan, vjp=linear_in("x"), x=NUMBER)
_MEAN = Operator("mean", _plan, vjp=linear_in("x"), x=FLOAT)


def sum(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The sum over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return _SUM(x, dims=hashable(dim), keepdim=keepdim, mean=False)


def mean(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The mean over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return _MEAN(x, dims=hashable(dim), keepdim=keepdim, mean=True)


def _running_sum(out: Pointer, x: Pointer, total: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        total[0] = 0
        for j in range(n):
            total[0] += x[row * n + j]
            out[row * n + j] = total[0]


def _running_sum_backward(d_out: Pointer, d_x: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        total = np.float64(0)
        for j in range(n - 1, -1, -1):
            total += d_out[row * n + j]
            d_x[row * n + j] += total


def _plan_cumsum(x: Spec) -> Result:
    rows, n = rows_of(x)
    return Result(x.shape, x.dtype, rows=rows, n=n, total=Scratch(1, INT64 if x.dtype == INT64 else FLOAT64))


_CUMSUM = Operator("cumsum", _plan_cumsum, _running_sum, _running_sum_backward, vjp=linear_in("x"), x=NUMBER)


def cumsum(x: Operand, dim: int) -> Node:
    """The running sum along `dim`."""
    return along("cumsum", _CUMSUM, x, dim)
