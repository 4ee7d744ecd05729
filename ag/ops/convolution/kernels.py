"""Runs the contractions of `layout.py`.

A part computes one block of rows for one panel of lanes. The terms of each element are cut by shapes alone, so the
result does not depend on how the rows are shared out.
"""

import numpy as np

from ag.kernels.gemm import PLAIN, TRANSPOSED, pack, packed_stride
from ag.kernels.gemm_tiles import PANEL_ROW_BYTES, WIDTH
from ag.kernels.rows import add_row, copy_row, fill_row, sum_row
from ag.kernels.summation import RUN, SHORT, carry, finish
from ag.kernels.tiles import BLOCK, Offsets, product
from ag.kernels.vectors import LANES
from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    Pointer,
    address_of,
    call,
    pointer,
    prefetch,
)
from ag.native.jit.scratch import check_fits, inner_scratch
from ag.native.structs import Struct
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.native.threads.pool import spare_cores
from ag.ops.convolution.layout import (
    MOST_ROWS,
    MOST_TERMS,
    PART,
    AxisClass,
    Contraction,
    Planes,
    Run,
    Space,
    ceil,
    even,
    inside,
)
from ag.runtime.packing import packed_copy

_ENTRIES = MOST_ROWS + MOST_TERMS + BLOCK  # Packing rounds the terms up to whole vectors.
_FEWEST_ROWS = 128
_LARGE_FILTER = 512  # A layer whose filters have so many elements does not stay in the cache.

check_fits(_ENTRIES * (PANEL_ROW_BYTES + 16))


class _Range(Struct):
    start: int
    size: int


class _Box(Struct):
    """A block of rows or terms."""

    items: _Range  # Channels or images.
    lines: _Range
    columns: _Range
    pitch: int  # Of the items in scratch memory.


def _divide(room: Pointer) -> tuple[Pointer, Pointer, Offsets, Offsets, _Box, _Box]:
    """Scratch memory holds a block of the target and one of the factor, their tables, and their boxes."""
    tables = Offsets.at(address_of(room + _ENTRIES * WIDTH))
    boxes = _Box.at(address_of(tables[MOST_ROWS + MOST_TERMS]))
    return room, room + MOST_ROWS * WIDTH, tables, tables[MOST_ROWS], boxes[0], boxes[1]


def _pitch(space: Space, area: int) -> int:
    """An odd pitch spreads over the cache's sets. Dense filters have none, so that they move in one piece."""
    return area if area == space.stride else area | 1


def _cut_range(piece: _Range, length: int, size: int, number: int) -> int:
    """Finds one of the pieces of this size, counting round and round, and gives how many there are."""
    pieces = max(ceil(length, size), 1)
    piece.start = number % pieces * size
    piece.size = min(size, length - piece.start)
    return pieces


