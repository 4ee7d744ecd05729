"""What kernels know of a table, and of the keys that they are asked for."""

import ctypes
from typing import Annotated

import numpy as np

from ag.native.memory import address, copy_from
from ag.native.structs import Array, ListItem, Ref, Struct
from ag.native.text import TextSpan
from ag.native.threads.spin_rwlock import LockState
from storage.format.keys import HashedKeys, KeyList
from storage.format.layout import IndexBlock, IndexRun

# Why a kernel stopped. Python's slow path removes the cause, and calls it again.
NOT_READY = 1  # The table's descriptor is out of date, or its keys have another type.
NEEDS_ROOM = 2  # The table is not open for changes by kernels, or its cache has no free slot.
SEGMENT_FAULT, BLOCK_FAULT = 3, 4  # A part of the directory is not loaded, or a blob is not where it was.
# The kernel that searches the file is not loaded. A table that fits its cache never compiles it.
NO_SEARCH = 5
DAMAGED = 6
TABLE_STATUSES = range(NOT_READY, DAMAGED + 1)

INTEGER_KEYS, TEXT_KEYS = 1, 2
# A decoding is 0 for rows that are read as they are, SCALED for int8, or the address of the float32 for each float16.
SCALED = 1
WARM, UNTRIED, COLD = range(3)

ABSENT, SKIPPED = -1, -2  # In place of a slot. No search is made for a skipped key.
# Likewise, `IN_FILE - place` says where a lookup found the row, which saves the step a second search.
IN_FILE = -3
GROUP = 64  # Kernels take so many keys at a time.


class SlotHeader(Struct):
    """The start of a slot in a cache. The columns follow."""

    tag: int
    usage: int
    span: TextSpan  # Only the slot of a string key has it.


class CacheColumn(Struct):
    start: int  # In a slot.
    nbytes: int
    blank_row: int  # Its address.


class NativeCache(Struct):
    used: int  # The slots and the bytes of text that are in use.
    text_used: int
    room: int  # How many of each it may use.
    text_room: int
    buckets: Ref[np.int32]
    bucket_mask: int
    slots: int  # This and `text` are addresses.
    slot_bytes: int
    text: int
    moved: Ref[np.uint8]
    column_count: int
    columns: Array[CacheColumn]  # The values, and then the state.


class NativeKeyspace(Struct):
    """Its two caches, and its rows in the file."""

    cache: Ref[NativeCache]
    frozen: Ref[NativeCache]
    file: int  # The address of the map.
    file_words: int
    directory: int  # The address of the first `SegmentEntry`.
    entry_bytes: int
    segments: int
    status: Ref[np.uint8]
    dirty: Ref[np.uint8]
    runs: Ref[IndexRun]
    run_count: int
    blocks: Ref[IndexBlock]
    row_bits: int
    block_bits: int
    stride: int  # In words.
    state_since: int
    epoch: int  # Slots and places hold for as long as this number does. No two keyspaces have the same.
    live_rows: int
    find_stored: int  # The kernel, or 0 until it is needed.

    # For each kind of call, whether the last one had to read from the disk: WARM, UNTRIED or COLD.
    cold_lookups: int
    cold_claims: int
    cold_prefetches: int


class PaddingKey(Struct):
    tag: int
    text: int
    length: int


class NativeTable(Struct):
    lock: Ref[LockState]
    ready: int  # The fields from `rows` on are up to date.
    writable: int  # Kernels may change its rows.
    trainable: int
    updates: int
    changes: int
    layout: int  # It differs whenever the state columns or their owner have changed.
    rows: Ref[NativeKeyspace]
    sightings: Ref[NativeKeyspace]
    refused_keys: int  # INTEGER_KEYS, TEXT_KEYS or 0.
    dim: int
    item_bytes: int
    decoding: int
    admit_after: int
    admission: int  # The kernel that admits keys, or 0 if all are admitted at once.
    init: int
    seed: int
    init_scale: float
    padding: Ref[PaddingKey]


class NativeStore(Struct):
    """What a step's kernel needs of a store."""

    step_lock: Ref[LockState]
    stepped: int  # A step has come since the last commit.
    refuses_steps: int  # It is closed or read-only.


class RequestHeader(ListItem):
    """Some keys, as in `HashedKeys`, and what was found for each."""

    key_count: int
    tags: Ref[int]
    spans: Ref[TextSpan]  # Null for integers.
    text: int  # The address that the spans count from.
    slots: Ref[int]  # Each key's slot in the cache.
    sources: Ref[int]  # The address of each key's row, or 0.
    counts: Ref[int]  # How often training has seen each key.
    epoch: int  # That of the keyspace when the slots were found.
    are_new: int  # The keys are known to be in no segment, so the file is not searched.
    fault_keyspace: int  # Where a kernel met a fault, and the number of the segment or block.
    fault_number: int

    # A read goes on from this key after a fault, unless the table's count of changes is another by then.
    resume_at: int
    resume_changes: int


_Group = Annotated[Array[int], GROUP]


class Request(RequestHeader):
    """The header, and scratch space that starts undefined. The arrays have an item for each key of a group."""

    page: int  # The page size if reads of the file are to be announced, and else 0.
    blocks_read: int  # The thread's count of disk blocks before the request first needed the file, or -1.
    slot: _Group  # In the cache.
    frozen_slot: _Group
    place: _Group  # In the file.
    start: _Group  # The word of the file where the row starts.
    mixed: _Group  # The key's hash.
    position: _Group  # Where the search in an index run has got to.
    pending: _Group  # A list of the keys that are not found yet.
    wanted: _Group  # A list of addresses to fetch.


_pack_header = RequestHeader.packer("key_count", "tags", "spans", "text", "slots", "sources")
_REQUEST_BYTES = Request.SIZE


def new_request(keys: HashedKeys, slots: np.ndarray | None = None) -> np.ndarray:
    """A `Request` whose slots go into `slots`, if that is given. The caller keeps both and the keys alive."""
    count = len(keys.tags)
    request = np.empty(_REQUEST_BYTES // 8 + 2 * count, np.int64)
    sources = address(request) + _REQUEST_BYTES
    spans = address(keys.spans) if len(keys.spans) else 0
    found = sources + 8 * count if slots is None else address(slots)
    _pack_header(request.data, 0, count, address(keys.tags), spans, address(keys.data), found, sources)
    return request


def spans_of(request: RequestHeader) -> np.ndarray:
    """A copy of the `TextSpan`s of a request that is still in memory."""
    return copy_from(request.spans, TextSpan.SIZE * request.key_count).view(TextSpan.dtype)


def keys_at(request: RequestHeader) -> KeyList:
    """A copy of the keys of a request that is still in memory."""
    if not request.spans:
        return copy_from(request.tags, 8 * request.key_count).view(np.int64)
    spans, text = spans_of(request), request.text
    return [
        ctypes.string_at(text + start, length).decode("utf-8", "surrogatepass")
        for start, length in zip(spans["start"].tolist(), spans["length"].tolist(), strict=True)
    ]
