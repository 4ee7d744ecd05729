"""Finding rows by key, in the cache and in the file.

Keys are taken in groups. Each pass over a group asks the processor for the memory that the next pass
needs, so that a group waits for memory a few times and not a few times per key.

Nothing read from the file is trusted as an address: a blob is used only after its bounds and its stamp
were checked. When that check fails, or a part of the directory is not loaded yet, the kernel notes it in
`work[FAULT]` and returns how many keys it has finished. The caller repairs that and calls it again.
"""

from typing import NamedTuple

import numpy as np

from storage.keys import Keys, mix
from storage.layout import (
    CAPACITY,
    CHECKED,
    COLUMNS,
    COUNT_BITS,
    DEAD,
    DELETED,
    EMPTY,
    FIRST_BLOCK,
    HASH_BITS,
    ID,
    LAST_ID,
    LENGTH,
    LIVE,
    MAX_COUNT,
    OFFSET,
    PLACE_BITS,
    PLACE_MASK,
    ROWS,
    SEAL,
    UNLOADED,
)
from storage.native import bare_kernel, copy_bytes, helper, prefetch

GROUP = 64
SLOT, PLACE, HASH, POSITION, PENDING, FAULT = range(6)  # the rows of `work`
WORK_SHAPE = (6, GROUP)
SEGMENT_FAULT, BLOCK_FAULT = 1, 2
USED, TEXT_USED, TOTAL = range(3)  # `Memory.counters`
ABSENT, FAULTED = -1, -2


class Disk(NamedTuple):
    """The rows in the file. `stride` and all offsets count 8-byte words."""

    words: np.ndarray
    directory: np.ndarray
    status: np.ndarray
    dirty: np.ndarray
    runs: np.ndarray
    blocks: np.ndarray
    row_bits: int
    block_bits: int
    stride: int


class Memory(NamedTuple):
    """The rows in the cache. `buckets` holds slot + 1. Each row of `arrays` is (address, bytes per
    row, address of a new row's content), for the values and then for each state column."""

    buckets: np.ndarray
    tags: np.ndarray
    spans: np.ndarray
    data: np.ndarray
    usage: np.ndarray
    arrays: np.ndarray
    counters: np.ndarray


@helper
def _same_text(keys: Keys, i: int, data: np.ndarray, start: int, length: int) -> bool:
    if length != keys.spans[i, 1]:
        return False
    differences = 0
    for j in range(length):
        differences |= data[np.uint64(start + j)] ^ keys.data[np.uint64(keys.spans[i, 0] + j)]
    return differences == 0


@helper
def _bucket(memory: Memory, keys: Keys, i: int) -> int:
    """The bucket that holds key i, or the free one where it belongs."""
    mask = len(memory.buckets) - 1
    bucket = np.int64(mix(keys.tags[i])) & mask
    while memory.buckets[bucket]:
        slot = memory.buckets[bucket] - 1
        if memory.tags[slot] == keys.tags[i] and (
            len(keys.spans) == 0
            or _same_text(keys, i, memory.data, memory.spans[slot, 0], memory.spans[slot, 1])
        ):
            break
        bucket = (bucket + 1) & mask
    return int(bucket)


@helper
def _is_stamped(words: np.ndarray, refs: np.ndarray, i: int, needed: int) -> bool:
    start, size = refs[i, OFFSET], refs[i, SEAL] >> 35
    if start < 2 or not 0 <= needed <= size or start > len(words) - size:
        return False
    return words[start - 2] == refs[i, ID] and words[start - 1] == refs[i, SEAL]


@helper
def _is_live(directory: np.ndarray, segment: int, row: int, last_id: int) -> bool:
    # A segment that is younger than the run has taken over the number of one that is gone.
    if row >= directory[segment, ROWS] or directory[segment, ID] > last_id:
        return False
    return (directory[segment, DEAD + (row >> 6)] >> (row & 63)) & 1 == 0


@helper
def _row_start(disk: Disk, place: int) -> int:
    return disk.directory[place >> disk.row_bits, OFFSET] + (place & ((1 << disk.row_bits) - 1)) * disk.stride


