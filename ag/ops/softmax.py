"""Softmax and its relatives. Each subtracts the largest element first, so none overflows."""

import math
from collections.abc import Callable
from math import inf, nan

import numpy as np

from ag.core.definition import FLOAT
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.linalg import add_to, fill
from ag.kernels.maxima import largest_of
from ag.kernels.scalar import exp, log
from ag.kernels.summation import dot, sum_of, summing
from ag.native.jit.intrinsics import Pointer, larger, plus
from ag.native.jit.specialize import real
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.ops.rows import along, axes_of, reduce, rows_of
from ag.runtime.plan import Kernel, Result, Scratch
from ag.runtime.spec import FLOAT64, Dims, Shape, Spec

_BLOCK = 2048  # Elements that stay in the nearest cache between passes.
_LEAST_WIDTH, _BAND = 16, 256  # Of the columns that are worked on where they lie, and of those in one part.


_sum_of_exps = summing(lambda j, x, shift: exp(x[j] - shift))
_sum_where_positive = summing(lambda j, x, y: x[j] if y[j] > 0.0 else 0.0)


def _plan(x: Spec) -> Result:
    rows, n = rows_of(x)
    return Result(x.shape, x.dtype, rows=rows, n=n)


def _by_rows(body: Callable[..., None]) -> Kernel:
    """The forward kernel that splits `body(start, stop, out, x, n)` over the cores."""

    def forward(out: Pointer, x: Pointer, rows: int, n: int) -> None:
        parallel_for(rows, rows_per_part(2 * n), body, out, x, n)

    return forward


def _by_rows_backward(body: Callable[..., None]) -> Kernel:
    def backward(d_out: Pointer, out: Pointer, d_x: Pointer, unset_x: int, rows: int, n: int) -> None:
        parallel_for(rows, rows_per_part(n), body, d_out, out, d_x, unset_x, n)

    return backward


