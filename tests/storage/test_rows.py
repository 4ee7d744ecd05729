"""The rows that `nn` trains: creation, state, admission and pruning."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from storage import Store
from storage.backend import Column, PackedKeys, copy_table, importing
from tests.storage.helpers import (
    COUNTER,
    add,
    assert_no_blob_is_leaked,
    contents,
    fetch,
    lent,
    make_keys,
    read_state,
    rows_for,
    use_small_blocks,
)

both_key_types = pytest.mark.parametrize("kind", ["int", "str"])


@both_key_types
def test_a_new_row_depends_on_seed_and_key_alone(tmp_path, kind):
    keys = make_keys(kind, range(2000))
    with Store(tmp_path) as store:
        one, other, unseeded = (
            store.table(name, 16, seed=seed) for name, seed in zip("abc", (1, 1, None), strict=True)
        )
        rows, present = fetch(one, keys, True)
        assert present.all() and len(one) == 2000
        np.testing.assert_array_equal(fetch(other, keys[::-1], True)[0], rows[::-1])
        np.testing.assert_array_equal(one.get(keys), rows)
        assert abs(np.corrcoef(fetch(unseeded, keys, True)[0].ravel(), rows.ravel())[0, 1]) < 0.03
        assert abs(rows).max() <= 1 / 16 and rows.std() == pytest.approx(1 / 16 / 3**0.5, rel=0.02)
        normal = fetch(store.table("n", 16, init="normal", init_scale=2), keys, True)[0]
        assert normal.std() == pytest.approx(2, rel=0.02) and abs(normal.mean()) < 0.05
        assert (abs(normal) > 4).mean() == pytest.approx(0.0455, abs=0.005)
        assert not fetch(store.table("z", 16, init="zeros"), keys, True)[0].any()


@both_key_types
@pytest.mark.parametrize("cache_bytes", [3000, 30_000, 1 << 22])
def test_adam_matches_memory_whatever_the_cache(tmp_path, monkeypatch, rng, kind, cache_bytes):
    use_small_blocks(monkeypatch, 2048)
    columns = (Column("t", 1, np.int32), Column("m", 3, np.float32), Column("v", 3, np.float32, 0.1))
    expected = [rows_for(range(400), 3), *(np.full((400, c.width), c.fill, c.dtype) for c in columns)]

    def adam(at, gradient, values, t, m, v):
        t[at] += 1
        m[at] = 0.9 * m[at] + 0.1 * gradient
        v[at] = 0.99 * v[at] + 0.01 * gradient**2
        values[at] -= m[at] / (1 - 0.9 ** t[at]) / np.sqrt(v[at])

    store = Store(tmp_path, cache_bytes=cache_bytes)
    store.table("t", 3).put(make_keys(kind, range(400)), expected[0])
    for step in range(60):
        numbers = np.unique(rng.zipf(1.2, 60) % 400)
        gradient = rng.standard_normal((len(numbers), 3), np.float32)
        adam(numbers, gradient, *expected)

        with lent(store.table("t"), make_keys(kind, numbers), columns) as (slots, values, state):
            adam(slots, gradient, values, *state)
        if step % 20 == 19:
            store.close()
            store = Store(tmp_path, cache_bytes=cache_bytes)
    with store:
        keys = make_keys(kind, range(400))
        state = read_state(store.table("t"), keys)
        for found, wanted in zip([store.table("t").get(keys), *state.values()], expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_state_can_be_added_later_and_cleared(tmp_path):
    def steps():
        return read_state(table, [1, 2, 3])["steps"].ravel().tolist()

    with Store(tmp_path) as store:
        table = store.table("t", 4)
        rows = table._open_table
        table.put([1, 2, 3], rows_for([1, 2, 3]))
        add(table, [1, 2])
        rows.rule = "adam"
        store.commit()
        late = Column("late", 3, np.uint8, 7)
        with lent(table, [1], (late,)) as (slots, _, state):
            state[0][slots] = 9
        with (
            pytest.raises(ValueError, match="clear its state first"),
            lent(table, [1], (late._replace(width=2),)),
        ):
            pass
        table.put(2, np.zeros(4))
    with Store(tmp_path) as store:
        table = store.table("t")
        rows = table._open_table
        assert (rows.rule, steps()) == ("adam", [1, 0, 0])
        assert read_state(table, [1, 3])["late"].tolist() == [[9] * 3, [7] * 3]
        rows.clear_state()
        assert (rows.rule, read_state(table, [1])) == (None, {})
        add(table, [3])
        assert steps() == [0, 0, 1]
        store.compact()
        assert steps() == [0, 0, 1]


@pytest.mark.parametrize(("padding", "key"), [(0, 1), ("", "a")])
@pytest.mark.parametrize("admit_after", [1, 2])
def test_the_padding_key_never_gets_a_row(tmp_path, padding, key, admit_after):
    with Store(tmp_path) as store:
        table = store.table("t", 2, padding_key=padding, admit_after=admit_after)
        for _ in range(3):
            rows, present = fetch(table, table._open_table.as_keys([padding, key]), True)
            add(table, [padding, key])
        assert present.tolist() == [False, True] and not rows[0].any()
        assert list(table) == [key] and not table.get(padding).any()
        with pytest.raises(ValueError, match="padding key"):
            table.put(padding, [1, 1])


def test_a_frozen_table_does_not_grow(tmp_path):
    with Store(tmp_path) as store:
        table = store.table("t", 1)
        table.frozen = True
        table.put(1, [5])
        assert fetch(table, np.array([1, 2]), True)[1].tolist() == [True, False]
        assert contents(table) == {1: [5]}


@both_key_types
def test_admission_counts_exactly_across_spills_and_reopening(tmp_path, rng, kind):
    seen, steps = np.zeros(300, int), np.zeros(300, int)
    for _ in range(4):
        with Store(tmp_path, cache_bytes=4000) as store:
            table = store.table("t", 1, admit_after=4, init="zeros")
            for _ in range(3):
                numbers, counts = np.unique(rng.integers(300, size=100), return_counts=True)
                present = fetch(table, make_keys(kind, numbers), True)[1]
                np.testing.assert_array_equal(present, seen[numbers] >= 4)
                add(table, make_keys(kind, numbers), counts=counts)
                steps[numbers] += present
                seen[numbers] += counts
    with Store(tmp_path) as store:
        table, admitted = store.table("t"), np.flatnonzero(seen >= 4)
        assert contents(table) == dict(
            zip(make_keys(kind, admitted), steps[admitted, None].tolist(), strict=True)
        )
        assert store.stats()["tables"]["t"]["awaiting_admission"] == ((seen > 0) & (seen < 4)).sum()
        table.prune(min_count=6)
        assert set(table) == set(make_keys(kind, np.flatnonzero(seen >= 6)))
        assert store.stats()["tables"]["t"]["awaiting_admission"] == 0


@pytest.mark.parametrize("commit", [False, True])
def test_pruning_by_count_and_age_spares_imported_rows(tmp_path, commit):
    with Store(tmp_path) as store:
        with importing(store, "t", 4, key_type="int") as load:
            load.add([100, 101], rows_for([100, 101]))
        table = load.table
        fetch(table, np.arange(4), True)
        add(table, [0, 1, 100], counts=np.array([5, 1, 1]))
        add(table, [2], counts=np.array([2]))
        add(table, [3], counts=np.array([2]))
        if commit:
            store.commit()
        assert (table.prune(min_count=2), sorted(table)) == (1, [0, 2, 3, 100, 101])
        assert (table.prune(max_age=1), sorted(table)) == (1, [2, 3, 100, 101])
        assert (table.prune(max_age=0, include_imported=True), sorted(table)) == (3, [3])
    with Store(tmp_path) as store:
        assert list(store.table("t")) == [3] and store.verify()["rows"] == 1


@both_key_types
def test_no_update_is_lost_or_seen_in_half(tmp_path, jumpy_threads, kind):
    keys, start = make_keys(kind, range(60)), threading.Barrier(4)
    with Store(tmp_path, cache_bytes=6000) as store:
        table = store.table("t", 8, init="zeros")

        def work(_):
            start.wait()
            for _ in range(25):
                rows, present = fetch(table, keys, True)
                assert present.all() and (rows == rows[:, :1]).all()
                add(table, keys)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert len(table) == 60 and (table.get(keys) == 100).all()
        assert (read_state(table, keys)["steps"] == 100).all()


def test_tables_share_one_cache(tmp_path):
    with Store(tmp_path, cache_bytes=200_000) as store:
        tables = [store.table(name, dim) for name, dim in (("a", 4), ("b", 64), ("c", 16))]
        for step in range(60):
            for table in tables[: 1 + step // 20]:
                fetch(table, make_keys("str", range(100 * step, 100 * step + 100)), True)
                assert store.stats()["cache_used_bytes"] <= 200_000
        assert [len(table) for table in tables] == [6000, 4000, 2000]
        assert store.stats()["spills"] < 50


def test_new_state_does_not_outgrow_the_cache(tmp_path):
    with Store(tmp_path, cache_bytes=200_000) as store:
        table = store.table("t", 16)
        table.put(range(1500), rows_for(range(1500), 16))
        with lent(table, [1], (Column("m", 32, np.float32),)):
            assert store.stats()["cache_used_bytes"] <= 200_000
        np.testing.assert_array_equal(table.get(range(1500)), rows_for(range(1500), 16))


def test_a_tiny_table_takes_little_memory(tmp_path):
    with Store(tmp_path) as store:
        store.table("t", 64).put(range(10), np.ones((10, 64)))
        assert store.table("t")._open_table.keyspaces["rows"].cache.arrays[0].nbytes < 20_000


@both_key_types
def test_splitting_and_merging_keeps_rows_whole(tmp_path, kind):
    keys = make_keys(kind, range(300))
    with Store(tmp_path / "all") as store, Store(tmp_path / "0") as even, Store(tmp_path / "1") as odd:
        table = store.table("t", 4, admit_after=2)
        table.put(keys[:200], rows_for(range(200)))
        add(table, keys[100:])
        table._open_table.rule = "counting"
        shards = copy_table(
            table, [even, odd], lambda some: np.array([int(str(key)[-1]) % 2 for key in some])
        )
        assert [len(shard) for shard in shards] == [100, 100]
        with Store(tmp_path / "merged", cache_bytes=5000) as target:
            for shard in shards:
                (merged,) = copy_table(shard, [target])
            for each in (table, merged):
                add(each, keys[250:])  # the second sighting
                each.prune(min_count=1, include_imported=True)
            assert contents(merged) == contents(table) and len(table) == 150
            assert merged._open_table.rule == "counting"
            states = [read_state(each, keys)[COUNTER[0].name] for each in (table, merged)]
            np.testing.assert_array_equal(*states)


def test_an_import_of_rising_keys_still_finds_duplicates(tmp_path):
    blocks, first = [[-5, 3, 3], [3, 4], [9, 5, 9], [-5], [9], [10, 2**63 - 1], [2**63 - 1, 10]], {}
    with Store(tmp_path / "db") as store:
        with importing(store, "t", 1, key_type="int") as load:
            for number, keys in enumerate(blocks):
                load.add(keys, np.full((len(keys), 1), number, np.float32))
                first = dict.fromkeys(keys, number) | first
        assert load.duplicates == 14 - len(first) and len(load.table) == len(first)
        assert load.table.get(list(first)).ravel().tolist() == list(first.values())


def test_an_import_keeps_order_and_the_first_of_duplicates(tmp_path, monkeypatch, rng):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("storage.engine.copying.BUFFER_BYTES", 30_000)
    numbers = rng.integers(3000, size=4000)
    first = np.sort(np.unique(numbers, return_index=True)[1])
    with Store(tmp_path / "db", cache_bytes=0) as store:
        with importing(store, "t", 4, key_type="str") as load:
            for start in range(0, 4000, 500):
                load.add(make_keys("str", numbers[start : start + 500]), rows_for(range(start, start + 500)))
                store.commit()
            assert "t" not in store
        assert load.duplicates == 4000 - len(first)
        assert_no_blob_is_leaked(store)
        store.snapshot(tmp_path / "copy")
    with Store(tmp_path / "copy") as store:
        ((keys, rows),) = store.table("t").batches(5000)
        assert keys == make_keys("str", numbers[first])
        np.testing.assert_array_equal(rows, rows_for(first))


@pytest.mark.parametrize(
    "tokens", [[b"a", "é".encode(), b""], [b"\xc3", b"\xa9"], [b"\xff", b"\xed\xb3\xbf"]]
)
def test_packed_keys_are_read_with_surrogateescape(tmp_path, tokens):
    data, offsets = np.frombuffer(b"".join(tokens), np.uint8), np.cumsum([0, *map(len, tokens)])
    with Store(tmp_path) as store:
        with importing(store, "t", 4, key_type="str") as load:
            load.add(PackedKeys(data, offsets), rows_for(range(len(tokens))))
            with pytest.raises(ValueError, match="offsets"):
                load.add(PackedKeys(data, offsets + 1), rows_for(range(len(tokens))))
        keys = [token.decode("utf-8", "surrogateescape") for token in tokens]
        assert load.table.keys() == keys
        np.testing.assert_array_equal(load.table.get(keys), rows_for(range(len(tokens))))


def test_an_interrupted_import_leaves_the_old_table(tmp_path, monkeypatch):
    monkeypatch.setattr("storage.engine.copying.BUFFER_BYTES", 10_000)
    with Store(tmp_path) as store:
        table = store.table("t", 4)
        table.put([1], rows_for([1]))
        with pytest.raises(ValueError, match="replace=True"), importing(store, "t", 4, key_type="int"):
            pass
        with pytest.raises(KeyboardInterrupt), importing(store, "t", 4, key_type="int", replace=True) as load:
            load.add(range(1000), rows_for(range(1000)))
            store.commit()
            raise KeyboardInterrupt
        assert list(table) == [1]
        store.commit()
        assert_no_blob_is_leaked(store)
        with importing(store, "t", 4, key_type="int", replace=True) as load:
            load.add([2], rows_for([2]))
        assert load.table is table and list(table) == [2]
        assert_no_blob_is_leaked(store)
