"""Plans a convolution with channels in the lanes of a vector, which suits any stride and any size of image.

"Wide" is the side that the filter slides over, and "narrow" has one element for each place of the filter. A
convolution maps wide to narrow, and its transpose narrow to wide. Those two and the gradient of the filters are
each one *contraction*:

    target[lane, row] = sum over terms of factor[lane, term] * source[row + term]

    target    lane              row                     term                    factor    source
    narrow    narrow channel    image, y, x             wide channel, tap       filters   wide
    wide      wide channel      image, y, x             narrow channel, tap     filters   narrow
    filters   narrow channel    wide channel, tap       image, y, x             narrow    wide

The source is read where it lies. Blocks of the factor and of the target are transposed in scratch memory, so that their
lanes are adjacent. Along each axis the positions fall into a few *classes*, each of which meets the same taps: the
interior and the borders, and towards the wide side also the remainders by the stride. A class pairs a set of rows
with a set of terms. So no padding is stored or multiplied, nor are the zeros between a transpose's inputs.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ag.kernels.gemm_tiles import PANEL_ROW_BYTES
from ag.kernels.summation import SHORT
from ag.kernels.vectors import BYTES
from ag.runtime.plan import Scratch

PART = 1 << 19  # The fewest multiplications that are worth another core.
MOST_ROWS, MOST_TERMS = 1088, 544  # In a block: a power of two, with room for odd pitches.
_FILTER_TERMS = 96  # So many rows of packed filters stay in the first cache.
_MOST_SLICES, _PARTIAL_SUMS = 16, 1 << 18


class Axis(NamedTuple):
    wide: int = 1
    narrow: int = 1
    kernel: int = 1
    stride: int = 1
    before: int = 0  # The padding at the start.
    dilation: int = 1


class _Run(NamedTuple):
    """Evenly spaced indices along one axis, and the offset in the source that each contributes."""

    first: int
    length: int
    step: int
    offset: int
    offset_step: int


class _Space(NamedTuple):
    """The rows or the terms, which have three indices. The last two are dense in the target or the factor."""

    number: int  # Of channels or images.
    lines: int
    columns: int
    stride: int  # Of the first index, in the target or the factor. The next two are there too.
    lane_stride: int
    group_stride: int
    source_stride: int  # Of the first index.
    most: int = MOST_ROWS  # In a block.


Classes = list[tuple[_Run, _Run]]

# The words of a `_Run`, and of a `_Space`.
FIRST, LENGTH, STEP, OFFSET, OFFSET_STEP, RUN_WORDS = range(6)
NUMBER, LINES, COLUMNS, STRIDE, LANE_STRIDE, GROUP_STRIDE, SOURCE_STRIDE, MOST, _SPACE_WORDS = range(9)

# The words of a contraction. Its rows and terms follow, and then the classes of the height and of the width.
(
    GROUPS,
    SOURCE_GROUP,  # The stride of a group in the source.
    CHANNELS,  # The lanes of a group.
    PANEL,  # The lanes that are taken together.
    SLICES,  # Ranges of the terms, each with a target of its own.
    SPREADS,  # If not 0, the number of images that go the opposite way: see `_spread_images`.
    COST,
    DOWN,  # The number of classes of the height.
    ACROSS,
    ROWS,
) = range(10)
TERMS, CLASSES = ROWS + _SPACE_WORDS, ROWS + 2 * _SPACE_WORDS


def ceil(a: int, b: int) -> int:
    return (a + b - 1) // b


def even(n: int, most: int) -> int:
    """The size of the fewest nearly equal pieces of n that are no larger than `most`, or else 1."""
    return max(n, 1) if n <= max(most, 1) else ceil(n, ceil(n, max(most, 1)))


def inside(start: int, step: int, size: int, count: int) -> tuple[int, int]:
    """The range of the t below `count` for which `0 <= start + t * step < size`. The step is positive."""
    if step == 1:
        return max(-start, 0), min(size - start, count)
    return max(ceil(-start, step), 0), min(ceil(size - start, step), count)


def _classes(positions: _Run, taps: _Run, size: int, scale: int) -> Classes:
    """Splits the positions by the taps that meet a source of this size, whose stride is `scale`."""
    origin, step, reach = positions.offset, positions.offset_step, taps.offset_step
    ends = {0, positions.length}
    for tap in range(taps.length):
        ends.update(inside(origin + tap * reach, step, size, positions.length))

    def part(run: _Run, start: int, stop: int) -> _Run:
        offset = (run.offset + start * run.offset_step) * scale
        return _Run(run.first + start * run.step, stop - start, run.step, offset, run.offset_step * scale)

    found = []
    for start, stop in itertools.pairwise(sorted(t for t in ends if 0 <= t <= positions.length)):
        at = origin + start * step
        first, last = inside(at if reach > 0 else size - 1 - at, abs(reach), size, taps.length)
        if first < last:
            found.append((part(positions, start, stop), part(taps, first, last)))
    return found


def _narrow_classes(axis: Axis, scale: int) -> Classes:
    places = _Run(0, axis.narrow, 1, -axis.before, axis.stride)
    return _classes(places, _Run(0, axis.kernel, 1, 0, axis.dilation), axis.wide, scale)


def _wide_classes(axis: Axis, scale: int) -> Classes:
    common, found = math.gcd(axis.stride, axis.dilation), []
    period = axis.stride // common  # Taps that are so far apart meet the same positions.
    for tap in range(min(period, axis.kernel)):
        shift, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        positions = _Run(first, ceil(axis.wide - first, axis.stride), axis.stride, -shift, 1)
        taps = _Run(tap, ceil(axis.kernel - tap, period), period, 0, -axis.dilation // common)
        found += _classes(positions, taps, axis.narrow, scale)
    return found


def arguments(batch: int, groups: int, m: int, c: int, h: Axis, w: Axis, dtype: np.dtype) -> dict[str, Any]:
    """For `kernels.py`. A group has m narrow and c wide channels."""
    area, places, taps = h.wide * w.wide, h.narrow * w.narrow, h.kernel * w.kernel
    vector, widest, size = BYTES // dtype.itemsize, PANEL_ROW_BYTES // BYTES, groups * m * c * taps
    cost = min(batch * places * size, 2**62)

    def contraction(
        lanes: int, source_group: int, rows: _Space, terms: _Space, axes: list[Classes], slices: int = 1,
        spreads: int = 0,
    ) -> list[int]:  # fmt: skip
        panel = even(ceil(lanes, vector), widest) * vector
        head = groups, source_group, lanes, panel, slices, spreads, cost, *map(len, axes)
        return [*head, *rows, *terms, *(word for classes in axes for a, b in classes for word in (*a, *b))]

    narrow = _Space(batch, h.narrow, w.narrow, groups * m * places, places, m * places, groups * c * area)
    filters = _Space(c, h.kernel, w.kernel, taps, c * taps, m * c * taps, area)
    axes = [_narrow_classes(h, w.wide), _narrow_classes(w, 1)]
    onward = contraction(m, c * area, narrow, filters._replace(most=_FILTER_TERMS), axes)

    # Spreading fills the lanes, but adds up the taps one by one. That is slow, and must not make a long sum.
    overlap = ceil(h.kernel * h.dilation, h.stride) * ceil(w.kernel * w.dilation, w.stride)
    if batch and c * (m + 4 * vector) < m * vector and min(overlap, taps) <= SHORT:
        image = narrow._replace(number=1, most=MOST_ROWS // 4)
        patches = filters._replace(most=widest * vector)
        back = contraction(m, 0, image, patches, axes, spreads=batch)
    else:
        phases = min(h.stride, h.kernel) * min(w.stride, w.kernel)  # A class meets one tap in so many.
        most = min(_FILTER_TERMS * phases, MOST_TERMS)
        wide = _Space(batch, h.wide, w.wide, groups * c * area, area, c * area, groups * m * places)
        turned = _Space(m, h.kernel, w.kernel, c * taps, taps, m * c * taps, places, most)
        back = contraction(c, m * places, wide, turned, [_wide_classes(h, w.narrow), _wide_classes(w, 1)])

    # Small filters are too few parts for the cores, so their gradient is summed in slices.
    slices = max(min(_MOST_SLICES, _PARTIAL_SUMS // size, cost // PART, batch * places // MOST_TERMS), 1)
    swapped = [[(b, a) for a, b in classes] for classes in axes]
    return {
        "onward": onward,
        "back": back,
        "sums": contraction(m, c * area, filters, narrow._replace(most=MOST_TERMS), swapped, slices),
        "partial": Scratch((slices - 1) * size, dtype),
        "shapes": [batch, groups * m, places, batch, groups * c, area],  # Of the narrow side and the wide.
    }
