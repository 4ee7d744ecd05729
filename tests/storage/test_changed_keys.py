"""`Table.changes` keeps a copy of a table right, and lists no more than it must."""

import numpy as np
import pytest

from storage import Store, StoreError
from tests.storage.helpers import add, make_keys, use_small_blocks


def rows_of(table):
    return {key: table.get(key).tolist() for key in table}


def follow(table, copy, since):
    changes = table.changes(since)
    for key in list(copy) if changes.is_whole else changes.deleted:
        copy.pop(key, None)
    copy.update(zip(changes.changed, table.get(changes.changed).tolist(), strict=True))
    assert copy == rows_of(table)
    return changes


@pytest.mark.parametrize("kind", ["int", "str"])
def test_it_lists_what_was_trained_put_and_deleted_on_a_writer_and_on_a_replica(
    tmp_path, monkeypatch, rng, kind
):
    def keys(count):
        return sorted(set(np.asarray(make_keys(kind, rng.integers(400, size=count))).tolist()))

    use_small_blocks(monkeypatch)
    with Store(tmp_path / "store", cache_bytes=10_000) as store:
        table, copies = store.table("t", 2), ({}, {})
        table.put(first := keys(500), rng.normal(size=(len(first), 2)))
        since = store.snapshot(tmp_path / "replica")
        with Store(tmp_path / "replica") as replica, Store(tmp_path / "replica", readonly=True) as reader:
            assert (
                follow(table, copies[0], None).is_whole
                and follow(reader.table("t"), copies[1], None).commit == since
            )
            for _ in range(8):
                touched, before = set(), set(table)
                for _ in range(rng.integers(1, 4)):
                    add(table, trained := [key for key in keys(30) if key in table])
                    table.put(put := keys(10), rng.normal(size=(len(put), 2)))
                    table.delete(keys(10))
                    touched |= {*trained, *put}
                    if rng.random() < 0.5:
                        store.commit()
                found = [follow(table, copies[0], since)]
                store.export_changes(tmp_path / "changes", since)
                replica.apply_changes(tmp_path / "changes")
                assert not len(reader.table("t").changes(since).changed)
                reader.refresh()
                with reader.hold(), replica.hold():
                    found += [follow(reader.table("t"), copies[1], since), replica.table("t").changes(since)]
                since = store.stats()["commit"]
                assert [changes.is_whole for changes in found] == [False] * 3
                for changes in found:
                    assert list(changes.changed) == sorted(touched & set(table))
                    assert before - set(table) <= set(changes.deleted) <= (before | touched) - set(table)
                    assert changes.commit == since


def test_it_gives_all_keys_where_the_history_cannot_tell(tmp_path):
    with Store(tmp_path / "store") as store:
        table, copy = store.table("t", 1), {}
        assert table.changes(None).is_whole
        table.put(range(100), np.ones((100, 1)))
        since = follow(table, copy, 0).commit
        store.table("other", 1).put(1, [1])
        store.commit()
        assert not len((changes := follow(table, copy, since)).changed) and not changes.is_whole
        assert follow(table, copy, since + 100).is_whole
        table.delete(5)
        store.compact()  # It erases the key from the history too.
        changes = follow(table, copy, since)
        assert changes.is_whole
        store.tag("before")
        table.put([6, 200], [[2], [2]])
        since = follow(table, copy, changes.commit).commit
        store.roll_back("before")
        assert follow(table, copy, since).deleted.tolist() == [200]
        store.snapshot(tmp_path / "snapshot")
        with Store(tmp_path / "snapshot", readonly=True) as snapshot:
            assert follow(snapshot.table("t"), copy, since).is_whole
        with pytest.raises(TypeError, match="since must be an integer"):
            table.changes("monday")
    with pytest.raises(StoreError, match="closed"):
        table.changes(since)
