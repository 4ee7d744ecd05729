"""Finding rows by key, in the cache and in the file.

Keys are taken in groups. Each pass over a group collects the addresses that the next pass will read, and
asks for them all in one tight loop. So a group waits for memory a few times, not a few times per key.

Nothing read from the file is trusted as an address: a blob is used only after its bounds and its stamp
were checked. When that check fails, or a part of the directory is not loaded yet, the kernel notes it at
`work[FAULT]` and returns how many keys it has finished. The caller repairs that and calls it again.
"""

from mmap import MADV_WILLNEED
from typing import Any, NamedTuple

import numpy as np

from storage.keys import Keys, mix
from storage.layout import (
    CAPACITY,
    CHECKED,
    DEAD,
    EMPTY,
    FIRST_BLOCK,
    HASH_BITS,
    ID,
    LAST_ID,
    LENGTH,
    OFFSET,
    PLACE_BITS,
    PLACE_MASK,
    ROWS,
    SEAL,
    UNLOADED,
)
from storage.native import address_of, bare_kernel, flat, helper, madvise, prefetch

# `work` is a kernel's scratch space. For key k of a group, work[SLOT + k] is its slot in the cache, or
# work[PLACE + k] its place in the file and work[START + k] the word at which that row starts.
GROUP = 64
SLOT, PLACE, START, MIXED, POSITION, PENDING, WANTED, FAULT, WORK_SIZE = range(0, 9 * GROUP, GROUP)
PAGE = FAULT + 2  # the caller puts the page size here if the file is not in memory, and else 0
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
def ask_for(work: Any, count: int, size: int) -> None:
    """Prefetches the first `size` bytes at each wanted address.

    A prefetch that misses the TLB holds up what follows it. Only in a loop this tight do misses overlap.
    """
    for line in range(0, min(size + 56, 512), 64):
        for k in range(count):
            prefetch(work[WANTED + k] + line)


@helper
def ask_file_for(work: Any, count: int, size: int) -> None:
    """The same for addresses in the file. Page faults would read from the disk one at a time."""
    for k in range(count if work[PAGE] else 0):
        start = work[WANTED + k] & -work[PAGE]
        madvise(start, work[WANTED + k] + size - start, MADV_WILLNEED)
    ask_for(work, count, size)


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
def bucket_of(memory: Memory, keys: Keys, i: int, mixed: int) -> int:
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
def find_cached(memory: Memory, keys: Keys, first: int, count: int, scratch: np.ndarray) -> int:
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
        work[SLOT + k] = slot = buckets[bucket_of(memory, keys, first + k, work[MIXED + k])] - 1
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
def is_live(directory: Any, at: int, row: int, last_id: int) -> bool:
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


@helper
def _check_segments(disk: Disk, work: Any, pending: int) -> bool:
    """Checks the segments of the places that were found, before anything is read from them."""
    directory, status, width, count = flat(disk.directory), flat(disk.status), disk.directory.shape[1], 0
    for p in range(pending):
        segment = work[PLACE + work[PENDING + p]] >> disk.row_bits
        if segment >= 0 and status[segment] != CHECKED:
            work[WANTED + count] = address_of(flat(disk.words)) + 8 * directory[segment * width + OFFSET]
            count += 1
    ask_file_for(work, count, 8)
    for p in range(pending):
        segment = work[PLACE + work[PENDING + p]] >> disk.row_bits
        if segment >= 0 and status[segment] != CHECKED:
            needed = directory[segment * width + ROWS] * (disk.stride + 1)
            if not _is_stamped(disk.words, directory, segment * width, needed):
                work[FAULT], work[FAULT + 1] = SEGMENT_FAULT, segment
                return False
            status[segment] = CHECKED
    return True


@bare_kernel
def find_stored(disk: Disk, keys: Keys, first: int, pending: int, scratch: np.ndarray) -> bool:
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
        ask_file_for(work, pending, 16)

        mistaken = True
        while mistaken:  # more than once only if another key has the hash of one of ours
            found, unchecked = 0, False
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
                    known = status[segment]
                    if known == UNLOADED:
                        work[FAULT], work[FAULT + 1] = SEGMENT_FAULT, segment
                        return False
                    if not is_live(directory, at, row, last_id):
                        continue
                    unchecked |= known != CHECKED
                    work[PLACE + k], work[START + k] = place, directory[at + OFFSET] + row * disk.stride
                    work[WANTED + found] = base + 8 * work[START + k]
                    found += 1
                    break
                work[POSITION + k] = position
            ask_file_for(work, found, 8 * disk.stride)
            if unchecked and not _check_segments(disk, work, pending):
                return False

            if len(keys.spans):
                found = 0
                for p in range(pending):
                    k = work[PENDING + p]
                    if work[PLACE + k] >= 0:
                        offset = directory[(work[PLACE + k] >> row_bits) * width + OFFSET]
                        work[WANTED + found] = base + 8 * offset + (words[work[START + k]] >> 32)
                        found += 1
                ask_file_for(work, found, 16)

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
