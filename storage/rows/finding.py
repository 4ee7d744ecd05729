"""Finding rows by key: in the cache, in the frozen cache that is being written, and in the file.

Keys are taken in groups. Each pass over a group collects the addresses that the next pass will read, and
asks for them all in one tight loop. So a group waits for memory a few times, not a few times per key.

Nothing read from the file is trusted as an address: a blob is used only after its bounds and its stamp
were checked. When that check fails, or a part of the directory is not loaded yet, the kernel notes the
segment or block in the request, and returns a fault.
"""

import resource
from mmap import MADV_WILLNEED

import numpy as np

from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    call,
    getrusage,
    madvise,
    pointer,
    prefetch,
    same_bytes,
    words,
)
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
from storage.rows.descriptors import (
    ABSENT,
    ARE_NEW,
    BLOCK_BITS,
    BLOCK_FAULT,
    BLOCKS,
    BLOCKS_READ,
    BUCKET_MASK,
    BUCKETS,
    CACHE,
    DAMAGED,
    DIRECTORY,
    ENTRY_WORDS,
    FAULT_KEYSPACE,
    FAULT_NUMBER,
    FILE,
    FILE_WORDS,
    FIND_STORED,
    FROZEN_SLOT,
    GROUP,
    IN_FILE,
    KEY_DATA,
    KEY_SLOTS,
    KEY_SPANS,
    KEY_TAGS,
    MIXED,
    NO_SEARCH,
    PAGE,
    PENDING,
    PLACE,
    POSITION,
    ROW_BITS,
    RUN_COUNT,
    RUNS,
    RUSAGE,
    SEGMENT_FAULT,
    SEGMENTS,
    SLOT,
    SPAN,
    START,
    STATUS,
    STRIDE,
    TAG,
    TEXT,
    USED,
    WANTED,
)
from storage.rows.slots import record_of

_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_IN_BLOCKS = 11  # The word of `struct rusage` that is `ru_inblock`.


def bytes_at(address: int) -> Pointer:
    return pointer(address, np.uint8)


def blocks_read(request: Words) -> int:
    """How many blocks of 512 bytes this thread has read from disks."""
    getrusage(_THREAD, request + RUSAGE)
    return request[RUSAGE + _IN_BLOCKS]


@Linked
@hot
def fetch_wanted(request: Words, count: int, size: int, page: int) -> None:
    """Asks for the first `size` bytes at each wanted address: from the disk if `page` is not 0, and from memory.

    Page faults would read from the disk one at a time. And a prefetch that misses the TLB holds up what follows it,
    so only in a loop this tight do misses overlap.
    """
    if page:
        for k in range(count):
            start = request[WANTED + k] & -page
            madvise(start, request[WANTED + k] + size - start, MADV_WILLNEED)
    for line in range(0, min(size + 56, 512), 64):
        for k in range(count):
            prefetch(request[WANTED + k] + line)


def is_text(request: Words, i: int, text: int, length: int) -> bool:
    """Whether key i is the `length` bytes at the address `text`."""
    span = words(request[KEY_SPANS]) + 2 * i
    return length == span[1] and same_bytes(request[KEY_DATA] + span[0], text, length)


def bucket_of(cache: Words, request: Words, i: int, mixed: int) -> Pointer:
    """The bucket that holds key i, or the free one where it belongs."""
    buckets, mask = pointer(cache[BUCKETS], np.int32), cache[BUCKET_MASK]
    bucket = mixed & mask
    while buckets[bucket]:
        record = record_of(cache, buckets[bucket] - 1)
        if record[TAG] == words(request[KEY_TAGS])[i] and (
            request[KEY_SPANS] == 0 or is_text(request, i, cache[TEXT] + record[SPAN], record[SPAN + 1])
        ):
            break
        bucket = (bucket + 1) & mask
    return buckets + bucket


def _find_cached(cache: Words, request: Words, first: int, pending: int, found: int) -> int:
    """Writes the pending keys' slots from the word `found` on. Returns how many keys are still pending."""
    buckets, mask, left = pointer(cache[BUCKETS], np.int32), cache[BUCKET_MASK], 0
    for p in range(pending):
        prefetch(buckets + (request[MIXED + request[PENDING + p]] & mask))
    for p in range(pending):
        request[POSITION + p] = max(buckets[request[MIXED + request[PENDING + p]] & mask] - 1, 0)
        prefetch(record_of(cache, request[POSITION + p]))
    if request[KEY_SPANS]:
        for p in range(pending):
            prefetch(cache[TEXT] + record_of(cache, request[POSITION + p])[SPAN])
    for p in range(pending):
        k = request[PENDING + p]
        request[found + k] = slot = bucket_of(cache, request, first + k, request[MIXED + k])[0] - 1
        request[PENDING + left] = k
        left += slot < 0
    return left


