"""The forward and backward kernels of lookups: rows as they are, and rows pooled in bags.

Rows have `n` floats, and in `out` and `d_out` they are `stride` floats apart.
"""

from math import inf

from ag.backend import (
    ITEM_BYTES,
    NO_MEMORY,
    SHORT,
    Pointer,
    Words,
    add_four_rows,
    add_row,
    carry,
    copy_row,
    dot,
    fill,
    finish,
    is_due,
    pointer,
    prefetch,
    real,
    row_of,
    start_or_add_row,
)
from nn.sparse.state import (
    BAD_OFFSETS,
    BAD_WEIGHTS,
    LookupState,
    begin_gradient,
    clear_rows,
    close_rows,
    end_gradient,
    open_rows,
    padding_place,
)

_AHEAD = 16  # Within a joined value, rows lie too far apart for the processor to read ahead by itself.


def _found(lookup: LookupState) -> tuple[Words, Words]:
    """Key i has its row at `sources[places[i]]`, or 0 there if it has none."""
    request = lookup.request
    return request.sources, request.places


def fetch_ahead(source: int, size: int) -> None:
    """The search has asked for the rows already, but a processor drops such requests when it has too many."""
    for line in range(0, min(size + 56, 512), 64):
        prefetch(source + line)


def rows(out: Pointer, lookup: LookupState, keys: Pointer, count: int, n: int, stride: int) -> int:
    status = open_rows(lookup, keys, count)
    if status:
        return status
    sources, places = _found(lookup)
    for i in range(count):
        prefetch(out + (i + _AHEAD) * stride)
        fetch_ahead(sources[places[min(i + _AHEAD, count - 1)]], n * ITEM_BYTES)
        source = sources[places[i]]
        if source:
            copy_row(out + i * stride, pointer(source, real), n)
        else:
            fill(out + i * stride, 0.0, n)
    return close_rows(lookup)


def _add_term(row: Pointer, is_first: bool, source: int, scale: float, term: Pointer, n: int) -> None:
    """Distinct keys are numbered as they first occur, so a kernel knows a row's first term, and need not clear it."""
    if source:
        start_or_add_row(row, is_first, scale, term, n)
    else:
        fill(row, 0.0, n)


def rows_backward(d_out: Pointer, lookup: LookupState, count: int, n: int, stride: int) -> int:
    sparse = begin_gradient(lookup)
    if not sparse:
        return NO_MEMORY
    (sources, places), counts, carried = _found(lookup), sparse.counts, 0
    gradients, started = row_of(sparse, 0), 0
    for i in range(count):
        prefetch(d_out + (i + _AHEAD) * stride)
        place = places[i]
        _add_term(gradients + place * n, place == started, sources[place], 1.0, d_out + i * stride, n)
        started += place == started
        if is_due(i) and counts[place] > SHORT:
            carried = carry(carried, i, gradients + place * n, n)
    finish(carried)
    end_gradient(lookup)
    return 0


def _bounds(offsets: Pointer, listed: int, length: int, count: int, bag: int) -> tuple[int, int]:
    """Where a bag starts and ends. Without the `listed` offsets, each has `length` keys."""
    if not offsets:
        return bag * length, (bag + 1) * length
    return offsets[bag], offsets[bag + 1] if bag + 1 < listed else count


def _open_bags(lookup: LookupState, keys: Pointer, count: int, offsets: Pointer, listed: int) -> int:
    for bag in range(listed):
        if not (offsets[bag - 1] if bag else 0) <= offsets[bag] <= (count if bag else 0):
            return BAD_OFFSETS
    status = open_rows(lookup, keys, count)
    if status:
        return status
    padding = padding_place(lookup, lookup.request)
    if padding >= 0:
        _found(lookup)[0][padding] = 0
    return 0


