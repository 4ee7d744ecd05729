import tracemalloc

import numpy as np
import pytest

import nn
import storage
from tests.nn.checkpoint import writers as w
from tests.nn.checkpoint.models import Net, refused

ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)


@pytest.fixture
def store(tmp_path):
    with storage.Store(tmp_path / "db") as store:
        yield store


def make(store, **options):
    return Net(words=nn.StoredEmbedding(store.table("words", dim=3, **options)), out=nn.Linear(3, 1))


def with_rows(model, rows=ROWS):
    return {name: value + 1 for name, value in model.state_dict().items()} | {"words.weight": rows}


def test_a_table_is_referred_to_by_its_version(store, path):
    model = make(store)
    model.words.table.put(range(5), ROWS)
    nn.save(model, path)
    assert sorted(nn.read_checkpoint(path)) == ["out.bias", "out.weight"]
    store.commit()
    assert "words.weight" in nn.load(make(store), path).loaded

    model.words.table.put([0], ROWS[1:2])
    other = make(store)
    with refused(other, r"(?s)words.weight \(StoredEmbedding\): .*version.*allow_changed_tables"):
        nn.load(other, path)
    nn.load(other, path, allow_changed_tables=True)
    w.assert_same(other.state_dict(), model.state_dict())
    dense = Net(words=nn.Embedding(5, 3), out=nn.Linear(3, 1))
    with refused(dense, "only a reference to the stored table 'words'"):
        nn.load(dense, path)


def test_a_whole_model_moves_as_a_file_and_a_snapshot(store, path, tmp_path):
    model = make(store)
    model.words.table.put(range(5), ROWS)
    nn.save(model, path)
    store.commit()
    store.snapshot(tmp_path / "copy")
    with storage.Store(tmp_path / "copy", readonly=True) as copy:
        moved = make(copy)
        nn.load(moved, path)
        np.testing.assert_array_equal(moved.words.table.get(range(5)), ROWS)
        with refused(moved, "read-only"):
            nn.load(moved, with_rows(moved))
    with storage.Store(tmp_path / "unrelated") as unrelated:
        other = make(unrelated)
        other.words.table.put(range(5), -ROWS)
        with refused(other, "version"):
            nn.load(other, path)


def test_only_a_file_must_account_for_tables(store, path):
    model = make(store)
    state = model.state_dict()
    del state["words.weight_version"]
    assert model.load_state_dict(state).kept == ["words.weight"]
    with refused(model, r"words.weight \(StoredEmbedding\): shape \(any, 3\)"):
        nn.load(model, w.write_zip(path, state))


@pytest.mark.parametrize(
    "keys", [None, list("abcde"), np.array([9, -1, 2**62, 0, 4])], ids=["rows", "str", "int"]
)
def test_a_matrix_goes_into_a_table(keys, store, path, monkeypatch):
    monkeypatch.setattr("storage.inputs.tensors.BLOCK_BYTES", 24)
    model = make(store)
    nn.load(
        model,
        w.write_zip(path, with_rows(model)),
        table_keys=None if keys is None else {"words.weight": keys},
    )
    np.testing.assert_array_equal(model.words.table.get(range(5) if keys is None else keys), ROWS)
    assert len(model.words.table) == 5


@pytest.mark.parametrize("keys", [range(5), np.arange(5), list("ab0de")], ids=["range", "array", "str"])
def test_the_padding_row_is_left_out(keys, store):
    model, rows = (
        make(store, padding_key=list(keys)[2] if isinstance(keys, list) else 2),
        ROWS * (ROWS[:, :1] != 6),
    )
    nn.load(model, with_rows(model, rows), table_keys={"words.weight": keys})
    np.testing.assert_array_equal(model.words.table.get(keys), rows)
    assert len(model.words.table) == 4


@pytest.mark.parametrize(
    ("options", "rows", "keys", "message"),
    [
        ({}, ROWS[:, :2], None, r"the model has \(any, 3\), the file has \(5, 2\)"),
        ({}, ROWS.astype(np.int64), None, "Wrong dtype"),
        ({"key_type": "str"}, ROWS, None, "has str keys; give one for each row"),
        ({}, ROWS, list("abc"), "3 keys for 5 rows"),
        ({}, ROWS, list("abcda"), "1 repeated keys"),
        ({}, ROWS, [1, 2, 3, 4, "a"], "all str or all"),
        ({}, ROWS, dict.fromkeys("abcde"), "in the order of the rows"),
        ({"padding_key": 1}, ROWS, None, "row 1 is not zero"),
        ({"dtype": np.float16}, ROWS * 1e4, None, "does not fit in float16"),
    ],
)
def test_a_matrix_that_does_not_fit_changes_nothing(options, rows, keys, message, store):
    model = make(store, **options)
    with refused(model, message):
        nn.load(model, with_rows(model, rows), table_keys=keys and {"words.weight": keys})
    assert len(model.words.table) == 0


def test_a_large_matrix_is_streamed(tmp_path, path, rng):
    rows = rng.random((65536, 256), np.float32)
    w.write_zip(path, {"weight": rows})
    with storage.Store(tmp_path / "db", cache_bytes=4 << 20) as store:
        store.table("warm", dim=256).put(np.arange(20000), rows[:20000])  # so that compiling is not counted
        layer = nn.StoredEmbedding(store.table("large", dim=256))
        tracemalloc.start()
        nn.load(layer, path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < rows.nbytes / 2
        np.testing.assert_array_equal(layer.table.get(np.arange(len(rows))), rows)
