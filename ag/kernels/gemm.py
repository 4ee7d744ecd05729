"""The matrix product, on every core. Matrices are row-major.

BLAS would repack both operands on every call, take a global lock, and give other bits with another number of threads.
Here each element is summed in the same order however the work is cut: `DEPTH` terms at a time, which are then added
to it. B is packed in panels. A is read where it lies, unless it is transposed and meets several panels. A tall A
would leave the cache between panels, so it is taken in bands, each against several panels.
"""

from ag.kernels.gemm_tiles import (
    INT8_BLOCK,
    PANEL_ROW_BYTES,
    TILE_ROWS,
    WIDTH,
    dot_rows,
    multiply_panel,
    pack_panel,
    turn_columns,
)
from ag.kernels.linalg import copy
from ag.kernels.summation import finish, set_aside
from ag.kernels.vectors import LANES
from ag.native.jit import Linked, vectorized_by_hand
from ag.native.jit.intrinsics import Pointer, address_of, call, copy_bytes, pointer, prefetch
from ag.native.jit.scratch import check_fits, inner_scratch
from ag.native.jit.specialize import ITEM_BYTES, out_of_line
from ag.native.structs import Struct
from ag.native.threads.parallel import parallel_for
from ag.native.threads.pool import spare_cores

# How B is stored. False and True are the first two. A transposed B that meets only a row or two is summed in another
# order, which is quicker, unless it is given as TRANSPOSED_IN_ORDER. PACKED is what `pack` makes.
PLAIN, TRANSPOSED, TRANSPOSED_IN_ORDER, PACKED, _BY_DOTS = range(5)
FEW_ROWS = 2

DEPTH = 256
_TERMS = 1  # In a word. `ag.kernels.bfloat16` runs the same loops with two.
# From so many rows, A goes in bands of so many, against so many panels.
_TALL, _BAND, _PANELS = 192, 12, 1024 // PANEL_ROW_BYTES
PACKED_A_BYTES = 240  # So much of each stored row of a transposed A is packed at a time: whole tiles.
LONG = 256 * DEPTH  # A product with a longer inner axis is summed in parts of this length.
_FAR = 16  # With such a stride, a tile reads a whole line of the cache for each of its terms.
_PART = 1 << 19  # The fewest multiplications that are worth another core.
_MEMORY_BOUND = 8  # With fewer rows than this, a product takes as long as reading B does.


def room_bytes(panels: int) -> int:
    """The scratch memory of a product that packs so many panels at a time."""
    return (panels * PANEL_ROW_BYTES + PACKED_A_BYTES) * DEPTH


check_fits(room_bytes(_PANELS))


def check_sizes(*sizes: int) -> None:
    """For a planning function whose kernels multiply matrices of these sizes."""
    if any(n >= 2**31 for n in sizes):  # `max` would guard on the order of symbolic sizes.
        raise ValueError(f"a matrix can have at most {2**31 - 1} rows or columns, got {max(sizes)}")


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


@Linked
def _pack(panel: Pointer, b: Pointer, ldb: int, transposed: int, n: int, k: int) -> None:
    if transposed:
        for q in range(0, n, LANES):
            turn_columns(panel + q, b + q * ldb, ldb, n - q, k)
    else:
        pack_panel(panel, b, ldb, n, k)


