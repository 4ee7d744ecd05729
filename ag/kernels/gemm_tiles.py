"""The innermost loops of the matrix product, on whole vector registers.

A *panel* is `WIDTH` columns of B, stored row after row without gaps. A *tile* is the part of C that fits in the
registers: a few rows of one panel's columns. The same tiles serve every format of `ag.kernels.formats`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ag.kernels.formats import FLOATS, Format, lanes_of
from ag.kernels.vectors import BYTES, REGISTERS, Vectors, vector_instruction
from ag.native.jit.fingerprint import Placeholder
from ag.native.jit.intrinsics import call_c
from ag.native.jit.numba_internals import cgutils

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WIDE = REGISTERS // 8  # The vectors in a row of a tile, which leaves a few registers free.
_TERMS_PER_FETCH = _I64(32)

TILE_ROWS = FLOATS.rows
INT8_BLOCK = 16  # The columns that lie together in a packed int8 weight, whatever `WIDTH` is.
PANEL_ROW_BYTES = _WIDE * BYTES
WIDTH: Any = Placeholder(lambda dtype: PANEL_ROW_BYTES // dtype.itemsize)


def fetch_into_cache(v: Vectors, p: Any, level: int) -> None:
    p = (
        v.builder.inttoptr(p, cgutils.voidptr_t)
        if p.type == _I64
        else v.builder.bitcast(p, cgutils.voidptr_t)
    )
    call_c(v.builder, "llvm.prefetch.p0", ir.VoidType(), p, _I32(0), _I32(4 - level), _I32(1))


class _Product(NamedTuple):
    """C (m, n) = A (m, k) @ B (k, n) + D, for an n of up to `WIDTH`. A null D needs an `ldd` of 0.

    Meanwhile memory is fetched into the second cache, from the address `ahead` on: `pace` bytes for each term, and
    `ahead_row` bytes for each row. A `pace` above 0 needs a packed B, and an `a_step` of 1.
    """

    format: Format
    c: Any
    m: Any
    ldc: Any
    d: Any
    ldd: Any
    a: Any
    a_row: Any
    ahead: Any
    ahead_row: Any
    pace: Any  # None if nothing is to be fetched.
    a_step: Any
    b: Any
    ldb: Any
    n: Any  # None if it fills the vectors of a tile.
    k: Any  # In words.


def _opaque(builder: Any, p: Any) -> Any:
    """The same pointer. LLVM cannot tell how it was computed, and so keeps it in a register of its own."""
    return builder.asm(ir.FunctionType(p.type, [p.type]), "", "=r,0", [p], side_effect=False)


def _least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def add_terms(v: Vectors, format: Format, totals: list[list[Any]], left: list[Any], right: list[Any]) -> None:
    """One step of a tile. `left` has the pointers to each row's words, and `right` each column's vectors."""
    builder = v.builder
    for row, pointers in zip(totals, left, strict=True):
        xs = [v.splat(builder.load(p)) for p in pointers]
        for total, ys in zip(row, right, strict=True):
            builder.store(format.add(v, builder.load(total), xs, ys), total)


def _columns(v: Vectors, x: _Product, wide: int) -> list[Any]:
    """Where each vector of the first row of B lies."""
    if not x.format.is_int8:
        return [v.at(x.b, j * v.lanes) for j in range(wide)]
    block = v.builder.mul(v.builder.add(x.k, _I64(2)), x.ldb)
    places = (divmod(j * v.lanes, INT8_BLOCK) for j in range(wide))
    return [v.at(x.b, v.builder.mul(block, _I64(number)), lane) for number, lane in places]


def _scale_sums(
    v: Vectors, x: _Product, totals: list[list[Any]], left: list[Any], columns: list[Any]
) -> None:
    """Turns the int32 totals of an int8 product into floats, with the two words that end each operand."""
    builder = v.builder
    ends = [v.at(column, builder.mul(x.k, x.ldb)) for column in columns]
    for row, start in zip(totals, left, strict=True):
        zero_point, scale = (v.splat(builder.load(v.at(start, x.k, i))) for i in (0, 1))
        for total, end in zip(row, ends, strict=True):
            excess = builder.mul(lanes_of(v, zero_point, _I32), lanes_of(v, v.load(end), _I32))
            exact = builder.sitofp(builder.sub(lanes_of(v, builder.load(total), _I32), excess), v.type)
            builder.store(builder.fmul(builder.fmul(exact, v.load(v.at(end, x.ldb))), scale), total)


def _tile(v: Vectors, x: _Product, i: Any, rows: int, wide: int) -> None:
    """Computes `rows` rows of C from row i on. The columns end in the last of `wide` vectors."""
    builder, totals, format = v.builder, v.accumulators(rows, wide), x.format
    is_full = rows == format.rows and wide >= _WIDE - 1
    c, d, a = (v.at(p, builder.mul(i, row)) for p, row in ((x.c, x.ldc), (x.d, x.ldd), (x.a, x.a_row)))
    left, columns = [_opaque(builder, start) for start in v.rows(a, x.a_row, rows)], _columns(v, x, wide)
    ahead = builder.add(x.ahead, builder.mul(i, x.ahead_row))
    masks = [None] * (wide - 1) + [x.n and v.first(builder.sub(x.n, _I64((wide - 1) * v.lanes)))]

    def add_range(first: Any, end: Any) -> None:
        with cgutils.for_range_slice(builder, first, end, _I64(format.words)) as (p, _):
            words = [builder.add(p, _I64(word)) for word in range(format.words)]
            in_a, in_b = ([builder.mul(word, step) for word in words] for step in (x.a_step, x.ldb))
            right = [
                [v.load(v.at(column, offset), mask) for offset in in_b]
                for column, mask in zip(columns, masks, strict=True)
            ]
            if is_full and x.pace is not None:
                fetch_into_cache(v, builder.add(ahead, builder.mul(p, x.pace)), 2)
            add_terms(v, format, totals, [[v.at(start, offset) for offset in in_a] for start in left], right)

    def cells(start: Any, stride: Any) -> list[tuple[Any, Any, Any]]:
        starts = zip(totals, v.rows(start, stride, rows), strict=True)
        return [(row[j], v.at(at, j * v.lanes), masks[j]) for row, at in starts for j in range(wide)]

    def fetch_row(row: Any) -> None:
        for j in range(wide):
            fetch_into_cache(v, v.at(c, builder.mul(row, x.ldc), j * v.lanes), 1)

    if is_full and BYTES == 64:
        # These rows of C are long. Fetched all at once, they would keep the loads of B waiting.
        with cgutils.for_range_slice(builder, _I64(0), x.k, _TERMS_PER_FETCH) as (first, turn):
            fetch_row(_least(builder, turn, _I64(rows - 1)))
            add_range(first, _least(builder, builder.add(first, _TERMS_PER_FETCH), x.k))
    else:
        # A tile that already fetches weights ahead is slower if it also fetches C.
        if is_full and x.pace is None:
            for row in range(rows):
                fetch_row(_I64(row))
        add_range(_I64(0), x.k)
    if format.is_int8:
        _scale_sums(v, x, totals, left, columns)
    with builder.if_then(cgutils.is_not_null(builder, d)):
        for total, addend, mask in cells(d, x.ldd):
            builder.store(builder.fadd(builder.load(total), v.load(addend, mask)), total)
    for total, target, mask in cells(c, x.ldc):
        v.store(target, builder.load(total), mask)


def _tiles(v: Vectors, x: _Product, start: Any, wide: int, heights: Sequence[int]) -> Any:
    """From row `start` on, as many tiles of each height as fit. Gives the row after them."""
    builder = v.builder
    for rows in heights:
        end = builder.sub(x.m, builder.urem(builder.sub(x.m, start), _I64(rows)))
        with cgutils.for_range_slice(builder, start, end, _I64(rows)) as (i, _):
            _tile(v, x, i, rows, wide)
        start = end
    return start


def _panel(v: Vectors, *values: Any) -> None:
    """Takes the fields of a `_Product`."""
    builder, x = v.builder, _Product(*values)
    heights = [x.format.rows, *(rows for rows in (4, 2, 1) if rows < x.format.rows)]
    done = cgutils.alloca_once_value(builder, _I64(0))

    def add_tiles(x: _Product, wide: int, heights: Sequence[int]) -> None:
        builder.store(_tiles(v, x, builder.load(done), wide, heights), done)

    # A whole panel needs no mask. That costs a large tile 4% of its time, and before AVX-512 every tile much more.
    with builder.if_then(builder.icmp_signed("==", x.n, _I64(_WIDE * v.lanes))):
        with builder.if_then(cgutils.is_null(builder, x.pace)):
            add_tiles(x._replace(n=None, pace=None), _WIDE, heights[:1])
        # Fetching ahead leaves the loop no time to spare, so there its strides are constants.
        add_tiles(x._replace(n=None, a_step=_I64(1), ldb=_I64(_WIDE * v.lanes)), _WIDE, heights[:1])
        add_tiles(x._replace(n=None), _WIDE, [] if BYTES == 64 else heights[1:])
    vectors = builder.udiv(builder.add(x.n, _I64(v.lanes - 1)), _I64(v.lanes))
    for wide in range(1, _WIDE + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, _I64(wide))):
            add_tiles(x, wide, heights)


def clamped_rows(v: Vectors, b: Any, ldb: Any, n: Any, count: int) -> list[Any]:
    """The starts of `count` rows. Those from n on repeat the last, so that nothing is read past the matrix."""
    builder, last = v.builder, v.builder.sub(n, _I64(1))
    numbers = (_least(builder, _I64(j), last) for j in range(count))
    return [v.at(b, builder.mul(j, ldb)) for j in numbers]


def _turn(v: Vectors, panel: Any, b: Any, ldb: Any, n: Any, k: Any) -> None:
    """Transposes a vector's worth of B's n stored rows into one vector column of the panel."""
    builder, half, starts = v.builder, v.lanes // 2, clamped_rows(v, b, ldb, n, v.lanes)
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
    builder, (totals,), starts = v.builder, v.accumulators(1, v.lanes), clamped_rows(v, b, ldb, n, v.lanes)
    with cgutils.for_range_slice(builder, _I64(0), k, _I64(v.lanes)) as (p, _):
        mask = v.first(builder.sub(k, p))
        v.add_products(totals, v.load(v.at(a, p), mask), [v.load(v.at(start, p), mask) for start in starts])
    sums, mask = v.zero, v.first(n)
    for j, total in enumerate(v.sums([builder.load(total) for total in totals])):
        sums = builder.insert_element(sums, total, ir.IntType(32)(j))
    v.store(c, builder.fadd(sums, v.load(c, builder.and_(mask, v.splat(add)))), mask)


def panel_product(format: Format) -> Any:
    """The instruction that takes the other fields of a `_Product`."""
    return vector_instruction(_panel, format)


multiply_panel = panel_product(FLOATS)
turn_columns = vector_instruction(_turn)
pack_panel = vector_instruction(_pack)
dot_rows = vector_instruction(_dots)
