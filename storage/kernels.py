"""The kernels that read rows, move them into the cache, and prepare the index. `finding` explains faults."""

from typing import Any

import numpy as np

from storage.finding import (
    ABSENT,
    GROUP,
    MIXED,
    PLACE,
    SLOT,
    START,
    TEXT_USED,
    USED,
    WANTED,
    Disk,
    Memory,
    ask_file_for,
    ask_for,
    bucket_of,
    find_cached,
    find_stored,
    is_live,
)
from storage.keys import Keys, mix
from storage.layout import (
    COLUMNS,
    DEAD,
    DELETED,
    EMPTY,
    HASH_BITS,
    ID,
    LIVE,
    OFFSET,
    PLACE_BITS,
    PLACE_MASK,
    ROWS,
    SEAL,
)
from storage.native import address_of, bare_kernel, copy_bytes, flat, helper


@helper
def _usage_word(disk: Disk, place: int) -> int:
    directory, segment = flat(disk.directory), place >> disk.row_bits
    at, row = segment * disk.directory.shape[1], place - (segment << disk.row_bits)
    return directory[at + OFFSET] + directory[at + ROWS] * disk.stride + row


@helper
def _source(disk: Disk, arrays: Any, work: Any, k: int, column: int) -> int:
    """The address of what key k of a group has in a column, if it is not cached. Column 0 is the values."""
    base, place, blank = address_of(flat(disk.words)), work[PLACE + k], arrays[3 * column + 2]
    if place < 0:
        return blank
    if column == 0:
        return base + 8 * work[START + k] + 8
    directory, segment = flat(disk.directory), place >> disk.row_bits
    at = segment * disk.directory.shape[1]
    rows, size = directory[at + ROWS], arrays[3 * column + 1]
    start = 8 * rows * (disk.stride + 1) + (place - (segment << disk.row_bits)) * size
    earlier = 1
    while earlier < column:
        start += (rows * arrays[3 * earlier + 1] + 7) & ~7
        earlier += 1
    stored = (column <= directory[at + COLUMNS]) & (directory[at + ID] >= disk.state_since)
    inside = start + size <= directory[at + SEAL] >> 32
    return base + 8 * directory[at + OFFSET] + start if stored & inside else blank


@bare_kernel
def read(
    disk: Disk,
    memory: Memory,
    keys: Keys,
    column: int,
    out: np.ndarray,
    present: np.ndarray,
    scratch: np.ndarray,
    done: int,
) -> int:
    """Copies one column of the keys' rows into the bytes `out`, or only finds them if `out` is empty."""
    work, arrays = flat(scratch), flat(memory.arrays)
    cached, size = arrays[3 * column], arrays[3 * column + 1]
    for first in range(done, len(present), GROUP):
        count = min(GROUP, len(present) - first)
        pending = find_cached(memory, keys, first, count, scratch)
        if pending and not find_stored(disk, keys, first, pending, scratch):
            return first
        for k in range(count):
            slot = work[SLOT + k]
            if slot >= 0 and flat(memory.usage)[slot] != DELETED:
                present[first + k], work[WANTED + k] = True, cached + slot * size
            else:
                present[first + k], work[WANTED + k] = (
                    work[PLACE + k] >= 0,
                    _source(disk, arrays, work, k, column),
                )
        if len(out):
            if pending < count:
                ask_for(work, count, size)
            for k in range(count):
                copy_bytes(address_of(flat(out)) + (first + k) * size, work[WANTED + k], size)
    return len(present)


@helper
def _add_key(memory: Memory, keys: Keys, i: int) -> int:
    counters, spans = flat(memory.counters), flat(memory.spans)
    slot = counters[USED]
    counters[USED] += 1
    flat(memory.tags)[slot], flat(memory.usage)[slot] = flat(keys.tags)[i], DELETED
    if len(keys.spans):
        start, length = counters[TEXT_USED], flat(keys.spans)[2 * i + 1]
        counters[TEXT_USED] += length
        spans[2 * slot], spans[2 * slot + 1] = start, length
        source = address_of(flat(keys.data)) + flat(keys.spans)[2 * i]
        copy_bytes(address_of(flat(memory.data)) + start, source, length)
    return slot


