"""While the cache is being written, rows are read and changed as usual, and a write that fails loses nothing."""

import contextlib
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from storage import Store
from storage.backend import importing
from storage.file.environment import Environment
from tests.storage.helpers import (
    add,
    assert_no_blob_is_leaked,
    contents,
    in_child,
    make_keys,
    read_state,
    use_small_blocks,
)

CACHE = 40_000


class Disk:
    """Stands between a store and its transactions. Each can be made to wait at its end, or to fail."""

    def __init__(self, monkeypatch):
        self.is_full = self.is_slow = False
        self.reached, self.allowed = threading.Semaphore(0), threading.Semaphore(0)
        writing = Environment.writing

        @contextlib.contextmanager
        def controlled(environment, size):
            with writing(environment, size) as transaction:
                yield transaction
                if self.is_full:
                    raise OSError(errno.ENOSPC, "No space left on device")
                if self.is_slow:
                    self.reached.release()
                    assert self.allowed.acquire(timeout=120)

        monkeypatch.setattr(Environment, "writing", controlled)

    def speed_up(self):
        self.is_slow = False
        self.allowed.release()


@pytest.fixture
def disk(monkeypatch):
    use_small_blocks(monkeypatch)
    return Disk(monkeypatch)


class Counters:
    """A table in which each step adds 1 to some rows, and an array that does the same."""

    def __init__(self, store, kind, count=600):
        self.table, self.kind, self.expected = store.table("t", 4), kind, np.zeros(count)
        self.table.put(make_keys(kind, range(count)), np.zeros((count, 4)))
        store.commit()

    def step(self, numbers):
        add(self.table, make_keys(self.kind, numbers))
        self.expected[list(numbers)] += 1

    def fill_the_cache(self, rng):
        budget = self.table.store._session.budget
        before = budget.flushes
        while budget.flushes == before:
            self.step(rng.choice(len(self.expected), 10, replace=False))

    def check(self):
        keys = make_keys(self.kind, range(len(self.expected)))
        assert self.table.get(keys)[:, 0].tolist() == self.expected.tolist()
        assert read_state(self.table, keys)["steps"].ravel().tolist() == self.expected.tolist()
        assert self.table.store._session.budget.used <= CACHE


@pytest.mark.parametrize("kind", ["int", "str"])
def test_steps_and_lookups_go_on_during_every_write_of_a_flush(tmp_path, disk, rng, kind):
    with Store(tmp_path, cache_bytes=CACHE) as store:
        counters, writer, pauses = Counters(store, kind), store._session.writer, []
        counters.step([0])
        for _ in range(25):
            disk.is_slow = True
            counters.fill_the_cache(rng)
            pauses.append(0)
            while writer._thread.is_alive():
                if disk.reached.acquire(timeout=0.001):
                    if pauses[-1] < 3:  # These fit beside the frozen rows, and take some of those over.
                        counters.step(rng.choice(600, 25, replace=False))
                    counters.check()
                    pauses[-1] += 1
                    disk.allowed.release()
            counters.check()
        disk.is_slow = False
        assert min(pauses) == 1 and max(pauses) > 1  # The further ones were compactions.
        store.commit()
        counters.check()
        assert store.verify()["rows"] == 600
        assert_no_blob_is_leaked(store)


def test_lookups_go_on_during_a_commit(tmp_path, disk):
    with Store(tmp_path) as store, ThreadPoolExecutor(1) as pool:
        table = store.table("t", 1)
        table.put(range(500), np.arange(500)[:, None])
        disk.is_slow = True
        committing = pool.submit(store.commit)
        for _ in ("the rows", "the manifest"):
            assert disk.reached.acquire(timeout=120)
            assert table.get(range(500)).ravel().tolist() == list(range(500))
            assert len(table) == 500 and 7 in table and not committing.done()
            disk.allowed.release()
        disk.speed_up()


@pytest.mark.parametrize("then", ["step", "commit"])
def test_a_failed_write_reaches_the_caller_and_loses_nothing(tmp_path, disk, rng, then):
    with Store(tmp_path, cache_bytes=CACHE) as store:
        counters = Counters(store, "str")
        counters.step([0])
        disk.is_full = True
        counters.fill_the_cache(rng)
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                counters.fill_the_cache(rng) if then == "step" else store.commit()
            counters.check()
            assert sorted(row[0] for row in contents(counters.table).values()) == sorted(counters.expected)
        disk.is_full = False
        store.commit()
        assert_no_blob_is_leaked(store)
    with Store(tmp_path, readonly=True) as store:
        counters.table = store.table("t")
        counters.check()


def test_a_failed_write_does_not_fail_a_later_commit(tmp_path, disk, rng):
    with Store(tmp_path, cache_bytes=CACHE) as store:
        counters = Counters(store, "int")
        counters.step([0])
        disk.is_full = True
        counters.fill_the_cache(rng)
        store._session.writer.wait()
        disk.is_full = False
    with Store(tmp_path, readonly=True) as store:
        counters.table = store.table("t")
        counters.check()


@pytest.mark.parametrize("action", ["discard", "delete", "fork", "drop"])
def test_a_store_can_be_left_while_it_writes(tmp_path, disk, rng, action):
    store = Store(tmp_path, cache_bytes=CACHE)
    counters = Counters(store, "int")
    counters.step([0])
    disk.is_slow = True
    counters.fill_the_cache(rng)
    assert disk.reached.acquire(timeout=120)
    threading.Timer(0.05, disk.speed_up).start()
    if action == "delete":
        store.delete_table("t")
        store.commit()
        assert_no_blob_is_leaked(store)
    elif action == "fork":
        assert in_child(lambda table=counters.table: table.get(range(600)).sum()) == 0
    if action != "drop":
        store.__exit__(KeyError, None, None)
    del store, counters
    with Store(tmp_path) as store:
        if action == "delete":
            assert store.tables() == []
        else:
            assert store.table("t").get(range(600)).any() == (action == "drop")


def test_compacting_waits_for_the_writes_of_an_import(tmp_path, disk, monkeypatch):
    monkeypatch.setattr("storage.loading.BUFFER_BYTES", CACHE)
    with Store(tmp_path) as store:
        store.table("t", 4).put(range(100), np.ones((100, 4)))
        store.commit()
        store.table("t").delete([1])
    with Store(tmp_path) as store, importing(store, "v", 4, key_type="int") as load:
        disk.is_slow = True
        load.add(range(400), np.ones((400, 4)))
        assert disk.reached.acquire(timeout=120)
        threading.Timer(0.1, disk.speed_up).start()
        store.compact(erase=False)
    with Store(tmp_path, readonly=True) as store:
        assert store.verify()["rows"] == 499


def test_a_finalizer_may_close_the_store_in_the_middle_of_a_write(tmp_path, monkeypatch):
    def closing(environment, size):
        if threading.current_thread().name == "threadgrad-writer":
            store.close()
        return writing(environment, size)

    store, writing, others = (
        Store(tmp_path, cache_bytes=CACHE),
        Environment.writing,
        set(threading.enumerate()),
    )
    monkeypatch.setattr(Environment, "writing", closing)
    store.table("t", 4).put(range(400), np.ones((400, 4)))
    store._session.writer.wait()
    for thread in set(threading.enumerate()) - others:
        thread.join()
    with Store(tmp_path, readonly=True) as reader:
        assert store.closed and reader.verify()["rows"] == 400
