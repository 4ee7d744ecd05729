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
from ag.kernels.stencils import LONGEST, PLANES, TAP_WORDS, Tap, merge_row, slide, slide_and_sum, split_row
from ag.kernels.summation import SHORT, finish, set_aside
from ag.kernels.vectors import BYTES, LANES
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, Words, address_of, pointer
from ag.native.threads.cores import usable_cores
from ag.native.threads.parallel import parallel_for
from ag.native.threads.pool import get_num_threads, spare_cores
from ag.ops.convolution.kernels import add_bias_gradient
from ag.ops.convolution.layout import PART, Axis, ceil
from ag.runtime.plan import Scratch

# A small plane fetches the next image's. A larger one fetches so far ahead in itself.
_SMALL, _AHEAD = 1024, 512

# The words of `sizes`. _SLOT is the room for one phase, or 0 without a stride. _ROOM is one part's scratch.
_BATCH, _CHANNELS, _TAPS, _PARTS, _ROOM, _WIDTH, _SLOT, _LINES, _COLUMNS, _STRIDE, _AREAS = range(11)
# The words of a pass, which computes one plane or phase of the target. Its taps follow.
_PLACES, _TAP_COUNT, _PASS_WORDS = range(3)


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


def _pass(places: int, taps: list[Tap]) -> list[int]:
    return [places, len(taps), *itertools.chain(*taps)]


