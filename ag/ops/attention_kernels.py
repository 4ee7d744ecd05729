"""Attention, a block of queries at a time. Backward computes a block's weights again, so none are kept.

Every operand is a stack of matrices, found by a walk over the batch and head axes, with a stride between rows.
Heads are therefore read where a projection left them, and nothing is transposed.
"""

from math import inf

import numpy as np

from ag.core.broadcast import locate
from ag.kernels.gemm import gemm
from ag.kernels.scalar import exp
from ag.kernels.softmax_rows import lower, lower_masked, normalize
from ag.kernels.summation import carry, dot, finish, is_due, set_aside
from ag.native.intrinsics import Pointer
from ag.native.specialize import out_of_line
from ag.ops.random import stream, uniform

QUERIES = 128  # In a block.

# Operands, in the order of the walk and of `strides`, which has the stride of each one's rows.
_Q, _K, _V, _OUT, _MASK = range(5)


@out_of_line
def _weigh(
    probs: Pointer, q: Pointer, k: Pointer, mask: Pointer, mask_at: int, strides: Pointer,
    first: int, m: int, n: int, depth: int, scale: float, causal: int,
) -> None:  # fmt: skip
    """The (m, n) softmax of the scores of m queries, from number `first` on."""
    gemm(m, n, depth, q, strides[_Q], False, k, strides[_K], True, probs, n, False)
    for i in range(m):
        row, seen = probs + i * n, min(first + i + 1, n) if causal else n
        if mask:
            lower_masked(row, seen, scale, mask + (mask_at + (first + i) * strides[_MASK]))
        else:
            lower(row, seen, scale)
        for j in range(seen, n):
            row[j] = -inf
    for i in range(m * n):  # One long loop is vectorised well even where rows are short.
        probs[i] = exp(probs[i])
    for i in range(m):
        normalize(probs + i * n, n)


@out_of_line
def _drop(
    block: Pointer, start: np.uint64, row: int, m: int, n: int, keys: int, p: float, boost: float
) -> None:
    for i in range(m):
        for j in range(n):
            block[i * n + j] *= 0.0 if uniform(start, (row + i) * keys + j) < p else boost


def _set_rows_aside(totals: int, gradient: Pointer, at: int, rows: int, stride: int, n: int) -> int:
    for i in range(rows if gradient else 0):
        totals = set_aside(totals, gradient + (at + i * stride), n)
    return totals


def forward(
    out: Pointer, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, key: Pointer, draw: Pointer, probs: Pointer,
    count: int, outer: Pointer, strides: Pointer, queries: int, keys: int, depth: int, width: int, packed: int,
    scale: float, causal: int, p: float, boost: float, weights: int,
) -> None:  # fmt: skip
    """With `weights` the result is the weights. Without k, the keys and then the values follow q by `packed`."""
    for head in range(count):
        head_k = (k if k else q + packed) + locate(outer, _K, head)
        head_v = (v if v else q + 2 * packed) + locate(outer, _V, head)
        for first in range(0, queries, QUERIES):
            m = min(QUERIES, queries - first)
            n = min(first + m, keys) if causal else keys
            block_q = q + (locate(outer, _Q, head) + first * strides[_Q])
            y, mask_at = out + (locate(outer, _OUT, head) + first * strides[_OUT]), locate(outer, _MASK, head)
            _weigh(probs, block_q, head_k, mask, mask_at, strides, first, m, n, depth, scale, causal)
            if key:
                _drop(probs, stream(key, draw), head * queries + first, m, n, keys, p, boost)
            if weights:
                for i in range(m):
                    for j in range(keys):
                        y[i * keys + j] = probs[i * n + j] if j < n else 0.0
            else:
                gemm(m, width, n, probs, n, False, head_v, strides[_V], False, y, strides[_OUT], False)


def backward(
    d_out: Pointer, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, key: Pointer, draw: Pointer,
    d_q: Pointer, d_k: Pointer, d_v: Pointer, d_mask: Pointer, probs: Pointer, slopes: Pointer,
    count: int, outer: Pointer, strides: Pointer, queries: int, keys: int, depth: int, width: int, packed: int,
    scale: float, causal: int, p: float, boost: float, weights: int,
) -> None:  # fmt: skip
    all_k, all_v, d_keys, d_values = (k, v, d_k, d_v) if k else (q, q, d_q, d_q)
    totals = blocks = 0
    for head in range(count):
        k_at, v_at = locate(outer, _K, head) + packed, locate(outer, _V, head) + 2 * packed
        for first in range(0, queries, QUERIES):
            m = min(QUERIES, queries - first)
            n = min(first + m, keys) if causal else keys
            q_at, mask_at = locate(outer, _Q, head) + first * strides[_Q], locate(outer, _MASK, head)
            g = d_out + (locate(outer, _OUT, head) + first * strides[_OUT])
            _weigh(probs, q + q_at, all_k + k_at, mask, mask_at, strides, first, m, n, depth, scale, causal)

            if weights:
                for i in range(m):
                    for j in range(n):
                        slopes[i * n + j] = g[i * keys + j]
            else:
                if d_values:
                    if key:
                        for i in range(m * n):
                            slopes[i] = probs[i]
                        _drop(slopes, stream(key, draw), head * queries + first, m, n, keys, p, boost)
                    used = slopes if key else probs
                    gemm(
                        n,
                        width,
                        m,
                        used,
                        n,
                        True,
                        g,
                        strides[_OUT],
                        False,
                        d_values + v_at,
                        strides[_V],
                        True,
                    )
                gemm(m, n, width, g, strides[_OUT], False, all_v + v_at, strides[_V], True, slopes, n, False)
            if key:
                _drop(slopes, stream(key, draw), head * queries + first, m, n, keys, p, boost)

            for i in range(m):
                row, slope = probs + i * n, slopes + i * n
                mean = dot(n, row, slope)
                if d_mask:
                    added = d_mask + (mask_at + (first + i) * strides[_MASK])
                    for j in range(n):
                        added[j] += row[j] * (slope[j] - mean)
                    totals = carry(totals, head * queries + first + i, added, keys)
                for j in range(n):
                    slope[j] = row[j] * (slope[j] - mean) * scale
            if d_q:
                gemm(
                    m,
                    depth,
                    n,
                    slopes,
                    n,
                    False,
                    all_k + k_at,
                    strides[_K],
                    False,
                    d_q + q_at,
                    strides[_Q],
                    True,
                )
            if d_keys:
                gemm(
                    n,
                    depth,
                    m,
                    slopes,
                    n,
                    True,
                    q + q_at,
                    strides[_Q],
                    False,
                    d_keys + k_at,
                    strides[_K],
                    True,
                )
            if is_due(
                blocks
            ):  # Keys and values get a term from each block, and any operand may be broadcast.
                totals = _set_rows_aside(totals, d_q, q_at, m, strides[_Q], depth)
                totals = _set_rows_aside(totals, d_keys, k_at, n, strides[_K], depth)
                totals = _set_rows_aside(totals, d_values, v_at, n, strides[_V], width)
            blocks += 1
    finish(totals)
