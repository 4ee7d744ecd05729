import numpy as np
import pytest

from storage import Store, StoreError
from tests.storage.helpers import add, contents, fetch, make_keys, rows_for, use_small_blocks

both_key_types = pytest.mark.parametrize("kind", ["int", "str"])


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "db") as store:
        yield store


@both_key_types
@pytest.mark.parametrize("cache_bytes", [20_000, 1 << 20])
def test_rows_survive_spills_and_reopening(tmp_path, monkeypatch, kind, cache_bytes):
    use_small_blocks(monkeypatch)
    keys, rows = make_keys(kind, range(3000)), rows_for(range(3000))
    with Store(tmp_path, cache_bytes=cache_bytes) as store:
        table = store.table("t", 4)
        table.put(keys, rows)
        assert table.delete([*keys[:10], *keys[:3], *make_keys(kind, [-1])]) == 10
        np.testing.assert_array_equal(table.get(keys[10:]), rows[10:])
    with Store(tmp_path, readonly=True) as store:
        table = store.table("t")
        assert (len(table), table.key_type, table.dim) == (2990, kind, 4)
        assert keys[10] in table and keys[9] not in table
        assert sorted(table.keys()) == sorted(table) == sorted(keys[10:])
        np.testing.assert_array_equal(table.get(keys[10:]), rows[10:])


def test_any_str_is_a_key_of_its_own(store):
    keys = [
        "",
        " ",
        "\0",
        "a\0b",
        "a",
        "é",
        "\udcc3\udca9",
        "\ud83d",
        "😀",
        "\ud83d\ude00",
        "x" * 512,
        "y" * 700_000,
    ]
    table = store.table("t", 4)
    table.put(keys, rows_for(range(len(keys))))
    for _ in range(2):
        assert contents(table) == dict(zip(keys, rows_for(range(len(keys))).tolist(), strict=True))
        np.testing.assert_array_equal([table.get(key) for key in keys], rows_for(range(len(keys))))
        store.commit()


def test_integer_keys_cover_64_bits(store):
    table = store.table("t", 4)
    table.put([0, -(2**63), 2**63 - 1, -1], rows_for(range(4)))
    store.commit()
    np.testing.assert_array_equal(table.get(np.array([2**63, 2**64 - 1], np.uint64)), rows_for([1, 3]))
    np.testing.assert_array_equal(table.get(np.int8(-1)), rows_for([3])[0])
    with pytest.raises(ValueError, match="18446744073709551616 does not fit"):
        table.get([2**64])


def test_keys_and_rows_come_in_any_form(store):
    table, rows = store.table("t", 4), rows_for(range(6))
    keys = np.arange(6).reshape(2, 3)
    keys.flags.writeable = False
    table.put(keys.T, np.asfortranarray(rows.reshape(2, 3, 4).transpose(1, 0, 2), np.float64))
    for form in (keys, keys.tolist(), keys.astype(">i2"), keys.astype(object), [range(3), (3, 4, 5)]):
        np.testing.assert_array_equal(table.get(form), rows.reshape(2, 3, 4))
    np.testing.assert_array_equal(table.get(k for k in (5, 0)), rows[[5, 0]])
    np.testing.assert_array_equal(table.get(np.arange(6)[::2]), rows[::2])
    assert table.get([]).shape == (0, 4)
    table.put([], [])
    words = store.table("words", 4)
    words.put(np.array([["a", "b"]]), rows[None, :2])
    np.testing.assert_array_equal(words.get([["b"], ["a"]]), rows[[1, 0], None])


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_the_last_of_repeated_keys_wins(tmp_path, cache_bytes):
    with Store(tmp_path, cache_bytes=cache_bytes) as store:
        table = store.table("t", 1)
        table.put([1, 2, 1, 1], [[1], [2], [3], [4]])
        assert contents(table) == {1: [4], 2: [2]}


def test_missing_keys(store):
    table = store.table("t", 2)
    table.put(["a"], [[1, 2]])
    with pytest.raises(KeyError, match="table 't' has no key 'b' .and 1 more"):
        table.get(["a", "b", "c"])
    assert table.get(["b", "a"], default=0).tolist() == [[0, 0], [1, 2]]
    assert table.get("b", default=[7, 8]).tolist() == [7, 8]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.get(["a"]), TypeError, "has int keys, but got the str key 'a'"),
        (lambda t: t.put("a", [0, 0]), TypeError, "has int keys"),
        (lambda t: t.get([1.5]), TypeError, "1.5 .float"),
        (lambda t: t.get(np.ones(2)), TypeError, "array of float64"),
        (lambda t: t.get([True]), TypeError, "bool"),
        (lambda t: t.get(b"a"), TypeError, "bytes"),
        (lambda t: t.get([1, "a"]), TypeError, "all integers or all str"),
        (lambda t: t.get(["a", None]), TypeError, "None"),
        (lambda t: t.get([[1], [1, 2]]), ValueError, "rectangular"),
        (lambda t: t.get(1, default=[1, 2, 3]), ValueError, "default must"),
        (lambda t: t.put([1], [[1, 2, 3]]), ValueError, r"dimension 2.*\(1, 2\), got \(1, 3\)"),
        (lambda t: t.put([1], [["a", "b"]]), TypeError, "real numbers"),
        (lambda t: t.put([1], [[1e300, 0]]), ValueError, "1e.300 is too large"),
        (lambda t: t.batches(0), ValueError, "size must be at least 1"),
        (lambda t: t.prune(), ValueError, "min_count, max_age or max_rows"),
        (lambda t: t.store.table("t", 3), ValueError, "dim=2, but dim=3"),
        (lambda t: t.store.table("t", key_type="str"), ValueError, "key_type='int'"),
        (lambda t: t.store.table("t", dtype="float64"), ValueError, "dtype='float32'"),
        (lambda t: t.store.table("t", padding_key=1), ValueError, "has a row for 1"),
        (lambda t: t.store.table("u"), KeyError, "no table 'u', only .'t'.; give `dim`"),
        (lambda t: t.store.table("u", 0), ValueError, "dim must be between"),
        (lambda t: t.store.table("u", 2.0), TypeError, "dim must be an integer"),
        (lambda t: t.store.table("u", 2, init="he"), ValueError, "'uniform', 'normal', 'zeros'"),
        (lambda t: t.store.table("u", 2, init_scale=np.nan), ValueError, "init_scale"),
        (lambda t: t.store.table("u", 2, dtype=int), ValueError, "dtype must be one of"),
        (
            lambda t: t.store.table("u", 2, key_type="int", padding_key=""),
            TypeError,
            "does not suit int keys",
        ),
    ],
)
def test_bad_input_is_named_and_changes_nothing(store, call, error, message):
    table = store.table("t", 2)
    table.put(1, [1, 2])
    with pytest.raises(error, match=message):
        call(table)
    assert contents(table) == {1: [1, 2]} and store.tables() == ["t"]


