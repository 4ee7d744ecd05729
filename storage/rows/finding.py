"""Finding rows by key, in the cache and in the file.

Keys are taken in groups. Each pass over a group collects the addresses that the next pass will read, and
asks for them all in one tight loop. So a group waits for memory a few times, not a few times per key.

Nothing read from the file is trusted as an address: a blob is used only after its bounds and its stamp
were checked. When that check fails, or a part of the directory is not loaded yet, the kernel notes it at
`work[FAULT]` and returns how many keys it has finished. The caller repairs that and calls it again.
"""

from mmap import MADV_WILLNEED

import numpy as np

from ag.native.intrinsics import Pointer, Words, madvise, pointer, prefetch, words
from ag.native.jit import Linked, hot
from storage.format.directory import is_live
from storage.format.keys import mix
from storage.format.layout import (
    CAPACITY,
    CHECKED,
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
    RUN_WORDS,
    SEAL,
    UNLOADED,
)

# `work` is a kernel's scratch space. For key k of a group, work[SLOT + k] is its slot in the cache, or
# work[PLACE + k] its place in the file and work[START + k] the word at which that row starts.
GROUP = 64
SLOT, PLACE, START, MIXED, POSITION, PENDING, WANTED, FAULT, WORK_SIZE = range(0, 9 * GROUP, GROUP)
# The caller puts the page size here if the file is not in memory, and else 0. Then come the addresses of the
# arrays of `HashedKeys`, with 0 for the spans of integer keys.
PAGE, KEY_TAGS, KEY_SPANS, KEY_DATA = range(FAULT + 2, FAULT + 6)
SEGMENT_FAULT, BLOCK_FAULT = 1, 2
ABSENT = -1

# `disk` describes the rows in the file. Its fields are addresses of arrays and their sizes, which count words.
FILE, FILE_WORDS, DIRECTORY, ENTRY_WORDS, SEGMENTS, STATUS, DIRTY, RUNS, RUN_COUNT, BLOCKS = range(10)
ROW_BITS, BLOCK_BITS, STRIDE, STATE_SINCE, DISK_SIZE = range(10, 15)

# `cache` describes the rows in memory: three counters, and the addresses of its arrays. A bucket holds slot + 1.
# From ARRAYS on, the values and each state column have (address, bytes per row, address of a blank row).
USED, TEXT_USED, TOTAL, BUCKETS, BUCKET_MASK, TAGS, SPANS, TEXT, USAGE, ARRAY_COUNT, ARRAYS = range(11)


def bytes_at(address: int) -> Pointer:
    return pointer(address, np.uint8)


@Linked
@hot
def prefetch_wanted(work: Words, count: int, size: int) -> None:
    """Prefetches the first `size` bytes at each wanted address.

    A prefetch that misses the TLB holds up what follows it. Only in a loop this tight do misses overlap.
    """
    for line in range(0, min(size + 56, 512), 64):
        for k in range(count):
            prefetch(work[WANTED + k] + line)


@Linked
def read_ahead_wanted(work: Words, count: int, size: int) -> None:
    """The same for addresses in the file. Page faults would read from the disk one at a time."""
    for k in range(count if work[PAGE] else 0):
        start = work[WANTED + k] & -work[PAGE]
        madvise(start, work[WANTED + k] + size - start, MADV_WILLNEED)
    prefetch_wanted(work, count, size)


def _same_text(work: Words, i: int, text: int, length: int) -> bool:
    """Whether key i is the `length` bytes at the address `text`."""
    span = words(work[KEY_SPANS]) + 2 * i
    if length != span[1]:
        return False
    ours, theirs, j = bytes_at(work[KEY_DATA] + span[0]), bytes_at(text), 0
    while j < length and theirs[j] == ours[j]:
        j += 1
    return j == length


