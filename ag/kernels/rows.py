"""Routines for short rows, such as embeddings. A compiler's loop spends longer on choosing a path than on the row."""

from typing import Any

from llvmlite import ir

from ag.kernels.vectors import BYTES, Vectors, each_vector, vector_instruction
from ag.native.jit.intrinsics import instruction


def _add_row(v: Vectors, target: Any, scale: Any, source: Any, n: Any) -> None:
    def emit(start: Any, mask: Any) -> None:
        total = v.multiply_add(
            v.splat(scale), v.load(v.at(source, start), mask), v.load(v.at(target, start), mask)
        )
        v.store(v.at(target, start), total, mask)

    each_vector(v, n, emit)


def _add_four_rows(v: Vectors, target: Any, *values: Any) -> None:
    """It adds them in order, and spares three of the sum's round trips through memory."""
    *sources, n = values

    def emit(start: Any, mask: Any) -> None:
        total = v.load(v.at(target, start), mask)
        for source in sources:
            total = v.builder.fadd(total, v.load(v.at(source, start), mask))
        v.store(v.at(target, start), total, mask)

    each_vector(v, n, emit)


def _start_or_add_row(v: Vectors, target: Any, is_first: Any, scale: Any, source: Any, n: Any) -> None:
    """A first term takes the target for zeros, whatever it holds. Nothing branches on that."""
    kept = v.splat(v.builder.sext(v.builder.not_(is_first), ir.IntType(8 * BYTES // v.lanes)))

    def emit(start: Any, mask: Any) -> None:
        bits = v.builder.bitcast(v.load(v.at(target, start), mask), kept.type)
        before = v.builder.bitcast(v.builder.and_(bits, kept), v.type)
        total = v.multiply_add(v.splat(scale), v.load(v.at(source, start), mask), before)
        v.store(v.at(target, start), total, mask)

    each_vector(v, n, emit)


def _copy_row(v: Vectors, target: Any, source: Any, n: Any) -> None:
    each_vector(
        v, n, lambda start, mask: v.store(v.at(target, start), v.load(v.at(source, start), mask), mask)
    )


@instruction(lambda x, n: x.dtype)
def sum_row(builder: Any, x: Any, n: Any) -> Any:
    """For an n of up to `summation.RUN`."""
    v = Vectors(builder, x)
    ((total,),) = v.accumulators(1, 1)

    def emit(start: Any, mask: Any) -> None:
        builder.store(builder.fadd(builder.load(total), v.load(v.at(x, start), mask)), total)

    each_vector(v, n, emit)
    return v.total(builder.load(total))


def _fill_row(v: Vectors, target: Any, value: Any, n: Any) -> None:
    each_vector(v, n, lambda start, mask: v.store(v.at(target, start), v.splat(value), mask))


fill_row = vector_instruction(_fill_row)  # (target, value, n)
add_row = vector_instruction(_add_row)  # (target, scale, source, n)
add_four_rows = vector_instruction(_add_four_rows)  # (target, four sources, n)
start_or_add_row = vector_instruction(_start_or_add_row)  # (target, is_first, scale, source, n)
copy_row = vector_instruction(_copy_row)  # (target, source, n)
