"""What kernels know of a table."""

import numpy as np

from ag.native.memory import address
from ag.native.structs import Array, Ref, Struct
from ag.native.text import TextSpan
from ag.native.threads.spin_rwlock import LockState
from ag.sparse.requests import TABLE_STATUSES, Request, RequestHeader
from storage.format.keys import HashedKeys
from storage.format.layout import IndexBlock, IndexRun

# Why a kernel stopped. Python's slow path removes the cause, and calls it again.
(
    NOT_READY,  # The table's descriptor is out of date, or its keys have another type.
    NEEDS_ROOM,  # The table is not open for changes by kernels, or its cache has no free slot.
    SEGMENT_FAULT,  # A part of the directory is not loaded, or Python has to check a segment.
    BLOCK_FAULT,  # Python has to check a block of the index.
    NO_SEARCH,  # The kernel that searches the file is not loaded. A table that fits its cache never compiles it.
    DAMAGED,  # The directory contradicts the size of a blob.
) = TABLE_STATUSES

INTEGER_KEYS, TEXT_KEYS = 1, 2
# A decoding is 0 for rows that are read as they are, SCALED for int8, or the address of the float32 for each float16.
SCALED = 1
WARM, UNTRIED, COLD = range(3)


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
    loaded: Ref[np.uint8]
    dirty: Ref[np.uint8]
    runs: Ref[IndexRun]
    run_count: int
    blocks: Ref[IndexBlock]
    row_bits: int
    block_bits: int
    earlier_stride: int  # That of segments in formats 1 and 2.
    state_since: int
    epoch: int  # Slots and places hold for as long as this number does. No two keyspaces have the same.
    live_rows: int
    find_stored: int  # These two kernels are 0 until they are needed.
    fetch_state: int

    # For each kind of call, whether the last one had to read from the disk: WARM, UNTRIED or COLD.
    cold_lookups: int
    cold_claims: int
    cold_prefetches: int


class SpecialKey(Struct):
    """The padding key or the unknown key. It lasts as long as the table's descriptor."""

    tag: int
    text: int
    length: int


class NativeTable(Struct):
    lock: Ref[LockState]
    ready: int  # The fields from `rows` on are up to date.
    fork_noticed: Ref[int]  # It is 0 while they may be those of a parent process.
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
    padding: Ref[SpecialKey]
    unknown: Ref[SpecialKey]


class NativeStore(Struct):
    """What a step's kernel needs of a store."""

    step_lock: Ref[LockState]
    stepped: int  # A step has come since the last commit.
    refuses_steps: int  # It is closed or read-only.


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