def entry_of(keyspace: Words, place: int) -> Words:
    """The directory's entry for the segment that a place lies in."""
    return words(keyspace[DIRECTORY]) + (place >> keyspace[ROW_BITS]) * keyspace[ENTRY_WORDS]


def _check_blob(keyspace: Words, reference: Words, needed: int, fault: int) -> int:
    """0 if a reference leads to its blob, which has the `needed` words."""
    start, size = reference[OFFSET], reference[SEAL] >> 35
    if not 0 <= needed <= size:
        return DAMAGED
    if start < 2 or start > keyspace[FILE_WORDS] - size:
        return fault
    stamp = words(keyspace[FILE]) + (start - 2)
    return 0 if (stamp[0] == reference[ID]) & (stamp[1] == reference[SEAL]) else fault


def _holds_key(keyspace: Words, request: Words, k: int, i: int) -> bool:
    cell = words(keyspace[FILE])[request[START + k]]
    if request[KEY_SPANS] == 0:
        return cell == words(request[KEY_TAGS])[i]
    entry, text, length = entry_of(keyspace, request[PLACE + k]), cell >> 32 & 0xFFFFFFFF, cell & 0xFFFFFFFF
    return text + length <= entry[SEAL] >> 32 and is_text(
        request, i, keyspace[FILE] + 8 * entry[OFFSET] + text, length
    )


def _check_segments(keyspace: Words, request: Words, pending: int) -> int:
    """Checks the segments of the places that were found, before anything is read from them."""
    status, count = bytes_at(keyspace[STATUS]), 0
    for p in range(pending):
        place = request[PLACE + request[PENDING + p]]
        if place >= 0 and status[place >> keyspace[ROW_BITS]] != CHECKED:
            request[WANTED + count] = keyspace[FILE] + 8 * entry_of(keyspace, place)[OFFSET]
            count += 1
    fetch_wanted(request, count, 8, request[PAGE])
    for p in range(pending):
        place = request[PLACE + request[PENDING + p]]
        segment, entry = place >> keyspace[ROW_BITS], entry_of(keyspace, place)
        if place >= 0 and status[segment] != CHECKED:
            fault = _check_blob(keyspace, entry, entry[ROWS] * (keyspace[STRIDE] + 1), SEGMENT_FAULT)
            if fault:
                request[FAULT_NUMBER] = segment
                return fault
            status[segment] = CHECKED
    return 0


def _hash_of(mixed: int) -> int:
    return mixed >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)


def _probe(keyspace: Words, run: Words, request: Words, k: int) -> int:
    """Goes on through a run until an entry with key k's hash points at a live row."""
    hashed, position, length = _hash_of(request[MIXED + k]), request[POSITION + k], run[LENGTH]
    request[POSITION + k] = length
    while position < length:
        number = run[FIRST_BLOCK] + (position >> keyspace[BLOCK_BITS])
        block, within = words(keyspace[BLOCKS]) + 4 * number, position & (1 << keyspace[BLOCK_BITS]) - 1
        if within >= block[CHECKED]:
            fault = _check_blob(keyspace, block, within + 1, BLOCK_FAULT)
            if fault:
                request[FAULT_NUMBER] = number
                return fault
            block[CHECKED] = block[SEAL] >> 35
        found = words(keyspace[FILE])[block[OFFSET] + within]
        position += 1
        if found >> PLACE_BITS > hashed or found == EMPTY:
            break
        place = found & PLACE_MASK
        segment, row = place >> keyspace[ROW_BITS], place & (1 << keyspace[ROW_BITS]) - 1
        if found >> PLACE_BITS < hashed or segment >= keyspace[SEGMENTS]:
            continue
        if bytes_at(keyspace[STATUS])[segment] == UNLOADED:
            request[FAULT_NUMBER] = segment
            return SEGMENT_FAULT
        entry = entry_of(keyspace, place)
        if is_live(entry, row, run[LAST_ID]):
            request[PLACE + k], request[START + k] = place, entry[OFFSET] + row * keyspace[STRIDE]
            request[POSITION + k] = position
            break
    return 0


