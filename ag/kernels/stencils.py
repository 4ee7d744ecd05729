"""Weighted sums of shifted copies of a plane, for several planes at once: the inner loops of a depthwise convolution.

A plane is one flat run, so a vector may span several rows, and narrow images fill it too. Each tap reads the run at
an offset, and a mask leaves out the lanes that would cross an edge. The planes of a block share that mask.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from ag.kernels.gemm_tiles import clamped_rows, fetch_into_cache
from ag.kernels.vectors import REGISTERS, Vectors, each_vector, vector_instruction
from ag.native.jit.numba_internals import cgutils
from ag.native.jit.struct_types import emit_field, emit_item
from ag.native.structs import Struct

_I32, _I64 = ir.IntType(32), ir.IntType(64)

PLANES = REGISTERS // 4  # In a block.
LONGEST = 1 << 26  # Of a plane. The masks come from arithmetic on 32 bits.


class Tap(Struct):
    """It applies to the places of the target that lie in both ranges."""

    number: int  # In the filter.
    offset: int  # From a place in the target to the one that it reads.
    first_column: int
    columns: int
    first_place: int
    places: int


class _Stencil(NamedTuple):
    """Sets the places from `start` to `stop` in `count` planes of the target, or adds to them. It may be null.

    `weights` has a row of `PLANES` for each tap of the filter, after one for the bias. `sums` has a vector for each of
    those weights, which gathers the products of what the tap reads with `other`. That is laid out like the target.
    """

    weights: Any
    sums: Any
    target: Any
    add: Any
    other: Any
    target_stride: Any
    target_ahead: Any  # Meanwhile the elements so far ahead are fetched.
    source: Any
    source_stride: Any
    source_ahead: Any
    count: Any
    start: Any
    stop: Any
    width: Any
    taps: Any
    tap_count: Any


def _slide(v: Vectors, with_sums: int, *values: Any) -> None:
    """Takes the fields of a `_Stencil`."""
    b, x = v.builder, _Stencil(*values)
    sources = clamped_rows(v, x.source, x.source_stride, x.count, PLANES)
    targets, others = (clamped_rows(v, p, x.target_stride, x.count, PLANES) for p in (x.target, x.other))

    def each_lane(n: Any) -> Any:
        return v.splat(b.trunc(n, _I32))

    def is_within(indices: Any, first: Any, count: Any) -> Any:
        return b.icmp_unsigned("<", b.sub(indices, each_lane(first)), each_lane(count))

    def wrapped(columns: Any, rows: int) -> Any:
        less = b.sub(columns, each_lane(b.mul(x.width, _I64(rows))))
        return b.select(b.icmp_unsigned("<", less, columns), less, columns)

    columns = b.add(v.counting(), each_lane(b.urem(x.start, x.width)))
    for power in reversed(range(v.lanes.bit_length())):
        columns = wrapped(columns, 1 << power)
    following, step = cgutils.alloca_once_value(b, columns), each_lane(b.urem(_I64(v.lanes), x.width))

    with cgutils.for_range_slice(b, x.start, x.stop, _I64(v.lanes)) as (q, _):
        columns, places = b.load(following), b.add(v.counting(), each_lane(q))
        live = v.first(b.sub(x.stop, q))
        b.store(wrapped(b.add(columns, step), 1), following)
        for source, target, other in zip(sources, targets, others, strict=True):
            fetch_into_cache(v, v.at(source, b.add(q, x.source_ahead)), 2)
            for plane in (target, other) if with_sums else (target,):
                fetch_into_cache(v, v.at(plane, b.add(q, x.target_ahead)), 2)
        totals = [cgutils.alloca_once_value(b, v.splat(b.load(v.at(x.weights, i)))) for i in range(PLANES)]
        factors = [v.load(v.at(other, q), live) for other in others if with_sums]

        with cgutils.for_range(b, x.tap_count) as loop:
            entry = emit_item(b, Tap, x.taps, loop.index)
            tap = Tap.values(**{name: b.load(emit_field(b, Tap, entry, name)) for name in Tap.FIELDS})
            mask = b.and_(
                is_within(columns, tap.first_column, tap.columns),
                is_within(places, tap.first_place, tap.places),
            )
            row = b.mul(tap.number, _I64(PLANES))
            read = [v.load(v.at(source, b.add(q, tap.offset)), mask) for source in sources]
            for i, total in enumerate(totals):
                v.add_products([total], v.splat(b.load(v.at(x.weights, row, PLANES + i))), [read[i]])
            for i, factor in enumerate(factors):
                cell = v.at(x.sums, b.mul(row, _I64(v.lanes)), i * v.lanes)
                # To choose between the old sum and the new would become a masked store, which is slow on AMD.
                v.store(cell, v.multiply_add(read[i], b.select(mask, factor, v.zero), v.load(cell)))

        with b.if_then(cgutils.is_not_null(b, x.target)):
            # A short block repeats its last plane, so all are read before any is written.
            with b.if_then(b.icmp_signed("!=", x.add, _I64(0))):
                for total, target in zip(totals, targets, strict=True):
                    b.store(b.fadd(b.load(total), v.load(v.at(target, q), live)), total)
            results = [
                (v.at(target, q), b.load(total)) for total, target in zip(totals, targets, strict=True)
            ]
            v.store_first(b.sub(x.stop, q), results)


def _halves(v: Vectors, row: Any, n: Any, start: Any) -> list[tuple[Any, Any]]:
    """The two vectors of a row of n that hold the pairs from `start` on, with what is left of it at each."""
    b = v.builder
    places = (b.add(b.add(start, start), _I64(half)) for half in (0, v.lanes))
    return [(v.at(row, place), b.sub(n, place)) for place in places]


def _split_row(v: Vectors, even: Any, odd: Any, row: Any, n: Any, ahead: Any) -> None:
    """Both results get `ceil(n / 2)` elements."""

    def emit(start: Any, mask: Any) -> None:
        halves = _halves(v, row, n, start)
        low, high = (v.load(half, v.first(left)) for half, left in halves)
        for parity, target in enumerate((even, odd)):
            fetch_into_cache(v, v.at(halves[parity][0], ahead), 2)
            v.store(v.at(target, start), v.shuffle(low, high, list(range(parity, 2 * v.lanes, 2))), mask)

    each_vector(v, v.builder.lshr(v.builder.add(n, _I64(1)), _I64(1)), emit)


def _merge_row(v: Vectors, even: Any, odd: Any, row: Any, n: Any, ahead: Any, add: Any) -> None:
    b = v.builder

    def emit(start: Any, mask: Any) -> None:
        evens, odds = (v.load(v.at(source, start), mask) for source in (even, odd))
        for first, (target, left) in zip((0, v.lanes // 2), _halves(v, row, n, start), strict=True):
            fetch_into_cache(v, v.at(target, ahead), 2)
            merged = v.shuffle(evens, odds, [first + i // 2 + i % 2 * v.lanes for i in range(v.lanes)])
            with b.if_else(b.icmp_signed("!=", add, _I64(0))) as (adding, setting):
                with adding:
                    v.store_first(left, [(target, b.fadd(merged, v.load(target, v.first(left))))])
                with setting:
                    v.store_first(left, [(target, merged)])

    each_vector(v, b.lshr(b.add(n, _I64(1)), _I64(1)), emit)


slide, slide_and_sum = vector_instruction(_slide, 0), vector_instruction(_slide, 1)
split_row, merge_row = vector_instruction(_split_row), vector_instruction(_merge_row)
