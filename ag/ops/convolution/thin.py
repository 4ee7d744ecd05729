"""Convolution with positions in the lanes of a vector, for groups with too few channels to fill a tile.

A few images at a time are staged in a buffer, padded and laid end to end, so that each tap of the filter reads
one flat run of it. A stride s splits an axis into s planes, within which it is 1. The results come out with the
same row pitch, and the few columns between rows are dropped.

"Wide" and "narrow" are as in `layout.py`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.gemm_tiles import WIDTH
from ag.kernels.rows import add_row, copy_row, fill_row
from ag.kernels.summation import carry, finish
from ag.kernels.tiles import BLOCK, Offsets, offset_table, product, product_gradient
from ag.kernels.vectors import BYTES
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, Words, address_of, pointer, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES
from ag.native.structs import Array, Struct
from ag.native.threads.cores import usable_cores
from ag.native.threads.parallel import parallel_for
from ag.native.threads.pool import get_num_threads, spare_cores
from ag.ops.convolution.kernels import add_bias_gradient
from ag.ops.convolution.layout import PART, Axis
from ag.runtime.plan import Scratch
from ag.symbolic.numbers import is_symbolic

_DEPTH = 512  # The terms that a tile sums before it adds them to the result, so that long filters keep their precision.
_MOST_PARTS = 16
_POSITIONS = 1024  # Of one channel in a buffer. Enough images are staged together to fill about that many.


class _Plane(Struct):
    """The part of a plane that holds data."""

    staged_start: int
    start: int  # In the image.
    rows: int
    columns: int
    term_count: int  # On the wide side, of the product that computes this plane.


class _Side(Struct):
    channels: int  # Of a group.
    area: int
    row_step: int  # In the image, from one row of a plane to the next.
    step: int  # Likewise for columns.
    pitch: int  # Of a staged row.
    slot: int  # Of a staged image.
    span: int  # Of a staged plane, with all its images.
    groups: int
    plane_count: int
    planes: Array[_Plane]


class _Sizes(Struct):
    batch: int
    images: int  # That are staged together.
    taps: int
    slices: int
    parts: int


def suits(m: int, c: int, w: Axis, dtype: np.dtype) -> bool:
    """Whether this way is the quicker for groups of m narrow and c wide channels.

    Staging costs too much where lines are short, but still less than the other way spends on each tiny group.
    """
    lanes = BYTES // dtype.itemsize
    has_few_channels = m <= lanes or max(m, c) <= 2 * lanes
    return has_few_channels and (w.narrow >= 4 + m // 4 or m * c <= 4)


class _Staged(NamedTuple):
    pitch: int
    planes: list[tuple[int, int, int]]  # The first staged place that holds data, its source, and how many do.
    taps: list[tuple[int, int]]  # The plane that each reads, and how far on.


def _stage_axis(axis: Axis, unrolled: bool = False) -> _Staged:
    """With `unrolled` each tap has its own plane: more to copy, but no place is computed in vain."""
    reaches = range(0, axis.kernel * axis.dilation, axis.dilation)
    moves = [(0, reach) if unrolled else divmod(reach, axis.stride) for reach in reaches]
    numbers = {phase: k for k, phase in enumerate(sorted({phase for _, phase in moves}))}
    length = axis.narrow + moves[-1][0]
    planes, pitch = [], axis.narrow
    for phase in numbers:
        origin = phase - axis.before
        first = max(-(origin // axis.stride), 0)
        stop = min(-((origin - axis.wide) // axis.stride), length)
        planes.append((first, origin + first * axis.stride, stop - first) if first < stop else (0, 0, 0))
        if first < stop:  # The padding after one row can be the padding before the next.
            pitch = max(pitch, stop, length - first)
    if pitch > 1.25 * axis.narrow and axis.kernel * axis.narrow <= 16 * pitch:
        return _stage_axis(axis, True)
    return _Staged(pitch, planes, [(numbers[phase], shift) for shift, phase in moves])


def _padded(n: int) -> int:
    return (n + BLOCK - 1) // BLOCK * BLOCK


def arguments(batch: int, groups: int, m: int, c: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """For the kernels below. A group has m narrow and c wide channels."""
    down, across = _stage_axis(h), _stage_axis(w)
    pitch, slot = across.pitch, down.pitch * across.pitch
    images = max(_POSITIONS // slot if is_symbolic(batch) else min(_POSITIONS // slot, batch), 1)
    taps = list(itertools.product(down.taps, across.taps))
    planes = len(down.planes) * len(across.planes)
    margin = _padded(max(i * pitch + j for (_, i), (_, j) in taps))
    span = margin + _padded(images * slot) | BLOCK  # An odd number of lines spreads over the cache's sets.
    if (c * planes + m) * span >= 2**40:
        raise ValueError(f"an image of {h.wide} x {w.wide} is too large with this padding and dilation")
    plane = np.array([i * len(across.planes) + j for (i, _), (j, _) in taps])
    shift = np.array([i * pitch + j for (_, i), (_, j) in taps])

    taps_of_planes = [np.flatnonzero(plane == k) for k in range(planes)]
    wide_planes = [
        _Plane.values(
            staged_start=top * pitch + left, start=y * w.wide + x, rows=rows, columns=columns, term_count=m * len(own)
        )
        for own, ((top, y, rows), (left, x, columns)) in zip(
            taps_of_planes, itertools.product(down.planes, across.planes), strict=True
        )
    ]  # fmt: skip
    wide = _Side.values(
        channels=c, area=h.wide * w.wide, row_step=h.stride * w.wide, step=w.stride, pitch=pitch, slot=slot,
        span=span, groups=groups, plane_count=planes, planes=wide_planes,
    )  # fmt: skip
    whole = _Plane.values(staged_start=margin, start=0, rows=h.narrow, columns=w.narrow, term_count=0)
    narrow = wide._replace(
        channels=m, area=h.narrow * w.narrow, row_step=w.narrow, step=1, plane_count=1, planes=[whole]
    )

    inputs, outputs = np.arange(c)[:, None], np.arange(m)[:, None]
    # Each starts with the table of the rows of its products. Those towards the wide side have terms for each plane.
    onward = offset_table(outputs * c * len(taps), outputs * span + margin)
    onward += offset_table(np.arange(c * len(taps)), (inputs * planes + plane) * span + shift)
    back = offset_table(inputs * len(taps), inputs * planes * span)
    for chosen in taps_of_planes:
        back += offset_table(outputs * c * len(taps) + chosen, outputs * span + margin - shift[chosen])
    # A job is one group in a slice of the batch. Each slice has its own sums for the gradient of the filters.
    parts = min(batch * groups * c * len(taps) * slot * max(m, 8) // PART, _MOST_PARTS)
    slices = max(min(parts // groups, -(-batch // images)), 1)
    # A part is one core's share of the jobs, with buffers of its own. The result does not depend on their number.
    parts = max(min(parts, slices * groups, max(get_num_threads(), usable_cores())), 1)
    return {
        "sizes": _Sizes.values(batch=batch, images=images, taps=len(taps), slices=slices, parts=parts),
        "wide": wide,
        "narrow": narrow,
        "onward": onward,
        "back": back,
        "staged": Scratch(parts * (c * planes + m) * span, dtype),
        "partial": Scratch((slices - 1) * groups * m * c * len(taps), dtype),
    }


def _start(side: _Side, image: int, group: int) -> int:
    return (image * side.groups + group) * side.channels * side.area


@Linked
def _stage(staged: Pointer, x: Pointer, side: _Side, first: int, count: int, group: int) -> None:
    step, planes = side.step, side.plane_count
    for k in range(side.channels * planes):
        zero_bytes(staged + k * side.span, side.span * ITEM_BYTES)
        plane = side.planes[k % planes]
        for image in range(count):
            target = staged + (k * side.span + image * side.slot + plane.staged_start)
            source = x + (_start(side, first + image, group) + k // planes * side.area + plane.start)
            for _ in range(plane.rows):
                if step == 1:
                    copy_row(target, source, plane.columns)
                else:
                    for j in range(plane.columns):
                        target[j] = source[j * step]
                target, source = target + side.pitch, source + side.row_step


@Linked
def _unstage(
    x: Pointer, staged: Pointer, side: _Side, first: int, count: int, group: int, unset: int, bias: Pointer
) -> None:
    """Adds to x. If that is `unset`, it starts as `bias`, which may be null."""
    step, planes = side.step, side.plane_count
    # One plane that covers the image is copied, since adding to rows that were just written stalls the processor.
    copies = (unset != 0) & (planes == 1) & (side.planes[0].rows * side.planes[0].columns == side.area)
    for channel in range(side.channels):
        shift = bias[group * side.channels + channel] if bias else 0.0
        if copies and bias:
            run = staged + (channel * side.span + side.planes[0].staged_start)
            for j in range(_reach(side, count)):
                run[j] += shift
        for image in range(count):
            start = x + (_start(side, first + image, group) + channel * side.area)
            if unset and not copies:
                fill_row(start, shift, side.area)
            for k in range(planes):
                plane = side.planes[k]
                source = staged + (
                    (channel * planes + k) * side.span + image * side.slot + plane.staged_start
                )
                target = start + plane.start
                for _ in range(plane.rows):
                    if copies:
                        copy_row(target, source, plane.columns)
                    elif step == 1:
                        add_row(target, 1.0, source, plane.columns)
                    else:
                        for j in range(plane.columns):
                            target[j * step] += source[j]
                    target, source = target + side.row_step, source + side.pitch


def _reach(side: _Side, count: int) -> int:
    """How many staged places it takes to cover the first plane of `count` images."""
    return (count - 1) * side.slot + (side.planes[0].rows - 1) * side.pitch + side.planes[0].columns


def _multiply(
    c: Pointer, a: Pointer, rows: Offsets, m: int, n: int, b: Pointer, terms: Offsets, k: int
) -> None:
    for q in range(0, n, WIDTH):
        for p in range(0, k, _DEPTH):
            product(c + q, p, a, rows, m, min(WIDTH, n - q), b + q, terms[p], min(_DEPTH, k - p), 0)


def _run_part(
    part: int, _: int, parts: int, target: Pointer, unset: int, bias: Pointer, source: Pointer, to_wide: int,
    weight: Pointer, d_weight: Pointer, other: Pointer, staged: Pointer, partial: Pointer, sizes: _Sizes, wide: _Side,
    narrow: _Side, onward: Words, back: Words,
) -> None:  # fmt: skip
    batch, images, slices, groups = sizes.batch, sizes.images, sizes.slices, wide.groups
    m, c, span = narrow.channels, wide.channels, wide.span
    k, rounds, jobs = c * sizes.taps, (batch + images - 1) // images, slices * groups
    staged_narrow = staged + part * (c * wide.plane_count + m) * span
    staged_wide = staged_narrow + m * span
    onward_table, back_table = Offsets.at(address_of(onward)), Offsets.at(address_of(back))
    of_wide, of_narrow = (other, source) if to_wide else (source, other)
    for job in range(jobs * part // parts, jobs * (part + 1) // parts):
        piece, group, totals = job // groups, job % groups, 0
        filters = weight + group * m * k
        sums = (partial + (piece - 1) * groups * m * k if piece else d_weight) + group * m * k
        if d_weight and piece:
            fill_row(sums, 0.0, m * k)
        for number in range(rounds * piece // slices, rounds * (piece + 1) // slices):
            first = number * images
            count = min(images, batch - first)
            n = _padded(_reach(narrow, count))
            if d_weight or not to_wide:
                _stage(staged_wide, of_wide, wide, first, count, group)
            if d_weight or to_wide:
                _stage(staged_narrow, of_narrow, narrow, first, count, group)
            if d_weight:
                product_gradient(
                    m,
                    n,
                    k,
                    staged_narrow + narrow.planes[0].staged_start,
                    span,
                    sums,
                    k,
                    staged_wide,
                    onward_table[m],
                )
                totals = carry(totals, number, sums, m * k)
            if target and to_wide:
                terms, n = back_table[c], _padded(count * wide.slot)
                for plane in range(wide.plane_count):
                    length = wide.planes[plane].term_count
                    _multiply(
                        staged_wide + plane * span, filters, back_table, c, n, staged_narrow, terms, length
                    )
                    terms = terms[length]
                _unstage(target, staged_wide, wide, first, count, group, unset, bias)
            elif target:
                _multiply(staged_narrow, filters, onward_table, m, n, staged_wide, onward_table[m], k)
                _unstage(target, staged_narrow, narrow, first, count, group, unset, bias)
        finish(totals)


@Linked
def _run(
    target: Pointer, unset: int, bias: Pointer, source: Pointer, to_wide: int, weight: Pointer, d_weight: Pointer,
    other: Pointer, staged: Pointer, partial: Pointer, sizes: _Sizes, wide: _Side, narrow: _Side, onward: Words,
    back: Words,
) -> None:  # fmt: skip
    """Maps `source` to `target`, and adds to `d_weight` what `source` and `other` give. Either result may be null."""
    parts = min(sizes.parts, 1 + spare_cores())
    parallel_for(
        parts, 1, _run_part, parts, target, unset, bias, source, to_wide, weight, d_weight, other, staged, partial,
        sizes, wide, narrow, onward, back,
    )  # fmt: skip
    if not d_weight:
        return
    size = wide.groups * narrow.channels * wide.channels * sizes.taps
    for piece in range(sizes.slices - 1):
        add_row(d_weight, 1.0, partial + piece * size, size)


def forward(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, staged: Pointer, sizes: _Sizes, wide: _Side,
    narrow: _Side, onward: Words, back: Words, transposed: int,
) -> None:  # fmt: skip
    null = pointer(0, x)
    _run(out, 1, bias, x, transposed, weight, null, null, staged, null, sizes, wide, narrow, onward, back)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, d_bias: Pointer,
    staged: Pointer, partial: Pointer, sizes: _Sizes, wide: _Side, narrow: _Side, onward: Words, back: Words,
    transposed: int,
) -> None:  # fmt: skip
    if d_bias:
        side = wide if transposed else narrow
        add_bias_gradient(d_bias, d_out, sizes.batch, side.groups * side.channels, side.area)
    if d_x or d_weight:
        _run(
            d_x, unset_x, pointer(0, x), d_out, 1 - transposed, weight, d_weight, x, staged, partial, sizes, wide,
            narrow, onward, back,
        )  # fmt: skip
