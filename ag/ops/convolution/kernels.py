"""Runs the contractions of `layout.py`.

A part computes one block of rows for one panel of lanes. The terms of each element are cut by shapes alone, so the
result does not depend on how the rows are shared out.
"""

import numpy as np

from ag.kernels.gemm import PLAIN, TRANSPOSED, pack
from ag.kernels.gemm_tiles import PANEL_ROW_BYTES, WIDTH
from ag.kernels.rows import add_row, copy_row, fill_row, sum_row
from ag.kernels.summation import RUN, SHORT, carry, finish
from ag.kernels.tiles import BLOCK, product
from ag.kernels.vectors import LANES
from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    pointer,
    prefetch,
    stack_words,
    words,
)
from ag.native.jit.scratch import check_fits, inner_scratch
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.native.threads.pool import spare_cores
from ag.ops.convolution.layout import (
    ACROSS,
    CHANNELS,
    CLASSES,
    COLUMNS,
    COST,
    DOWN,
    FIRST,
    GROUP_STRIDE,
    GROUPS,
    LANE_STRIDE,
    LENGTH,
    LINES,
    MOST,
    MOST_ROWS,
    MOST_TERMS,
    NUMBER,
    OFFSET,
    OFFSET_STEP,
    PANEL,
    PART,
    ROWS,
    RUN_WORDS,
    SLICES,
    SOURCE_GROUP,
    SOURCE_STRIDE,
    SPREADS,
    STEP,
    STRIDE,
    TERMS,
    ceil,
    even,
    inside,
)

# A box is a block of rows or terms: its start along each index, its size along each, and the pitch of the first
# index in scratch memory.
_START, _SIZE, _PITCH, _BOX = 0, 3, 6, 7
_ENTRIES = MOST_ROWS + MOST_TERMS + BLOCK  # Packing rounds the terms up to whole vectors.
_FEWEST_ROWS = 128

check_fits(_ENTRIES * (PANEL_ROW_BYTES + 16))


def _divide(room: Pointer) -> tuple[Pointer, Pointer, Words, Words, Words, Words]:
    """Scratch memory holds a block of the target and one of the factor, their tables, and their boxes."""
    tables = words(address_of(room + _ENTRIES * WIDTH))
    boxes = tables + 2 * (MOST_ROWS + MOST_TERMS)
    return room, room + MOST_ROWS * WIDTH, tables, tables + 2 * MOST_ROWS, boxes, boxes + _BOX


def _pitch(space: Words, area: int) -> int:
    """An odd pitch spreads over the cache's sets. Dense filters have none, so that they move in one piece."""
    return area if area == space[STRIDE] else area | 1


