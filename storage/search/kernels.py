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
    Words,
    address_of,
    atomic_add,
    madvise,
    plus,
    pointer,
    prefetch,
    same_bytes,
    stack_words,
    words,
)
from ag.native.jit.specialize import float64_literals, out_of_line, real
from ag.native.threads.work_sharing import share
from storage.rows.announcing import blocks_read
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
    SPARE_ROWS,
    SQUARES,
    START_ITEMS,
    THRESHOLDS,
    SearchJob,
)
from storage.search.tiles import BYTES, FLOATS, TILE_ROWS, narrow_tile, row_products, wide_tile, widen_row

# Squared lengths below or above these may have lost their digits in float32.
_TINY, HUGE = 1e-30, 1e37
_SPANS_AHEAD = 8


def scratch_of(job: SearchJob, part: int) -> Pointer:
    return pointer(job.scratch, real) + part * job.scratch_items


def _widened(job: SearchJob, part: int) -> Pointer:
    """Room for one row, and then for those of a block."""
    return scratch_of(job, part) + (THRESHOLDS + job.threshold_items)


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
    excluded, unknown, has_text = job.excluded, job.rows.unknown, job.rows.has_text
    if unknown and (
        unknown.length == length and same_bytes(unknown.text, key, length) if has_text else unknown.tag == key
    ):
        return True
    if not excluded:
        return False
    low, end = excluded.starts[query], excluded.starts[query + 1]
    tags, tag, high = excluded.tags, text_tag(key, length) if has_text else key, end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if tags[middle] < tag else (low, middle)
    while low < end and tags[low] == tag:
        span = excluded.spans[low]
        if not has_text or (span.length == length and same_bytes(excluded.text + span.start, key, length)):
            return True
        low += 1
    return False


def _start_of(span: RowSpan, row: int) -> int:
    return span.addresses[row] if span.addresses else span.rows + row * span.row_stride


def _block(job: SearchJob, part: int, span: RowSpan, first: int, count: int) -> Words:
    """The addresses of a block's rows and of some more, which fill its last tile, and then those to prefetch."""
    starts, last = job.starts + part * START_ITEMS, span.row_count - 1
    if span.addresses:
        for i in range(count + SPARE_ROWS + job.lead):
            starts[i] = span.addresses[min(first + i, last)]
        return starts
    start, stride = _start_of(span, first), span.row_stride
    for i in range(count + SPARE_ROWS + job.lead):  # The next span most often follows this one in the file.
        starts[i] = start + i * stride
    if first + count + SPARE_ROWS > last:
        for i in range(count, count + SPARE_ROWS):
            starts[i] = start
    return starts


@out_of_line
def _consider(job: SearchJob, part: int, span: RowSpan, row: int, query: int) -> int:
    """The second stage. It returns 1 if the row's key lies outside its segment."""
    if not job.scaling[query].has_answer or (span.dead_bits and span.dead_bits[row >> 6] >> (row & 63) & 1):
        return 0
    key, length = words(span.cells + row * span.cell_stride)[0], 0
    if job.rows.has_text:
        start, length = key >> 32 & 0xFFFFFFFF, key & 0xFFFFFFFF
        if start + length > span.text_bytes:
            return 1
        key = span.text + start
    values, dim, heap = _start_of(span, row), job.rows.dim, heap_of(job, part, query)
    if job.rows.stored != FLOATS:
        widen_row(_widened(job, part), values, dim, job.rows.stored)
        values = address_of(_widened(job, part))
    score = _exact_score(job.metric, job.exact_queries + query * dim, pointer(values, real), dim)
    entry = heap + job.k
    job.scores[entry], job.keys[entry].key, job.keys[entry].length = score, key, length
    if is_worse(job, heap, entry) and not _is_excluded(job, query, key, length):
        replace_worst(job, heap, job.k, entry)
        scaling = job.scaling[query]
        scratch_of(job, part)[THRESHOLDS + query] = scaling.factor * job.scores[heap] + scaling.shift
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


def _rule_out_zero_rows(job: SearchJob, part: int, starts: Words, count: int, stored: int) -> None:
    """They have no cosine. A sum of squares may also be 0 by underflow, so the values themselves decide."""
    scratch, dim, suspect = scratch_of(job, part), job.rows.dim, False
    for i in range(count):
        suspect |= scratch[SQUARES + i] == 0.0
    if not suspect:
        return
    for i in range(count):
        if scratch[SQUARES + i] != 0.0:
            continue
        row, has_value = pointer(starts[i], real), False
        if stored != FLOATS:
            row = _widened(job, part)
            widen_row(row, starts[i], dim, stored)
        for j in range(dim):
            has_value |= row[j] != 0.0
        if not has_value:
            scratch[SLOPES + i], scratch[OFFSETS + i] = 0.0, -math.inf


