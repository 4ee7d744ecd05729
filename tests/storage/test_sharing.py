"""Threads, processes, forks and pickles."""

import contextlib
import mmap
import os
import pickle
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ag.native.threads.rwlock import RWLock
from storage import Store, StoreError
from storage.backend import Record
from storage.rows.keyspace import Keyspace
from tests.storage.helpers import (
    Owner,
    add,
    assert_no_blob_is_leaked,
    contents,
    fetch,
    in_child,
    load_kernels,
    read_state,
    rows_for,
    start_child,
    use_small_blocks,
)

KEYS = np.arange(500)


@pytest.fixture
def store(tmp_path):
    load_kernels(tmp_path)
    with Store(tmp_path / "db", cache_bytes=30_000) as store:
        store.table("t", 4).put(KEYS, np.zeros((500, 4)))
        store.commit()
        yield store


def level(store):
    """The one value that all rows have."""
    (value,) = np.unique(store.table("t").get(KEYS))
    return value


def test_there_is_one_writer(store, tmp_path):
    (tmp_path / "link").symlink_to(store.path)
    with pytest.raises(StoreError, match="writer in this process.*readonly=True"):
        Store(tmp_path / "link")

    def second_writer():
        with pytest.raises(StoreError, match="writer in another process"):
            Store(store.path)

    assert in_child(second_writer) is None
    with Store(store.path, readonly=True) as reader:
        store.close()
        with Store(store.path) as successor:
            add(successor.table("t"), KEYS)
        assert level(reader) == 0 and reader.refresh() and level(reader) == 1


def test_a_reader_keeps_its_commit_until_refresh(store):
    store._session.records.write("p", Record({"n": 0}, {}))
    store.commit()
    with Store(store.path, readonly=True) as reader:
        loaded, table = [], reader.table("t")
        Owner(reader, "p", print, lambda record: loaded.append((record.meta["n"], level(reader))))
        for n in range(1, 9):
            add(store.table("t"), KEYS)
            store._session.records.write("p", Record({"n": n}, {}))
            store.commit()
        add(store.table("t"), KEYS)
        assert level(reader) == 0 and store.stats()["oldest_reader"]["transactions_behind"] > 8
        assert reader.refresh() and not reader.refresh()
        assert loaded == [(8, 8)] and reader.table("t") is table
        assert store.stats()["oldest_reader"] == {"pid": os.getpid(), "transactions_behind": 0}
        store.delete_table("t")
        reader._session.records.unbind("p")
        store.commit()
        reader.refresh()
        with pytest.raises(StoreError, match="not in this commit"):
            len(table)


def test_a_read_only_store_refuses_every_write(store):
    with Store(store.path, readonly=True) as reader:
        table = reader.table("t", 4)
        for write in (
            lambda: table.put(1, np.ones(4)),
            lambda: table.delete(1),
            lambda: table.prune(min_count=1),
            lambda: add(table, [1]),
            lambda: fetch(table, np.array([-1]), True),
            lambda: reader.table("new", 2),
            lambda: reader.delete_table("t"),
            lambda: reader._session.records.write("r", Record({}, {})),
            reader.commit,
            reader.compact,
        ):
            with pytest.raises(StoreError, match="is read-only"):
                write()
        assert fetch(table, KEYS, True)[1].all()


def test_reading_processes_see_whole_commits_beside_a_writer(store):
    def follow():
        with Store(store.path, readonly=True) as reader:
            levels = [level(reader)]
            while levels[-1] < 15:
                reader.refresh()
                levels.append(level(reader))
                time.sleep(0.002)
        return levels == sorted(levels)

    children = [start_child(follow)[1] for _ in range(2)]
    for step in range(15):
        add(store.table("t"), KEYS)
        store.commit() if step % 4 else store.compact()
    assert [wait() for wait in children] == [True, True]


