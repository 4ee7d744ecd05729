"""Calls a table's kernels from Python, and takes the slow path when one stops. Reading takes no lock of the store."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.native.memory import address
from storage.engine.room import demand_of, make_room
from storage.engine.table_rows import Rows
from storage.format.keys import HashedKeys, KeyList, pack
from storage.format.values import read_type
from storage.rows import reading
from storage.rows.descriptors import (
    ABSENT,
    NEEDS_ROOM,
    NO_SEARCH,
    NOT_READY,
    RequestHeader,
    new_request,
)

_NO_COLUMN = np.empty((0, 0))


def slow_path(rows: Rows, status: int, request: RequestHeader) -> None:
    """Removes the cause of a kernel's status, or raises it. `request` may be a copy."""
    rows.session.reconnect()
    rows.check_open()
    if status == NEEDS_ROOM:
        rows.session.check_writable(
            f"create rows in {rows.what} (to read unknown keys as zeros, use a graph with training=False)"
        )
        make_room([demand_of(rows, request)])
    elif status == NO_SEARCH:
        for keyspace in rows.keyspaces.values():
            keyspace.load_search()
    else:
        with rows.session.view_lock.shared, rows.descriptor.lock:
            rows.check_open()
            if status == NOT_READY:
                _publish(rows, request)
            else:
                _resolve_fault(rows, status, request)


def _publish(rows: Rows, request: RequestHeader) -> None:
    if request.key_count:
        rows.check_type(bool(request.spans))
    rows.publish()


def _resolve_fault(rows: Rows, fault: int, request: RequestHeader) -> None:
    """If the table has moved to another commit meanwhile, the keyspace is gone and there is nothing to load."""
    for keyspace in rows.keyspaces.values():
        if keyspace.address == request.fault_keyspace:
            keyspace.slow_path(fault, request)


def _run(rows: Rows, kernel: Callable[..., int], request: np.ndarray, *arguments: Any) -> None:
    while status := kernel(rows.descriptor.address, request, *arguments):
        slow_path(rows, status, RequestHeader.of(request))


def read_into(
    rows: Rows, keys: HashedKeys, out: np.ndarray, part: str = "rows", column: int = 0
) -> np.ndarray:
    """Fills (n, width) with a column, with zeros for absent keys. Gives the (n,) mask of those present."""
    present = np.empty(len(keys.tags), np.bool_)
    size = out.shape[1] * out.itemsize
    _run(rows, reading.read.call, new_request(keys), part != "rows", column, address(out), size, present)
    return present


def read(rows: Rows, keys: HashedKeys, part: str = "rows") -> tuple[np.ndarray, np.ndarray]:
    """The values in a fresh array, and which keys are present."""
    shape = len(keys.tags), rows.settings.dim if part == "rows" else 0
    out = np.empty(shape, read_type(rows.settings.dtype))
    return out, read_into(rows, keys, out, part)


def contains(rows: Rows, keys: HashedKeys) -> np.ndarray:
    return read_into(rows, keys, _NO_COLUMN)


def delete(rows: Rows, keys: HashedKeys) -> int:
    with rows.session.lock().exclusive:
        rows.check_store_writable()
        rows.descriptor.close_for_changes()
        before = rows.count
        if len(found := np.flatnonzero(contains(rows, keys))):
            for keyspace, _, slots in rows.claim_in_pieces(keys.take(found)):
                keyspace.discard(slots)
        return before - rows.count


def fetch(rows: Rows, keys: KeyList, create: bool) -> tuple[np.ndarray, np.ndarray]:
    """Like `read`. With `create`, unknown keys get rows as they do in a training graph."""
    packed = pack(keys)
    values, present = read(rows, packed)
    if create and np.count_nonzero(present) < len(present):
        missing = np.flatnonzero(~present)
        packed = packed.take(missing)
        _run(rows, reading.create.call, new_request(packed))
        values[missing], present[missing] = read(rows, packed)
    return values, present


def prefetch(rows: Rows, keys: KeyList) -> None:
    """Returns at once. The keys must not be changed afterwards."""
    rows.check_open()
    rows.session.prefetcher.submit(functools.partial(_read_ahead, rows, keys, reading.read_ahead.call))


def _read_ahead(rows: Rows, keys: KeyList, kernel: Callable[..., int]) -> None:
    packed, slots = pack(keys), np.full(len(keys), ABSENT, np.int64)
    _run(rows, kernel, new_request(packed, slots), not (rows.session.readonly or rows.frozen))
