"""Snapshots for serving, and files of changes."""

import contextlib
import os
import shutil
import threading

import numpy as np
import pytest

import ag
import nn
import storage
from storage import CorruptStoreError, Store, StoreError
from storage.backend import Record, importing
from storage.format import change_file, codec
from tests.storage.helpers import add, assert_no_blob_is_leaked, contents, fetch, make_keys, use_small_blocks


@pytest.fixture
def source(tmp_path):
    with Store(tmp_path / "source") as store:
        yield store


def everything(store):
    """All that a copy shares with its source."""
    found = {"commit": store.stats()["commit"]}
    for table in map(store.table, store.tables()):
        keys = sorted(table)
        usage = table.counts(keys).tolist(), table.ages(keys).tolist()
        found["table", table.name] = contents(table), usage, table.version, table.frozen, table.key_type
    for name in store._session.records.names():
        found["record", name] = store._session.records.read(name).arrays["value"].tolist()
    return found


def copy_of(store, path, **options):
    store.commit()
    store.snapshot(path, **options)
    return Store(path)


def ship(source, copy):
    file = copy.path.with_name("changes")
    assert (
        source.export_changes(file, copy.stats()["commit"])
        == copy.apply_changes(file)
        == source.stats()["commit"]
    )
    return file.stat().st_size


def size_of(path):
    return (path / "data.mdb").stat().st_size


def model_on(store):
    return nn.Sequential(nn.StoredEmbeddingBag(store.table("words", 64)), nn.Linear(64, 2))


def train(model, keys):
    optimizer = nn.optim.Adam(model, lr=0.1)
    graph = ag.Graph()
    graph.backward((model(graph.constant(keys)) ** 2).sum())
    optimizer.step()


def test_a_snapshot_for_serving_is_small_and_works_as_it_is(source, tmp_path, rng):
    nn.attach(model := model_on(source), source)
    words, rows = source.table("words"), rng.normal(size=(20_000, 64)).astype(np.float32)
    words.put(range(20_000), rows * 10 ** rng.uniform(-2, 2, (20_000, 1)))
    source.table("other", 2).put(1, [1, 2])
    train(model, keys := rng.integers(20_001, size=(50, 3)))
    source.commit()
    rows = words.get(range(20_000))
    for dtype, error in (("float32", 0), ("float16", 2**-11), ("int8", 1 / 253.9)):
        assert source.snapshot(tmp_path / dtype, tables=["words"], dtype=dtype, state=False) == 1
        with Store(tmp_path / dtype, readonly=True) as copy:
            nn.attach(served := model_on(copy), copy)
            table, stats = copy.table("words"), copy.stats()
            assert (copy.tables(), table.dtype, stats["format"]) == (["words"], dtype, 3)
            assert (
                abs(table.get(range(20_000)) - rows) <= error * abs(rows).max(axis=1, keepdims=True)
            ).all()
            assert table.optimizer_state([0]) == {} and served[1].weight.payload is None
            assert (table.counts(keys) == words.counts(keys)).all() and copy.verify()["rows"] == len(words)
            expected = table.get(keys).mean(axis=1) @ model[1].weight.value.T + model[1].bias.value
            found = ag.compile(served, training=False, grad=False)(keys)
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert size_of(tmp_path / "int8") <= 0.4 * size_of(tmp_path / "float32")


def test_an_int8_table_is_read_written_and_exported_but_not_trained(source, tmp_path):
    table, largest = source.table("t", 3, dtype="int8"), np.finfo(np.float32).max
    rows = [[127, -64, 1], [0, 0, 0], [-largest, 0, largest], [1e-44, 0, 0]]
    table.put(list("abcd"), rows)
    np.testing.assert_allclose(table.get(list("abcd")), rows, rtol=1e-6, atol=1e-43)
    with pytest.raises(ValueError, match="int8, which has no room for the value nan"):
        table.put("e", [1, np.nan, 0])
    with pytest.raises(StoreError, match="int8 rows, which are for serving"):
        add(table, ["a"])
    storage.export_vectors(table, tmp_path / "t.vec")
    assert (
        storage.import_vectors(source, "u", tmp_path / "t.vec", dtype="int8").table.get("a").tolist()
        == rows[0]
    )


