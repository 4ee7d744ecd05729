"""A table's part in an optimizer step. All that can fail is done first, so a step is whole or has not happened.

The request has no key twice, and has counts. Between `begin_update` and `end_update`, a rule changes the rows in
their slots. A key without a row has a negative slot.
"""

from ag.native.jit import Linked
from ag.native.jit.intrinsics import call
from ag.native.threads.spin_rwlock import is_writer, lock, unlock
from ag.sparse.requests import ABSENT, SKIPPED, Request
from storage.format.layout import DELETED, MAX_COUNT
from storage.rows.descriptors import NEEDS_ROOM, NativeTable
from storage.rows.lookups import claim
from storage.rows.reading import initialize, is_padding, is_usable
from storage.rows.slots import column_at, counted, header_of, renew


@Linked
def begin_update(table: NativeTable, request: Request, layout: int) -> int:
    """Locks the table, if it has this `layout`, and brings the rows into its cache. Returns 0 or why it cannot.

    Nothing changes that a lookup or a commit could show. `end_update` must follow in any case.
    """
    if not table.writable:
        return NEEDS_ROOM
    lock(table.lock, 1)
    if not (table.writable and table.layout == layout and is_usable(table, request)):
        return NEEDS_ROOM
    status = claim(table.rows, request, 0)
    return call(table.admission, table, request, 0) if table.admission and not status else status


def column_of(table: NativeTable, column: int) -> int:
    """The address of a column of slot 0. Column 0 is the values."""
    return column_at(table.rows.cache, 0, column)


def slot_bytes(table: NativeTable) -> int:
    """The distance from one slot to the next."""
    return table.rows.cache.slot_bytes


@Linked
def end_update(table: NativeTable, request: Request, applied: int) -> None:
    """If the rule was `applied`, counts the step and the keys, and admits those that are due. It cannot fail."""
    if not is_writer(table.lock):
        return
    if applied:
        table.updates += 1
        table.changes += 1
        cache, slots = table.rows.cache, request.slots
        for i in range(request.key_count):
            if slots[i] >= 0:
                header = header_of(cache, slots[i])
                header.usage = counted(header.usage, request.counts[i], table.updates)
        if table.admission:
            call(table.admission, table, request, 1)
    unlock(table.lock)


def _plan_admission(table: NativeTable, request: Request) -> int:
    """Gives the keys without a row slots among the sightings, in place of their sources."""
    slots, sighted, epoch = request.slots, request.sources, request.epoch
    missing = text = 0
    for i in range(request.key_count):
        sighted[i] = SKIPPED
        if slots[i] == ABSENT and request.counts[i] and not is_padding(table, request, i):
            sighted[i], missing = ABSENT, missing + 1
            text += request.spans[i].length if request.spans else 0
    cache = table.rows.cache
    if cache.used + missing > cache.room or cache.text_used + text > cache.text_room:
        return NEEDS_ROOM
    request.slots = request.sources
    status = claim(table.sightings, request, 1)
    request.slots, request.epoch = slots, epoch
    return status


@Linked
def admit(table: NativeTable, request: Request, now: int) -> int:
    """Prepares, or `now` counts the sightings of keys without a row, and gives rows to those that have enough."""
    if not now:
        return _plan_admission(table, request)
    keyspace, sightings = table.rows, table.sightings
    slots, sighted, counts = request.slots, request.sources, request.counts
    for i in range(request.key_count):
        slots[i] = SKIPPED
        if sighted[i] >= 0:
            renew(sightings, sighted[i], 0)
            seen = header_of(sightings.cache, sighted[i])
            seen.usage = counted(seen.usage, counts[i], table.updates)
            counts[i] = seen.usage & MAX_COUNT
            if counts[i] >= table.admit_after:
                slots[i], seen.usage = ABSENT, DELETED
                sightings.live_rows -= 1
    claim(keyspace, request, 1)  # There is room, and the same search has just succeeded.
    for i in range(request.key_count):
        if slots[i] >= 0:
            initialize(table, request.tags[i], renew(keyspace, slots[i], 0))
            header_of(keyspace.cache, slots[i]).usage = counted(0, counts[i], table.updates)
    return 0
