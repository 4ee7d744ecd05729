"""Attention's kernels, which take one block of scores at a time, as FlashAttention does (Dao et al., 2022).

Forward keeps a running maximum and sum for each query. Backward computes a block's weights again from those two.
Without `k`, the keys and then the values follow the queries by `packed` elements.
"""

from math import inf
from typing import Any

from ag.core.broadcast import OuterAxes
from ag.kernels.scalar import exp
from ag.kernels.softmax_rows import add_sum, rescale
from ag.kernels.summation import SHORT, carry, dot, finish, is_due, set_aside
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.scratch import check_fits, outer_scratch
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.ops.attention.blocks import (
    MASK,
    OUT,
    QUERIES,
    SCORES,
    AttentionSizes,
    Job,
    KeyBlock,
    Matrix,
    Q,
    QueryBlock,
    drop,
    exponentials,
    keys_at,
    mask_of,
    multiply,
    new_job,
    queries_at,
    row,
    rows_from,
    scores_at,
    transposed,
)
from ag.ops.lengths import lengths_fit
from ag.ops.offsets import longest, offsets_fit

_ENOUGH_PARTS = 16  # With fewer independent heads than this, backward also cuts within them.
_BLOCK = SCORES + QUERIES  # A block's scores, and after them one number for each of its queries.

check_fits(2 * _BLOCK * 8)


def _cost(job: Job) -> int:
    """The work of one block of queries against all keys, for `rows_per_part`."""
    s = job.sizes
    sharers = max(s.sequences, 1) if job.offsets else 1
    keys, queries = s.capacity + s.keys // sharers, min(s.queries // sharers, QUERIES)
    return keys * (s.depth + s.width + 32) * (queries + 8) // 32


def _columns(job: Job) -> int:
    """How many columns the result has."""
    return job.sizes.capacity + job.sizes.keys if job.sizes.weights else job.sizes.width


def _clear(x: Matrix, m: int, n: int) -> None:
    for i in range(m):
        for j in range(n):
            x.start[i * x.stride + j] = 0.0


def _add_product(
    job: Job, totals: int, term: int, c: Matrix, a: Matrix, b: Matrix, m: int, n: int, k: int, add: bool
) -> int:
    """`multiply` and `carry`. A sum gets a term from each block, and from each head that shares its target."""
    multiply(job, c, a, b, m, n, k, add)
    if is_due(term):
        for i in range(m):
            totals = set_aside(totals, row(c, i), n)
    return totals


def _attend(room: Pointer, job: Job, queries: QueryBlock) -> None:
    m, columns, earlier, started = queries.m, _columns(job), room + SCORES, job.sizes.weights != 0
    out = rows_from(job, job.operands, OUT, queries.head, queries.first)
    _clear(out, m if started else 0, columns)
    for i in range(m):
        queries.maxima[i], queries.sums[i] = -inf, 0.0
    # Over so many blocks the sums must be set aside, and cannot be rescaled. So the maxima are found first.
    if queries.key_blocks > SHORT:
        for number in range(queries.key_blocks):
            keys = keys_at(job, queries, number)
            exponentials(scores_at(room, keys.n), job, queries, keys, True)
    totals = 0
    for number in range(queries.key_blocks):
        keys = keys_at(job, queries, number)
        n, block = keys.n, scores_at(room, keys.n)
        if n == 0:
            continue
        for i in range(m):
            earlier[i] = queries.maxima[i]
        exponentials(block, job, queries, keys, True)
        for i in range(m):
            if started and earlier[i] != queries.maxima[i]:
                factor = exp(earlier[i] - queries.maxima[i])
                queries.sums[i] *= factor
                rescale(row(out, i), columns, factor)
            add_sum(queries.sums + i, row(block, i), block.stride)
        if job.p > 0.0:
            drop(block, job, queries, keys)
        if job.sizes.weights:
            for i in range(m):
                for j in range(n):
                    out.start[i * out.stride + keys.column + j] = row(block, i)[j]
        else:
            v = rows_from(job, job.operands, keys.v, queries.head, keys.first)
            totals = _add_product(job, totals, number, out, block, v, m, columns, n, started)
        totals, started = carry(totals, number, queries.sums, m), True
    finish(totals)
    _clear(out, 0 if started else m, columns)
    for i in range(m):
        queries.sums[i] = 0.0 if queries.sums[i] == 0.0 else 1.0 / queries.sums[i]
    for i in range(m):
        rescale(row(out, i), columns, queries.sums[i])