@bare_kernel
def _next_place(disk: Disk, run: int, work: np.ndarray, k: int) -> int:
    """Moves on through a run to the next live place that has the hash of key k of the group."""
    while work[POSITION, k] < disk.runs[run, LENGTH]:
        block = disk.runs[run, FIRST_BLOCK] + (work[POSITION, k] >> disk.block_bits)
        within = work[POSITION, k] & ((1 << disk.block_bits) - 1)
        if within >= disk.blocks[block, CHECKED]:
            if not _is_stamped(disk.words, disk.blocks, block, within + 1):
                work[FAULT, 0], work[FAULT, 1] = BLOCK_FAULT, block
                return FAULTED
            disk.blocks[block, CHECKED] = disk.blocks[block, SEAL] >> 35
        entry = disk.words[disk.blocks[block, OFFSET] + within]
        if entry == EMPTY or entry >> PLACE_BITS > work[HASH, k]:
            break
        work[POSITION, k] += 1
        place = entry & PLACE_MASK
        segment = place >> disk.row_bits
        if entry >> PLACE_BITS < work[HASH, k] or segment >= len(disk.status):
            continue
        usable = disk.status[segment] != UNLOADED
        if usable and not _is_live(
            disk.directory, segment, place - (segment << disk.row_bits), disk.runs[run, LAST_ID]
        ):
            continue
        if usable and disk.status[segment] != CHECKED:
            usable = _is_stamped(
                disk.words, disk.directory, segment, disk.directory[segment, ROWS] * (disk.stride + 1)
            )
        if not usable:
            work[FAULT, 0], work[FAULT, 1] = SEGMENT_FAULT, segment
            return FAULTED
        if disk.status[segment] != CHECKED:
            disk.status[segment] = CHECKED
        return place
    return ABSENT


@helper
def _holds_key(disk: Disk, file: np.ndarray, place: int, keys: Keys, i: int) -> bool:
    cell = disk.words[_row_start(disk, place)]
    if len(keys.spans) == 0:
        return cell == keys.tags[i]
    segment = place >> disk.row_bits
    start, length = (cell >> 32) & 0xFFFFFFFF, cell & 0xFFFFFFFF
    if start + length > disk.directory[segment, SEAL] >> 32:
        return False
    return _same_text(keys, i, file, disk.directory[segment, OFFSET] * 8 + start, length)


@bare_kernel
def _find(
    disk: Disk, file: np.ndarray, memory: Memory, keys: Keys, first: int, count: int, work: np.ndarray
) -> bool:
    """Gives each key of a group its slot in the cache, or else its place in the file. False on a fault."""
    base, mask = np.int64(file.ctypes.data), len(memory.buckets) - 1
    row_bytes = min(memory.arrays[0, 1], 512)
    for k in range(count):
        mixed = mix(keys.tags[first + k])
        work[HASH, k] = np.int64(mixed >> np.uint64(64 - HASH_BITS))
        work[POSITION, k] = np.int64(mixed) & mask
        prefetch(np.int64(memory.buckets.ctypes.data) + 4 * work[POSITION, k])
    for k in range(count):
        slot = memory.buckets[work[POSITION, k]] - 1
        if slot >= 0:
            prefetch(np.int64(memory.tags.ctypes.data) + 8 * slot)
            prefetch(np.int64(memory.usage.ctypes.data) + 8 * slot)
            if len(keys.spans):
                prefetch(np.int64(memory.spans.ctypes.data) + 16 * slot)
    pending = 0
    for k in range(count):
        work[SLOT, k] = memory.buckets[_bucket(memory, keys, first + k)] - 1
        work[PLACE, k] = ABSENT
        work[PENDING, pending] = k
        pending += work[SLOT, k] < 0

    for run in range(len(disk.runs) - 1, -1, -1):
        for p in range(pending):
            k = work[PENDING, p]
            position = work[POSITION, k] = (work[HASH, k] * disk.runs[run, CAPACITY]) >> HASH_BITS
            block = disk.runs[run, FIRST_BLOCK] + (position >> disk.block_bits)
            prefetch(base + 8 * (disk.blocks[block, OFFSET] + (position & ((1 << disk.block_bits) - 1))))
        for p in range(pending):
            k = work[PENDING, p]
            place = work[PLACE, k] = _next_place(disk, run, work, k)
            if place == FAULTED:
                return False
            if place >= 0:
                for line in range(0, row_bytes + 64, 64):
                    prefetch(base + 8 * _row_start(disk, place) + line)
        for p in range(pending if len(keys.spans) else 0):
            place = work[PLACE, work[PENDING, p]]
            if place >= 0:
                text = disk.words[_row_start(disk, place)] >> 32
                prefetch(base + 8 * disk.directory[place >> disk.row_bits, OFFSET] + text)
        left = 0
        for p in range(pending):
            k = work[PENDING, p]
            while work[PLACE, k] >= 0 and not _holds_key(disk, file, work[PLACE, k], keys, first + k):
                work[PLACE, k] = _next_place(disk, run, work, k)
            if work[PLACE, k] == FAULTED:
                return False
            work[PENDING, left] = k
            left += work[PLACE, k] == ABSENT
        pending = left
    return True


