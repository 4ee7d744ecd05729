"""Finding rows by key: in the cache, in the frozen cache that is being written, and in the file.

Keys are taken in groups. Each pass over a group collects the addresses that the next pass will read, and
asks for them all in one tight loop. So a group waits for memory a few times, not a few times per key.
"""

import numpy as np

from ag.native.hashes import mix
from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    call,
    prefetch,
    words,
)
from ag.sparse.requests import ABSENT, IN_FILE, Request, is_text
from storage.format.checksums import page_of
from storage.format.directory import is_live
from storage.format.layout import (
    ALL_PAGES,
    BLOB_PAGES,
    EMPTY,
    HASH_BITS,
    PLACE_BITS,
    PLACE_MASK,
    IndexRun,
    RowHeader,
)
from storage.rows.announcing import announce_block, announce_row, blocks_read, fetch_wanted
from storage.rows.checking import check_index_page, check_pages
from storage.rows.descriptors import (
    NO_SEARCH,
    SEGMENT_FAULT,
    NativeCache,
    NativeKeyspace,
    SlotHeader,
)
from storage.rows.places import entry_of, payload_of, row_of, start_of
from storage.rows.slots import header_of, mark_of

_SKIPPED = 8  # So many entries of the index are compared at once.


def _is_of_another(cache: NativeCache, mixed: int, bucket: int) -> bool:
    """Whether a bucket is taken, and lacks the mark of a hash."""
    content = cache.buckets[bucket & cache.bucket_mask]
    return (content != 0) & (content & ~cache.bucket_mask != mark_of(mixed, cache.bucket_mask))


def _next_candidate(cache: NativeCache, mixed: int, bucket: int) -> int:
    while _is_of_another(cache, mixed, bucket):
        bucket += 1
    return bucket & cache.bucket_mask


def bucket_of(cache: NativeCache, request: Request, i: int, mixed: int, first: int) -> Pointer:
    """The bucket that holds key i, or the free one where it belongs. The search starts at `first`."""
    bucket = _next_candidate(cache, mixed, first)
    while cache.buckets[bucket]:
        header = header_of(cache, slot_in(cache, cache.buckets + bucket))
        if header.tag == request.tags[i] and (
            not request.spans or is_text(request, i, cache.text + header.span.start, header.span.length)
        ):
            break
        bucket = _next_candidate(cache, mixed, bucket + 1)
    return cache.buckets + bucket


def slot_in(cache: NativeCache, bucket: Pointer) -> int:
    """It is ABSENT for a free bucket."""
    return (bucket[0] & cache.bucket_mask) - 1


def _find_cached(cache: NativeCache, request: Request, first: int, pending: int, found: Words) -> int:
    """Writes the pending keys' slots into `found`. Returns how many keys are still pending."""
    buckets, mask, left = cache.buckets, cache.bucket_mask, 0
    for p in range(pending):
        prefetch(buckets + (request.mixed[request.pending[p]] & mask))
    for p in range(pending):
        mixed = request.mixed[request.pending[p]]
        # Whether the first bucket is the key's cannot be predicted, so nothing branches on that.
        request.position[p] = _next_candidate(cache, mixed, mixed + _is_of_another(cache, mixed, mixed))
        request.wanted[p] = address_of(
            header_of(cache, max(slot_in(cache, buckets + request.position[p]), 0))
        )
    for p in range(pending):
        prefetch(request.wanted[p])
    if request.spans:
        for p in range(pending):
            prefetch(cache.text + SlotHeader.at(request.wanted[p]).span.start)
    for p in range(pending):
        k = request.pending[p]
        found[k] = slot = slot_in(
            cache, bucket_of(cache, request, first + k, request.mixed[k], request.position[p])
        )
        request.pending[left] = k
        left += slot < 0
    return left


def _check_rows(keyspace: NativeKeyspace, request: Request, pending: int) -> int:
    """Checks the keys and values at the places that were found."""
    size = keyspace.cache.columns[0].nbytes + RowHeader.SIZE
    for p in range(pending):
        k = request.pending[p]
        if request.place[k] >= 0:
            fault = check_pages(keyspace, request, request.place[k], request.start[k], size)
            if fault:
                return fault
    return 0