def bucket_of(cache: Words, work: Words, i: int, mixed: int) -> Pointer:
    """The bucket that holds key i, or the free one where it belongs."""
    buckets, spans, mask = pointer(cache[BUCKETS], np.int32), words(cache[SPANS]), cache[BUCKET_MASK]
    bucket = mixed & mask
    while buckets[bucket]:
        slot = buckets[bucket] - 1
        if words(cache[TAGS])[slot] == words(work[KEY_TAGS])[i] and (
            work[KEY_SPANS] == 0 or _same_text(work, i, cache[TEXT] + spans[2 * slot], spans[2 * slot + 1])
        ):
            break
        bucket = (bucket + 1) & mask
    return buckets + bucket


@Linked
def find_cached(cache: Words, work: Words, first: int, count: int) -> int:
    """Gives a group of keys their slots. Lists those without one as pending, and returns their number."""
    buckets, mask = pointer(cache[BUCKETS], np.int32), cache[BUCKET_MASK]
    for k in range(count):
        work[MIXED + k] = np.int64(mix(words(work[KEY_TAGS])[first + k]))
        work[SLOT + k] = work[PLACE + k] = ABSENT
        work[PENDING + k] = k
        prefetch(buckets + (work[MIXED + k] & mask))
    if cache[USED] == 0:
        return count
    for k in range(count):
        slot = max(buckets[work[MIXED + k] & mask] - 1, 0)
        prefetch(cache[TAGS] + 8 * slot)
        prefetch(cache[USAGE] + 8 * slot)
        if work[KEY_SPANS]:
            prefetch(cache[TEXT] + words(cache[SPANS])[2 * slot])
    pending = 0
    for k in range(count):
        work[SLOT + k] = slot = bucket_of(cache, work, first + k, work[MIXED + k])[0] - 1
        work[PENDING + pending] = k
        pending += slot < 0
    return pending


def entry_of(disk: Words, place: int) -> Words:
    """The directory's entry for the segment that a place lies in."""
    return words(disk[DIRECTORY]) + (place >> disk[ROW_BITS]) * disk[ENTRY_WORDS]


def _is_stamped(disk: Words, reference: Words, needed: int) -> bool:
    """Whether a reference leads to its blob, which has the `needed` words."""
    start, size = reference[OFFSET], reference[SEAL] >> 35
    if start < 2 or not 0 <= needed <= size or start > disk[FILE_WORDS] - size:
        return False
    stamp = words(disk[FILE]) + (start - 2)
    return (stamp[0] == reference[ID]) & (stamp[1] == reference[SEAL])


def _holds_key(disk: Words, work: Words, k: int, i: int) -> bool:
    cell = words(disk[FILE])[work[START + k]]
    if work[KEY_SPANS] == 0:
        return cell == words(work[KEY_TAGS])[i]
    entry, text, length = entry_of(disk, work[PLACE + k]), cell >> 32 & 0xFFFFFFFF, cell & 0xFFFFFFFF
    return text + length <= entry[SEAL] >> 32 and _same_text(
        work, i, disk[FILE] + 8 * entry[OFFSET] + text, length
    )


def _check_segments(disk: Words, work: Words, pending: int) -> bool:
    """Checks the segments of the places that were found, before anything is read from them."""
    status, count = bytes_at(disk[STATUS]), 0
    for p in range(pending):
        place = work[PLACE + work[PENDING + p]]
        if place >= 0 and status[place >> disk[ROW_BITS]] != CHECKED:
            work[WANTED + count] = disk[FILE] + 8 * entry_of(disk, place)[OFFSET]
            count += 1
    read_ahead_wanted(work, count, 8)
    for p in range(pending):
        place = work[PLACE + work[PENDING + p]]
        segment, entry = place >> disk[ROW_BITS], entry_of(disk, place)
        if place >= 0 and status[segment] != CHECKED:
            if not _is_stamped(disk, entry, entry[ROWS] * (disk[STRIDE] + 1)):
                work[FAULT], work[FAULT + 1] = SEGMENT_FAULT, segment
                return False
            status[segment] = CHECKED
    return True


def _hash_of(mixed: int) -> int:
    return mixed >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)


