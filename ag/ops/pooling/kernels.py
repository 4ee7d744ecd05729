"""The kernels of max and average pooling. Each splits its planes over the cores."""

import functools
from math import inf

from ag.kernels.rows import add_row, copy_row, fill_row, sum_row
from ag.kernels.summation import RUN, carry, finish, sum_of
from ag.kernels.window_maxima import maxima_by, plane_maximum
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.specialize import real
from ag.native.structs import Struct
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.runtime.plan import Kernel


class Axis(Struct):
    """`windows` windows over `size` elements. Without a kernel size they are spread evenly."""

    size: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    count_padding: int


class Window(Struct):
    """Along one axis."""

    start: int  # Its first tap within the input.
    taps: int  # How many lie within the input.
    divisor: int  # Of a mean.


@Linked
def _list_windows(table: Window, axis: Axis) -> None:
    size, count, kernel, padding, dilation = axis.size, axis.windows, axis.kernel, axis.padding, axis.dilation
    for i in range(count):
        origin = i * axis.stride - padding
        if kernel:
            start = origin % dilation if origin < 0 else origin
            taps = max(min(origin + kernel * dilation, size) - start + dilation - 1, 0) // dilation
        else:
            start = i * size // count
            taps = ((i + 1) * size + count - 1) // count - start
        table[i].start, table[i].taps = start, taps
        table[i].divisor = min(kernel, size + padding - origin) if axis.count_padding else taps


# Maxima


@functools.cache
def max_forward(stride: int) -> Kernel:
    """The kernel that has a window in each lane for this stride along a row. With 0 it takes one at a time."""
    maxima = maxima_by(max(stride, 1))

    def by_vectors(
        y: Pointer, found: Pointer, columns: int, image: Pointer, width: int, top: int, lines: int, gap_down: int,
        before: int, taps: int, gap: int, across: Window,
    ) -> None:  # fmt: skip
        if taps == stride and gap == 1:  # Windows that only touch are the usual ones, and are unrolled.
            maxima(y, found, columns, image, width, top, lines, gap_down, before, stride, 1)
        else:
            maxima(y, found, columns, image, width, top, lines, gap_down, before, taps, gap)

    max_row = by_vectors if stride else _one_by_one

    def max_planes(
        start: int, stop: int, out: Pointer, x: Pointer, places: Pointer, area: int, width: int, rows: int,
        columns: int, down: Window, across: Window, gap_down: int, gap: int, taps: int, before: int,
    ) -> None:  # fmt: skip
        for plane in range(start, stop):
            for row in range(rows):
                at, top, lines = (plane * rows + row) * columns, down[row].start * width, down[row].taps
                max_row(
                    out + at, places + at, columns, x + plane * area, width, top, lines, gap_down, before, taps, gap,
                    across,
                )  # fmt: skip

    def forward(
        out: Pointer, x: Pointer, places: Pointer, planes: int, grain: int, area: int, width: int, rows: int,
        columns: int, h: Axis, w: Axis, down: Window, across: Window, gap_down: int, gap: int, taps: int, before: int,
    ) -> None:  # fmt: skip
        _list_windows(down, h)
        _list_windows(across, w)
        parallel_for(
            planes, grain, max_planes, out, x, places, area, width, rows, columns, down, across, gap_down, gap, taps,
            before,
        )  # fmt: skip

    return forward


def _one_by_one(
    y: Pointer, found: Pointer, columns: int, image: Pointer, width: int, top: int, lines: int, gap_down: int,
    before: int, taps: int, gap: int, across: Window,
) -> None:  # fmt: skip
    for column in range(columns):
        best, place = -inf, -1
        for i in range(lines):
            for j in range(across[column].taps):
                here = top + i * gap_down + across[column].start + j * gap
                wins = (image[here] > best) | (image[here] != image[here]) | (place < 0)
                best, place = image[here] if wins else best, here if wins else place
        y[column], found[column] = best, place


def _maxima(start: int, stop: int, out: Pointer, x: Pointer, places: Pointer, area: int) -> None:
    for plane in range(start, stop):
        plane_maximum(out + plane, places + plane, x + plane * area, area)


def global_max(out: Pointer, x: Pointer, places: Pointer, planes: int, grain: int, area: int) -> None:
    parallel_for(planes, grain, _maxima, out, x, places, area)


def _max_planes_backward(
    start: int, stop: int, d_out: Pointer, d_x: Pointer, unset: int, places: Pointer, area: int, rows: int,
    columns: int, repeated: int,
) -> None:  # fmt: skip
    totals = 0
    for plane in range(start, stop):
        if unset:
            fill_row(d_x + plane * area, 0.0, area)
        for i in range(plane * rows * columns, (plane + 1) * rows * columns):
            if places[i] >= 0:
                d_x[plane * area + places[i]] += d_out[i]
                if repeated:
                    totals = carry(totals, i, d_x + (plane * area + places[i]), 1)
    finish(totals)


