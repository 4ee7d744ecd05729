"""Copies through strides. Every operator that only rearranges elements plans one of these."""

import math
from collections.abc import Sequence

from ag.core.broadcast import OuterAxes, inlined_if_narrow, is_repeated, locate, take_innermost, walk
from ag.core.definition import ITEMS, Definition
from ag.kernels.linalg import add_to, copy, copy_run, fill
from ag.kernels.rows import add_row, copy_row
from ag.kernels.summation import add_scattered, carry, finish, sum_of
from ag.kernels.vectors import TILE, transpose_tile
from ag.native.jit.intrinsics import Pointer
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.runtime.plan import Inlined, Kernel, Result
from ag.runtime.spec import Shape, Spec
from ag.runtime.view import View
from ag.symbolic.numbers import example

_BAND = 16  # A transposition goes in strips of so many rows, to use whole cache lines.
_BAND_BACK = 64  # On the way back it is the writes that jump, and those need longer runs.


def _tiled(rows: int, stride: int, n: int) -> tuple[int, int]:
    """How many of the rows and columns of a transposition lie in whole tiles."""
    return (rows & -TILE, n & -TILE) if stride == 1 else (0, 0)


def _read_rows(
    first: int, stop: int, out: Pointer, x: Pointer, outer: OuterAxes, m: int, stride: int, n: int, step: int
) -> None:
    """Rows are counted through all blocks."""
    while first < stop:
        block, i = first // m, first % m
        source, target = x + (locate(outer, 0, block) + i * stride), out + first * n
        rows = min(m - i, stop - first, _BAND)
        first += rows
        tall, wide = _tiled(rows, stride, n if step != 1 else 0)
        for j in range(0, wide, TILE):
            for i in range(0, tall, TILE):
                transpose_tile(target + (i * n + j), n, source + (i + j * step), step, False)
        for i in range(rows):
            run, row = target + i * n, source + i * stride
            if step == 1:
                copy_run(run, row, n)
            elif step == -1:  # With a known step the loop is vectorised.
                for j in range(n):
                    run[j] = row[-j]
            elif step == 0:
                fill(run, row[0], n)
            else:
                for j in range(wide if i < tall else 0, n):
                    run[j] = row[j * step]


def _read(
    out: Pointer, x: Pointer,
    start: int, blocks: int, outer: OuterAxes, m: int, stride: int, n: int, step: int, grain: int,
) -> None:  # fmt: skip
    parallel_for(blocks * m, grain, _read_rows, out, x + start, outer, m, stride, n, step)


def _return_rows(
    first: int, stop: int, d_out: Pointer, d_x: Pointer, sets: bool, outer: OuterAxes, m: int, stride: int, n: int,
    step: int,
) -> None:  # fmt: skip
    while first < stop:
        block, i = first // m, first % m
        target, source = d_x + (locate(outer, 0, block) + i * stride), d_out + first * n
        rows = min(m - i, stop - first, _BAND_BACK)
        first += rows
        tall, wide = _tiled(rows, stride, n if step != 1 else 0)
        for j in range(0, wide, TILE):
            for i in range(0, tall, TILE):
                transpose_tile(target + (i + j * step), step, source + (i * n + j), n, not sets)
        for i in range(rows):
            row, run = target + i * stride, source + i * n
            if step == 1 and sets:
                copy_row(row, run, n)
            elif step == 1:
                add_row(row, 1.0, run, n)
            elif step == -1:
                for j in range(n):
                    row[-j] = run[j] if sets else row[-j] + run[j]
            else:
                for j in range(wide if i < tall else 0, n):
                    row[j * step] = run[j] if sets else row[j * step] + run[j]


def _add_back(
    d_out: Pointer, d_x: Pointer,
    start: int, blocks: int, outer: OuterAxes, m: int, stride: int, n: int, step: int, grain: int,
) -> None:  # fmt: skip
    parallel_for(blocks * m, grain, _return_rows, d_out, d_x + start, False, outer, m, stride, n, step)


def _put_back(
    d_out: Pointer, d_x: Pointer, unset_x: int,
    start: int, blocks: int, outer: OuterAxes, m: int, stride: int, n: int, step: int, grain: int,
) -> None:  # fmt: skip
    """`_add_back` for a view of every element."""
    parallel_for(blocks * m, grain, _return_rows, d_out, d_x + start, unset_x != 0, outer, m, stride, n, step)


def _add_back_repeated(
    d_out: Pointer, d_x: Pointer,
    start: int, blocks: int, outer: OuterAxes, m: int, stride: int, n: int, step: int,
) -> None:  # fmt: skip
    """`_add_back` for elements that were copied many times. Only transpositions have other steps than 0 and 1."""
    totals = 0
    for block in range(blocks):
        first = d_x + (start + locate(outer, 0, block))
        for i in range(m):
            row = block * m + i
            if step:
                add_to(first + i * stride, d_out + row * n, n)
            else:
                first[i * stride] += sum_of(n, d_out + row * n)
            totals = carry(totals, row, first + i * stride, n if step else 1)
    finish(totals)


