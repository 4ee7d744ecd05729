"""Normalisation over the last axes (layer, RMS), and by channel (batch, group)."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.kernels.summation import RUN, carry, finish, summing
from ag.native.intrinsics import Pointer, plus
from ag.native.specialize import real
from ag.ops.windows import Sizes
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, Shape, Spec


def _check_affine(shape: Shape, eps: float, **operands: Spec | None) -> None:
    for name, given in operands.items():
        if given and given.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {given.shape}")
    if not eps >= 0:
        raise ValueError(f"eps cannot be negative, got {eps}")


# Over the last axes


def _plan_rows(
    x: Spec, weight: Spec | None, bias: Spec | None, *, shape: Shape, eps: float | None, centre: bool
) -> Result:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input's shape {x.shape} does not end in normalized_shape {shape}")
    eps = float(np.finfo(x.dtype).eps if eps is None else eps)
    _check_affine(shape, eps, weight=weight, bias=bias)
    rows = math.prod(x.shape[: -len(shape)])
    saved = Scratch(2 * rows, x.dtype)  # Each row's mean, and the inverse of its deviation.
    return Result(x.shape, x.dtype, rows=rows, n=math.prod(shape), eps=eps, centre=centre, saved=saved)


_deviations = summing(lambda j, x, mean: x[j] - mean)
_squares = summing(lambda j, x, mean: (x[j] - mean) * (x[j] - mean))


def _rows(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, saved: Pointer, rows: int, n: int, eps: float,
    centre: int,
) -> None:  # fmt: skip
    for row in range(rows):
        run, y = x + row * n, out + row * n
        mean = _deviations(n, run, 0.0) / real(n) if centre else 0.0
        variance = _squares(n, run, mean) / real(n)
        if mean * mean > 64.0 * variance:  # The rounding of so large a mean would pass for a deviation.
            error = _deviations(n, run, mean) / real(n)
            mean, variance = mean + error, max(variance - error * error, 0.0)
        scale = 1.0 / math.sqrt(variance + eps)
        saved[2 * row], saved[2 * row + 1] = mean, scale
        for j in range(n):
            y[j] = (run[j] - mean) * scale * (weight[j] if weight else 1.0) + (bias[j] if bias else 0.0)


def _rows_backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, d_weight: Pointer, d_bias: Pointer,
    saved: Pointer, rows: int, n: int, centre: int,
) -> None:  # fmt: skip
    totals = 0
    for row in range(rows):
        run, g, mean, scale = x + row * n, d_out + row * n, saved[2 * row], saved[2 * row + 1]
        if d_x:
            d, shares, products = d_x + row * n, np.float64(0), np.float64(0)
            first = 0
            while first < n:  # Two sums in one pass, each in parts as in `summing`.
                total = along = 0.0
                for i in range(min(RUN, n - first)):
                    j = first + i
                    share = g[j] * (weight[j] if weight else 1.0)
                    total, along = plus(total, share), plus(along, share * (run[j] - mean))
                shares, products, first = shares + total, products + along, first + RUN
            total, along = real(shares) / real(n) if centre else 0.0, real(products) * scale * scale / real(n)
            for j in range(n):
                d[j] += scale * (g[j] * (weight[j] if weight else 1.0) - total - along * (run[j] - mean))
        if d_weight:
            for j in range(n):
                d_weight[j] += g[j] * (run[j] - mean) * scale
            totals = carry(totals, row, d_weight, n)
        if d_bias:
            for j in range(n):
                d_bias[j] += g[j]
            totals = carry(totals, row, d_bias, n)
    finish(totals)


_LAYER_NORM, _RMS_NORM = (
    Operator(name, _plan_rows, _rows, _rows_backward, x=FLOAT, weight=FLOAT, bias=FLOAT)
    for name in ("layer_norm", "rms_norm")
)


def as_shape(sizes: Sizes) -> Shape:
    return tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes]))


def layer_norm(
    x: Operand, normalized_shape: Sizes, weight: Operand | None = None, bias: Operand | None = None,
    eps: float = 1e-5,
) -> Node:  # fmt: skip
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    return _LAYER_NORM(x, weight, bias, shape=as_shape(normalized_shape), eps=eps, centre=True)


def rms_norm(
    x: Operand, normalized_shape: Sizes, weight: Operand | None = None, eps: float | None = None
) -> Node:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes. `eps` defaults to that of the float type."""
    return _RMS_NORM(x, weight, None, shape=as_shape(normalized_shape), eps=eps, centre=False)


