"""Sparse gradients in native memory, from the backward pass until a step applies them.

Each backward pass gives one: a `Request` that has no key twice, with a row for each key. A cell keeps them
in a list, newest first, which its mutex guards.
"""

from typing import Annotated

import numpy as np

from ag.kernels.rows import start_or_add_row
from ag.native.jit import Linked, hot
from ag.native.jit.intrinsics import Pointer, address_of, copy_bytes, free, malloc, pointer, words, zero_bytes
from ag.native.jit.specialize import ITEM_BYTES, real
from ag.native.memory import ALIGNMENT
from ag.native.structs import Ref, SharedWith, Struct
from ag.native.text import TextSpan
from ag.native.threads.locks import acquire, is_mine, release
from ag.native.threads.work_sharing import PART, cut, share
from ag.runtime.cell import NativeCell, discard_rows
from ag.sparse.requests import ABSENT, TABLE_STATUSES, Request, RequestHeader, is_text

NO_MEMORY, MIXED_KEYS = TABLE_STATUSES.stop, TABLE_STATUSES.stop + 1
INTEGERS = -1  # In place of the bytes of string keys.

_MOST_PIECES = 8  # Each piece of a sum looks at all the keys.
_MERGE_EVERY = 64  # So many gradients may wait before it is worth summing them.


class _Allocated(Request):
    """A request from `_allocate`, whose block also holds its arrays."""

    extra: int  # The address of the bytes for its owner.


class DistinctKeys(_Allocated):
    # For each key that was given, its place among the distinct ones.
    places: Annotated[Ref[int], SharedWith("extra")]


class SparseGradient(_Allocated):
    rows: Annotated[int, SharedWith("extra")]
    width: int
    is_finite: int

    # These describe the list from this one on.
    list_length: int
    oldest_keys: int  # The number of keys in the oldest.
    newer_keys: int  # The number in all the others.


@Linked
def _allocate(count: int, text: int, extra: int) -> int:
    """Room for either kind with `count` keys of `text` bytes, and `extra` bytes more. 0 if there is no memory."""
    used = SparseGradient.SIZE + 4 * 8 * count + (0 if text == INTEGERS else TextSpan.SIZE * count + text)
    at = malloc(used + ALIGNMENT + extra) if count < 1 << 31 else 0
    if at:
        request, tags = _Allocated.at(at), words(at + SparseGradient.SIZE)
        zero_bytes(at, RequestHeader.SIZE)
        zero_bytes(at + Request.SIZE, SparseGradient.SIZE - Request.SIZE)
        request.key_count, request.tags, request.slots = count, tags, tags + count
        request.sources, request.counts = tags + 2 * count, tags + 3 * count
        request.spans = TextSpan.at(0 if text == INTEGERS else address_of(tags + 4 * count))
        request.extra = (at + used + ALIGNMENT - 1) & -ALIGNMENT
    return at


def _bucket_count(count: int) -> int:
    size = 4
    while size < 3 * count:
        size *= 2
    return size


def new_key_list(count: int, text: bool) -> DistinctKeys:
    """A request for `remove_repeats`, whose spans will hold addresses. Null if there is no memory."""
    return DistinctKeys.at(_allocate(count, 0 if text else INTEGERS, 8 * count + 4 * _bucket_count(count)))


def _number_keys(request: DistinctKeys, text: bool) -> int:
    count, found, places = request.key_count, 0, request.places
    tags, spans, counts = request.tags, request.spans, request.counts
    buckets, mask = pointer(address_of(places + count), np.int32), _bucket_count(count) - 1
    zero_bytes(buckets, 4 * (mask + 1))
    zero_bytes(counts, 8 * count)
    for i in range(count):  # This loop is vectorised.
        mixed = np.uint64(tags[i]) * np.uint64(0x9E3779B97F4A7C15)
        places[i] = (
            np.int64((mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)) & mask
        )
    for i in range(count):
        # Whether a key is new cannot be predicted, so nothing branches on that. It is listed as if it were.
        tag, at = tags[i], places[i]
        tags[found] = tag
        if text:
            spans[found].start, spans[found].length = spans[i].start, spans[i].length
        while True:
            entry = buckets[at]  # One more than a key's place, or 0 if the bucket is empty.
            place = entry - 1 if entry else found
            if tags[place] == tag and (
                not text or is_text(request, found, spans[place].start, spans[place].length)
            ):
                break
            at = (at + 1) & mask
        buckets[at], places[i] = place + 1, place
        counts[place] += 1
        found += place == found
    return found


@Linked
@hot
def remove_repeats(request: DistinctKeys) -> None:
    """Keeps the first of equal keys, and counts them. In `places` it lists the place that each of the keys has now."""
    request.key_count = _number_keys(request, True) if request.spans else _number_keys(request, False)


@Linked
def _copy_keys(request: Request, row_bytes: int) -> int:
    count, spans = request.key_count, request.spans
    text = 0 if spans else INTEGERS
    if spans:
        for i in range(count):
            text += spans[i].length
    at = _allocate(count, text, count * row_bytes)
    if at:
        copy = Request.at(at)
        copy.epoch = request.epoch
        copy_bytes(copy.tags, request.tags, 8 * count)
        copy_bytes(copy.slots, request.slots, 8 * count)
        copy_bytes(copy.counts, request.counts, 8 * count)
        if spans:
            text = address_of(copy.spans[count])
            for i in range(count):
                copy.spans[i].start, copy.spans[i].length = text, spans[i].length
                copy_bytes(text, request.text + spans[i].start, spans[i].length)
                text += spans[i].length
    return at