def _text_of(keyspace: NativeKeyspace, request: Request, k: int) -> tuple[int, int]:
    """The address and the length of the text of the row that was found for key k."""
    cell = RowHeader.at(request.start[k]).cell
    payload = payload_of(keyspace, entry_of(keyspace, request.place[k]))
    return payload + (cell >> 32 & 0xFFFFFFFF), cell & 0xFFFFFFFF


def _holds_key(keyspace: NativeKeyspace, request: Request, k: int, i: int) -> bool:
    if not request.spans:
        return RowHeader.at(request.start[k]).cell == request.tags[i]
    text, length = _text_of(keyspace, request, k)
    end = payload_of(keyspace, entry_of(keyspace, request.place[k])) + (
        entry_of(keyspace, request.place[k]).seal >> 32
    )
    return text + length <= end and is_text(request, i, text, length)


def _hash_of(mixed: int) -> int:
    return mixed >> (64 - HASH_BITS) & ((1 << HASH_BITS) - 1)


def _probe(keyspace: NativeKeyspace, run: IndexRun, request: Request, k: int) -> int:
    """Goes on through a run until an entry with key k's hash points at a live row."""
    hashed, position, length = _hash_of(request.mixed[k]), request.position[k], run.length
    request.position[k] = length
    while position < length:
        number = run.first_block + (position >> keyspace.block_bits)
        block, within = keyspace.blocks[number], position & (1 << keyspace.block_bits) - 1
        if not block.checked >> page_of(8 * within) & 1:
            fault = check_index_page(keyspace, request, number, page_of(8 * within))
            if fault:
                return fault
        found = words(keyspace.file)[block.offset + within]
        position += 1
        if found >> PLACE_BITS > hashed or found == EMPTY:
            break
        place = found & PLACE_MASK
        segment, row = place >> keyspace.row_bits, place & (1 << keyspace.row_bits) - 1
        if found >> PLACE_BITS < hashed or segment >= keyspace.segments:
            continue
        if not keyspace.loaded[segment]:
            request.fault_number = segment * BLOB_PAGES
            return SEGMENT_FAULT
        entry = entry_of(keyspace, place)
        if is_live(entry, row, run.last_id):
            request.place[k], request.start[k] = place, start_of(keyspace, entry, row)
            request.position[k] = position
            break
    return 0


def _fetch_texts(keyspace: NativeKeyspace, request: Request, pending: int, unchecked: bool) -> int:
    count = 0
    for p in range(pending):
        if request.place[request.pending[p]] >= 0:
            request.wanted[count] = _text_of(keyspace, request, request.pending[p])[0]
            count += 1
    fetch_wanted(request, count, 8, request.page)
    if unchecked:
        for p in range(pending):
            k = request.pending[p]
            if request.place[k] >= 0:
                text, length = _text_of(keyspace, request, k)
                fault = check_pages(keyspace, request, request.place[k], text, length) if length else 0
                if fault:
                    return fault
    return 0


def _aim(keyspace: NativeKeyspace, run: IndexRun, request: Request, pending: int, page: int) -> None:
    """Sets where the search for each pending key starts in a run, and wants that address."""
    bits = keyspace.block_bits
    for p in range(pending):
        k = request.pending[p]
        request.position[k] = position = _hash_of(request.mixed[k]) * run.capacity >> HASH_BITS
        block = keyspace.blocks[run.first_block + (position >> bits)]
        request.wanted[p] = payload_of(keyspace, block) + 8 * (position & (1 << bits) - 1)
        if page and not block.checked >> page_of(8 * (position & (1 << bits) - 1)) & 1:
            announce_block(keyspace, block)


