"""Matrix products whose rows lie at offsets from a table, computed in tiles of vector registers.

With a table of offsets, a convolution is a product with the image itself, and no patch is ever copied.
"""

from typing import Any

from llvmlite import ir

from ag.kernels.summation import carry, finish
from ag.kernels.vectors import LANES, REGISTERS, Vectors, vector_instruction
from ag.native.intrinsics import Pointer
from ag.native.numba_internals import cgutils
from ag.native.specialize import out_of_line

_I64 = ir.IntType(64)
_ROWS = REGISTERS // 4  # A tile is 3 vectors wide.
_DEPTH = (
    512  # The terms that a tile sums before it adds them to C, so that long filters keep their precision.
)

BLOCK = 16  # A multiple of every vector's length. Buffers are padded to it.


def _product_tile(
    v: Vectors, rows: int, vectors: int, c: Any, ldc: Any, a: Any, lda: Any, b: Any, terms: Any, k: Any
) -> None:
    builder, left, part = v.builder, v.rows(a, lda, rows), _I64(_DEPTH)
    with cgutils.for_range_slice(builder, _I64(0), k, part) as (first, _):
        totals, end = v.accumulators(rows, vectors), builder.add(first, part)
        stop = builder.select(builder.icmp_signed("<", end, k), end, k)
        with cgutils.for_range(builder, stop, start=first) as loop:
            in_a, in_b = (builder.load(v.at(terms, loop.index, loop.index, side)) for side in (0, 1))
            right = [v.load(v.at(b, in_b, j * v.lanes)) for j in range(vectors)]
            for row, start in zip(totals, left, strict=True):
                v.add_products(row, v.splat(builder.load(v.at(start, in_a))), right)
        starts = zip(totals, v.rows(c, ldc, rows), strict=True)
        cells = [(total, v.at(start, j * v.lanes)) for row, start in starts for j, total in enumerate(row)]
        with builder.if_then(builder.icmp_signed(">", first, _I64(0))):
            for total, target in cells:
                builder.store(builder.fadd(builder.load(total), v.load(target)), total)
        for total, target in cells:
            v.store(target, builder.load(total))


def _dot_tile(
    v: Vectors, rows: int, columns: int, a: Any, lda: Any, c: Any, ldc: Any, b: Any, terms: Any, n: Any
) -> None:
    builder, totals, left = v.builder, v.accumulators(rows, columns), v.rows(c, ldc, rows)
    starts = [v.at(b, builder.load(v.at(terms, 2 * j + 1))) for j in range(columns)]
    with cgutils.for_range_slice(builder, _I64(0), n, _I64(v.lanes)) as (q, _):
        right = [v.load(v.at(start, q)) for start in starts]
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.load(v.at(start, q)), right)
    places = [builder.load(v.at(terms, 2 * j)) for j in range(columns)]
    targets = [v.at(start, place) for start in v.rows(a, lda, rows) for place in places]
    for target, total in zip(targets, v.sums([builder.load(x) for row in totals for x in row]), strict=True):
        builder.store(builder.fadd(builder.load(target), total), target)


def _move(v: Vectors, add: int, target: Any, source: Any, n: Any, *shift: Any) -> None:
    builder = v.builder
    with cgutils.for_range_slice(builder, _I64(0), n, _I64(v.lanes)) as (i, _):
        mask = v.first(builder.sub(n, i))
        other = v.load(v.at(target, i), mask) if add else v.splat(*shift)
        v.store(v.at(target, i), builder.fadd(v.load(v.at(source, i), mask), other), mask)


# For runs of a few vectors, where a compiler's loop would spend its time on the remainder.
copy_run = vector_instruction(_move, 0)  # (target, source, n, shift): target = source + shift
add_run = vector_instruction(_move, 1)  # (target, source, n): target += source

_SHAPES = ((_ROWS, 3), (_ROWS, 1), (1, 3), (1, 1))
_product_full, _product_tall, _product_flat, _product_least = (
    vector_instruction(_product_tile, *shape) for shape in _SHAPES
)
_dot_full, _dot_tall, _dot_flat, _dot_least = (vector_instruction(_dot_tile, *shape) for shape in _SHAPES)


@out_of_line
def product(
    m: int, n: int, k: int, c: Pointer, ldc: int, a: Pointer, lda: int, b: Pointer, terms: Pointer
) -> None:
    """`c[i * ldc + q] = sum(a[i * lda + s] * b[t + q])` over the k pairs (s, t) in `terms`.

    i is below m, and q below n, which is a multiple of BLOCK.
    """
    q, lanes, whole = 0, LANES, m - m % _ROWS
    while q < n:
        full = q + 3 * lanes <= n
        for i in range(0, whole, _ROWS):
            if full:
                _product_full(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
            else:
                _product_tall(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
        for i in range(whole, m):
            if full:
                _product_flat(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
            else:
                _product_least(c + (i * ldc + q), ldc, a + i * lda, lda, b + q, terms, k)
        q += 3 * lanes if full else lanes


@out_of_line
def product_gradient(
    m: int, n: int, k: int, d_c: Pointer, ldc: int, d_a: Pointer, lda: int, b: Pointer, terms: Pointer
) -> None:
    """Adds the gradient of `a` in `product` to `d_a`, whose m rows are dense."""
    pieces = (n + 1023) // 1024  # The rows of a tile stay in the first cache, and each sum stays short.
    piece, totals = (n // BLOCK + pieces - 1) // pieces * BLOCK, 0
    for q in range(0, n, piece):
        i, length = 0, min(piece, n - q)
        while i < m:
            tall, target, g = i + _ROWS <= m, d_a + i * lda, d_c + (i * ldc + q)
            for p in range(0, k - 2, 3):
                if tall:
                    _dot_full(target, lda, g, ldc, b + q, terms + 2 * p, length)
                else:
                    _dot_flat(target, lda, g, ldc, b + q, terms + 2 * p, length)
            for p in range(k - k % 3, k):
                if tall:
                    _dot_tall(target, lda, g, ldc, b + q, terms + 2 * p, length)
                else:
                    _dot_least(target, lda, g, ldc, b + q, terms + 2 * p, length)
            i += _ROWS if tall else 1
        totals = carry(totals, q // piece, d_a, m * lda)
    finish(totals)