def test_settings_persist(tmp_path):
    with Store(tmp_path) as store:
        table = store.table(
            "t", 3, dtype=np.float64, init="normal", seed=5, padding_key="<pad>", admit_after=4
        )
        table.frozen = True
        assert store.table("t") is table
        settings = table._open_table.settings
    with Store(tmp_path) as store:
        table = store.table("t", 3)
        assert table._open_table.settings == settings
        assert (table.frozen, table.key_type, table.padding_key, table.dtype) == (
            True,
            "str",
            "<pad>",
            np.float64,
        )
        store.table("t", admit_after=1)
    with Store(tmp_path) as store:
        assert store.table("t")._open_table.settings.admit_after == 1


@pytest.mark.parametrize("dim", [1, 3, 70_000])
def test_float16_rows_are_served_as_float32_and_not_trained(store, rng, dim):
    table, rows = store.table("t", dim, dtype="float16"), rng.standard_normal((5, dim)).astype(np.float16)
    table.put(range(5), rows)
    store.commit()
    for found in (table.get(range(5)), next(table.batches())[1]):
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, rows)
    with pytest.raises(StoreError, match="float16.*frozen"):
        add(table, [0])
    with pytest.raises(ValueError, match="70000 is too large"):
        table.put(0, np.full(dim, 70000.0))


@both_key_types
def test_batches_show_the_table_as_it_was(tmp_path, monkeypatch, kind):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("storage.format.segments.BATCH_BYTES", 2000)
    with Store(tmp_path, cache_bytes=8000) as store:
        table, keys = store.table("t", 4), make_keys(kind, range(500))
        table.put(keys, rows_for(range(500)))
        sizes = []
        for some, rows in table.batches(64):
            table.put(keys, table.get(keys) * 0 - 1)
            store.commit()
            np.testing.assert_array_equal(rows, rows_for([list(keys).index(key) for key in some]))
            sizes.append(len(some))
        assert sizes == [64] * 7 + [52]


def test_version_follows_the_rows(tmp_path):
    with Store(tmp_path / "db") as store:
        table = store.table("t", 1)
        seen = [table.version]
        for change in (
            lambda: table.put([1, 2], [[1], [2]]),
            lambda: add(table, [1]),
            lambda: fetch(table, np.array([3]), True),
            lambda: table.delete(2),
            lambda: table.prune(min_count=1),
        ):
            change()
            assert table.version not in seen
            seen.append(table.version)
        table.get(1), table.delete(99), table.prune(min_count=1), fetch(table, np.array([1]), True)
        store.compact()
        store.snapshot(tmp_path / "copy")
        assert table.version == seen[-1]
    for name in ("db", "copy"):
        with Store(tmp_path / name) as store:
            assert store.table("t").version == seen[-1]
            add(store.table("t"), [1])
            seen.append(store.table("t").version)
            assert len(set(seen)) == len(seen)
            seen[-2:] = seen[:-3:-1]


def test_deleting_a_table(store):
    table = store.table("t", 4)
    table.put([1], rows_for([1]))
    store.commit()
    store.delete_table("t")
    assert "t" not in store
    with pytest.raises(StoreError, match="was deleted"):
        table.get(1)
    with pytest.raises(KeyError, match="no table 't'"):
        store.delete_table("t")
    assert len(store.table("t", 2, key_type="str")) == 0


@pytest.mark.parametrize(
    "ids", [2**63, [1, 2**64 - 1], np.array([1, 2**63], np.uint64), [np.array([2**63], np.uint64)]]
)
def test_an_id_that_would_come_back_negative_gets_no_row(tmp_path, ids):
    with Store(tmp_path) as store:
        table, ids_array = store.table("t", 1), np.array(ids, np.uint64)
        with pytest.raises(ValueError, match=r"come back as -\d+.*ids.view\(np.int64\)"):
            table.put(ids, np.ones((*ids_array.shape, 1)))
        assert len(table) == 0
        table.put(ids_array.view(np.int64), np.ones((*ids_array.shape, 1)))
        assert set(table.keys().view(np.uint64)) == set(ids_array.flat) and table.get(ids).all()
