"""The kernels that read rows and move them into the cache. `finding` explains faults."""

from ag.native.builtin import Bytes, Flags, Integers, Native
from ag.native.intrinsics import Words, address_of, copy_bytes, data_of, words
from storage.format.layout import (
    COLUMNS,
    DEAD,
    DELETED,
    EMPTY,
    ID,
    LIVE,
    OFFSET,
    ROWS,
    SEAL,
)
from storage.rows.finding import (
    ABSENT,
    ARRAY_COUNT,
    ARRAYS,
    DIRTY,
    FILE,
    GROUP,
    KEY_DATA,
    KEY_SPANS,
    KEY_TAGS,
    MIXED,
    PLACE,
    ROW_BITS,
    SLOT,
    SPANS,
    START,
    STATE_SINCE,
    STRIDE,
    TAGS,
    TEXT,
    TEXT_USED,
    USAGE,
    USED,
    WANTED,
    bucket_of,
    bytes_at,
    entry_of,
    find_cached,
    find_stored,
    prefetch_wanted,
    read_ahead_wanted,
)


def _row_in_segment(disk: Words, place: int) -> int:
    return place & (1 << disk[ROW_BITS]) - 1


def _usage_address(disk: Words, place: int) -> int:
    entry = entry_of(disk, place)
    return disk[FILE] + 8 * (entry[OFFSET] + entry[ROWS] * disk[STRIDE] + _row_in_segment(disk, place))


def _source(disk: Words, arrays: Words, work: Words, k: int, column: int) -> int:
    """The address of what key k of a group has in a column, if it is not cached. Column 0 is the values."""
    place, blank = work[PLACE + k], arrays[3 * column + 2]
    if place < 0:
        return blank
    if column == 0:
        return disk[FILE] + 8 * work[START + k] + 8
    entry, size = entry_of(disk, place), arrays[3 * column + 1]
    start = 8 * entry[ROWS] * (disk[STRIDE] + 1) + _row_in_segment(disk, place) * size
    earlier = 1
    while earlier < column:
        start += (entry[ROWS] * arrays[3 * earlier + 1] + 7) & ~7
        earlier += 1
    stored = (column <= entry[COLUMNS]) & (entry[ID] >= disk[STATE_SINCE])
    return disk[FILE] + 8 * entry[OFFSET] + start if stored & (start + size <= entry[SEAL] >> 32) else blank


@Native
def read(
    on_disk: Integers,
    in_cache: Integers,
    scratch: Integers,
    done: int,
    column: int,
    out: Bytes,
    present: Flags,
) -> int:
    """Copies one column of the keys' rows into the bytes `out`, or only finds them if `out` is empty."""
    disk, cache, work = data_of(on_disk), data_of(in_cache), data_of(scratch)
    cached, size = cache[ARRAYS + 3 * column], cache[ARRAYS + 3 * column + 1]
    for first in range(done, len(present), GROUP):
        count = min(GROUP, len(present) - first)
        pending = find_cached(cache, work, first, count)
        if pending and not find_stored(disk, work, first, pending):
            return first
        for k in range(count):
            slot = work[SLOT + k]
            is_cached = slot >= 0 and words(cache[USAGE])[slot] != DELETED
            present[first + k] = is_cached | (work[PLACE + k] >= 0)
            work[WANTED + k] = (
                cached + slot * size if is_cached else _source(disk, cache + ARRAYS, work, k, column)
            )
        if len(out):
            if pending < count:
                prefetch_wanted(work, count, size)
            for k in range(count):
                copy_bytes(address_of(data_of(out)) + (first + k) * size, work[WANTED + k], size)
    return len(present)


def _add_key(cache: Words, work: Words, i: int) -> int:
    slot = cache[USED]
    cache[USED] += 1
    words(cache[TAGS])[slot], words(cache[USAGE])[slot] = words(work[KEY_TAGS])[i], DELETED
    if work[KEY_SPANS]:
        given, kept = words(work[KEY_SPANS]) + 2 * i, words(cache[SPANS]) + 2 * slot
        kept[0], kept[1] = cache[TEXT_USED], given[1]
        copy_bytes(cache[TEXT] + kept[0], work[KEY_DATA] + given[0], given[1])
        cache[TEXT_USED] += given[1]
    return slot


def _move_to_cache(disk: Words, cache: Words, work: Words, k: int, slot: int) -> None:
    """A row has one live copy, so the one in the file dies."""
    place, arrays = work[PLACE + k], cache + ARRAYS
    entry, row = entry_of(disk, place), _row_in_segment(disk, place)
    entry[DEAD + (row >> 6)] |= 1 << (row & 63)
    entry[LIVE] -= 1
    bytes_at(disk[DIRTY])[place >> disk[ROW_BITS]] = 1
    words(cache[USAGE])[slot] = words(_usage_address(disk, place))[0] & EMPTY
    for column in range(cache[ARRAY_COUNT]):
        size = arrays[3 * column + 1]
        copy_bytes(arrays[3 * column] + slot * size, _source(disk, arrays, work, k, column), size)


@Native
def claim(
    on_disk: Integers, in_cache: Integers, scratch: Integers, done: int, create: bool, slots: Integers
) -> int:
    """Moves the keys' rows into the cache, which has room for them, and gives their slots or ABSENT.

    With `create`, an unknown key gets an empty slot, which `fill` can turn into a row. So nothing changes that a
    lookup or a commit could show.
    """
    disk, cache, work = data_of(on_disk), data_of(in_cache), data_of(scratch)
    for first in range(done, len(slots), GROUP):
        count = min(GROUP, len(slots) - first)
        pending = find_cached(cache, work, first, count)
        if pending and not find_stored(disk, work, first, pending):
            return first
        for column in range(cache[ARRAY_COUNT] if pending else 0):
            found = 0
            for k in range(count):
                place = work[PLACE + k]
                if place >= 0:
                    in_state = _source(disk, cache + ARRAYS, work, k, column)
                    work[WANTED + found] = in_state if column else _usage_address(disk, place)
                    found += 1
            read_ahead_wanted(work, found, cache[ARRAYS + 3 * column + 1] if column else 8)
        for k in range(count):
            slot, is_stored = work[SLOT + k], work[PLACE + k] >= 0
            if slot < 0 and (create or is_stored):
                bucket = bucket_of(cache, work, first + k, work[MIXED + k])  # A key may repeat in the group.
                if bucket[0] == 0:
                    bucket[0] = _add_key(cache, work, first + k) + 1
                slot = bucket[0] - 1
            if slot >= 0 and words(cache[USAGE])[slot] == DELETED:
                if is_stored:
                    _move_to_cache(disk, cache, work, k, slot)
                elif not create:
                    slot = ABSENT
            data_of(slots)[first + k] = slot
    return len(slots)