@_by_rows
def _softmax(start: int, stop: int, out: Pointer, x: Pointer, n: int) -> None:
    block = max(_BLOCK // max(n, 1), 1)
    for first in range(start, stop, block):
        last = min(first + block, stop)
        for row in range(first, last):
            largest = largest_of(x + row * n, n, 1.0)
            for j in range(n):
                out[row * n + j] = x[row * n + j] - largest
        # One long loop of exp is vectorised even where rows are short.
        for i in range(first * n, last * n):
            out[i] = exp(out[i])
        for row in range(first, last):
            scale = 1.0 / sum_of(n, out + row * n)
            for j in range(n):
                out[row * n + j] *= scale


@_by_rows_backward
def _softmax_backward(
    start: int, stop: int, d_out: Pointer, out: Pointer, d_x: Pointer, unset: int, n: int
) -> None:
    for row in range(start, stop):
        g, y, d = d_out + row * n, out + row * n, d_x + row * n
        mean = dot(n, g, y)
        for j in range(n):
            d[j] = (0.0 if unset else d[j]) + y[j] * (g[j] - mean)


def _softmax_gradient(g: Node, out: Node, x: Node) -> Node:
    return out * (g - (g * out).sum(-1, True))


_SOFTMAX = Operator(
    "softmax", _plan, _softmax, _softmax_backward, vjp=by_operand(x=_softmax_gradient), x=FLOAT
)


# Along another axis than the last. The input is blocks of n rows of `width`, and a part is a band of one block.


def _band(part: int, n: int, width: int) -> tuple[int, int, int]:
    """Where a part starts in the input and among the columns of all blocks, and its number of columns."""
    bands = (width + _BAND - 1) // _BAND
    block, first = part // bands, part % bands * _BAND
    return block * n * width + first, block * width + first, min(_BAND, width - first)


def _bands(
    first: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    shifts: Pointer,
    sums: Pointer,
    n: int,
    width: int,
    logs: int,
) -> None:
    for part in range(first, stop):
        start, column, count = _band(part, n, width)
        largest, totals = shifts + 2 * column, sums + column
        factors = largest + count
        fill(largest, -inf, count)
        fill(totals, 0.0, count)
        for at in range(start, start + n * width, width):
            for i in range(count):
                largest[i] = max(largest[i], x[at + i])  # A NaN gets into the total all the same.
        for at in range(start, start + n * width, width):
            for i in range(count):
                out[at + i] = exp(x[at + i] - largest[i])
            add_to(totals, out + at, count)  # In the loop above, float64 would halve the vectors of exp.
        for i in range(count):
            factors[i] = log(real(totals[i])) if logs else 1.0 / real(totals[i])
        for at in range(start, start + n * width, width):
            for i in range(count):
                out[at + i] = x[at + i] - largest[i] - factors[i] if logs else out[at + i] * factors[i]


def _columns(
    out: Pointer, x: Pointer, shifts: Pointer, sums: Pointer, parts: int, n: int, width: int, logs: int
) -> None:
    grain = rows_per_part(2 * n * min(width, _BAND))
    parallel_for(parts, grain, _bands, out, x, shifts, sums, n, width, logs)


def _bands_backward(
    first: int, stop: int, d_out: Pointer, out: Pointer, d_x: Pointer, unset: int, sums: Pointer, n: int, width: int,
    logs: int,
) -> None:  # fmt: skip
    for part in range(first, stop):
        start, column, count = _band(part, n, width)
        totals = sums + column
        fill(totals, 0.0, count)
        for at in range(start, start + n * width, width):
            for i in range(count):
                totals[i] += d_out[at + i] * (1.0 if logs else out[at + i])
        for at in range(start, start + n * width, width):
            for i in range(count):
                g, y, total = d_out[at + i], out[at + i], real(totals[i])
                share = g - exp(y) * total if logs else y * (g - total)
                d_x[at + i] = (0.0 if unset else d_x[at + i]) + share


def _columns_backward(
    d_out: Pointer, out: Pointer, d_x: Pointer, unset_x: int, sums: Pointer, parts: int, n: int, width: int, logs: int
) -> None:  # fmt: skip
    grain = rows_per_part(n * min(width, _BAND))
    parallel_for(parts, grain, _bands_backward, d_out, out, d_x, unset_x, sums, n, width, logs)


def _plan_columns(x: Spec, *, axis: int, logs: bool) -> Result:
    blocks, n, width = x.around(axis)
    shifts, sums = Scratch(2 * blocks * width, x.dtype), Scratch(blocks * width, FLOAT64)
    parts = blocks * -(-width // _BAND)
    return Result(x.shape, x.dtype, shifts=shifts, sums=sums, parts=parts, n=n, width=width, logs=logs)


def _columns_gradient(g: Node, out: Node, x: Node, *, axis: int, logs: bool) -> Node:
    return g - out.exp() * g.sum(axis, True) if logs else out * (g - (g * out).sum(axis, True))


_COLUMNS = Operator(
    "softmax of columns", _plan_columns, _columns, _columns_backward, vjp=by_operand(x=_columns_gradient), x=FLOAT
)  # fmt: skip


def _along(name: str, by_rows: Operator, x: Operand, dim: int) -> Node:
    (x,) = as_nodes(name, x)
    if type(dim) is int and dim not in (-1, x.ndim - 1) and x.ndim:
        (axis,) = axes_of(name, x, dim)
        if math.prod(x.shape[axis + 1 :]) >= _LEAST_WIDTH and x.numel():
            return _COLUMNS(x, axis=axis, logs=by_rows is not _SOFTMAX, label=name)
    return along(name, by_rows, x, dim)


@takes_axis
def softmax(x: Operand, dim: int = -1) -> Node:
    """`exp(x) / sum(exp(x))` along `dim`."""
    return _along("softmax", _SOFTMAX, x, dim)


@_by_rows
def _log_softmax(start: int, stop: int, out: Pointer, x: Pointer, n: int) -> None:
    for row in range(start, stop):
        largest = largest_of(x + row * n, n, 1.0)
        log_sum = log(_sum_of_exps(n, x + row * n, largest))
        for j in range(n):
            out[row * n + j] = x[row * n + j] - largest - log_sum


@_by_rows_backward
def _log_softmax_backward(
    start: int, stop: int, d_out: Pointer, out: Pointer, d_x: Pointer, unset: int, n: int
) -> None:
    for row in range(start, stop):
        g, y, d = d_out + row * n, out + row * n, d_x + row * n
        total = sum_of(n, g)
        for j in range(n):
            d[j] = (0.0 if unset else d[j]) + (g[j] - exp(y[j]) * total)


def _log_softmax_gradient(g: Node, out: Node, x: Node) -> Node:
    return g - out.exp() * g.sum(-1, True)


_LOG_SOFTMAX = Operator(
    "log_softmax",
    _plan,
    _log_softmax,
    _log_softmax_backward,
    vjp=by_operand(x=_log_softmax_gradient),
    x=FLOAT,
)


@takes_axis
def log_softmax(x: Operand, dim: int = -1) -> Node:
    """`x - logsumexp(x)` along `dim`."""
    return _along("log_softmax", _LOG_SOFTMAX, x, dim)


def _plan_logsumexp(x: Spec, *, n: int, shape: Shape) -> Result:
    rows = math.prod(shape)
    return Result(shape, x.dtype, rows=rows, n=n, saved=Scratch(2 * rows, x.dtype))


def _logsumexp(out: Pointer, x: Pointer, saved: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        largest = largest_of(x + row * n, n, 1.0)
        shift = largest if abs(largest) < inf else 0.0
        total = _sum_of_exps(n, x + row * n, shift)
        out[row] = shift + log(total)
        # The gradient `exp(x - out)` would lose digits where out is large.
        saved[2 * row], saved[2 * row + 1] = largest, total


def _logsumexp_backward(d_out: Pointer, x: Pointer, d_x: Pointer, saved: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        largest, scale = saved[2 * row], d_out[row] / saved[2 * row + 1]
        for j in range(n):
            d_x[row * n + j] += scale * exp(x[row * n + j] - largest)


def _logsumexp_gradient(g: Node, out: Node, x: Node, *, n: int, shape: Shape) -> Node:
    return (g.reshape(-1, 1) * softmax(x.reshape(-1, n))).reshape(x.shape)


_LOGSUMEXP = Operator(
    "logsumexp",
    _plan_logsumexp,
    _logsumexp,
    _logsumexp_backward,
    vjp=by_operand(x=_logsumexp_gradient),
    x=FLOAT,
)


@takes_axis
def logsumexp(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """`log(sum(exp(x)))` over one axis, several, or by default all."""
    return reduce("logsumexp", _LOGSUMEXP, x, dim, keepdim)


def _sparsemax(out: Pointer, x: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        z, largest = x + row * n, largest_of(x + row * n, n, 1.0)
        # Michelot's method: raise the threshold from a lower bound until no further element drops out.
        threshold, kept = -1.0 if abs(largest) < inf else nan, n + 1
        while threshold == threshold:
            total, count = np.float64(0), 0
            for j in range(n):
                above = z[j] - largest > threshold
                total = plus(total, np.float64(z[j] - largest if above else 0.0))
                count += above
            if count >= kept:
                break
            threshold, kept = real((total - 1) / count), count
        for j in range(n):
            out[row * n + j] = larger(z[j] - largest - threshold, 0.0)


def _sparsemax_backward(d_out: Pointer, out: Pointer, d_x: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        g, y, d = d_out + row * n, out + row * n, d_x + row * n
        count = 0
        for j in range(n):
            count += y[j] > 0.0
        mean = _sum_where_positive(n, g, y) / real(count)
        for j in range(n):
            d[j] += 0.0 if y[j] == 0.0 else g[j] - mean


def _sparsemax_gradient(g: Node, out: Node, x: Node) -> Node:
    dropped = out == 0
    mean = g.masked_fill(dropped, 0).sum(-1, True) / (out > 0).sum(-1, True)
    return (g - mean).masked_fill(dropped, 0)


_SPARSEMAX = Operator(
    "sparsemax", _plan, _sparsemax, _sparsemax_backward, vjp=by_operand(x=_sparsemax_gradient), x=FLOAT
)


@takes_axis
def sparsemax(x: Operand, dim: int = -1) -> Node:
    """The probabilities nearest to `x` along `dim`: `max(x - t, 0)`, with t such that they sum to 1.

    Unlike softmax it gives exact zeros. (Martins and Astudillo, 2016)
    """
    return along("sparsemax", _SPARSEMAX, x, dim)
