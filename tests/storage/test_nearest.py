import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import storage
from tests.storage.helpers import use_small_blocks


@pytest.fixture
def store(tmp_path):
    with storage.Store(tmp_path / "store") as store:
        yield store


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("k", [0, 1, 7, 1000])
def test_agrees_with_scipy(store, rng, monkeypatch, dtype, k):
    use_small_blocks(monkeypatch)
    keys, rows = rng.permutation(300) - 100, rng.normal(size=(300, 9)).astype(dtype)
    table = store.table("rows", dim=9, dtype=dtype)
    table.put(keys[:200], rows[:200])
    store.commit()
    table.put(keys[200:], rows[200:])
    cosines = 1 - cdist(rows[:1].astype(float), rows.astype(float), "cosine")[0]
    order = np.argsort(-cosines)
    for query, expected in ((rows[0], order[:k]), (keys[0], order[1 : k + 1])):
        found = table.nearest(query, k)
        assert [key for key, _ in found] == keys[expected].tolist()
        np.testing.assert_allclose([cosine for _, cosine in found], cosines[expected], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_length_is_ignored_and_rows_without_a_direction_are_left_out(store, dtype):
    huge, tiny = np.finfo(dtype).max, np.finfo(dtype).tiny
    rows = {"a": [1, 0], "twin": [huge, 0], "tiny": [tiny, tiny], "back": [-2, 0], "zero": [0, 0]}
    rows |= {"nan": [np.nan, 1], "infinite": [np.inf, 0]}
    table = store.table("words", dim=2, dtype=dtype)
    table.put(list(rows), np.array(list(rows.values()), dtype))
    assert table.nearest("a") == [("twin", 1), ("tiny", pytest.approx(0.5**0.5)), ("back", -1)]
    assert table.nearest("twin", 1) == [("a", 1)]
    with pytest.raises(ValueError, match="the row of 'zero' is zero"):
        table.nearest("zero")


def test_bad_queries_are_named(store):
    table = store.table("words", dim=2)
    table.put(["a"], np.ones((1, 2), np.float32))
    with pytest.raises(KeyError, match="absent"):
        table.nearest("absent")
    for query in ([1, 2, 3], ["a", "b"], [[1, 2]], 0.5):
        with pytest.raises(ValueError, match="one key or a vector of 2 numbers"):
            table.nearest(query)
    with pytest.raises(ValueError, match="not finite"):
        table.nearest([1, np.nan])
    with pytest.raises(ValueError, match="-1"):
        table.nearest("a", -1)


def test_memory_does_not_follow_the_table(store, rng):
    table, rows, peaks = store.table("rows", dim=256), rng.random((30_000, 256), np.float32), []
    for _ in range(2):
        table.put(len(table) + np.arange(len(rows)), rows)
        store.commit()
        table.nearest(0)
        tracemalloc.start()
        table.nearest(0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < rows.nbytes / 10
