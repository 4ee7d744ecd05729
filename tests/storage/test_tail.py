"""A small commit keeps its rows in the table's root, and nothing else can tell."""

import numpy as np
import pytest

from storage import CorruptStoreError, Store
from storage.__main__ import main
from tests.storage.helpers import (
    add,
    assert_no_blob_is_leaked,
    blobs_named_by,
    contents,
    make_keys,
    read_state,
    rows_for,
)

ROWS = 20_000


@pytest.fixture(params=["int", "str"])
def kind(request):
    return request.param


@pytest.fixture
def store(tmp_path, kind):
    """Its table has segments, and a tail with a trained, a put and a new row."""
    with Store(tmp_path / "db") as store:
        table = store.table("t", 4)
        table.put(make_keys(kind, range(ROWS)), rows_for(range(ROWS)))
        store.commit()
        table.delete(make_keys(kind, [3]))
        store.commit()
        add(table, make_keys(kind, [1]))
        table.put(make_keys(kind, [2, ROWS]), np.full((2, 4), 0.4321))
        store.commit()
        assert store.stats()["tables"]["t"]["cached_rows"] == 3
        yield store


def test_a_small_commit_is_one_transaction_and_adds_no_segment(store, kind):
    table, file = store.table("t"), store._session.view.file
    segments, transaction = store.stats()["tables"]["t"]["segments"], file.newest().transaction
    for number in range(10, 30):
        table.put(make_keys(kind, [number]), np.zeros((1, 4)))
        store.commit()
    assert file.newest().transaction == transaction + 20
    assert store.stats()["tables"]["t"]["segments"] == segments


def test_a_reader_has_the_rows_with_their_counts_and_state(store, kind):
    keys = make_keys(kind, [0, 1, 2, 3, ROWS])
    with Store(store.path, readonly=True) as reader:
        table = reader.table("t")
        assert table.get(keys, default=-1)[:, 0].tolist() == [
            0,
            9,
            np.float32(0.4321),
            -1,
            np.float32(0.4321),
        ]
        assert (
            table.counts(keys).tolist() == [0, 1, 0, 0, 0] and len(table) == reader.verify()["rows"] == ROWS
        )
        assert read_state(table, keys[:3])["steps"].ravel().tolist() == [0, 1, 0]


@pytest.mark.parametrize("reopen", [False, True])
def test_only_the_rows_that_changed_since_are_listed(store, kind, reopen):
    if reopen:
        store.close()
    with Store(store.path) if reopen else store as writer:
        table, since = writer.table("t"), writer.stats()["commit"]
        table.put(make_keys(kind, [2]), np.full((1, 4), 0.4321))  # It has these values already.
        changes = table.changes(since)
        assert list(changes.changed) == list(make_keys(kind, [2])) and not len(changes.deleted)
        table.put(
            keys := make_keys(kind, range(1000, 2000)), rows_for(range(1000))
        )  # The tail joins a segment.
        assert list(table.changes(changes.commit).changed) == list(keys)


def test_salvage_keeps_the_tail(store, tmp_path):
    main(["salvage", str(store.path), str(tmp_path / "saved")])
    with Store(tmp_path / "saved") as saved:
        assert contents(saved.table("t")) == contents(store.table("t"))


def test_a_damaged_tail_is_an_error_that_names_the_table(store):
    store.close()
    data = bytearray((file := store.path / "data.mdb").read_bytes())
    data[data.index(np.float32(0.4321).tobytes())] ^= 1
    file.write_bytes(data)
    with Store(store.path, readonly=True) as reader, pytest.raises(CorruptStoreError, match="table 't'"):
        reader.table("t")


def test_the_commit_after_pruning_frees_the_segments(store):
    assert store.table("t").prune(min_count=1, include_imported=True) == ROWS - 1
    store.commit()
    assert store.stats()["tables"]["t"]["segments"] == 1


def test_small_deletions_free_the_segments_though_the_store_is_opened_for_each(tmp_path):
    with Store(tmp_path) as store:
        store.table("t", 256).put(range(500), np.ones((500, 256)))
    for start in range(0, 500, 5):
        with Store(tmp_path) as store:
            store.table("t").delete(range(start, start + 5))
    with Store(tmp_path) as store:
        assert store.stats()["tables"]["t"]["stored_bytes"] == 0


@pytest.mark.parametrize("readonly", [False, True])
def test_no_read_writes_a_tail_out(store, kind, monkeypatch, readonly):
    for module in ("search.rows", "engine.open_table"):
        monkeypatch.setattr(f"storage.{module}.MOST_COPIED_BYTES", 0)
    before = (store.path / "data.mdb").read_bytes()
    with Store(store.path, readonly=True) as reader:
        table = (reader if readonly else store).table("t")
        assert len(table.subset(make_keys(kind, [1, 2] * 100))) == 2 and len(table.keys()) == ROWS
        assert len(table.search(np.ones((1, 4)), 3)[0][0]) == 3
    assert (store.path / "data.mdb").read_bytes() == before


@pytest.mark.parametrize("seed", range(3))
def test_tables_that_take_turns_in_a_small_cache_agree_with_dicts(tmp_path, kind, seed):
    """A table that needs room must not have the tail of an unchanged one written out."""
    rng, models = np.random.default_rng(seed), [{}, {}, {}]
    with Store(tmp_path, cache_bytes=40_000) as store, Store(tmp_path, readonly=True) as reader:
        tables = [store.table(str(k), 4) for k in range(len(models))]
        for step in range(60):
            k, numbers = rng.integers(len(models)), np.unique(rng.integers(900, size=rng.choice([1, 5, 600])))
            keys = np.asarray(make_keys(kind, numbers)).tolist()
            tables[k].put(keys, rows := rows_for(numbers) + step)
            models[k].update(zip(keys, rows.tolist(), strict=True))
            if rng.random() < 0.3:
                tables[k].delete(keys[0]), models[k].pop(keys[0])
            store.commit()
            reader.refresh()
            assert_no_blob_is_leaked(store)
            with Store(tmp_path, readonly=True) as fresh:
                assert blobs_named_by(fresh) == blobs_named_by(store)
            for each in (store, reader):
                assert [contents(each.table(table.name)) for table in tables] == models
        assert store.stats()["spills"] and reader.verify()
