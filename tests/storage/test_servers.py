"""Stores in the workers of web servers: forked from C, and under gevent."""

import ctypes
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from storage import Store, StoreError
from tests.storage.helpers import add, in_child, start_child
from tests.storage.test_surroundings import KEYS, fill, level, linux


@pytest.fixture
def forks_from_c(monkeypatch):
    monkeypatch.setattr(os, "fork", ctypes.PyDLL(None).fork)


def test_a_worker_that_was_forked_from_c_leaks_no_reader(tmp_path, forks_from_c):
    def serve():
        for _ in range(20):
            reader.refresh()
        return level(reader), reader.stats()["readers"]

    fill(tmp_path, 1)
    with Store(tmp_path, readonly=True) as reader:
        assert level(reader) == 1
        assert [in_child(serve), in_child(serve)] == [(1, 2)] * 2
        assert reader.stats()["readers"] == 1


@linux
def test_its_lookups_do_not_rely_on_the_parents_reader(tmp_path, forks_from_c):
    def serve():
        os.read(waiting, 1)
        return np.unique(table.get(KEYS)).tolist()

    fill(tmp_path, 1)
    waiting, go = os.pipe()
    with Store(tmp_path, readonly=True) as reader:
        table = reader.table("t")
        assert level(reader) == 1
        _, wait = start_child(serve)
    fill(tmp_path, 2, 3, 4, 5)
    os.write(go, b"!")
    os.close(waiting), os.close(go)
    assert wait() == [5]


@pytest.mark.parametrize("action", ["step", "put", "commit", "close", "drop"])
def test_it_leaves_its_parents_writer_alone(tmp_path, forks_from_c, action):
    def work():
        if action == "drop":
            stores.clear()
            return gc.collect() and None
        if action == "close":
            return stores[0].close()
        with pytest.raises(StoreError, match="read-only in a forked process"):
            if action == "commit":
                stores[0].commit()
            add(tables[0], [1]) if action == "step" else tables[0].put(1, np.ones(16))

    fill(tmp_path, 1)
    stores = [Store(tmp_path)]
    add(stores[0].table("t"), KEYS)
    tables = [] if action == "drop" else [stores[0].table("t")]
    before = (tmp_path / "data.mdb").read_bytes()
    assert in_child(work) is None and (tmp_path / "data.mdb").read_bytes() == before
    with pytest.raises(StoreError, match="already has a writer"):
        Store(tmp_path)
    with stores[0] as store:
        assert (store.table("t").get(KEYS) == 2).all()


@pytest.mark.parity
@pytest.mark.parametrize("first", ["pass", "import storage"])
def test_greenlets_write_and_read_a_store(tmp_path, first):
    program = f"""
{first}
from gevent import monkey; monkey.patch_all()
import sys, gevent, numpy as np, storage

with storage.Store(sys.argv[1], cache_bytes=20_000) as store, storage.Store(sys.argv[1], readonly=True) as reader:
    table = store.table("t", 4)

    def work(n):
        keys = np.arange(1000 * n, 1000 * n + 1000)
        for value in range(3):
            table.put(keys, np.full((1000, 4), value))
            gevent.sleep(0)
            store.commit()
            reader.refresh()
            reader.table("t").prefetch(keys)
            gevent.sleep(0)
            assert (reader.table("t").get(keys) == value).all()

    gevent.joinall([gevent.spawn(work, n) for n in range(3)], raise_error=True)
    assert store.verify()["rows"] == 3000 and store.stats()["spills"] and store.stats()["readers"] == 1
"""
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
