"""What the tests of the storage engine share."""

import contextlib
import os
import pickle
import signal
import traceback

import numpy as np

from ag.backend import Integers, Native, address, critical
from ag.sparse.requests import Request
from storage import Store
from storage.backend import (
    Column,
    NativeTable,
    access,
    begin_update,
    close_table,
    end_update,
    find_rows,
    new_request,
    pack,
)
from storage.format import layout
from storage.format.blobs import PREVIOUS

COUNTER = (Column("steps", 1, np.int64),)


class Owner:
    """Saves `dump()` unless it is None, and passes what is loaded to `load`."""

    def __init__(self, store, name, dump=lambda: None, load=lambda record: None):
        self._records, self._name, self._dump, self._load = store._session.records, name, dump, load
        self._records.bind(name, self)

    def save(self):
        if (record := self._dump()) is not None:
            self._records.write(self._name, record)

    def prepare_load(self, record):
        return lambda: self._load(record)


def use_small_blocks(monkeypatch, size=1024):
    """Makes a few hundred rows span many segments and index blocks, and leaves a few in a commit's tail."""
    monkeypatch.setattr(layout, "BLOCK_BYTES", size)
    monkeypatch.setattr(layout, "TAIL_BYTES", size // 2)


def make_keys(kind, numbers):
    return np.array(numbers, np.int64) if kind == "int" else [f"key é{number}" for number in numbers]


def rows_for(numbers, dim=4):
    return (np.asarray(numbers)[:, None] * 8 + np.arange(dim)).astype(np.float32)


def add(table, keys, amount=1.0, counts=None):
    """One optimizer step that adds to the rows, and counts their steps in their state."""
    with lent(table, keys, COUNTER, counts) as (slots, values, state):
        slots = slots[slots >= 0]
        values[slots] += amount
        state[0][slots] += 1


@Native
def _begin_update(table: NativeTable, request: Request, layout: int) -> int:
    status = begin_update(table, request, layout)
    if status:
        end_update(table, request, 0)
    return status


@Native
def _end_update(table: NativeTable, request: Request, applied: int) -> None:
    end_update(table, request, applied)


@contextlib.contextmanager
def lent(table, keys, columns, counts=None):
    """The slots, values and state of the keys, as an optimizer's step gets them."""
    rows = table._open_table
    keys = pack(rows.as_keys(keys))
    slots, counts = (
        np.full(len(keys.tags), -1),
        np.array(np.ones(len(keys.tags)) if counts is None else counts, int),
    )
    request, at, end = new_request(keys, slots), rows.descriptor.address, _end_update.call
    Request.of(request).counts = address(counts)
    layout, numbers = rows.lend(len(keys.spans) > 0, columns, rows.rule)
    with critical:
        while status := _begin_update.call(at, address(request), layout):
            access.slow_path(rows, status, Request.of(request))
        applied, arrays = False, rows.keyspaces["rows"].cache.arrays
        try:
            yield slots, arrays[0], [arrays[k] for k in numbers]
            applied = True
        finally:
            end(at, address(request), applied)


@Native
def _create(table: NativeTable, request: Integers) -> int:
    return find_rows(table, Request.of(request), 1) or close_table(table)


def fetch(table, keys, create):
    """The rows and which of them are present, as a lookup in a graph sees them."""
    rows = table._open_table
    packed = pack(rows.as_keys(keys))
    if create and not (present := access.contains(rows, packed)).all():
        missing = packed.take(np.flatnonzero(~present))
        access._run(rows, _create.call, new_request(missing))
    return access.read(rows, packed)


def read_state(table, keys):
    """Each state column, (n, width). A row that is absent or has no state yet shows the fill."""
    rows, state = table._open_table, {}
    keys = pack(rows.as_keys(keys))
    with rows.session.lock().shared:
        for k, column in enumerate(
            rows.keyspaces["rows"].row_format.columns[1:] if rows.keyspaces else (), 1
        ):
            out = state[column.name] = np.empty((len(keys.tags), column.width), column.dtype)
            out[~access.read_into(rows, keys, out, column=k)] = column.fill
    return state


def contents(table):
    pairs = [
        pair for keys, rows in table.batches() for pair in zip(np.asarray(keys, object), rows, strict=True)
    ]
    found = {key: row.tolist() for key, row in pairs}
    assert len(found) == len(pairs) == len(table)
    return found


def blob_count(store):
    return store._session.environment._handle.stat()["entries"]


def assert_no_blob_is_leaked(store):
    """After a commit and one more transaction, LMDB holds the manifests and exactly the blobs that they lead to."""
    session = store._session
    with session.blobs.transaction(0):
        pass
    named, previous = blobs_named_by(store), session.view.manifest(PREVIOUS)
    for tag in store.tags():
        with Store(store.path, readonly=True, at=tag) as tagged:
            named |= blobs_named_by(tagged)
    stored, retired = set(session.blobs.stored()), session.blobs.retired()
    # A tag keeps all that is older than itself and was in use later, which a rollback may have made more than it needs.
    pins = [*session.environment.pinned_ids(), previous["next_blob"] if previous else 0]
    pins += [tag["next_blob"] for tag in session.manifest.get("tags", {}).values()]
    kept = {
        blob for until, blobs in retired.items() for blob in blobs if any(blob < pin <= until for pin in pins)
    }
    assert named <= stored <= named | kept
    assert blob_count(store) == len(stored) + len(retired) + 1 + len(store.tags()) + bool(previous)


def blobs_named_by(store):
    manifest = store._session.manifest
    lists = [*manifest["tables"].values(), *manifest["records"].values()]
    lists += [store.table(name)._open_table.blob_ids() for name in store.tables()]
    return set().union(*lists, *(page[-1] for page in manifest.get("history", ())))


def load_kernels(folder):
    """Runs every kernel once, so that a forked child does not have to load or compile it."""
    with Store(folder / "kernels", cache_bytes=4096) as store:
        table = store.table("t", 4)
        fetch(table, make_keys("str", range(200)), True)
        store.commit()


def start_child(function):
    """Runs a function in a forked process. Gives its id, and a function that waits for its result."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(300)
            try:
                outcome = (True, function())
            except BaseException:
                outcome = (False, traceback.format_exc())
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writing)

    def wait():
        with os.fdopen(reading, "rb") as pipe:
            data = pipe.read()
        status = os.waitpid(pid, 0)[1]
        if not data:
            return os.waitstatus_to_exitcode(status)
        succeeded, result = pickle.loads(data)
        assert succeeded, result
        return result

    return pid, wait


def in_child(function):
    return start_child(function)[1]()
