"""The kernels that change rows in the cache. They allocate nothing and cannot fail, so a change is whole."""

from typing import Annotated, Any

import numpy as np

from ag.native.builtin import Integers, Native
from ag.native.intrinsics import copy_bytes, data_of, words
from storage.format.keys import mix
from storage.format.layout import COUNT_BITS, DELETED, IMPORTED, MAX_COUNT
from storage.rows.finding import ARRAY_COUNT, ARRAYS, TOTAL, USAGE

Buckets = Annotated[Any, "int32", 1]


@Native
def fill(cache: Integers, slots: Integers, values: int, stamp: int, overwrite: bool) -> None:
    """Sets the values of empty slots, or of all with `overwrite`, with blank state and the usage `stamp`.

    A row that was there keeps its count.
    """
    usage, fields = words(cache[USAGE]), data_of(cache) + ARRAYS
    for i in range(len(slots)):
        slot = slots[i]
        if usage[slot] == DELETED:
            cache[TOTAL] += 1
            usage[slot] = 0
        elif not overwrite:
            continue
        usage[slot] = stamp | usage[slot] & (IMPORTED | MAX_COUNT)
        for column in range(cache[ARRAY_COUNT]):
            size = fields[3 * column + 1]
            source = fields[3 * column + 2] if column else values + i * size
            copy_bytes(fields[3 * column] + slot * size, source, size)


@Native
def count(cache: Integers, slots: Integers, counts: Integers, now: int) -> None:
    """Adds to the rows' counts, and dates them `now`."""
    usage = words(cache[USAGE])
    for i in range(len(slots)):
        slot = slots[i]
        if slot >= 0:
            seen = min((usage[slot] & MAX_COUNT) + min(max(counts[i], 0), MAX_COUNT), MAX_COUNT)
            usage[slot] = now << (COUNT_BITS + 1) | usage[slot] & IMPORTED | seen


@Native
def discard(cache: Integers, slots: Integers) -> None:
    usage = words(cache[USAGE])
    for slot in slots:
        if slot >= 0 and usage[slot] != DELETED:
            usage[slot] = DELETED
            cache[TOTAL] -= 1


@Native
def fill_buckets(tags: Integers, buckets: Buckets) -> None:
    mask = len(buckets) - 1
    for slot in range(len(tags)):
        bucket = np.int64(mix(tags[slot])) & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = slot + 1
