"""The loops of a search that run on whole vector registers. They read rows in any stored type."""

import functools
from typing import Any

from llvmlite import ir

from ag.kernels.vectors import REGISTERS, Vectors, each_vector, vector_instruction
from ag.native.jit.intrinsics import call_c
from ag.native.jit.numba_internals import CPU_FEATURES, cgutils
from storage.format.values import SCALE_BYTES

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))

FLOATS, HALVES, BYTES = range(3)  # Rows are stored in the kernel's type, as float16, or as int8.
# A tile of so many rows and vectors of queries leaves a few registers free.
TILE_ROWS, WIDE = 6, REGISTERS // 8
# A prefetch can mark its line as read only once. That is faster on AMD's Zen 5. Only AMD has SSE4a.
_LOCALITY = 0 if "+sse4a" in CPU_FEATURES else 2


def _from_halves(v: Vectors, bits: Any) -> Any:
    """It needs no float16 instructions, and forms no denormal float32, which would be slow."""
    builder, floats = v.builder, ir.VectorType(ir.FloatType(), v.lanes)
    bits = builder.sext(bits, ir.VectorType(_I32, v.lanes))
    size = builder.and_(bits, v.splat(_I32(0x7FFF)))
    bias = builder.select(
        builder.icmp_signed("<", size, v.splat(_I32(0x7C00))),
        v.splat(_I32(112 << 23)),
        v.splat(_I32(224 << 23)),
    )
    normal = builder.add(builder.shl(size, v.splat(_I32(13))), bias)
    small = builder.fmul(builder.sitofp(size, floats), v.splat(ir.FloatType()(2.0**-24)))
    is_small = builder.icmp_signed("<", size, v.splat(_I32(0x400)))
    value = builder.select(is_small, builder.bitcast(small, bits.type), normal)
    value = builder.bitcast(builder.or_(value, builder.and_(bits, v.splat(_I32(-(2**31))))), floats)
    return value if floats == v.type else builder.fpext(value, v.type)


def _values_at(v: Vectors, stored: int, row: Any) -> Any:
    start = v.builder.add(row, _I64(SCALE_BYTES * (stored == BYTES)))
    return v.builder.inttoptr(start, (v.element, _I16, _I8)[stored].as_pointer())


def _load(v: Vectors, stored: int, p: Any, mask: Any) -> Any:
    """A vector of a row's values. Those of an int8 row come without their scale."""
    if stored == FLOATS:
        return v.load(p, mask)
    builder, kind = v.builder, ir.VectorType(p.type.pointee, v.lanes)
    p = builder.bitcast(p, kind.as_pointer())
    name = f"llvm.masked.load.v{v.lanes}{kind.element.intrinsic_name}.p0"
    raw = (
        builder.load(p, align=1)
        if mask is None
        else call_c(builder, name, kind, p, _I32(1), mask, kind(None))
    )
    return builder.sitofp(raw, v.type) if stored == BYTES else _from_halves(v, raw)


def _row(v: Vectors, stored: int, starts: Any, first: Any, offset: int) -> Any:
    return _values_at(v, stored, v.builder.load(v.at(starts, first, offset)))


def _prefetch(v: Vectors, p: Any) -> None:
    line = v.builder.bitcast(p, cgutils.voidptr_t)
    call_c(v.builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(_LOCALITY), _I32(1))


def _add_terms(
    v: Vectors, stored: int, totals: Any, query: Any, row: Any, later: Any, column: Any, mask: Any
) -> None:
    _prefetch(v, v.at(later, column))
    x = _load(v, stored, v.at(row, column), mask)
    v.add_products(totals, x, [v.load(v.at(query, column), mask), x])


