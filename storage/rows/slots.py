"""The kernels that change rows in the cache. They allocate nothing and cannot fail, so a change is whole."""

from typing import Annotated, Any

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import Words, copy_bytes, words
from storage.format.keys import mix
from storage.format.layout import COUNT_BITS, DELETED, IMPORTED, MAX_COUNT
from storage.rows.descriptors import CACHE, COLUMN_COUNT, COLUMNS_AT, RECORD_BYTES, RECORDS, TOTAL, USAGE

Buckets = Annotated[Any, "int32", 1]


def record_of(cache: Words, slot: int) -> Words:
    return words(cache[RECORDS] + slot * cache[RECORD_BYTES])


def column_at(cache: Words, slot: int, column: int) -> int:
    """The address of a column of a slot. Column 0 is the values."""
    return cache[RECORDS] + slot * cache[RECORD_BYTES] + cache[COLUMNS_AT + 3 * column]


def renew(keyspace: Words, slot: int, stamp: int) -> int:
    """Makes a slot a row with blank state and the usage `stamp`, and returns where its values go.

    A row that was there keeps its count, and if training has seen it, does not become an imported one.
    """
    cache = words(keyspace[CACHE])
    record, columns = record_of(cache, slot), cache + COLUMNS_AT
    if record[USAGE] == DELETED:
        keyspace[TOTAL] += 1
        record[USAGE] = 0
    if record[USAGE] & MAX_COUNT:
        stamp &= ~IMPORTED
    record[USAGE] = stamp | record[USAGE] & (IMPORTED | MAX_COUNT)
    for column in range(1, cache[COLUMN_COUNT]):
        copy_bytes(column_at(cache, slot, column), columns[3 * column + 2], columns[3 * column + 1])
    return column_at(cache, slot, 0)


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
        if overwrite or record_of(cache, slots[i])[USAGE] == DELETED:
            copy_bytes(
                renew(keyspace, slots[i], stamp), values + i * cache[COLUMNS_AT + 1], cache[COLUMNS_AT + 1]
            )


@Native
def discard(at: int, slots: Integers) -> None:
    keyspace = words(at)
    for slot in slots:
        record = record_of(words(keyspace[CACHE]), slot)
        if slot >= 0 and record[USAGE] != DELETED:
            record[USAGE] = DELETED
            keyspace[TOTAL] -= 1


@Native
def fill_buckets(tags: Integers, buckets: Buckets) -> None:
    mask = len(buckets) - 1
    for slot in range(len(tags)):
        bucket = np.int64(mix(tags[slot])) & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = slot + 1