def test_a_forked_store_is_a_reader_and_leaves_its_parent_alone(store):
    table = store.table("t")
    with Store(store.path, readonly=True) as reader:
        add(table, KEYS)

        def child():
            with pytest.raises(StoreError, match="read-only in a forked process"):
                table.put(1, np.ones(4))
            seen = level(store), level(reader), table.get(1).tolist()
            store.close(), reader.close()
            return seen

        assert in_child(child) == (0, 0, [0] * 4)
        assert store.stats()["readers"] == 1
        with pytest.raises(StoreError, match="already has a writer"):
            Store(store.path)
        for _ in range(5):
            store.commit()
            add(table, KEYS)
        assert (level(store), level(reader)) == (6, 0)


def test_forking_while_another_thread_trains(store):
    stop = threading.Event()

    def train():
        while not stop.is_set():
            with store.hold():
                add(store.table("t"), KEYS)
            store.commit()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            levels = [in_child(lambda: float(level(store))) for _ in range(8)]
        finally:
            stop.set()
        training.result()
    assert levels == sorted(levels) and levels[0] >= 0


def test_pickles_hold_the_path_and_see_commits(store):
    add(store.table("t"), KEYS)
    data = pickle.dumps([store.table("t"), store])
    assert len(data) < 500
    table, copy = pickle.loads(data)
    with copy:
        assert table.store is copy and copy.readonly and level(copy) == 0
        with pytest.raises(StoreError, match="read-only in a pickled copy"):
            table.delete(1)


def test_a_killed_reader_pins_nothing(store):
    def die():
        level(store)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL
    sizes = []
    for _ in range(30):
        add(store.table("t"), KEYS)
        store.commit()
        sizes.append((store.path / "data.mdb").stat().st_size)
    assert sizes[-1] < 1.3 * sizes[9] and store.stats()["readers"] == 0


def test_a_reader_that_stays_behind_costs_only_its_own_commit(store):
    sizes = []
    with Store(store.path, readonly=True) as reader:
        for _ in range(60):
            add(store.table("t"), KEYS)
            store.commit()
            sizes.append((store.path / "data.mdb").stat().st_size)
        assert level(reader) == 0 and reader.verify()
        assert store.stats()["oldest_reader"]["transactions_behind"] >= 60
    assert sizes[-1] < 1.5 * sizes[9]
    assert_no_blob_is_leaked(store)


def test_what_a_reader_kept_goes_under_a_later_writer(store):
    with Store(store.path, readonly=True) as reader:
        add(store.table("t"), KEYS)
        store.close()
        for _ in range(5):
            with Store(store.path) as writer:
                add(writer.table("t"), KEYS)
        assert level(reader) == 0 and reader.verify()
    with Store(store.path) as writer:
        assert_no_blob_is_leaked(writer)


def test_readers_open_and_verify_beside_a_busy_writer(store):
    def write():
        with Store(store.path) as writer:
            for number in range(300):
                add(writer.table("t"), KEYS)
                writer.commit()
                writer.tag(str(number))
                if number:
                    writer.delete_tag(str(number - 1))

    store.close()
    _, wait = start_child(write)
    levels = [0]
    while levels[-1] < 300 and len(levels) < 2000:
        with Store(store.path, readonly=True) as reader:
            assert reader.verify()["rows"] == len(KEYS)
            levels.append(level(reader))
    assert wait() is None and levels == sorted(levels)


def test_hundreds_of_readers(store):
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(Store(store.path, readonly=True)) for _ in range(200)]
        assert store.stats()["readers"] == 200 and level(readers[-1]) == 0


@pytest.mark.parametrize("readonly", [False, True])
def test_closing_while_threads_read(store, jumpy_threads, readonly):
    store.close()

    def read(table, started, scan):
        with pytest.raises(StoreError, match="is closed"):
            started.wait()
            while True:
                assert not (next(table.batches())[1] if scan else table.get(KEYS)).any()

    with ThreadPoolExecutor(3) as pool:
        for _ in range(15):
            opened, started = Store(store.path, readonly=readonly), threading.Barrier(4)
            futures = [pool.submit(read, opened.table("t"), started, n == 0) for n in range(3)]
            started.wait()
            time.sleep(0.003)
            opened.close()
            for future in futures:
                future.result()


