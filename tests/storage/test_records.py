from types import SimpleNamespace

import numpy as np
import pytest

from storage import Store, StoreError
from storage.backend import Record
from tests.storage.helpers import Owner, assert_no_blob_is_leaked, contents


def test_records_of_any_size_and_name(tmp_path, rng):
    arrays = {
        "big": rng.random((700, 300)).T,
        "scalar": np.float32(2),
        "empty": np.empty((0, 3), np.int8),
        "odd": np.array([True, False, True]),
        "swapped": np.arange(3, dtype=">i4"),
    }
    name = "ü" * 2000
    with Store(tmp_path) as store:
        records = store._session.records
        for each in (name, "", "gone"):
            records.write(each, Record({"k": [1, None]}, arrays))
        records.read(name).arrays["big"][:] = 0
        store.commit()
        records.delete("gone")
        with pytest.raises(TypeError, match="numeric arrays"):
            records.write("bad", Record({}, {"a": np.array([print])}))
    with Store(tmp_path) as store:
        records = store._session.records
        assert records.names() == ["", name] and records.read("gone") is None
        assert records.read(name).meta == {"k": [1, None]}
        for key, array in records.read(name).arrays.items():
            np.testing.assert_array_equal(array, arrays[key], strict=True)
        assert_no_blob_is_leaked(store)


def test_binding(tmp_path):
    with Store(tmp_path) as store:
        records, dumps = store._session.records, [None, Record({"n": 1}, {})]
        Owner(store, "p", dumps.pop)
        with pytest.raises(ValueError, match="'p' is already in use"):
            Owner(store, "p", dumps.pop)
        store.commit(), store.commit()
        records.unbind("p")
        Owner(store, "q", lambda: Record({"n": 2}, {}))
    with Store(tmp_path) as store:
        records = store._session.records
        assert [records.read(name).meta["n"] for name in "pq"] == [1, 2] and store.stats()["commit"] == 3


def test_rolling_back_after_reopening(tmp_path):
    with Store(tmp_path) as store:
        records = store._session.records
        records.keep_previous = True
        for n in (1, 2, 3):
            store.table("t", 1).put([0, n], [[n], [n]])
            records.write("p", Record({"n": n}, {}))
            if n == 3:
                store.table("late", 1).put(1, [1])
            store.commit()
    with Store(tmp_path) as store:
        records, table, late, loaded = store._session.records, store.table("t"), store.table("late"), []
        Owner(store, "p", lambda: None, lambda record: loaded.append(record.meta["n"]))
        table.put(9, [9])
        records.undo_commit()
        assert (store.stats()["commit"], loaded, len(late)) == (2, [2], 0)
        assert contents(table) == {0: [2], 1: [1], 2: [2]}
        with Store(tmp_path, readonly=True) as reader:
            assert contents(reader.table("t")) == contents(table) and reader.tables() == ["t"]
        with pytest.raises(StoreError, match="has not kept the commit before 2"):
            records.undo_commit()
        late.put(5, [5])
        store.commit()
        assert_no_blob_is_leaked(store)


def test_an_undo_that_fails_leaves_the_store_at_its_commit(tmp_path):
    def refuse(record):
        raise ValueError("it does not fit")

    with Store(tmp_path) as store:
        records, table = store._session.records, store.table("t", 1)
        records.keep_previous = True
        for key in (1, 2):
            table.put(key, [key])
            records.write("r", Record({}, {}))
            store.commit()
        records.bind("r", SimpleNamespace(save=lambda: None, prepare_load=refuse))
        with pytest.raises(ValueError, match="does not fit"):
            records.undo_commit()
        store.commit()
    with Store(tmp_path) as store:
        store.commit(), store.commit()
        assert store.table("t").get([1, 2]).tolist() == [[1], [2]] and store.verify()