def _probe(disk: Words, run: Words, work: Words, k: int) -> bool:
    """Goes on through a run until an entry with key k's hash points at a live row. False on a fault."""
    hashed, position, length = _hash_of(work[MIXED + k]), work[POSITION + k], run[LENGTH]
    work[POSITION + k] = length
    while position < length:
        number, within = (
            run[FIRST_BLOCK] + (position >> disk[BLOCK_BITS]),
            position & (1 << disk[BLOCK_BITS]) - 1,
        )
        block = words(disk[BLOCKS]) + 4 * number
        if within >= block[CHECKED]:
            if not _is_stamped(disk, block, within + 1):
                work[FAULT], work[FAULT + 1] = BLOCK_FAULT, number
                return False
            block[CHECKED] = block[SEAL] >> 35
        found = words(disk[FILE])[block[OFFSET] + within]
        position += 1
        if found >> PLACE_BITS > hashed or found == EMPTY:
            break
        place = found & PLACE_MASK
        segment, row = place >> disk[ROW_BITS], place & (1 << disk[ROW_BITS]) - 1
        if found >> PLACE_BITS < hashed or segment >= disk[SEGMENTS]:
            continue
        if bytes_at(disk[STATUS])[segment] == UNLOADED:
            work[FAULT], work[FAULT + 1] = SEGMENT_FAULT, segment
            return False
        entry = entry_of(disk, place)
        if is_live(entry, row, run[LAST_ID]):
            work[PLACE + k], work[START + k] = place, entry[OFFSET] + row * disk[STRIDE]
            work[POSITION + k] = position
            break
    return True


def _read_ahead_texts(disk: Words, work: Words, pending: int) -> None:
    count = 0
    for p in range(pending):
        k = work[PENDING + p]
        if work[PLACE + k] >= 0:
            text = words(disk[FILE])[work[START + k]] >> 32
            work[WANTED + count] = disk[FILE] + 8 * entry_of(disk, work[PLACE + k])[OFFSET] + text
            count += 1
    read_ahead_wanted(work, count, 16)


@Linked
@hot
def find_stored(disk: Words, work: Words, first: int, pending: int) -> int:
    """Gives the pending keys of a group their places, if they have any. Returns 0 on a fault."""
    for number in range(disk[RUN_COUNT] - 1, -1, -1):
        run = words(disk[RUNS]) + RUN_WORDS * number
        for p in range(pending):
            k = work[PENDING + p]
            work[POSITION + k] = position = _hash_of(work[MIXED + k]) * run[CAPACITY] >> HASH_BITS
            block = words(disk[BLOCKS]) + 4 * (run[FIRST_BLOCK] + (position >> disk[BLOCK_BITS]))
            work[WANTED + p] = disk[FILE] + 8 * (block[OFFSET] + (position & (1 << disk[BLOCK_BITS]) - 1))
        read_ahead_wanted(work, pending, 16)

        mistaken = True
        while mistaken:  # It takes more than one pass only if another key has the hash of one of ours.
            found, unchecked = 0, False
            for p in range(pending):
                k = work[PENDING + p]
                if not _probe(disk, run, work, k):
                    return 0
                if work[PLACE + k] >= 0:
                    unchecked |= bytes_at(disk[STATUS])[work[PLACE + k] >> disk[ROW_BITS]] != CHECKED
                    work[WANTED + found] = disk[FILE] + 8 * work[START + k]
                    found += 1
            read_ahead_wanted(work, found, 8 * disk[STRIDE])
            if unchecked and not _check_segments(disk, work, pending):
                return 0
            if work[KEY_SPANS]:
                _read_ahead_texts(disk, work, pending)

            mistaken, left = False, 0
            for p in range(pending):
                k = work[PENDING + p]
                if work[PLACE + k] >= 0 and not _holds_key(disk, work, k, first + k):
                    work[PLACE + k], mistaken = ABSENT, True
                work[PENDING + left] = k
                left += work[PLACE + k] < 0
            pending = left
    return 1
