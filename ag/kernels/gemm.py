"""The matrix product: BLAS for large ones, and register tiles for the rest. Matrices are row-major.

BLAS repacks both operands on every call and takes a global lock, which costs a small product more than its
arithmetic. The tiles pack B in panels, and read A where it lies unless it is transposed with a far stride. A tall
A would leave the cache between panels, so it is taken in bands, each against several panels.
"""

from typing import Any

from llvmlite import ir

from ag.kernels.blas import fortran_gemm, link, openblas_threads
from ag.kernels.summation import finish, set_aside
from ag.kernels.vectors import BYTES, LANES, REGISTERS, Vectors, vector_instruction
from ag.native.intrinsics import Pointer, instruction
from ag.native.jit import Linked
from ag.native.numba_internals import cgutils
from ag.native.specialize import out_of_line

_I64 = ir.IntType(64)
_WIDE = REGISTERS // 8  # A tile is 6 rows of this many vectors, which leaves a few registers free.
_DEPTH = 256  # The rows of a panel of B.
_BLAS_FROM = 2**28  # Multiplications. From about here BLAS is as fast, and can use several cores.
# With AVX-512 the tiles stay ahead of OpenBLAS on one core. With AVX2 they do not.
_BEATS_ONE_THREAD = BYTES == 64
_TALL, _BAND, _PANELS = 192, 12, 4  # From so many rows, A goes in bands of so many, against so many panels.
_LONG = 256 * _DEPTH  # A product with a longer inner axis is summed in parts of this length.
_FAR = 512  # Steps of this many floats meet in the same few sets of a cache.


@instruction(lambda like: like)
def _room(builder: Any, like: Any) -> Any:
    """Room on the stack for a panel of A, and then those of B."""
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(ir.IntType(8), (1 + _PANELS) * _DEPTH * _WIDE * BYTES))
        room.align = BYTES
    return builder.bitcast(room, like.type)


def _tile(
    v: Vectors, rows: int, wide: int, c: Any, ldc: Any, add: Any,
    a: Any, a_row: Any, a_step: Any, b: Any, ldb: Any, n: Any, k: Any,
) -> None:  # fmt: skip
    """C (rows, n) from A (rows, k) and B (k, n), where n ends in the last of `wide` vectors."""
    builder, totals, left = v.builder, v.accumulators(rows, wide), v.rows(a, a_row, rows)
    masks = [None] * (wide - 1) + [v.first(builder.sub(n, _I64((wide - 1) * v.lanes)))]
    with cgutils.for_range(builder, k) as loop:
        in_a, in_b = builder.mul(loop.index, a_step), builder.mul(loop.index, ldb)
        right = [v.load(v.at(b, in_b, j * v.lanes), mask) for j, mask in enumerate(masks)]
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.splat(builder.load(v.at(start, in_a))), right)
    targets = [[v.at(start, j * v.lanes) for j in range(wide)] for start in v.rows(c, ldc, rows)]
    cells = [cell for row in zip(totals, targets, strict=True) for cell in zip(*row, masks, strict=True)]
    with builder.if_then(add):
        for total, target, mask in cells:
            builder.store(builder.fadd(builder.load(total), v.load(target, mask)), total)
    for total, target, mask in cells:
        v.store(target, builder.load(total), mask)


def _band(v: Vectors, wide: int, c: Any, ldc: Any, add: Any, a: Any, a_row: Any, m: Any, *rest: Any) -> None:
    """Tiles from the top of C to its bottom: the tallest that fit first."""
    builder, done = v.builder, _I64(0)
    for rows in (6, 4, 2, 1):
        end = builder.sub(m, builder.urem(builder.sub(m, done), _I64(rows)))
        with cgutils.for_range_slice(builder, done, end, _I64(rows)) as (i, _):
            _tile(
                v,
                rows,
                wide,
                v.at(c, builder.mul(i, ldc)),
                ldc,
                add,
                v.at(a, builder.mul(i, a_row)),
                a_row,
                *rest,
            )
        done = end


def _any_band(v: Vectors, *values: Any) -> None:
    builder, n = v.builder, values[-2]
    vectors = builder.udiv(builder.add(n, _I64(v.lanes - 1)), _I64(v.lanes))
    for wide in range(1, _WIDE + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, _I64(wide))):
            _band(v, wide, *values)


def _clamped_rows(v: Vectors, b: Any, ldb: Any, n: Any, count: int) -> list[Any]:
    """The starts of `count` rows. Those from n on repeat the last, so that nothing is read past the matrix."""
    builder, last = v.builder, v.builder.sub(n, _I64(1))
    numbers = (builder.select(builder.icmp_signed("<", _I64(j), n), _I64(j), last) for j in range(count))
    return [v.at(b, builder.mul(j, ldb)) for j in numbers]