@helper
def _state_start(disk: Disk, memory: Memory, place: int, column: int, state_since: int) -> int:
    """The byte at which a row has one of its state columns (counted from 1), or ABSENT."""
    segment = place >> disk.row_bits
    if column > disk.directory[segment, COLUMNS] or disk.directory[segment, ID] < state_since:
        return ABSENT
    rows = disk.directory[segment, ROWS]
    start = 8 * rows * (disk.stride + 1)
    for earlier in range(1, column):
        start += (rows * memory.arrays[earlier, 1] + 7) & ~7
    start += (place - (segment << disk.row_bits)) * memory.arrays[column, 1]
    if start + memory.arrays[column, 1] > disk.directory[segment, SEAL] >> 32:
        return ABSENT
    return 8 * disk.directory[segment, OFFSET] + start


@helper
def _source(disk: Disk, memory: Memory, place: int, column: int, state_since: int) -> int:
    """The address of what a row that is not in the cache has in a column. Column 0 is the values."""
    start = ABSENT
    if place >= 0 and column == 0:
        start = 8 * _row_start(disk, place) + 8
    elif place >= 0:
        start = _state_start(disk, memory, place, column, state_since)
    return memory.arrays[column, 2] if start == ABSENT else np.int64(disk.words.ctypes.data) + start


@bare_kernel
def read(
    disk: Disk,
    file: np.ndarray,
    memory: Memory,
    keys: Keys,
    state_since: int,
    column: int,
    out: np.ndarray,
    present: np.ndarray,
    work: np.ndarray,
    done: int,
) -> int:
    """Copies one column of the keys' rows into the bytes `out`, or only finds them if `out` is empty."""
    cached, size = memory.arrays[column, 0], memory.arrays[column, 1]
    for first in range(done, len(present), GROUP):
        count = min(GROUP, len(present) - first)
        if not _find(disk, file, memory, keys, first, count, work):
            return first
        for k in range(count):
            if work[SLOT, k] >= 0 and memory.usage[work[SLOT, k]] == DELETED:
                work[SLOT, k] = ABSENT
            present[first + k] = work[SLOT, k] >= 0 or work[PLACE, k] >= 0
            if work[SLOT, k] >= 0:
                work[POSITION, k] = cached + work[SLOT, k] * size
                for line in range(0, min(size, 512), 64):
                    prefetch(work[POSITION, k] + line)
            else:
                work[POSITION, k] = _source(disk, memory, work[PLACE, k], column, state_since)
        for k in range(count if len(out) else 0):
            copy_bytes(np.int64(out.ctypes.data) + (first + k) * size, work[POSITION, k], size)
    return len(present)


@helper
def _usage_start(disk: Disk, place: int) -> int:
    segment = place >> disk.row_bits
    row = place - (segment << disk.row_bits)
    return disk.directory[segment, OFFSET] + disk.directory[segment, ROWS] * disk.stride + row