# By channel. The input is seen as (samples, rows, channels, n). Statistics are taken in each sample, over the
# rows, the last axis and `width` channels: batch norm has one sample, and group norm one row.


def _by_channel(x: Spec, groups: int | None) -> dict:
    if x.ndim < 2:
        raise ValueError(f"the input must have shape (batch, channels, ...), got {x.shape}")
    batch, channels = x.shape[:2]
    if groups is not None and (groups < 1 or channels % groups):
        raise ValueError(f"the {channels} channels of shape {x.shape} cannot be split into {groups} groups")
    samples, rows, width = (1, batch, 1) if groups is None else (batch, 1, max(channels // groups, 1))
    sums = Scratch(2 * channels, FLOAT64)
    n = math.prod(x.shape[2:])
    return {"samples": samples, "rows": rows, "channels": channels, "n": n, "width": width, "sums": sums}


def _sum_products(
    sums: Pointer, a: Pointer, b: Pointer, centres: Pointer, shift_a: float, rows: int, channels: int, n: int
) -> None:
    """For each channel, the sums of u and of `u * (b - centre)`, where u is `a - shift_a * centre`."""
    products = sums + channels
    for c in range(2 * channels):
        sums[c] = 0.0
    for row in range(rows):
        if n == 1:
            for c in range(channels):
                u = np.float64(a[row * channels + c] - shift_a * centres[c])
                sums[c] += u
                products[c] += u * (b[row * channels + c] - centres[c])
            continue
        for c in range(channels):
            at, total, product = (row * channels + c) * n, np.float64(0), np.float64(0)
            for j in range(n):
                u = np.float64(a[at + j] - shift_a * centres[c])
                total, product = plus(total, u), plus(product, u * (b[at + j] - centres[c]))
            sums[c] += total
            products[c] += product


def _pool_groups(sums: Pointer, channels: int, width: int, count: int) -> None:
    """Turns both sums of each channel into means over its group."""
    for first in range(0, 2 * channels, width):
        total = np.float64(0)
        for c in range(first, first + width):
            total += sums[c]
        for c in range(first, first + width):
            sums[c] = total / count


def _plan_moments(x: Spec, *, groups: int | None) -> Result:
    sizes = _by_channel(x, groups)
    if groups is None and sizes["rows"] * sizes["n"] == 1:
        raise ValueError(
            f"batch statistics need more than one value per channel, got shape {x.shape}. "
            "To use running statistics, make the graph with training=False"
        )
    return Result((sizes["samples"], 2, sizes["channels"]), x.dtype, **sizes)


def _moments(
    out: Pointer, x: Pointer, sums: Pointer, samples: int, rows: int, channels: int, n: int, width: int
) -> None:
    for sample in range(samples):
        run, mean = x + sample * rows * channels * n, out + sample * 2 * channels
        # One pass keeps its precision if it measures from a value near the mean, such as the first.
        for c in range(channels):
            mean[c] = run[(c - c % width) * n] if rows * n else 0.0
        _sum_products(sums, run, run, mean, 1.0, rows, channels, n)
        _pool_groups(sums, channels, width, max(rows * n * width, 1))
        for c in range(channels):
            variance = sums[channels + c] - sums[c] * sums[c]
            mean[c] += sums[c]
            mean[channels + c] = 0.0 if variance < 0.0 else variance


def _plan_channels(
    x: Spec, mean: Spec, var: Spec | None, weight: Spec | None, bias: Spec | None, *, groups: int | None, eps: float
) -> Result:  # fmt: skip
    """Without `var`, `mean` holds both moments of x itself, and the gradient goes through them too."""
    sizes = _by_channel(x, groups)
    channels = sizes["channels"]
    _check_affine((channels,), eps, running_mean=var and mean, running_var=var, weight=weight, bias=bias)
    return Result(x.shape, x.dtype, eps=float(eps), factors=Scratch(3 * channels, x.dtype), **sizes)


def _channels(
    out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, bias: Pointer, factors: Pointer,
    samples: int, rows: int, channels: int, n: int, eps: float,
) -> None:  # fmt: skip
    shifts = factors + channels
    for sample in range(samples):
        centres = mean + sample * 2 * channels
        spreads = var if var else centres + channels
        for c in range(channels):
            factors[c] = (weight[c] if weight else 1.0) / math.sqrt(spreads[c] + eps)
            shifts[c] = bias[c] if bias else 0.0
        for row in range(sample * rows, (sample + 1) * rows):
            if n == 1:
                for c in range(channels):
                    out[row * channels + c] = (x[row * channels + c] - centres[c]) * factors[c] + shifts[c]
                continue
            for c in range(channels):
                at = (row * channels + c) * n
                for j in range(n):
                    out[at + j] = (x[at + j] - centres[c]) * factors[c] + shifts[c]


def _channels_backward(
    d_out: Pointer, x: Pointer, mean: Pointer, var: Pointer, weight: Pointer, d_x: Pointer, d_weight: Pointer,
    d_bias: Pointer, factors: Pointer, sums: Pointer, samples: int, rows: int, channels: int, n: int, width: int,
    eps: float,
) -> None:  # fmt: skip
    shifts, slopes, products = factors + channels, factors + 2 * channels, sums + channels
    totals = 0
    for sample in range(samples):
        centres, start = mean + sample * 2 * channels, sample * rows * channels * n
        spreads = var if var else centres + channels
        _sum_products(sums, d_out + start, x + start, centres, 0.0, rows, channels, n)
        for c in range(channels):
            scale = 1.0 / math.sqrt(spreads[c] + eps)
            if d_weight:
                d_weight[c] += products[c] * scale
            if d_bias:
                d_bias[c] += sums[c]
            factors[c] = scale * (weight[c] if weight else 1.0)
            sums[c] *= factors[c]
            products[c] *= factors[c] * scale * scale
        if d_weight:
            totals = carry(totals, sample, d_weight, channels)
        if d_bias:
            totals = carry(totals, sample, d_bias, channels)
        if not d_x:
            continue
        _pool_groups(sums, channels, width, rows * n * width)
        for c in range(channels):
            shifts[c], slopes[c] = sums[c], products[c]
        for row in range(sample * rows, (sample + 1) * rows):
            if n == 1:
                for c in range(channels):
                    at = row * channels + c
                    moved = shifts[c] + slopes[c] * (x[at] - centres[c])
                    d_x[at] += factors[c] * d_out[at] - (0.0 if var else moved)
                continue
            for c in range(channels):
                at = (row * channels + c) * n
                for j in range(n):
                    moved = shifts[c] + slopes[c] * (x[at + j] - centres[c])
                    d_x[at + j] += factors[c] * d_out[at + j] - (0.0 if var else moved)
    finish(totals)


_BATCH_MOMENTS, _GROUP_MOMENTS = (
    Operator(f"{name} statistics", _plan_moments, _moments, x=FLOAT) for name in ("batch_norm", "group_norm")
)
_BATCH_NORM, _GROUP_NORM = (
    Operator(
        name,
        _plan_channels,
        _channels,
        _channels_backward,
        x=FLOAT,
        mean=FLOAT,
        var=FLOAT,
        weight=FLOAT,
        bias=FLOAT,
    )
    for name in ("batch_norm", "group_norm")
)


def normalize_batch(x: Node, weight: Operand | None, bias: Operand | None, eps: float) -> tuple[Node, Node]:
    """Batch norm by the batch's own statistics, and those: (1, 2, channels), the mean and the biased variance."""
    moments = _BATCH_MOMENTS(x, groups=None)
    return _BATCH_NORM(x, moments, None, weight, bias, groups=None, eps=eps), moments


def batch_norm(
    x: Operand, running_mean: Operand | None = None, running_var: Operand | None = None,
    weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5,
) -> Node:  # fmt: skip
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel of x (batch, channels, ...).

    It uses the given statistics, which get no gradient and are never changed, or else the batch's own.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm: give both running_mean and running_var, or neither")
    if running_mean is not None:
        return _BATCH_NORM(x, running_mean, running_var, weight, bias, groups=None, eps=eps)
    return normalize_batch(_input("batch_norm", x, weight, bias), weight, bias, eps)[0]


def group_norm(
    x: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Node:
    """Normalises each group of channels in each sample of x (batch, channels, ...), then scales by channel."""
    x, groups = _input("group_norm", x, weight, bias), operator.index(num_groups)
    return _GROUP_NORM(x, _GROUP_MOMENTS(x, groups=groups), None, weight, bias, groups=groups, eps=eps)


def _input(name: str, x: Operand, *others: Operand | None) -> Node:
    return x if isinstance(x, Node) else as_nodes(name, x, *(y for y in others if y is not None))[0]
