"""The matrix product, on every core. Matrices are row-major.

BLAS would repack both operands on every call, take a global lock, and give other bits with another number of threads.
Here each element is summed in the same order however the work is cut: `_DEPTH` terms at a time, which are then added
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

_DEPTH = 256
# From so many rows, A goes in bands of so many, against so many panels.
_TALL, _BAND, _PANELS = 192, 12, 1024 // PANEL_ROW_BYTES
_PACKED_A_BYTES = 240  # So much of each stored row of a transposed A is packed at a time: whole tiles.
LONG = 256 * _DEPTH  # A product with a longer inner axis is summed in parts of this length.
_FAR = 16  # With such a stride, a tile reads a whole line of the cache for each of its terms.
_PART = 1 << 19  # The fewest multiplications that are worth another core.
_MEMORY_BOUND = 8  # With fewer rows than this, a product takes as long as reading B does.

check_fits((_PANELS * PANEL_ROW_BYTES + _PACKED_A_BYTES) * _DEPTH)


def check_sizes(*sizes: int) -> None:
    """For a planning function whose kernels multiply matrices of these sizes."""
    if max(sizes) >= 2**31:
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


def _pack_tiles(tiles: Pointer, a: Pointer, a_step: int, m: int, k: int) -> None:
    """Copies a transposed A so that each tile finds its terms one after another. Row i's tile is at `i * _DEPTH`."""
    whole = m - m % TILE_ROWS
    for p in range(k):
        # The processor does not read ahead over such a stride.
        for i in range(0, m, 64 // ITEM_BYTES):
            prefetch(a + ((p + 8) * a_step + i))
        target, source = tiles + p * TILE_ROWS, a + p * a_step
        for i in range(0, whole, TILE_ROWS):
            copy_bytes(target + i * _DEPTH, source + i, TILE_ROWS * ITEM_BYTES)
        if whole < m:
            copy_bytes(target + whole * _DEPTH, source + whole, (m - whole) * ITEM_BYTES)


def _place(p: int, j: int, ldb: int, form: int) -> int:
    """Where row p and column j of B lie. If B is packed, that column is the first of a panel."""
    return p * ldb + j if form == PLAIN else j * ldb + p * (WIDTH if form == PACKED else 1)


def packed_stride(k: int) -> int:
    """The `ldb` of a packed B."""
    return round_up(k, LANES)


def packed_size(n: int, k: int) -> int:
    return round_up(n, WIDTH) * packed_stride(k)


def pack(packed: Pointer, n: int, k: int, b: Pointer, ldb: int, form: int) -> None:
    for j in range(0, n, WIDTH):
        _pack(packed + j * packed_stride(k), b + _place(0, j, ldb, form), ldb, form, min(WIDTH, n - j), k)


class Epilogue(Struct):
    """The start of a job that runs on each finished run of a product's result: see `multiply`."""

    function: int


def finish_rows(epilogue: int, c: Pointer, ldc: int, m: int, n: int) -> None:
    for i in range(1 if n == ldc else m):
        call(Epilogue.at(epilogue).function, epilogue, c + i * ldc, m * n if n == ldc else n)


@out_of_line
def _row_by_rows(c: Pointer, add: bool, a: Pointer, b: Pointer, ldb: int, n: int, k: int) -> None:
    for p in range(0, max(k, 1), _DEPTH * LANES):  # No lane sums more terms than in a tile.
        for j in range(0, n, LANES):
            dot_rows(c + j, add or p > 0, a + p, b + (j * ldb + p), ldb, n - j, min(_DEPTH * LANES, k - p))


@Linked
@vectorized_by_hand
def _multiply(
    m: int, n: int, k: int, a: Pointer, a_row: int, a_step: int, b: Pointer, ldb: int, form: int,
    c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int,
) -> None:  # fmt: skip
    """On one core. D is a null pointer, C itself, or one row with an `ldd` of 0."""
    if form == _BY_DOTS:
        for i in range(m):
            if bool(d) & (address_of(d) != address_of(c)):
                copy(c + i * ldc, d, n)
            _row_by_rows(c + i * ldc, bool(d), a + i * a_row, b, ldb, n, k)
        if epilogue:
            finish_rows(epilogue, c, ldc, m, n)
        return
    room = inner_scratch(c)  # For the panels of B, and then for tiles of A.
    packs_a, packs_b = (a_step >= _FAR) & (n > 2 * WIDTH), (form != PACKED) & ((form != PLAIN) | (m > 12))
    band = TILE_ROWS if packs_a else _BAND if m >= _TALL else max(m, 1)
    tiles, group = room + _PANELS * WIDTH * _DEPTH, _PACKED_A_BYTES // ITEM_BYTES
    span = _PANELS * WIDTH if packs_a or band < m else WIDTH
    pace = (TILE_ROWS * PANEL_ROW_BYTES + m) // (m + 1) if form == PACKED else 0
    for start in range(0, n, span):
        end = min(start + span, n)
        for p in range(0, max(k, 1), _DEPTH):
            depth, is_last = min(_DEPTH, k - p), p + _DEPTH >= k
            addend, addend_row = (c, ldc) if p else (d, ldd)
            ahead_row = pace * depth // TILE_ROWS
            for i in range(0, m, band):
                rows, left, step = min(band, m - i), a + (i * a_row + p * a_step), a_step
                if packs_a:
                    if i % group == 0:
                        _pack_tiles(tiles, left, a_step, min(group, m - i), depth)
                    left, step = tiles + i % group * _DEPTH, TILE_ROWS
                for j in range(start, end, WIDTH):
                    columns, right, stride = min(WIDTH, n - j), room + (j - start) * _DEPTH, WIDTH
                    source = b + _place(p, j, ldb, form)
                    if not packs_b:
                        right, stride = source, ldb if form == PLAIN else WIDTH
                    elif i == 0:
                        _pack(right, source, ldb, form, columns, depth)
                    # Weights come from memory, so the part of them that follows is fetched meanwhile.
                    ahead = right + (
                        0 if pace == 0 else span * ldb - p * WIDTH if is_last else _DEPTH * WIDTH
                    )
                    multiply_panel(
                        c + (i * ldc + j), rows, ldc, addend + (i * addend_row + j if addend else 0), addend_row,
                        left, a_row, address_of(ahead) + i * ahead_row, ahead_row, pace, step, right, stride,
                        columns, depth,
                    )  # fmt: skip
                if epilogue and is_last:
                    finish_rows(epilogue, c + (i * ldc + start), ldc, rows, end - start)


def _multiply_part(
    start: int, stop: int, by_rows: bool, m: int, n: int, k: int, a: Pointer, a_row: int, a_step: int,
    b: Pointer, ldb: int, form: int, c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    i, j, m, n = (start, 0, stop - start, n) if by_rows else (0, start, m, stop - start)
    left, right, addend = a + i * a_row, b + _place(0, j, ldb, form), d + (i * ldd + j if d else 0)
    target = c + (i * ldc + j)
    if routine:
        call(routine, m, n, k, left, a_row, a_step, right, ldb, form, target, ldc, addend, ldd, epilogue)
    else:
        _multiply(m, n, k, left, a_row, a_step, right, ldb, form, target, ldc, addend, ldd, epilogue)


@Linked
def multiply(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, b: Pointer, ldb: int, form: int,
    c: Pointer, ldc: int, d: Pointer, ldd: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    """`C = A @ B + D`, as `gemm` but with any `form` of B. D is a null pointer, C itself, or a row with an `ldd` of 0.

    `epilogue` is 0, or the address of an `Epilogue`, which has a C function. That gets (the job, a pointer into C,
    a count) for each run of C, as soon as it is finished and while it is still in the cache.

    `routine` is 0, or the address of what takes the place of `_multiply` in another number format. A plan passes it,
    so a program compiles only the formats that it uses.
    """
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
        left, right = a + p * a_step, b + _place(p, 0, ldb, form)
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
    c: Pointer, ldc: int, add: int,
) -> None:  # fmt: skip
    """`C (m, n) = A (m, k) @ B (k, n)`, or with `add` `C += ...`. Any size may be 0.

    With `flip_a`, A is stored transposed, as (k, m); likewise B. `lda` is the stride of A as stored.
    """
    multiply(
        m, n, k, a, lda, flip_a, b, ldb, flip_b, c, ldc, c if add else pointer(0, c), ldc if add else 0, 0, 0
    )
