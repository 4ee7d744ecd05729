"""Calls a table's kernels from Python, and takes the slow path when one stops. Reading takes no lock of the store."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.native.memory import address, copy_from
from ag.sparse.requests import ABSENT, RequestHeader
from storage.engine.open_table import OpenTable
from storage.engine.room import demand_of, make_room
from storage.format.keys import HashedKeys, KeyList, pack
from storage.format.values import read_type
from storage.rows import reading
from storage.rows.descriptors import NEEDS_ROOM, NO_SEARCH, NOT_READY, new_request

_NO_COLUMN = np.empty((0, 0))


def slow_path(table: OpenTable, status: int, request: RequestHeader) -> None:
    """Removes the cause of a kernel's status, or raises it. `request` may be a copy."""
    table.session.reconnect()
    table.check_open()
    if status == NEEDS_ROOM:
        table.session.check_writable(
            f"create rows in {table.what} (to read unknown keys as zeros, use a graph with training=False)"
        )
        make_room([demand_of(table, request)])
    elif status == NO_SEARCH:
        for keyspace in table.keyspaces.values():
            keyspace.load_search()
    else:
        with table.session.view_lock.shared, table.descriptor.lock:
            table.check_open()
            if status == NOT_READY:
                _publish(table, request)
            else:
                _resolve_fault(table, status, request)


def _publish(table: OpenTable, request: RequestHeader) -> None:
    if request.key_count:
        table.check_type(bool(request.spans))
    table.publish()


def _resolve_fault(table: OpenTable, fault: int, request: RequestHeader) -> None:
    """If the table has moved to another commit meanwhile, the keyspace is gone and there is nothing to load."""
    for keyspace in table.keyspaces.values():
        if keyspace.address == request.fault_keyspace:
            keyspace.slow_path(fault, request)


def _run(table: OpenTable, kernel: Callable[..., int], request: np.ndarray, *arguments: Any) -> None:
    while status := kernel(table.descriptor.address, request, *arguments):
        slow_path(table, status, RequestHeader.of(request))


def read_into(
    table: OpenTable, keys: HashedKeys, out: np.ndarray, part: str = "rows", column: int = 0
) -> np.ndarray:
    """Fills (n, width) with a column, with zeros for absent keys. Gives the (n,) mask of those present."""
    present = np.empty(len(keys.tags), np.bool_)
    size = out.shape[1] * out.itemsize
    _run(table, reading.read.call, new_request(keys), part != "rows", column, address(out), size, present)
    return present


def read(table: OpenTable, keys: HashedKeys, part: str = "rows") -> tuple[np.ndarray, np.ndarray]:
    """The values in a fresh array, and which keys are present."""
    shape = len(keys.tags), table.settings.dim if part == "rows" else 0
    out = np.empty(shape, read_type(table.settings.dtype))
    return out, read_into(table, keys, out, part)


def contains(table: OpenTable, keys: HashedKeys) -> np.ndarray:
    return read_into(table, keys, _NO_COLUMN)


def locate(table: OpenTable, keys: HashedKeys) -> tuple[np.ndarray, np.ndarray]:
    """The address of each key's values, or 0, and its slot as in a `Request`. They hold while the table is settled."""
    count = len(keys.tags)
    request = new_request(keys, slots := np.empty(count, np.int64))
    _run(table, reading.read.call, request, False, 0, 0, 0, np.empty(count, np.bool_))
    return copy_from(RequestHeader.of(request).sources, 8 * count).view(np.int64), slots


def delete(table: OpenTable, keys: HashedKeys) -> int:
    """Also forgets the keys that await admission. Gives the number of rows."""
    with table.session.lock().exclusive:
        table.check_store_writable()
        table.descriptor.close_for_changes()
        # The file may have a key that has no row, as after pruning.
        table.session.has_deleted |= len(keys.tags) > 0
        before, rows = table.count, table.keyspaces.get("rows")
        for part in table.keyspaces:
            if len(found := np.flatnonzero(read_into(table, keys, _NO_COLUMN, part))):
                if part == "sightings" and rows is not None and rows.log is not None:
                    table.session.writer.wait()  # It adds to the log too.
                    rows.log.add(keys.take(found))  # A copy may have counted them as well.
                for keyspace, _, slots in table.claim_in_pieces(keys.take(found), part):
                    keyspace.discard(slots)
        return before - table.count


def prefetch(table: OpenTable, keys: KeyList) -> None:
    """Returns at once. The keys must not be changed afterwards."""
    table.check_open()
    table.session.prefetcher.submit(functools.partial(_read_ahead, table, keys, reading.read_ahead.call))


def _read_ahead(table: OpenTable, keys: KeyList, kernel: Callable[..., int]) -> None:
    packed, slots = pack(keys), np.full(len(keys), ABSENT, np.int64)
    _run(table, kernel, new_request(packed, slots), not (table.session.readonly or table.frozen))
