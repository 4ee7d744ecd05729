"""The kernels through which a table is read: by lookups in a graph, by `Table.get`, and ahead of time."""

import math
from mmap import PAGESIZE

import numpy as np

from ag.native.jit import Linked, hot
from ag.native.jit.builtin import Flags, Integers, Native
from ag.native.jit.intrinsics import Words, address_of, copy_bytes, data_of, pointer, words, zero_bytes
from ag.native.threads.spin_rwlock import downgrade, lock, unlock
from storage.format.keys import mix
from storage.format.layout import COUNT_BITS, DELETED
from storage.format.settings import NORMAL, UNIFORM
from storage.format.values import SCALE_BYTES
from storage.rows.descriptors import (
    ABSENT,
    ADMIT_AFTER,
    BLOCKS_READ,
    CACHE,
    CHANGES,
    COLD_PREFETCHES,
    DECODING,
    DIM,
    GROUP,
    INIT,
    INIT_SCALE,
    INTEGER_KEYS,
    ITEM_BYTES,
    KEY_COUNT,
    KEY_SLOTS,
    KEY_SOURCES,
    KEY_SPANS,
    KEY_TAGS,
    LOCK,
    NEEDS_ROOM,
    NOT_READY,
    PADDING,
    PAGE,
    READY,
    REFUSED_KEYS,
    ROW_KEYSPACE,
    SCALED,
    SEED,
    SKIPPED,
    TEXT_KEYS,
    TRAINABLE,
    UPDATES,
    USAGE,
    WRITABLE,
)
from storage.rows.finding import find, is_text
from storage.rows.lookups import claim, end_reads, fetch_state, locate
from storage.rows.slots import column_at, record_of, renew


def is_usable(table: Words, request: Words) -> bool:
    kind = TEXT_KEYS if request[KEY_SPANS] else INTEGER_KEYS
    return (table[READY] != 0) & ((kind != table[REFUSED_KEYS]) | (request[KEY_COUNT] == 0))


def is_padding(table: Words, request: Words, i: int) -> bool:
    """`table[PADDING]` is 0, or leads to the key's tag, the address of its text, and the length of that."""
    key = words(table[PADDING])
    if not key or key[0] != words(request[KEY_TAGS])[i]:
        return False
    return request[KEY_SPANS] == 0 or is_text(request, i, key[1], key[2])


@Linked
def _open(table: Words, request: Words) -> int:
    """Shares the table's lock, unless it returns NOT_READY."""
    if not table[READY]:  # The lock of a table that is gone is not freed after a fork.
        return NOT_READY
    lock(words(table[LOCK]), 0)
    if is_usable(table, request):
        return 0
    unlock(words(table[LOCK]))
    return NOT_READY


def close_table(table: Words) -> int:
    """Ends a read. Unless it returns 0, the pages may have been reused meanwhile."""
    status = 0 if table[READY] else NOT_READY
    unlock(words(table[LOCK]))
    return status


@Linked
def initialize(table: Words, tag: int, row: int) -> None:
    """A new row depends on the seed and its key alone, so any thread, order or shard gives the same one."""
    state = mix(np.int64(mix(tag) + mix(table[SEED]) * np.uint64(3)))
    scale = pointer(address_of(table), np.float64)[INIT_SCALE]
    for j in range(table[DIM]):
        bits = mix(np.int64(state + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15)))
        first = (np.int64(bits >> np.uint64(32)) + 0.5) / 4294967296.0
        value = scale * (2.0 * first - 1.0) if table[INIT] == UNIFORM else 0.0
        if table[INIT] == NORMAL:  # This is Box and Muller's method.
            second = np.int64(bits & np.uint64(0xFFFFFFFF)) / 4294967296.0
            value = scale * math.sqrt(-2.0 * math.log(first)) * math.cos(2.0 * math.pi * second)
        if table[ITEM_BYTES] == 4:
            pointer(row, np.float32)[j] = value
        else:
            pointer(row, np.float64)[j] = value


@Native
def initial_rows(at: int, tags: Integers, out: int) -> None:
    """Writes new rows one after another: as float32 if the table has that type, and otherwise as float64."""
    table = words(at)
    for i in range(len(tags)):
        initialize(table, tags[i], out + i * table[DIM] * (4 if table[ITEM_BYTES] == 4 else 8))


