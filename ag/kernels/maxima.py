"""Finds the largest or the smallest of a run of numbers, and its position."""

from math import inf
from typing import Any

import numpy as np

from ag.kernels.linalg import copy, fill
from ag.kernels.vectors import Vectors, each_vector
from ag.native.jit.intrinsics import Pointer, instruction
from ag.native.jit.numba_internals import cgutils

_RUN = 2048  # So many elements stay in the first cache between two passes.


@instruction(lambda x, n, sign: x.dtype)
def largest_of(builder: Any, x: Any, n: Any, sign: Any) -> Any:
    """`largest_of(x, n, sign)` is the largest of `sign * x[j]`. A NaN counts as infinity."""
    v = Vectors(builder, x)
    lowest, highest = v.splat(v.element(-inf)), v.splat(v.element(inf))
    largest = cgutils.alloca_once_value(builder, lowest)

    def better(comparison: str, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)

    def emit(start: Any, mask: Any) -> None:
        values = better("<", builder.fmul(v.load(v.at(x, start), mask), v.splat(sign)), highest)
        values = values if mask is None else builder.select(mask, values, lowest)
        builder.store(better(">", values, builder.load(largest)), largest)

    each_vector(v, n, emit)
    return v.fold(builder.load(largest), lambda a, b: better(">", a, b))


def _beats(value: Any, best: Any, largest: int) -> bool:
    """NaN beats every number."""
    return (not (value <= best if largest else value >= best)) & (best == best)


def _position_in(x: Pointer, n: int, largest: int) -> int:
    at, best = 0, x[0]
    for j in range(1, n):
        wins = _beats(x[j], best, largest)
        at, best = j if wins else at, x[j] if wins else best
    return at


def position(out: Pointer, x: Pointer, rows: int, n: int, largest: int) -> None:
    for row in range(rows):
        out[row] = _position_in(x + row * n, n, largest)


def position_by_value(out: Pointer, x: Pointer, rows: int, n: int, largest: int) -> None:
    """For long rows of floats. It finds the best run by its extreme, and then that in the run, both with vectors."""
    sign = 1.0 if largest else -1.0
    for row in range(rows):
        values, start, best = x + row * n, 0, -inf
        for first in range(0, n, _RUN):
            found = largest_of(values + first, min(_RUN, n - first), sign)
            if found > best:
                start, best = first, found
        at = np.int32(_RUN)
        for j in range(min(_RUN, n - start)):
            at = min(at, np.int32(j if sign * values[start + j] == best else _RUN))
        out[row] = start + at if best < inf else _position_in(values, n, largest)


def column_positions(
    out: Pointer, x: Pointer, best: Pointer, rows: int, n: int, width: int, largest: int
) -> None:
    for block in range(rows):
        values, at = x + block * n * width, out + block * width
        copy(best, values, width)
        fill(at, 0, width)
        for j in range(1, n):
            for i in range(width):
                value = values[j * width + i]
                at[i] = max(at[i], j * _beats(value, best[i], largest))
                extreme = max(best[i], value) if largest else min(best[i], value)
                best[i] = value if value != value else extreme