def sums(
    out: Pointer, lookup: LookupState, keys: Pointer, keys_nbytes: int, offsets: Pointer, weights: Pointer,
    weights_nbytes: int, bags: int, listed: int, length: int, n: int, stride: int, mean: int,
) -> int:  # fmt: skip
    count = keys_nbytes >> 3
    if weights and weights_nbytes != count * ITEM_BYTES:
        return BAD_WEIGHTS
    status = _open_bags(lookup, keys, count, offsets, listed)
    if status:
        return status
    sources, places = _found(lookup)
    for bag in range(bags):
        total, present, carried = out + bag * stride, 0, 0
        fill(total, 0.0, n)
        start, end = _bounds(offsets, listed, length, count, bag)
        while not weights and start + 4 <= end and present + 4 < SHORT:  # So few terms need no `carry`.
            a, b = pointer(sources[places[start]], real), pointer(sources[places[start + 1]], real)
            c, d = pointer(sources[places[start + 2]], real), pointer(sources[places[start + 3]], real)
            if not (a and b and c and d):
                break
            for i in range(start, start + 4):
                fetch_ahead(sources[places[min(i + _AHEAD, count - 1)]], n * ITEM_BYTES)
            add_four_rows(total, a, b, c, d, n)
            start, present = start + 4, present + 4
        for i in range(start, end):
            fetch_ahead(sources[places[min(i + _AHEAD, count - 1)]], n * ITEM_BYTES)
            source = sources[places[i]]
            if source:
                present += 1
                add_row(total, weights[i] if weights else 1.0, pointer(source, real), n)
                carried = carry(carried, present, total, n)
        finish(carried)
        if mean and present:
            for j in range(n):
                total[j] /= real(present)
    return close_rows(lookup)


def sums_backward(
    d_out: Pointer, lookup: LookupState, keys_nbytes: int, offsets: Pointer, weights: Pointer, d_weights: Pointer,
    bags: int, listed: int, length: int, n: int, stride: int, mean: int,
) -> int:  # fmt: skip
    sparse = begin_gradient(lookup)
    if not sparse:
        return NO_MEMORY
    (sources, places), counts, carried = _found(lookup), sparse.counts, 0
    gradients, started = row_of(sparse, 0), 0
    for bag in range(bags):
        (start, end), present = _bounds(offsets, listed, length, keys_nbytes >> 3, bag), 0
        for i in range(start, end if mean else start):
            present += sources[places[i]] != 0
        share = 1.0 / real(present) if mean else 1.0
        for i in range(start, end):
            place, scale = places[i], weights[i] if weights else share
            _add_term(gradients + place * n, place == started, sources[place], scale, d_out + bag * stride, n)
            started += place == started
            if is_due(i) and counts[place] > SHORT:
                carried = carry(carried, i, gradients + place * n, n)
            if d_weights and sources[place]:
                d_weights[i] += dot(n, d_out + bag * stride, pointer(sources[place], real))
    clear_rows(sparse, started)  # Keys may follow the last bag.
    finish(carried)
    end_gradient(lookup)
    return 0


def maxima(
    out: Pointer, lookup: LookupState, keys: Pointer, keys_nbytes: int, offsets: Pointer,
    bags: int, listed: int, length: int, n: int, stride: int,
) -> int:  # fmt: skip
    status = _open_bags(lookup, keys, keys_nbytes >> 3, offsets, listed)
    if status:
        return status
    sources, places = _found(lookup)
    for bag in range(bags):
        largest, is_empty = out + bag * stride, True
        fill(largest, -inf, n)
        start, end = _bounds(offsets, listed, length, keys_nbytes >> 3, bag)
        for i in range(start, end):
            row = pointer(sources[places[i]], real)
            if row:
                is_empty = False
                for j in range(n):
                    largest[j] = row[j] if (row[j] > largest[j]) | (row[j] != row[j]) else largest[j]
        if is_empty:
            fill(largest, 0.0, n)
    return close_rows(lookup)


def maxima_backward(
    d_out: Pointer,
    lookup: LookupState,
    keys_nbytes: int,
    offsets: Pointer,
    bags: int,
    listed: int,
    length: int,
    n: int,
    stride: int,
) -> int:
    """Each column's gradient goes to the first row that holds its maximum."""
    sparse = begin_gradient(lookup)
    if not sparse:
        return NO_MEMORY
    (sources, places), carried = _found(lookup), 0
    clear_rows(sparse, 0)
    for bag in range(bags):
        start, end = _bounds(offsets, listed, length, keys_nbytes >> 3, bag)
        for j in range(n):
            best = -1
            for i in range(start, end):
                row = pointer(sources[places[i]], real)
                if row and (best < 0 or row[j] > pointer(sources[best], real)[j]):
                    best = places[i]
            if best >= 0:
                row_of(sparse, best)[j] += d_out[bag * stride + j]
                carried = carry(carried, bag, row_of(sparse, best) + j, 1)
    finish(carried)
    end_gradient(lookup)
    return 0
