"""The pass over the rows, which has two stages.

The first works in the rows' own precision, and gives an upper bound of each score that allows for its rounding. Only a
row whose bound reaches the k-th best score so far goes on to the second, which scores it in float64. So a result does
not depend on where a row lies, on the other queries, or on the number of threads. A bound of NaN always goes on.
"""

import math
from mmap import MADV_WILLNEED, PAGESIZE

import numpy as np

from ag.kernels.vectors import LANES
from ag.native.hashes import text_tag
from ag.native.jit.builtin import Native
from ag.native.jit.intrinsics import (
    Pointer,
    address_of,
    atomic_add,
    madvise,
    plus,
    pointer,
    same_bytes,
    stack_words,
    words,
)
from ag.native.jit.specialize import ITEM_BYTES, float64_literals, out_of_line, real
from ag.native.threads.work_sharing import share
from storage.rows.finding import blocks_read
from storage.rows.scan import (
    RowSpan,
)
from storage.search.heaps import heap_of, is_worse, replace_worst
from storage.search.job import (
    COSINE,
    DOT,
    OFFSETS,
    PRODUCTS,
    SLOPES,
    SQUARES,
    THRESHOLDS,
    SearchJob,
)
from storage.search.tiles import BYTES, FLOATS, TILE_ROWS, narrow_tile, row_products, wide_tile, widen_row

# Squared lengths below or above these may have lost their digits in float32.
_TINY, HUGE = 1e-30, 1e37
_SPANS_AHEAD = 8


def _scratch(job: SearchJob, part: int) -> Pointer:
    return pointer(job.scratch, real) + part * job.scratch_items


def _widened(job: SearchJob, part: int) -> Pointer:
    """Room for one row, and then for those of a block."""
    return _scratch(job, part) + (THRESHOLDS + job.threshold_items)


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


def _is_excluded(job: SearchJob, query: int, key: int, length: int) -> bool:
    low, end = job.excluded_starts[query], job.excluded_starts[query + 1]
    tags, tag, high = job.excluded_tags, text_tag(key, length) if job.has_text else key, end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if tags[middle] < tag else (low, middle)
    while low < end and tags[low] == tag:
        span = job.excluded_spans[low]
        if not job.has_text or (
            span.length == length and same_bytes(job.excluded_text + span.start, key, length)
        ):
            return True
        low += 1
    return False


@out_of_line
def _consider(job: SearchJob, part: int, span: RowSpan, row: int, query: int) -> int:
    """The second stage. It returns 1 if the row's key lies outside its segment."""
    if span.dead_bits and span.dead_bits[row >> 6] >> (row & 63) & 1:
        return 0
    key, length = words(span.cells + row * span.cell_stride)[0], 0
    if job.has_text:
        start, length = key >> 32 & 0xFFFFFFFF, key & 0xFFFFFFFF
        if start + length > span.text_bytes:
            return 1
        key = span.text + start
    values, dim, heap = span.rows + row * span.row_stride, job.dim, heap_of(job, part, query)
    if job.stored != FLOATS:
        widen_row(_widened(job, part), values, dim, job.stored)
        values = address_of(_widened(job, part))
    score = _exact_score(job.metric, job.exact_queries + query * dim, pointer(values, real), dim)
    entry = heap + job.k
    job.scores[entry], job.keys[entry].key, job.keys[entry].length = score, key, length
    if is_worse(job, heap, entry) and not _is_excluded(job, query, key, length):
        replace_worst(job, heap, job.k, entry)
        scaling = job.scaling[query]
        _scratch(job, part)[THRESHOLDS + query] = scaling.factor * job.scores[heap] + scaling.shift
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


