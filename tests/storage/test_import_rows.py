import numpy as np
import pytest

import storage


@pytest.fixture
def store(tmp_path):
    with storage.Store(tmp_path / "store") as store:
        yield store


@pytest.mark.parametrize("form", [list, np.array, lambda keys: [f"é{key}" for key in keys]])
def test_the_table_is_a_dict_of_the_first_rows(store, form):
    rng, expected = np.random.default_rng(0), {}
    batches = [(form(rng.integers(-99, 99, n).tolist()), rng.random((n, 3))) for n in (0, 50, 1, 0, 200)]
    for keys, rows in batches:
        expected = dict(zip(keys[::-1], rows[::-1].tolist(), strict=True)) | expected
    table = store.import_rows("t", iter(batches), dtype="float64", skip_duplicates=True)
    assert table is store.table("t")
    with storage.Store(store.path, readonly=True) as reader:
        assert {key: reader.table("t").get(key).tolist() for key in reader.table("t")} == expected


GOOD = (["a"], [[1.0, 2.0]])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no rows"),
        ([(["a", "b"], [1, 2])], r"shape \(n, dim\)"),
        ([GOOD, GOOD], "repeats; skip_duplicates"),
        ([(["a", "a"], [[1], [2]])], "repeats; skip_duplicates"),
        ([GOOD, (["b"], [[1, 2, 3]])], "dimension 2"),
        ([GOOD, (["b"], [])], "dimension 2"),
        ([GOOD, ([], [[1, 2]])], "dimension 2"),
        ([GOOD, ([7], [[1, 2]])], "has str keys"),
        ([([7.5], [[1, 2]])], "float"),
    ],
)
def test_faulty_batches_leave_the_old_table(store, batches, message):
    store.import_rows("t", [([1], [[5]])])
    with pytest.raises((ValueError, TypeError), match=message):
        store.import_rows("t", batches, replace=True)
    assert store.tables() == ["t"] and store.table("t").get([1]).tolist() == [[5]]


def test_a_table_is_replaced_only_on_request_and_may_be_its_own_source(store):
    old = store.import_rows("t", [GOOD])
    with pytest.raises(ValueError, match="replace=True"):
        store.import_rows("t", [GOOD])
    doubled = ((keys, 2 * rows) for keys, rows in old.batches(10))
    assert store.import_rows("t", doubled, replace=True).get("a").tolist() == [2, 4]
