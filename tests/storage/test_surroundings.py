"""Stores that are copied or replaced while open, in containers, and on a full disk."""

import contextlib
import errno
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import storage
from storage import Store, StoreError
from storage.backend import Record
from storage.file.locks import Locks
from tests.storage.helpers import in_child, load_kernels

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
KEYS = np.arange(5000)
CONTAINER = ["unshare", "--pid", "--fork", "--kill-child"]


def fill(path, *values):
    with Store(path) as store:
        for value in values:
            store.table("t", 16).put(KEYS, np.full((len(KEYS), 16), value))
            store._session.records.write("r", Record({"value": value}, {}))
            store.commit()


def level(store):
    """The one value that all rows and the record have."""
    (value,) = np.unique(store.table("t").get(KEYS))
    assert store._session.records.read("r").meta["value"] == value
    return value


def is_closed(path):
    gc.collect()
    return Locks(path / "data.mdb", writable=True).take(0, 0)


@pytest.fixture
def path(tmp_path):
    load_kernels(tmp_path)
    fill(tmp_path / "image/db", 0)
    return tmp_path / "image/db"


def require(command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is absent")
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"{command[0]} is not permitted here: {result.stderr.strip()}")


@contextlib.contextmanager
def mounted(folder, kind, options):
    folder.mkdir()
    require(["mount", "-t", kind, "-o", options, kind, folder])
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def interpreter(path):
    """Starts a process with the store's `path`. Gives a function that evaluates an expression there."""
    program = """
import os, sys, lmdb
from tests.storage.test_surroundings import *
path = sys.argv[1]
for line in sys.stdin:
    try: print(eval(line), flush=True)
    except StoreError as error: print(error, flush=True)
"""
    with contextlib.ExitStack() as stack:

        def start(*prefix):
            process = subprocess.Popen(
                [*prefix, sys.executable, "-c", program, path],
                cwd=Path(storage.__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)

            def evaluate(expression):
                print(expression, file=process.stdin, flush=True)
                return process.stdout.readline().strip()

            return evaluate

        yield start


@linux
def test_a_reader_may_copy_its_folder(path, tmp_path):
    with Store(path, readonly=True) as reader:
        shutil.copytree(path, tmp_path / "backup")
        assert in_child(lambda: fill(path, *range(1, 9))) is None
        assert level(reader) == 0 and reader.refresh() and level(reader) == 8
    with Store(tmp_path / "backup") as backup:
        assert level(backup) == 0 and backup.stats()["readers"] == 0


def test_a_writer_that_joins_readers_keeps_their_commits(path):
    with Store(path, readonly=True) as first:
        assert in_child(lambda: fill(path, 1, 2, 3)) is None
        with Store(path, readonly=True) as second:
            assert in_child(lambda: fill(path, 4)) is None
            fill(path, *range(5, 13))
            assert (level(first), level(second)) == (0, 3) and first.verify()
            assert first.refresh() and level(first) == 12


@linux
def test_containers_with_the_same_process_id_share_a_store(path, interpreter):
    require([*CONTAINER, "true"])
    first, second = interpreter(*CONTAINER), interpreter(*CONTAINER)
    assert first("os.getpid(), int(level(reader := Store(path, readonly=True)))") == "(1, 0)"
    assert second("os.getpid(), fill(path, *range(1, 9))") == "(1, None)"
    assert second("int(level(reader := Store(path, readonly=True)))") == "8"
    assert first("fill(path, *range(9, 17)), int(level(reader))") == "(None, 0)"
    assert first("reader.close()") == "None"
    fill(path, *range(17, 25))
    assert second("int(level(reader)), reader.stats()['oldest_reader']['pid']") == "(8, 1)"
    with Store(path) as store:  # A container that ends without closing, and starts again, holds nothing old.
        assert second("os._exit(0)") == ""
        assert first("(reader := Store(path, readonly=True)).stats()['readers']") == "1"
        assert store.stats()["oldest_reader"] == {"pid": 1, "transactions_behind": 0}


@linux
def test_plain_lmdb_with_the_same_process_id_is_named_and_unharmed(path, interpreter):
    """Earlier releases use LMDB in this way."""
    require([*CONTAINER, "true"])
    ours, plain = interpreter(*CONTAINER), interpreter(*CONTAINER)
    assert ours("int(level(reader := Store(path, readonly=True)))") == "0"
    assert plain("(handle := lmdb.open(path)).reader_check(), bool(held := handle.begin())") == "(0, True)"
    fill(path, 1, 2, 3, 4)
    assert "same id (1)" in (message := ours("Store(path)")) and "upgrade it" in message
    assert (
        ours("int(level(reader)), reader.refresh(), int(level(reader)), reader.close()")
        == "(0, True, 4, None)"
    )
    assert plain("held.get(b'threadgrad.manifest')[8:].count(b'\"commit\":1,')") == "1"
    with Store(path) as store, pytest.raises(StoreError, match="end its other readers"):
        store.table("t").delete(0)
        store.compact()


def test_readers_leave_the_folder_as_it_is(path):
    (path / "lock.mdb").unlink()
    with Store(path, readonly=True) as reader:
        assert level(reader) == 0 and reader.verify() and os.listdir(path) == ["data.mdb"]
        fill(path, *range(1, 9))
        assert level(reader) == 0


@linux
def test_a_reader_on_a_read_only_mount_follows_a_writer(path, tmp_path):
    (folder := tmp_path / "volume").mkdir()
    require(["mount", "--bind", "-o", "ro", path, folder])
    try:
        with Store(path) as store, Store(folder, readonly=True) as reader:
            for value in range(1, 9):
                store.table("t").put(KEYS, np.full((len(KEYS), 16), value))
                store._session.records.write("r", Record({"value": value}, {}))
                store.commit()
            assert level(reader) == 0 and reader.refresh() and level(reader) == 8
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_reader_of_an_earlier_format_and_a_writer_of_an_earlier_release_exclude_each_other(tmp_path):
    """That writer takes the folder's lock exclusively, and sees no pins."""
    path = shutil.copytree(Path(__file__).parents[1] / "released/format-1/store", tmp_path / "db")
    earlier = Locks(path)
    with Store(path, readonly=True) as reader:
        assert not earlier.lock_whole(shared=False)
        with Store(path) as store, Store(path, readonly=True):
            store.commit()
        assert reader.verify() and reader.refresh()
    shutil.copy(Path(__file__).parents[1] / "released/format-1/store/data.mdb", path)
    assert earlier.lock_whole(shared=False)
    with pytest.raises(StoreError, match="upgrade the writer first"):
        Store(path, readonly=True)
    for shared in (False, True):  # Its reader shares the lock, if it may not write LMDB's list.
        assert earlier.lock_whole(shared=shared)
        with pytest.raises(StoreError, match="already has a writer"):
            Store(path)


@pytest.fixture
def layered(path, tmp_path):
    """The store as a container sees it, when it is part of the image."""
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    options = f"lowerdir={path.parent},upperdir={tmp_path / 'upper'},workdir={tmp_path / 'work'}"
    with mounted(tmp_path / "root", "overlay", options) as root:
        yield root / "db"


@linux
def test_a_store_in_an_image_can_be_written(layered):
    def write():
        with Store(layered) as store:
            store.table("t").put(KEYS, np.ones((len(KEYS), 16)))
            store.commit()
            return np.unique(store.table("t").get(KEYS)).tolist()

    assert in_child(write) == [1]


@linux
@pytest.mark.parametrize("run", [in_child, lambda write: write()], ids=["other process", "same process"])
def test_a_store_in_an_image_is_copied_only_by_a_writer(layered, tmp_path, run):
    def read():
        with Store(layered, readonly=True) as reader:
            assert level(reader) == 0 and reader.verify() and not (tmp_path / "upper/db/data.mdb").exists()
            assert run(lambda: fill(layered, *range(1, 6))) is None
            return level(reader), reader.refresh(), level(reader), reader.verify()["rows"]

    assert in_child(read) == (0, True, 5, len(KEYS))


@linux
@pytest.mark.parametrize("lock_file", ["whole", "sparse", "absent"])
def test_opening_on_a_full_disk(path, tmp_path, lock_file):
    def use(copy):
        readers = [Store(copy, readonly=True) for _ in range(100)]
        assert level(readers[-1]) == 0
        for reader in readers:
            reader.close()
        with pytest.raises(OSError) as caught:
            fill(copy, 1)
        assert caught.value.errno in (errno.ENOSPC, errno.EIO)
        (copy.parent / "ballast").unlink()
        fill(copy, 2)

    with mounted(tmp_path / "disk", "tmpfs", "size=4m") as disk:
        copy = shutil.copytree(path, disk / "db")
        if lock_file == "absent":
            (copy / "lock.mdb").unlink()
        elif lock_file == "sparse":
            os.truncate(copy / "lock.mdb", 4096)
            os.truncate(copy / "lock.mdb", (path / "lock.mdb").stat().st_size)
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free))
        assert in_child(lambda: use(copy)) is None


