"""The innermost loops of the matrix product, on whole vector registers.

A *panel* is `WIDTH` columns of B, stored row after row without gaps. A *tile* is the part of C that fits in the
registers: 6 rows of one panel's columns.
"""

from typing import Any

from llvmlite import ir

from ag.kernels.vectors import BYTES, REGISTERS, Vectors, vector_instruction
from ag.native.fingerprint import Placeholder
from ag.native.intrinsics import call_c
from ag.native.numba_internals import cgutils

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WIDE = REGISTERS // 8  # The vectors in a row of a tile, which leaves a few registers free.

TILE_ROWS = 6
PANEL_ROW_BYTES = _WIDE * BYTES
WIDTH: Any = Placeholder(lambda dtype: PANEL_ROW_BYTES // dtype.itemsize)


def fetch_into_cache(v: Vectors, p: Any, level: int) -> None:
    p = (
        v.builder.inttoptr(p, cgutils.voidptr_t)
        if p.type == _I64
        else v.builder.bitcast(p, cgutils.voidptr_t)
    )
    call_c(v.builder, "llvm.prefetch.p0", ir.VoidType(), p, _I32(0), _I32(4 - level), _I32(1))


def _tile(
    v: Vectors, rows: int, wide: int, c: Any, ldc: Any, d: Any, ldd: Any, a: Any, a_row: Any, ahead: Any,
    pace: Any, a_step: Any, b: Any, ldb: Any, n: Any, k: Any,
) -> None:  # fmt: skip
    """C (rows, n) = A (rows, k) @ B (k, n) + D, where n ends in the last of `wide` vectors, or is None and fills them.

    Meanwhile it fetches memory into the second cache, from the address `ahead` on and `pace` bytes in each turn.
    """
    builder, totals, left = v.builder, v.accumulators(rows, wide), v.rows(a, a_row, rows)
    masks = [None] * (wide - 1) + [n and v.first(builder.sub(n, _I64((wide - 1) * v.lanes)))]

    def cells(start: Any, stride: Any) -> list[tuple[Any, Any, Any]]:
        starts = zip(totals, v.rows(start, stride, rows), strict=True)
        return [(row[j], v.at(at, j * v.lanes), masks[j]) for row, at in starts for j in range(wide)]

    is_full = rows == TILE_ROWS and wide >= _WIDE - 1
    for _, target, _ in cells(c, ldc) if is_full else ():
        fetch_into_cache(v, target, 1)
    with cgutils.for_range(builder, k) as loop:
        in_a, in_b = builder.mul(loop.index, a_step), builder.mul(loop.index, ldb)
        right = [v.load(v.at(b, in_b, j * v.lanes), mask) for j, mask in enumerate(masks)]
        if is_full:
            fetch_into_cache(v, builder.add(ahead, builder.mul(loop.index, pace)), 2)
        for row, start in zip(totals, left, strict=True):
            v.add_products(row, v.splat(builder.load(v.at(start, in_a))), right)
    with builder.if_then(cgutils.is_not_null(builder, d)):
        for total, addend, mask in cells(d, ldd):
            builder.store(builder.fadd(builder.load(total), v.load(addend, mask)), total)
    for total, target, mask in cells(c, ldc):
        v.store(target, builder.load(total), mask)


def _band(
    v: Vectors, wide: int, m: Any, c: Any, ldc: Any, d: Any, ldd: Any, a: Any, a_row: Any, ahead: Any,
    ahead_row: Any, *rest: Any,
) -> None:  # fmt: skip
    """Tiles from the top of C to its bottom: the tallest that fit first."""
    builder, done = v.builder, _I64(0)
    for rows in (TILE_ROWS, 4, 2, 1):
        end = builder.sub(m, builder.urem(builder.sub(m, done), _I64(rows)))
        with cgutils.for_range_slice(builder, done, end, _I64(rows)) as (i, _):
            target, addend, left = (
                v.at(p, builder.mul(i, row)) for p, row in ((c, ldc), (d, ldd), (a, a_row))
            )
            wanted = builder.add(ahead, builder.mul(i, ahead_row))
            _tile(v, rows, wide, target, ldc, addend, ldd, left, a_row, wanted, *rest)
        done = end


def _any_band(v: Vectors, c: Any, m: Any, *values: Any) -> None:
    builder, (*others, n, k) = v.builder, values
    vectors = builder.udiv(builder.add(n, _I64(v.lanes - 1)), _I64(v.lanes))
    # Before AVX-512 a mask costs a register and time, so a whole panel gets a loop without one.
    if BYTES < 64:
        is_whole = builder.icmp_signed("==", n, _I64(_WIDE * v.lanes))
        with builder.if_then(is_whole):
            _band(v, _WIDE, m, c, *others, None, k)
        vectors = builder.select(is_whole, _I64(0), vectors)
    for wide in range(1, _WIDE + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, _I64(wide))):
            _band(v, wide, m, c, *values)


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


# (c, m, ldc, d, ldd, a, a_row, ahead, ahead_row, pace, a_step, b, ldb, n, k), for an n of up to WIDTH. A null D
# needs an `ldd` of 0.
multiply_panel = vector_instruction(_any_band)
turn_columns = vector_instruction(_turn)
pack_panel = vector_instruction(_pack)
dot_rows = vector_instruction(_dots)
