"""What the kernels of a search are told, as arrays of int64. Most fields are addresses."""

METRICS = ("cosine", "dot", "l2")
COSINE, DOT, L2 = range(3)

# A job's parts take spans of rows from NEXT_SPAN to LAST_SPAN, and each part has a heap for each query.
NEXT_SPAN, LAST_SPAN, SPANS, DIM, STORED, HAS_TEXT, METRIC, K, QUERY_COUNT, PARTS = range(10)
# The queries are in float64 for exact scores, and in the kernel's type for bounds: as rows, or with a PANEL_WIDTH as
# the columns of panels. Two floats at SCALING for each query turn an exact score into a threshold for the bounds.
EXACT_QUERIES, ROUGH_QUERIES, PANEL_WIDTH, SCALING, ROUNDING = range(10, 15)
# Entry e of the heaps has a float64 score, and two words: an integer key and 0, or the address and length of a text.
SCORES, KEYS = 15, 16
VACANT = -1  # An entry with this length is not in use.
# Query q excludes the keys from EXCLUDED_STARTS[q] to the next start, which are sorted by their tags.
EXCLUDED_STARTS, EXCLUDED_TAGS, EXCLUDED_SPANS, EXCLUDED_TEXT = range(17, 21)
SCRATCH, SCRATCH_ITEMS, THRESHOLD_ITEMS, BLOCK_ROWS, REQUESTS, JOB_WORDS = range(21, 27)

# A part's scratch floats are four arrays with an item for each row of a block, then thresholds, then widened rows.
MOST_BLOCK_ROWS = 96
ROW_ARRAY_ITEMS = MOST_BLOCK_ROWS + 16
PRODUCTS, SQUARES, SLOPES, OFFSETS, THRESHOLDS = range(0, 5 * ROW_ARRAY_ITEMS, ROW_ARRAY_ITEMS)