def test_two_readers_may_need_the_same_part_of_the_directory(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch)
    with Store(tmp_path) as store:
        store.table("t", 4).put(KEYS, rows_for(KEYS))
        store.commit()
        store.table("t").delete(KEYS[:100])  # the index still leads to these segments, which are gone
    slow_path = Keyspace.slow_path

    def after_another_thread(keyspace, *arguments):
        keyspace.directory.load_all(keyspace.view)
        return slow_path(keyspace, *arguments)

    monkeypatch.setattr(Keyspace, "slow_path", after_another_thread)
    with Store(tmp_path, readonly=True) as store:
        assert 0 not in store.table("t") and 100 in store.table("t")


def test_a_closed_store_says_so(store):
    table = store.table("t")
    batches, rows = table.batches(), table.get(KEYS)
    store.close(), store.close()
    calls = [store.commit, store.refresh, store.tables, store.verify, store.stats, store.compact, table.keys]
    for call in [
        *calls,
        lambda: len(table),
        lambda: 1 in table,
        lambda: add(table, [1]),
        lambda: next(batches),
    ]:
        with pytest.raises(StoreError, match="is closed"):
            call()
    assert not rows.any()


def test_commits_and_snapshots_fall_between_steps(store, tmp_path, jumpy_threads):
    table, count, stop = store.table("t"), [], threading.Event()
    Owner(store, "dense", lambda: Record({"steps": len(count)}, {}))

    def train():
        while not stop.is_set():
            with store.hold():
                add(table, KEYS[:250])
                count.append(1)
                with store.hold():
                    add(table, KEYS[250:])

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(train) for _ in range(2)]
        try:
            for n in range(5):
                store.commit()
                store.snapshot(tmp_path / f"copy{n}")
                with Store(tmp_path / f"copy{n}") as copy:
                    steps = copy._session.records.read("dense").meta["steps"]
                    state = read_state(copy.table("t"), KEYS).get("steps", np.zeros(1))
                    assert level(copy) == steps and (state == steps).all()
        finally:
            stop.set()
        for future in futures:
            future.result()
    with store.hold(), pytest.raises(RuntimeError, match="inside an optimizer step"):
        store.commit()


def test_the_reader_writer_lock_excludes(jumpy_threads):
    lock, inside = RWLock(), []

    def work(alone):
        for _ in range(300):
            with lock.exclusive if alone else lock.shared, lock.shared:
                inside.append(alone)
                assert inside == [True] if alone else True not in inside
                inside.pop()

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, [True, False, True, False, False]))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_the_map_grows_where_address_space_is_limited(tmp_path):
    load_kernels(tmp_path)
    path, rows = tmp_path / "db", np.ones((2000, 4096), np.float32)
    with Store(path) as store:
        store.table("t", 4096).put(-1, rows[0])

    def limit_address_space():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), resource.RLIM_INFINITY))

    def write():
        with Store(path, readonly=True) as stale, Store(path, cache_bytes=8 << 20) as store:
            for start in range(0, 6000, 2000):
                store.table("t").put(range(start, start + 2000), rows)
            store.commit()
            assert len(contents(stale.table("t"))) == 1
            return stale.refresh() and len(stale.table("t"))

    def read_beside_it():
        limit_address_space()
        with Store(path, readonly=True) as reader:
            written = in_child(write)
            assert len(contents(reader.table("t"))) == 1
            reader.refresh()
            return written, float(reader.table("t").get(range(-1, 6000, 100)).min())

    assert in_child(read_beside_it) == (6001, 1)


def test_a_store_without_write_permission_can_be_read(store, monkeypatch):
    store.table("t").put(KEYS, rows_for(KEYS))
    store.close()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # file modes do not bind root
    with pytest.raises(PermissionError, match="readonly=True"):
        Store(store.path)
    with Store(store.path, readonly=True) as reader:
        np.testing.assert_array_equal(reader.table("t").get(KEYS), rows_for(KEYS))
        assert reader.stats()["tables"]["t"]["rows"] == 500