def pack_tiles(tiles: Pointer, a: Pointer, a_row: int, a_step: int, m: int, k: int) -> None:
    """Copies a transposed A so that each tile finds its terms one after another. Row i's tile is at `i * DEPTH`."""
    whole = m - m % TILE_ROWS
    for p in range(k):
        # The processor does not read ahead over such a stride.
        for i in range(0, m, 64 // ITEM_BYTES):
            prefetch(a + ((p + 8) * a_step + i))
        target, source = tiles + p * TILE_ROWS, a + p * a_step
        for i in range(0, whole, TILE_ROWS):
            copy_bytes(target + i * DEPTH, source + i, TILE_ROWS * ITEM_BYTES)
        if whole < m:
            copy_bytes(target + whole * DEPTH, source + whole, (m - whole) * ITEM_BYTES)


def place(p: int, j: int, ldb: int, form: int) -> int:
    """Where row p and column j of B lie. If B is packed, that column is the first of a panel."""
    return p * ldb + j if form == PLAIN else j * ldb + p * (WIDTH if form == PACKED else 1)


def packed_stride(k: int) -> int:
    """The `ldb` of a packed B."""
    return round_up(k, LANES)


def packed_size(n: int, k: int) -> int:
    return round_up(n, WIDTH) * packed_stride(k)


def pack(packed: Pointer, n: int, k: int, b: Pointer, ldb: int, form: int) -> None:
    for j in range(0, n, WIDTH):
        _pack(packed + j * packed_stride(k), b + place(0, j, ldb, form), ldb, form, min(WIDTH, n - j), k)


class Epilogue(Struct):
    """The start of a job that runs on each finished run of a product's result: see `multiply`."""

    function: int


def finish_rows(epilogue: int, c: Pointer, ldc: int, m: int, n: int) -> None:
    for i in range(1 if n == ldc else m):
        call(Epilogue.at(epilogue).function, epilogue, c + i * ldc, m * n if n == ldc else n)


@out_of_line
def _row_by_rows(c: Pointer, add: bool, a: Pointer, b: Pointer, ldb: int, n: int, k: int) -> None:
    for p in range(0, max(k, 1), DEPTH * LANES):  # No lane sums more terms than in a tile.
        for j in range(0, n, LANES):
            dot_rows(c + j, add or p > 0, a + p, b + (j * ldb + p), ldb, n - j, min(DEPTH * LANES, k - p))


@vectorized_by_hand
def multiply_on_one_core(
    m: int, n: int, k: int, a: Pointer, a_row: int, a_step: int, b: Pointer, ldb: int, form: int,
    c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int,
) -> None:  # fmt: skip
    """D is a null pointer, C itself, or one row with an `ldd` of 0."""
    if form == _BY_DOTS:
        for i in range(m):
            if bool(d) & (address_of(d) != address_of(c)):
                copy(c + i * ldc, d, n)
            _row_by_rows(c + i * ldc, bool(d), a + i * a_row, b, ldb, n, k)
        if epilogue:
            finish_rows(epilogue, c, ldc, m, n)
        return
    room = inner_scratch(c)  # For the panels of B, and then for tiles of A.
    packs_a = (_TERMS > 1) | (a_step >= _FAR) & (n > 2 * WIDTH)
    packs_b = (form != PACKED) & ((_TERMS > 1) | (form != PLAIN) | (m > 12))
    row, step = (
        (a_row, a_step) if not packs_a else (DEPTH, 1) if (_TERMS > 1) & (a_step == 1) else (1, TILE_ROWS)
    )
    band = TILE_ROWS if packs_a else _BAND if m >= _TALL else max(m, 1)
    tiles, group = room + _PANELS * WIDTH * DEPTH, PACKED_A_BYTES // ITEM_BYTES
    # A is packed again for each span of columns, so then a span has as many panels as the room holds.
    height = min(packed_stride(k // _TERMS + 1), DEPTH)
    span = WIDTH * (_PANELS * DEPTH // height if packs_a else _PANELS if band < m else 1)
    pace = (TILE_ROWS * PANEL_ROW_BYTES + m) // (m + 1) if (form == PACKED) & (step == 1) else 0
    for start in range(0, n, span):
        end = min(start + span, n)
        # A last panel of one vector has too few sums to keep the processor busy, so the panels share evenly.
        panels = (end - start + WIDTH - 1) // WIDTH
        is_roomy = (form != PACKED) & (end - start <= panels * (WIDTH - LANES))
        width = WIDTH - LANES if is_roomy else WIDTH
        for p in range(0, max(k, 1), DEPTH * _TERMS):
            terms, is_last = min(DEPTH * _TERMS, k - p), p + DEPTH * _TERMS >= k
            first, depth = p // _TERMS if form == PACKED else p, (terms + _TERMS - 1) // _TERMS
            addend, addend_row = (c, ldc) if p else (d, ldd)
            ahead_row = pace * depth // TILE_ROWS
            for i in range(0, m, band):
                rows, left = min(band, m - i), a + (i * a_row + p * a_step)
                if packs_a:
                    if i % group == 0:
                        pack_tiles(tiles, left, a_row, a_step, min(group, m - i), terms)
                    left = tiles + i % group * DEPTH
                for panel in range(panels):
                    j = start + panel * width
                    columns, right, stride = min(width, n - j), room + panel * WIDTH * height, WIDTH
                    source = b + place(first, j, ldb, form)
                    if not packs_b:
                        right, stride = source, ldb if form == PLAIN else WIDTH
                    elif i == 0:
                        _pack(right, source, ldb, form, columns, terms)
                    # Weights come from memory, so the part of them that follows is fetched meanwhile.
                    ahead = right + (
                        0 if pace == 0 else span * ldb - first * WIDTH if is_last else DEPTH * WIDTH
                    )
                    multiply_panel(
                        c + (i * ldc + j), rows, ldc, addend + (i * addend_row + j if addend else 0), addend_row,
                        left, row, address_of(ahead) + i * ahead_row, ahead_row, pace, step, right, stride,
                        columns, depth,
                    )  # fmt: skip
                if epilogue and is_last:
                    finish_rows(epilogue, c + (i * ldc + start), ldc, rows, end - start)


_multiply = Linked(multiply_on_one_core)


def _multiply_part(
    start: int, stop: int, by_rows: bool, m: int, n: int, k: int, a: Pointer, a_row: int, a_step: int,
    b: Pointer, ldb: int, form: int, c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    i, j, m, n = (start, 0, stop - start, n) if by_rows else (0, start, m, stop - start)
    left, right, addend = a + i * a_row, b + place(0, j, ldb, form), d + (i * ldd + j if d else 0)
    target = c + (i * ldc + j)
    if routine:
        call(routine, m, n, k, left, a_row, a_step, right, ldb, form, target, ldc, addend, ldd, epilogue)
    else:
        _multiply(m, n, k, left, a_row, a_step, right, ldb, form, target, ldc, addend, ldd, epilogue)


def is_thin(m: int, n: int, k: int) -> bool:
    """Such a product reads each number only once or twice, so rounding to bfloat16 would not pay."""
    return min(m, n, k) <= FEW_ROWS


@Linked
def multiply(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, b: Pointer, ldb: int, form: int,
    c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    """`C = A @ B + D`, as `gemm` but with any `form` of B. D is a null pointer, C itself, or a row with an `ldd` of 0.

    `epilogue` is 0, or the address of an `Epilogue`, which has a C function. That gets (the job, a pointer into C,
    a count) for each run of C, as soon as it is finished and while it is still in the cache.

    `routine` is 0, or the address of `multiply_on_one_core` for another number format. So a program
    compiles only the formats that it uses.
    """
    if (form != PACKED) & is_thin(m, n, k):
        routine = 0
    # A dense column is as well a row: C' = B' A'.
    if (n == 1) & (ldc == 1) & ((form == TRANSPOSED) | (ldb == 1)):
        if bool(d) & (ldd == 0):
            for i in range(m):
                c[i] = d[0]
        m, n, a, lda, flip_a, b, ldb, form = 1, m, b, k, 0, a, lda, PLAIN if flip_a else TRANSPOSED
        ldc, d, ldd = n, c if d else d, 0
    a_row, a_step = (1, lda) if flip_a else (lda, 1)
    if (form == TRANSPOSED) & (m <= FEW_ROWS) & (a_step == 1):
        form = _BY_DOTS
    # Each part packs B again, or reads all of A. So there are no more parts than cores.
    parts, by_rows = max(m, _MEMORY_BOUND) * n * min(k, LONG) // _PART, (m >= n) | (n <= WIDTH)
    parts = min(parts, 1 + spare_cores()) if parts > 1 else 1
    count, totals = m if by_rows else n, 0
    unit = TILE_ROWS if by_rows else max(WIDTH, INT8_BLOCK)
    grain = round_up((count + parts - 1) // parts, unit) if parts > 1 else count
    for p in range(0, max(k, 1), LONG):
        left, right = a + p * a_step, b + place(p, 0, ldb, form)
        parallel_for(
            count, grain, _multiply_part, by_rows, m, n, min(LONG, k - p), left, a_row, a_step, right, ldb, form,
            c, ldc, c if p else d, ldc if p else ldd, epilogue if k <= LONG else 0, routine,
        )  # fmt: skip
        if k > LONG:
            for i in range(m):
                totals = set_aside(totals, c + i * ldc, n)
    finish(totals)
    if epilogue and k > LONG:
        finish_rows(epilogue, c, ldc, m, n)


def gemm(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, b: Pointer, ldb: int, flip_b: int,
    c: Pointer, ldc: int, add: int, routine: int = 0,
) -> None:  # fmt: skip
    """`C (m, n) = A (m, k) @ B (k, n)`, or with `add` `C += ...`. Any size may be 0.

    With `flip_a`, A is stored transposed, as (k, m); likewise B. `lda` is the stride of A as stored.
    """
    multiply(
        m,
        n,
        k,
        a,
        lda,
        flip_a,
        b,
        ldb,
        flip_b,
        c,
        ldc,
        c if add else pointer(0, c),
        ldc if add else 0,
        0,
        routine,
    )