def _create_missing(table: Words, request: Words) -> int:
    """It is called with the lock shared, and returns with the lock held in some way."""
    slots, sources, missing = words(request[KEY_SLOTS]), words(request[KEY_SOURCES]), False
    for i in range(request[KEY_COUNT]):
        if sources[i] == 0:
            slots[i] = SKIPPED if is_padding(table, request, i) else ABSENT
            missing |= slots[i] == ABSENT
    if not missing:
        return 0
    unlock(words(table[LOCK]))
    lock(words(table[LOCK]), 1)
    if not (table[WRITABLE] and is_usable(table, request)):
        return NEEDS_ROOM
    # Other threads may have moved the rows that were found. The step will want them all in the cache anyway.
    keyspace = words(table[ROW_KEYSPACE])
    status = claim(keyspace, request, 1)
    if status:
        return status
    cache = words(keyspace[CACHE])
    for i in range(request[KEY_COUNT]):
        if slots[i] >= 0:
            sources[i] = column_at(cache, slots[i], 0)
            if record_of(cache, slots[i])[USAGE] == DELETED:
                row = renew(keyspace, slots[i], table[UPDATES] << (COUNT_BITS + 1))
                initialize(table, words(request[KEY_TAGS])[i], row)
    table[CHANGES] += 1
    downgrade(words(table[LOCK]))
    return 0


@Linked
def find_rows(table: Words, request: Words, create: int) -> int:
    """Gives each key its source and its slot. If it returns 0, the sources hold until `close_table`.

    With `create`, unknown keys get their initial rows, unless the table is frozen or admits keys only after several
    sightings.
    """
    status = _open(table, request)
    if status:
        return status
    for first in range(0, request[KEY_COUNT], GROUP):
        status = status or locate(words(table[ROW_KEYSPACE]), request, first, 0)
    if status == 0 and create and table[TRAINABLE] and table[ADMIT_AFTER] <= 1:
        status = _create_missing(table, request)
    if status:
        unlock(words(table[LOCK]))
    return status


@Linked
@hot
def copy_sources(request: Words, start: int, stop: int, out: int, size: int, decoding: int) -> None:
    """Copies some sources to rows of `size` bytes, with zeros for absent ones."""
    for i in range(start, stop):
        source, target = words(request[KEY_SOURCES])[i], out + i * size
        if source == 0:
            zero_bytes(target, size)
        elif decoding == SCALED:
            scale = pointer(source, np.float32)[0]
            for j in range(size >> 2):
                pointer(target, np.float32)[j] = scale * np.float32(pointer(source + SCALE_BYTES, np.int8)[j])
        elif decoding:
            for j in range(size >> 2):
                pointer(target, np.int32)[j] = pointer(decoding, np.int32)[pointer(source, np.uint16)[j]]
        else:
            copy_bytes(target, source, size)


@Native
def read(at: int, given: Integers, field: int, column: int, out: int, size: int, present: Flags) -> int:
    """Copies one column of the keyspace at `table[field]`. With a `size` of 0 it only says which keys are present.

    After a fault it goes on where it stopped, unless rows have changed. The request's first two words are for that.
    """
    table, request = words(at), data_of(given)
    status = _open(table, request)
    if status:
        return status
    done, request[1] = request[0] if request[1] == table[CHANGES] else 0, table[CHANGES]
    for first in range(done, len(present), GROUP):
        request[0], stop = first, min(first + GROUP, len(present))
        status = locate(words(table[field]), request, first, column)
        if status:
            break
        if size:
            copy_sources(request, first, stop, out, size, 0 if column else table[DECODING])
        for i in range(first, stop):
            present[i] = words(request[KEY_SOURCES])[i] != 0
    return close_table(table) or status


@Native
def create(at: int, request: Integers) -> int:
    return find_rows(words(at), data_of(request), 1) or close_table(words(at))


@Native
def read_ahead(at: int, given: Integers, with_state: bool) -> int:
    """Brings the keys' pages into memory. It holds the lock for one group at a time, and counts them in request[0]."""
    table, request = words(at), data_of(given)
    count = request[KEY_COUNT]
    request[PAGE], request[BLOCKS_READ] = PAGESIZE, -1
    for first in range(request[0], count, GROUP):
        request[0], stop = first, min(first + GROUP, count)
        status = _open(table, request)
        if status:
            return status
        keyspace = words(table[ROW_KEYSPACE])
        if keyspace:
            status = find(keyspace, request, first, stop - first)
            if with_state and status == 0:
                fetch_state(keyspace, request, stop - first)
            if stop == count:
                end_reads(keyspace, request, count, COLD_PREFETCHES)
        status = close_table(table) or status
        if status:
            return status
    return 0