@helper
def _add_key(memory: Memory, keys: Keys, i: int) -> int:
    slot = memory.counters[USED]
    memory.counters[USED] += 1
    memory.tags[slot] = keys.tags[i]
    memory.usage[slot] = DELETED
    if len(keys.spans):
        start, length = memory.counters[TEXT_USED], keys.spans[i, 1]
        memory.counters[TEXT_USED] += length
        memory.spans[slot, 0], memory.spans[slot, 1] = start, length
        copy_bytes(
            np.int64(memory.data.ctypes.data) + start,
            np.int64(keys.data.ctypes.data) + keys.spans[i, 0],
            length,
        )
    return slot


@bare_kernel
def claim(
    disk: Disk,
    file: np.ndarray,
    memory: Memory,
    keys: Keys,
    state_since: int,
    create: bool,
    new: np.ndarray,
    counts: np.ndarray,
    now: int,
    slots: np.ndarray,
    fresh: np.ndarray,
    work: np.ndarray,
    done: int,
) -> int:
    """Moves the keys' rows into the cache, which has room for them, and gives their slots or ABSENT.

    A row has one live copy, so the one in the file dies. With `create`, unknown keys get their values
    from the bytes `new` and are marked `fresh`. Any `counts` are added to the usage, whose time becomes `now`.
    """
    for first in range(done, len(slots), GROUP):
        count = min(GROUP, len(slots) - first)
        if not _find(disk, file, memory, keys, first, count, work):
            return first
        for k in range(count):
            if work[PLACE, k] >= 0:
                prefetch(np.int64(file.ctypes.data) + 8 * _usage_start(disk, work[PLACE, k]))
                for column in range(1, len(memory.arrays)):
                    address = _source(disk, memory, work[PLACE, k], column, state_since)
                    for line in range(0, min(memory.arrays[column, 1], 256), 64):
                        prefetch(address + line)
        for k in range(count):
            i, slot, place = first + k, work[SLOT, k], work[PLACE, k]
            if slot < 0 and (create or place >= 0):
                bucket = _bucket(memory, keys, i)  # looked up again: a key may repeat within the group
                if memory.buckets[bucket] == 0:
                    memory.buckets[bucket] = _add_key(memory, keys, i) + 1
                slot = memory.buckets[bucket] - 1
            fresh[i] = False
            if slot >= 0 and memory.usage[slot] == DELETED:
                if place >= 0:
                    segment = place >> disk.row_bits
                    row = place - (segment << disk.row_bits)
                    disk.directory[segment, DEAD + (row >> 6)] |= 1 << (row & 63)
                    disk.directory[segment, LIVE] -= 1
                    disk.dirty[segment] = True
                    memory.usage[slot] = disk.words[_usage_start(disk, place)] & EMPTY
                elif create:
                    fresh[i] = True
                    memory.counters[TOTAL] += 1
                    memory.usage[slot] = now << (COUNT_BITS + 1)
                else:
                    slot = ABSENT
                for column in range(len(memory.arrays) if slot >= 0 else 0):
                    size = memory.arrays[column, 1]
                    source = _source(disk, memory, place, column, state_since)
                    if fresh[i] and column == 0:
                        source = np.int64(new.ctypes.data) + i * size
                    copy_bytes(memory.arrays[column, 0] + slot * size, source, size)
            if slot >= 0 and len(counts):
                seen = min((memory.usage[slot] & MAX_COUNT) + min(max(counts[i], 0), MAX_COUNT), MAX_COUNT)
                memory.usage[slot] = now << (COUNT_BITS + 1) | memory.usage[slot] & (MAX_COUNT + 1) | seen
            slots[i] = slot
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
    count = 0
    for entry in entries:
        place = entry & PLACE_MASK
        segment = place >> row_bits
        if entry != EMPTY and segment < len(directory):
            out[count] = entry
            count += _is_live(directory, segment, place - (segment << row_bits), last_id)
    return count
