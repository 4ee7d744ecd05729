"""Convolution in which each channel has one filter of its own. Such a layer waits mostly for memory.

If both sides have rows of one length, they are read and written where they lie (`ag/kernels/stencils.py`). With a
stride of 2 the wide side is first split into *phases*, its even and odd rows and columns, which have such rows.
The backward pass shifts the output's gradient once for each tap, and uses it for both the input and the filter.

"Wide" and "narrow" are as in `layout.py`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.rows import fill_row, sum_row
from ag.kernels.stencils import LONGEST, PLANES, Tap, merge_row, slide, slide_and_sum, split_row
from ag.kernels.summation import SHORT, finish, set_aside
from ag.kernels.vectors import BYTES, LANES
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, address_of, pointer
from ag.native.structs import Array, Struct, Values
from ag.native.threads.cores import usable_cores
from ag.native.threads.parallel import parallel_for
from ag.native.threads.pool import get_num_threads, spare_cores
from ag.ops.convolution.kernels import add_bias_gradient
from ag.ops.convolution.layout import PART, Axis, ceil
from ag.runtime.plan import Scratch

# A small plane fetches the next image's. A larger one fetches so far ahead in itself.
_SMALL, _AHEAD = 1024, 512


class _Sizes(Struct):
    batch: int
    channels: int
    taps: int
    parts: int
    room: int  # One part's scratch space.
    width: int
    slot: int  # The room for one phase, or 0 without a stride.
    lines: int  # Of the wide side, as are the columns.
    columns: int
    stride: int
    narrow_area: int
    wide_area: int


class _Pass(Struct):
    """It computes one plane or phase of the target."""

    places: int
    tap_count: int
    taps: Array[Tap]


class _Passes(Struct):
    pass_count: int
    first: Array[_Pass]  # Each further one follows the taps of the one before.


def suits(groups: int, m: int, c: int, h: Axis, w: Axis) -> bool:
    """Whether this way can take groups of m narrow and c wide channels, and has enough of them to fill a block."""
    rows_match = ceil(w.wide, w.stride) == w.narrow or h.wide == h.narrow == 1
    return (
        m == c == 1
        and groups >= PLANES
        and rows_match
        and h.stride <= w.stride <= 2
        and h.kernel * w.kernel <= SHORT
        and max(h.wide * w.wide, h.narrow * w.narrow) < LONGEST
    )


class _Reach(NamedTuple):
    """Along one axis, a tap pairs `length` narrow places from `narrow` on with those of a phase from `wide` on."""

    phase: int
    narrow: int
    wide: int
    length: int


def _reaches(axis: Axis) -> list[_Reach]:
    found = []
    for tap in range(axis.kernel):
        shift, phase = divmod(tap * axis.dilation - axis.before, axis.stride)
        first, stop = max(-shift, 0), min(ceil(axis.wide - phase, axis.stride) - shift, axis.narrow)
        found.append(_Reach(phase, first, first + shift, stop - first))
    return found


def _passes(places: list[int], taps: list[list[Values]]) -> Values:
    passes = [
        _Pass.values(places=n, tap_count=len(own), taps=own) for n, own in zip(places, taps, strict=True)
    ]
    return _Passes.values(pass_count=len(passes), first=passes)


def _tap(number: int, offset: int, column: int, line: int, x: _Reach, y: _Reach, width: int) -> Values:
    return Tap.values(
        number=number, offset=offset, first_column=column, columns=x.length, first_place=line * width,
        places=y.length * width,
    )  # fmt: skip


def arguments(batch: int, channels: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """For the kernels below. `onward` and `back` are the passes towards the narrow side and the wide."""
    lanes, taps, phases = BYTES // dtype.itemsize, h.kernel * w.kernel, h.stride * w.stride
    columns, narrow_area = ceil(w.wide, w.stride), h.narrow * w.narrow
    width = max(columns, w.narrow)
    # An odd number of vectors spreads over the cache's sets.
    slot = (ceil(ceil(h.wide, h.stride) * columns, lanes) | 1) * lanes if phases > 1 else 0

    onward: list[Values] = []
    back: list[list[Values]] = [[] for _ in range(phases)]
    for number, (y, x) in enumerate(itertools.product(_reaches(h), _reaches(w))):
        if y.length > 0 and x.length > 0:
            phase, offset = y.phase * w.stride + x.phase, (y.wide - y.narrow) * width + x.wide - x.narrow
            staged = phase * PLANES * slot
            onward.append(_tap(number, staged + offset, x.narrow, y.narrow, x, y, width))
            back[phase].append(_tap(number, -offset, x.wide, y.wide, x, y, width))
    places = [ceil(h.wide - phase // w.stride, h.stride) * columns for phase in range(phases)]

    # A part is one core's share of the blocks, with room of its own. The result does not depend on their number.
    cost = 4 * batch * channels * narrow_area * taps
    parts = max(min(cost // PART, ceil(channels, PLANES), max(get_num_threads(), usable_cores())), 1)
    room = ceil(PLANES * (2 * phases * slot + taps * lanes + taps + 1), lanes) * lanes + lanes
    sizes = _Sizes.values(
        batch=batch, channels=channels, taps=taps, parts=parts, room=room, width=width, slot=slot, lines=h.wide,
        columns=w.wide, stride=h.stride, narrow_area=narrow_area, wide_area=h.wide * w.wide,
    )  # fmt: skip
    return {
        "sizes": sizes,
        "onward": _passes([narrow_area], [onward]),
        "back": _passes(places, back),
        "room": Scratch(parts * room, dtype),
    }


def _area(sizes: _Sizes, of_wide: int) -> int:
    return sizes.wide_area if of_wide else sizes.narrow_area


def _ahead(sizes: _Sizes, area: int) -> int:
    return sizes.channels * area if area <= _SMALL else _AHEAD


@Linked
def _restage(staged: Pointer, wide: Pointer, count: int, sizes: _Sizes, merges: int, add: int) -> None:
    """Splits `count` planes into their phases, or merges those into the planes."""
    slot, n, step = sizes.slot, sizes.columns, sizes.stride - 1
    ahead, apart, lines, half = _ahead(sizes, sizes.wide_area), PLANES * slot, sizes.lines, (n + 1) >> 1
    for i in range(count):
        for y in range(lines):
            even = staged + (i * slot + 2 * (y & step) * apart + (y >> step) * half)
            row = wide + (i * lines + y) * n
            if merges:
                merge_row(even, even + apart, row, n, ahead, add)
            else:
                split_row(even, even + apart, row, n, ahead)


def _pack(weights: Pointer, weight: Pointer, bias: Pointer, first: int, count: int, taps: int) -> None:
    for i in range(PLANES):
        channel = first + min(i, count - 1)
        weights[i] = bias[channel] if bias else 0.0
        for tap in range(taps):
            weights[(tap + 1) * PLANES + i] = weight[channel * taps + tap]


def _run_part(
    part: int, _: int, parts: int, target: Pointer, add: int, bias: Pointer, source: Pointer, to_wide: int,
    weight: Pointer, d_weight: Pointer, other: Pointer, room: Pointer, sizes: _Sizes, passes: _Passes,
) -> None:  # fmt: skip
    channels, taps, slot, width = sizes.channels, sizes.taps, sizes.slot, sizes.width
    blocks, phases, size = ceil(channels, PLANES), 2 * sizes.stride if slot else 1, taps * PLANES * LANES
    sums = pointer(ceil(address_of(room + part * sizes.room), BYTES) * BYTES, room)
    staged, staged_other = sums + size, sums + (size + phases * PLANES * slot)
    weights = staged_other + phases * PLANES * slot
    splits, merges = (slot > 0) & (to_wide == 0), (slot > 0) & (to_wide != 0)
    area, source_area = _area(sizes, to_wide), _area(sizes, 1 - to_wide)
    stride, ahead, adds = (slot, 0, 0) if merges else (area, _ahead(sizes, area), add)
    source_stride, source_ahead = (slot, 0) if splits else (source_area, _ahead(sizes, source_area))
    for block in range(blocks * part // parts, blocks * (part + 1) // parts):
        first, totals, summed = block * PLANES, 0, 0
        count = min(PLANES, channels - first)
        _pack(weights, weight, bias, first, count, taps)
        fill_row(sums, 0.0, size if d_weight else 0)
        for image in range(sizes.batch):
            plane, work = image * channels + first, passes.first
            read = source + plane * source_area
            if splits:
                _restage(staged, read, count, sizes, 0, 0)
                read = staged
            if merges and d_weight:
                _restage(staged_other, other + plane * area, count, sizes, 0, 0)
            for phase in range(passes.pass_count):
                at = phase * PLANES * slot if merges else plane * area
                written = (staged if merges else target) + at if target else target
                factor = (staged_other if merges else other) + at
                for start in range(0, work.places, SHORT * LANES):
                    stop = min(start + SHORT * LANES, work.places)
                    if not d_weight:
                        slide(
                            weights, sums, written, adds, factor, stride, ahead, read, source_stride, source_ahead,
                            count, start, stop, width, work.taps, work.tap_count,
                        )  # fmt: skip
                        continue
                    slide_and_sum(
                        weights, sums, written, adds, factor, stride, ahead, read, source_stride, source_ahead,
                        count, start, stop, width, work.taps, work.tap_count,
                    )  # fmt: skip
                    summed += ceil(stop - start, LANES)
                    if summed >= SHORT:
                        totals, summed = set_aside(totals, sums, size), 0
                work = _Pass.at(address_of(work.taps[work.tap_count]))
            if merges and target:
                _restage(staged, target + plane * area, count, sizes, 1, add)
        finish(totals)
        if not d_weight:
            continue
        for i in range(count):
            for tap in range(taps):
                d_weight[(first + i) * taps + tap] += sum_row(sums + (tap * PLANES + i) * LANES, LANES)


@Linked
def _run(
    target: Pointer, add: int, bias: Pointer, source: Pointer, to_wide: int, weight: Pointer, d_weight: Pointer,
    other: Pointer, room: Pointer, sizes: _Sizes, passes: _Passes,
) -> None:  # fmt: skip
    """Maps `source` to `target`, and adds to `d_weight` what `source` and `other` give. Either result may be null."""
    parts = min(sizes.parts, 1 + spare_cores())
    parallel_for(
        parts, 1, _run_part, parts, target, add, bias, source, to_wide, weight, d_weight, other, room, sizes, passes
    )  # fmt: skip


def forward(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, room: Pointer, sizes: _Sizes, onward: _Passes,
    back: _Passes, transposed: int,
) -> None:  # fmt: skip
    null = pointer(0, x)
    _run(out, 0, bias, x, transposed, weight, null, null, room, sizes, back if transposed else onward)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, d_bias: Pointer,
    room: Pointer, sizes: _Sizes, onward: _Passes, back: _Passes, transposed: int,
) -> None:  # fmt: skip
    if d_bias:
        add_bias_gradient(d_bias, d_out, sizes.batch, sizes.channels, _area(sizes, transposed))
    if d_x or d_weight:
        passes = onward if transposed else back
        _run(d_x, not unset_x, pointer(0, x), d_out, 1 - transposed, weight, d_weight, x, room, sizes, passes)
