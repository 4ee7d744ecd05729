"""Kernels that find, copy, pool and sum rows. Their callers check every index, or make it themselves."""

from math import inf

import numpy as np

from ag.native.builtin import Flags, Integers, Matrix, Native, Vector
from ag.native.cell import CURRENT, LATCH
from ag.native.intrinsics import address_of, pointer, prefetch, words
from ag.native.linalg import add_scaled, add_to, copy, fill
from ag.native.locks import acquire, release
from ag.native.specialize import real
from ag.native.summation import carry, dot, finish

SUM, MEAN, MAX = range(3)
AHEAD = 8  # Rows lie far apart, so each is asked for this many rows before it is needed.


def prefetch_row(row: Vector, n: int) -> None:
    start = address_of(row)
    for at in range(start, min(address_of(row + n), start + 1024), 64):
        prefetch(at)


def _row(matrix: Matrix, i: int) -> Vector:
    return pointer(np.int64(matrix.ctypes.data), real) + i * matrix.shape[1]


@Native
def find_distinct(
    keys: Integers, distinct: Integers, counts: Integers, places: Integers, buckets: Integers
) -> int:
    """Lists the keys in order of first appearance, with `keys[i] == distinct[places[i]]`. Returns how many.

    `buckets` is zeros, with a length that is a power of two above the number of keys.
    """
    found, mask = 0, len(buckets) - 1
    for i in range(len(keys)):
        mixed = np.uint64(keys[i]) * np.uint64(0x9E3779B97F4A7C15)
        at = (
            np.int64((mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)) & mask
        )
        while buckets[at] != 0 and distinct[buckets[at] - 1] != keys[i]:
            at = (at + 1) & mask
        if buckets[at] == 0:
            distinct[found], counts[found] = keys[i], 0
            found += 1
            buckets[at] = found
        places[i] = buckets[at] - 1
        counts[places[i]] += 1
    return found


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
        copy(_row(out, i), value + keys[i] * n, n)
    release(cell + LATCH)
    return -1


@Native
def sum_by_place(totals: Matrix, rows: Matrix, places: Integers, present: Flags, first: bool) -> None:
    """`totals[places[i]] += rows[i]` where that place is present. With `first`, totals start from zero."""
    if first:
        fill(_row(totals, 0), 0.0, totals.size)
    carried = 0
    for i in range(len(places)):
        if present[places[i]]:
            total = _row(totals, places[i])
            add_to(total, _row(rows, i), rows.shape[1])
            carried = carry(carried, i, total, rows.shape[1])
    finish(carried)


@Native
def all_finite(rows: Matrix) -> bool:
    x, spoiled = _row(rows, 0), 0
    for i in range(rows.size):
        spoiled |= x[i] - x[i] != 0.0
    return spoiled == 0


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
        total, count, carried = _row(out, bag), 0, 0
        fill(total, -inf if mode == MAX else 0.0, n)
        for i in range(offsets[bag], _end(offsets, bag, len(places))):
            if present[places[i]]:
                count += 1
                row = _row(rows, places[i])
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
    fill(_row(d_rows, 0), 0.0, d_rows.size)
    n, carried = d_out.shape[1], 0
    for bag in range(len(d_out)):
        start, end, count = offsets[bag], _end(offsets, bag, len(places)), 0
        for i in range(start, end):
            count += present[places[i]]
        share = 1.0 / real(count) if mode == MEAN else 1.0
        for i in range(start, end):
            if present[places[i]]:
                total = _row(d_rows, places[i])
                add_scaled(total, weights[i] if len(weights) else share, _row(d_out, bag), n)
                carried = carry(carried, i, total, n)
    finish(carried)


@Native
def unpool_max(
    d_rows: Matrix, d_out: Matrix, rows: Matrix, present: Flags, places: Integers, offsets: Integers
) -> None:
    """Each column's gradient goes to the first row that holds its maximum."""
    fill(_row(d_rows, 0), 0.0, d_rows.size)
    carried = 0
    for bag in range(len(d_out)):
        for j in range(d_out.shape[1]):
            best = -1
            for i in range(offsets[bag], _end(offsets, bag, len(places))):
                if present[places[i]] and (best < 0 or rows[places[i], j] > rows[best, j]):
                    best = places[i]
            if best >= 0:
                d_rows[best, j] += d_out[bag, j]
                carried = carry(carried, bag, _row(d_rows, best) + j, 1)
    finish(carried)


@Native
def weight_gradients(
    d_weights: Vector, d_out: Matrix, rows: Matrix, present: Flags, places: Integers, offsets: Integers
) -> None:
    for bag in range(len(d_out)):
        for i in range(offsets[bag], _end(offsets, bag, len(places))):
            if present[places[i]]:
                d_weights[i] += dot(d_out.shape[1], _row(d_out, bag), _row(rows, places[i]))
