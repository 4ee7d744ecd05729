"""What the kernels of a search are told."""

from ag.native.structs import Ref, Struct
from ag.native.text import TextSpan
from storage.rows.descriptors import SpecialKey
from storage.rows.scan import RowSpan

METRICS = ("cosine", "dot", "l2")
COSINE, DOT, L2 = range(3)

VACANT = -1  # An entry of a heap whose key has this length is not in use.


class NativeRows(Struct):
    """The rows that are searched."""

    spans: Ref[RowSpan]
    span_count: int
    row_count: int
    dim: int
    row_bytes: int
    stored: int  # Their format: see `tiles`.
    has_text: int
    is_in_file: int
    unknown: Ref[SpecialKey]  # It is left out of every answer.
    rounding: float  # The most that it does to a bound, relative to the lengths.


class Exclusions(Struct):
    """Query q excludes the keys from `starts[q]` to the next start, which are sorted by their tags."""

    starts: Ref[int]
    tags: Ref[int]
    spans: Ref[TextSpan]
    text: int


class HeapKey(Struct):
    key: int  # An integer, or the address of a text.
    length: int  # 0 for an integer.


class Scaling(Struct):
    """It turns a query's exact score into a threshold for the bounds."""

    factor: float
    shift: float
    has_answer: int  # A query of zeros has no cosine with any row.


class SearchJob(Struct):
    """Its parts take spans of rows from `next_span` up to `last_span`, and each part has a heap for each query."""

    next_span: int
    last_span: int
    rows: Ref[NativeRows]
    excluded: Ref[Exclusions]
    metric: int
    k: int
    query_count: int
    parts: int

    exact_queries: Ref[float]
    # The address of the queries for the bounds, in the kernel's type: as rows, or as the columns of panels.
    rough_queries: int
    panel_width: int  # 0 for rows.
    scaling: Ref[Scaling]

    # The entries of all the heaps.
    scores: Ref[float]
    keys: Ref[HeapKey]

    scratch: int  # The address of `scratch_items` floats for each part.
    scratch_items: int
    threshold_items: int
    starts: Ref[int]  # Each part has room for the addresses of a block's rows, and of `lead` rows after them.
    block_rows: int
    lead: int  # Memory is asked for a row so many rows before it is used.


# A part's scratch floats are four arrays with an item for each row of a block, then thresholds, then widened rows.
MOST_BLOCK_ROWS, MOST_LEAD = 96, 64
SPARE_ROWS = 8  # A tile may read so many rows beyond its block.
ROW_ARRAY_ITEMS, START_ITEMS = MOST_BLOCK_ROWS + 16, MOST_BLOCK_ROWS + SPARE_ROWS + MOST_LEAD
PRODUCTS, SQUARES, SLOPES, OFFSETS, THRESHOLDS = range(0, 5 * ROW_ARRAY_ITEMS, ROW_ARRAY_ITEMS)