def test_a_snapshot_that_cannot_be_made_leaves_nothing(source, tmp_path):
    source.table("t", 1).put(1, [1e9])
    source.commit()
    for options, error, text in [
        ({"tables": ["t", "u"]}, KeyError, "no table 'u'"),
        ({"dtype": "int16"}, ValueError, "dtype must be one of"),
        ({"dtype": "float16"}, ValueError, "too large"),
    ]:
        with pytest.raises(error, match=text):
            source.snapshot(tmp_path / "copy", **options)
    assert os.listdir(tmp_path) == ["source"]


def change_at_random(store, kind, rng):
    name, other = (str(name) for name in rng.choice(list("abc"), 2, replace=False))
    table, keys = (
        store.table(name, None if name in store else 4),
        make_keys(kind, rng.choice(400, 40, replace=False)),
    )
    match rng.choice(
        ["put", "train", "create", "delete", "prune", "record", "commit", "rare"], p=[0.2, 0.2, *[0.1] * 6]
    ):
        case "put":
            table.put(keys, rng.normal(size=(40, table.dim)))
        case "train":
            add(table, keys, rng.normal())
        case "create":
            fetch(table, keys, True)
        case "delete":
            table.delete(keys)
        case "prune":
            table.prune(max_age=4)
        case "record":
            store._session.records.write(name, Record({}, {"value": rng.normal(size=3)}))
            store._session.records.delete(other)
        case "commit":
            store.commit()
        case _:
            change_a_whole_table(store, table, other, kind, rng)


def change_a_whole_table(store, table, other, kind, rng):
    choice = rng.integers(6)
    if choice < 2 and other in store:
        store.delete_table(other)
    if choice == 0:
        store.rename_table(table.name, other)
    elif choice == 1:
        store.copy_table(table, other, dim=table.dim + 1)
    elif choice == 2:
        with importing(store, table.name, 4, key_type=kind, replace=True) as load:
            load.add(make_keys(kind, range(40)), np.ones((40, 4)))
    elif choice == 3:
        table.frozen = True
        store.commit()
        table.frozen = False
    else:
        with Store(store.path, readonly=True) if choice == 4 else contextlib.nullcontext():
            store.compact(erase=False)


@pytest.mark.parametrize("kind", ["int", "str"])
def test_copies_follow_any_changes(tmp_path, monkeypatch, kind):
    """One copy takes changes often and passes them on. Another takes them seldom, and has only some tables."""
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("storage.engine.history.PAGE_BYTES", 1000)
    monkeypatch.setattr("storage.rows.keylog.MOST_BYTES", 6000)
    rng = np.random.default_rng(int(kind == "int"))
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(Store(tmp_path / "source", cache_bytes=10_000))
        source.table("a", 4)
        often, second, small = (
            stack.enter_context(copy_of(source, tmp_path / "often")),
            stack.enter_context(Store(shutil.copytree(tmp_path / "often", tmp_path / "second"))),
            stack.enter_context(copy_of(source, tmp_path / "small", tables=["a"], dtype="int8")),
        )
        for turn in range(1, 31):
            for _ in range(rng.integers(9)):
                change_at_random(source, kind, rng)
            source.commit()
            ship(source, often)
            assert everything(often) == everything(source)
            if turn % 5 == 0:
                ship(often, second)
                assert everything(second) == everything(source)
                ship(source, small)
                source.snapshot(tmp_path / f"{turn}", tables=["a"] * ("a" in source), dtype="int8")
                with Store(tmp_path / f"{turn}", readonly=True) as expected:
                    assert everything(small) == everything(expected)
        for store in (source, often, second, small):
            store.verify()
            assert_no_blob_is_leaked(store)


@pytest.mark.parametrize("how", ["put", "train"])
def test_a_file_has_only_what_changed_however_much_was_moved(source, tmp_path, monkeypatch, rng, how):
    use_small_blocks(monkeypatch, 1 << 14)
    nn.attach(model := model_on(source), source)
    nn.Param(np.zeros(100_000), name="unchanged", store=source)
    words = source.table("words")
    words.put(range(2000), rng.normal(size=(2000, 64)))
    with copy_of(source, tmp_path / "copy") as copy:
        for turn in range(16):
            keys = rng.choice(2000, 200, replace=False)
            train(model, keys[None]) if how == "train" else words.put(keys, rng.normal(size=(200, 64)))
            source.compact() if turn == 14 else source.commit()
            assert ship(source, copy) < 1.15 * 200 * 64 * 4
        assert everything(copy) == everything(source)


