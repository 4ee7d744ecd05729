"""What the tests of the storage engine share."""

import contextlib
import os
import pickle
import signal
import traceback

import numpy as np

from storage import Store
from storage.backend import Column, Update, prepare, records_of, rows_of
from storage.format import layout

COUNTER = (Column("steps", 1, np.int64),)


class Owner:
    """Saves `dump()` unless it is None, and passes what is loaded to `load`."""

    def __init__(self, store, name, dump=lambda: None, load=lambda record: None):
        self._records, self._name, self._dump, self._load = records_of(store), name, dump, load
        self._records.bind(name, self)

    def save(self):
        if (record := self._dump()) is not None:
            self._records.write(self._name, record)

    def prepare_load(self, record):
        return lambda: self._load(record)


def use_small_blocks(monkeypatch, size=1024):
    """Makes a few hundred rows span many segments and index blocks."""
    monkeypatch.setattr(layout, "BLOCK_BYTES", size)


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


@contextlib.contextmanager
def lent(table, keys, columns, counts=None):
    """The slots, values and state of the keys, as an optimizer's step gets them."""
    rows = rows_of(table)
    keys = rows.as_keys(keys)
    update = Update(
        rows, keys, np.ones(len(keys), np.int64) if counts is None else counts, columns, rows.rule
    )
    with rows.session.lock().exclusive:
        prepare([update])
        yield update.slots, update.values, update.state
        update.finish()


def contents(table):
    pairs = [
        pair for keys, rows in table.batches() for pair in zip(np.asarray(keys, object), rows, strict=True)
    ]
    found = {key: row.tolist() for key, row in pairs}
    assert len(found) == len(pairs) == len(table)
    return found


def blob_count(store):
    return store._session.view.environment._handle.stat()["entries"]


def assert_no_blob_is_leaked(store):
    """After a commit, LMDB holds the manifest and exactly the blobs that it leads to."""
    session = store._session
    named = [
        blob for part in ("tables", "records") for ids in session.manifest[part].values() for blob in ids
    ]
    named += [blob for name in store.tables() for blob in rows_of(store.table(name)).blob_ids()]
    named += session.manifest["retained"]
    assert blob_count(store) == len(named) + 1 + store._session.records.keep_previous


def load_kernels(folder):
    """Runs every kernel once, so that a forked child does not have to load or compile it."""
    with Store(folder / "kernels", cache_bytes=4096) as store:
        table = store.table("t", 4)
        rows_of(table).fetch(make_keys("str", range(200)), True)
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