def _turn(v: Vectors, panel: Any, b: Any, ldb: Any, n: Any, k: Any) -> None:
    """Transposes a vector's worth of B's n stored rows into one vector column of the panel."""
    builder, half, starts = v.builder, v.lanes // 2, _clamped_rows(v, b, ldb, n, v.lanes)
    zipped = [[first + i // 2 + i % 2 * v.lanes for i in range(v.lanes)] for first in (0, half)]
    with cgutils.for_range_slice(builder, _I64(0), k, _I64(v.lanes)) as (p, _):
        mask = v.first(builder.sub(k, p))
        block = [v.load(v.at(start, p), mask) for start in starts]
        for _ in range(half.bit_length()):
            block = [v.shuffle(block[i], block[i + half], order) for i in range(half) for order in zipped]
        for i, row in enumerate(block):
            v.store(v.at(panel, builder.mul(builder.add(p, _I64(i)), _I64(_WIDE * v.lanes))), row)


def _pack(v: Vectors, panel: Any, b: Any, ldb: Any, n: Any, k: Any) -> None:
    builder = v.builder
    masks = [v.first(builder.sub(n, _I64(j * v.lanes))) for j in range(_WIDE)]
    with cgutils.for_range(builder, k) as loop:
        source, target = builder.mul(loop.index, ldb), builder.mul(loop.index, _I64(_WIDE * v.lanes))
        for j, mask in enumerate(masks):
            v.store(v.at(panel, target, j * v.lanes), v.load(v.at(b, source, j * v.lanes), mask))


def _dots(v: Vectors, c: Any, add: Any, a: Any, b: Any, ldb: Any, n: Any, k: Any) -> None:
    """The products of the row `a` with a vector's worth of B's n stored rows."""
    builder, (totals,), starts = v.builder, v.accumulators(1, v.lanes), _clamped_rows(v, b, ldb, n, v.lanes)
    with cgutils.for_range_slice(builder, _I64(0), k, _I64(v.lanes)) as (p, _):
        mask = v.first(builder.sub(k, p))
        v.add_products(totals, v.load(v.at(a, p), mask), [v.load(v.at(start, p), mask) for start in starts])
    sums, mask = v.zero, v.first(n)
    for j, total in enumerate(v.sums([builder.load(total) for total in totals])):
        sums = builder.insert_element(sums, total, ir.IntType(32)(j))
    v.store(c, builder.fadd(sums, v.load(c, builder.and_(mask, v.splat(add)))), mask)


_multiply_panel, _turn_columns, _pack_panel, _dot_rows = map(
    vector_instruction, (_any_band, _turn, _pack, _dots)
)


@out_of_line
def _row_by_rows(c: Pointer, add: bool, a: Pointer, b: Pointer, ldb: int, n: int, k: int) -> None:
    for p in range(0, max(k, 1), _DEPTH * LANES):  # No lane sums more terms than in a tile.
        for j in range(0, n, LANES):
            _dot_rows(c + j, add or p > 0, a + p, b + (j * ldb + p), ldb, n - j, min(_DEPTH * LANES, k - p))


def _multiply_short(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, b: Pointer, ldb: int, flip_b: int,
    c: Pointer, ldc: int, add: int,
) -> int:  # fmt: skip
    if m * n * k >= _BLAS_FROM and min(m, n, k) > 1 and not (_BEATS_ONE_THREAD and openblas_threads() == 1):
        # Row-major C = A B is column-major C' = B' A'.
        fortran_gemm(flip_b != 0, flip_a != 0, n, m, k, 1.0, b, ldb, a, lda, 1.0 if add else 0.0, c, ldc)
        return 0
    if n == 1 and ldc == 1 and (flip_b or ldb == 1):  # A dense column is as well a row: C' = B' A'.
        m, n, a, lda, flip_a, b, ldb, flip_b = 1, m, b, k, 0, a, lda, 1 - flip_a
    a_row, a_step = (1, lda) if flip_a else (lda, 1)
    if flip_b and m <= 2 and a_step == 1:  # Too few rows to repay transposing B.
        for i in range(m):
            _row_by_rows(c + i * ldc, add != 0, a + i * a_row, b, ldb, n, k)
        return 0
    room, width = _room(c), _WIDE * LANES
    packs_a, packs_b = a_step >= _FAR and flip_a != 0 and n > 2 * width, flip_b != 0 or m > 12
    band = width - width % 6 if packs_a else _BAND if m >= _TALL else max(m, 1)
    span = _PANELS * width if packs_a or band < m else width
    for p in range(0, max(k, 1), _DEPTH):
        depth, adds = min(_DEPTH, k - p), add != 0 or p > 0
        for start in range(0, n, span):
            for i in range(0, m, band):
                rows, left, step = min(band, m - i), a + (i * a_row + p * a_step), a_step
                if packs_a:
                    _pack_panel(room, left, lda, rows, depth)
                    left, step = room, width
                for j in range(start, min(start + span, n), width):
                    columns, right, stride = min(width, n - j), room + (width + j - start) * _DEPTH, width
                    if not packs_b:
                        right, stride = b + (p * ldb + j), ldb
                    elif i == 0 and flip_b:
                        for q in range(0, columns, LANES):
                            _turn_columns(right + q, b + ((j + q) * ldb + p), ldb, columns - q, depth)
                    elif i == 0:
                        _pack_panel(right, b + (p * ldb + j), ldb, columns, depth)
                    target = c + (i * ldc + j)
                    _multiply_panel(target, ldc, adds, left, a_row, rows, step, right, stride, columns, depth)
    return 0


_short = Linked(_multiply_short, link)


def _multiply_long(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, b: Pointer, ldb: int, flip_b: int,
    c: Pointer, ldc: int, add: int,
) -> int:  # fmt: skip
    totals = 0
    for p in range(0, k, _LONG):
        left, right = a + p * (lda if flip_a else 1), b + p * (1 if flip_b else ldb)
        _short(m, n, min(_LONG, k - p), left, lda, flip_a, right, ldb, flip_b, c, ldc, add | p)
        for i in range(m):
            totals = set_aside(totals, c + i * ldc, n)
    finish(totals)
    return 0


_long = Linked(_multiply_long)


def gemm(m: int, n: int, k: int, *matrices: Any) -> None:
    """`gemm(m, n, k, a, lda, flip_a, b, ldb, flip_b, c, ldc, add)` is `C (m, n) = A (m, k) @ B (k, n)`.

    With `add` it is `C += ...`. Any size may be 0. With `flip_a`, A is stored transposed, as (k, m); likewise B.
    `lda` is the stride of A as stored.
    """
    if k > _LONG:
        _long(m, n, k, *matrices)
    else:
        _short(m, n, k, *matrices)
