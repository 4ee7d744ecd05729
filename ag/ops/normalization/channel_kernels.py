"""The kernels of batch and group normalisation, on an input of shape (samples, rows, channels, n).

A part takes a *span* of whole groups of channels, in a *slice* of the samples. Each slice has its own scratch space.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from ag.kernels.vectors import Vectors, each_vector, vector_instruction
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.numba_internals import cgutils
from ag.native.structs import Struct, Values
from ag.native.threads.parallel import parallel_for, rows_per_part

_PARTS = 16  # The samples are sliced only until there are so many parts.
_LEAST_RUN = 64  # Of adjacent elements in a part, so that cores seldom write to one cache line.


class _Sizes(Struct):
    samples: int
    rows: int
    channels: int
    n: int
    width: int  # The channels in a group.
    span: int  # The channels in a part.
    spans: int
    slices: int


def layout(samples: int, rows: int, channels: int, n: int, width: int) -> Values:
    """The kernels' `sizes`, for groups of `width` channels."""
    span = max(rows_per_part(samples * rows * n), -(-_LEAST_RUN // max(n, 1)))
    span = -(-span // width) * width
    spans = max(-(-channels // span), 1)
    slices = max(min(_PARTS // spans, samples // rows_per_part(rows * min(span, channels) * n)), 1)
    return _Sizes.values(
        samples=samples, rows=rows, channels=channels, n=n, width=width, span=span, spans=spans, slices=slices
    )  # fmt: skip


def _locate(part: int, sizes: _Sizes) -> tuple[int, int, int, int, int]:
    """A part's first channel and number of channels, its place in a row of scratch space, and its samples' range."""
    piece, first = part // sizes.spans, part % sizes.spans * sizes.span
    start, stop = sizes.samples * piece // sizes.slices, sizes.samples * (piece + 1) // sizes.slices
    return first, min(sizes.span, sizes.channels - first), piece * sizes.channels + first, start, stop


# These three work on one channel: `rows` runs of n elements, `stride` apart. Small images make the runs too short for
# a compiler's loop.


def _each(v: Vectors, runs: tuple[Any, ...], emit: Any) -> None:
    rows, stride, n = runs
    with cgutils.for_range(v.builder, rows) as row:
        start = v.builder.mul(row.index, stride)
        each_vector(v, n, lambda j, mask: emit(v.builder.add(start, j), mask))


def _channel_sums(
    v: Vectors, a: Any, shift: Any, b: Any, centre: Any, total: Any, product: Any, *runs: Any
) -> None:
    builder, doubles = v.builder, ir.VectorType(ir.DoubleType(), v.lanes)
    sums = [cgutils.alloca_once_value(builder, ir.Constant(doubles, None)) for _ in range(2)]

    def deviation(p: Any, origin: Any, mask: Any) -> Any:
        x = builder.fsub(v.load(p, mask), v.splat(origin))
        x = x if mask is None else builder.select(mask, x, v.zero)
        return x if v.type == doubles else builder.fpext(x, doubles)

    def emit(at: Any, mask: Any) -> None:
        u, w = deviation(v.at(a, at), shift, mask), deviation(v.at(b, at), centre, mask)
        for kept, term in zip(sums, (u, builder.fmul(u, w, flags=["contract"])), strict=True):
            builder.store(builder.fadd(builder.load(kept), term, flags=["contract"]), kept)

    _each(v, runs, emit)
    for target, kept in zip((total, product), sums, strict=True):
        builder.store(v.total(builder.load(kept)), target)


def _channel_values(v: Vectors, out: Any, x: Any, centre: Any, factor: Any, shift: Any, *runs: Any) -> None:
    def emit(at: Any, mask: Any) -> None:
        deviation = v.builder.fsub(v.load(v.at(x, at), mask), v.splat(centre))
        v.store(v.at(out, at), v.multiply_add(deviation, v.splat(factor), v.splat(shift)), mask)

    _each(v, runs, emit)


def _channel_gradient(
    v: Vectors, d_x: Any, add: Any, d_out: Any, factor: Any, own: Any, x: Any, centre: Any, slope: Any, shift: Any,
    *runs: Any,
) -> None:  # fmt: skip
    """`own` says that the statistics are those of x, so that the gradient goes through them too."""
    b = v.builder

    def emit(at: Any, mask: Any) -> None:
        deviation = b.fsub(v.load(v.at(x, at), mask), v.splat(centre))
        moved = b.select(own, v.multiply_add(deviation, v.splat(slope), v.splat(shift)), v.zero)
        share = v.multiply_add(v.load(v.at(d_out, at), mask), v.splat(factor), b.fneg(moved))
        before = v.load(v.at(d_x, at), v.splat(add) if mask is None else b.and_(mask, v.splat(add)))
        v.store(v.at(d_x, at), b.fadd(before, share), mask)

    _each(v, runs, emit)


_sum_channel = vector_instruction(_channel_sums)
_normalize_channel = vector_instruction(_channel_values)
_differentiate_channel = vector_instruction(_channel_gradient)


def _sum_products(
    sums: Pointer,
    products: Pointer,
    a: Pointer,
    b: Pointer,
    centres: Pointer,
    shift_a: float,
    count: int,
    sizes: _Sizes,
) -> None:
    """For `count` channels, the sums of u and of `u * (b - centre)`, where u is `a - shift_a * centre`."""
    rows, channels, n = sizes.rows, sizes.channels, sizes.n
    if n != 1:
        for c in range(count):
            centre = centres[c]
            _sum_channel(
                a + c * n, shift_a * centre, b + c * n, centre, sums + c, products + c, rows, channels * n, n
            )
        return
    for c in range(count):
        sums[c] = products[c] = 0.0
    for row in range(rows):
        for c in range(count):
            u = np.float64(a[row * channels + c] - shift_a * centres[c])
            sums[c] += u
            products[c] += u * (b[row * channels + c] - centres[c])


def _pool_groups(sums: Pointer, products: Pointer, count: int, sizes: _Sizes) -> None:
    """Turns both sums of each channel into means over its group."""
    width = sizes.width
    size = max(sizes.rows * sizes.n * width, 1)
    for first in range(0, count, width):
        total = product = np.float64(0)
        for c in range(first, first + width):
            total, product = total + sums[c], product + products[c]
        for c in range(first, first + width):
            sums[c], products[c] = total / size, product / size


def _moments_part(part: int, _: int, out: Pointer, x: Pointer, scratch: Pointer, sizes: _Sizes) -> None:
    rows, channels, n, width = sizes.rows, sizes.channels, sizes.n, sizes.width
    first, count, place, start, stop = _locate(part, sizes)
    sums, squares = scratch + 2 * place, scratch + (2 * place + count)
    for sample in range(start, stop):
        run, mean = x + (sample * rows * channels + first) * n, out + (sample * 2 * channels + first)
        # One pass keeps its precision if it measures from a value near the mean, such as the first.
        for c in range(count):
            mean[c] = run[(c - c % width) * n] if rows * n else 0.0
        _sum_products(sums, squares, run, run, mean, 1.0, count, sizes)
        _pool_groups(sums, squares, count, sizes)
        for c in range(count):
            variance = squares[c] - sums[c] * sums[c]
            mean[c] += sums[c]
            mean[channels + c] = 0.0 if variance < 0.0 else variance


def moments(out: Pointer, x: Pointer, sums: Pointer, sizes: _Sizes) -> None:
    parallel_for(sizes.spans * sizes.slices, 1, _moments_part, out, x, sums, sizes)


def _forward_part(
    part: int, _: int, out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, bias: Pointer,
    scratch: Pointer, sizes: _Sizes, eps: float,
) -> None:  # fmt: skip
    rows, channels, n = sizes.rows, sizes.channels, sizes.n
    first, count, place, start, stop = _locate(part, sizes)
    factors, shifts = scratch + 3 * place, scratch + (3 * place + count)
    for sample in range(start, stop):
        centres, at = mean + (sample * 2 * channels + first), (sample * rows * channels + first) * n
        spreads, y, run = var + first if var else centres + channels, out + at, x + at
        for c in range(count):
            factors[c] = (weight[first + c] if weight else 1.0) / math.sqrt(spreads[c] + eps)
            shifts[c] = bias[first + c] if bias else 0.0
        if n == 1:
            for row in range(0, rows * channels, max(channels, 1)):
                for c in range(count):
                    y[row + c] = (run[row + c] - centres[c]) * factors[c] + shifts[c]
            continue
        for c in range(count):
            _normalize_channel(
                y + c * n, run + c * n, centres[c], factors[c], shifts[c], rows, channels * n, n
            )


def forward(
    out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, bias: Pointer, factors: Pointer,
    sizes: _Sizes, eps: float,
) -> None:  # fmt: skip
    parallel_for(
        sizes.spans * sizes.slices, 1, _forward_part, out, x, mean, var, weight, bias, factors, sizes, eps
    )


def _backward_part(
    part: int, _: int, d_out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, d_x: Pointer,
    add: bool, scratch: Pointer, doubles: Pointer, totals: Pointer, sizes: _Sizes, eps: float,
) -> None:  # fmt: skip
    rows, channels, n = sizes.rows, sizes.channels, sizes.n
    first, count, place, start, stop = _locate(part, sizes)
    factors, sums, own = scratch + 3 * place, doubles + 2 * place, totals + 2 * place
    shifts, slopes, products = factors + count, factors + 2 * count, sums + count
    for c in range(2 * count):
        own[c] = 0.0
    for sample in range(start, stop):
        centres, at = mean + (sample * 2 * channels + first), (sample * rows * channels + first) * n
        spreads, g, run, d = var + first if var else centres + channels, d_out + at, x + at, d_x + at
        _sum_products(sums, products, g, run, centres, 0.0, count, sizes)
        for c in range(count):
            scale = 1.0 / math.sqrt(spreads[c] + eps)
            own[2 * c] += products[c] * scale
            own[2 * c + 1] += sums[c]
            factors[c] = scale * (weight[first + c] if weight else 1.0)
            sums[c] *= factors[c]
            products[c] *= factors[c] * scale * scale
        if not d_x:
            continue
        _pool_groups(sums, products, count, sizes)
        for c in range(count):
            shifts[c], slopes[c] = sums[c], products[c]
        if n == 1:
            for row in range(0, rows * channels, max(channels, 1)):
                for c in range(count):
                    moved = 0.0 if var else shifts[c] + slopes[c] * (run[row + c] - centres[c])
                    d[row + c] = (d[row + c] if add else 0.0) + (factors[c] * g[row + c] - moved)
            continue
        for c in range(count):
            _differentiate_channel(
                d + c * n, add, g + c * n, factors[c], not bool(var), run + c * n, centres[c], slopes[c], shifts[c],
                rows, channels * n, n,
            )  # fmt: skip


def backward(
    d_out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, d_x: Pointer, unset_x: int,
    d_mean: Pointer, d_var: Pointer, d_weight: Pointer, d_bias: Pointer, factors: Pointer, sums: Pointer,
    totals: Pointer, sizes: _Sizes, eps: float,
) -> None:  # fmt: skip
    parallel_for(
        sizes.spans * sizes.slices, 1, _backward_part, d_out, x, mean, var, weight, d_x, not unset_x, factors,
        sums, totals, sizes, eps,
    )  # fmt: skip
    for piece in range(sizes.slices):
        own = totals + 2 * piece * sizes.channels
        for c in range(sizes.channels):
            if d_weight:
                d_weight[c] += own[2 * c]
            if d_bias:
                d_bias[c] += own[2 * c + 1]
            if bool(var) & bool(d_mean):
                d_mean[c] -= own[2 * c + 1] * (weight[c] if weight else 1.0) / math.sqrt(var[c] + eps)
            if d_var:
                d_var[c] -= 0.5 * own[2 * c] * (weight[c] if weight else 1.0) / (var[c] + eps)
