"""Rows of the earlier formats move to today's, and nothing is lost if that is cut short."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from storage import Store
from storage.engine.maintenance import all_tables
from storage.file.environment import Environment
from storage.format import codec
from storage.format.keys import unpack
from storage.format.layout import ID, STRIDE
from tests.storage.helpers import in_child

HERE = Path(__file__).parent
EARLIER = ["format-1", "shards-1", "shards-2", "shipping-1"]  # They have tables in formats 1 and 2.
STORES = sorted(f"{name}/{file.parent.name}" for name in EARLIER for file in HERE.glob(f"{name}/*/data.mdb"))


def everything(path):
    """Each row with its usage and state, each record, and the formats of the segments."""
    with Store(path, readonly=True) as store:
        store.verify()
        records, is_new = store._session.records, set()
        found = {name: codec.encode(records.read(name)) for name in records.names()}
        for table in all_tables(store._session):
            found[table.name] = table.settings, table.frozen, table.updates, table.rule, table.version()
            for part, keyspace in table.keyspaces.items():
                entries = keyspace.loaded_directory().entries
                is_new |= set(entries[entries[:, ID] > 0, STRIDE] > 0)
                for keys, usage, arrays in table.scan(part, whole=True)[1]:
                    for n, key in enumerate(unpack(keys, keyspace.row_format.text, "")):
                        found[table.name, part, key] = usage[n], [array[n].tobytes() for array in arrays]
        return found, is_new


def compact(path, beside_a_reader):
    with Store(path) as store, Store(path, readonly=True) as reader:
        if not beside_a_reader:
            reader.close()
        store.compact()


@pytest.mark.parametrize("beside_a_reader", [False, True])
@pytest.mark.parametrize("sample", STORES)
def test_reading_changes_nothing_and_compacting_converts_all(tmp_path, sample, beside_a_reader):
    path = shutil.copytree(HERE / sample, tmp_path / "db")
    before, is_new = everything(path)
    Store(path).close()
    assert is_new == {False} and (path / "data.mdb").read_bytes() == (HERE / sample / "data.mdb").read_bytes()
    compact(path, beside_a_reader)
    assert everything(path) == (before, {True})


@pytest.mark.parametrize("beside_a_reader", [False, True])
@pytest.mark.parametrize("failure", ["kill", "full disk"])
def test_a_conversion_may_end_at_any_transaction(tmp_path, monkeypatch, failure, beside_a_reader):
    sample, writing = HERE / "format-1/store", Environment.writing
    before = everything(shutil.copytree(sample, tmp_path / "whole"))[0]
    compact(tmp_path / "whole", beside_a_reader)

    def attempt(path, allowed):
        count = itertools.count()

        def failing(environment, size):
            if next(count) < allowed:
                return writing(environment, size)
            if failure == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "the disk is full")

        monkeypatch.setattr(Environment, "writing", failing)
        try:
            compact(path, beside_a_reader)
        except OSError:
            return "failed"
        return "done"

    for allowed in itertools.count():
        path = shutil.copytree(sample, tmp_path / str(allowed))
        outcome = in_child(lambda path=path, allowed=allowed: attempt(path, allowed))
        assert everything(path)[0] == before
        compact(path, beside_a_reader)
        assert everything(path) == (before, {True})
        if outcome == "done":
            break
    assert allowed > 2