def max_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, places: Pointer, planes: int, grain: int, area: int, rows: int,
    columns: int, repeated: int,
) -> None:  # fmt: skip
    parallel_for(
        planes, grain, _max_planes_backward, d_out, d_x, unset_x, places, area, rows, columns, repeated
    )


# Averages


def line_pitch(width: int) -> int:
    """The lines of two parts do not share a cache line."""
    return width + 32


def _means(start: int, stop: int, out: Pointer, x: Pointer, area: int, divisor: int) -> None:
    for plane in range(start, stop):
        run = x + plane * area
        out[plane] = (sum_row(run, area) if area <= RUN else sum_of(area, run)) / real(divisor)


def global_average(out: Pointer, x: Pointer, planes: int, area: int, divisor: int) -> None:
    parallel_for(planes, rows_per_part(area // 2), _means, out, x, area, divisor)


def _means_backward(
    start: int, stop: int, d_out: Pointer, d_x: Pointer, unset: int, area: int, divisor: int
) -> None:
    for plane in range(start, stop):
        run, share = d_x + plane * area, d_out[plane] / real(divisor)
        if unset:
            fill_row(run, 0.0 + share, area)  # As if added to zeros, which turns -0 into 0.
        else:
            for j in range(area):
                run[j] += share


def global_average_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, planes: int, area: int, divisor: int
) -> None:
    parallel_for(planes, rows_per_part(area // 2), _means_backward, d_out, d_x, unset_x, area, divisor)


def _average_planes(
    start: int, stop: int, out: Pointer, x: Pointer, lines: Pointer, grain: int, area: int, width: int, rows: int,
    columns: int, down: Window, across: Window, divisor: int,
) -> None:  # fmt: skip
    line = lines + start // grain * line_pitch(width)
    for plane in range(start, stop):
        for row in range(rows):
            top, y = x + (plane * area + down[row].start * width), out + (plane * rows + row) * columns
            copy_row(line, top, width)
            totals = 0
            for i in range(1, down[row].taps):
                add_row(line, 1.0, top + i * width, width)
                totals = carry(totals, i, line, width)
            finish(totals)
            for column in range(columns):
                window = across[column]
                total = sum_of(window.taps, line + window.start)
                y[column] = total / real(divisor if divisor else down[row].divisor * window.divisor)


def average_forward(
    out: Pointer, x: Pointer, lines: Pointer, planes: int, grain: int, area: int, width: int, rows: int, columns: int,
    h: Axis, w: Axis, down: Window, across: Window, divisor: int,
) -> None:  # fmt: skip
    _list_windows(down, h)
    _list_windows(across, w)
    parallel_for(
        planes, grain, _average_planes, out, x, lines, grain, area, width, rows, columns, down, across, divisor
    )  # fmt: skip


def _average_planes_backward(
    start: int, stop: int, d_out: Pointer, d_x: Pointer, unset: int, lines: Pointer, grain: int, area: int, width: int,
    rows: int, columns: int, down: Window, across: Window, divisor: int, repeated: int,
) -> None:  # fmt: skip
    line, totals = lines + start // grain * line_pitch(width), 0
    for plane in range(start, stop):
        if unset:
            fill_row(d_x + plane * area, 0.0, area)
        for row in range(rows):
            top, g = d_x + (plane * area + down[row].start * width), d_out + (plane * rows + row) * columns
            for j in range(width):
                line[j] = 0.0
            line_totals = 0
            for column in range(columns):
                window = across[column]
                share = g[column] / real(divisor if divisor else down[row].divisor * window.divisor)
                for j in range(window.taps):
                    line[window.start + j] += share
                if repeated:
                    line_totals = carry(line_totals, column, line + window.start, window.taps)
            finish(line_totals)
            for i in range(down[row].taps):
                add_row(top + i * width, 1.0, line, width)
            if repeated:
                totals = carry(totals, row, top, down[row].taps * width)
    finish(totals)


def average_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, lines: Pointer, planes: int, grain: int, area: int, width: int,
    rows: int, columns: int, h: Axis, w: Axis, down: Window, across: Window, divisor: int, repeated: int,
) -> None:  # fmt: skip
    _list_windows(down, h)  # An adjoint runs this kernel without the forward one.
    _list_windows(across, w)
    parallel_for(
        planes, grain, _average_planes_backward, d_out, d_x, unset_x, lines, grain, area, width, rows, columns, down,
        across, divisor, repeated,
    )  # fmt: skip
