"""The pass over the rows, which has two stages.

The first works in the rows' own precision, and gives an upper bound of each score that allows for its rounding. Only a
row whose bound reaches the k-th best score so far goes on to the second, which scores it in float64. So a result does
not depend on where a row lies, on the other queries, or on the number of threads. A bound of NaN always goes on.
"""

import math
from mmap import MADV_WILLNEED, PAGESIZE

import numpy as np

from ag.kernels.vectors import LANES
from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    atomic_add,
    data_of,
    madvise,
    plus,
    pointer,
    same_bytes,
    stack_words,
    words,
)
from ag.native.jit.specialize import ITEM_BYTES, float64_literals, out_of_line, real
from ag.native.threads.work_sharing import share
from storage.format.keys import text_tag
from storage.rows.descriptors import GROUP
from storage.rows.finding import blocks_read
from storage.rows.scan import (
    CELL_STRIDE,
    CELLS,
    DEAD_BITS,
    ROW_COUNT,
    SPAN_WORDS,
    TEXT,
    TEXT_BYTES,
    VALUE_STRIDE,
    VALUES,
)
from storage.search.heaps import heap_of, is_worse, replace_worst, scores_of
from storage.search.job import (
    BLOCK_ROWS,
    COSINE,
    DIM,
    DOT,
    EXACT_QUERIES,
    EXCLUDED_SPANS,
    EXCLUDED_STARTS,
    EXCLUDED_TAGS,
    EXCLUDED_TEXT,
    HAS_TEXT,
    KEYS,
    LAST_SPAN,
    METRIC,
    NEXT_SPAN,
    OFFSETS,
    PANEL_WIDTH,
    PARTS,
    PRODUCTS,
    QUERY_COUNT,
    REQUESTS,
    ROUGH_QUERIES,
    ROUNDING,
    SCALING,
    SCRATCH,
    SCRATCH_ITEMS,
    SLOPES,
    SPANS,
    SQUARES,
    STORED,
    THRESHOLD_ITEMS,
    THRESHOLDS,
    K,
)
from storage.search.tiles import BYTES, FLOATS, TILE_ROWS, narrow_tile, row_products, wide_tile, widen_row

# Squared lengths below or above these may have lost their digits in float32.
_TINY, HUGE = 1e-30, 1e37
_SPANS_AHEAD = 8


def _scratch(job: Words, part: int) -> Pointer:
    return pointer(job[SCRATCH], real) + part * job[SCRATCH_ITEMS]


def _widened(job: Words, part: int) -> Pointer:
    """Room for one row, and then for those of a block."""
    return _scratch(job, part) + (THRESHOLDS + job[THRESHOLD_ITEMS])


@float64_literals
def _exact_score(metric: int, query: Pointer, row: Pointer, dim: int) -> float:
    """Higher is better. It is NaN for a row that is not finite, or that has no direction for a cosine."""
    product = squares = distance = 0.0
    for j in range(dim):
        x = np.float64(row[j])
        product, squares = plus(product, x * query[j]), plus(squares, x * x)
        distance = plus(distance, (x - query[j]) * (x - query[j]))
    if not 1e-200 < squares < 1e200:
        largest = 0.0
        for j in range(dim):
            largest = max(largest, abs(np.float64(row[j])))
        if squares != squares or largest == math.inf:
            return math.nan
        if metric == COSINE:
            product = squares = 0.0
            for j in range(dim):
                x = row[j] / largest
                product, squares = product + x * query[j], squares + x * x
    if metric == COSINE:
        return max(min(product / math.sqrt(squares), 1.0), -1.0)
    return product if metric == DOT else -distance


def _is_excluded(job: Words, query: int, key: int, length: int) -> bool:
    low, end = words(job[EXCLUDED_STARTS])[query], words(job[EXCLUDED_STARTS])[query + 1]
    tags, tag, high = words(job[EXCLUDED_TAGS]), text_tag(key, length) if job[HAS_TEXT] else key, end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if tags[middle] < tag else (low, middle)
    while low < end and tags[low] == tag:
        span = words(job[EXCLUDED_SPANS]) + 2 * low
        if not job[HAS_TEXT] or (span[1] == length and same_bytes(job[EXCLUDED_TEXT] + span[0], key, length)):
            return True
        low += 1
    return False


