"""A request: some keys, with what was found for each. A store fills it in, and a sparse gradient extends it."""

import ctypes
from typing import Annotated

import numpy as np

from ag.native.jit.intrinsics import same_bytes, word_at
from ag.native.memory import copy_from
from ag.native.structs import Array, ListItem, Ref
from ag.native.text import TextSpan

KeyList = np.ndarray | list[str]

# With these a store's kernels say why they stopped. Other kernels' statuses follow.
TABLE_STATUSES = range(1, 7)

ABSENT, SKIPPED = -1, -2  # In place of a slot. No search is made for a skipped key.
# Likewise, `IN_FILE - place` says where a lookup found the row, which saves the step a second search.
IN_FILE = -3
# A count has this added for a use outside training. That is no sighting, but it does keep the row from ageing.
OTHER_USE = 1 << 40
GROUP = 64  # Kernels take so many keys at a time.


class RequestHeader(ListItem):
    """Some keys, as in a store's `HashedKeys`, and what was found for each."""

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
    start: _Group  # The address of the row in the file.
    mixed: _Group  # The key's hash.
    position: _Group  # Where the search in an index run has got to.
    pending: _Group  # A list of the keys that are not found yet.
    wanted: _Group  # A list of addresses to fetch.


def is_text(request: Request, i: int, text: int, length: int) -> bool:
    """Whether key i is the `length` bytes at the address `text`."""
    span = request.spans[i]
    own = request.text + span.start
    if length == span.length and 8 <= length <= 16:  # For most ids, calling the C library would take longer.
        return (word_at(own) == word_at(text)) & (word_at(own + length - 8) == word_at(text + length - 8))
    return length == span.length and same_bytes(own, text, length)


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
