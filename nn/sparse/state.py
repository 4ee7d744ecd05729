"""The kernels that every lookup shares: finding its rows, and handing over their gradient.

A lookup finds each key once, however often it repeats. It reads the rows where they are, under their lock.
"""

from ag.backend import (
    ITEM_BYTES,
    Integers,
    Linked,
    Native,
    NativeCell,
    NativeString,
    Words,
    acquire,
    address_of,
    call,
    copy_bytes,
    free,
    malloc,
    prefetch,
    release,
    words,
    zero_bytes,
)
from nn.core.row_kernels import (
    EXTRA,
    MIXED_KEYS,
    NO_MEMORY,
    ROW_WIDTH,
    add_part,
    complete,
    new_key_list,
    new_part,
    remove_repeats,
    row_of,
)
from storage.backend import (
    KEY_COUNT,
    KEY_COUNTS,
    KEY_SLOTS,
    KEY_SOURCES,
    KEY_SPANS,
    KEY_TAGS,
    SLOTS_EPOCH,
    TABLE_DECODING,
    close_table,
    copy_sources,
    find_rows,
    text_tag,
)

# The state of a lookup. It owns the memory at its first three words: its keys, copies of their rows, and the gradient.
REQUEST, COPIES, PART = range(3)
CELL = 3  # Where the gradient goes.
SOURCE = 4  # The kernel that finds the rows and locks them, or with `finding` 0 unlocks them.
COPIER = 5  # The kernel that copies the rows, for a lookup that cannot read them in place, or 0.
ROW_BYTES, DECODING, HAS_TEXT, COUNTS_KEYS = range(6, 10)
TABLE, CREATE = 10, 11
ROW_COUNT, PADDING = 12, 13  # Of a Param.
IS_SUPPLIED = 14  # Python has fetched the rows, and given the keys their sources.
STATE_WORDS = 15

OUT_OF_RANGE, FETCH, BAD_OFFSETS, BAD_WEIGHTS, NEEDS_COPIER = range(MIXED_KEYS + 1, MIXED_KEYS + 6)


@Linked
def from_param(lookup: Words, request: Words, finding: int) -> int:
    """Nothing is pinned, so that updates stay in place."""
    cell, tags = NativeCell.at(lookup[CELL]), words(request[KEY_TAGS])
    if not finding:
        release(cell.ref.latch)
        return 0
    for i in range(request[KEY_COUNT]):
        if not 0 <= tags[i] < lookup[ROW_COUNT]:
            return OUT_OF_RANGE
    acquire(cell.ref.latch)
    for i in range(request[KEY_COUNT]):
        words(request[KEY_SOURCES])[i] = cell.current + tags[i] * lookup[ROW_BYTES]
    fetch_sources(request, lookup[ROW_BYTES])
    return 0


def fetch_sources(request: Words, size: int) -> None:
    for i in range(request[KEY_COUNT]):
        for line in range(0, min(size + 56, 512), 64):
            prefetch(words(request[KEY_SOURCES])[i] + line)


@Linked
def from_table(lookup: Words, request: Words, finding: int) -> int:
    table = words(lookup[TABLE])
    if not finding:
        return close_table(table)
    status = find_rows(table, request, lookup[CREATE])
    if status:
        return status
    lookup[DECODING] = table[TABLE_DECODING]  # A refresh may have brought rows of another type.
    if lookup[DECODING] and not lookup[COPIER]:
        return close_table(table) or NEEDS_COPIER
    return 0


@Linked
def from_python(lookup: Words, request: Words, finding: int) -> int:
    supplied, lookup[IS_SUPPLIED] = lookup[IS_SUPPLIED], 0
    return FETCH if finding and not supplied else 0


@Linked
def keep_copies(lookup: Words, request: Words) -> int:
    count, size, sources = request[KEY_COUNT], lookup[ROW_BYTES], words(request[KEY_SOURCES])
    free(lookup[COPIES])
    lookup[COPIES] = malloc(count * size + 1)
    if lookup[COPIES] == 0:
        return NO_MEMORY
    copy_sources(request, 0, count, lookup[COPIES], size, lookup[DECODING])
    for i in range(count):
        sources[i] = lookup[COPIES] + i * size if sources[i] else 0
    return 0


