"""The kernels that every lookup shares: finding its rows, and handing over their gradient.

A lookup finds each key once, however often it repeats. It reads the rows where they are, under their lock.

If the table has an unknown key, that is looked up after the others. Keys without a row get its source, and at the end
of the backward pass it gets their gradients.
"""

from ag.backend import (
    ITEM_BYTES,
    MIXED_KEYS,
    NO_MEMORY,
    DistinctKeys,
    Integers,
    Linked,
    Native,
    NativeCell,
    NativeString,
    Ref,
    Request,
    SparseGradient,
    Struct,
    TextSpan,
    Words,
    acquire,
    add_sparse_gradient,
    add_to,
    address_of,
    call,
    carry,
    complete,
    copy_bytes,
    finish,
    free,
    malloc,
    new_gradient,
    new_key_list,
    prefetch,
    release,
    remove_repeats,
    row_of,
    text_tag,
    zero_bytes,
)
from storage.backend import (
    NOT_READY,
    NativeTable,
    SpecialKey,
    close_table,
    copy_sources,
    find_rows,
    is_padding,
)

OUT_OF_RANGE, FETCH, BAD_OFFSETS, BAD_WEIGHTS, NEEDS_COPIER = range(MIXED_KEYS + 1, MIXED_KEYS + 6)


class LookupState(Struct):
    # It owns the memory at these three.
    request: Ref[DistinctKeys]
    copies: int  # The address of copies of the keys' rows.
    gradient: Ref[SparseGradient]

    cell: Ref[NativeCell]  # Where the gradient goes.
    source: int  # The kernel that finds the rows and locks them, or with `finding` 0 unlocks them.
    copier: int  # The kernel that copies the rows, for a lookup that cannot read them in place, or 0.
    row_bytes: int
    decoding: int
    has_text: int
    count_mask: int  # A key's count in the gradient is `count & count_mask | count_flag`.
    count_flag: int
    table: Ref[NativeTable]
    create: int
    unknown: Ref[SpecialKey]  # The table's, as it was when the request was made.
    unknown_place: int
    row_count: int  # This and `padding` are for a Param.
    padding: int
    is_supplied: int  # Python has fetched the rows, and given the keys their sources.


@Linked
def from_param(lookup: LookupState, request: Request, finding: int) -> int:
    """Nothing is pinned, so that updates stay in place."""
    cell, tags = lookup.cell, request.tags
    if not finding:
        release(cell.ref.latch)
        return 0
    for i in range(request.key_count):
        if not 0 <= tags[i] < lookup.row_count:
            return OUT_OF_RANGE
    acquire(cell.ref.latch)
    for i in range(request.key_count):
        request.sources[i] = cell.current + tags[i] * lookup.row_bytes
    fetch_sources(request, lookup.row_bytes)
    return 0


def fetch_sources(request: Request, size: int) -> None:
    for i in range(request.key_count):
        for line in range(0, min(size + 56, 512), 64):
            prefetch(request.sources[i] + line)


@Linked
def from_table(lookup: LookupState, request: Request, finding: int) -> int:
    table = lookup.table
    if not finding:
        return close_table(table)
    status = find_rows(table, request, lookup.create)
    if status:
        return status
    if address_of(table.unknown) != address_of(lookup.unknown):
        return close_table(table) or NOT_READY
    lookup.decoding = table.decoding  # A refresh may have brought rows of another type.
    if lookup.decoding and not lookup.copier:
        return close_table(table) or NEEDS_COPIER
    return 0


@Linked
def from_python(lookup: LookupState, request: Request, finding: int) -> int:
    supplied, lookup.is_supplied = lookup.is_supplied, 0
    return FETCH if finding and not supplied else 0


@Linked
def keep_copies(lookup: LookupState, request: Request) -> int:
    count, size, sources = request.key_count, lookup.row_bytes, request.sources
    free(lookup.copies)
    lookup.copies = malloc(count * size + 1)
    if lookup.copies == 0:
        return NO_MEMORY
    copy_sources(request, 0, count, lookup.copies, size, lookup.decoding)
    for i in range(count):
        sources[i] = lookup.copies + i * size if sources[i] else 0
    return 0


def _new_request(lookup: LookupState, count: int) -> DistinctKeys:
    """It has room for the unknown key too."""
    lookup.request = new_key_list(count + (1 if lookup.unknown and count else 0), lookup.has_text != 0)
    return lookup.request


def _number_keys(lookup: LookupState, count: int) -> None:
    """Follows the setting of the request's first `count` keys."""
    request, unknown = lookup.request, lookup.unknown
    has_unknown = request.key_count > count
    if has_unknown:
        request.tags[count] = unknown.tag
        if lookup.has_text:
            request.spans[count].start, request.spans[count].length = unknown.text, unknown.length
    remove_repeats(request)
    lookup.unknown_place = request.places[count] if has_unknown else -1
    if has_unknown:
        request.counts[lookup.unknown_place] -= 1