@out_of_line
def _consider(job: Words, part: int, span: Words, row: int, query: int) -> int:
    """The second stage. It returns 1 if the row's key lies outside its segment."""
    if span[DEAD_BITS] and words(span[DEAD_BITS])[row >> 6] >> (row & 63) & 1:
        return 0
    key, length = words(span[CELLS] + row * span[CELL_STRIDE])[0], 0
    if job[HAS_TEXT]:
        start, length = key >> 32 & 0xFFFFFFFF, key & 0xFFFFFFFF
        if start + length > span[TEXT_BYTES]:
            return 1
        key = span[TEXT] + start
    values, dim, heap = span[VALUES] + row * span[VALUE_STRIDE], job[DIM], heap_of(job, part, query)
    if job[STORED] != FLOATS:
        widen_row(_widened(job, part), values, dim, job[STORED])
        values = address_of(_widened(job, part))
    score = _exact_score(
        job[METRIC], pointer(job[EXACT_QUERIES], np.float64) + query * dim, pointer(values, real), dim
    )
    entry = heap + job[K]
    scores_of(job)[entry], words(job[KEYS])[2 * entry], words(job[KEYS])[2 * entry + 1] = score, key, length
    if is_worse(job, heap, entry) and not _is_excluded(job, query, key, length):
        replace_worst(job, heap, job[K], entry)
        scaling = pointer(job[SCALING], np.float64) + 2 * query
        _scratch(job, part)[THRESHOLDS + query] = scaling[0] * scores_of(job)[heap] + scaling[1]
    return 0


def _set_bounds(
    slopes: Pointer, offsets: Pointer, squares: Pointer, count: int, metric: int, error: float
) -> None:
    """A row's bound is `slope * product + offset`. `error` is the most that rounding does, relative to the lengths."""
    if metric == COSINE:
        for i in range(count):
            slopes[i] = 1.0 / math.sqrt(squares[i])
            offsets[i] = error if (squares[i] > _TINY) & (squares[i] < HUGE) else math.nan
    elif metric == DOT:
        for i in range(count):
            slopes[i], offsets[i] = 1.0, error * math.sqrt(squares[i] + _TINY)
    else:
        for i in range(count):
            slopes[i] = 1.0
            offsets[i] = (error - 0.5) * squares[i] + _TINY if squares[i] < HUGE else math.nan


def _rule_out_zero_rows(job: Words, part: int, rows: int, stride: int, count: int, stored: int) -> None:
    """They have no cosine. A sum of squares may also be 0 by underflow, so the values themselves decide."""
    scratch, dim, suspect = _scratch(job, part), job[DIM], False
    for i in range(count):
        suspect |= scratch[SQUARES + i] == 0.0
    if not suspect:
        return
    for i in range(count):
        if scratch[SQUARES + i] != 0.0:
            continue
        row, has_value = pointer(rows + i * stride, real), False
        if stored != FLOATS:
            row = _widened(job, part)
            widen_row(row, rows + i * stride, dim, stored)
        for j in range(dim):
            has_value |= row[j] != 0.0
        if not has_value:
            scratch[SLOPES + i], scratch[OFFSETS + i] = 0.0, -math.inf


@out_of_line
def _measure(job: Words, part: int, query: int, rows: int, stride: int, count: int, stored: int) -> None:
    """Gives a block's rows their products with a query, and the terms of their bounds."""
    scratch, dim = _scratch(job, part), job[DIM]
    values = pointer(job[ROUGH_QUERIES], real) + query * dim
    row_products(scratch + PRODUCTS, scratch + SQUARES, values, rows, stride, count, dim, stored)
    if stored == BYTES:
        for i in range(count):
            scale = pointer(rows + i * stride, real)[0]
            scratch[PRODUCTS + i] *= scale
            scratch[SQUARES + i] = scratch[SQUARES + i] * scale * scale
    error = pointer(job[ROUNDING], real)[0]
    _set_bounds(scratch + SLOPES, scratch + OFFSETS, scratch + SQUARES, count, job[METRIC], error)
    if job[METRIC] == COSINE:
        _rule_out_zero_rows(job, part, rows, stride, count, stored)


