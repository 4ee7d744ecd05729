"""Finding rows by key, in the cache and in the file.

Keys are taken in groups. Each pass over a group collects the addresses that the next pass will read, and
asks for them all in one tight loop. So a group waits for memory a few times, not a few times per key.

Nothing read from the file is trusted as an address: a blob is used only after its bounds and its stamp
were checked. When that check fails, or a part of the directory is not loaded yet, the kernel notes it at
`work[FAULT]` and returns how many keys it has finished. The caller repairs that and calls it again.
"""

from typing import Any, NamedTuple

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
    IMPORTED,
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
from storage.native import address_of, bare_kernel, copy_bytes, flat, helper, prefetch

# `work` is a kernel's scratch space. For key k of a group, work[SLOT + k] is its slot in the cache, or
# work[PLACE + k] its place in the file and work[START + k] the word at which that row starts.
GROUP = 64
SLOT, PLACE, START, MIXED, POSITION, PENDING, WANTED, FAULT, WORK_SIZE = range(0, 9 * GROUP, GROUP)
SEGMENT_FAULT, BLOCK_FAULT = 1, 2
USED, TEXT_USED, TOTAL = range(3)  # `Memory.counters`
ABSENT = -1


class Disk(NamedTuple):
    """The rows in the file. `words` and `file` are the same memory. `stride` and offsets count words."""

    words: np.ndarray
    file: np.ndarray
    directory: np.ndarray
    status: np.ndarray
    dirty: np.ndarray
    runs: np.ndarray
    blocks: np.ndarray
    row_bits: int
    block_bits: int
    stride: int
    state_since: int


class Memory(NamedTuple):
    """The rows in the cache. `buckets` holds slot + 1. Each row of `arrays` is (address, bytes per
    row, address of a blank row), for the values and then for each state column."""

    buckets: np.ndarray
    tags: np.ndarray
    spans: np.ndarray
    data: np.ndarray
    usage: np.ndarray
    arrays: np.ndarray
    counters: np.ndarray


@helper
def _ask_for(work: Any, count: int, size: int) -> None:
    """Prefetches the first `size` bytes at each wanted address.

    A prefetch that misses the TLB holds up what follows it. Only in a loop this tight do misses overlap.
    """
    for line in range(0, min(size, 512), 64):
        for k in range(count):
            prefetch(work[WANTED + k] + line)


@helper
def _same_text(keys: Keys, i: int, data: Any, start: int, length: int) -> bool:
    ours, at = flat(keys.data), flat(keys.spans)[2 * i]
    if length != flat(keys.spans)[2 * i + 1]:
        return False
    j = 0
    while j < length and data[start + j] == ours[at + j]:
        j += 1
    return j == length


@helper
def _bucket(memory: Memory, keys: Keys, i: int, mixed: int) -> int:
    """The bucket that holds key i, or the free one where it belongs."""
    buckets, spans, mask = flat(memory.buckets), flat(memory.spans), len(memory.buckets) - 1
    bucket = mixed & mask
    while buckets[bucket]:
        slot = buckets[bucket] - 1
        if flat(memory.tags)[slot] == flat(keys.tags)[i] and (
            len(keys.spans) == 0
            or _same_text(keys, i, flat(memory.data), spans[2 * slot], spans[2 * slot + 1])
        ):
            break
        bucket = (bucket + 1) & mask
    return bucket


@bare_kernel
def _find_cached(memory: Memory, keys: Keys, first: int, count: int, scratch: np.ndarray) -> int:
    """Gives a group of keys their slots. Lists those without one as pending, and returns their number."""
    work, buckets, mask = flat(scratch), flat(memory.buckets), len(memory.buckets) - 1
    for k in range(count):
        work[MIXED + k] = np.int64(mix(flat(keys.tags)[first + k]))
        work[SLOT + k] = work[PLACE + k] = ABSENT
        work[PENDING + k] = k
        prefetch(address_of(buckets) + 4 * (work[MIXED + k] & mask))
    if memory.counters[USED] == 0:
        return count
    for k in range(count):
        slot = max(buckets[work[MIXED + k] & mask] - 1, 0)
        prefetch(address_of(flat(memory.tags)) + 8 * slot)
        prefetch(address_of(flat(memory.usage)) + 8 * slot)
        if len(keys.spans):
            prefetch(address_of(flat(memory.data)) + flat(memory.spans)[2 * slot])
    pending = 0
    for k in range(count):
        work[SLOT + k] = slot = buckets[_bucket(memory, keys, first + k, work[MIXED + k])] - 1
        work[PENDING + pending] = k
        pending += slot < 0
    return pending


