"""The kernels that change rows in the cache. They allocate nothing and cannot fail, so a change is whole."""

from typing import Annotated, Any

import numpy as np

from ag.native.hashes import mix
from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import copy_bytes
from ag.sparse.requests import OTHER_USE
from storage.format.layout import (
    COUNT_BITS,
    DELETED,
    IMPORTED,
    MAX_COUNT,
)
from storage.rows.descriptors import (
    NativeCache,
    NativeKeyspace,
    SlotHeader,
)

Buckets = Annotated[Any, "int32", 1]


def header_of(cache: NativeCache, slot: int) -> SlotHeader:
    return SlotHeader.at(cache.slots + slot * cache.slot_bytes)


def column_at(cache: NativeCache, slot: int, column: int) -> int:
    """The address of a column of a slot. Column 0 is the values."""
    return cache.slots + slot * cache.slot_bytes + cache.columns[column].start


def mark_of(mixed: int, mask: int) -> int:
    """A bucket has its slot + 1 in the bits of the mask, and more of its key's hash in the others.

    So a search passes other keys without reading their slots, each of which would miss the processor's cache.
    """
    return mixed >> 32 & 0x7FFFFFFF & ~mask


def renew(keyspace: NativeKeyspace, slot: int, stamp: int) -> int:
    """Makes a slot a row with blank state and the usage `stamp`, and returns where its values go.

    A row that was there keeps its count, and if training has seen it, does not become an imported one.
    """
    cache = keyspace.cache
    header, columns = header_of(cache, slot), cache.columns
    if header.usage == DELETED:
        keyspace.live_rows += 1
        header.usage = 0
    if header.usage & MAX_COUNT:
        stamp &= ~IMPORTED
    header.usage = stamp | header.usage & (IMPORTED | MAX_COUNT)
    for column in range(1, cache.column_count):
        copy_bytes(column_at(cache, slot, column), columns[column].blank_row, columns[column].nbytes)
    return column_at(cache, slot, 0)


def counted(usage: int, count: int, now: int) -> int:
    """A row's usage with a request's count added, dated `now`. Uncounted lookups leave it as it is."""
    seen = min((usage & MAX_COUNT) + (count & OTHER_USE - 1), MAX_COUNT)
    return now << (COUNT_BITS + 1) | usage & IMPORTED | seen if count else usage


@Native
def fill(keyspace: NativeKeyspace, slots: Integers, values: int, stamp: int, overwrite: bool) -> None:
    """Sets the values of a keyspace's empty slots, or of all with `overwrite`."""
    cache = keyspace.cache
    size = cache.columns[0].nbytes
    for i in range(len(slots)):
        if overwrite or header_of(cache, slots[i]).usage == DELETED:
            copy_bytes(renew(keyspace, slots[i], stamp), values + i * size, size)


@Native
def discard(keyspace: NativeKeyspace, slots: Integers) -> None:
    for slot in slots:
        header = header_of(keyspace.cache, slot)
        if slot >= 0 and header.usage != DELETED:
            header.usage = DELETED
            keyspace.live_rows -= 1


@Native
def fill_buckets(tags: Integers, buckets: Buckets) -> None:
    mask = len(buckets) - 1
    for slot in range(len(tags)):
        mixed = int(np.int64(mix(tags[slot])))
        bucket = mixed & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = mark_of(mixed, mask) | slot + 1
