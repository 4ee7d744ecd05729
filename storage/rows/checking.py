"""The kernels that check pages of segments and of the index. Nothing in the file is used before that.

If a page fails, or Python has to load or check something, they note which in the request, and return a fault.
"""

import numpy as np

from ag.native.jit import Linked
from ag.native.jit.intrinsics import address_of, pointer
from ag.sparse.requests import Request
from storage.format.checksums import page_checksum, page_of
from storage.format.layout import ALL_PAGES, BLOB_PAGES, IndexBlock, SegmentEntry
from storage.rows.descriptors import BLOCK_FAULT, DAMAGED, SEGMENT_FAULT, NativeKeyspace
from storage.rows.places import entry_of, payload_of


def _is_checked(keyspace: NativeKeyspace, entry: SegmentEntry, address: int, size: int) -> bool:
    """Whether some bytes of a segment lie in pages that have matched their checksums."""
    if entry.checked == ALL_PAGES:
        return True
    at = address - payload_of(keyspace, entry)
    pages = (2 << page_of(at + size - 1)) - (1 << page_of(at))
    return (entry.checked & pages == pages) & (entry.stride != 0)


def check_pages(keyspace: NativeKeyspace, request: Request, place: int, address: int, size: int) -> int:
    """Returns 0 if some bytes in the segment of a place are sound, and otherwise a fault.

    A page is checked once. But while pages come from the disk, one that was checked may have been read anew.
    """
    if request.page == 0 and _is_checked(keyspace, entry_of(keyspace, place), address, size):
        return 0
    return _check_anew(keyspace, request, place, address, size)


@Linked
def _check_anew(keyspace: NativeKeyspace, request: Request, place: int, address: int, size: int) -> int:
    entry, segment = entry_of(keyspace, place), place >> keyspace.row_bits
    payload, total = payload_of(keyspace, entry), entry.seal >> 32
    request.fault_keyspace, request.fault_number = address_of(keyspace), segment * BLOB_PAGES
    if address + size > payload + total:
        return DAMAGED
    if entry.stride == 0:
        return 0 if entry.checked == ALL_PAGES else SEGMENT_FAULT
    if not 0 < entry.offset <= keyspace.file_words - (total >> 3):
        return SEGMENT_FAULT
    for page in range(page_of(address - payload), page_of(address - payload + size - 1) + 1):
        if request.page or not entry.checked >> page & 1:
            if page_checksum(entry.id, payload, total, page) != entry.checksums[page]:
                entry.checked = 0
                request.fault_number += page
                return SEGMENT_FAULT
            # Pages beyond the end count as checked, so that one comparison tells when all are.
            entry.checked |= 1 << page | -2 << page_of(total - 1)
    return 0


def has_checksums(block: IndexBlock) -> bool:
    return block.seal >> 32 == 8 * block.entries + 4 * BLOB_PAGES


@Linked
def check_index_page(keyspace: NativeKeyspace, request: Request, number: int, page: int) -> int:
    block = keyspace.blocks[number]
    payload, size = payload_of(keyspace, block), 8 * block.entries
    request.fault_number = number * BLOB_PAGES + page
    if not (has_checksums(block) and 0 < block.offset <= keyspace.file_words - (block.seal >> 35)):
        return BLOCK_FAULT
    if page_checksum(block.id, payload, size, page) != pointer(payload + size, np.uint32)[page]:
        return BLOCK_FAULT
    block.checked |= 1 << page
    return 0
