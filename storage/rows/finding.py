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
    ResourceUsage,
    Words,
    address_of,
    call,
    getrusage,
    madvise,
    prefetch,
    words,
)
from ag.sparse.requests import ABSENT, IN_FILE, Request, is_text
from storage.format.directory import is_live
from storage.format.keys import mix
from storage.format.layout import (
    CHECKED,
    EMPTY,
    HASH_BITS,
    PLACE_BITS,
    PLACE_MASK,
    UNLOADED,
    BlobReference,
    IndexRun,
    SegmentEntry,
    Stamp,
)
from storage.rows.descriptors import (
    BLOCK_FAULT,
    DAMAGED,
    NO_SEARCH,
    SEGMENT_FAULT,
    NativeCache,
    NativeKeyspace,
)
from storage.rows.slots import header_of

_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def blocks_read() -> int:
    """How many blocks of 512 bytes this thread has read from disks."""
    usage = ResourceUsage.on_stack()
    getrusage(_THREAD, usage)
    return usage.blocks_read


@Linked
@hot
def fetch_wanted(request: Request, count: int, size: int, page: int) -> None:
    """Asks for the first `size` bytes at each wanted address: from the disk if `page` is not 0, and from memory.

    Page faults would read from the disk one at a time. And a prefetch that misses the TLB holds up what follows it,
    so only in a loop this tight do misses overlap.
    """
    if page:
        for k in range(count):
            start = request.wanted[k] & -page
            madvise(start, request.wanted[k] + size - start, MADV_WILLNEED)
    for line in range(0, min(size + 56, 512), 64):
        for k in range(count):
            prefetch(request.wanted[k] + line)


def bucket_of(cache: NativeCache, request: Request, i: int, mixed: int) -> Pointer:
    """The bucket that holds key i, or the free one where it belongs."""
    buckets, mask = cache.buckets, cache.bucket_mask
    bucket = mixed & mask
    while buckets[bucket]:
        header = header_of(cache, buckets[bucket] - 1)
        if header.tag == request.tags[i] and (
            not request.spans or is_text(request, i, cache.text + header.span.start, header.span.length)
        ):
            break
        bucket = (bucket + 1) & mask
    return buckets + bucket


def _find_cached(cache: NativeCache, request: Request, first: int, pending: int, found: Words) -> int:
    """Writes the pending keys' slots into `found`. Returns how many keys are still pending."""
    buckets, mask, left = cache.buckets, cache.bucket_mask, 0
    for p in range(pending):
        prefetch(buckets + (request.mixed[request.pending[p]] & mask))
    for p in range(pending):
        request.position[p] = max(buckets[request.mixed[request.pending[p]] & mask] - 1, 0)
        prefetch(header_of(cache, request.position[p]))
    if request.spans:
        for p in range(pending):
            prefetch(cache.text + header_of(cache, request.position[p]).span.start)
    for p in range(pending):
        k = request.pending[p]
        found[k] = slot = bucket_of(cache, request, first + k, request.mixed[k])[0] - 1
        request.pending[left] = k
        left += slot < 0
    return left


def entry_of(keyspace: NativeKeyspace, place: int) -> SegmentEntry:
    """The directory's entry for the segment that a place lies in."""
    return SegmentEntry.at(keyspace.directory + (place >> keyspace.row_bits) * keyspace.entry_bytes)


def _check_blob(keyspace: NativeKeyspace, reference: BlobReference, needed: int, fault: int) -> int:
    """0 if a reference leads to its blob, which has the `needed` words."""
    start, size = reference.offset, reference.seal >> 35
    if not 0 <= needed <= size:
        return DAMAGED
    if start < Stamp.SIZE // 8 or start > keyspace.file_words - size:
        return fault
    stamp = Stamp.at(keyspace.file + 8 * start - Stamp.SIZE)
    return 0 if (stamp.id == reference.id) & (stamp.seal == reference.seal) else fault


def _holds_key(keyspace: NativeKeyspace, request: Request, k: int, i: int) -> bool:
    cell = words(keyspace.file)[request.start[k]]
    if not request.spans:
        return cell == request.tags[i]
    entry, text, length = entry_of(keyspace, request.place[k]), cell >> 32 & 0xFFFFFFFF, cell & 0xFFFFFFFF
    return text + length <= entry.seal >> 32 and is_text(
        request, i, keyspace.file + 8 * entry.offset + text, length
    )


def _check_segments(keyspace: NativeKeyspace, request: Request, pending: int) -> int:
    """Checks the segments of the places that were found, before anything is read from them."""
    status, count = keyspace.status, 0
    for p in range(pending):
        place = request.place[request.pending[p]]
        if place >= 0 and status[place >> keyspace.row_bits] != CHECKED:
            request.wanted[count] = keyspace.file + 8 * entry_of(keyspace, place).offset
            count += 1
    fetch_wanted(request, count, 8, request.page)
    for p in range(pending):
        place = request.place[request.pending[p]]
        segment, entry = place >> keyspace.row_bits, entry_of(keyspace, place)
        if place >= 0 and status[segment] != CHECKED:
            fault = _check_blob(keyspace, entry, entry.rows * (keyspace.stride + 1), SEGMENT_FAULT)
            if fault:
                request.fault_number = segment
                return fault
            status[segment] = CHECKED
    return 0


