"""The kernels that find a request's rows, and that move them into the cache. The caller holds the table's lock."""

from mmap import PAGESIZE

from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import Words, address_of, copy_bytes, words
from ag.sparse.requests import ABSENT, GROUP, IN_FILE, SKIPPED, Request
from storage.format.layout import (
    DELETED,
    EMPTY,
    MAX_PART_BYTES,
)
from storage.rows.descriptors import COLD, NEEDS_ROOM, WARM, NativeCache, NativeKeyspace
from storage.rows.finding import blocks_read, bucket_of, entry_of, fetch_wanted, find
from storage.rows.slots import column_at, header_of

FEW_KEYS = 16  # Fewer neither gain from announcing their reads, nor show whether the file is in memory.
USAGE_COLUMN = -1


def begin_reads(request: Request, count: int, coldness: Words) -> None:
    """Announcing a read costs a system call, so it is done only if the last call of this kind met the disk."""
    request.page = PAGESIZE if (count >= FEW_KEYS) & (coldness[0] != WARM) else 0
    request.blocks_read = -1 if count >= FEW_KEYS else 0


def end_reads(request: Request, count: int, coldness: Words) -> None:
    """Announcing pays once a page in 64 comes from the disk."""
    if count >= FEW_KEYS:
        before = request.blocks_read
        state = COLD if before >= 0 and blocks_read() - before > count >> 3 else WARM
        if coldness[0] != state:  # Other cores keep their copies of a word that is not written.
            coldness[0] = state


@Linked
def _stored_source(keyspace: NativeKeyspace, request: Request, k: int, column: int) -> int:
    """Where the file has the usage or state of key k of a group. State that it lacks comes from the blank row."""
    place, columns = request.place[k], keyspace.cache.columns
    entry, row = entry_of(keyspace, place), place & (1 << keyspace.row_bits) - 1
    if column == USAGE_COLUMN:
        return keyspace.file + 8 * (entry.offset + entry.rows * keyspace.stride + row)
    size = columns[column].nbytes
    start, earlier = 8 * entry.rows * (keyspace.stride + 1) + row * size, 1
    while earlier < column:
        start += (entry.rows * columns[earlier].nbytes + 7) & ~7
        earlier += 1
    stored = (
        (column <= entry.columns) & (entry.id >= keyspace.state_since) & (start + size <= entry.seal >> 32)
    )
    return keyspace.file + 8 * entry.offset + start if stored else columns[column].blank_row


def _source(keyspace: NativeKeyspace, request: Request, k: int, column: int) -> int:
    """The address of a column of the row of key k of a group, or 0 if it has no row. Column 0 is the values."""
    if request.place[k] >= 0:
        values = keyspace.file + 8 * request.start[k] + 8
        return _stored_source(keyspace, request, k, column) if column else values
    cache, slot = keyspace.cache, request.slot[k]
    if slot < 0:
        cache, slot = keyspace.frozen, request.frozen_slot[k]
    if slot < 0 or header_of(cache, slot).usage == DELETED:
        return 0
    return (
        address_of(header_of(cache, slot).ref.usage)
        if column == USAGE_COLUMN
        else column_at(cache, slot, column)
    )


@Linked
@hot
def locate(keyspace: NativeKeyspace, request: Request, first: int, column: int) -> int:
    """Gives a group of keys their sources in one column, and their slots or places. Returns 0 or a fault.

    The groups of a request are located in order.
    """
    slots, sources = request.slots + first, request.sources + first
    total, cached = request.key_count, 0
    count = min(GROUP, total - first)
    for k in range(count):
        slots[k], sources[k] = ABSENT, 0
    if not keyspace:  # The table has never had a row.
        return 0
    if first == 0:
        request.epoch = keyspace.epoch
        begin_reads(request, total, keyspace.ref.cold_lookups)
    fault = find(keyspace, request, first, count)
    if fault:
        return fault
    for k in range(count):
        if request.place[k] >= 0 and column == 0:
            slots[k], sources[k] = IN_FILE - request.place[k], keyspace.file + 8 * request.start[k] + 8
        else:
            sources[k] = request.wanted[cached] = _source(keyspace, request, k, column)
            slots[k] = request.slot[k] if sources[k] else ABSENT
            cached += sources[k] != 0
    if cached:
        fetch_wanted(request, cached, keyspace.cache.columns[column].nbytes, 0)
    if first + count == total:
        end_reads(request, total, keyspace.ref.cold_lookups)
    return 0