@pytest.mark.parametrize("how", ["rename", "remove", "link"])
def test_refresh_moves_to_a_store_that_took_the_path(path, tmp_path, how):
    new, link, loaded = tmp_path / "new", tmp_path / "current", []
    fill(new, 1)  # Its manifest equals the old store's.
    link.symlink_to(path)
    with Store(link, readonly=True) as reader:
        table = reader.table("t")
        owner = SimpleNamespace(prepare_load=lambda record: lambda: loaded.append(record.meta["value"]))
        reader._session.records.bind("r", owner)
        batches = table.batches()
        if how == "link":
            link.unlink()
            link.symlink_to(new)
        else:
            path.rename(tmp_path / "old") if how == "rename" else shutil.rmtree(path)
            new.rename(path)
        assert level(reader) == 0 and reader.verify()
        assert reader.refresh() and not reader.refresh()
        assert level(reader) == 1 and loaded == [1] and reader.table("t") is table
        assert sum(len(rows) for _, rows in batches if not rows.any()) == len(KEYS)
        del batches
        assert how == "remove" or is_closed(tmp_path / "old" if how == "rename" else path)
        fill(link, 2)
        assert reader.refresh() and level(reader) == 2


def test_a_damaged_replacement_leaves_the_reader_where_it_was(path, tmp_path):
    with Store(path, readonly=True) as reader:
        shutil.copytree(path.rename(tmp_path / "old"), path)
        os.truncate(path / "data.mdb", 20_000)
        with pytest.raises(storage.CorruptStoreError, match="truncated"):
            reader.refresh()
        assert level(reader) == 0


