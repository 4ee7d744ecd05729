"""Row gradients in native memory, from the backward pass until a step applies them.

Each backward pass gives a *part*: a request of `storage` that has no key twice, with a row for each key. A cell keeps
its parts in a list, newest first, which its mutex guards.
"""

import numpy as np

from ag.backend import (
    ALIGNMENT,
    ITEM_BYTES,
    PART,
    Linked,
    NativeCell,
    Pointer,
    Ref,
    Struct,
    Words,
    acquire,
    address_of,
    copy_bytes,
    cut,
    discard_rows,
    free,
    hot,
    is_mine,
    malloc,
    pointer,
    real,
    release,
    share,
    start_or_add_row,
    words,
    zero_bytes,
)
from storage.backend import (
    ABSENT,
    DAMAGED,
    KEY_COUNT,
    KEY_COUNTS,
    KEY_DATA,
    KEY_SLOTS,
    KEY_SOURCES,
    KEY_SPANS,
    KEY_TAGS,
    PAGE,
    REQUEST_WORDS,
    SLOTS_EPOCH,
    is_text,
)

# The first words of a part. EXTRA is the address of its rows. The last three describe the list from this part on: how
# many parts it has, the keys of the oldest, and the keys of all the others.
NEXT, EXTRA, ROW_WIDTH, IS_FINITE, _PARTS, _OLDEST, _NEWER = range(7)

NO_MEMORY, MIXED_KEYS = DAMAGED + 1, DAMAGED + 2  # These statuses follow those of tables.
INTEGERS = -1  # In place of the bytes of string keys.

_MOST_PIECES = 8  # Each piece of a sum looks at all the keys.
_MERGE_EVERY = 64  # So many parts may wait before it is worth summing them.


@Linked
def _allocate(count: int, text: int, extra: int) -> int:
    """A request for `count` keys with `text` bytes, and `extra` bytes of its own. 0 if there is no memory."""
    arrays = 8 * REQUEST_WORDS + 8 * count * (4 if text == INTEGERS else 6) + max(text, 0)
    at = malloc(arrays + ALIGNMENT + extra) if count < 1 << 31 else 0
    if at:
        request, tags = words(at), at + 8 * REQUEST_WORDS
        zero_bytes(at, 8 * PAGE)
        request[KEY_COUNT], request[KEY_TAGS], request[KEY_SLOTS] = count, tags, tags + 8 * count
        request[KEY_SOURCES], request[KEY_COUNTS] = tags + 16 * count, tags + 24 * count
        request[KEY_SPANS] = 0 if text == INTEGERS else tags + 32 * count
        request[EXTRA] = (at + arrays + ALIGNMENT - 1) & -ALIGNMENT
    return at


def _bucket_count(count: int) -> int:
    size = 4
    while size < 3 * count:
        size *= 2
    return size


def new_key_list(count: int, text: bool) -> int:
    """A request for `remove_repeats`, whose spans will hold addresses."""
    return _allocate(count, 0 if text else INTEGERS, 8 * count + 4 * _bucket_count(count))


def _number_keys(request: Words, text: bool) -> int:
    count, found, places = request[KEY_COUNT], 0, words(request[EXTRA])
    tags, spans, counts = words(request[KEY_TAGS]), words(request[KEY_SPANS]), words(request[KEY_COUNTS])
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
            spans[2 * found], spans[2 * found + 1] = spans[2 * i], spans[2 * i + 1]
        while True:
            entry = buckets[at]  # One more than a key's place, or 0 if the bucket is empty.
            place = entry - 1 if entry else found
            if tags[place] == tag and (
                not text or is_text(request, found, spans[2 * place], spans[2 * place + 1])
            ):
                break
            at = (at + 1) & mask
        buckets[at], places[i] = place + 1, place
        counts[place] += 1
        found += place == found
    return found


@Linked
@hot
def remove_repeats(request: Words) -> None:
    """Keeps the first of equal keys, and counts them. At EXTRA it lists the place that each of the keys has now."""
    request[KEY_COUNT] = _number_keys(request, True) if request[KEY_SPANS] else _number_keys(request, False)


@Linked
def new_part(request: Words, width: int, item_bytes: int) -> int:
    """A part with a copy of a request's keys, slots and counts, and room for its rows. 0 if there is no memory."""
    count, spans = request[KEY_COUNT], words(request[KEY_SPANS])
    text = 0 if spans else INTEGERS
    if spans:
        for i in range(count):
            text += spans[2 * i + 1]
    at = _allocate(count, text, count * width * item_bytes)
    if at:
        part = words(at)
        part[ROW_WIDTH], part[SLOTS_EPOCH] = width, request[SLOTS_EPOCH]
        for field in (KEY_TAGS, KEY_SLOTS, KEY_COUNTS):
            copy_bytes(part[field], request[field], 8 * count)
        part[_PARTS], part[_OLDEST] = 1, count
        own, text = words(part[KEY_SPANS]), part[KEY_SPANS] + 16 * count
        if spans:
            for i in range(count):
                own[2 * i], own[2 * i + 1] = text, spans[2 * i + 1]
                copy_bytes(text, request[KEY_DATA] + spans[2 * i], spans[2 * i + 1])
                text += spans[2 * i + 1]
    return at


