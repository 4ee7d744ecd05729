"""How kernels ask for what they will soon read. Page faults would read from the disk one page at a time."""

import resource
from mmap import MADV_WILLNEED, PAGESIZE

from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import ResourceUsage, Words, getrusage, madvise, prefetch
from ag.sparse.requests import Request
from storage.format.checksums import page_of
from storage.format.layout import (
    BLOB_PAGES,
    BYTES_BEFORE_PAYLOAD,
    PAGE_BITS,
    REQUESTED,
    IndexBlock,
    SegmentEntry,
)
from storage.rows.checking import has_checksums
from storage.rows.descriptors import COLD, WARM, NativeKeyspace
from storage.rows.places import payload_of

FEW_KEYS = 16  # Fewer neither gain from announcing their reads, nor show whether the file is in memory.
_READS_FOR_WHOLE_BLOCK = 3  # One read of a whole block costs about as much as a few of single pages.
_LAST_PAGE = (BLOB_PAGES - 1 << PAGE_BITS) - BYTES_BEFORE_PAYLOAD  # Where it starts in a payload.
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def blocks_read() -> int:
    """How many blocks of 512 bytes this thread has read from disks."""
    usage = ResourceUsage.on_stack()
    getrusage(_THREAD, usage)
    return usage.blocks_read


def begin_reads(request: Request, count: int, coldness: Words) -> None:
    """Announcing a read costs a system call, so it is done only if the last call of this kind met the disk."""
    request.page = PAGESIZE if (count >= FEW_KEYS) & (coldness[0] != WARM) else 0
    request.blocks_read = -1 if count >= FEW_KEYS else 0


def end_reads(request: Request, count: int, coldness: Words) -> None:
    """Announcing pays once a page in 64 comes from the disk."""
    if count >= FEW_KEYS:
        before = request.blocks_read
        state = COLD if before >= 0 and blocks_read() - before > count >> 3 else WARM
        if coldness[0] != state:  # Other cores keep their copies of a word that is not written.
            coldness[0] = state


@Linked
@hot
def fetch_wanted(request: Request, count: int, size: int, page: int) -> None:
    """Asks for the first `size` bytes at each wanted address: from the disk if `page` is not 0, and from memory.

    A prefetch that misses the TLB holds up what follows it, so only in a loop this tight do misses overlap.
    """
    if page:
        for k in range(count):
            start = request.wanted[k] & -page
            madvise(start, request.wanted[k] + size - start, MADV_WILLNEED)
    for line in range(0, min(size + 56, 512), 64):
        for k in range(count):
            prefetch(request.wanted[k] + min(line, size - 1))


def _request(payload: int, start: int, stop: int) -> None:
    """Asks the disk for some bytes of a blob."""
    first = payload + start & -PAGESIZE
    madvise(first, payload + stop - first, MADV_WILLNEED)


def announce_block(keyspace: NativeKeyspace, block: IndexBlock) -> None:
    """Asks the disk for what the check of a page needs, or for all of a block that is in demand."""
    block.reads += 1
    if block.reads == (_READS_FOR_WHOLE_BLOCK if has_checksums(block) else 1):
        _request(payload_of(keyspace, block), 0, block.seal >> 32)
    elif block.reads == 1:
        _request(payload_of(keyspace, block), 8 * block.entries, 8 * block.entries + 1)


def announce_row(keyspace: NativeKeyspace, entry: SegmentEntry, start: int) -> None:
    """Asks the disk for all that the check of a row needs."""
    payload = payload_of(keyspace, entry)
    at, end = start - payload, start - payload + entry.stride
    if entry.stride == 0:
        if entry.checked == 0:
            entry.checked = REQUESTED
            _request(payload, 0, entry.seal >> 32)
    elif page_of(end - 1) == BLOB_PAGES - 1:  # Its checksum covers two pages of the file.
        _request(payload, min(at, _LAST_PAGE), entry.seal >> 32)
    else:
        _request(payload, at, end)
