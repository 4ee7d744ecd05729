"""The blocks of queries and keys on which attention works, and their scores.

Every operand is a stack of matrices, found by a walk over the batch and head axes, with a stride between rows.
Heads are therefore read where a projection left them, and nothing is transposed. With offsets, all sequences
share one matrix for each head, in which each has a run of rows.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import OuterAxes, locate
from ag.kernels.gemm import gemm, round_up
from ag.kernels.scalar import exp
from ag.kernels.softmax_rows import lower, raise_maximum
from ag.kernels.vectors import LANES
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.specialize import out_of_line
from ag.native.structs import Struct
from ag.ops.offsets import end_of, longest
from ag.ops.random import stream, uniform

QUERIES, KEYS = 64, 256  # In a block.
SCORES = QUERIES * KEYS
_SIDE_TO_REPAY_ROUNDING = 32  # A smaller product is quicker in float32 than in bfloat16.

# The operands, in the order of the walk and of `strides`, which has the stride of each one's rows. The walk goes on
# with the place of a head's length or offset, and with the number of its matrix of weights.
Q, K, V, PAST_K, PAST_V, OUT, MASK, SEQUENCE, _NUMBER = range(9)


class AttentionSizes(Struct):
    heads: int  # Of all sequences together.
    sequences: int  # How many lengths or offsets there are.
    queries: int  # With offsets, those of all sequences together, as for the keys.
    keys: int
    capacity: int  # Of the past.
    depth: int  # Of a query or a key.
    width: int  # Of a value.
    causal: int
    weights: int  # Whether the result is the weights.
    routine: int  # For `gemm`.


class Job(NamedTuple):
    """What all the parts of a kernel need."""

    operands: Any  # A pointer for each.
    lengths: Pointer
    offsets: Pointer
    key_offsets: Pointer
    # For each head: every query's largest score, and then the inverse of its softmax's sum.
    statistics: Pointer
    outer: OuterAxes
    strides: Pointer
    sizes: AttentionSizes
    query_blocks: int  # Of the longest sequence, as for the keys.
    key_blocks: int  # Those of the past come first.
    past_blocks: int
    scale: float
    p: float  # Of dropout, or 0 outside training.
    boost: float  # What dropout multiplies the kept weights by.
    stream: np.uint64


def new_job(
    operands: Any, lengths: Pointer, offsets: Pointer, key_offsets: Pointer, key: Pointer, draw: Pointer,
    statistics: Pointer, outer: OuterAxes, strides: Pointer, sizes: AttentionSizes, scale: float, p: float,
    boost: float,
) -> Job:  # fmt: skip
    queries, keys = sizes.queries, sizes.keys
    if offsets:
        queries, keys = (
            longest(offsets, sizes.sequences, queries),
            longest(key_offsets, sizes.sequences, keys),
        )
    past_blocks = _blocks(sizes.capacity, KEYS)
    return Job(
        operands, lengths, offsets, key_offsets, statistics, outer, strides, sizes, _blocks(queries, QUERIES),
        past_blocks + _blocks(keys, KEYS), past_blocks,
        scale, p if key else 0.0, boost, stream(key, draw) if key else np.uint64(0),
    )  # fmt: skip


def _blocks(n: int, size: int) -> int:
    return (n + size - 1) // size


class Matrix(NamedTuple):
    start: Pointer
    stride: int
    flipped: bool


def rows_from(job: Job, arrays: Any, operand: int, head: int, first: int) -> Matrix:
    """One head of an operand, from a row on. `arrays` points to the operands or to their gradients."""
    stride = job.strides[operand]
    return Matrix(arrays[operand] + (locate(job.outer, operand, head) + first * stride), stride, False)


def scores_at(start: Pointer, n: int) -> Matrix:
    """A block of n columns. Its rows fill whole vectors, since a load waits for any store that it overlaps."""
    return Matrix(start, round_up(n, LANES), False)


def row(x: Matrix, i: int) -> Pointer:
    return x.start + i * x.stride


def transposed(x: Matrix) -> Matrix:
    return Matrix(x.start, x.stride, True)


def multiply(job: Job, c: Matrix, a: Matrix, b: Matrix, m: int, n: int, k: int, add: bool) -> None:
    """`c = a @ b`, or `c += a @ b`, where c is (m, n)."""
    routine = job.sizes.routine if min(m, n, k) >= _SIDE_TO_REPAY_ROUNDING else 0
    gemm(
        m,
        n,
        k,
        a.start,
        a.stride,
        a.flipped,
        b.start,
        b.stride,
        b.flipped,
        c.start,
        c.stride,
        add,
        routine,
    )


class QueryBlock(NamedTuple):
    """m queries of one head, from row `first` on. A block past the end of its sequence has none."""

    head: int
    first: int
    m: int
    position: int  # Of the first one, in its sequence.
    maxima: Pointer
    sums: Pointer
    first_key: int  # The row at which the sequence's keys start.
    keys: int  # How many those are, without the past.
    key_blocks: int


def queries_at(job: Job, head: int, block: int) -> QueryBlock:
    s, position = job.sizes, block * QUERIES
    first, end, first_key, keys = position, s.queries, 0, s.keys
    if job.offsets:
        sequence = locate(job.outer, SEQUENCE, head)
        first, end = job.offsets[sequence] + position, end_of(job.offsets, sequence, s.sequences, s.queries)
        first_key = job.key_offsets[sequence]
        keys = end_of(job.key_offsets, sequence, s.sequences, s.keys) - first_key
    maxima = job.statistics + (2 * locate(job.outer, _NUMBER, head) * s.queries + first)
    return QueryBlock(
        head, first, max(min(QUERIES, end - first), 0), position, maxima, maxima + s.queries, first_key, keys,
        job.past_blocks + _blocks(keys, KEYS),
    )  # fmt: skip


class KeyBlock(NamedTuple):
    """n keys and values of the operands `k` and `v`, from row `first` on."""

    k: int
    v: int
    first: int
    n: int
    column: int  # Of the first one, in the weights.
    diagonal: int  # Query i sees at most `diagonal + i` of them.


def keys_at(job: Job, queries: QueryBlock, block: int) -> KeyBlock:
    """A block of keys, without those at its end that none of the queries sees. That may be all of them."""
    if block < job.past_blocks:
        k, v, position = PAST_K, PAST_V, block * KEYS
        column, diagonal, end = position, KEYS, job.lengths[locate(job.outer, SEQUENCE, queries.head)]
    else:
        k, v, position = K, V, (block - job.past_blocks) * KEYS
        column, end = job.sizes.capacity + queries.first_key + position, queries.keys
        diagonal = queries.position + 1 - position if job.sizes.causal else KEYS
    n = max(min(KEYS, end - position, diagonal + queries.m - 1), 0)
    if job.operands[MASK]:
        n = _unmasked(mask_of(job, job.operands, queries, column), queries.m, n)
    return KeyBlock(k, v, queries.first_key + position, n, column, diagonal)


def mask_of(job: Job, arrays: Any, queries: QueryBlock, column: int) -> Matrix:
    """The mask for the weights from a column on. Each sequence starts at the mask's first row and column."""
    whole = rows_from(job, arrays, MASK, queries.head, queries.position)
    return Matrix(whole.start + (column - queries.first_key), whole.stride, False)