@helper
def _is_stamped(words: np.ndarray, fields: Any, at: int, needed: int) -> bool:
    """Whether the reference at `fields[at]` leads to its blob, which has the `needed` words."""
    start, size = fields[at + OFFSET], fields[at + SEAL] >> 35
    if start < 2 or not 0 <= needed <= size or start > len(words) - size:
        return False
    return flat(words)[start - 2] == fields[at + ID] and flat(words)[start - 1] == fields[at + SEAL]


@helper
def _is_live(directory: Any, at: int, row: int, last_id: int) -> bool:
    # A segment that is younger than the run has taken over the number of one that is gone.
    known = (row < directory[at + ROWS]) & (directory[at + ID] <= last_id)
    return known & (directory[at + DEAD + (row >> 6)] >> (row & 63) & 1 == 0)


@helper
def _holds_key(disk: Disk, place: int, start: int, keys: Keys, i: int) -> bool:
    cell = flat(disk.words)[start]
    if len(keys.spans) == 0:
        return cell == flat(keys.tags)[i]
    directory, at = flat(disk.directory), (place >> disk.row_bits) * disk.directory.shape[1]
    text, length = cell >> 32 & 0xFFFFFFFF, cell & 0xFFFFFFFF
    inside = text + length <= directory[at + SEAL] >> 32
    return inside and _same_text(keys, i, flat(disk.file), 8 * directory[at + OFFSET] + text, length)


