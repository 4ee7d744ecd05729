"""What a store writes goes where it was told to, and is as private as its source."""

import os
import stat

import pytest

from storage import Store
from tests.storage.helpers import contents


@pytest.fixture
def store(tmp_path):
    before = os.umask(0o022)
    with Store(tmp_path / "db") as store:
        store.table("t", 1).put("ann", [1.0])
        yield store
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("folder", "file", "readers"),
    [(0o755, 0o644, 0o044), (0o750, 0o644, 0o040), (0o700, 0o644, 0), (0o755, 0o600, 0)],
)
def test_copies_have_no_more_readers_than_the_store(store, tmp_path, folder, file, readers):
    store.path.chmod(folder)
    (store.path / "data.mdb").chmod(file)
    store.snapshot(tmp_path / "copy")
    store.export_changes(tmp_path / "changes", 0)
    assert mode(tmp_path / "copy" / "data.mdb") & 0o077 == mode(tmp_path / "changes") & 0o077 == readers
    store.compact()
    assert mode(store.path / "data.mdb") == file


def test_what_is_replaced_passes_on_its_permissions_and_a_link_stays(store, tmp_path):
    (tmp_path / "copy").mkdir(0o700)
    (tmp_path / "changes").touch(0o600)
    (tmp_path / "link").symlink_to("changes")
    store.snapshot(tmp_path / "copy")
    store.export_changes(tmp_path / "link", 0)
    assert (mode(tmp_path / "copy"), mode(tmp_path / "changes")) == (0o700, 0o600)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "changes").stat().st_size


def test_changes_go_through_a_pipe(store, tmp_path):
    since = store.snapshot(tmp_path / "copy")
    store.table("t").put("bo", [2.0])
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as receiver:
        store.export_changes(pipe, since)
        (tmp_path / "received").write_bytes(receiver.read())
    with Store(tmp_path / "copy") as copy:
        copy.apply_changes(tmp_path / "received")
        assert pipe.is_fifo() and contents(copy.table("t")) == {"ann": [1], "bo": [2]}


def test_changes_are_not_written_under_the_name_of_an_archive(store, tmp_path):
    with pytest.raises(ValueError, match="not written as .gz"):
        store.export_changes(tmp_path / "changes.gz", 0)
    assert os.listdir(tmp_path) == ["db"]
