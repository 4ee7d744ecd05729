"""Matrix products whose elements lie at offsets from tables, computed in tiles of vector registers.

With such tables a convolution is a product with the image itself, and no patch is ever copied. A table holds a
pair of offsets for each row, or for each term of the sums.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from ag.kernels.formats import FLOATS, Format
from ag.kernels.gemm_tiles import PANEL_ROW_BYTES, TILE_ROWS, add_terms, fetch_into_cache
from ag.kernels.summation import carry, finish
from ag.kernels.vectors import BYTES, REGISTERS, Vectors, vector_instruction
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.specialize import from_template
from ag.native.jit.struct_types import emit_field, emit_item
from ag.native.structs import Struct

_I64 = ir.IntType(64)
_DOT_ROWS = REGISTERS // 4  # A tile of dot products has 3 columns.

BLOCK = 16  # A multiple of every vector's length.


class Offsets(Struct):
    """An entry of a table."""

    in_a: int
    in_other: int  # In c for a row, and in b for a term.


def offset_table(in_a: np.ndarray, in_other: np.ndarray) -> list[int]:
    """The words of a table, for a plan."""
    table = np.empty(in_a.size, Offsets.dtype)
    table["in_a"], table["in_other"] = in_a.ravel(), in_other.ravel()
    return table.view(np.int64).tolist()


def _offset(v: Vectors, table: Any, index: Any, name: str) -> Any:
    entry = emit_item(v.builder, Offsets, table, _I64(index) if isinstance(index, int) else index)
    return v.builder.load(emit_field(v.builder, Offsets, entry, name))


def _tile(
    v: Vectors,
    format: Format,
    height: int,
    wide: int,
    c: Any,
    add: Any,
    a: Any,
    rows: Any,
    b: Any,
    terms: Any,
    k: Any,
    ahead: Any,
) -> None:
    builder, totals = v.builder, v.accumulators(height, wide)
    left = [v.at(a, _offset(v, rows, i, "in_a")) for i in range(height)]
    with cgutils.for_range(builder, k) as loop:
        in_a, in_b = (_offset(v, terms, loop.index, name) for name in ("in_a", "in_other"))
        right = [[v.load(v.at(b, in_b, j * v.lanes))] for j in range(wide)]
        if height == TILE_ROWS and wide > 2:
            fetch_into_cache(v, v.at(left[0], ahead, in_a), 2)
        add_terms(v, format, totals, [[v.at(start, in_a)] for start in left], right)
    starts = [v.at(c, _offset(v, rows, i, "in_other")) for i in range(height)]
    cells = [
        (row[j], v.at(at, j * v.lanes)) for row, at in zip(totals, starts, strict=True) for j in range(wide)
    ]
    with builder.if_then(builder.icmp_signed("!=", add, _I64(0))):
        for total, target in cells:
            builder.store(builder.fadd(builder.load(total), v.load(target)), total)
    for total, target in cells:
        v.store(target, builder.load(total))


def _tiles(
    v: Vectors, format: Format, c: Any, add: Any, a: Any, rows: Any, m: Any, n: Any, *rest: Any
) -> None:
    """From the first row to the last: the tallest tiles that fit first."""
    builder = v.builder
    vectors = builder.udiv(builder.add(n, _I64(v.lanes - 1)), _I64(v.lanes))
    for wide in range(1, PANEL_ROW_BYTES // BYTES + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, _I64(wide))):
            done = _I64(0)
            for height in (TILE_ROWS, 4, 2, 1):
                end = builder.sub(m, builder.urem(builder.sub(m, done), _I64(height)))
                with cgutils.for_range_slice(builder, done, end, _I64(height)) as (i, _):
                    _tile(v, format, height, wide, c, add, a, emit_item(builder, Offsets, rows, i), *rest)
                done = end


_multiply_tiles: Any = None  # `product_in` fills it in.


def _product(
    c: Pointer,
    add: int,
    a: Pointer,
    rows: Offsets,
    m: int,
    n: int,
    b: Pointer,
    terms: Offsets,
    k: int,
    ahead: int,
) -> None:
    """`c[r + q] = sum(a[i + s] * b[t + q])` for the m pairs (i, r) in `rows`, over the k pairs (s, t) in `terms`.

    q is below n, which is rounded up to whole vectors and is at most `WIDTH`. With `add`, c is added to.
    Meanwhile it fetches the elements of `a` that lie `ahead` further on, which need not exist.
    """
    _multiply_tiles(c, add, a, rows, m, n, b, terms, k, ahead)


def product_in(format: Format) -> Linked:
    return Linked(from_template(_product, "product", _multiply_tiles=vector_instruction(_tiles, format)))


product = product_in(FLOATS)


def _dot_tile(
    v: Vectors, rows: int, columns: int, a: Any, lda: Any, c: Any, ldc: Any, b: Any, terms: Any, n: Any
) -> None:
    builder, totals, left = v.builder, v.accumulators(rows, columns), v.rows(c, ldc, rows)
    starts = [v.at(b, _offset(v, terms, j, "in_other")) for j in range(columns)]
    with cgutils.for_range_slice(builder, _I64(0), n, _I64(v.lanes)) as (q, _):
        right = [v.load(v.at(start, q)) for start in starts]
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.load(v.at(start, q)), right)
    places = [_offset(v, terms, j, "in_a") for j in range(columns)]
    targets = [v.at(start, place) for start in v.rows(a, lda, rows) for place in places]
    for target, total in zip(targets, v.sums([builder.load(x) for row in totals for x in row]), strict=True):
        builder.store(builder.fadd(builder.load(target), total), target)


_dot_full, _dot_tall, _dot_flat, _dot_least = (
    vector_instruction(_dot_tile, *shape) for shape in ((_DOT_ROWS, 3), (_DOT_ROWS, 1), (1, 3), (1, 1))
)


@Linked
def product_gradient(
    m: int, n: int, k: int, d_c: Pointer, ldc: int, d_a: Pointer, lda: int, b: Pointer, terms: Offsets
) -> None:
    """Adds the gradient of `a` in `product` to `d_a`, for m dense rows and an n that is a multiple of `BLOCK`."""
    pieces = (n + 1023) // 1024  # The rows of a tile stay in the first cache, and each sum stays short.
    piece, totals = (n // BLOCK + pieces - 1) // pieces * BLOCK, 0
    for q in range(0, n, piece):
        i, length = 0, min(piece, n - q)
        while i < m:
            tall, target, g = i + _DOT_ROWS <= m, d_a + i * lda, d_c + (i * ldc + q)
            for p in range(0, k - 2, 3):
                if tall:
                    _dot_full(target, lda, g, ldc, b + q, terms[p], length)
                else:
                    _dot_flat(target, lda, g, ldc, b + q, terms[p], length)
            for p in range(k - k % 3, k):
                if tall:
                    _dot_tall(target, lda, g, ldc, b + q, terms[p], length)
                else:
                    _dot_least(target, lda, g, ldc, b + q, terms[p], length)
            i += _DOT_ROWS if tall else 1
        totals = carry(totals, q // piece, d_a, m * lda)
    finish(totals)