def _skip_lesser(keyspace: NativeKeyspace, run: IndexRun, request: Request, pending: int) -> None:
    """Moves each search past the entries with a lesser hash. Their number cannot be predicted, so it is counted."""
    bits = keyspace.block_bits
    for p in range(pending):
        k = request.pending[p]
        position, least = request.position[k], _hash_of(request.mixed[k]) << PLACE_BITS
        block, within = keyspace.blocks[run.first_block + (position >> bits)], position & (1 << bits) - 1
        pages = 1 << page_of(8 * within) | 1 << page_of(8 * (within + _SKIPPED - 1))
        if (block.checked & pages == pages) & (within + _SKIPPED <= block.entries):
            for j in range(_SKIPPED):
                position += words(request.wanted[p])[j] < least
            found = words(request.wanted[p])[min(position - request.position[k], _SKIPPED - 1)]
            request.position[k] = position
            # The probe will read this entry of the directory. A gap gives a wild address, which a prefetch ignores.
            entry = entry_of(keyspace, found & PLACE_MASK)
            prefetch(address_of(entry))
            prefetch(entry.dead + (row_of(keyspace, found) >> 6))


def _announce_rows(
    keyspace: NativeKeyspace, run: IndexRun, request: Request, pending: int
) -> tuple[int, int]:
    """Asks the disk for every live row with the hash of a pending key. Returns 0 or a fault, and how many have none.

    Among a hundred million rows, one key in ten shares its hash.
    """
    left = 0
    for p in range(pending):
        k, is_found = request.pending[p], False
        while True:
            fault = _probe(keyspace, run, request, k)
            if fault:
                return fault, left
            if request.place[k] < 0:
                break
            announce_row(keyspace, entry_of(keyspace, request.place[k]), request.start[k])
            request.place[k], is_found = ABSENT, True
        request.pending[left] = k
        left += not is_found
    return 0, left


@Linked
@hot
def find_stored(keyspace: NativeKeyspace, request: Request, first: int, pending: int, announce: int) -> int:
    """Gives the pending keys of a group their places, if they have any.

    With `announce` it only asks the disk for the rows, and does not wait to see whether they have the right keys.
    """
    if request.blocks_read < 0:
        request.blocks_read = blocks_read()
    page, size = request.page if announce else 0, keyspace.cache.columns[0].nbytes + RowHeader.SIZE
    for number in range(keyspace.run_count):  # A key has one live row, and the oldest run has the most.
        run = keyspace.runs[number]
        _aim(keyspace, run, request, pending, page)
        fetch_wanted(request, pending, 8 * _SKIPPED, page)
        _skip_lesser(keyspace, run, request, pending)

        if announce:
            fault, pending = _announce_rows(keyspace, run, request, pending)
            if fault:
                return fault
            continue

        mistaken = True
        while mistaken:  # It takes more than one pass only if another key has the hash of one of ours.
            found, unchecked = 0, request.page != 0
            for p in range(pending):
                k = request.pending[p]
                fault = _probe(keyspace, run, request, k)
                if fault:
                    return fault
                if request.place[k] >= 0:
                    unchecked |= entry_of(keyspace, request.place[k]).checked != ALL_PAGES
                    request.wanted[found] = request.start[k]
                    found += 1
            fetch_wanted(request, found, size, 0)
            fault = _check_rows(keyspace, request, pending) if unchecked else 0
            if request.spans and not fault:
                fault = _fetch_texts(keyspace, request, pending, unchecked)
            if fault:
                return fault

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
def find(keyspace: NativeKeyspace, request: Request, first: int, count: int, announce: int) -> int:
    """Searches for those keys of a group that have no slot, and no place that still holds. Returns 0 or a fault."""
    pending = 0
    tags, mixed = request.tags + first, request.mixed
    for k in range(count):  # This loop is vectorised.
        mixed[k] = np.int64(mix(tags[k]))
    for k in range(count):
        slot = request.slots[first + k]
        request.slot[k] = ABSENT if slot <= IN_FILE else slot
        request.frozen_slot[k] = request.place[k] = ABSENT
        if slot <= IN_FILE:
            entry, row = entry_of(keyspace, IN_FILE - slot), row_of(keyspace, IN_FILE - slot)
            if is_live(entry, row, entry.id):
                request.place[k], request.start[k] = IN_FILE - slot, start_of(keyspace, entry, row)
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
    if not keyspace.find_stored:
        return NO_SEARCH
    return call(keyspace.find_stored, keyspace, request, first, pending, announce)
