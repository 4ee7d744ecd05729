"""Kernels that copy and pool rows. Their callers check every index, or make it themselves."""

from math import inf

from ag.backend import (
    CURRENT,
    LATCH,
    Flags,
    Integers,
    Matrix,
    Native,
    Vector,
    acquire,
    add_scaled,
    carry,
    copy,
    dot,
    fill,
    finish,
    pointer,
    real,
    release,
    words,
)
from nn.core.row_kernels import AHEAD, prefetch_row, row_of

SUM, MEAN, MAX = range(3)


@Native
def copy_from_param(at: int, rows: int, keys: Integers, out: Matrix) -> int:
    """Returns the position of a key that is out of range, or -1. Nothing is pinned, so updates stay in place."""
    for i in range(len(keys)):
        if not 0 <= keys[i] < rows:
            return i
    cell, n = words(at), out.shape[1]
    acquire(cell + LATCH)
    value = pointer(cell[CURRENT], real)
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            prefetch_row(value + keys[i + AHEAD] * n, n)
        copy(row_of(out, i), value + keys[i] * n, n)
    release(cell + LATCH)
    return -1


def _end(offsets: Integers, bag: int, total: int) -> int:
    return offsets[bag + 1] if bag + 1 < len(offsets) else total


@Native
def pool(
    out: Matrix, rows: Matrix, present: Flags, places: Integers, offsets: Integers, weights: Vector, mode: int
) -> int:
    """Pools each bag's present rows. `weights` may be empty. Returns the position of a bad offset, or -1."""
    for bag in range(len(offsets)):
        if not (offsets[bag - 1] if bag else 0) <= offsets[bag] <= (len(places) if bag else 0):
            return bag
    n = out.shape[1]
    for bag in range(len(out)):
        total, count, carried = row_of(out, bag), 0, 0
        fill(total, -inf if mode == MAX else 0.0, n)
        for i in range(offsets[bag], _end(offsets, bag, len(places))):
            if present[places[i]]:
                count += 1
                row = row_of(rows, places[i])
                if mode == MAX:
                    for j in range(n):
                        total[j] = row[j] if (row[j] > total[j]) | (row[j] != row[j]) else total[j]
                else:
                    add_scaled(total, weights[i] if len(weights) else 1.0, row, n)
                    carried = carry(carried, count, total, n)
        finish(carried)
        if count == 0:
            fill(total, 0.0, n)
        elif mode == MEAN:
            for j in range(n):
                total[j] /= real(count)
    return -1


@Native
def unpool(
    d_rows: Matrix,
    d_out: Matrix,
    present: Flags,
    places: Integers,
    offsets: Integers,
    weights: Vector,
    mode: int,
) -> None:
    """The gradient of the rows, for sums and means."""
    fill(row_of(d_rows, 0), 0.0, d_rows.size)
    n, carried = d_out.shape[1], 0
    for bag in range(len(d_out)):
        start, end, count = offsets[bag], _end(offsets, bag, len(places)), 0
        for i in range(start, end):
            count += present[places[i]]
        share = 1.0 / real(count) if mode == MEAN else 1.0
        for i in range(start, end):
            if present[places[i]]:
                total = row_of(d_rows, places[i])
                add_scaled(total, weights[i] if len(weights) else share, row_of(d_out, bag), n)
                carried = carry(carried, i, total, n)
    finish(carried)


@Native
def unpool_max(
    d_rows: Matrix, d_out: Matrix, rows: Matrix, present: Flags, places: Integers, offsets: Integers
) -> None:
    """Each column's gradient goes to the first row that holds its maximum."""
    fill(row_of(d_rows, 0), 0.0, d_rows.size)
    carried = 0
    for bag in range(len(d_out)):
        for j in range(d_out.shape[1]):
            best = -1
            for i in range(offsets[bag], _end(offsets, bag, len(places))):
                if present[places[i]] and (best < 0 or rows[places[i], j] > rows[best, j]):
                    best = places[i]
            if best >= 0:
                d_rows[best, j] += d_out[bag, j]
                carried = carry(carried, bag, row_of(d_rows, best) + j, 1)
    finish(carried)


@Native
def weight_gradients(
    d_weights: Vector, d_out: Matrix, rows: Matrix, present: Flags, places: Integers, offsets: Integers
) -> None:
    for bag in range(len(d_out)):
        for i in range(offsets[bag], _end(offsets, bag, len(places))):
            if present[places[i]]:
                d_weights[i] += dot(d_out.shape[1], row_of(d_out, bag), row_of(rows, places[i]))
