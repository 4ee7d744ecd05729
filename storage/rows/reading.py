"""The kernels through which a table is read: by lookups in a graph, by `Table.get`, and ahead of time."""

import math
from mmap import PAGESIZE

import numpy as np

from ag.native.hashes import mix
from ag.native.jit import Linked, hot
from ag.native.jit.builtin import Flags, Integers, Native
from ag.native.jit.intrinsics import copy_bytes, pointer, zero_bytes
from ag.native.threads.spin_rwlock import downgrade, lock, unlock
from ag.sparse.requests import ABSENT, GROUP, SKIPPED, Request, is_text
from storage.format.layout import COUNT_BITS, DELETED
from storage.format.settings import NORMAL, UNIFORM
from storage.format.values import SCALE_BYTES
from storage.rows.announcing import end_reads
from storage.rows.descriptors import INTEGER_KEYS, NEEDS_ROOM, NOT_READY, SCALED, TEXT_KEYS, NativeTable
from storage.rows.finding import find
from storage.rows.lookups import WINDOW, claim, fetch_state, locate
from storage.rows.slots import column_at, header_of, renew


def _is_ready(table: NativeTable) -> bool:
    return (table.ready != 0) & (table.fork_noticed[0] != 0)


def is_usable(table: NativeTable, request: Request) -> bool:
    kind = TEXT_KEYS if request.spans else INTEGER_KEYS
    return _is_ready(table) & ((kind != table.refused_keys) | (request.key_count == 0))


def is_padding(table: NativeTable, request: Request, i: int) -> bool:
    key = table.padding
    if not key or key.tag != request.tags[i]:
        return False
    return not request.spans or is_text(request, i, key.text, key.length)


@Linked
def _open(table: NativeTable, request: Request) -> int:
    """Shares the table's lock, unless it returns NOT_READY."""
    if not _is_ready(table):  # The lock of a table that is gone is not freed after a fork.
        return NOT_READY
    lock(table.lock, 0)
    if is_usable(table, request):
        return 0
    unlock(table.lock)
    return NOT_READY


def close_table(table: NativeTable) -> int:
    """Ends a read. Unless it returns 0, the pages may have been reused meanwhile."""
    status = 0 if table.ready else NOT_READY
    unlock(table.lock)
    return status


@Linked
def initialize(table: NativeTable, tag: int, row: int) -> None:
    """A new row depends on the seed and its key alone, so any thread, order or shard gives the same one."""
    state = mix(np.int64(mix(tag) + mix(table.seed) * np.uint64(3)))
    scale = table.init_scale
    for j in range(table.dim):
        bits = mix(np.int64(state + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15)))
        first = (np.int64(bits >> np.uint64(32)) + 0.5) / 4294967296.0
        value = scale * (2.0 * first - 1.0) if table.init == UNIFORM else 0.0
        if table.init == NORMAL:  # This is Box and Muller's method.
            second = np.int64(bits & np.uint64(0xFFFFFFFF)) / 4294967296.0
            value = scale * math.sqrt(-2.0 * math.log(first)) * math.cos(2.0 * math.pi * second)
        if table.item_bytes == 4:
            pointer(row, np.float32)[j] = value
        else:
            pointer(row, np.float64)[j] = value


@Native
def initial_rows(table: NativeTable, tags: Integers, out: int) -> None:
    """Writes new rows one after another: as float32 if the table has that type, and otherwise as float64."""
    for i in range(len(tags)):
        initialize(table, tags[i], out + i * table.dim * (4 if table.item_bytes == 4 else 8))


def _create_missing(table: NativeTable, request: Request) -> int:
    """It is called with the lock shared, and returns with the lock held in some way."""
    slots, sources, missing = request.slots, request.sources, False
    for i in range(request.key_count):
        if sources[i] == 0:
            slots[i] = SKIPPED if is_padding(table, request, i) else ABSENT
            missing |= slots[i] == ABSENT
    if not missing:
        return 0
    unlock(table.lock)
    lock(table.lock, 1)
    if not (table.writable and is_usable(table, request)):
        return NEEDS_ROOM
    # Other threads may have moved the rows that were found. The step will want them all in the cache anyway.
    keyspace = table.rows
    status = claim(keyspace, request, 1)
    if status:
        return status
    cache = keyspace.cache
    for i in range(request.key_count):
        if slots[i] >= 0:
            sources[i] = column_at(cache, slots[i], 0)
            if header_of(cache, slots[i]).usage == DELETED:
                row = renew(keyspace, slots[i], table.updates << (COUNT_BITS + 1))
                initialize(table, request.tags[i], row)
    table.changes += 1
    downgrade(table.lock)
    return 0


@Linked
def find_rows(table: NativeTable, request: Request, create: int) -> int:
    """Gives each key its source and its slot. If it returns 0, the sources hold until `close_table`.

    With `create`, unknown keys get their initial rows, unless the table is frozen or admits keys only after several
    sightings.
    """
    status = _open(table, request)
    if status:
        return status
    for first in range(0, request.key_count, GROUP):
        status = status or locate(table.rows, request, first, 0)
    if status == 0 and create and table.trainable and table.admit_after <= 1:
        status = _create_missing(table, request)
    if status:
        unlock(table.lock)
    return status


@Linked
@hot
def copy_sources(request: Request, start: int, stop: int, out: int, size: int, decoding: int) -> None:
    """Copies some sources to rows of `size` bytes, with zeros for absent ones."""
    for i in range(start, stop):
        source, target = request.sources[i], out + i * size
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
def read(
    table: NativeTable, given: Integers, of_sightings: bool, column: int, out: int, size: int, present: Flags
) -> int:
    """Copies one column of the rows, or of the sightings. With a `size` of 0 it only says which keys are present.

    After a fault it goes on where it stopped, unless rows have changed.
    """
    request = Request.of(given)
    status = _open(table, request)
    if status:
        return status
    done = request.resume_at if request.resume_changes == table.changes else 0
    request.resume_changes = table.changes
    for first in range(done, len(present), GROUP):
        request.resume_at, stop = first, min(first + GROUP, len(present))
        status = locate(table.sightings if of_sightings else table.rows, request, first, column)
        if status:
            break
        if size:
            copy_sources(request, first, stop, out, size, 0 if column else table.decoding)
        for i in range(first, stop):
            present[i] = request.sources[i] != 0
    return close_table(table) or status


@Native
def read_ahead(table: NativeTable, given: Integers, with_state: bool) -> int:
    """Brings the keys' pages into memory, and checks them. It holds the lock for one group at a time.

    It asks the disk for each group a window before it waits for it. `resume_at` counts the keys that it has asked for.
    """
    request = Request.of(given)
    count = request.key_count
    request.page, request.blocks_read = PAGESIZE, -1
    lead = min(WINDOW, count + -count % GROUP)
    for asked in range(request.resume_at, count + lead, GROUP):
        request.resume_at, first = asked, asked - lead
        status = _open(table, request)
        if status:
            return status
        keyspace, size = table.rows, min(GROUP, count - first)
        if keyspace and asked < count:
            status = find(keyspace, request, asked, min(GROUP, count - asked), 1)
        if keyspace and first >= 0 and not status:
            status = find(keyspace, request, first, size, 0)
            if with_state and not status:
                status = fetch_state(keyspace, request, size)
            if first + size == count:
                end_reads(request, count, keyspace.ref.cold_prefetches)
        status = close_table(table) or status
        if status:
            return status
    return 0
