"""Sums and means over any axes, and running sums."""

import math

import numpy as np

from ag.core.broadcast import OuterAxes, locate, strides_within, walk
from ag.core.definition import FLOAT, NUMBER
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer, plus
from ag.native.jit.specialize import real
from ag.ops.adjoints import linear_in
from ag.ops.rows import along, reduced_shape, rows_of
from ag.ops.shapes import hashable
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, INT64, Dims, Spec


def _accumulate(
    totals: Pointer, x: Pointer, size: int, rows: int, n: int, step: int, outer: OuterAxes
) -> None:
    for i in range(size):
        totals[i] = 0
    for row in range(rows):
        total, run = totals + locate(outer, 0, row), x + row * n
        if step == 0:
            partial = total[0]
            for i in range(n):
                partial = plus(partial, type(partial)(run[i]))
            total[0] = partial
        else:
            for i in range(n):
                total[i] += run[i]


def _sum_floats(
    out: Pointer,
    x: Pointer,
    totals: Pointer,
    size: int,
    rows: int,
    n: int,
    step: int,
    outer: OuterAxes,
    count: int,
) -> None:
    _accumulate(totals, x, size, rows, n, step, outer)
    for i in range(size):
        out[i] = totals[i] / count


def _sum_integers(
    out: Pointer, x: Pointer, size: int, rows: int, n: int, step: int, outer: OuterAxes
) -> None:
    _accumulate(out, x, size, rows, n, step, outer)


def _spread(d_out: Pointer, d_x: Pointer, rows: int, n: int, step: int, outer: OuterAxes, count: int) -> None:
    scale = real(np.float64(1) / count)
    for row in range(rows):
        g, run = d_out + locate(outer, 0, row), d_x + row * n
        if step == 0:
            for i in range(n):
                run[i] += g[0] * scale
        else:
            for i in range(n):
                run[i] += g[i] * scale


def _plan(x: Spec, *, dims: Dims, keepdim: bool, mean: bool) -> Result:
    axes = x.axes(dims)
    kept = reduced_shape(x, axes, True)
    rows, n, (step,), outer = walk(x.shape, [strides_within(kept, x.shape)])
    size = math.prod(kept)
    return Result(
        reduced_shape(x, axes, keepdim),
        x.dtype,
        kernels=(_sum_integers, None) if x.dtype == INT64 else (_sum_floats, _spread),
        totals=Scratch(size, FLOAT64),  # A float32 sum of millions of terms would lose most of its digits.
        count=math.prod(x.shape[axis] for axis in axes) if mean else 1,
        size=size,
        rows=rows,
        n=n,
        step=step,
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
