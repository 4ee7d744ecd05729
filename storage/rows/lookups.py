"""The kernels that find a request's rows, and that move them into the cache. The caller holds the table's lock."""

from mmap import PAGESIZE

from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import Words, address_of, copy_bytes, words
from storage.format.layout import COLUMNS, DEAD, DELETED, EMPTY, ID, LIVE, MAX_PART_BYTES, OFFSET, ROWS, SEAL
from storage.rows.descriptors import (
    ABSENT,
    BLOCKS_READ,
    CACHE,
    COLD,
    COLD_CLAIMS,
    COLD_LOOKUPS,
    COLUMN_COUNT,
    COLUMNS_AT,
    DIRTY,
    EPOCH,
    FILE,
    FROZEN,
    FROZEN_SLOT,
    GROUP,
    IN_FILE,
    KEY_COUNT,
    KEY_DATA,
    KEY_SLOTS,
    KEY_SOURCES,
    KEY_SPANS,
    KEY_TAGS,
    MIXED,
    MOVED,
    NEEDS_ROOM,
    PAGE,
    PLACE,
    ROOM,
    ROW_BITS,
    RUN_COUNT,
    SKIPPED,
    SLOT,
    SLOTS_EPOCH,
    SPAN,
    START,
    STATE_SINCE,
    STRIDE,
    TAG,
    TEXT,
    TEXT_ROOM,
    TEXT_USED,
    USAGE,
    USED,
    WANTED,
    WARM,
)
from storage.rows.finding import blocks_read, bucket_of, bytes_at, entry_of, fetch_wanted, find
from storage.rows.slots import column_at, record_of

FEW_KEYS = 16  # Fewer neither gain from announcing their reads, nor show whether the file is in memory.
USAGE_COLUMN = -1


def begin_reads(keyspace: Words, request: Words, count: int, kind: int) -> None:
    """Announcing a read costs a system call, so it is done only if the last call of this `kind` met the disk."""
    request[PAGE] = PAGESIZE if (count >= FEW_KEYS) & (keyspace[kind] != WARM) else 0
    request[BLOCKS_READ] = -1 if count >= FEW_KEYS else 0


def end_reads(keyspace: Words, request: Words, count: int, kind: int) -> None:
    """Announcing pays once a page in 64 comes from the disk."""
    if count >= FEW_KEYS:
        before = request[BLOCKS_READ]
        state = COLD if before >= 0 and blocks_read(request) - before > count >> 3 else WARM
        if keyspace[kind] != state:  # Other cores keep their copies of a word that is not written.
            keyspace[kind] = state


@Linked
def _stored_source(keyspace: Words, request: Words, k: int, column: int) -> int:
    """Where the file has the usage or state of key k of a group. State that it lacks comes from the blank row."""
    place, arrays = request[PLACE + k], words(keyspace[CACHE]) + COLUMNS_AT
    entry, row = entry_of(keyspace, place), place & (1 << keyspace[ROW_BITS]) - 1
    if column == USAGE_COLUMN:
        return keyspace[FILE] + 8 * (entry[OFFSET] + entry[ROWS] * keyspace[STRIDE] + row)
    size = arrays[3 * column + 1]
    start, earlier = 8 * entry[ROWS] * (keyspace[STRIDE] + 1) + row * size, 1
    while earlier < column:
        start += (entry[ROWS] * arrays[3 * earlier + 1] + 7) & ~7
        earlier += 1
    stored = (
        (column <= entry[COLUMNS])
        & (entry[ID] >= keyspace[STATE_SINCE])
        & (start + size <= entry[SEAL] >> 32)
    )
    return keyspace[FILE] + 8 * entry[OFFSET] + start if stored else arrays[3 * column + 2]


def _source(keyspace: Words, request: Words, k: int, column: int) -> int:
    """The address of a column of the row of key k of a group, or 0 if it has no row. Column 0 is the values."""
    if request[PLACE + k] >= 0:
        values = keyspace[FILE] + 8 * request[START + k] + 8
        return _stored_source(keyspace, request, k, column) if column else values
    frozen = request[SLOT + k] < 0
    cache, slot = words(keyspace[CACHE + frozen]), request[SLOT + frozen * GROUP + k]
    if slot < 0 or record_of(cache, slot)[USAGE] == DELETED:
        return 0
    return (
        address_of(record_of(cache, slot) + USAGE)
        if column == USAGE_COLUMN
        else column_at(cache, slot, column)
    )


@Linked
@hot
def locate(keyspace: Words, request: Words, first: int, column: int) -> int:
    """Gives a group of keys their sources in one column, and their slots or places. Returns 0 or a fault.

    The groups of a request are located in order.
    """
    slots, sources = words(request[KEY_SLOTS]) + first, words(request[KEY_SOURCES]) + first
    total, cached = request[KEY_COUNT], 0
    count = min(GROUP, total - first)
    for k in range(count):
        slots[k], sources[k] = ABSENT, 0
    if not keyspace:  # The table has never had a row.
        return 0
    if first == 0:
        request[SLOTS_EPOCH] = keyspace[EPOCH]
        begin_reads(keyspace, request, total, COLD_LOOKUPS)
    fault = find(keyspace, request, first, count)
    if fault:
        return fault
    for k in range(count):
        if request[PLACE + k] >= 0 and column == 0:
            slots[k], sources[k] = IN_FILE - request[PLACE + k], keyspace[FILE] + 8 * request[START + k] + 8
        else:
            sources[k] = request[WANTED + cached] = _source(keyspace, request, k, column)
            slots[k] = request[SLOT + k] if sources[k] else ABSENT
            cached += sources[k] != 0
    if cached:
        fetch_wanted(request, cached, words(keyspace[CACHE])[COLUMNS_AT + 3 * column + 1], 0)
    if first + count == total:
        end_reads(keyspace, request, total, COLD_LOOKUPS)
    return 0


