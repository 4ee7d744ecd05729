"""The kernels of batch and group normalisation."""

import math

import numpy as np

from ag.kernels.summation import carry, finish
from ag.native.intrinsics import Pointer, plus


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


def moments(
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


def forward(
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


def backward(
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