def _hash_of(mixed: int) -> int:
    return mixed >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)


def _probe(keyspace: NativeKeyspace, run: IndexRun, request: Request, k: int) -> int:
    """Goes on through a run until an entry with key k's hash points at a live row."""
    hashed, position, length = _hash_of(request.mixed[k]), request.position[k], run.length
    request.position[k] = length
    while position < length:
        number = run.first_block + (position >> keyspace.block_bits)
        block, within = keyspace.blocks[number], position & (1 << keyspace.block_bits) - 1
        if within >= block.checked:
            fault = _check_blob(keyspace, block, within + 1, BLOCK_FAULT)
            if fault:
                request.fault_number = number
                return fault
            block.checked = block.seal >> 35
        found = words(keyspace.file)[block.offset + within]
        position += 1
        if found >> PLACE_BITS > hashed or found == EMPTY:
            break
        place = found & PLACE_MASK
        segment, row = place >> keyspace.row_bits, place & (1 << keyspace.row_bits) - 1
        if found >> PLACE_BITS < hashed or segment >= keyspace.segments:
            continue
        if keyspace.status[segment] == UNLOADED:
            request.fault_number = segment
            return SEGMENT_FAULT
        entry = entry_of(keyspace, place)
        if is_live(entry, row, run.last_id):
            request.place[k], request.start[k] = place, entry.offset + row * keyspace.stride
            request.position[k] = position
            break
    return 0


def _fetch_texts(keyspace: NativeKeyspace, request: Request, pending: int) -> None:
    count = 0
    for p in range(pending):
        k = request.pending[p]
        if request.place[k] >= 0:
            text = words(keyspace.file)[request.start[k]] >> 32
            request.wanted[count] = keyspace.file + 8 * entry_of(keyspace, request.place[k]).offset + text
            count += 1
    fetch_wanted(request, count, 16, request.page)


@Linked
@hot
def find_stored(keyspace: NativeKeyspace, request: Request, first: int, pending: int) -> int:
    """Gives the pending keys of a group their places, if they have any."""
    if request.blocks_read < 0:
        request.blocks_read = blocks_read()
    for number in range(keyspace.run_count - 1, -1, -1):
        run, bits = keyspace.runs[number], keyspace.block_bits
        for p in range(pending):
            k = request.pending[p]
            request.position[k] = position = _hash_of(request.mixed[k]) * run.capacity >> HASH_BITS
            block = keyspace.blocks[run.first_block + (position >> bits)]
            request.wanted[p] = keyspace.file + 8 * (block.offset + (position & (1 << bits) - 1))
        fetch_wanted(request, pending, 16, request.page)

        mistaken = True
        while mistaken:  # It takes more than one pass only if another key has the hash of one of ours.
            found, unchecked = 0, False
            for p in range(pending):
                k = request.pending[p]
                fault = _probe(keyspace, run, request, k)
                if fault:
                    return fault
                if request.place[k] >= 0:
                    unchecked |= keyspace.status[request.place[k] >> keyspace.row_bits] != CHECKED
                    request.wanted[found] = keyspace.file + 8 * request.start[k]
                    found += 1
            fetch_wanted(request, found, 8 * keyspace.stride, request.page)
            fault = _check_segments(keyspace, request, pending) if unchecked else 0
            if fault:
                return fault
            if request.spans:
                _fetch_texts(keyspace, request, pending)

            mistaken, left = False, 0
            for p in range(pending):
                k = request.pending[p]
                if request.place[k] >= 0 and not _holds_key(keyspace, request, k, first + k):
                    request.place[k], mistaken = ABSENT, True
                request.pending[left] = k
                left += request.place[k] < 0
            pending = left
    return 0


@Linked
@hot
def find(keyspace: NativeKeyspace, request: Request, first: int, count: int) -> int:
    """Searches for those keys of a group that have no slot, and no place that still holds. Returns 0 or a fault."""
    pending = 0
    for k in range(count):
        request.mixed[k] = np.int64(mix(request.tags[first + k]))
        slot = request.slots[first + k]
        request.slot[k] = ABSENT if slot <= IN_FILE else slot
        request.frozen_slot[k] = request.place[k] = ABSENT
        if slot <= IN_FILE:
            entry, row = entry_of(keyspace, IN_FILE - slot), IN_FILE - slot & (1 << keyspace.row_bits) - 1
            if is_live(entry, row, entry.id):
                request.place[k], request.start[k] = (
                    IN_FILE - slot,
                    entry.offset + row * keyspace.stride,
                )
                cache = keyspace.cache
                prefetch(cache.buckets + (request.mixed[k] & cache.bucket_mask))
        request.pending[pending] = k
        pending += (request.slot[k] == ABSENT) & (request.place[k] == ABSENT)
    for frozen in range(2):
        cache = keyspace.frozen if frozen else keyspace.cache
        if cache.used:
            pending = _find_cached(
                cache, request, first, pending, request.frozen_slot if frozen else request.slot
            )
    if pending == 0 or keyspace.run_count == 0 or request.are_new:
        return 0
    request.fault_keyspace = address_of(keyspace)
    return (
        call(keyspace.find_stored, keyspace, request, first, pending) if keyspace.find_stored else NO_SEARCH
    )
