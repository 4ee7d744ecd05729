"""What killed writers of files and snapshots leave, and syncing."""

import errno
import fcntl
import os
import signal
from pathlib import Path

import pytest

import nn
from storage import Store, export_vectors
from storage.file.drafts import drafting
from storage.file.system import sync
from tests.storage.helpers import in_child, load_kernels

WRITERS = {
    "snapshot": lambda store, path: store.snapshot(path),
    "export": lambda store, path: export_vectors(store.table("t"), path),
    "save": lambda store, path: nn.save(nn.Module(), path),
    "merge": lambda store, path: nn.distributed.merge(store.path, path),
}


@pytest.fixture
def store(tmp_path):
    load_kernels(tmp_path)
    (tmp_path / "out").mkdir()
    with Store(tmp_path / "db") as store:
        store.table("t", 1).put(["a"], [[1]])
        store.commit()
        yield store


def kill_before_renaming(write):
    def child():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        write()

    assert in_child(child) == -signal.SIGKILL


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_retry_removes_what_a_kill_left(store, tmp_path, write):
    for _ in range(2):
        kill_before_renaming(lambda: write(store, tmp_path / "out/copy"))
        (left,) = os.listdir(tmp_path / "out")
        assert left.endswith(".partial")
    write(store, tmp_path / "out/copy")
    assert os.listdir(tmp_path / "out") == ["copy"]


def test_a_snapshot_removes_only_abandoned_drafts(store, tmp_path):
    out = tmp_path / "out"
    kill_before_renaming(lambda: store.snapshot(out / "monday"))
    (out / ".notes.12345678.partial").mkdir()
    with drafting(out / "wednesday") as draft:
        draft.write_text("under way")
        store.snapshot(out / "tuesday")
    assert set(os.listdir(out)) == {".notes.12345678.partial", "tuesday", "wednesday"}
    assert (out / "wednesday").read_text() == "under way"


@pytest.fixture
def full_sync(monkeypatch):
    """Gives Linux the call of macOS. Lists the files synced with it, and fails with the errors in `errors`."""
    synced, errors, original = [], [], fcntl.fcntl

    def call(descriptor, command, *arguments):
        if command != 51:
            return original(descriptor, command, *arguments)
        if errors:
            raise OSError(errors.pop(), "failed")
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", call)
    return synced, errors


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_sync_is_a_full_one_on_macos(store, tmp_path, monkeypatch, full_sync, write):
    monkeypatch.delattr(os, "fsync")
    write(store, tmp_path / "out/copy")
    assert full_sync[0][-2:] == [(tmp_path / name).stat().st_ino for name in ("out/copy", "out")]


def test_fsync_stands_in_only_where_a_full_sync_is_unsupported(tmp_path, monkeypatch, full_sync):
    plain = []
    monkeypatch.setattr(os, "fsync", plain.append)
    full_sync[1].extend([errno.EIO, errno.ENOTSUP])
    sync(tmp_path)
    with pytest.raises(OSError, match="failed"):
        sync(tmp_path)
    assert len(plain) == 1