def _passes(scratch: Pointer, i: int, threshold: float) -> bool:
    return not scratch[SLOPES + i] * scratch[PRODUCTS + i] + scratch[OFFSETS + i] < threshold


def _query_by_query(job: Words, part: int, span: Words, first: int, count: int) -> int:
    scratch, stride, damaged = _scratch(job, part), span[VALUE_STRIDE], 0
    for query in range(job[QUERY_COUNT]):
        _measure(job, part, query, span[VALUES] + first * stride, stride, count, job[STORED])
        threshold, found = scratch[THRESHOLDS + query], False
        for i in range(count):
            found |= _passes(scratch, i, threshold)
        if found:
            for i in range(count):
                if _passes(scratch, i, scratch[THRESHOLDS + query]):
                    damaged |= _consider(job, part, span, first + i, query)
    return damaged


def _panel_by_panel(job: Words, part: int, span: Words, first: int, count: int) -> int:
    scratch, dim, width, passed = _scratch(job, part), job[DIM], job[PANEL_WIDTH], words(stack_words())
    rows, stride, damaged = span[VALUES] + first * span[VALUE_STRIDE], span[VALUE_STRIDE], 0
    if job[STORED] != FLOATS:
        for i in range(count):
            widen_row(_widened(job, part) + (i + 1) * dim, rows + i * stride, dim, job[STORED])
        rows, stride = address_of(_widened(job, part) + dim), dim * ITEM_BYTES
    _measure(job, part, 0, rows, stride, count, FLOATS)
    slopes, offsets = scratch + SLOPES, scratch + OFFSETS
    for start in range(0, job[QUERY_COUNT], width):
        panel, thresholds = pointer(job[ROUGH_QUERIES], real) + start * dim, scratch + (THRESHOLDS + start)
        for top in range(0, count, TILE_ROWS):
            if width == LANES:
                narrow_tile(panel, thresholds, passed, slopes, offsets, rows, stride, top, count, dim)
            else:
                wide_tile(panel, thresholds, passed, slopes, offsets, rows, stride, top, count, dim)
            for i in range(min(TILE_ROWS, count - top)):
                if passed[i]:
                    for j in range(min(width, job[QUERY_COUNT] - start)):
                        if passed[i] >> j & 1:
                            damaged |= _consider(job, part, span, first + top + i, start + j)
    return damaged


def _announce(job: Words, number: int) -> None:
    """Asks the disk for the coming spans, since the map reads no page ahead by itself."""
    for coming in range(number, min(number + _SPANS_AHEAD, job[LAST_SPAN])):
        span = words(job[SPANS]) + coming * SPAN_WORDS
        start = span[VALUES] & -PAGESIZE
        madvise(start, span[VALUES] + span[ROW_COUNT] * span[VALUE_STRIDE] - start, MADV_WILLNEED)


def search_part(job: Words, part: int) -> int:
    request, damaged = words(job[REQUESTS]) + part * GROUP, 0
    blocks = blocks_read(request)
    number = atomic_add(job + NEXT_SPAN, 1)
    while number < job[LAST_SPAN]:
        span, before, blocks = words(job[SPANS]) + number * SPAN_WORDS, blocks, blocks_read(request)
        if blocks != before:
            _announce(job, number)
        for first in range(0, span[ROW_COUNT], job[BLOCK_ROWS]):
            count = min(job[BLOCK_ROWS], span[ROW_COUNT] - first)
            if job[PANEL_WIDTH]:
                damaged |= _panel_by_panel(job, part, span, first, count)
            else:
                damaged |= _query_by_query(job, part, span, first, count)
        number = atomic_add(job + NEXT_SPAN, 1)
    return damaged


@Native
def run_parts(kernel: int, job: Integers) -> int:
    return share(kernel, data_of(job), job[PARTS])
