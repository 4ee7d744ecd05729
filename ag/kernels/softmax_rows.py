"""The steps of a softmax before and after `exp`, for rows of a few vectors."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ag.kernels.summation import RUN
from ag.kernels.vectors import Vectors, vector_instruction
from ag.native.numba_internals import cgutils

_I64 = ir.IntType(64)


def _each(v: Vectors, n: Any, visit: Callable[[Any, Any], None]) -> None:
    """Calls `visit(start, mask)` for the whole vectors of a row, without a mask, and then for the rest."""
    whole = v.builder.and_(n, _I64(-v.lanes))
    with cgutils.for_range_slice(v.builder, _I64(0), whole, _I64(v.lanes)) as (j, _):
        visit(j, None)
    with v.builder.if_then(v.builder.icmp_signed("<", whole, n)):
        visit(whole, v.first(v.builder.sub(n, whole)))


def _fold(v: Vectors, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """All lanes combined, in every lane."""
    for bit in range(v.lanes.bit_length() - 1):
        x = combine(x, v.shuffle(x, x, [lane ^ 1 << bit for lane in range(v.lanes)]))
    return x


def _lower(v: Vectors, masked: int, row: Any, n: Any, scale: Any, *added: Any) -> None:
    b, lowest = v.builder, v.splat(v.element(-math.inf))
    largest = cgutils.alloca_once_value(b, lowest)

    def larger(x: Any, y: Any) -> Any:  # A NaN is passed over here, and spreads through the sum.
        return b.select(b.fcmp_ordered(">", x, y), x, y)

    def scores(j: Any, mask: Any) -> Any:
        x = b.fmul(v.load(v.at(row, j), mask), v.splat(scale))
        return b.fadd(x, v.load(v.at(*added, j), mask)) if masked else x

    def compare(j: Any, mask: Any) -> None:
        x = scores(j, mask) if mask is None else b.select(mask, scores(j, mask), lowest)
        b.store(larger(x, b.load(largest)), largest)

    _each(v, n, compare)
    top = _fold(v, b.load(largest), larger)
    top = b.select(b.fcmp_ordered("==", top, lowest), v.zero, top)
    _each(v, n, lambda j, mask: v.store(v.at(row, j), b.fsub(scores(j, mask), top), mask))


def _normalize(v: Vectors, row: Any, n: Any) -> None:
    b, double = v.builder, ir.DoubleType()
    whole = cgutils.alloca_once_value(b, double(0.0))
    with cgutils.for_range_slice(b, _I64(0), n, _I64(RUN)) as (first, _):
        lanes, run, rest = cgutils.alloca_once_value(b, v.zero), v.at(row, first), b.sub(n, first)
        length = b.select(b.icmp_signed("<", rest, _I64(RUN)), rest, _I64(RUN))
        _each(v, length, lambda j, mask: b.store(b.fadd(b.load(lanes), v.load(v.at(run, j), mask)), lanes))
        partial = b.extract_element(_fold(v, b.load(lanes), b.fadd), _I64(0))
        b.store(b.fadd(b.load(whole), b.fpext(partial, double)), whole)
    total = b.fptrunc(b.load(whole), v.element)
    zero = v.element(0.0)
    inverse = v.splat(b.select(b.fcmp_ordered("==", total, zero), zero, b.fdiv(v.element(1.0), total)))
    _each(v, n, lambda j, mask: v.store(v.at(row, j), b.fmul(v.load(v.at(row, j), mask), inverse), mask))


# (row, n, scale[, added]): scales a row, adds a mask, and subtracts the maximum unless that is -inf.
lower, lower_masked = (vector_instruction(_lower, masked) for masked in (0, 1))
normalize = vector_instruction(_normalize)  # (row, n): divides a row by its sum, unless that is 0.