def _unmasked(mask: Matrix, m: int, n: int) -> int:
    """How many of n columns are left without the last ones that are -inf in all m rows."""
    needed = 0
    for i in range(m if mask.stride else 1):
        added, j = row(mask, m - 1 - i), n  # Later queries tend to see more, which shortens the other scans.
        while j > needed and added[j - 1] == -inf:
            j -= 1
        needed = j
    return needed


@out_of_line
def exponentials(block: Matrix, job: Job, queries: QueryBlock, keys: KeyBlock, raises: bool) -> None:
    """Fills the block with `exp(scores - maxima)`. With `raises`, the maxima take in these scores first."""
    m, n, mask = queries.m, keys.n, job.operands[MASK]
    q = rows_from(job, job.operands, Q, queries.head, queries.first)
    k = rows_from(job, job.operands, keys.k, queries.head, keys.first)
    multiply(job, block, q, transposed(k), m, n, job.sizes.depth, False)
    masks = mask_of(job, job.operands, queries, keys.column) if mask else Matrix(mask, 0, False)
    for i in range(m):
        scores, seen = row(block, i), max(min(keys.diagonal + i, n), 0)
        if raises:
            raise_maximum(queries.maxima + i, scores, seen, job.scale, row(masks, i))
        lower(queries.maxima + i, scores, seen, job.scale, row(masks, i))
        for j in range(round_up(seen, LANES), block.stride):
            scores[j] = -inf
    for i in range(m * block.stride):  # One long loop is vectorised well even where rows are short.
        block.start[i] = exp(block.start[i])


@out_of_line
def drop(block: Matrix, job: Job, queries: QueryBlock, keys: KeyBlock) -> None:
    """Applies dropout. A draw depends on the place of its weight among all the weights."""
    first = locate(job.outer, _NUMBER, queries.head) * job.sizes.queries + queries.first
    for i in range(queries.m):
        place = (first + i) * (job.sizes.capacity + job.sizes.keys) + keys.column
        for j in range(keys.n):
            row(block, i)[j] *= 0.0 if uniform(job.stream, place + j) < job.p else job.boost
