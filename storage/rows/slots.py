"""The kernels that change rows in the cache. They allocate nothing and cannot fail, so a change is whole."""

from typing import Annotated, Any

import numpy as np

from ag.native.builtin import Integers, Native
from ag.native.intrinsics import Words, copy_bytes, words
from storage.format.keys import mix
from storage.format.layout import COUNT_BITS, DELETED, IMPORTED, MAX_COUNT
from storage.rows.descriptors import ARRAY_COUNT, ARRAYS, CACHE, TOTAL, USAGE

Buckets = Annotated[Any, "int32", 1]


def renew(keyspace: Words, slot: int, stamp: int) -> int:
    """Makes a slot a row with blank state and the usage `stamp`, and returns where its values go.

    A row that was there keeps its count.
    """
    cache = words(keyspace[CACHE])
    usage, arrays = words(cache[USAGE]), cache + ARRAYS
    if usage[slot] == DELETED:
        keyspace[TOTAL] += 1
        usage[slot] = 0
    usage[slot] = stamp | usage[slot] & (IMPORTED | MAX_COUNT)
    for column in range(1, cache[ARRAY_COUNT]):
        size = arrays[3 * column + 1]
        copy_bytes(arrays[3 * column] + slot * size, arrays[3 * column + 2], size)
    return arrays[0] + slot * arrays[1]


def counted(usage: int, count: int, now: int) -> int:
    """A row's usage with more sightings, dated `now`."""
    seen = min((usage & MAX_COUNT) + min(count, MAX_COUNT), MAX_COUNT)
    return now << (COUNT_BITS + 1) | usage & IMPORTED | seen


@Native
def fill(at: int, slots: Integers, values: int, stamp: int, overwrite: bool) -> None:
    """Sets the values of a keyspace's empty slots, or of all with `overwrite`."""
    keyspace = words(at)
    cache = words(keyspace[CACHE])
    for i in range(len(slots)):
        if overwrite or words(cache[USAGE])[slots[i]] == DELETED:
            copy_bytes(renew(keyspace, slots[i], stamp), values + i * cache[ARRAYS + 1], cache[ARRAYS + 1])


@Native
def discard(at: int, slots: Integers) -> None:
    keyspace = words(at)
    usage = words(words(keyspace[CACHE])[USAGE])
    for slot in slots:
        if slot >= 0 and usage[slot] != DELETED:
            usage[slot] = DELETED
            keyspace[TOTAL] -= 1


@Native
def fill_buckets(tags: Integers, buckets: Buckets) -> None:
    mask = len(buckets) - 1
    for slot in range(len(tags)):
        bucket = np.int64(mix(tags[slot])) & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = slot + 1