@Linked
def open_rows(lookup: Words, keys: Words, count: int) -> int:
    """Gives the state its request. If it returns 0, the sources hold until `close_rows`."""
    if not lookup[IS_SUPPLIED]:
        free(lookup[REQUEST])
        lookup[REQUEST] = new_key_list(count, lookup[HAS_TEXT] != 0)
        request = words(lookup[REQUEST])
        if not request:
            return NO_MEMORY
        if not lookup[HAS_TEXT]:
            copy_bytes(request[KEY_TAGS], keys, 8 * count)
        if lookup[HAS_TEXT]:
            for i in range(count):
                text, length = NativeString.at(keys[i]).text, NativeString.at(keys[i]).length
                words(request[KEY_SPANS])[2 * i], words(request[KEY_SPANS])[2 * i + 1] = text, length
                words(request[KEY_TAGS])[i] = text_tag(text, length)
        remove_repeats(request)
    request = words(lookup[REQUEST])
    status = call(lookup[SOURCE], lookup, request, 1)
    if status == 0 and lookup[COPIER]:
        status = call(lookup[COPIER], lookup, request)
        status = call(lookup[SOURCE], lookup, request, 0) or status
    return status


@Native
def select_keys(lookup_at: int, whole_at: int, positions: Integers) -> int:
    """Gives a lookup the keys at some positions of another's, with what that one found for them."""
    lookup, whole, count = words(lookup_at), words(words(whole_at)[REQUEST]), len(positions)
    lookup[REQUEST] = new_key_list(count, lookup[HAS_TEXT] != 0)
    request, old_places = words(lookup[REQUEST]), words(whole[EXTRA])
    if not request:
        return NO_MEMORY
    for i in range(count):
        old = old_places[positions[i]]
        words(request[KEY_TAGS])[i] = words(whole[KEY_TAGS])[old]
        if lookup[HAS_TEXT]:
            copy_bytes(request[KEY_SPANS] + 16 * i, whole[KEY_SPANS] + 16 * old, 16)
    remove_repeats(request)
    for i in range(count):
        new, old = words(request[EXTRA])[i], old_places[positions[i]]
        words(request[KEY_SOURCES])[new] = words(whole[KEY_SOURCES])[old]
        words(request[KEY_SLOTS])[new] = words(whole[KEY_SLOTS])[old]
    request[SLOTS_EPOCH] = whole[SLOTS_EPOCH]
    return 0


def close_rows(lookup: Words) -> int:
    return 0 if lookup[COPIER] else call(lookup[SOURCE], lookup, words(lookup[REQUEST]), 0)


def padding_place(lookup: Words, request: Words) -> int:
    """Where a Param's padding row is among the distinct keys, or -1."""
    place = -1
    if lookup[PADDING] >= 0:
        for i in range(request[KEY_COUNT]):
            place = i if words(request[KEY_TAGS])[i] == lookup[PADDING] else place
    return place


def begin_gradient(lookup: Words) -> Words:
    """A part for the lookup's keys, whose rows are not set yet, or a null pointer if there is no memory."""
    free(lookup[PART])
    lookup[PART] = new_part(words(lookup[REQUEST]), lookup[ROW_BYTES] // ITEM_BYTES, ITEM_BYTES)
    return words(lookup[PART])


def clear_rows(part: Words, first: int) -> None:
    zero_bytes(row_of(part, first), (part[KEY_COUNT] - first) * part[ROW_WIDTH] * ITEM_BYTES)


@Linked
def end_gradient(lookup: Words) -> None:
    part, tags = words(lookup[PART]), words(words(lookup[PART])[KEY_TAGS])
    padding = padding_place(lookup, part)
    if padding >= 0:  # The last key takes its place. Weight decay must not reach that row either.
        last = part[KEY_COUNT] = part[KEY_COUNT] - 1
        tags[padding] = tags[last]
        if padding != last:
            copy_bytes(row_of(part, padding), row_of(part, last), part[ROW_WIDTH] * ITEM_BYTES)
    if not lookup[COUNTS_KEYS]:
        zero_bytes(part[KEY_COUNTS], 8 * part[KEY_COUNT])
    complete(part)


def deliver(lookup: Words) -> None:
    part, lookup[PART] = words(lookup[PART]), 0
    if part and part[KEY_COUNT]:
        add_part(NativeCell.at(lookup[CELL]), part)
    else:
        free(address_of(part))


def release_rows(lookup: Words) -> None:
    free(lookup[REQUEST])
    free(lookup[COPIES])
    lookup[REQUEST] = lookup[COPIES] = lookup[IS_SUPPLIED] = 0