def test_since_reaches_back_as_far_as_stated(source, tmp_path, monkeypatch):
    for name, value in {
        "COMMITS": 10,
        "PAGE_BYTES": 500,
        "LEAST_BYTES": 20_000,
        "MOST_BYTES": 20_000,
    }.items():
        monkeypatch.setattr(f"storage.engine.history.{name}", value)
    table, file = source.table("t", 8), tmp_path / "file"
    table.put(range(5000), np.zeros((5000, 8)))
    for commit in range(1, 31):
        add(table, [commit])
        source.commit()
        assert commit - 15 <= source.stats()["oldest_since"] <= max(commit - 10, 0)
    oldest = source.stats()["oldest_since"]
    assert source.export_changes(file, oldest) == 30
    for since in (oldest - 1, 31):
        with pytest.raises(StoreError, match=f"at commit 30, .* since commit {oldest} at the earliest"):
            source.export_changes(tmp_path / "refused", since)
    for start in (0, 2000):
        table.delete(range(start, start + 2000))
        source.commit()
    assert source.stats()["oldest_since"] == 31 and not (tmp_path / "refused").exists()
    assert_no_blob_is_leaked(source)
    with pytest.raises(ValueError, match="lies in the store"):
        source.export_changes(source.path / "data.mdb", 31)


def test_only_a_copy_of_the_base_commit_takes_a_file(source, tmp_path):
    table, first, second = source.table("t", 1), tmp_path / "first", tmp_path / "second"
    with copy_of(source, tmp_path / "copy") as copy, Store(tmp_path / "other") as other:
        source.snapshot(tmp_path / "int8", dtype="int8")
        source.snapshot(tmp_path / "edited")
        for since, file in ((1, first), (2, second)):
            table.put(since, [since])
            source.commit()
            source.export_changes(file, since)
        other.table("t", 1)
        with pytest.raises(StoreError, match="uncommitted changes"):
            other.apply_changes(first)
        other.commit()
        with pytest.raises(StoreError, match="comes from another store"):
            other.apply_changes(first)
        with pytest.raises(StoreError, match="from commit 2 to 3, .* is at commit 1"):
            copy.apply_changes(second)
        with Store(tmp_path / "int8") as small, Store(tmp_path / "edited") as edited:
            small.apply_changes(first)
            small.export_changes(tmp_path / "rounded", 1)
            with pytest.raises(StoreError, match="another dtype"):
                copy.apply_changes(tmp_path / "rounded")
            edited.table("t").put(9, [9])
            edited.commit()
            with pytest.raises(StoreError, match="changes of its own"):
                edited.apply_changes(second)
        copy.apply_changes(first)
        with pytest.raises(StoreError, match="already has them"):
            copy.apply_changes(first)
        copy.commit()
        copy.compact()
        with Store(copy.path, readonly=True) as reader:
            copy.compact()
            with pytest.raises(StoreError, match="read-only"):
                reader.apply_changes(second)
        assert (
            copy.apply_changes(second) == 3 and ship(source, copy) and everything(copy) == everything(source)
        )


@pytest.fixture
def pending(source, tmp_path):
    """A copy, and the bytes of a file that changes everything in it."""
    table = source.table("t", 2)
    table.put(["a", "b", "c", *map(str, range(20))], np.ones((23, 2)))
    param = nn.Param(np.zeros(2), name="p", store=source)
    with copy_of(source, tmp_path / "copy") as copy:
        table.put("a", [1e9, 0])
        table.delete("b")
        param.replace_value(np.ones(2))
        source.commit()
        source.export_changes(tmp_path / "good", 1)
        before = everything(copy)
        yield copy, (tmp_path / "good").read_bytes()
        assert everything(copy) == before and not copy.stats()["uncommitted"]
        copy.apply_changes(tmp_path / "good")
        assert everything(copy) == everything(source)
        assert_no_blob_is_leaked(copy)