def new_gradient(request: Request, width: int) -> SparseGradient:
    """It has a copy of a request's keys, slots and counts, and room for its rows. Null if there is no memory."""
    gradient = SparseGradient.at(_copy_keys(request, width * ITEM_BYTES))
    if gradient:
        gradient.width, gradient.list_length, gradient.oldest_keys = width, 1, request.key_count
    return gradient


def row_of(gradient: SparseGradient, i: int) -> Pointer:
    return pointer(gradient.rows, real) + i * gradient.width


def are_finite(x: Pointer, n: int) -> bool:
    finite = True
    for i in range(n):
        finite &= x[i] - x[i] == 0.0
    return finite


def complete(gradient: SparseGradient) -> None:
    """Checks the rows while they are in the processor's cache, and before any lock is taken."""
    gradient.is_finite = are_finite(row_of(gradient, 0), gradient.key_count * gradient.width)


def _list_keys(newest: SparseGradient) -> int:
    """All keys of a list of gradients, oldest first. Returns the request, or a status as a negative number."""
    count, gradient = newest.oldest_keys + newest.newer_keys, newest
    keys = new_key_list(count, bool(newest.spans))
    if not keys:
        return -NO_MEMORY
    while gradient:
        if bool(gradient.spans) != bool(newest.spans):
            free(keys)
            return -MIXED_KEYS
        count -= gradient.key_count
        copy_bytes(keys.tags + count, gradient.tags, 8 * gradient.key_count)
        if gradient.spans:
            copy_bytes(keys.spans[count], gradient.spans, TextSpan.SIZE * gradient.key_count)
        gradient = SparseGradient.at(gradient.next)
    remove_repeats(keys)
    return address_of(keys)


class _SumJob(Struct):
    total: Ref[SparseGradient]  # The gradient that gets the sum.
    oldest: Ref[SparseGradient]  # The first of the terms.
    places: Ref[int]  # For each of the terms' keys, its place in the sum.
    pieces: int


@Linked
def _sum_piece(job: _SumJob, piece: int) -> int:
    """Sums a range of the rows. Returns 1 if they are not finite."""
    total, gradient, places = job.total, job.oldest, job.places
    start, end = cut(total.key_count, piece, job.pieces, 1)
    slots, counts, n = total.slots, total.counts, total.width
    started = start  # Keys are numbered as they first occur, so the rows from here on have had no term yet.
    for i in range(start, end):
        slots[i], counts[i] = ABSENT, 0
    while gradient:
        for i in range(gradient.key_count):
            if start <= places[i] < end:
                start_or_add_row(row_of(total, places[i]), places[i] == started, 1.0, row_of(gradient, i), n)
                started += places[i] == started
                counts[places[i]] += gradient.counts[i]
                if gradient.epoch == total.epoch:
                    slots[places[i]] = gradient.slots[i]
        gradient, places = SparseGradient.at(gradient.next), places + gradient.key_count
    return 0 if are_finite(row_of(total, start), (end - start) * n) else 1


_sum_piece_address = _sum_piece.pointer()


@Linked
def merge(cell: NativeCell) -> int:
    """Sums a cell's gradients into one, in the order in which they came. Returns 0, or why nothing has changed."""
    gradient = SparseGradient.at(cell.sparse_gradients)
    if not gradient or not gradient.next:
        return 0
    keys = _list_keys(gradient)
    if keys < 0:
        return -keys
    total = new_gradient(DistinctKeys.at(keys), gradient.width)
    if not total:
        free(keys)
        return NO_MEMORY
    total.epoch, oldest = gradient.epoch, 0
    while gradient:  # This reverses the list.
        gradient.next, oldest, gradient = oldest, address_of(gradient), SparseGradient.at(gradient.next)
    cell.sparse_gradients, job = oldest, _SumJob.on_stack()
    job.total, job.oldest, job.places = total, SparseGradient.at(oldest), DistinctKeys.at(keys).places
    job.pieces = min(total.key_count * total.width // PART + 1, _MOST_PIECES)
    total.is_finite = share(_sum_piece_address(), job, job.pieces) == 0
    free(keys)
    discard_rows(cell)
    cell.sparse_gradients = address_of(total)
    return 0


def add_sparse_gradient(cell: NativeCell, gradient: SparseGradient) -> None:
    """The cell takes the gradient over. This cannot fail."""
    nested = is_mine(cell.ref.mutex)
    if not nested:
        acquire(cell.ref.mutex)
    before, gradient.oldest_keys = SparseGradient.at(cell.sparse_gradients), gradient.key_count
    if before:
        gradient.next, gradient.list_length = address_of(before), before.list_length + 1
        gradient.oldest_keys = before.oldest_keys
        gradient.newer_keys = before.newer_keys + gradient.key_count
    if not cell.trainable:
        free(address_of(gradient))
    else:
        cell.sparse_gradients = address_of(gradient)
        # A table that nobody steps takes memory in proportion to its rows, not to the batches. Until the newer
        # gradients outweigh the sum so far, copying that sum would not pay.
        if gradient.list_length % _MERGE_EVERY == 0 and gradient.newer_keys >= gradient.oldest_keys:
            merge(cell)
    if not nested:
        release(cell.ref.mutex)
