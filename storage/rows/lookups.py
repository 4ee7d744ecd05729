"""The kernels that find a request's rows, and that move them into the cache. The caller holds the table's lock."""

from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import address_of, call, copy_bytes, prefetch, words
from ag.sparse.requests import ABSENT, GROUP, IN_FILE, SKIPPED, Request
from storage.format.layout import (
    DELETED,
    EMPTY,
    MAX_PART_BYTES,
    PAGE_BITS,
    RowHeader,
)
from storage.rows.announcing import FEW_KEYS, begin_reads, end_reads, fetch_wanted
from storage.rows.checking import check_pages
from storage.rows.descriptors import NEEDS_ROOM, NativeCache, NativeKeyspace
from storage.rows.finding import bucket_of, find, slot_in
from storage.rows.places import entry_of, payload_of, row_of
from storage.rows.slots import column_at, header_of, mark_of

USAGE_COLUMN = -1
WINDOW = 32 * GROUP  # The disk is asked for the rows of so many keys before the first of them is waited for.


@Linked
def announce(keyspace: NativeKeyspace, request: Request, first: int) -> int:
    """Asks the disk for the rows of a window of keys, which fills its queue. Returns 0 or a fault."""
    stop = min(first + WINDOW, request.key_count)
    for start in range(first, stop, GROUP):
        fault = find(keyspace, request, start, min(GROUP, stop - start), 1)
        if fault:
            return fault
    return 0


def _stored_values(keyspace: NativeKeyspace, request: Request, k: int) -> int:
    return request.start[k] + (RowHeader.SIZE if entry_of(keyspace, request.place[k]).stride else 8)


@Linked
def _stored_source(keyspace: NativeKeyspace, request: Request, k: int, column: int) -> int:
    """Where the file has the usage or state of key k of a group. State that it lacks comes from the blank row."""
    entry, columns = entry_of(keyspace, request.place[k]), keyspace.cache.columns
    if column != USAGE_COLUMN and (column > entry.columns or entry.id < keyspace.state_since):
        return columns[column].blank_row
    if entry.stride:
        at = address_of(RowHeader.at(request.start[k]).ref.usage) + 8 * (column != USAGE_COLUMN)
        for earlier in range(column):
            at += columns[earlier].nbytes + 3 & ~3
        return at
    at, size = payload_of(keyspace, entry) + entry.rows * keyspace.earlier_stride, 8
    for earlier in range(column):
        at, size = at + (entry.rows * size + 7 & ~7), columns[earlier + 1].nbytes
    return at + row_of(keyspace, request.place[k]) * size


def _source(keyspace: NativeKeyspace, request: Request, k: int, column: int) -> int:
    """The address of a column of the row of key k of a group, or 0 if it has no row. Column 0 is the values."""
    if request.place[k] >= 0:
        return (
            _stored_source(keyspace, request, k, column) if column else _stored_values(keyspace, request, k)
        )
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
    fault = 0
    if request.page and first % WINDOW == 0:
        for i in range(first, min(first + WINDOW, total)):
            request.slots[i] = ABSENT
        fault = announce(keyspace, request, first)
    fault = fault or find(keyspace, request, first, count, 0)
    if column and keyspace.fetch_state and not fault:
        fault = call(keyspace.fetch_state, keyspace, request, count)
    if fault:
        return fault
    for k in range(count):
        if request.place[k] >= 0 and column == 0:
            slots[k], sources[k] = IN_FILE - request.place[k], _stored_values(keyspace, request, k)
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
@hot
def fetch_state(keyspace: NativeKeyspace, request: Request, count: int) -> int:
    """Fetches and checks the state of those keys of a group that were found in the file. Returns 0 or a fault."""
    cache = keyspace.cache
    for column in range(1, cache.column_count):
        found, size, blank = 0, cache.columns[column].nbytes, cache.columns[column].blank_row
        for k in range(count):
            if request.place[k] >= 0:
                request.wanted[found], request.pending[found] = (
                    _stored_source(keyspace, request, k, column),
                    k,
                )
                # State in the page where the values end has come with them, and was checked with them.
                end = request.start[k] + RowHeader.SIZE + cache.columns[0].nbytes - 1
                beyond = (request.wanted[found] + size - 1) >> PAGE_BITS != end >> PAGE_BITS
                if request.wanted[found] != blank:
                    prefetch(request.wanted[found])
                    found += beyond
        fetch_wanted(request, found, size, request.page)
        for p in range(found):
            fault = check_pages(keyspace, request, request.place[request.pending[p]], request.wanted[p], size)
            if fault:
                return fault
    return 0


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
            fault = announce(keyspace, request, first) if request.page and first % WINDOW == 0 else 0
            fault = fault or find(keyspace, request, first, count, 0)
            if keyspace.fetch_state and not fault:
                fault = call(keyspace.fetch_state, keyspace, request, count)
            if fault:
                return fault
            for k in range(count):
                slot, i = request.slot[k], first + k
                is_elsewhere = slot == ABSENT and _source(keyspace, request, k, 0) != 0
                if slot == ABSENT and (create or is_elsewhere):
                    # A key may repeat in the group.
                    bucket = bucket_of(cache, request, i, request.mixed[k], request.mixed[k])
                    slot = slot_in(cache, bucket) if bucket[0] else _add_key(cache, request, i)
                    if slot == ABSENT:
                        return NEEDS_ROOM
                    bucket[0] = mark_of(request.mixed[k], cache.bucket_mask) | slot + 1
                    if is_elsewhere and header_of(cache, slot).usage == DELETED:
                        _move_to_cache(keyspace, request, k, slot)
                if slots[i] < 0:
                    is_empty = slot >= 0 and not create and header_of(cache, slot).usage == DELETED
                    slots[i] = ABSENT if is_empty else slot
    if missing < FEW_KEYS <= total:
        request.blocks_read, missing = -1, total  # Nearly all were in the cache, so the table is not cold.
    end_reads(request, missing, keyspace.ref.cold_claims)
    return 0
