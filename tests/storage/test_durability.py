"""Kills, failed writes and damaged files."""

import errno
import functools
import os
import re
import resource
import signal
import struct
import subprocess
import sys
import time

import lmdb
import numpy as np
import pytest

from storage import CorruptStoreError, Store, StoreError
from storage.backend import Record
from storage.format.account import Writer
from storage.format.blobs import MANIFEST
from storage.rows import writing
from tests.storage import generations
from tests.storage.helpers import (
    Owner,
    add,
    assert_no_blob_is_leaked,
    contents,
    in_child,
    load_kernels,
    rows_for,
    start_child,
    use_small_blocks,
)
from tests.storage.tracing import need_strace

KILLS = int(os.environ.get("THREADGRAD_KILLS", 16))


def filled(path, count=2000):
    with Store(path) as store:
        store.table("t", 4).put(range(count), rows_for(range(count)))
        store._session.records.write("r", Record({}, {"a": np.full(4, 1234.5)}))
    return path / "data.mdb"


def kill_repeatedly(path, kills, rng):
    expected = generations.Expected()
    generations.train(path, 1)
    expected.check(path, [1])
    for _ in range(kills):
        signal.alarm(300)  # The time limit of a forked child applies to each kill.
        reading, writing = os.pipe()
        pid, wait = start_child(lambda writing=writing: generations.train(path, sys.maxsize, writing))
        os.close(writing)
        with os.fdopen(reading, "rb") as pipe:
            reports = pipe.read(generations.REPORT.size * int(rng.integers(2)))
            time.sleep(rng.uniform(0, 0.25))
            os.kill(pid, signal.SIGKILL)
            assert wait() == -signal.SIGKILL
            returned = max([expected.generation, *np.frombuffer(reports + pipe.read(), np.int64)])
        expected.check(path, [returned, returned + 1])
    assert expected.generation > 1
    expected.check_one_more_commit(path)
    with Store(path) as store:
        store.commit()
        assert_no_blob_is_leaked(store)
    assert sorted(os.listdir(path)) == ["data.mdb", "lock.mdb"]


def test_a_kill_leaves_a_whole_commit(tmp_path, monkeypatch, rng):
    """THREADGRAD_KILLS=2000 is the long form. A kill is mostly waiting, so two stores share them."""
    generations.use_small_sizes(monkeypatch)
    generations.load_kernels(tmp_path / "kernels")
    waits = [
        start_child(functools.partial(kill_repeatedly, tmp_path / str(n), -(-KILLS // 2), seeded))[1]
        for n, seeded in enumerate(rng.spawn(2))
    ]
    assert [wait() for wait in waits] == [None, None]


def test_commit_syncs_before_it_returns(tmp_path):
    need_strace()
    program = """
import os, sys, storage, storage.backend as b
store = storage.Store(sys.argv[1])
store._session.records.write("r", b.Record({}, {}))
os.write(1, b"BEFORE"); store.commit(); os.write(1, b"AFTER")
"""
    calls = "trace=openat,write,writev,pwrite64,pwritev,fsync,fdatasync"
    command = [
        "strace",
        "-y",
        "-o",
        tmp_path / "log",
        "-e",
        calls,
        sys.executable,
        "-c",
        program,
        tmp_path / "db",
    ]
    subprocess.run(command, check=True, capture_output=True)
    log = (tmp_path / "log").read_text()
    synchronous = re.findall(r'data\.mdb", \S*O_D?SYNC.* = (\d+)', log)
    during = re.findall(r"^(\w+)\((\d+)<[^>]*data\.mdb>", log[log.index("BEFORE") : log.index("AFTER")], re.M)
    events = "".join("s" if "sync" in call else "M" if fd in synchronous else "w" for call, fd in during)
    assert re.fullmatch("w+sM", events)  # the data, a sync, and then the root through an O_DSYNC descriptor


def test_the_environment_has_safe_flags(tmp_path):
    with Store(tmp_path) as store:
        handle = store._session.environment._handle
        flags = handle.flags()
        assert flags["sync"] and flags["metasync"] and not flags["writemap"] and not flags["readahead"]
        assert handle.lib_version()[0] == 0


@pytest.mark.parametrize("room", [0, 50_000, 400_000])
def test_a_failed_write_keeps_the_last_commit_and_can_be_retried(tmp_path, room):
    load_kernels(tmp_path)
    path = tmp_path / "db"
    size = filled(path).stat().st_size

    def fail_then_retry():
        with Store(path) as store:
            table = store.table("t")
            table.put(range(30_000), -rows_for(range(30_000)))
            dumps = [None, None, Record({"once": True}, {})]
            Owner(store, "bound", lambda: dumps.pop() if dumps else None)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + room, resource.RLIM_INFINITY))
            for attempt in (store.commit, store.close):
                with pytest.raises(OSError, match="last commit is unharmed") as caught:
                    attempt()
                assert caught.value.errno in (errno.EFBIG, errno.EIO, errno.ENOSPC)
            with Store(path, readonly=True) as reader:
                assert reader.verify()["rows"] == 2000
                np.testing.assert_array_equal(reader.table("t").get(range(2000)), rows_for(range(2000)))
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            store.commit()
            assert_no_blob_is_leaked(store)

    assert in_child(fail_then_retry) is None
    with Store(path) as store:
        np.testing.assert_array_equal(store.table("t").get(range(30_000)), -rows_for(range(30_000)))
        assert store._session.records.read("bound").meta == {"once": True}


@pytest.mark.parametrize("failure", ["full disk", "ctrl-c"])
def test_a_commit_may_fail_at_any_blob(tmp_path, monkeypatch, failure):
    use_small_blocks(monkeypatch, 4096)
    monkeypatch.setattr("storage.format.account.TRANSACTION_BYTES", 20_000)
    filled(tmp_path, 600)
    original, countdown = Writer.add, [0]

    def failing(writer):
        countdown[0] -= 1
        if countdown[0] == 0 and failure == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        elif countdown[0] == 0:
            raise OSError(errno.ENOSPC, "the disk is full")
        return original(writer)

    monkeypatch.setattr(Writer, "add", failing)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Store(tmp_path) as store:
            table, expected = store.table("t"), rows_for(range(600))
            for attempt in range(1, 14):
                numbers = np.arange(attempt % 3, 600, 1 + attempt % 2)
                add(table, numbers)
                expected[numbers] += 1
                countdown[0] = attempt
                try:
                    store.commit()
                except (OSError, KeyboardInterrupt):
                    store.verify()
                    store.commit()
                else:
                    assert attempt > 5
                countdown[0] = 0
                assert_no_blob_is_leaked(store)
                with Store(tmp_path, readonly=True) as reader:
                    np.testing.assert_array_equal(reader.table("t").get(range(600)), expected)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_an_exception_discards_changes_even_after_spills(tmp_path):
    filled(tmp_path, 10)
    with pytest.raises(ZeroDivisionError), Store(tmp_path, cache_bytes=10_000) as store:
        store.table("t").put(range(1000), np.zeros((1000, 4)))
        store.table("new", 2)
        raise ZeroDivisionError
    with Store(tmp_path) as store:
        assert store.tables() == ["t"]
        assert contents(store.table("t")) == dict(enumerate(rows_for(range(10)).tolist()))
        store.commit()
        assert_no_blob_is_leaked(store)


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("keep", [0, 100, 5000, 20_000, -4096, -1])
def test_a_truncated_file_is_refused(tmp_path, keep, readonly):
    file = filled(tmp_path)
    os.truncate(file, keep % file.stat().st_size)
    before = file.read_bytes()
    with pytest.raises(CorruptStoreError, match="truncated"):
        Store(tmp_path, readonly=readonly)
    assert file.read_bytes() == before


@pytest.mark.parametrize("lock", [False, True])
def test_a_foreign_database_is_refused_untouched(tmp_path, lock):
    with lmdb.open(str(tmp_path), lock=lock) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"theirs", b"1")
    before = sorted(os.listdir(tmp_path)), (tmp_path / "data.mdb").read_bytes()
    with pytest.raises(StoreError, match="another program"):
        Store(tmp_path)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "data.mdb").read_bytes()) == before


