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
from ag.native.structs import Array, Struct, Values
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


class Run(Struct):
    """Evenly spaced indices along one axis, and the offset in the source that each contributes."""

    first: int
    length: int
    step: int
    offset: int
    offset_step: int


class Space(Struct):
    """The rows or the terms, which have three indices. The last two are dense in the target or the factor."""

    number: int  # Of channels or images.
    lines: int
    columns: int
    stride: int  # Of the first index, in the target or the factor. The next two are there too.
    lane_stride: int
    group_stride: int
    source_stride: int  # Of the first index.
    most: int  # In a block.


class AxisClass(Struct):
    rows: Run
    terms: Run


class Contraction(Struct):
    groups: int
    source_group: int  # The stride of a group in the source.
    channels: int  # The lanes of a group.
    panel: int  # The lanes that are taken together.
    slices: int  # Ranges of the terms, each with a target of its own.
    spreads: int  # If not 0, the number of images that go the opposite way: see `_spread_images`.
    cost: int
    routine: int  # 0, or the address of `tiles.product` in bfloat16.
    down: int  # The number of classes of the height.
    across: int
    rows: Space
    terms: Space
    classes: Array[AxisClass]  # Those of the height, and then those of the width.


class Planes(Struct):
    """The shape of one side."""

    batch: int
    channels: int
    area: int


Classes = list[Values]  # Of `AxisClass`.


def _run(first: int, length: int, step: int, offset: int, offset_step: int) -> Values:
    return Run.values(first=first, length=length, step=step, offset=offset, offset_step=offset_step)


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


def _classes(positions: Values, taps: Values, size: int, scale: int) -> Classes:
    """Splits the positions by the taps that meet a source of this size, whose stride is `scale`."""
    origin, step, reach = positions.offset, positions.offset_step, taps.offset_step
    ends = {0, positions.length}
    for tap in range(taps.length):
        ends.update(inside(origin + tap * reach, step, size, positions.length))

    def part(run: Values, start: int, stop: int) -> Values:
        offset = (run.offset + start * run.offset_step) * scale
        return _run(run.first + start * run.step, stop - start, run.step, offset, run.offset_step * scale)

    found = []
    for start, stop in itertools.pairwise(sorted(t for t in ends if 0 <= t <= positions.length)):
        at = origin + start * step
        first, last = inside(at if reach > 0 else size - 1 - at, abs(reach), size, taps.length)
        if first < last:
            found.append(AxisClass.values(rows=part(positions, start, stop), terms=part(taps, first, last)))
    return found


def _narrow_classes(axis: Axis, scale: int) -> Classes:
    places = _run(0, axis.narrow, 1, -axis.before, axis.stride)
    return _classes(places, _run(0, axis.kernel, 1, 0, axis.dilation), axis.wide, scale)


def _wide_classes(axis: Axis, scale: int) -> Classes:
    common, found = math.gcd(axis.stride, axis.dilation), []
    period = axis.stride // common  # Taps that are so far apart meet the same positions.
    for tap in range(min(period, axis.kernel)):
        shift, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        positions = _run(first, ceil(axis.wide - first, axis.stride), axis.stride, -shift, 1)
        taps = _run(tap, ceil(axis.kernel - tap, period), period, 0, -axis.dilation // common)
        found += _classes(positions, taps, axis.narrow, scale)
    return found


def arguments(
    batch: int, groups: int, m: int, c: int, h: Axis, w: Axis, dtype: np.dtype, routine: int = 0
) -> dict[str, Any]:
    """For `kernels.py`. A group has m narrow and c wide channels."""
    area, places, taps = h.wide * w.wide, h.narrow * w.narrow, h.kernel * w.kernel
    vector, widest, size = BYTES // dtype.itemsize, PANEL_ROW_BYTES // BYTES, groups * m * c * taps
    cost = min(batch * places * size, 2**62)

    def contraction(
        lanes: int, source_group: int, rows: Values, terms: Values, axes: list[Classes], slices: int = 1,
        spreads: int = 0,
    ) -> Values:  # fmt: skip
        panel = even(ceil(lanes, vector), widest) * vector
        down, across = axes
        return Contraction.values(
            groups=groups, source_group=source_group, channels=lanes, panel=panel, slices=slices, spreads=spreads,
            cost=cost, routine=routine, down=len(down), across=len(across), rows=rows, terms=terms,
            classes=down + across,
        )  # fmt: skip

    def images(lines: int, columns: int, channels: int, source_stride: int) -> Values:
        plane = lines * columns
        return Space.values(
            number=batch, lines=lines, columns=columns, stride=groups * channels * plane, lane_stride=plane,
            group_stride=channels * plane, source_stride=source_stride, most=MOST_ROWS,
        )  # fmt: skip

    narrow = images(h.narrow, w.narrow, m, groups * c * area)
    filters = Space.values(
        number=c, lines=h.kernel, columns=w.kernel, stride=taps, lane_stride=c * taps, group_stride=m * c * taps,
        source_stride=area, most=MOST_ROWS,
    )  # fmt: skip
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
        wide = images(h.wide, w.wide, c, groups * m * places)
        turned = filters._replace(
            number=m, stride=c * taps, lane_stride=taps, source_stride=places, most=most
        )
        back = contraction(c, m * places, wide, turned, [_wide_classes(h, w.narrow), _wide_classes(w, 1)])

    # Small filters are too few parts for the cores, so their gradient is summed in slices.
    slices = max(min(_MOST_SLICES, _PARTIAL_SUMS // size, cost // PART, batch * places // MOST_TERMS), 1)
    swapped = [[AxisClass.values(rows=each.terms, terms=each.rows) for each in classes] for classes in axes]
    return {
        "onward": onward,
        "back": back,
        "sums": contraction(m, c * area, filters, narrow._replace(most=MOST_TERMS), swapped, slices),
        "partial": Scratch((slices - 1) * size, dtype),
        "narrow_side": Planes.values(batch=batch, channels=groups * m, area=places),
        "wide_side": Planes.values(batch=batch, channels=groups * c, area=area),
    }