def test_readers_follow_a_data_file_that_was_replaced_alone_and_no_second_writer_starts(path, tmp_path):
    fill(tmp_path / "new", *range(1, 6))
    with Store(path, readonly=True) as reader, Store(path):
        (tmp_path / "new/data.mdb").rename(path / "data.mdb")

        def refused(message):
            with pytest.raises(StoreError, match=message):
                Store(path)

        assert in_child(lambda: refused("already has a writer")) is None
        assert level(reader) == 0 and reader.refresh() and level(reader) == 5
        assert in_child(lambda: refused("replaced while the store was open.*whole folder")) is None
    with Store(path) as store:
        assert level(store) == 5


def test_a_writer_whose_store_was_replaced_raises_and_leaves_the_new_one_alone(path, tmp_path):
    fill(tmp_path / "new", 1)
    with Store(path) as store:
        shutil.rmtree(path)
        before = ((tmp_path / "new").rename(path) / "data.mdb").read_bytes()
        store.table("t").put(-1, np.full(16, 7))
        with pytest.raises(StoreError, match="moved, removed or replaced"):
            store.compact()
        store.snapshot(tmp_path / "saved")
    assert (path / "data.mdb").read_bytes() == before
    with Store(tmp_path / "saved") as saved:
        assert level(saved) == 0 and saved.table("t").get(-1)[0] == 7


def test_a_store_opens_on_a_python_without_the_ofd_constants(path, monkeypatch):
    for name in ("F_OFD_SETLK", "F_OFD_SETLKW", "F_OFD_GETLK"):
        monkeypatch.delattr(f"fcntl.{name}", raising=False)
    with Store(path) as store, Store(path, readonly=True) as reader:
        assert level(store) == level(reader) == 0
