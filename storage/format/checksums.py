"""The checksums of the pages of a segment or an index block."""

import numpy as np

from ag.native.jit import Linked, hot
from ag.native.jit.builtin import Native
from ag.native.jit.intrinsics import pointer
from ag.native.memory import address
from storage.format.layout import BLOB_PAGES, BYTES_BEFORE_PAYLOAD, PAGE_BITS


def page_of(at: int) -> int:
    """The page that has a byte of a payload. The last one takes all the rest."""
    return min((at + BYTES_BEFORE_PAYLOAD) >> PAGE_BITS, BLOB_PAGES - 1)


@Linked
@hot
def page_checksum(blob: int, payload: int, size: int, page: int) -> np.int64:
    """The blob's id, plus a hash of each 32-bit word and its position.

    The hash is MurmurHash3's finalizer, which maps no two words to one, so a change within a word always shows.
    Unlike a CRC, the sum is vectorized on any processor.
    """
    start = max((page << PAGE_BITS) - BYTES_BEFORE_PAYLOAD, 0)
    stop = size if page == BLOB_PAGES - 1 else min((page + 1 << PAGE_BITS) - BYTES_BEFORE_PAYLOAD, size)
    items, total, salt = pointer(payload + start, np.uint32), np.uint32(blob), np.uint32(0)
    for i in range(stop - start >> 2):
        salt = np.uint32(salt + np.uint32(0x9E3779B9))
        x = np.uint32(items[i] ^ salt)
        x = np.uint32(np.uint32(x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B))
        x = np.uint32(np.uint32(x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35))
        total = np.uint32(total + np.uint32(x ^ x >> np.uint32(16)))
    return np.int64(total)


@Native
def page_checksums(blob: int, payload: int, size: int, out: int) -> None:
    """Writes `BLOB_PAGES` of them, as uint32."""
    for page in range(BLOB_PAGES):
        pointer(out, np.uint32)[page] = page_checksum(blob, payload, size, page)


def damaged_pages(blob: int, payload: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """A flag for each page."""
    found = np.empty(BLOB_PAGES, np.uint32)
    page_checksums.call(blob, address(payload), len(payload), address(found))
    return found != checksums.view(np.uint32)
