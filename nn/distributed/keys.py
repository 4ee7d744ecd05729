"""Which rank owns a key. Shards on disk depend on this, so it must never change."""

import zlib

import numpy as np

from ag.backend import Integers, Native, Request, pointer
from storage.backend import KeyList, new_request, pack

# What each value of a byte does to a CRC-32 in progress, which is the inverse of the one that zlib shows.
_CRC_STEPS = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.int64)


def _crc32(text: int, length: int) -> int:
    state = 0xFFFFFFFF
    for j in range(length):
        state = _CRC_STEPS[(state ^ pointer(text, np.uint8)[j]) & 0xFF] ^ state >> 8
    return state ^ 0xFFFFFFFF


def _owner(key: int, ranks: int) -> np.int64:
    """It mixes as MurmurHash3 does. With the hash that a store uses inside, a shard's keys would crowd together."""
    x = np.uint64(key)
    x = (x ^ x >> np.uint64(33)) * np.uint64(0xFF51AFD7ED558CCD)
    x = (x ^ x >> np.uint64(33)) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.int64((x >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32))


def find_owners(request: Request, ranks: int) -> None:
    """In a kernel: puts each key's owner in the place of its slot, which means nothing on another rank."""
    slots, tags, spans, count = request.slots, request.tags, request.spans, request.key_count
    if spans:
        for i in range(count):
            slots[i] = _owner(_crc32(request.text + spans[i].start, spans[i].length), ranks)
    else:
        for i in range(count):
            slots[i] = _owner(tags[i], ranks)


@Native
def _find_owners(request: Integers, ranks: int) -> None:
    find_owners(Request.of(request), ranks)


def owners(keys: KeyList, ranks: int) -> np.ndarray:
    hashed, found = pack(keys), np.empty(len(keys), np.int64)
    _find_owners.call(new_request(hashed, found), ranks)
    return found