@bare_kernel
def _find_stored(disk: Disk, keys: Keys, first: int, pending: int, scratch: np.ndarray) -> bool:
    """Gives the pending keys of a group their places, if they have any. False on a fault."""
    work, words, blocks, status = flat(scratch), flat(disk.words), flat(disk.blocks), flat(disk.status)
    directory, width, base = flat(disk.directory), disk.directory.shape[1], address_of(flat(disk.words))
    row_bits, block_bits = disk.row_bits, disk.block_bits
    row_mask, block_mask = (1 << row_bits) - 1, (1 << block_bits) - 1
    for run in range(len(disk.runs) - 1, -1, -1):
        fields = flat(disk.runs[run])
        first_block, capacity, length, last_id = (
            fields[FIRST_BLOCK],
            fields[CAPACITY],
            fields[LENGTH],
            fields[LAST_ID],
        )
        for p in range(pending):
            k = work[PENDING + p]
            hashed = work[MIXED + k] >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)
            work[POSITION + k] = position = hashed * capacity >> HASH_BITS
            offset = blocks[4 * (first_block + (position >> block_bits)) + OFFSET]
            work[WANTED + p] = base + 8 * (offset + (position & block_mask))
        _ask_for(work, pending, 1)

        mistaken = True
        while mistaken:  # more than once only if another key has the hash of one of ours
            found = 0
            for p in range(pending):
                k = work[PENDING + p]
                hashed = work[MIXED + k] >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)
                position = work[POSITION + k]
                while position < length:
                    at, within = 4 * (first_block + (position >> block_bits)), position & block_mask
                    if within >= blocks[at + CHECKED]:
                        if not _is_stamped(disk.words, blocks, at, within + 1):
                            work[FAULT], work[FAULT + 1] = BLOCK_FAULT, at // 4
                            return False
                        blocks[at + CHECKED] = blocks[at + SEAL] >> 35
                    entry = words[blocks[at + OFFSET] + within]
                    position += 1
                    if entry >> PLACE_BITS < hashed:
                        continue
                    if entry >> PLACE_BITS > hashed or entry == EMPTY:
                        position = length
                        break
                    place = entry & PLACE_MASK
                    segment, row = place >> row_bits, place & row_mask
                    at = segment * width
                    if segment >= len(disk.status):
                        continue
                    known = status[segment]  # read once: another reader may be loading it right now
                    if known != UNLOADED and not _is_live(directory, at, row, last_id):
                        continue
                    if known != CHECKED:
                        needed = directory[at + ROWS] * (disk.stride + 1)
                        if known == UNLOADED or not _is_stamped(disk.words, directory, at, needed):
                            work[FAULT], work[FAULT + 1] = SEGMENT_FAULT, segment
                            return False
                        status[segment] = CHECKED
                    work[PLACE + k], work[START + k] = place, directory[at + OFFSET] + row * disk.stride
                    work[WANTED + found] = base + 8 * work[START + k]
                    found += 1
                    break
                work[POSITION + k] = position
            _ask_for(work, found, 8 * disk.stride + 56)

            if len(keys.spans):
                found = 0
                for p in range(pending):
                    k = work[PENDING + p]
                    if work[PLACE + k] >= 0:
                        offset = directory[(work[PLACE + k] >> row_bits) * width + OFFSET]
                        work[WANTED + found] = base + 8 * offset + (words[work[START + k]] >> 32)
                        found += 1
                _ask_for(work, found, 1)

            mistaken, left = False, 0
            for p in range(pending):
                k = work[PENDING + p]
                if work[PLACE + k] >= 0 and not _holds_key(
                    disk, work[PLACE + k], work[START + k], keys, first + k
                ):
                    work[PLACE + k], mistaken = ABSENT, True
                work[PENDING + left] = k
                left += work[PLACE + k] < 0
            pending = left
    return True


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
        pending = _find_cached(memory, keys, first, count, scratch)
        if pending and not _find_stored(disk, keys, first, pending, scratch):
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
                _ask_for(work, count, size)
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
    disk: Disk,
    memory: Memory,
    keys: Keys,
    create: bool,
    new: np.ndarray,
    counts: np.ndarray,
    now: int,
    slots: np.ndarray,
    fresh: np.ndarray,
    scratch: np.ndarray,
    done: int,
) -> int:
    """Moves the keys' rows into the cache, which has room for them, and gives their slots or ABSENT.

    A row has one live copy, so the one in the file dies. With `create`, unknown keys get their values
    from the bytes `new` and are marked `fresh`. Any `counts` are added to the usage, which is dated `now`.
    """
    work, arrays, usage, buckets = (
        flat(scratch),
        flat(memory.arrays),
        flat(memory.usage),
        flat(memory.buckets),
    )
    for first in range(done, len(slots), GROUP):
        count = min(GROUP, len(slots) - first)
        pending = _find_cached(memory, keys, first, count, scratch)
        if pending and not _find_stored(disk, keys, first, pending, scratch):
            return first
        for column in range(len(memory.arrays) if pending else 0):
            found = 0
            for k in range(count):
                if work[PLACE + k] >= 0:
                    in_usage = address_of(flat(disk.words)) + 8 * _usage_word(disk, work[PLACE + k])
                    work[WANTED + found] = _source(disk, arrays, work, k, column) if column else in_usage
                    found += 1
            _ask_for(work, found, arrays[3 * column + 1] if column else 1)
        for k in range(count):
            i, slot, place = first + k, work[SLOT + k], work[PLACE + k]
            if slot < 0 and (create or place >= 0):
                bucket = _bucket(memory, keys, i, work[MIXED + k])  # again: a key may repeat in the group
                if buckets[bucket] == 0:
                    buckets[bucket] = _add_key(memory, keys, i) + 1
                slot = buckets[bucket] - 1
            is_new = False
            if slot >= 0 and usage[slot] == DELETED:
                if place >= 0:
                    _kill(disk, place)
                    usage[slot] = flat(disk.words)[_usage_word(disk, place)] & EMPTY
                elif create:
                    is_new, usage[slot] = True, now << (COUNT_BITS + 1)
                    flat(memory.counters)[TOTAL] += 1
                else:
                    slot = ABSENT
                for column in range(len(memory.arrays) if slot >= 0 else 0):
                    size, source = arrays[3 * column + 1], _source(disk, arrays, work, k, column)
                    if is_new and column == 0:
                        source = address_of(flat(new)) + i * size
                    copy_bytes(arrays[3 * column] + slot * size, source, size)
            if slot >= 0 and len(counts):
                seen = min((usage[slot] & MAX_COUNT) + min(max(flat(counts)[i], 0), MAX_COUNT), MAX_COUNT)
                usage[slot] = now << (COUNT_BITS + 1) | usage[slot] & IMPORTED | seen
            flat(slots)[i], fresh[i] = slot, is_new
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
            count += _is_live(flat(directory), segment * directory.shape[1], place & row_mask, last_id)
    return count
