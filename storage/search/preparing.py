"""The kernels that set up a search's job in one block of memory. NumPy would take longer than a small search does."""

import math

from ag.kernels.vectors import LANES
from ag.native.jit.builtin import DoubleMatrix, Integers, Native, holding_the_gil
from ag.native.jit.intrinsics import Pointer, address_of, data_of, plus, pointer, words, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES, float64_literals, real
from ag.native.memory import ALIGNMENT
from storage.search.job import (
    COSINE,
    L2,
    MOST_BLOCK_ROWS,
    MOST_LEAD,
    START_ITEMS,
    THRESHOLDS,
    VACANT,
    Exclusions,
    HeapKey,
    NativeRows,
    Scaling,
    SearchJob,
)
from storage.search.kernels import HUGE, scratch_of
from storage.search.tiles import FLOATS, TILE_ROWS, WIDE

_MOST_PANEL_DIM = 1 << 16
_LEAD_BYTES = 4096  # The processor does not read ahead across a page by itself.
_BELOW_ANY_COSINE = -4.0  # Every row passes this threshold, except one of zeros.


def _after(start: int, size: int) -> int:
    return start + size + ALIGNMENT - 1 & -ALIGNMENT


def _lay_out(job: SearchJob, at: int, rows: NativeRows, count: int, k: int, parts: int) -> int:
    """Puts the job's arrays from the address `at` on, and gives their end. A heap has room for one row beyond `k`."""
    dim = rows.dim
    job.rows, job.query_count, job.k, job.parts = rows, count, min(k, rows.row_count) + 1, parts
    width = 0 if count <= 2 or dim > _MOST_PANEL_DIM else LANES if count <= 2 * LANES else WIDE * LANES
    job.panel_width, job.threshold_items = width, count + (-count & max(width, LANES) - 1)
    job.block_rows = TILE_ROWS if width and dim > 4096 else MOST_BLOCK_ROWS
    job.lead = min(_LEAD_BYTES // rows.row_bytes + LANES // 2, MOST_LEAD)
    widened = 0 if rows.stored == FLOATS else dim * (1 + (job.block_rows if width else 0))
    job.scratch_items = THRESHOLDS + job.threshold_items + widened + 3 * LANES & -LANES
    entries = parts * count * (job.k + 1)

    job.exact_queries, at = pointer(at, job.exact_queries), _after(at, 8 * count * dim)
    job.rough_queries, at = at, _after(at, (job.threshold_items if width else count) * dim * ITEM_BYTES)
    job.scaling, at = Scaling.at(at), _after(at, count * Scaling.SIZE)
    job.scores, at = pointer(at, job.scores), _after(at, 8 * entries)
    job.keys, at = HeapKey.at(at), _after(at, entries * HeapKey.SIZE)
    job.starts, at = words(at), _after(at, 8 * parts * START_ITEMS)
    job.scratch = at
    return at + parts * job.scratch_items * ITEM_BYTES


@holding_the_gil
def words_needed(rows: NativeRows, count: int, k: int, parts: int) -> int:
    """They are enough for fewer queries too."""
    return _lay_out(SearchJob.on_stack(), _after(ALIGNMENT, SearchJob.SIZE), rows, count, k, parts) // 8 + 1


@float64_literals
def _take_query(job: SearchJob, number: int, query: Pointer) -> None:
    """Sets the query for exact scores and the one for bounds, and how a score compares with those."""
    dim, width, scaling = job.rows.dim, job.panel_width, job.scaling[number]
    exact = job.exact_queries + number * dim
    largest = squares = 0.0
    for j in range(dim):
        largest = max(largest, abs(query[j]))
    unit = 1.0 if job.metric == L2 or largest == 0.0 else largest  # In this unit the squares cannot overflow.
    for j in range(dim):
        exact[j] = query[j] / unit
        squares = plus(squares, exact[j] * exact[j])
    length = 1.0 if job.metric == L2 else max(math.sqrt(squares), 1.0)
    lane = number & width - 1 if width else 0
    rough, step = pointer(job.rough_queries, real) + ((number - lane) * dim + lane), max(width, 1)
    for j in range(dim):
        exact[j] /= length
    for j in range(dim):
        rough[j * step] = exact[j]
    scaling.factor, scaling.shift, scaling.has_answer = 1.0, 0.0, largest > 0.0 or job.metric != COSINE
    if job.metric == L2:  # A bound is on `query @ row - row @ row / 2`.
        scaling.factor = 0.5
        scaling.shift = (0.5 - job.rows.rounding) * squares if squares < HUGE else -math.inf
    elif job.metric != COSINE:
        reciprocal = 1.0 / unit / length
        scaling.factor = reciprocal if reciprocal < math.inf else math.nan
        for j in range(dim):
            exact[j] = query[j]


@Native
def begin(
    room: Integers, rows: NativeRows, queries: DoubleMatrix, k: int, metric: int, parts: int, excluded: int
) -> int:
    """Gives the address of the job. `excluded` is that of the `Exclusions`, or 0."""
    at, count = _after(address_of(data_of(room)), 0), len(queries)
    job = SearchJob.at(at)
    _lay_out(job, _after(at, SearchJob.SIZE), rows, count, k, parts)
    job.metric, job.excluded = metric, Exclusions.at(excluded)
    zero_bytes(job.rough_queries, address_of(job.scaling) - job.rough_queries)
    for number in range(count):
        _take_query(job, number, data_of(queries) + number * rows.dim)
    for entry in range(parts * count * (job.k + 1)):
        job.scores[entry], job.keys[entry].key, job.keys[entry].length = -math.inf, VACANT, VACANT
    lowest = _BELOW_ANY_COSINE if metric == COSINE else -math.inf
    for part in range(parts):
        thresholds = scratch_of(job, part) + THRESHOLDS
        for number in range(job.threshold_items):
            thresholds[number] = lowest if number < count and job.scaling[number].has_answer else math.inf
    return at
