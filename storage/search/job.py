"""What the kernels of a search are told."""

from ag.native.structs import Ref, Struct
from ag.native.text import TextSpan
from storage.rows.scan import RowSpan

METRICS = ("cosine", "dot", "l2")
COSINE, DOT, L2 = range(3)

VACANT = -1  # An entry of a heap whose key has this length is not in use.


class HeapKey(Struct):
    key: int  # An integer, or the address of a text.
    length: int  # 0 for an integer.


class Scaling(Struct):
    """It turns a query's exact score into a threshold for the bounds."""

    factor: float
    shift: float


class SearchJob(Struct):
    """Its parts take spans of rows from `next_span` up to `last_span`, and each part has a heap for each query."""

    next_span: int
    last_span: int
    spans: Ref[RowSpan]
    dim: int
    stored: int  # The rows' format: see `tiles`.
    has_text: int
    metric: int
    k: int
    query_count: int
    parts: int

    exact_queries: Ref[float]
    # The address of the queries for the bounds, in the kernel's type: as rows, or as the columns of panels.
    rough_queries: int
    panel_width: int  # 0 for rows.
    scaling: Ref[Scaling]
    rounding: float  # The most that it does to a bound, relative to the lengths.

    # The entries of all the heaps.
    scores: Ref[float]
    keys: Ref[HeapKey]

    # Query q excludes the keys from `excluded_starts[q]` to the next start, which are sorted by their tags.
    excluded_starts: Ref[int]
    excluded_tags: Ref[int]
    excluded_spans: Ref[TextSpan]
    excluded_text: int

    scratch: int  # The address of `scratch_items` floats for each part.
    scratch_items: int
    threshold_items: int
    block_rows: int


# A part's scratch floats are four arrays with an item for each row of a block, then thresholds, then widened rows.
MOST_BLOCK_ROWS = 96
ROW_ARRAY_ITEMS = MOST_BLOCK_ROWS + 16
PRODUCTS, SQUARES, SLOPES, OFFSETS, THRESHOLDS = range(0, 5 * ROW_ARRAY_ITEMS, ROW_ARRAY_ITEMS)
