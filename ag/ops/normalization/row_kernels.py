"""The kernels of layer and RMS normalisation, on rows of n elements."""

import math

import numpy as np

from ag.kernels.rows import add_row
from ag.kernels.summation import RUN, carry, finish, summing
from ag.native.jit.intrinsics import Pointer, plus, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES, real
from ag.native.threads.parallel import parallel_for, rows_per_part

_BLOCK = 2048  # Elements that stay in the nearest cache between passes.
_deviations = summing(lambda j, x, mean: x[j] - mean)
_squares = summing(lambda j, x, mean: (x[j] - mean) * (x[j] - mean))


def _normalize_rows(
    start: int, stop: int, out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, saved: Pointer, n: int,
    eps: float, centre: int,
) -> None:  # fmt: skip
    # Each pass waits for the one before. Taking several rows at a time gives the processor other work meanwhile.
    block = max(_BLOCK // max(n, 1), 1)
    for first in range(start, stop, block):
        last = min(first + block, stop)
        for row in range(first, last):
            saved[2 * row] = _deviations(n, x + row * n, 0.0) / real(n) if centre else 0.0
        for row in range(first, last):
            mean = saved[2 * row]
            variance = _squares(n, x + row * n, mean) / real(n)
            if mean * mean > 64.0 * variance:  # The rounding of so large a mean would pass for a deviation.
                error = _deviations(n, x + row * n, mean) / real(n)
                saved[2 * row], variance = mean + error, max(variance - error * error, 0.0)
            saved[2 * row + 1] = 1.0 / math.sqrt(variance + eps)
        for row in range(first, last):
            run, y, mean, scale = x + row * n, out + row * n, saved[2 * row], saved[2 * row + 1]
            for j in range(n):
                y[j] = (run[j] - mean) * scale * (weight[j] if weight else 1.0) + (bias[j] if bias else 0.0)


def forward(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, saved: Pointer, rows: int, n: int, eps: float,
    centre: int,
) -> None:  # fmt: skip
    parallel_for(rows, rows_per_part(2 * n), _normalize_rows, out, x, weight, bias, saved, n, eps, centre)


def _rows_backward(
    start: int, stop: int, d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset: int,
    d_weight: Pointer, d_bias: Pointer, saved: Pointer, partial: Pointer, n: int, centre: int, grain: int,
) -> None:  # fmt: skip
    weight_sums, bias_sums, totals = d_weight, d_bias, 0
    if start and (d_weight or d_bias):
        weight_sums = partial + 2 * n * (start // grain - 1)
        bias_sums = weight_sums + n
        zero_bytes(weight_sums, 2 * n * ITEM_BYTES)
    for row in range(start, stop):
        run, g, mean, scale = x + row * n, d_out + row * n, saved[2 * row], saved[2 * row + 1]
        shares, products, first = np.float64(0), np.float64(0), 0
        while d_x and first < n:  # Two sums in one pass, each in parts as in `summing`.
            total = along = 0.0
            for i in range(min(RUN, n - first)):
                j = first + i
                share = g[j] * (weight[j] if weight else 1.0)
                total, along = plus(total, share), plus(along, share * (run[j] - mean))
            shares, products, first = shares + total, products + along, first + RUN
        total, along = real(shares) / real(n) if centre else 0.0, real(products) * scale * scale / real(n)
        if d_weight:
            for j in range(n):
                weight_sums[j] += g[j] * (run[j] - mean) * scale
            totals = carry(totals, row - start, weight_sums, n)
        if d_bias:
            add_row(bias_sums, 1.0, g, n)
            totals = carry(totals, row - start, bias_sums, n)
        if d_x:
            d = d_x + row * n
            for j in range(n):
                share = g[j] * (weight[j] if weight else 1.0)
                d[j] = (0.0 if unset else d[j]) + scale * (share - total - along * (run[j] - mean))
    finish(totals)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, d_bias: Pointer,
    saved: Pointer, partial: Pointer, rows: int, n: int, centre: int, grain: int,
) -> None:  # fmt: skip
    parallel_for(
        rows, grain, _rows_backward, d_out, x, weight, d_x, unset_x, d_weight, d_bias, saved, partial, n, centre,
        grain,
    )  # fmt: skip
    for part in range((rows - 1) // grain):
        if d_weight:
            add_row(d_weight, 1.0, partial + 2 * n * part, n)
        if d_bias:
            add_row(d_bias, 1.0, partial + (2 * n * part + n), n)
