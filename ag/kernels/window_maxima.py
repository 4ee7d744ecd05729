"""Max pooling on vectors: a row of windows with one in each lane, or one window that is a whole plane.

As in PyTorch, the first of equal elements wins, but the last NaN.
"""

import math
from typing import Any

from llvmlite import ir

from ag.kernels.vectors import Vectors, vector_instruction
from ag.native.jit.numba_internals import cgutils

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _maxima(
    v: Vectors, stride: int, out: Any, places: Any, n: Any, image: Any, width: Any,
    top: Any, lines: Any, gap_down: Any, before: Any, taps: Any, gap: Any,
) -> None:  # fmt: skip
    """Window o of n covers `image[top + i * gap_down + column]`, where `column = o * stride - before + j * gap`.

    i is below `lines` and j below `taps`. Columns outside the width are left out, and never read.
    """
    b = v.builder

    def spread(index: Any) -> Any:
        return v.splat(b.trunc(index, _I32))

    def inside(column: Any, step: int = 1) -> Any:
        return b.icmp_unsigned("<", b.add(spread(column), v.counting(step)), spread(width))

    with cgutils.for_range_slice(b, _I64(0), n, _I64(v.lanes)) as (first, _):
        best = cgutils.alloca_once_value(b, v.splat(v.element(-math.inf)))
        place = cgutils.alloca_once_value(b, v.splat(_I32(-1)))
        left = b.sub(b.mul(first, _I64(stride)), before)
        with cgutils.for_range(b, lines) as i, cgutils.for_range(b, taps) as j:
            column = b.add(left, b.mul(j.index, gap))
            here = b.add(b.add(top, b.mul(i.index, gap_down)), column)
            x = v.load(v.at(image, here), inside(column))
            if stride > 1:
                x = v.shuffle(x, x, [k * stride % v.lanes for k in range(v.lanes)])
            # Each further vector fills some more lanes.
            for start in range(v.lanes, stride * v.lanes, v.lanes):
                more = v.load(v.at(image, here, start), inside(b.add(column, _I64(start))))
                lanes = [k if k * stride < start else v.lanes + k * stride % v.lanes for k in range(v.lanes)]
                x = v.shuffle(x, more, lanes)
            wins = b.or_(b.fcmp_ordered(">", x, b.load(best)), b.fcmp_unordered("uno", x, x))
            wins = b.or_(wins, b.icmp_signed("<", b.load(place), v.splat(_I32(0))))
            wins = b.and_(wins, inside(column, stride))
            b.store(b.select(wins, x, b.load(best)), best)
            b.store(b.select(wins, b.add(spread(here), v.counting(stride)), b.load(place)), place)
        v.store_first(
            b.sub(n, first), [(v.at(out, first), b.load(best)), (v.at(places, first), b.load(place))]
        )


def _plane_maximum(v: Vectors, out: Any, place: Any, x: Any, n: Any) -> None:
    b = v.builder

    def better(one: list[Any], other: list[Any]) -> list[Any]:
        (p, i), (q, j) = one, other
        is_first = b.icmp_signed("<", i, j)
        wins = b.or_(b.fcmp_ordered(">", p, q), b.and_(b.fcmp_ordered("==", p, q), is_first))
        is_last_nan = b.or_(b.fcmp_ordered("ord", q, q), b.not_(is_first))
        wins = b.select(b.fcmp_unordered("uno", p, p), is_last_nan, wins)
        return [b.select(wins, p, q), b.select(wins, i, j)]

    # Every lane starts with the first element, so that none is empty.
    kept = [cgutils.alloca_once_value(b, v.splat(start)) for start in (b.load(x), _I32(0))]
    with cgutils.for_range_slice(b, _I64(0), n, _I64(v.lanes)) as (first, _):
        mask, old = v.first(b.sub(n, first)), [b.load(each) for each in kept]
        new = v.load(v.at(x, first), mask)
        wins = b.and_(mask, b.or_(b.fcmp_ordered(">", new, old[0]), b.fcmp_unordered("uno", new, new)))
        b.store(b.select(wins, new, old[0]), kept[0])
        b.store(b.select(wins, b.add(v.splat(b.trunc(first, _I32)), v.counting()), old[1]), kept[1])
    best = [b.load(each) for each in kept]
    while (half := best[0].type.count // 2) > 0:
        best = better(*([v.shuffle(y, y, list(range(i, i + half))) for y in best] for i in (0, half)))
    for target, y in zip((out, place), best, strict=True):
        b.store(b.extract_element(y, _I32(0)), target)


plane_maximum = vector_instruction(_plane_maximum)  # (out, place, x, n)


def maxima_by(stride: int) -> Any:
    return vector_instruction(_maxima, stride)
