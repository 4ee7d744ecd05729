"""A table's part in an optimizer step. All that can fail is done first, so a step is whole or has not happened.

The request has no key twice, and has counts. Between `begin_update` and `end_update`, a rule changes the rows in
their slots. A key without a row has a negative slot.
"""

from ag.native.jit import Linked
from ag.native.jit.intrinsics import Words, call, words
from ag.native.threads.spin_rwlock import is_writer, lock, unlock
from storage.format.layout import DELETED, MAX_COUNT
from storage.rows.descriptors import (
    ABSENT,
    ADMISSION,
    ADMIT_AFTER,
    CACHE,
    CHANGES,
    KEY_COUNT,
    KEY_COUNTS,
    KEY_SLOTS,
    KEY_SOURCES,
    KEY_SPANS,
    KEY_TAGS,
    LAYOUT,
    LOCK,
    NEEDS_ROOM,
    RECORD_BYTES,
    ROOM,
    ROW_KEYSPACE,
    SIGHTINGS,
    SKIPPED,
    SLOTS_EPOCH,
    TEXT_ROOM,
    TEXT_USED,
    TOTAL,
    UPDATES,
    USAGE,
    USED,
    WRITABLE,
)
from storage.rows.lookups import claim
from storage.rows.reading import initialize, is_padding, is_usable
from storage.rows.slots import column_at, counted, record_of, renew


@Linked
def begin_update(table: Words, request: Words, layout: int) -> int:
    """Locks the table, if it has this `layout`, and brings the rows into its cache. Returns 0 or why it cannot.

    Nothing changes that a lookup or a commit could show. `end_update` must follow in any case.
    """
    if not table[WRITABLE]:
        return NEEDS_ROOM
    lock(words(table[LOCK]), 1)
    if not (table[WRITABLE] and table[LAYOUT] == layout and is_usable(table, request)):
        return NEEDS_ROOM
    status = claim(words(table[ROW_KEYSPACE]), request, 0)
    return call(table[ADMISSION], table, request, 0) if table[ADMISSION] and not status else status


def column_of(table: Words, column: int) -> int:
    """The address of a column of slot 0. Column 0 is the values."""
    return column_at(words(words(table[ROW_KEYSPACE])[CACHE]), 0, column)


def slot_bytes(table: Words) -> int:
    """The distance from one slot to the next."""
    return words(words(table[ROW_KEYSPACE])[CACHE])[RECORD_BYTES]


@Linked
def end_update(table: Words, request: Words, applied: int) -> None:
    """If the rule was `applied`, counts the step and the keys, and admits those that are due. It cannot fail."""
    if not is_writer(words(table[LOCK])):
        return
    if applied:
        table[UPDATES] += 1
        table[CHANGES] += 1
        cache, slots = words(words(table[ROW_KEYSPACE])[CACHE]), words(request[KEY_SLOTS])
        for i in range(request[KEY_COUNT]):
            if slots[i] >= 0:
                record = record_of(cache, slots[i])
                record[USAGE] = counted(record[USAGE], words(request[KEY_COUNTS])[i], table[UPDATES])
        if table[ADMISSION]:
            call(table[ADMISSION], table, request, 1)
    unlock(words(table[LOCK]))


def _plan_admission(table: Words, request: Words) -> int:
    """Gives the keys without a row slots among the sightings, in place of their sources."""
    slots, sighted, epoch = request[KEY_SLOTS], words(request[KEY_SOURCES]), request[SLOTS_EPOCH]
    missing = text = 0
    for i in range(request[KEY_COUNT]):
        sighted[i] = SKIPPED
        if words(slots)[i] == ABSENT and not is_padding(table, request, i):
            sighted[i], missing = ABSENT, missing + 1
            text += words(request[KEY_SPANS])[2 * i + 1] if request[KEY_SPANS] else 0
    cache = words(words(table[ROW_KEYSPACE])[CACHE])
    if cache[USED] + missing > cache[ROOM] or cache[TEXT_USED] + text > cache[TEXT_ROOM]:
        return NEEDS_ROOM
    request[KEY_SLOTS] = request[KEY_SOURCES]
    status = claim(words(table[SIGHTINGS]), request, 1)
    request[KEY_SLOTS], request[SLOTS_EPOCH] = slots, epoch
    return status


@Linked
def admit(table: Words, request: Words, now: int) -> int:
    """Prepares, or `now` counts the sightings of keys without a row, and gives rows to those that have enough."""
    if not now:
        return _plan_admission(table, request)
    keyspace, sightings = words(table[ROW_KEYSPACE]), words(table[SIGHTINGS])
    slots, sighted, counts = (
        words(request[KEY_SLOTS]),
        words(request[KEY_SOURCES]),
        words(request[KEY_COUNTS]),
    )
    for i in range(request[KEY_COUNT]):
        slots[i] = SKIPPED
        if sighted[i] >= 0:
            renew(sightings, sighted[i], 0)
            seen = record_of(words(sightings[CACHE]), sighted[i])
            seen[USAGE] = counted(seen[USAGE], counts[i], table[UPDATES])
            counts[i] = seen[USAGE] & MAX_COUNT
            if counts[i] >= table[ADMIT_AFTER]:
                slots[i], seen[USAGE] = ABSENT, DELETED
                sightings[TOTAL] -= 1
    claim(keyspace, request, 1)  # There is room, and the same search has just succeeded.
    for i in range(request[KEY_COUNT]):
        if slots[i] >= 0:
            initialize(table, words(request[KEY_TAGS])[i], renew(keyspace, slots[i], 0))
            record_of(words(keyspace[CACHE]), slots[i])[USAGE] = counted(0, counts[i], table[UPDATES])
    return 0