def test_a_damaged_or_foreign_file_changes_nothing(pending, tmp_path):
    (copy, good), file = pending, tmp_path / "bad"
    flipped = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(0, len(good), 3)]
    cut = [good[:i] for i in (*range(0, len(good), 13), len(good) - 16, len(good) - 1)]
    for data in (
        *flipped,
        *cut,
        good * 2,
        good.replace(b"\r\n", b"\n"),
        (copy.path / "data.mdb").read_bytes(),
    ):
        file.write_bytes(data)
        with pytest.raises(StoreError, match="is damaged|is not a file that export_changes wrote|has format"):
            copy.apply_changes(file)


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("commits", "base", None),
        ("table", "settings", {"dim": 3}),
        ("table", "kind", "unknown"),
        ("rows", "values", np.zeros((1, 1), np.float32)),
        ("rows", "usage", np.array([-1])),
        ("rows", "keys", np.array([1])),
        ("no rows", "lengths", np.array([1 << 30], np.uint32)),
        ("record", "name", 1),
    ],
)
def test_a_file_with_right_checksums_is_still_checked(pending, tmp_path, kind, field, value):
    with open(tmp_path / "good", "rb") as file:
        records = [codec.decode(data) for data in change_file.read(file, tmp_path)]
    (record,) = (record for record in records if record.meta["kind"] == kind)
    (record.arrays if isinstance(value, np.ndarray) else record.meta)[field] = value
    with open(tmp_path / "bad", "wb") as file:
        change_file.write(file, records)
    with pytest.raises(CorruptStoreError, match="makes no sense"):
        pending[0].apply_changes(tmp_path / "bad")


def test_changes_that_a_copy_cannot_hold_are_refused_whole(pending, tmp_path):
    pending[0].snapshot(tmp_path / "halves", dtype="float16")
    with Store(tmp_path / "halves") as halves:
        with pytest.raises(ValueError, match="float16, for which the value 1e.09 is too large"):
            halves.apply_changes(tmp_path / "good")
        assert "b" in halves.table("t") and halves.stats()["commit"] == 1


def test_the_store_that_applies_changes_serves_meanwhile(source, tmp_path, monkeypatch):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("storage.engine.applying.BUFFER_BYTES", 20_000)
    table, param = source.table("t", 2), nn.Param(np.zeros(2, np.float32), name="p", store=source)
    table.put(range(1000), np.zeros((1000, 2)))
    with copy_of(source, tmp_path / "copy") as copy:
        served, own, seen = copy.table("t"), nn.Param(np.zeros(2, np.float32), name="p", store=copy), []

        def follow():
            for value in range(1, 9):
                table.put(range(1000), np.full((1000, 2), value))
                param.replace_value(np.full(2, value))
                source.commit()
                ship(source, copy)

        thread = threading.Thread(target=follow)
        thread.start()
        while thread.is_alive():
            seen.append(np.ptp(served.get(range(1000))))
            with copy.hold():
                seen.append(np.ptp([served.get(999), own.value]))
        assert not any(seen) and own.value.tolist() == served.get(0).tolist() == [8, 8]


def test_a_writer_ships_the_changes_that_it_has_not_committed(tmp_path):
    with storage.Store(tmp_path / "a") as store:
        (table := store.table("t", 1)).put([1, 2], [[1.0], [2.0]])
        store.commit()
        table.delete(1)
        since = store.snapshot(tmp_path / "copy")
        table.put(3, [3.0])
        newest = store.export_changes(tmp_path / "changes", since)
        assert store.snapshot(tmp_path / "unchanged") == newest == since + 1
    with storage.Store(tmp_path / "copy") as copy:
        assert contents(copy.table("t")) == {2: [2]}
        copy.apply_changes(tmp_path / "changes")
        assert contents(copy.table("t")) == {2: [2], 3: [3]}


def test_a_copy_with_changes_of_its_own_is_told_to_take_a_snapshot(tmp_path):
    with storage.Store(tmp_path / "a") as store:
        store.table("t", 1).put(1, [1.0])
        since = store.snapshot(tmp_path / "copy")
        store.table("t").put(2, [2.0])
        store.export_changes(tmp_path / "changes", since)
        store.table("t").put(3, [2.0])
        store.export_changes(tmp_path / "later", since + 1)
    with storage.Store(tmp_path / "copy") as copy:
        with pytest.raises(storage.StoreError, match="export the changes since that one"):
            copy.apply_changes(tmp_path / "later")
        copy.table("t").delete(1)
        copy.commit()
        for name in ("changes", "later"):
            with pytest.raises(storage.StoreError, match="changes of its own.*ship a new snapshot"):
                copy.apply_changes(tmp_path / name)
