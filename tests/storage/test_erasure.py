"""After delete and compact, no file of the store has the row or its key."""

import contextlib

import numpy as np
import pytest

from storage import Store, StoreError
from storage.__main__ import main
from storage.engine import erasure
from tests.storage.helpers import add, contents, make_keys, rows_for
from tests.storage.test_shipping import copy_of, everything, ship

SECRETS = {"str": ["alice@example.com", "bob@example.com"], "int": [0x1122334455667788, 0x2233445566778899]}
ROW = np.float32([1234.5, 6789.25, 1357.125, 2468.75])


def is_in(store, *secrets):
    data = b"".join(file.read_bytes() for file in store.path.rglob("*") if file.is_file())
    return any(
        (each.encode() if isinstance(each, str) else np.array(each).tobytes()) in data for each in secrets
    )


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "db") as store:
        yield store


@pytest.mark.parametrize("exported_first", [False, True])
@pytest.mark.parametrize("kind", SECRETS)
def test_a_row_and_a_waiting_key_leave_the_store_and_its_replicas(store, tmp_path, kind, exported_first):
    table, (admitted, waiting) = store.table("t", 4, admit_after=3), SECRETS[kind]
    table.put(make_keys(kind, range(3000)), rows_for(range(3000)))
    with copy_of(store, tmp_path / "early") as early:
        table.put(admitted, ROW)
        add(table, [waiting])
        with copy_of(store, tmp_path / "late") as late, copy_of(late, tmp_path / "chained") as chained:
            assert all(is_in(late, each) for each in (admitted, waiting, ROW))
            assert table.delete([admitted, waiting]) == 1 and table.counts(waiting) == 0
            for _ in range(0 if exported_first else 2):
                store.compact()
            ship(store, late)
            late.compact()
            assert ship(late, chained) < 2000 and ship(store, early) < 2000
            for each in (store, late, chained, early):
                each.compact()
                assert not is_in(each, admitted, waiting, ROW) and everything(each) == everything(store)


def test_an_erased_key_may_come_back_and_no_other_is_taken_for_it(store, tmp_path, monkeypatch):
    monkeypatch.setattr(erasure, "_hashes", lambda keys: np.zeros(len(keys.tags), np.uint32))
    table = store.table("t", 4)
    table.put(["", "gone", "back", *make_keys("str", range(50))], rows_for(range(53)))
    with copy_of(store, tmp_path / "copy") as copy:
        table.delete(["", "gone", "back"])
        store.compact()
        table.put("back", ROW)
        ship(store, copy)
        assert contents(copy.table("t")) == contents(table) and len(table) == 51


@pytest.mark.parametrize("way", ["delete", "delete_table", "rename", "prune"])
def test_the_history_keeps_no_key(store, way):
    table, secret = store.table("t", 4), SECRETS["str"][0]
    for keys in (make_keys("str", range(50)), [secret]):
        table.put(keys, rows_for(range(len(keys))))
        store.commit()
    if way == "delete_table":
        store.delete_table("t")
    elif way == "prune":
        table.prune(min_count=1, include_imported=True)
    else:
        table.delete([secret])
    if way == "rename":
        store.rename_table("t", "u")
        store.table("t", 1).put(1, [1])
    store.compact()
    assert not is_in(store, secret)


@pytest.mark.parametrize("keeper", ["tag", "reader", "iteration"])
def test_compact_says_what_keeps_a_deleted_row(store, keeper):
    secret = SECRETS["str"][0]
    store.table("t", 4).put([secret, "other"], [ROW, -ROW])
    store.close()
    with Store(store.path) as store:
        store.table("t").delete([secret])
    with Store(store.path) as store:
        with contextlib.ExitStack() as stack:
            if keeper == "tag":
                store.tag("kept")
                stack.callback(store.delete_tag, "kept")
            elif keeper == "reader":
                stack.enter_context(Store(store.path, readonly=True))
            else:
                next(batches := iter(store.table("t").batches(1)))
                stack.callback(list, batches)
                del batches
            with pytest.raises(StoreError, match=r"tags \['kept'\]" if keeper == "tag" else "other readers"):
                store.compact()
            store.compact(erase=False)
        store.compact()
        assert not is_in(store, secret, ROW)
        with Store(store.path, readonly=True):
            store.compact()


def test_the_commands(store, capsys):
    def run(command, *arguments):
        return main([command, str(store.path), *arguments]), "".join(capsys.readouterr())

    store.table("t", 4).put([-5, 6, SECRETS["int"][0]], [-ROW, -ROW, ROW])
    store.close()
    assert run("delete", "t", "6", "six")[0] == 1
    assert "2 of 3 keys" in run("delete", "t", "--", "-5", "7", str(SECRETS["int"][0]))[1]
    with Store(store.path, readonly=True) as reader:
        assert list(reader.table("t")) == [6]
        status, printed = run("compact")
        assert status == 1 and "--no-erase" in printed and run("compact", "--no-erase")[0] == 0
    assert run("compact")[0] == 0 and not is_in(store, SECRETS["int"][0], ROW)
