"""What a store reads and writes, and how large it gets."""

import ctypes
import mmap
import os

import numpy as np
import pytest

from storage import Store
from storage.backend import importing
from tests.storage.helpers import add, contents, make_keys, read_state, use_small_blocks

MIB = 1 << 20


def imported(path, count, kind="int"):
    with Store(path) as store, importing(store, "t", 64, key_type=kind) as load:
        load.add(make_keys(kind, range(count)), np.ones((count, 64), np.float32))
    return path / "data.mdb"


def resident_bytes(file):
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
@pytest.mark.parametrize("readonly", [False, True])
def test_opening_and_a_lookup_read_almost_nothing(tmp_path, readonly):
    file = imported(tmp_path, 100_000, "str")
    assert file.stat().st_size < 1.25 * 100_000 * (256 + 11)
    with open(file, "rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_bytes(file):
        pytest.skip("this file system keeps files in memory")
    with Store(tmp_path, readonly=readonly) as store:
        assert store.table("t").get(make_keys("str", [777])).sum() == 64
    assert resident_bytes(file) <= 48 * mmap.PAGESIZE


@pytest.mark.parametrize("commit_every", [3, 1000])
def test_training_reclaims_dead_rows(tmp_path, monkeypatch, rng, commit_every):
    use_small_blocks(monkeypatch, 1 << 15)
    count, batch = 10_000, 700
    file = imported(tmp_path, count)
    with Store(tmp_path, cache_bytes=400_000) as store:
        for step in range(1, 150):
            add(store.table("t"), np.unique(rng.integers(count, size=batch)))
            if step % commit_every == 0:
                store.commit()
        stats = store.stats()
        assert stats["written_bytes"] > 8 * stats["live_bytes"] and stats["tables"]["t"]["index_runs"] < 8
    changed = min(count, commit_every * batch)
    assert file.stat().st_size < (2.5 * count + changed) * 264 + 24 * count + MIB


def test_a_commit_costs_what_changed(tmp_path):
    imported(tmp_path, 100_000)
    with Store(tmp_path) as store:
        for step in range(100):
            add(store.table("t"), [step * 997])
            store.commit()
        stats = store.stats()
        assert stats["written_bytes"] < 100 * 60_000 and stats["tables"]["t"]["segments"] < 200


def test_compact_shrinks_the_file_or_frees_space_within_it(tmp_path):
    file = imported(tmp_path, 20_000)
    size = file.stat().st_size
    with Store(tmp_path) as store:
        table = store.table("t")
        table.delete(range(0, 20_000, 4))
        with Store(tmp_path, readonly=True) as reader:
            store.compact(erase=False)
            assert store.stats()["tables"]["t"]["stored_bytes"] < 0.8 * size
            assert len(contents(reader.table("t"))) == 20_000
        table.delete(range(1, 20_000, 2))
        store.compact()
        assert file.stat().st_size < 0.33 * size  # The history has 16 bytes for each erased key.
        assert sorted(table) == list(range(2, 20_000, 4))
        add(table, [2])
    with Store(tmp_path) as store:
        assert store.table("t").get(2)[0] == 2 and store.verify()["rows"] == 5000


def test_a_snapshot_is_the_store_as_it_is_now(tmp_path):
    imported(tmp_path / "db", 100)
    with Store(tmp_path / "db") as store:
        table = store.table("t")
        add(table, [1])
        store.table("empty", 2).frozen = True
        store.commit()
        add(table, [2])
        committed = contents(table)
        store.snapshot(tmp_path / "deep" / "copy")
        with pytest.raises(FileExistsError, match="new or empty folder"):
            store.snapshot(tmp_path / "deep" / "copy")
        with Store(tmp_path / "deep" / "copy") as copy:
            assert contents(copy.table("t")) == committed and copy.table("empty").frozen
            assert read_state(copy.table("t"), [1, 2, 3])["steps"].tolist() == [[1], [1], [0]]
            assert copy.stats()["commit"] == store.stats()["commit"]
            assert copy.table("t").prune(min_count=5) == 0
