"""The steps of a softmax before and after `exp`, for rows of a few vectors."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ag.kernels.vectors import Vectors, each_vector, vector_instruction
from ag.native.jit.numba_internals import cgutils

_I64 = ir.IntType(64)


def _fold(v: Vectors, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """All lanes combined, in every lane."""
    for bit in range(v.lanes.bit_length() - 1):
        x = combine(x, v.shuffle(x, x, [lane ^ 1 << bit for lane in range(v.lanes)]))
    return x


def _each_score(v: Vectors, row: Any, n: Any, scale: Any, added: Any, visit: Callable[..., None]) -> None:
    """Calls `visit(start, mask, scores)` for the vectors of `row * scale + added`. `added` may be null."""
    b = v.builder

    def scaled(j: Any, mask: Any) -> Any:
        return b.fmul(v.load(v.at(row, j), mask), v.splat(scale))

    with b.if_else(cgutils.is_null(b, added)) as (plain, masked):
        with plain:
            each_vector(v, n, lambda j, mask: visit(j, mask, scaled(j, mask)))
        with masked:
            each_vector(
                v, n, lambda j, mask: visit(j, mask, b.fadd(scaled(j, mask), v.load(v.at(added, j), mask)))
            )


def _raise_maximum(v: Vectors, maximum: Any, row: Any, n: Any, scale: Any, added: Any) -> None:
    b, lowest = v.builder, v.splat(v.element(-math.inf))
    largest = cgutils.alloca_once_value(b, v.splat(b.load(maximum)))

    def larger(x: Any, y: Any) -> Any:  # A NaN is passed over here, and spreads through the sum.
        return b.select(b.fcmp_ordered(">", x, y), x, y)

    def compare(j: Any, mask: Any, x: Any) -> None:
        b.store(larger(x if mask is None else b.select(mask, x, lowest), b.load(largest)), largest)

    _each_score(v, row, n, scale, added, compare)
    b.store(b.extract_element(_fold(v, b.load(largest), larger), _I64(0)), maximum)


def _lower(v: Vectors, maximum: Any, row: Any, n: Any, scale: Any, added: Any) -> None:
    b, top, lowest = v.builder, v.splat(v.builder.load(maximum)), v.splat(v.element(-math.inf))
    top = b.select(b.fcmp_ordered("==", top, lowest), v.zero, top)

    def replace(j: Any, mask: Any, x: Any) -> None:
        v.store(v.at(row, j), b.fsub(x, top) if mask is None else b.select(mask, b.fsub(x, top), lowest))

    _each_score(v, row, n, scale, added, replace)


def _add_sum(v: Vectors, total: Any, row: Any, n: Any) -> None:
    b, lanes = v.builder, cgutils.alloca_once_value(v.builder, v.zero)
    each_vector(v, n, lambda j, mask: b.store(b.fadd(b.load(lanes), v.load(v.at(row, j), mask)), lanes))
    b.store(b.fadd(b.load(total), b.extract_element(_fold(v, b.load(lanes), b.fadd), _I64(0))), total)


def _rescale(v: Vectors, row: Any, n: Any, factor: Any) -> None:
    b, factor = v.builder, v.splat(factor)
    each_vector(v, n, lambda j, mask: v.store(v.at(row, j), b.fmul(v.load(v.at(row, j), mask), factor), mask))


# Both take (maximum, row, n, scale, added), where `maximum` points to one float. The first raises that to the
# largest score. The second replaces the row by its scores less the maximum, unless that is -inf, and fills up its
# last vector with -inf.
raise_maximum, lower = vector_instruction(_raise_maximum), vector_instruction(_lower)
add_sum = vector_instruction(_add_sum)  # (total, row, n): adds the row's sum to one float.
rescale = vector_instruction(_rescale)  # (row, n, factor)
