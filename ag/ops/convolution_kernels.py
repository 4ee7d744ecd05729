"""Convolution as products with shifted views of the images.

A few images at a time are staged in a buffer, padded and laid end to end, so that each tap of the filter reads
one flat run of it. A stride s splits an axis into s planes, within which it is 1. The results come out with the
same row pitch, and the few columns between rows are dropped.

"Wide" is the side that the filter slides over, and "narrow" has one element for each place of the filter. A
convolution maps wide to narrow, and its transpose narrow to wide, so the two share everything here.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.linalg import fill
from ag.kernels.summation import carry, finish, sum_of
from ag.kernels.tiles import BLOCK, add_run, copy_run, product, product_gradient
from ag.native.intrinsics import Pointer, zero_bytes
from ag.native.specialize import SINGLE, out_of_line
from ag.runtime.plan import Scratch

_POSITIONS = 1024  # Of one channel in a buffer. Enough images are staged together to fill about that many.

# The words that describe a side. Then, for each plane: where it starts staged and unstaged, its rows and columns.
_CHANNELS, _AREA, _ROW, _STEP, _PITCH, _SLOT, _SPAN, _GROUPS, _PLANES, _PLANE = range(10)


class Axis(NamedTuple):
    wide: int = 1
    narrow: int = 1
    kernel: int = 1
    stride: int = 1
    before: int = 0  # The padding at the start.
    dilation: int = 1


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


def _pairs(first: np.ndarray, second: np.ndarray) -> list[int]:
    return np.stack([first.ravel(), second.ravel()], 1).ravel().tolist()


def arguments(batch: int, groups: int, m: int, c: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """For the kernels below. A group has m narrow and c wide channels."""
    down, across = _stage_axis(h), _stage_axis(w)
    pitch, slot = across.pitch, down.pitch * across.pitch
    images = max(min(_POSITIONS // slot, batch), 1)
    taps = list(itertools.product(down.taps, across.taps))
    planes = len(down.planes) * len(across.planes)
    margin = _padded(max(i * pitch + j for (_, i), (_, j) in taps))
    span = margin + _padded(images * slot) | BLOCK  # An odd number of lines spreads over the cache's sets.
    if (c * planes + m) * span >= 2**40:
        raise ValueError(f"an image of {h.wide} x {w.wide} is too large with this padding and dilation")
    plane = np.array([i * len(across.planes) + j for (i, _), (j, _) in taps])
    shift = np.array([i * pitch + j for (_, i), (_, j) in taps])

    wide = [c, h.wide * w.wide, h.stride * w.wide, w.stride, pitch, slot, span, groups, planes]
    for (top, y, rows), (left, x, columns) in itertools.product(down.planes, across.planes):
        wide += top * pitch + left, y * w.wide + x, rows, columns
    narrow = [
        m,
        h.narrow * w.narrow,
        w.narrow,
        1,
        pitch,
        slot,
        span,
        groups,
        1,
        margin,
        0,
        h.narrow,
        w.narrow,
    ]

    inputs, outputs = np.arange(c)[:, None], np.arange(m)[:, None]
    onward = _pairs(np.arange(c * len(taps)), (inputs * planes + plane) * span + shift)
    order = np.argsort(plane, kind="stable")
    back: list[int] = []
    for chosen in np.split(order, np.cumsum(np.bincount(plane))[:-1]):
        back.append(m * len(chosen))
        back += _pairs(outputs * c * len(taps) + chosen, outputs * span + margin - shift[chosen])
    return {
        "batch": batch,
        "images": images,
        "taps": len(taps),
        "wide": wide,
        "narrow": narrow,
        "onward": onward,
        "back": back,
        "staged_wide": Scratch(c * planes * span, dtype),
        "staged_narrow": Scratch(m * span, dtype),
    }


def _start(side: Pointer, image: int, group: int) -> int:
    return (image * side[_GROUPS] + group) * side[_CHANNELS] * side[_AREA]


@out_of_line
def _stage(staged: Pointer, x: Pointer, side: Pointer, first: int, count: int, group: int) -> None:
    step, planes = side[_STEP], side[_PLANES]
    for k in range(side[_CHANNELS] * planes):
        zero_bytes(staged + k * side[_SPAN], side[_SPAN] * (4 if SINGLE else 8))
        plane = side + (_PLANE + 4 * (k % planes))
        for image in range(count):
            target = staged + (k * side[_SPAN] + image * side[_SLOT] + plane[0])
            source = x + (_start(side, first + image, group) + k // planes * side[_AREA] + plane[1])
            for _ in range(plane[2]):
                if step == 1:
                    copy_run(target, source, plane[3], 0.0)
                else:
                    for j in range(plane[3]):
                        target[j] = source[j * step]
                target, source = target + side[_PITCH], source + side[_ROW]


@out_of_line
def _unstage(
    x: Pointer, staged: Pointer, side: Pointer, first: int, count: int, group: int, bias: Pointer, add: bool
) -> None:
    """Adds to x, or else sets it, with `bias`, which only the narrow side can."""
    step, planes = side[_STEP], side[_PLANES]
    for k in range(side[_CHANNELS] * planes):
        plane = side + (_PLANE + 4 * (k % planes))
        shift = bias[group * side[_CHANNELS] + k] if not add and bias else 0.0
        for image in range(count):
            source = staged + (k * side[_SPAN] + image * side[_SLOT] + plane[0])
            target = x + (_start(side, first + image, group) + k // planes * side[_AREA] + plane[1])
            for _ in range(plane[2]):
                if not add:
                    copy_run(target, source, plane[3], shift)
                elif step == 1:
                    add_run(target, source, plane[3])
                else:
                    for j in range(plane[3]):
                        target[j * step] += source[j]
                target, source = target + side[_ROW], source + side[_PITCH]


def _reach(narrow: Pointer, count: int) -> int:
    """How many staged places it takes to cover `count` narrow images."""
    rows, columns = narrow[_PLANE + 2], narrow[_PLANE + 3]
    return _padded((count - 1) * narrow[_SLOT] + (rows - 1) * narrow[_PITCH] + columns)


def _to_narrow(
    staged_narrow: Pointer, staged_wide: Pointer, weight: Pointer, narrow: Pointer, onward: Pointer, k: int,
    count: int,
) -> None:  # fmt: skip
    target, n = staged_narrow + narrow[_PLANE], _reach(narrow, count)
    product(narrow[_CHANNELS], n, k, target, narrow[_SPAN], weight, k, staged_wide, onward)


def _to_wide(
    staged_wide: Pointer, staged_narrow: Pointer, weight: Pointer, wide: Pointer, back: Pointer, taps: int,
    count: int,
) -> None:  # fmt: skip
    n, stride = _padded(count * wide[_SLOT]), wide[_PLANES] * wide[_SPAN]
    for plane in range(wide[_PLANES]):
        target = staged_wide + plane * wide[_SPAN]
        product(wide[_CHANNELS], n, back[0], target, stride, weight, taps, staged_narrow, back + 1)
        back = back + (1 + 2 * back[0])


def convolve(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, staged_wide: Pointer, staged_narrow: Pointer,
    batch: int, images: int, taps: int, wide: Pointer, narrow: Pointer, onward: Pointer,
) -> None:  # fmt: skip
    k = wide[_CHANNELS] * taps
    for first in range(0, batch, images):
        count = min(images, batch - first)
        for group in range(wide[_GROUPS]):
            filters = weight + group * narrow[_CHANNELS] * k
            _stage(staged_wide, x, wide, first, count, group)
            _to_narrow(staged_narrow, staged_wide, filters, narrow, onward, k, count)
            _unstage(out, staged_narrow, narrow, first, count, group, bias, bool(0))


def convolve_transposed(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, staged_wide: Pointer, staged_narrow: Pointer,
    batch: int, images: int, taps: int, wide: Pointer, narrow: Pointer, back: Pointer,
) -> None:  # fmt: skip
    channels = wide[_CHANNELS] * wide[_GROUPS]
    for first in range(0, batch, images):
        count = min(images, batch - first)
        for i in range(first * channels, (first + count) * channels):
            fill(out + i * wide[_AREA], bias[i % channels] if bias else 0.0, wide[_AREA])
        for group in range(wide[_GROUPS]):
            filters = weight + group * narrow[_CHANNELS] * wide[_CHANNELS] * taps
            _stage(staged_narrow, x, narrow, first, count, group)
            _to_wide(staged_wide, staged_narrow, filters, wide, back, taps, count)
            _unstage(out, staged_wide, wide, first, count, group, bias, bool(1))


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, d_weight: Pointer, d_bias: Pointer,
    staged_wide: Pointer, staged_narrow: Pointer, batch: int, images: int, taps: int, wide: Pointer,
    narrow: Pointer, onward: Pointer, back: Pointer, transposed: int,
) -> None:  # fmt: skip
    m, k, side = narrow[_CHANNELS], wide[_CHANNELS] * taps, wide if transposed else narrow
    totals = 0
    for first in range(0, batch, images):
        count = min(images, batch - first)
        for group in range(wide[_GROUPS]):
            if d_weight or transposed:
                _stage(staged_wide, d_out if transposed else x, wide, first, count, group)
            if d_weight or not transposed:
                _stage(staged_narrow, x if transposed else d_out, narrow, first, count, group)
            if d_weight:
                g, target = staged_narrow + narrow[_PLANE], d_weight + group * m * k
                product_gradient(
                    m, _reach(narrow, count), k, g, narrow[_SPAN], target, k, staged_wide, onward
                )
                totals = carry(totals, first // images, target, m * k)
            if d_x and transposed:
                _to_narrow(staged_narrow, staged_wide, weight + group * m * k, narrow, onward, k, count)
                _unstage(d_x, staged_narrow, narrow, first, count, group, weight, bool(1))
            elif d_x:
                _to_wide(staged_wide, staged_narrow, weight + group * m * k, wide, back, taps, count)
                _unstage(d_x, staged_wide, wide, first, count, group, weight, bool(1))
        if d_bias:
            channels = side[_CHANNELS] * side[_GROUPS]
            for image in range(first, first + count):
                for i in range(channels):
                    d_bias[i] += sum_of(side[_AREA], d_out + (image * channels + i) * side[_AREA])
                totals = carry(totals, image, d_bias, channels)
    finish(totals)
