"""What kernels know of a table, as arrays of int64. Most fields are addresses."""

import ctypes
import struct

import numpy as np

from ag.native.memory import address, copy_from
from storage.format.keys import HashedKeys, KeyList

# Why a kernel stopped. Python repairs the cause, and calls it again.
NOT_READY = 1  # The table's descriptor is out of date, or its keys have another type.
NEEDS_ROOM = 2  # The table is not open for changes by kernels, or its cache has no free slot.
SEGMENT_FAULT, BLOCK_FAULT = 3, 4  # A part of the directory is not loaded, or a blob is not where it was.
# The kernel that searches the file is not loaded. A table that fits its cache never compiles it.
NO_SEARCH = 5
DAMAGED = 6
TABLE_STATUSES = range(NOT_READY, DAMAGED + 1)

# A table. With READY, the fields from ROW_KEYSPACE on are up to date. With WRITABLE, kernels may change its rows.
LOCK, READY, WRITABLE, TRAINABLE, UPDATES, CHANGES = range(6)
LAYOUT = 6  # It differs whenever the state columns or their owner have changed.
ROW_KEYSPACE, SIGHTINGS, REFUSED_KEYS, DIM, ITEM_BYTES, DECODING, ADMIT_AFTER, ADMISSION = range(7, 15)
INIT, SEED, INIT_SCALE, PADDING, TABLE_WORDS = range(15, 20)
INTEGER_KEYS, TEXT_KEYS = 1, 2
# A decoding is 0 for rows that are read as they are, SCALED for int8, or the address of the float32 for each float16.
SCALED = 1

# A keyspace: its two caches, and its rows in the file. Sizes count words.
CACHE, FROZEN, FILE, FILE_WORDS, DIRECTORY, ENTRY_WORDS, SEGMENTS, STATUS, DIRTY, RUNS = range(10)
RUN_COUNT, BLOCKS, ROW_BITS, BLOCK_BITS, STRIDE, STATE_SINCE = range(10, 16)
EPOCH = 16  # Slots and places hold for as long as this number does. No two keyspaces have the same.
TOTAL = 17  # The live rows.
FIND_STORED = 18
# For each kind of call: whether the last one had to read from the disk.
COLD_LOOKUPS, COLD_CLAIMS, COLD_PREFETCHES, KEYSPACE_WORDS = range(19, 23)
WARM, UNTRIED, COLD = range(3)

# A cache: the slots and bytes of text that are in use, how many it may use, and its memory.
# From COLUMNS_AT on, the values and each state column have (start in a record, size, address of a blank row).
USED, TEXT_USED, ROOM, TEXT_ROOM, BUCKETS, BUCKET_MASK, RECORDS, RECORD_BYTES, TEXT, MOVED = range(10)
COLUMN_COUNT, COLUMNS_AT = 10, 11
TAG, USAGE, SPAN = range(3)  # The first words of a record. Only a string key has the two words of a span.

# A request: some keys, as in `HashedKeys` and with 0 for the spans of integers, and what was found for each. Key i has
# a slot in the cache, and the address of its row as its source, or 0. Training has seen it `counts[i]` times.
# The first seven words are free for whoever owns the request.
KEY_COUNT, KEY_TAGS, KEY_SPANS, KEY_DATA, KEY_SLOTS, KEY_SOURCES, KEY_COUNTS, SLOTS_EPOCH = range(8, 16)
ABSENT, SKIPPED = -1, -2  # In place of a slot. No search is made for a skipped key.
# Likewise, `IN_FILE - place` says where a lookup found the row, which saves the step a second search.
IN_FILE = -3
ARE_NEW = 7  # The keys are known to be in no segment, so the file is not searched.
FAULT_KEYSPACE, FAULT_NUMBER = 16, 17
PAGE = 18  # The page size if reads of the file are to be announced, and else 0.
BLOCKS_READ = 19  # The thread's count of disk blocks before the request first needed the file, or -1.
RUSAGE = 20

# Then comes scratch space for a group of keys. Key k of the group is in the cache at request[SLOT + k], in the frozen
# cache at request[FROZEN_SLOT + k], or in the file at request[PLACE + k], where its row is at word request[START + k].
GROUP = 64
SLOT, FROZEN_SLOT, PLACE, START, MIXED, POSITION, PENDING, WANTED, REQUEST_WORDS = range(
    GROUP, 10 * GROUP, GROUP
)

_pack_header = struct.Struct(f"{8 * KEY_COUNT}x6q16x").pack_into  # The other words become 0.


def new_request(keys: HashedKeys, slots: np.ndarray | None = None) -> np.ndarray:
    """A request whose slots go into `slots`, if that is given. The caller keeps both and the keys alive."""
    count = len(keys.tags)
    request = np.empty(REQUEST_WORDS + 2 * count, np.int64)
    sources = address(request) + 8 * REQUEST_WORDS
    spans = address(keys.spans) if len(keys.spans) else 0
    found = sources + 8 * count if slots is None else address(slots)
    _pack_header(request.data, 0, count, address(keys.tags), spans, address(keys.data), found, sources)
    return request


def keys_at(request: np.ndarray) -> KeyList:
    """A copy of the keys of a request that is still in memory, given a copy of its first words."""
    count, spans = request.item(KEY_COUNT), request.item(KEY_SPANS)
    if not spans:
        return copy_from(request.item(KEY_TAGS), 8 * count).view(np.int64)
    pairs, data = copy_from(spans, 16 * count).view(np.int64).reshape(-1, 2).tolist(), request.item(KEY_DATA)
    return [
        ctypes.string_at(data + start, length).decode("utf-8", "surrogatepass") for start, length in pairs
    ]