def _rule_out_zero_rows(job: SearchJob, part: int, rows: int, stride: int, count: int, stored: int) -> None:
    """They have no cosine. A sum of squares may also be 0 by underflow, so the values themselves decide."""
    scratch, dim, suspect = _scratch(job, part), job.dim, False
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
def _measure(job: SearchJob, part: int, query: int, rows: int, stride: int, count: int, stored: int) -> None:
    """Gives a block's rows their products with a query, and the terms of their bounds."""
    scratch, dim = _scratch(job, part), job.dim
    values = pointer(job.rough_queries, real) + query * dim
    row_products(scratch + PRODUCTS, scratch + SQUARES, values, rows, stride, count, dim, stored)
    if stored == BYTES:
        for i in range(count):
            scale = pointer(rows + i * stride, real)[0]
            scratch[PRODUCTS + i] *= scale
            scratch[SQUARES + i] = scratch[SQUARES + i] * scale * scale
    error = real(job.rounding)
    _set_bounds(scratch + SLOPES, scratch + OFFSETS, scratch + SQUARES, count, job.metric, error)
    if job.metric == COSINE:
        _rule_out_zero_rows(job, part, rows, stride, count, stored)


def _passes(scratch: Pointer, i: int, threshold: float) -> bool:
    return not scratch[SLOPES + i] * scratch[PRODUCTS + i] + scratch[OFFSETS + i] < threshold


def _query_by_query(job: SearchJob, part: int, span: RowSpan, first: int, count: int) -> int:
    scratch, stride, damaged = _scratch(job, part), span.row_stride, 0
    for query in range(job.query_count):
        _measure(job, part, query, span.rows + first * stride, stride, count, job.stored)
        threshold, found = scratch[THRESHOLDS + query], False
        for i in range(count):
            found |= _passes(scratch, i, threshold)
        if found:
            for i in range(count):
                if _passes(scratch, i, scratch[THRESHOLDS + query]):
                    damaged |= _consider(job, part, span, first + i, query)
    return damaged


def _panel_by_panel(job: SearchJob, part: int, span: RowSpan, first: int, count: int) -> int:
    scratch, dim, width, passed = _scratch(job, part), job.dim, job.panel_width, words(stack_words())
    rows, stride, damaged = span.rows + first * span.row_stride, span.row_stride, 0
    if job.stored != FLOATS:
        for i in range(count):
            widen_row(_widened(job, part) + (i + 1) * dim, rows + i * stride, dim, job.stored)
        rows, stride = address_of(_widened(job, part) + dim), dim * ITEM_BYTES
    _measure(job, part, 0, rows, stride, count, FLOATS)
    slopes, offsets = scratch + SLOPES, scratch + OFFSETS
    for start in range(0, job.query_count, width):
        panel, thresholds = pointer(job.rough_queries, real) + start * dim, scratch + (THRESHOLDS + start)
        for top in range(0, count, TILE_ROWS):
            if width == LANES:
                narrow_tile(panel, thresholds, passed, slopes, offsets, rows, stride, top, count, dim)
            else:
                wide_tile(panel, thresholds, passed, slopes, offsets, rows, stride, top, count, dim)
            for i in range(min(TILE_ROWS, count - top)):
                if passed[i]:
                    for j in range(min(width, job.query_count - start)):
                        if passed[i] >> j & 1:
                            damaged |= _consider(job, part, span, first + top + i, start + j)
    return damaged


def _announce(job: SearchJob, number: int) -> None:
    """Asks the disk for the coming spans, since the map reads no page ahead by itself."""
    for coming in range(number, min(number + _SPANS_AHEAD, job.last_span)):
        span = job.spans[coming]
        start = span.rows & -PAGESIZE
        madvise(start, span.rows + span.row_count * span.row_stride - start, MADV_WILLNEED)


def search_part(job: SearchJob, part: int) -> int:
    blocks, damaged, unwatched = blocks_read(), 0, 0
    number = atomic_add(job.ref.next_span, 1)
    while number < job.last_span:
        span, unwatched = job.spans[number], unwatched - 1
        if unwatched < 0:
            before, blocks = blocks, blocks_read()
            if blocks != before:
                _announce(job, number)
            elif number > _SPANS_AHEAD:  # The rows are in memory, and asking is a system call.
                unwatched = _SPANS_AHEAD // 2
        for first in range(0, span.row_count, job.block_rows):
            count = min(job.block_rows, span.row_count - first)
            if job.panel_width:
                damaged |= _panel_by_panel(job, part, span, first, count)
            else:
                damaged |= _query_by_query(job, part, span, first, count)
        number = atomic_add(job.ref.next_span, 1)
    return damaged


@Native
def run_parts(kernel: int, job: SearchJob) -> int:
    return share(kernel, job, job.parts)