@Linked
def _cut(box: Words, space: Words, most: int, number: int) -> int:
    """Finds one of the blocks that hold up to `most` elements, and gives how many there are."""
    height, width = space[LINES], space[COLUMNS]
    box[_SIZE + 2], box[_SIZE + 1] = even(width, most), even(height, most // width)
    box[_SIZE], count = even(space[NUMBER], most // _pitch(space, height * width)), 1
    for k in range(2, -1, -1):
        size = box[_SIZE + k]
        blocks = max(ceil(space[k], size), 1)
        box[_START + k], number, count = number % blocks * size, number // blocks, count * blocks
        box[_SIZE + k] = min(size, space[k] - box[_START + k])
    box[_PITCH] = _pitch(space, box[_SIZE + 1] * box[_SIZE + 2])
    return count


def _corner(box: Words, space: Words, group: int, lane: int) -> int:
    """Where a block starts in the target or the factor."""
    start = group * space[GROUP_STRIDE] + lane * space[LANE_STRIDE] + box[_START] * space[STRIDE]
    return start + box[_START + 1] * space[COLUMNS] + box[_START + 2]


def _clip(run: Words, box: Words, k: int) -> tuple[int, int]:
    return inside(run[FIRST] - box[_START + k], run[STEP], box[_SIZE + k], run[LENGTH])


def _class(work: Words, number: int) -> Words:
    return work + (CLASSES + 2 * RUN_WORDS * number)


@Linked
def _meets(runs: Words, outer: Words, inner: Words, k: int) -> int:
    """Whether a class of axis k has rows in the outer box and terms in the inner one."""
    (top, bottom), (left, right) = _clip(runs, outer, k), _clip(runs + RUN_WORDS, inner, k)
    return 1 if (top < bottom) & (left < right) else 0


@Linked
def _list(table: Words, box: Words, stride: int, down: Words, across: Words, width: int) -> int:
    """Lists the offsets of a class's elements in the source and in scratch memory, and gives how many the box holds."""
    (top, bottom), (left, right) = _clip(down, box, 1), _clip(across, box, 2)
    source_step, step, n = across[OFFSET_STEP], across[STEP] * width, 0
    for i in range(top, bottom):
        source = box[_START] * stride + down[OFFSET] + i * down[OFFSET_STEP] + across[OFFSET]
        line = down[FIRST] + i * down[STEP] - box[_START + 1]
        place = (line * box[_SIZE + 2] + across[FIRST] - box[_START + 2]) * width
        for j in range(left, right):
            table[n], table[n + 1], n = source + j * source_step, place + j * step, n + 2
    pitch = box[_PITCH] * width
    for j in range(n, n * box[_SIZE], 2):
        table[j], table[j + 1] = table[j - n] + stride, table[j - n + 1] + pitch
    return n // 2 * box[_SIZE]


def _take(block: Pointer, factor: Pointer, lanes: int, box: Words, space: Words) -> None:
    """Packs a box of the factor."""
    count, area, stride = box[_SIZE], box[_SIZE + 1] * box[_SIZE + 2], space[STRIDE]
    if space[LANE_STRIDE] == 1:
        pack(block, lanes, count, factor, stride, PLAIN)
        return
    if area == stride:
        count, area = 1, count * area
    for i in range(count):
        pack(
            block + i * box[_PITCH] * WIDTH, lanes, area, factor + i * stride, space[LANE_STRIDE], TRANSPOSED
        )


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
    box: Words,
    space: Words,
) -> None:
    """Transposes a finished block into the target, by way of `turned`."""
    count, area, stride = box[_SIZE], box[_SIZE + 1] * box[_SIZE + 2], space[STRIDE]
    if space[LANE_STRIDE] == 1:
        for i in range(count):
            _put(target + i * stride, block + i * pitch, lanes, add)
        return
    if area == stride:
        count, area = 1, count * area
    for i in range(count):
        for q in range(0, lanes, LANES):  # The processor cannot follow more streams than that.
            for j in range(0, area, WIDTH):
                n, together = min(WIDTH, area - j), min(LANES, lanes - q)
                pack(turned, n, together, block + ((i * box[_PITCH] + j) * pitch + q), pitch, TRANSPOSED)
                for lane in range(together):
                    run = target + (i * stride + (q + lane) * space[LANE_STRIDE] + j)
                    for ahead in range(WIDTH, 2 * WIDTH, LANES):
                        prefetch(run + ahead)
                    _put(run, turned + lane * WIDTH, n, add)


def _contract_parts(
    start: int, stop: int, target: Pointer, add: int, bias: Pointer, factor: Pointer, source: Pointer,
    partial: Pointer, work: Words, most: int, blocks: int,
) -> None:  # fmt: skip
    rows, terms, slices, panel = work + ROWS, work + TERMS, work[SLICES], work[PANEL]
    panels = ceil(work[CHANNELS], panel)
    sums, packed, row_table, term_table, outer, inner = _divide(inner_scratch(target))
    depth = _cut(inner, terms, terms[MOST], 0)
    for part in range(start, stop):
        lane, block = part % panels * panel, part // panels
        piece, group = block // blocks % slices, block // blocks // slices
        lanes, image = min(panel, work[CHANNELS] - lane), source + group * work[SOURCE_GROUP]
        _cut(outer, rows, most, block % blocks)
        used, totals = (outer[_SIZE] - 1) * outer[_PITCH] + outer[_SIZE + 1] * outer[_SIZE + 2], 0
        fill_row(sums, 0.0, panel)
        if bias:
            copy_row(sums, bias + (group * work[CHANNELS] + lane), lanes)
        for i in range(1, used):
            copy_row(sums + i * panel, sums, panel)
        first = depth * piece // slices
        for number in range(first, depth * (piece + 1) // slices):
            _cut(inner, terms, terms[MOST], number)
            _take(packed, factor + _corner(inner, terms, group, lane), lanes, inner, terms)
            # The next block reads the same places in the following channels or images.
            ahead = inner[_SIZE] * terms[SOURCE_STRIDE] if inner[_SIZE + 1] == terms[LINES] else 0
            for i in range(work[DOWN]):
                down = _class(work, i)
                for j in range(work[ACROSS] if _meets(down, outer, inner, 1) else 0):
                    across = _class(work, work[DOWN] + j)
                    if _meets(across, outer, inner, 2):
                        m = _list(row_table, outer, rows[SOURCE_STRIDE], down, across, panel)
                        k = _list(
                            term_table,
                            inner,
                            terms[SOURCE_STRIDE],
                            down + RUN_WORDS,
                            across + RUN_WORDS,
                            WIDTH,
                        )
                        product(sums, 1, image, row_table, m, lanes, packed, term_table, k, ahead)
            totals = carry(totals, number - first, sums, used * panel)
        finish(totals)
        own = partial + (piece - 1) * work[GROUPS] * rows[GROUP_STRIDE] if piece else target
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


def _list_evenly(table: Words, n: int, stride: int, pitch: int) -> None:
    for i in range(n):
        table[2 * i], table[2 * i + 1] = i * stride, i * pitch


def _spread_images(
    start: int,
    stop: int,
    wide: Pointer,
    add: int,
    bias: Pointer,
    weight: Pointer,
    narrow: Pointer,
    work: Words,
) -> None:
    """The way to a wide side with too few channels to fill a vector. `work` describes the opposite way.

    The lanes are channels and taps together. Each place of the filter gets its whole patch, and adds it to the image.
    """
    rows, terms, m = work + ROWS, work + TERMS, work[CHANNELS]
    sums, packed, row_table, term_table, outer, inner = _divide(inner_scratch(wide))
    c, area, places, length = terms[NUMBER], terms[SOURCE_STRIDE], rows[LANE_STRIDE], terms[LANE_STRIDE]
    blocks, patches = _cut(outer, rows, rows[MOST], 0), _cut(inner, terms, terms[MOST], 0)
    for part in range(start, stop):
        image, group = wide + part * c * area, part % work[GROUPS]
        for channel in range(0 if add else c):
            fill_row(image + channel * area, bias[group * c + channel] if bias else 0.0, area)
        for number in range(blocks * patches):
            _cut(outer, rows, rows[MOST], number // patches)
            _cut(inner, terms, terms[MOST], number % patches)
            count = outer[_SIZE + 1] * outer[_SIZE + 2]
            lanes = inner[_SIZE] * inner[_SIZE + 1] * inner[_SIZE + 2]
            pitch = ceil(lanes, LANES) * LANES
            _list_evenly(row_table, count, 1, pitch)
            for p in range(0, m, SHORT):
                depth = min(SHORT, m - p)
                _list_evenly(term_table, depth, places, WIDTH)
                pack(packed, lanes, depth, weight + _corner(inner, terms, group, p), length, PLAIN)
                source = narrow + _corner(outer, rows, part, p)
                product(sums, p, source, row_table, count, lanes, packed, term_table, depth, 2 * LANES)
            for i in range(work[DOWN]):
                down = _class(work, i)
                for j in range(work[ACROSS] if _meets(down, outer, inner, 1) else 0):
                    across = _class(work, work[DOWN] + j)
                    if _meets(across, outer, inner, 2):
                        count = _list(row_table, outer, 0, down, across, pitch)
                        for t in range(
                            _list(term_table, inner, area, down + RUN_WORDS, across + RUN_WORDS, 1)
                        ):
                            _scatter(
                                image + term_table[2 * t], sums + term_table[2 * t + 1], row_table, count
                            )


def _scatter(target: Pointer, source: Pointer, table: Words, n: int) -> None:
    for i in range(n):
        target[table[2 * i]] += source[table[2 * i + 1]]


@Linked
def _contract(
    target: Pointer, add: int, bias: Pointer, factor: Pointer, source: Pointer, partial: Pointer, work: Words
) -> None:
    """Adds to the target, or else sets it, with a `bias` that may be null."""
    rows, box = work + ROWS, words(stack_words())
    if work[SPREADS]:
        parts = work[SPREADS] * work[GROUPS]
        grain = max(PART * parts // work[COST], 1)
        parallel_for(parts, grain, _spread_images, target, add, bias, factor, source, work)
        return
    if rows[NUMBER] == 0:
        return
    most, others = rows[MOST], work[GROUPS] * work[SLICES] * ceil(work[CHANNELS], work[PANEL])
    blocks, cores = _cut(box, rows, most, 0), min(1 + spare_cores(), work[COST] // PART)
    # Each block transposes the factor again, so blocks shrink only until the cores have nearly equal shares.
    while cores > 1 and most > _FEWEST_ROWS and 8 * (-(others * blocks) % cores) > others * blocks:
        most //= 2
        blocks = _cut(box, rows, most, 0)
    parts = others * blocks
    grain = max(PART * parts // max(work[COST], 1), 1) if cores > 1 else parts
    parallel_for(
        parts, grain, _contract_parts, target, add, bias, factor, source, partial, work, most, blocks
    )
    size = work[GROUPS] * rows[GROUP_STRIDE]
    for piece in range(work[SLICES] - 1):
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
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, onward: Words, back: Words, transposed: int
) -> None:
    _contract(out, 0, bias, weight, x, pointer(0, x), back if transposed else onward)


def backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, unset_x: int, d_weight: Pointer, unset_weight: int,
    d_bias: Pointer, shapes: Words, onward: Words, back: Words, sums: Words, partial: Pointer, transposed: int,
) -> None:  # fmt: skip
    null, shape = pointer(0, x), shapes + 3 * transposed
    if d_bias:
        add_bias_gradient(d_bias, d_out, shape[0], shape[1], shape[2])
    if d_weight:
        narrow, wide = (x, d_out) if transposed else (d_out, x)
        _contract(d_weight, not unset_weight, null, narrow, wide, partial, sums)
    if d_x:
        _contract(d_x, not unset_x, null, weight, d_out, null, onward if transposed else back)