@Linked
def fetch_state(keyspace: NativeKeyspace, request: Request, count: int) -> None:
    """Asks for the usage and the state of those keys of a group that were found in the file."""
    cache = keyspace.cache
    for column in range(cache.column_count):
        found = 0
        for k in range(count):
            if request.place[k] >= 0:
                request.wanted[found] = _stored_source(
                    keyspace, request, k, column if column else USAGE_COLUMN
                )
                found += request.wanted[found] != cache.columns[column].blank_row
        fetch_wanted(request, found, cache.columns[column].nbytes if column else 8, request.page)


def _add_key(cache: NativeCache, request: Request, i: int) -> int:
    """Gives key i an empty slot, or ABSENT if there is no room."""
    slot, given = cache.used, request.spans[i]
    length = given.length if request.spans else 0
    if slot >= cache.room or length > min(cache.text_room - cache.text_used, MAX_PART_BYTES):
        return ABSENT
    cache.used += 1
    header = header_of(cache, slot)
    header.tag, header.usage = request.tags[i], DELETED
    cache.moved[slot] = 0
    if request.spans:
        header.span.start, header.span.length = cache.text_used, length
        copy_bytes(cache.text + cache.text_used, request.text + given.start, length)
        cache.text_used += length
    return slot


def _move_to_cache(keyspace: NativeKeyspace, request: Request, k: int, slot: int) -> None:
    """A row has one live copy, so the one in the file or in the frozen cache dies."""
    cache, place = keyspace.cache, request.place[k]
    header_of(cache, slot).usage = words(_source(keyspace, request, k, USAGE_COLUMN))[0] & EMPTY
    for column in range(cache.column_count):
        size = cache.columns[column].nbytes
        copy_bytes(column_at(cache, slot, column), _source(keyspace, request, k, column), size)
    if place < 0:
        keyspace.frozen.moved[request.frozen_slot[k]] = 1
        return
    entry, row = entry_of(keyspace, place), place & (1 << keyspace.row_bits) - 1
    entry.dead[row >> 6] |= 1 << (row & 63)
    entry.live -= 1
    keyspace.dirty[place >> keyspace.row_bits] = 1


@Linked
def claim(keyspace: NativeKeyspace, request: Request, create: int) -> int:
    """Moves the keys' rows into the cache, and gives them their slots. Slots that a lookup found are kept.

    With `create`, an unknown key gets an empty slot, which can then be filled. So nothing changes that a lookup or a
    commit could show. Returns 0, NEEDS_ROOM or a fault.
    """
    cache, slots, total = keyspace.cache, request.slots, request.key_count
    stale, missing = request.epoch != keyspace.epoch, 0
    for i in range(total):
        if stale and slots[i] != SKIPPED:
            slots[i] = ABSENT
        missing += (slots[i] < 0) & (slots[i] != SKIPPED)
    request.epoch = keyspace.epoch
    begin_reads(request, missing, keyspace.ref.cold_claims)
    if missing:
        for first in range(0, total, GROUP):
            count = min(GROUP, total - first)
            fault = find(keyspace, request, first, count)
            if fault:
                return fault
            if keyspace.run_count:
                fetch_state(keyspace, request, count)
            for k in range(count):
                slot, i = request.slot[k], first + k
                is_elsewhere = slot == ABSENT and _source(keyspace, request, k, 0) != 0
                if slot == ABSENT and (create or is_elsewhere):
                    # A key may repeat in the group.
                    bucket = bucket_of(cache, request, i, request.mixed[k])
                    slot = bucket[0] - 1 if bucket[0] else _add_key(cache, request, i)
                    if slot == ABSENT:
                        return NEEDS_ROOM
                    bucket[0] = slot + 1
                    if is_elsewhere and header_of(cache, slot).usage == DELETED:
                        _move_to_cache(keyspace, request, k, slot)
                if slots[i] < 0:
                    is_empty = slot >= 0 and not create and header_of(cache, slot).usage == DELETED
                    slots[i] = ABSENT if is_empty else slot
    if missing < FEW_KEYS <= total:
        request.blocks_read, missing = -1, total  # Nearly all were in the cache, so the table is not cold.
    end_reads(request, missing, keyspace.ref.cold_claims)
    return 0