def test_paths_that_are_no_store(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StoreError, match="not a store, and not empty.*notes.txt"):
        Store(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        Store(tmp_path / "notes.txt")
    with pytest.raises(FileNotFoundError, match="no store at"):
        Store(tmp_path / "absent", readonly=True)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_newer_format_is_refused(tmp_path):
    filled(tmp_path)
    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as transaction:
        transaction.put(MANIFEST, struct.pack("<I", 4) + b"anything")
    with pytest.raises(StoreError, match="format 4.*upgrade"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (rows_for([1234]).tobytes(), "table 't'"),
        (np.full(4, 1234.5).tobytes(), "record 'r'"),
        (b'"admit_after"', "table 't'"),
        (b'"tables":{"t"', "manifest"),
    ],
    ids=["row", "record", "root", "manifest"],
)
def test_verify_finds_a_flipped_byte(tmp_path, target, name):
    file = filled(tmp_path / "db")
    data = bytearray(file.read_bytes())
    data[data.index(target) + 2] ^= 1
    file.write_bytes(data)
    for check in (Store.verify, lambda store: store.snapshot(tmp_path / "copy")):
        with pytest.raises(CorruptStoreError, match=f"{name}.*checksum"), Store(tmp_path / "db") as store:
            check(store)
    assert os.listdir(tmp_path) == ["db"]


def test_damage_does_not_stop_commits_and_is_not_hidden_by_them(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch, 4096)
    file = filled(tmp_path)
    data = bytearray(file.read_bytes())
    data[data.index(rows_for([1230]).tobytes())] ^= 1
    file.write_bytes(data)
    with Store(tmp_path) as store:
        store.table("t").delete([n for n in range(2000) if n % 10 and not 1000 < n < 1500])
        keyspace = store.table("t")._open_table.keyspaces["rows"]
        with pytest.raises(CorruptStoreError, match="checksum"):
            writing.rewrite(keyspace, keyspace.directory.in_order())
        monkeypatch.setattr(writing, "AFTER_COMMIT", 0)
        with pytest.warns(RuntimeWarning, match="checksum"):
            store.commit()
        with pytest.raises(CorruptStoreError, match="checksum"):
            store.verify()


def test_a_copy_by_lmdb_itself_still_works(tmp_path, monkeypatch):
    """Its compacting copy moves every value, so every stored offset is wrong."""
    use_small_blocks(monkeypatch, 4096)
    for _ in range(2):
        filled(tmp_path / "db")
    (tmp_path / "copy").mkdir()
    with lmdb.open(str(tmp_path / "db")) as environment:
        environment.copy(str(tmp_path / "copy"), compact=True)
    for extra in range(2):
        with Store(tmp_path / "copy") as store:
            np.testing.assert_array_equal(store.table("t").get(range(1000)), rows_for(range(1000)) + extra)
            add(store.table("t"), range(1000))
            store.verify()