@Linked
def _cut(box: _Box, space: Space, most: int, number: int) -> int:
    """Finds one of the blocks that hold up to `most` elements, and gives how many there are."""
    height, width = space.lines, space.columns
    across = _cut_range(box.columns, width, even(width, most), number)
    down = _cut_range(box.lines, height, even(height, most // width), number // across)
    items = even(space.number, most // _pitch(space, height * width))
    count = across * down * _cut_range(box.items, space.number, items, number // (across * down))
    box.pitch = _pitch(space, box.lines.size * box.columns.size)
    return count


def _corner(box: _Box, space: Space, group: int, lane: int) -> int:
    """Where a block starts in the target or the factor."""
    start = group * space.group_stride + lane * space.lane_stride + box.items.start * space.stride
    return start + box.lines.start * space.columns + box.columns.start


def _clip(run: Run, within: _Range) -> tuple[int, int]:
    return inside(run.first - within.start, run.step, within.size, run.length)


@Linked
def _meets(axis_class: AxisClass, outer: _Range, inner: _Range) -> int:
    """Whether it has rows in the outer range and terms in the inner one."""
    (top, bottom), (left, right) = _clip(axis_class.rows, outer), _clip(axis_class.terms, inner)
    return 1 if (top < bottom) & (left < right) else 0


@Linked
def _list(table: Offsets, box: _Box, stride: int, down: Run, across: Run, width: int) -> int:
    """Lists the offsets of a class's elements in the source and in scratch memory, and gives how many the box holds."""
    (top, bottom), (left, right) = _clip(down, box.lines), _clip(across, box.columns)
    source_step, step, n = across.offset_step, across.step * width, 0
    for i in range(top, bottom):
        source = box.items.start * stride + down.offset + i * down.offset_step + across.offset
        line = down.first + i * down.step - box.lines.start
        place = (line * box.columns.size + across.first - box.columns.start) * width
        for j in range(left, right):
            table[n].in_a, table[n].in_other = source + j * source_step, place + j * step
            n += 1
    pitch = box.pitch * width
    for j in range(n, n * box.items.size):
        table[j].in_a, table[j].in_other = table[j - n].in_a + stride, table[j - n].in_other + pitch
    return n * box.items.size


def _take(block: Pointer, factor: Pointer, lanes: int, box: _Box, space: Space) -> None:
    """Packs a box of the factor."""
    count, area, stride = box.items.size, box.lines.size * box.columns.size, space.stride
    if space.lane_stride == 1:
        pack(block, lanes, count, factor, stride, PLAIN)
        return
    if area == stride:
        count, area = 1, count * area
    for i in range(count):
        pack(block + i * box.pitch * WIDTH, lanes, area, factor + i * stride, space.lane_stride, TRANSPOSED)


def _put(target: Pointer, source: Pointer, n: int, add: int) -> None:
    if add:
        add_row(target, 1.0, source, n)
    else:
        copy_row(target, source, n)


def _give(
    target: Pointer,
    add: int,
    block: Pointer,
    pitch: int,
    turned: Pointer,
    lanes: int,
    box: _Box,
    space: Space,
) -> None:
    """Transposes a finished block into the target, by way of `turned`."""
    count, area, stride = box.items.size, box.lines.size * box.columns.size, space.stride
    if space.lane_stride == 1:
        for i in range(count):
            _put(target + i * stride, block + i * pitch, lanes, add)
        return
    if area == stride:
        count, area = 1, count * area
    for i in range(count):
        for q in range(0, lanes, LANES):  # The processor cannot follow more streams than that.
            for j in range(0, area, WIDTH):
                n, together = min(WIDTH, area - j), min(LANES, lanes - q)
                pack(turned, n, together, block + ((i * box.pitch + j) * pitch + q), pitch, TRANSPOSED)
                for lane in range(together):
                    run = target + (i * stride + (q + lane) * space.lane_stride + j)
                    for ahead in range(WIDTH, 2 * WIDTH, LANES):
                        prefetch(run + ahead)
                    _put(run, turned + lane * WIDTH, n, add)


def _product(
    work: Contraction, c: Pointer, add: int, a: Pointer, rows: Offsets, m: int, n: int, b: Pointer, terms: Offsets,
    k: int, ahead: int,
) -> None:  # fmt: skip
    if work.routine:
        call(work.routine, c, add, a, rows, m, n, b, terms, k, ahead)
    else:
        product(c, add, a, rows, m, n, b, terms, k, ahead)


def _contract_parts(
    start: int, stop: int, target: Pointer, add: int, bias: Pointer, factor: Pointer, source: Pointer,
    partial: Pointer, work: Contraction, most: int, blocks: int, copy: int,
) -> None:  # fmt: skip
    rows, terms, slices, panel = work.rows, work.terms, work.slices, work.panel
    panels = ceil(work.channels, panel)
    sums, packed, row_table, term_table, outer, inner = _divide(inner_scratch(target))
    depth = _cut(inner, terms, terms.most, 0)
    for part in range(start, stop):
        lane, block = part % panels * panel, part // panels
        piece, group = block // blocks % slices, block // blocks // slices
        lanes, image = min(panel, work.channels - lane), source + group * work.source_group
        _cut(outer, rows, most, block % blocks)
        used, totals = (outer.items.size - 1) * outer.pitch + outer.lines.size * outer.columns.size, 0
        fill_row(sums, 0.0, panel)
        if bias:
            copy_row(sums, bias + (group * work.channels + lane), lanes)
        for i in range(1, used):
            copy_row(sums + i * panel, sums, panel)
        first = depth * piece // slices
        for number in range(first, depth * (piece + 1) // slices):
            _cut(inner, terms, terms.most, number)
            length, taken = inner.items.size * terms.stride * WIDTH, packed
            if copy:
                skipped = (group * work.channels + lane) * packed_stride(terms.lane_stride)
                taken = pointer(copy, factor) + (skipped + inner.items.start * terms.stride * WIDTH)
            else:
                _take(packed, factor + _corner(inner, terms, group, lane), lanes, inner, terms)
            # The next block reads the same places in the following channels or images.
            ahead = inner.items.size * terms.source_stride if inner.lines.size == terms.lines else 0
            for i in range(work.down):
                down = work.classes[i]
                if not _meets(down, outer.lines, inner.lines):
                    continue
                for j in range(work.across):
                    across = work.classes[work.down + j]
                    if copy:  # It comes from memory, so each class fetches a share of the next block.
                        for at in range(
                            (i * work.across + j) * LANES, length, work.down * work.across * LANES
                        ):
                            prefetch(taken + (length + at))
                    if _meets(across, outer.columns, inner.columns):
                        m = _list(row_table, outer, rows.source_stride, down.rows, across.rows, panel)
                        k = _list(term_table, inner, terms.source_stride, down.terms, across.terms, WIDTH)
                        _product(work, sums, 1, image, row_table, m, lanes, taken, term_table, k, ahead)
            totals = carry(totals, number - first, sums, used * panel)
        finish(totals)
        own = partial + (piece - 1) * work.groups * rows.group_stride if piece else target
        _give(
            own + _corner(outer, rows, group, lane),
            0 if piece else add,
            sums,
            panel,
            packed,
            lanes,
            outer,
            rows,
        )


def _list_evenly(table: Offsets, n: int, stride: int, pitch: int) -> None:
    for i in range(n):
        table[i].in_a, table[i].in_other = i * stride, i * pitch


def _spread_images(
    start: int,
    stop: int,
    wide: Pointer,
    add: int,
    bias: Pointer,
    weight: Pointer,
    narrow: Pointer,
    work: Contraction,
) -> None:
    """The way to a wide side with too few channels to fill a vector. `work` describes the opposite way.

    The lanes are channels and taps together. Each place of the filter gets its whole patch, and adds it to the image.
    """
    rows, terms, m = work.rows, work.terms, work.channels
    sums, packed, row_table, term_table, outer, inner = _divide(inner_scratch(wide))
    c, area, places, length = terms.number, terms.source_stride, rows.lane_stride, terms.lane_stride
    blocks, patches = _cut(outer, rows, rows.most, 0), _cut(inner, terms, terms.most, 0)
    for part in range(start, stop):
        image, group = wide + part * c * area, part % work.groups
        if not add:
            for channel in range(c):
                fill_row(image + channel * area, bias[group * c + channel] if bias else 0.0, area)
        for number in range(blocks * patches):
            _cut(outer, rows, rows.most, number // patches)
            _cut(inner, terms, terms.most, number % patches)
            count = outer.lines.size * outer.columns.size
            lanes = inner.items.size * inner.lines.size * inner.columns.size
            pitch = ceil(lanes, LANES) * LANES
            _list_evenly(row_table, count, 1, pitch)
            for p in range(0, m, SHORT):
                depth = min(SHORT, m - p)
                _list_evenly(term_table, depth, places, WIDTH)
                pack(packed, lanes, depth, weight + _corner(inner, terms, group, p), length, PLAIN)
                source = narrow + _corner(outer, rows, part, p)
                _product(work, sums, p, source, row_table, count, lanes, packed, term_table, depth, 2 * LANES)
            for i in range(work.down):
                down = work.classes[i]
                if not _meets(down, outer.lines, inner.lines):
                    continue
                for j in range(work.across):
                    across = work.classes[work.down + j]
                    if _meets(across, outer.columns, inner.columns):
                        count = _list(row_table, outer, 0, down.rows, across.rows, pitch)
                        for t in range(_list(term_table, inner, area, down.terms, across.terms, 1)):
                            _scatter(
                                image + term_table[t].in_a, sums + term_table[t].in_other, row_table, count
                            )


def _scatter(target: Pointer, source: Pointer, table: Offsets, n: int) -> None:
    for i in range(n):
        target[table[i].in_a] += source[table[i].in_other]


@Linked
def contract(
    target: Pointer,
    add: int,
    bias: Pointer,
    factor: Pointer,
    source: Pointer,
    partial: Pointer,
    work: Contraction,
    copy: int,
) -> None:
    """Adds to the target, or else sets it, with a `bias` that may be null. `copy` is 0, or a packed factor."""
    rows, box = work.rows, _Box.on_stack()
    if work.spreads:
        parts = work.spreads * work.groups
        grain = max(PART * parts // work.cost, 1)
        parallel_for(parts, grain, _spread_images, target, add, bias, factor, source, work)
        return
    if rows.number == 0:
        return
    most, others = rows.most, work.groups * work.slices * ceil(work.channels, work.panel)
    blocks, cores = _cut(box, rows, most, 0), min(1 + spare_cores(), work.cost // PART)
    # Each block transposes the factor again, so blocks shrink only until the cores have nearly equal shares.
    while cores > 1 and most > _FEWEST_ROWS and 8 * (-(others * blocks) % cores) > others * blocks:
        most //= 2
        blocks = _cut(box, rows, most, 0)
    parts = others * blocks
    grain = max(PART * parts // max(work.cost, 1), 1) if cores > 1 else parts
    parallel_for(
        parts, grain, _contract_parts, target, add, bias, factor, source, partial, work, most, blocks, copy
    )
    size = work.groups * rows.group_stride
    for piece in range(work.slices - 1):
        add_row(target, 1.0, partial + piece * size, size)


def _sum_channels(
    start: int, stop: int, d_bias: Pointer, d_out: Pointer, batch: int, channels: int, area: int
) -> None:
    for channel in range(start, stop):
        total = np.float64(0)
        for image in range(batch):
            plane = d_out + (image * channels + channel) * area
            for j in range(0, area, RUN):
                total += sum_row(plane + j, min(RUN, area - j))
        d_bias[channel] += total


@Linked
def add_bias_gradient(d_bias: Pointer, d_out: Pointer, batch: int, channels: int, area: int) -> None:
    parallel_for(
        channels, rows_per_part(batch * area // 2), _sum_channels, d_bias, d_out, batch, channels, area
    )


def forward(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    onward: Contraction,
    back: Contraction,
    transposed: int,
    weight_is_param: int,
) -> None:
    filters, copy = onward.terms, 0
    # The blocks are then pieces of the panels that a matrix product would read.
    fits = (onward.channels % WIDTH == 0) & (filters.stride <= filters.most)
    if (weight_is_param != 0) & (transposed == 0) & fits & (filters.lane_stride >= _LARGE_FILTER):
        k = filters.lane_stride
        copy = packed_copy(weight, onward.groups * onward.channels, k, k, TRANSPOSED, 0, 0)
    contract(out, 0, bias, weight, x, pointer(0, x), back if transposed else onward, copy)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, unset_weight: int,
    d_bias: Pointer, narrow_side: Planes, wide_side: Planes, onward: Contraction, back: Contraction, sums: Contraction,
    partial: Pointer, transposed: int,
) -> None:  # fmt: skip
    null, result = pointer(0, x), wide_side if transposed else narrow_side
    if d_bias:
        add_bias_gradient(d_bias, d_out, result.batch, result.channels, result.area)
    if d_weight:
        narrow, wide = (x, d_out) if transposed else (d_out, x)
        contract(d_weight, not unset_weight, null, narrow, wide, partial, sums, 0)
    if d_x:
        contract(d_x, not unset_x, null, weight, d_out, null, onward if transposed else back, 0)
