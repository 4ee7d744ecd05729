"""Calls a table's kernels from Python, and repairs what has stopped one. Reading takes no lock of the store."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.native.memory import address
from storage.engine.room import demand_of, make_room
from storage.engine.table_rows import Rows
from storage.format.keys import HashedKeys, KeyList, pack
from storage.rows import reading
from storage.rows.descriptors import (
    ABSENT,
    FAULT_KEYSPACE,
    KEY_COUNT,
    KEY_SPANS,
    NEEDS_ROOM,
    NOT_READY,
    ROW_KEYSPACE,
    SIGHTINGS,
    new_request,
)


def repair(rows: Rows, status: int, request: Sequence[int] | np.ndarray, at: int) -> None:
    """Removes the cause of a kernel's status, or raises it. `request` has the first words of the one at `at`."""
    rows.session.reconnect()
    rows.check_open()
    if status == NEEDS_ROOM:
        rows.session.check_writable(
            f"create rows in {rows.what} (to read unknown keys as zeros, use a graph with training=False)"
        )
        return make_room([demand_of(rows, at)])
    with rows.session.view_lock.shared, rows.descriptor.lock:
        rows.check_open()
        if status == NOT_READY:
            if request[KEY_COUNT]:
                rows.check_type(bool(request[KEY_SPANS]))
            rows.publish()
        for keyspace in rows.keyspaces.values():
            if status != NOT_READY and keyspace.address == request[FAULT_KEYSPACE]:
                keyspace.repair(status, request)


def _run(rows: Rows, kernel: Callable[..., int], request: np.ndarray, *arguments: Any) -> None:
    while status := kernel(rows.descriptor.address, request, *arguments):
        repair(rows, status, request, address(request))


def read(rows: Rows, keys: HashedKeys, part: str = "rows") -> tuple[np.ndarray, np.ndarray]:
    """A fresh (n, dim) array, with zeros for absent keys, and the (n,) mask of those present."""
    settings = rows.settings
    width, dtype = (
        settings.dim if part == "rows" else 0,
        "float64" if settings.dtype == "float64" else "float32",
    )
    out, present = np.empty((len(keys.tags), width), dtype), np.empty(len(keys.tags), np.bool_)
    field = ROW_KEYSPACE if part == "rows" else SIGHTINGS
    _run(rows, reading.read.call, new_request(keys), field, 0, address(out), width * out.itemsize, present)
    return out, present


def contains(rows: Rows, keys: HashedKeys) -> np.ndarray:
    present = np.empty(len(keys.tags), np.bool_)
    _run(rows, reading.read.call, new_request(keys), ROW_KEYSPACE, 0, 0, 0, present)
    return present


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


def read_state(rows: Rows, keys: KeyList) -> dict[str, np.ndarray]:
    """Each state column, (n, width). A row that is absent or has no state yet shows the fill."""
    packed, present, state = pack(keys), np.empty(len(keys), np.bool_), {}
    with rows.session.lock().shared:  # The columns stay as they are.
        rows.check_open()
        for k, column in enumerate(rows.keyspaces["rows"].row_format.columns if rows.keyspaces else ()):
            if k:
                out = state[column.name] = np.empty((len(keys), column.width), column.dtype)
                size = column.width * out.itemsize
                _run(
                    rows, reading.read.call, new_request(packed), ROW_KEYSPACE, k, address(out), size, present
                )
                out[~present] = column.fill
    return state


def prefetch(rows: Rows, keys: KeyList) -> None:
    """Returns at once. The keys must not be changed afterwards."""
    rows.check_open()
    rows.session.prefetcher.submit(functools.partial(_read_ahead, rows, keys, reading.read_ahead.call))


def _read_ahead(rows: Rows, keys: KeyList, kernel: Callable[..., int]) -> None:
    packed, slots = pack(keys), np.full(len(keys), ABSENT, np.int64)
    _run(rows, kernel, new_request(packed, slots), not (rows.session.readonly or rows.frozen))