def arguments(batch: int, channels: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """For the kernels below. `onward` and `back` are the passes towards the narrow side and the wide."""
    lanes, taps, phases = BYTES // dtype.itemsize, h.kernel * w.kernel, h.stride * w.stride
    columns, areas = ceil(w.wide, w.stride), (h.narrow * w.narrow, h.wide * w.wide)
    width = max(columns, w.narrow)
    # An odd number of vectors spreads over the cache's sets.
    slot = (ceil(ceil(h.wide, h.stride) * columns, lanes) | 1) * lanes if phases > 1 else 0

    onward: list[Tap] = []
    back: list[list[Tap]] = [[] for _ in range(phases)]
    for number, (y, x) in enumerate(itertools.product(_reaches(h), _reaches(w))):
        if y.length > 0 and x.length > 0:
            phase, offset = y.phase * w.stride + x.phase, (y.wide - y.narrow) * width + x.wide - x.narrow
            span, staged = y.length * width, phase * PLANES * slot
            onward.append(Tap(number, staged + offset, x.narrow, x.length, y.narrow * width, span))
            back[phase].append(Tap(number, -offset, x.wide, x.length, y.wide * width, span))
    places = [ceil(h.wide - phase // w.stride, h.stride) * columns for phase in range(phases)]

    # A part is one core's share of the blocks, with room of its own. The result does not depend on their number.
    cost = 4 * batch * channels * areas[0] * taps
    parts = max(min(cost // PART, ceil(channels, PLANES), max(get_num_threads(), usable_cores())), 1)
    room = ceil(PLANES * (2 * phases * slot + taps * lanes + taps + 1), lanes) * lanes + lanes
    return {
        "sizes": [batch, channels, taps, parts, room, width, slot, h.wide, w.wide, h.stride, *areas],
        "onward": _pass(areas[0], onward),
        "back": list(itertools.chain(*map(_pass, places, back))),
        "room": Scratch(parts * room, dtype),
    }


def _ahead(sizes: Words, area: int) -> int:
    return sizes[_CHANNELS] * area if area <= _SMALL else _AHEAD


@Linked
def _restage(staged: Pointer, wide: Pointer, count: int, sizes: Words, merges: int, add: int) -> None:
    """Splits `count` planes into their phases, or merges those into the planes."""
    slot, n, step = sizes[_SLOT], sizes[_COLUMNS], sizes[_STRIDE] - 1
    ahead, apart, lines, half = _ahead(sizes, sizes[_AREAS + 1]), PLANES * slot, sizes[_LINES], (n + 1) >> 1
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
    weight: Pointer, d_weight: Pointer, other: Pointer, room: Pointer, sizes: Words, passes: Words,
) -> None:  # fmt: skip
    channels, taps, slot, width = sizes[_CHANNELS], sizes[_TAPS], sizes[_SLOT], sizes[_WIDTH]
    blocks, phases, size = ceil(channels, PLANES), 2 * sizes[_STRIDE] if slot else 1, taps * PLANES * LANES
    sums = pointer(ceil(address_of(room + part * sizes[_ROOM]), BYTES) * BYTES, room)
    staged, staged_other = sums + size, sums + (size + phases * PLANES * slot)
    weights = staged_other + phases * PLANES * slot
    splits, merges = (slot > 0) & (to_wide == 0), (slot > 0) & (to_wide != 0)
    area, source_area = sizes[_AREAS + to_wide], sizes[_AREAS + 1 - to_wide]
    stride, ahead, adds = (slot, 0, 0) if merges else (area, _ahead(sizes, area), add)
    source_stride, source_ahead = (slot, 0) if splits else (source_area, _ahead(sizes, source_area))
    for block in range(blocks * part // parts, blocks * (part + 1) // parts):
        first, totals, summed = block * PLANES, 0, 0
        count = min(PLANES, channels - first)
        _pack(weights, weight, bias, first, count, taps)
        fill_row(sums, 0.0, size if d_weight else 0)
        for image in range(sizes[_BATCH]):
            plane, work = image * channels + first, passes
            read = source + plane * source_area
            if splits:
                _restage(staged, read, count, sizes, 0, 0)
                read = staged
            if merges and d_weight:
                _restage(staged_other, other + plane * area, count, sizes, 0, 0)
            for phase in range(phases if merges else 1):
                at = phase * PLANES * slot if merges else plane * area
                written = (staged if merges else target) + at if target else target
                factor = (staged_other if merges else other) + at
                for start in range(0, work[_PLACES], SHORT * LANES):
                    stop = min(start + SHORT * LANES, work[_PLACES])
                    if not d_weight:
                        slide(
                            weights, sums, written, adds, factor, stride, ahead, read, source_stride, source_ahead,
                            count, start, stop, width, work + _PASS_WORDS, work[_TAP_COUNT],
                        )  # fmt: skip
                        continue
                    slide_and_sum(
                        weights, sums, written, adds, factor, stride, ahead, read, source_stride, source_ahead,
                        count, start, stop, width, work + _PASS_WORDS, work[_TAP_COUNT],
                    )  # fmt: skip
                    summed += ceil(stop - start, LANES)
                    if summed >= SHORT:
                        totals, summed = set_aside(totals, sums, size), 0
                work = work + (_PASS_WORDS + TAP_WORDS * work[_TAP_COUNT])
            if merges and target:
                _restage(staged, target + plane * area, count, sizes, 1, add)
        finish(totals)
        for i in range(count if d_weight else 0):
            for tap in range(taps):
                d_weight[(first + i) * taps + tap] += sum_row(sums + (tap * PLANES + i) * LANES, LANES)


@Linked
def _run(
    target: Pointer, add: int, bias: Pointer, source: Pointer, to_wide: int, weight: Pointer, d_weight: Pointer,
    other: Pointer, room: Pointer, sizes: Words, passes: Words,
) -> None:  # fmt: skip
    """Maps `source` to `target`, and adds to `d_weight` what `source` and `other` give. Either result may be null."""
    parts = min(sizes[_PARTS], 1 + spare_cores())
    parallel_for(
        parts, 1, _run_part, parts, target, add, bias, source, to_wide, weight, d_weight, other, room, sizes, passes
    )  # fmt: skip


def forward(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, room: Pointer, sizes: Words, onward: Words, back: Words,
    transposed: int,
) -> None:  # fmt: skip
    null = pointer(0, x)
    _run(out, 0, bias, x, transposed, weight, null, null, room, sizes, back if transposed else onward)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, d_bias: Pointer,
    room: Pointer, sizes: Words, onward: Words, back: Words, transposed: int,
) -> None:  # fmt: skip
    if d_bias:
        add_bias_gradient(d_bias, d_out, sizes[_BATCH], sizes[_CHANNELS], sizes[_AREAS + transposed])
    if d_x or d_weight:
        passes = onward if transposed else back
        _run(d_x, not unset_x, pointer(0, x), d_out, 1 - transposed, weight, d_weight, x, room, sizes, passes)