@helper
def _kill(disk: Disk, place: int) -> None:
    directory, segment = flat(disk.directory), place >> disk.row_bits
    at, row = segment * disk.directory.shape[1], place - (segment << disk.row_bits)
    directory[at + DEAD + (row >> 6)] |= 1 << (row & 63)
    directory[at + LIVE] -= 1
    disk.dirty[segment] = True


@bare_kernel
def claim(
    disk: Disk, memory: Memory, keys: Keys, create: bool, slots: np.ndarray, scratch: np.ndarray, done: int
) -> int:
    """Moves the keys' rows into the cache, which has room for them, and gives their slots or ABSENT.

    A row has one live copy, so the one in the file dies. With `create`, an unknown key gets an empty slot, which
    `fill` can turn into a row. So nothing changes that a lookup or a commit could show.
    """
    work, arrays, usage, buckets = (
        flat(scratch),
        flat(memory.arrays),
        flat(memory.usage),
        flat(memory.buckets),
    )
    for first in range(done, len(slots), GROUP):
        count = min(GROUP, len(slots) - first)
        pending = find_cached(memory, keys, first, count, scratch)
        if pending and not find_stored(disk, keys, first, pending, scratch):
            return first
        for column in range(len(memory.arrays) if pending else 0):
            found = 0
            for k in range(count):
                if work[PLACE + k] >= 0:
                    in_usage = address_of(flat(disk.words)) + 8 * _usage_word(disk, work[PLACE + k])
                    work[WANTED + found] = _source(disk, arrays, work, k, column) if column else in_usage
                    found += 1
            ask_file_for(work, found, arrays[3 * column + 1] if column else 8)
        for k in range(count):
            i, slot, place = first + k, work[SLOT + k], work[PLACE + k]
            if slot < 0 and (create or place >= 0):
                bucket = bucket_of(memory, keys, i, work[MIXED + k])  # again: a key may repeat in the group
                if buckets[bucket] == 0:
                    buckets[bucket] = _add_key(memory, keys, i) + 1
                slot = buckets[bucket] - 1
            if slot >= 0 and usage[slot] == DELETED:
                if place >= 0:
                    _kill(disk, place)
                    usage[slot] = flat(disk.words)[_usage_word(disk, place)] & EMPTY
                    for column in range(len(memory.arrays)):
                        size, source = arrays[3 * column + 1], _source(disk, arrays, work, k, column)
                        copy_bytes(arrays[3 * column] + slot * size, source, size)
                elif not create:
                    slot = ABSENT
            flat(slots)[i] = slot
    return len(slots)


@bare_kernel
def fill_buckets(tags: np.ndarray, buckets: np.ndarray) -> None:
    mask = len(buckets) - 1
    for slot in range(len(tags)):
        bucket = np.int64(mix(tags[slot])) & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = slot + 1


@bare_kernel
def index_entries(tags: np.ndarray, places: np.ndarray) -> None:
    """Turns places into entries of the index, by putting each key's hash above its place."""
    for i in range(len(tags)):
        places[i] |= np.int64(mix(tags[i]) >> np.uint64(64 - HASH_BITS)) << PLACE_BITS


@bare_kernel
def sift(entries: np.ndarray, directory: np.ndarray, row_bits: int, last_id: int, out: np.ndarray) -> int:
    """Copies the entries that point at live rows, and returns their number."""
    count, row_mask = 0, (1 << row_bits) - 1
    for entry in entries:
        place = entry & PLACE_MASK
        segment = place >> row_bits
        if entry != EMPTY and segment < len(directory):
            out[count] = entry
            count += is_live(flat(directory), segment * directory.shape[1], place & row_mask, last_id)
    return count
