"""Kernels that find and sum rows. Their callers check every index, or make it themselves."""

import numpy as np

from ag.backend import (
    Flags,
    Integers,
    Matrix,
    Native,
    Vector,
    add_to,
    address_of,
    carry,
    fill,
    finish,
    pointer,
    prefetch,
    real,
)

AHEAD = 8  # Rows lie far apart, so each is asked for this many rows before it is needed.


def prefetch_row(row: Vector, n: int) -> None:
    start = address_of(row)
    for at in range(start, min(address_of(row + n), start + 1024), 64):
        prefetch(at)


def row_of(matrix: Matrix, i: int) -> Vector:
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
def sum_by_place(totals: Matrix, rows: Matrix, places: Integers, present: Flags, first: bool) -> None:
    """`totals[places[i]] += rows[i]` where that place is present. With `first`, totals start from zero."""
    if first:
        fill(row_of(totals, 0), 0.0, totals.size)
    carried = 0
    for i in range(len(places)):
        if present[places[i]]:
            total = row_of(totals, places[i])
            add_to(total, row_of(rows, i), rows.shape[1])
            carried = carry(carried, i, total, rows.shape[1])
    finish(carried)


@Native
def all_finite(rows: Matrix) -> bool:
    x, non_finite = row_of(rows, 0), 0
    for i in range(rows.size):
        non_finite |= x[i] - x[i] != 0.0
    return non_finite == 0