@Linked
def open_rows(lookup: LookupState, keys: Words, count: int) -> int:
    """Gives the state its request. If it returns 0, the sources hold until `close_rows`."""
    if not lookup.is_supplied:
        free(lookup.request)
        lookup.unknown = lookup.table.unknown if lookup.table else SpecialKey.at(0)
        request = _new_request(lookup, count)
        if not request:
            return NO_MEMORY
        if not lookup.has_text:
            copy_bytes(request.tags, keys, 8 * count)
        if lookup.has_text:
            for i in range(count):
                text, length = NativeString.at(keys[i]).text, NativeString.at(keys[i]).length
                request.spans[i].start, request.spans[i].length = text, length
                request.tags[i] = text_tag(text, length)
        _number_keys(lookup, count)
    request = lookup.request
    status = call(lookup.source, lookup, request, 1)
    if status == 0 and lookup.copier:
        status = call(lookup.copier, lookup, request)
        status = call(lookup.source, lookup, request, 0) or status
    if status == 0 and lookup.unknown_place >= 0:
        sources = request.sources
        for i in range(request.key_count):
            if sources[i] == 0 and not is_padding(lookup.table, request, i):
                sources[i] = sources[lookup.unknown_place]
    return status


@Native
def select_keys(lookup: LookupState, other: LookupState, positions: Integers) -> int:
    """Gives a lookup the keys at some positions of another's, with what that one found for them."""
    whole, count = other.request, len(positions)
    request, old_places = _new_request(lookup, count), whole.places
    if not request:
        return NO_MEMORY
    for i in range(count):
        old = old_places[positions[i]]
        request.tags[i] = whole.tags[old]
        if lookup.has_text:
            copy_bytes(request.spans[i], whole.spans[old], TextSpan.SIZE)
    _number_keys(lookup, count)
    for i in range(count + (lookup.unknown_place >= 0)):
        new, old = request.places[i], old_places[positions[i]] if i < count else other.unknown_place
        request.sources[new] = whole.sources[old]
        request.slots[new] = whole.slots[old]
    request.epoch = whole.epoch
    return 0


def close_rows(lookup: LookupState) -> int:
    return 0 if lookup.copier else call(lookup.source, lookup, lookup.request, 0)


def padding_place(lookup: LookupState, request: Request) -> int:
    """Where a Param's padding row is among the distinct keys, or -1."""
    place = -1
    if lookup.padding >= 0:
        for i in range(request.key_count):
            place = i if request.tags[i] == lookup.padding else place
    return place


def begin_gradient(lookup: LookupState) -> SparseGradient:
    """One for the lookup's keys, whose rows are not set yet, or a null pointer if there is no memory."""
    free(lookup.gradient)
    lookup.gradient = new_gradient(lookup.request, lookup.row_bytes // ITEM_BYTES)
    return lookup.gradient


def clear_rows(gradient: SparseGradient, first: int) -> None:
    zero_bytes(row_of(gradient, first), (gradient.key_count - first) * gradient.width * ITEM_BYTES)


def _credit_unknown(lookup: LookupState) -> None:
    """Moves the gradients of the keys without a row to the unknown key. They keep their counts, for admission."""
    gradient, request, place = lookup.gradient, lookup.request, lookup.unknown_place
    total, n, counts, carried = row_of(gradient, place), gradient.width, gradient.counts, 0
    if counts[place] == 0:
        zero_bytes(total, n * ITEM_BYTES)
    for i in range(gradient.key_count):
        if (
            i != place
            and request.sources[i] == request.sources[place]
            and not is_padding(lookup.table, request, i)
        ):
            add_to(total, row_of(gradient, i), n)
            zero_bytes(row_of(gradient, i), n * ITEM_BYTES)
            counts[place] += counts[i]
            carried = carry(carried, i, total, n)
    finish(carried)
    if counts[place] == 0:  # Nothing used it, so it is the last, and must take no step.
        gradient.key_count -= 1


@Linked
def end_gradient(lookup: LookupState) -> None:
    gradient, tags = lookup.gradient, lookup.gradient.tags
    padding = padding_place(lookup, gradient)
    if padding >= 0:  # The last key takes its place. Weight decay must not reach that row either.
        last = gradient.key_count = gradient.key_count - 1
        tags[padding] = tags[last]
        if padding != last:
            copy_bytes(row_of(gradient, padding), row_of(gradient, last), gradient.width * ITEM_BYTES)
    if lookup.unknown_place >= 0:
        _credit_unknown(lookup)
    counts, mask, flag = gradient.counts, lookup.count_mask, lookup.count_flag
    for i in range(gradient.key_count):
        counts[i] = counts[i] & mask | flag
    complete(gradient)


def deliver(lookup: LookupState) -> None:
    gradient, lookup.gradient = lookup.gradient, SparseGradient.at(0)
    if gradient and gradient.key_count:
        add_sparse_gradient(lookup.cell, gradient)
    else:
        free(gradient)


def release_rows(lookup: LookupState) -> None:
    free(lookup.request)
    free(lookup.copies)
    lookup.request, lookup.copies, lookup.is_supplied = DistinctKeys.at(0), 0, 0