def row_of(part: Words, i: int) -> Pointer:
    return pointer(part[EXTRA], real) + i * part[ROW_WIDTH]


def are_finite(x: Pointer, n: int) -> bool:
    finite = True
    for i in range(n):
        finite &= x[i] - x[i] == 0.0
    return finite


def complete(part: Words) -> None:
    """Checks the rows while they are in the processor's cache, and before any lock is taken."""
    part[IS_FINITE] = are_finite(row_of(part, 0), part[KEY_COUNT] * part[ROW_WIDTH])


def _list_keys(newest: Words) -> int:
    """All keys of a list of parts, oldest first. Returns the request, or a status as a negative number."""
    count, part = newest[_OLDEST] + newest[_NEWER], newest
    at = new_key_list(count, newest[KEY_SPANS] != 0)
    if at == 0:
        return -NO_MEMORY
    while part:
        if (part[KEY_SPANS] != 0) != (newest[KEY_SPANS] != 0):
            free(at)
            return -MIXED_KEYS
        count -= part[KEY_COUNT]
        copy_bytes(words(at)[KEY_TAGS] + 8 * count, part[KEY_TAGS], 8 * part[KEY_COUNT])
        if part[KEY_SPANS]:
            copy_bytes(words(at)[KEY_SPANS] + 16 * count, part[KEY_SPANS], 16 * part[KEY_COUNT])
        part = words(part[NEXT])
    remove_repeats(words(at))
    return at


class _SumJob(Struct):
    total: Ref[int]  # The gradient that gets the sum.
    oldest: Ref[int]  # The first of the terms.
    places: Ref[int]  # For each of the terms' keys, its place in the sum.
    pieces: int


@Linked
def _sum_piece(job: _SumJob, piece: int) -> int:
    """Sums a range of the rows. Returns 1 if they are not finite."""
    total, part, places = job.total, job.oldest, job.places
    start, end = cut(total[KEY_COUNT], piece, job.pieces, 1)
    slots, counts, n = words(total[KEY_SLOTS]), words(total[KEY_COUNTS]), total[ROW_WIDTH]
    started = start  # Keys are numbered as they first occur, so the rows from here on have had no term yet.
    for i in range(start, end):
        slots[i], counts[i] = ABSENT, 0
    while part:
        for i in range(part[KEY_COUNT]):
            if start <= places[i] < end:
                start_or_add_row(row_of(total, places[i]), places[i] == started, 1.0, row_of(part, i), n)
                started += places[i] == started
                counts[places[i]] += words(part[KEY_COUNTS])[i]
                if part[SLOTS_EPOCH] == total[SLOTS_EPOCH]:
                    slots[places[i]] = words(part[KEY_SLOTS])[i]
        part, places = words(part[NEXT]), places + part[KEY_COUNT]
    return 0 if are_finite(row_of(total, start), (end - start) * n) else 1


_sum_piece_address = _sum_piece.pointer()


@Linked
def merge(cell: NativeCell) -> int:
    """Sums a cell's parts into one, in the order in which they came. Returns 0, or why nothing has changed."""
    part = words(cell.sparse_gradients)
    if not part or not part[NEXT]:
        return 0
    keys = _list_keys(part)
    if keys < 0:
        return -keys
    total = words(new_part(words(keys), part[ROW_WIDTH], ITEM_BYTES))
    if not total:
        free(keys)
        return NO_MEMORY
    total[SLOTS_EPOCH], oldest = part[SLOTS_EPOCH], 0
    while part:  # This reverses the list.
        part[NEXT], oldest, part = oldest, address_of(part), words(part[NEXT])
    cell.sparse_gradients, job = oldest, _SumJob.on_stack()
    job.total, job.oldest, job.places = total, words(oldest), words(words(keys)[EXTRA])
    job.pieces = min(total[KEY_COUNT] * total[ROW_WIDTH] // PART + 1, _MOST_PIECES)
    total[IS_FINITE] = share(_sum_piece_address(), job, job.pieces) == 0
    free(keys)
    discard_rows(cell)
    cell.sparse_gradients = address_of(total)
    return 0


def add_part(cell: NativeCell, part: Words) -> None:
    """The cell takes the part over. This cannot fail."""
    nested = is_mine(cell.ref.mutex)
    if not nested:
        acquire(cell.ref.mutex)
    before, part[_OLDEST] = words(cell.sparse_gradients), part[KEY_COUNT]
    if before:
        part[NEXT], part[_PARTS], part[_OLDEST] = address_of(before), before[_PARTS] + 1, before[_OLDEST]
        part[_NEWER] = before[_NEWER] + part[KEY_COUNT]
    if not cell.trainable:
        free(address_of(part))
    else:
        cell.sparse_gradients = address_of(part)
        # A table that nobody steps takes memory in proportion to its rows, not to the batches. Until the newer parts
        # outweigh the sum so far, copying that sum would not pay.
        if part[_PARTS] % _MERGE_EVERY == 0 and part[_NEWER] >= part[_OLDEST]:
            merge(cell)
    if not nested:
        release(cell.ref.mutex)