@Linked
def fetch_state(keyspace: Words, request: Words, count: int) -> None:
    """Asks for the usage and the state of those keys of a group that were found in the file."""
    cache = words(keyspace[CACHE])
    for column in range(cache[COLUMN_COUNT]):
        found = 0
        for k in range(count):
            if request[PLACE + k] >= 0:
                request[WANTED + found] = _stored_source(
                    keyspace, request, k, column if column else USAGE_COLUMN
                )
                found += request[WANTED + found] != cache[COLUMNS_AT + 3 * column + 2]
        fetch_wanted(request, found, cache[COLUMNS_AT + 3 * column + 1] if column else 8, request[PAGE])


def _add_key(cache: Words, request: Words, i: int) -> int:
    """Gives key i an empty slot, or ABSENT if there is no room."""
    slot, given = cache[USED], words(request[KEY_SPANS]) + 2 * i
    length = given[1] if request[KEY_SPANS] else 0
    if slot >= cache[ROOM] or length > min(cache[TEXT_ROOM] - cache[TEXT_USED], MAX_PART_BYTES):
        return ABSENT
    cache[USED] += 1
    record = record_of(cache, slot)
    record[TAG], record[USAGE] = words(request[KEY_TAGS])[i], DELETED
    bytes_at(cache[MOVED])[slot] = 0
    if request[KEY_SPANS]:
        record[SPAN], record[SPAN + 1] = cache[TEXT_USED], length
        copy_bytes(cache[TEXT] + cache[TEXT_USED], request[KEY_DATA] + given[0], length)
        cache[TEXT_USED] += length
    return slot


def _move_to_cache(keyspace: Words, request: Words, k: int, slot: int) -> None:
    """A row has one live copy, so the one in the file or in the frozen cache dies."""
    cache, place = words(keyspace[CACHE]), request[PLACE + k]
    record_of(cache, slot)[USAGE] = words(_source(keyspace, request, k, USAGE_COLUMN))[0] & EMPTY
    for column in range(cache[COLUMN_COUNT]):
        size = cache[COLUMNS_AT + 3 * column + 1]
        copy_bytes(column_at(cache, slot, column), _source(keyspace, request, k, column), size)
    if place < 0:
        bytes_at(words(keyspace[FROZEN])[MOVED])[request[FROZEN_SLOT + k]] = 1
        return
    entry, row = entry_of(keyspace, place), place & (1 << keyspace[ROW_BITS]) - 1
    entry[DEAD + (row >> 6)] |= 1 << (row & 63)
    entry[LIVE] -= 1
    bytes_at(keyspace[DIRTY])[place >> keyspace[ROW_BITS]] = 1


@Linked
def claim(keyspace: Words, request: Words, create: int) -> int:
    """Moves the keys' rows into the cache, and gives them their slots. Slots that a lookup found are kept.

    With `create`, an unknown key gets an empty slot, which can then be filled. So nothing changes that a lookup or a
    commit could show. Returns 0, NEEDS_ROOM or a fault.
    """
    cache, slots, total = words(keyspace[CACHE]), words(request[KEY_SLOTS]), request[KEY_COUNT]
    stale, missing = request[SLOTS_EPOCH] != keyspace[EPOCH], 0
    for i in range(total):
        if stale and slots[i] != SKIPPED:
            slots[i] = ABSENT
        missing += (slots[i] < 0) & (slots[i] != SKIPPED)
    request[SLOTS_EPOCH] = keyspace[EPOCH]
    begin_reads(keyspace, request, missing, COLD_CLAIMS)
    if missing:
        for first in range(0, total, GROUP):
            count = min(GROUP, total - first)
            fault = find(keyspace, request, first, count)
            if fault:
                return fault
            if keyspace[RUN_COUNT]:
                fetch_state(keyspace, request, count)
            for k in range(count):
                slot, i = request[SLOT + k], first + k
                is_elsewhere = slot == ABSENT and _source(keyspace, request, k, 0) != 0
                if slot == ABSENT and (create or is_elsewhere):
                    # A key may repeat in the group.
                    bucket = bucket_of(cache, request, i, request[MIXED + k])
                    slot = bucket[0] - 1 if bucket[0] else _add_key(cache, request, i)
                    if slot == ABSENT:
                        return NEEDS_ROOM
                    bucket[0] = slot + 1
                    if is_elsewhere and record_of(cache, slot)[USAGE] == DELETED:
                        _move_to_cache(keyspace, request, k, slot)
                if slots[i] < 0:
                    is_empty = slot >= 0 and not create and record_of(cache, slot)[USAGE] == DELETED
                    slots[i] = ABSENT if is_empty else slot
    if missing < FEW_KEYS <= total:
        request[BLOCKS_READ], missing = -1, total  # Nearly all were in the cache, so the table is not cold.
    end_reads(keyspace, request, missing, COLD_CLAIMS)
    return 0