def _fetch_texts(keyspace: Words, request: Words, pending: int) -> None:
    count = 0
    for p in range(pending):
        k = request[PENDING + p]
        if request[PLACE + k] >= 0:
            text = words(keyspace[FILE])[request[START + k]] >> 32
            request[WANTED + count] = (
                keyspace[FILE] + 8 * entry_of(keyspace, request[PLACE + k])[OFFSET] + text
            )
            count += 1
    fetch_wanted(request, count, 16, request[PAGE])


@Linked
@hot
def find_stored(keyspace: Words, request: Words, first: int, pending: int) -> int:
    """Gives the pending keys of a group their places, if they have any."""
    if request[BLOCKS_READ] < 0:
        request[BLOCKS_READ] = blocks_read(request)
    for number in range(keyspace[RUN_COUNT] - 1, -1, -1):
        run, bits = words(keyspace[RUNS]) + RUN_WORDS * number, keyspace[BLOCK_BITS]
        for p in range(pending):
            k = request[PENDING + p]
            request[POSITION + k] = position = _hash_of(request[MIXED + k]) * run[CAPACITY] >> HASH_BITS
            block = words(keyspace[BLOCKS]) + 4 * (run[FIRST_BLOCK] + (position >> bits))
            request[WANTED + p] = keyspace[FILE] + 8 * (block[OFFSET] + (position & (1 << bits) - 1))
        fetch_wanted(request, pending, 16, request[PAGE])

        mistaken = True
        while mistaken:  # It takes more than one pass only if another key has the hash of one of ours.
            found, unchecked = 0, False
            for p in range(pending):
                k = request[PENDING + p]
                fault = _probe(keyspace, run, request, k)
                if fault:
                    return fault
                if request[PLACE + k] >= 0:
                    unchecked |= (
                        bytes_at(keyspace[STATUS])[request[PLACE + k] >> keyspace[ROW_BITS]] != CHECKED
                    )
                    request[WANTED + found] = keyspace[FILE] + 8 * request[START + k]
                    found += 1
            fetch_wanted(request, found, 8 * keyspace[STRIDE], request[PAGE])
            fault = _check_segments(keyspace, request, pending) if unchecked else 0
            if fault:
                return fault
            if request[KEY_SPANS]:
                _fetch_texts(keyspace, request, pending)

            mistaken, left = False, 0
            for p in range(pending):
                k = request[PENDING + p]
                if request[PLACE + k] >= 0 and not _holds_key(keyspace, request, k, first + k):
                    request[PLACE + k], mistaken = ABSENT, True
                request[PENDING + left] = k
                left += request[PLACE + k] < 0
            pending = left
    return 0


@Linked
@hot
def find(keyspace: Words, request: Words, first: int, count: int) -> int:
    """Searches for those keys of a group that have no slot, and no place that still holds. Returns 0 or a fault."""
    pending = 0
    for k in range(count):
        request[MIXED + k] = np.int64(mix(words(request[KEY_TAGS])[first + k]))
        slot = words(request[KEY_SLOTS])[first + k]
        request[SLOT + k] = ABSENT if slot <= IN_FILE else slot
        request[FROZEN_SLOT + k] = request[PLACE + k] = ABSENT
        if slot <= IN_FILE:
            entry, row = entry_of(keyspace, IN_FILE - slot), IN_FILE - slot & (1 << keyspace[ROW_BITS]) - 1
            if is_live(entry, row, entry[ID]):
                request[PLACE + k], request[START + k] = (
                    IN_FILE - slot,
                    entry[OFFSET] + row * keyspace[STRIDE],
                )
                cache = words(keyspace[CACHE])
                prefetch(cache[BUCKETS] + 4 * (request[MIXED + k] & cache[BUCKET_MASK]))
        request[PENDING + pending] = k
        pending += (request[SLOT + k] == ABSENT) & (request[PLACE + k] == ABSENT)
    for frozen in range(2):
        cache = words(keyspace[CACHE + frozen])
        if cache[USED]:
            pending = _find_cached(cache, request, first, pending, SLOT + frozen * GROUP)
    if pending == 0 or keyspace[RUN_COUNT] == 0 or request[ARE_NEW]:
        return 0
    request[FAULT_KEYSPACE] = address_of(keyspace)
    return (
        call(keyspace[FIND_STORED], keyspace, request, first, pending) if keyspace[FIND_STORED] else NO_SEARCH
    )