def _read_narrow(
    out: Pointer,
    x: Pointer,
    start: int,
    blocks: int,
    outer: OuterAxes,
    m: int,
    stride: int,
    n: int,
    step: int,
) -> None:
    for block in range(blocks):
        source, target = x + (start + locate(outer, 0, block)), out + block * m * n
        for i in range(m):
            for j in range(n):
                target[i * n + j] = source[i * stride + j * step]


def _add_back_narrow(
    d_out: Pointer,
    d_x: Pointer,
    start: int,
    blocks: int,
    outer: OuterAxes,
    m: int,
    stride: int,
    n: int,
    step: int,
) -> None:
    """It goes by columns, which may overlap in `d_x`, and in bands that stay in the cache."""
    for block in range(blocks):
        target, source = d_x + (start + locate(outer, 0, block)), d_out + block * m * n
        for first in range(0, m, 512):
            if step == 0:
                for i in range(first, min(first + 512, m)):
                    for j in range(n):
                        target[i * stride] += source[i * n + j]
                continue
            for j in range(n):
                for i in range(first, min(first + 512, m)):
                    target[i * stride + j * step] += source[i * n + j]


def strided(
    x: Spec, sizes: Sequence[int], strides: Sequence[int], start: int = 0, shape: Sequence[int] | None = None
) -> Result:
    """Plans a copy of what `sizes`, `strides` and `start` select. It has `shape`, or else `sizes`."""
    rows, n, (step,), outer = walk(tuple(sizes), [strides])
    m, stride, outer = take_innermost(outer)  # The kernels take the two innermost axes as one block.
    view = View(tuple(sizes), tuple(strides), start)
    kernels: tuple[Kernel, Kernel] = _read, _put_back if view.covers(x.size) else _add_back
    # Parts of a view that repeats elements would add to the same gradients. Otherwise any grain is right.
    grain = (
        max(rows_per_part(example(n)), 1 if step == 1 else _BAND_BACK) if view.is_disjoint else max(rows, 1)
    )
    if step in (0, 1) and is_repeated(sizes, strides):
        kernels = _read, _add_back_repeated
    elif type(n := inlined_if_narrow(rows, n)) is Inlined:
        kernels, stride = (_read_narrow, _add_back_narrow), Inlined(1) if stride == 1 else stride
    return Result(
        sizes if shape is None else shape,
        x.dtype,
        kernels=kernels,
        view=view,
        start=start,
        blocks=rows // m if rows else 0,
        outer=outer,
        m=m,
        stride=stride,
        n=n,
        step=step,
        grain=grain,
    )


def reshaped(x: Spec, shape: Sequence[int]) -> Result:
    assert math.prod(shape) == x.size
    return strided(x, [x.size], [1], shape=shape)


def _plan_rearrange(x: Spec, *, view: View, shape: Shape) -> Result:
    return strided(x, *view, shape)


Definition("rearrange", _plan_rearrange, x=ITEMS)  # Only a compiler pass uses it, for a chain of such copies.


def _pick(
    out: Pointer, x: Pointer, offsets: Pointer,
    start: int, rows: int, outer: OuterAxes, n: int, step: int, hop: int,
) -> None:  # fmt: skip
    for row in range(rows):
        source, at, run = x + (start + locate(outer, 0, row)), offsets + locate(outer, 1, row), out + row * n
        if step == 1 and hop == 0:
            copy(run, source + at[0], n)
        elif step == 0 and hop == 1:
            for i in range(n):
                run[i] = source[at[i]]
        else:
            for i in range(n):
                run[i] = source[i * step + at[i * hop]]


def _add_to_picked(
    d_out: Pointer, d_x: Pointer, offsets: Pointer,
    start: int, rows: int, outer: OuterAxes, n: int, step: int, hop: int, repeated: int,
) -> None:  # fmt: skip
    totals = 0
    for row in range(rows):
        target, at = d_x + (start + locate(outer, 0, row)), offsets + locate(outer, 1, row)
        run = d_out + row * n
        if step == 1 and hop == 0:
            add_to(target + at[0], run, n)
            if repeated:
                totals = carry(totals, row, target + at[0], n)
        elif step == 0 and hop == 1 and repeated:
            totals = add_scattered(totals, row * n, target, at, run, n)
        else:
            for i in range(n):
                place = target + (i * step + at[i * hop])
                place[0] += run[i]
                if repeated:
                    totals = carry(totals, row * n + i, place, 1)
    finish(totals)


def picked(
    x: Spec, sizes: Sequence[int], strides: Sequence[int], hops: Sequence[int], start: int = 0
) -> Result:
    """Like `strided`, with each element moved on by the operand `offsets`, whose strides are `hops`.

    The kernels trust the offsets, so they must come from an operator that has checked them.
    """
    rows, n, (step, hop), outer = walk(tuple(sizes), [strides, hops])
    kernels, repeated = (_pick, _add_to_picked), is_repeated(sizes, strides)
    return Result(
        sizes, x.dtype, kernels=kernels, start=start, rows=rows, outer=outer, n=n, step=step, hop=hop,
        repeated=repeated,
    )  # fmt: skip