def _forward_part(start: int, stop: int, job: Job) -> None:
    room = outer_scratch(job.statistics)
    for item in range(start, stop):
        queries = queries_at(job, item // job.query_blocks, item % job.query_blocks)
        if queries.m:
            _attend(room, job, queries)


def _sequences_fit(offsets: Pointer, count: int, total: int, most: int) -> bool:
    return offsets_fit(offsets, count, total) and longest(offsets, count, total) <= most


def forward(
    out: Pointer, q: Pointer, k: Pointer, v: Pointer, past_k: Pointer, past_v: Pointer, lengths: Pointer,
    offsets: Pointer, key_offsets: Pointer, mask: Pointer, key: Pointer, draw: Pointer, statistics: Pointer,
    outer: OuterAxes, strides: Pointer, sizes: AttentionSizes, packed: int, mask_rows: int, mask_columns: int,
    scale: float, p: float, boost: float,
) -> int:  # fmt: skip
    if offsets:
        fit = _sequences_fit(offsets, sizes.sequences, sizes.queries, mask_rows)
        fit &= _sequences_fit(key_offsets, sizes.sequences, sizes.keys, mask_columns)
    else:
        fit = lengths_fit(lengths, sizes.sequences, sizes.capacity)
    if not fit:
        return 1
    operands = q, k if k else q + packed, v if k else q + 2 * packed, past_k, past_v, out, mask
    job = new_job(
        operands, lengths, offsets, key_offsets, key, draw, statistics, outer, strides, sizes, scale, p, boost
    )
    parallel_for(job.sizes.heads * job.query_blocks, rows_per_part(_cost(job)), _forward_part, job)
    return 0


def _differentiate(
    totals: int, term: int, weights: Matrix, slopes: Matrix, means: Pointer, job: Job, gradients: Any,
    queries: QueryBlock, keys: KeyBlock,
) -> int:  # fmt: skip
    """Adds what one block gives to the gradients. It is term number `term` of their sums.

    `slopes` is room for the gradient of the block's weights, which then becomes that of its scores.
    """
    head, m, n, depth, width = queries.head, queries.m, keys.n, job.sizes.depth, job.sizes.width
    d_out = rows_from(job, gradients, OUT, head, queries.first)
    exponentials(weights, job, queries, keys, False)
    for i in range(m):
        rescale(row(weights, i), weights.stride, queries.sums[i])

    if job.sizes.weights:
        for i in range(m):
            for j in range(n):
                row(slopes, i)[j] = d_out.start[i * d_out.stride + keys.column + j]
    else:
        if gradients[keys.v]:
            if job.p > 0.0:
                for i in range(m * weights.stride):
                    slopes.start[i] = weights.start[i]
                drop(slopes, job, queries, keys)
            used = transposed(slopes if job.p > 0.0 else weights)
            d_v = rows_from(job, gradients, keys.v, head, keys.first)
            totals = _add_product(job, totals, term, d_v, used, d_out, n, width, m, True)
        v = rows_from(job, job.operands, keys.v, head, keys.first)
        multiply(job, slopes, d_out, transposed(v), m, n, width, False)
    if job.p > 0.0:
        drop(slopes, job, queries, keys)

    d_mask = mask_of(job, gradients, queries, keys.column)
    for i in range(m):
        weight, slope = row(weights, i), row(slopes, i)
        # With one block of keys, the dot product cancels more exactly than the stored mean.
        mean = means[i] if queries.key_blocks > 1 else dot(n, weight, slope)
        if gradients[MASK]:
            added = row(d_mask, i)
            for j in range(n):
                added[j] += weight[j] * (slope[j] - mean)
            totals = carry(totals, term * QUERIES + i, added, n)
        for j in range(n):
            slope[j] = weight[j] * (slope[j] - mean) * job.scale
    if gradients[Q]:
        d_q = rows_from(job, gradients, Q, head, queries.first)
        k = rows_from(job, job.operands, keys.k, head, keys.first)
        totals = _add_product(job, totals, term, d_q, slopes, k, m, depth, n, True)
    if gradients[keys.k]:
        d_k = rows_from(job, gradients, keys.k, head, keys.first)
        q = rows_from(job, job.operands, Q, head, queries.first)
        totals = _add_product(job, totals, term, d_k, transposed(slopes), q, n, depth, m, True)
    return totals


def _backward_part(
    start: int, stop: int, job: Job, gradients: Any, shared: int, cuts: int, turn: int
) -> None:
    """An item is `shared` heads, with one in `cuts` of their blocks of queries and of their blocks of keys."""
    first = outer_scratch(job.statistics)
    means, second = first + SCORES, first + _BLOCK
    for item in range(start, stop):
        totals = term = 0
        for head in range(item // cuts * shared, (item // cuts + 1) * shared):
            for query_block in range(item % cuts, job.query_blocks, cuts):
                queries = queries_at(job, head, query_block)
                if not queries.m:
                    break
                out = rows_from(job, job.operands, OUT, head, queries.first)
                d_out = rows_from(job, gradients, OUT, head, queries.first)
                # The mean of a query's slopes under its weights, which no single block could give.
                if queries.key_blocks > 1:
                    for i in range(queries.m):
                        means[i] = dot(_columns(job), row(out, i), row(d_out, i))
                for key_block in range((item + turn) % cuts, queries.key_blocks, cuts):
                    keys = keys_at(job, queries, key_block)
                    if keys.n:
                        weights, slopes = scores_at(first, keys.n), scores_at(second, keys.n)
                        totals = _differentiate(
                            totals, term, weights, slopes, means, job, gradients, queries, keys
                        )
                        term += 1
        finish(totals)


def backward(
    out: Pointer, q: Pointer, k: Pointer, v: Pointer, past_k: Pointer, past_v: Pointer, lengths: Pointer,
    offsets: Pointer, key_offsets: Pointer, mask: Pointer, key: Pointer, draw: Pointer, d_out: Pointer, d_q: Pointer,
    d_k: Pointer, d_v: Pointer, d_past_k: Pointer, d_past_v: Pointer, d_mask: Pointer, statistics: Pointer,
    outer: OuterAxes, strides: Pointer, sizes: AttentionSizes, packed: int, shared: int, shared_with_mask: int,
    scale: float, p: float, boost: float,
) -> None:  # fmt: skip
    """Heads that add to the same gradient stay in one part.

    Where that leaves few parts, their queries and keys are cut too. In each turn a cut of the queries meets another
    cut of the keys, so no two parts add to the same rows.
    """
    operands = q, k if k else q + packed, v if k else q + 2 * packed, past_k, past_v, out, mask
    job = new_job(
        operands, lengths, offsets, key_offsets, key, draw, statistics, outer, strides, sizes, scale, p, boost
    )
    if d_q and not k:
        d_k, d_v = d_q + packed, d_q + 2 * packed
    gradients = d_q, d_k, d_v, d_past_k, d_past_v, d_out, d_mask
    cuts = max(min(_ENOUGH_PARTS * shared // max(job.sizes.heads, 1), job.query_blocks, job.key_blocks), 1)
    shared = shared_with_mask if d_mask else shared
    grain = rows_per_part(2 * shared * job.query_blocks * _cost(job) // (cuts * cuts))
    for turn in range(cuts):
        parallel_for(
            job.sizes.heads // shared * cuts, grain, _backward_part, job, gradients, shared, cuts, turn
        )