@out_of_line
def _measure(job: SearchJob, part: int, query: int, starts: Words, count: int, stored: int) -> None:
    """Gives a block's rows their products with a query, and the terms of their bounds."""
    scratch, dim = scratch_of(job, part), job.rows.dim
    values = pointer(job.rough_queries, real) + query * dim
    row_products(scratch + PRODUCTS, scratch + SQUARES, values, starts, job.lead, count, dim, stored)
    if stored == BYTES:
        for i in range(count):
            scale = pointer(starts[i], real)[0]
            scratch[PRODUCTS + i] *= scale
            scratch[SQUARES + i] = scratch[SQUARES + i] * scale * scale
    error = real(job.rows.rounding)
    _set_bounds(scratch + SLOPES, scratch + OFFSETS, scratch + SQUARES, count, job.metric, error)
    if job.metric == COSINE:
        _rule_out_zero_rows(job, part, starts, count, stored)


def _passes(scratch: Pointer, i: int, threshold: float) -> bool:
    return not scratch[SLOPES + i] * scratch[PRODUCTS + i] + scratch[OFFSETS + i] < threshold


def _query_by_query(job: SearchJob, part: int, span: RowSpan, first: int, count: int) -> int:
    scratch, starts, damaged = scratch_of(job, part), _block(job, part, span, first, count), 0
    for query in range(job.query_count):
        _measure(job, part, query, starts, count, job.rows.stored)
        threshold, found = scratch[THRESHOLDS + query], False
        for i in range(count):
            found |= _passes(scratch, i, threshold)
        if found:
            for i in range(count):
                if _passes(scratch, i, scratch[THRESHOLDS + query]):
                    damaged |= _consider(job, part, span, first + i, query)
    return damaged


def _panel_by_panel(job: SearchJob, part: int, span: RowSpan, first: int, count: int) -> int:
    scratch, dim, width, passed = scratch_of(job, part), job.rows.dim, job.panel_width, words(stack_words())
    starts, damaged = _block(job, part, span, first, count), 0
    if job.rows.stored != FLOATS:
        for i in range(count):
            for line in range(0, job.rows.row_bytes, 64):
                prefetch(starts[i + job.lead] + line)
            widen_row(_widened(job, part) + (i + 1) * dim, starts[i], dim, job.rows.stored)
        for i in range(count + SPARE_ROWS + job.lead):
            starts[i] = address_of(_widened(job, part) + (min(i, count - 1) + 1) * dim)
    _measure(job, part, 0, starts, count, FLOATS)
    slopes, offsets = scratch + SLOPES, scratch + OFFSETS
    for start in range(0, job.query_count, width):
        panel, thresholds = pointer(job.rough_queries, real) + start * dim, scratch + (THRESHOLDS + start)
        for top in range(0, count, TILE_ROWS):
            if width == LANES:
                narrow_tile(panel, thresholds, passed, slopes, offsets, starts, top, dim)
            else:
                wide_tile(panel, thresholds, passed, slopes, offsets, starts, top, dim)
            for i in range(min(TILE_ROWS, count - top)):
                if passed[i]:
                    for j in range(min(width, job.query_count - start)):
                        if passed[i] >> j & 1:
                            damaged |= _consider(job, part, span, first + top + i, start + j)
    return damaged


def _announce(span: RowSpan, row_bytes: int) -> None:
    """Asks the disk for a span's pages, since the map reads none ahead by itself. Neighbours are asked for together."""
    start = end = _start_of(span, 0) & -PAGESIZE
    for row in range(span.row_count):
        at = _start_of(span, row)
        if not start <= at < end + PAGESIZE:
            madvise(start, end - start, MADV_WILLNEED)
            start = at & -PAGESIZE
        end = at + row_bytes
    madvise(start, end - start, MADV_WILLNEED)


def search_part(job: SearchJob, part: int) -> int:
    rows, damaged, unwatched, announced = job.rows, 0, 0, 0
    blocks, number = blocks_read() if rows.is_in_file else 0, atomic_add(job.ref.next_span, 1)
    while number < job.last_span:
        span, unwatched = rows.spans[number], unwatched - 1
        if unwatched < 0 and rows.is_in_file:
            before, blocks = blocks, blocks_read()
            if blocks != before:
                for coming in range(max(number, announced), min(number + _SPANS_AHEAD, job.last_span)):
                    _announce(rows.spans[coming], rows.row_bytes)
                announced = number + _SPANS_AHEAD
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
def run_parts(kernel: int, job: SearchJob, first_span: int, count: int) -> int:
    job.next_span, job.last_span = first_span, min(first_span + count, job.rows.span_count)
    return share(kernel, job, job.parts)