def _products(
    v: Vectors,
    stored: int,
    products: Any,
    squares: Any,
    query: Any,
    starts: Any,
    lead: Any,
    count: Any,
    dim: Any,
) -> None:
    """Each row's product with the query, and with itself. Both results need a vector of room to spare.

    `starts` has the rows' addresses. It goes on beyond `count` to fill the last tile, and for `lead` more.
    """
    builder, height = v.builder, v.lanes // 2
    with cgutils.for_range_slice(builder, _I64(0), count, _I64(height)) as (first, _):
        with_query, with_itself = v.accumulators(2, height)
        # Rows are read one after another. Taking turns between them would defeat the processor's reading ahead.
        for i, totals in enumerate(zip(with_query, with_itself, strict=True)):
            row, later = (_row(v, stored, starts, at, i) for at in (first, builder.add(first, lead)))
            each_vector(v, dim, functools.partial(_add_terms, v, stored, list(totals), query, row, later))
            _prefetch(v, v.at(later, dim, -1))  # A row seldom starts on a cache line.
        sums = v.zero
        for lane, total in enumerate(v.sums([builder.load(x) for x in (*with_query, *with_itself)])):
            sums = builder.insert_element(sums, total, _I32(lane))
        v.store(v.at(products, first), sums)
        v.store(v.at(squares, first), v.shuffle(sums, sums, list(range(height, height + v.lanes))))


def _widen(v: Vectors, stored: int, out: Any, row: Any, dim: Any) -> None:
    builder, start = v.builder, _values_at(v, stored, row)

    def copy(column: Any, mask: Any) -> None:
        x = _load(v, stored, v.at(start, column), mask)
        if stored == BYTES:
            x = builder.fmul(x, v.splat(builder.load(builder.inttoptr(row, v.element.as_pointer()))))
        v.store(v.at(out, column), x, mask)

    each_vector(v, dim, copy)


def _any_type(emit: Any) -> Any:
    """An intrinsic that takes how the rows are stored as its last argument."""

    def switch(v: Vectors, *values: Any) -> None:
        for stored in (FLOATS, HALVES, BYTES) if v.element == ir.FloatType() else (FLOATS,):
            with v.builder.if_then(v.builder.icmp_signed("==", values[-1], _I64(stored))):
                emit(v, stored, *values[:-1])

    switch.__name__ = emit.__name__
    return vector_instruction(switch)


def _tile(
    v: Vectors, wide: int, panel: Any, thresholds: Any, passed: Any, slopes: Any, offsets: Any,
    starts: Any, first: Any, dim: Any,
) -> None:  # fmt: skip
    """Multiplies the rows from `first` on with a panel, which holds `wide` vectors of queries as its columns.

    Bit j of `passed[i]` is set unless `slope * product + offset` of row `first + i` is below query j's threshold.
    """
    builder = v.builder
    totals = v.accumulators(TILE_ROWS, wide)
    rows = [_row(v, FLOATS, starts, first, i) for i in range(TILE_ROWS)]
    with cgutils.for_range(builder, dim) as loop:
        line = v.at(panel, builder.mul(loop.index, _I64(wide * v.lanes)))
        queries = [v.load(v.at(line, j * v.lanes)) for j in range(wide)]
        for row, start in zip(totals, rows, strict=True):
            v.add_products(row, v.splat(builder.load(v.at(start, loop.index))), queries)
    for i, row in enumerate(totals):
        slope, offset = (v.splat(builder.load(v.at(each, first, i))) for each in (slopes, offsets))
        bits = _I64(0)
        for j, total in enumerate(row):
            bound = v.multiply_add(builder.load(total), slope, offset)
            flags = builder.fcmp_unordered(">=", bound, v.load(v.at(thresholds, j * v.lanes)))
            flags = builder.zext(builder.bitcast(flags, ir.IntType(v.lanes)), _I64)
            bits = builder.or_(bits, builder.shl(flags, _I64(j * v.lanes)))
        builder.store(bits, v.at(passed, i))


row_products, widen_row = _any_type(_products), _any_type(_widen)
narrow_tile, wide_tile = vector_instruction(_tile, 1), vector_instruction(_tile, WIDE)
