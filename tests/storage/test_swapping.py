"""A served model moves to another store or commit whole, or not at all."""

import os
import pickle
import shutil

import numpy as np
import pytest

import ag
import nn
from storage import Store, StoreError
from tests.storage.helpers import in_child


def model_in(store, dim=None, dtype=None, name="gain", size=1):
    model = nn.Module()
    model.items = nn.StoredEmbedding(store.table("items", dim, dtype=dtype))
    setattr(model, name, nn.Param(np.zeros(size, np.float32)))
    nn.attach(model, store)
    return model


def release(path, value, dim=2, key=7, name="gain", **options):
    with Store(path) as store:
        model = model_in(store, dim, name=name, **options)
        model.items.table.put(key, np.full(dim, value))
        getattr(model, name).update(lambda gain: gain + value)


def point(link, target):
    os.symlink(target, link.with_name("next"))
    os.replace(link.with_name("next"), link)


@pytest.fixture
def reader(tmp_path):
    release(tmp_path / "first", 1)
    point(tmp_path / "live", "first")
    with Store(tmp_path / "live", readonly=True) as reader:
        yield reader


def served(store):
    model = model_in(store)
    answer = ag.compile(
        lambda k: ag.cat([model.items(k), k.graph.wrap(model.gain)]), training=False, grad=False
    )
    return lambda: answer(7).tolist()


def test_a_compiled_function_follows_rows_of_every_serving_type(reader, tmp_path):
    answer = served(reader)
    assert answer() == [1, 1, 1]
    for value, dtype in enumerate(["int8", "float16", "float32", "int8"], 2):
        release(tmp_path / str(value), value, dtype=dtype)
        point(tmp_path / "live", str(value))
        assert reader.refresh() and answer() == pytest.approx([value] * 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dim": 3}, "3 x float32 in place of 2 x float32"),
        ({"dtype": "float64"}, "2 x float64 in place of"),
        ({"key": "seven"}, "str keys in place of int"),
        ({"name": "head"}, r"lacks \['model.gain'\]"),
        ({"size": 2}, r"float32\[1\] here, and float32\[2\] there"),
    ],
)
def test_a_store_that_does_not_fit_is_refused_and_the_reader_goes_on(reader, tmp_path, change, cause):
    answer = served(reader)
    release(tmp_path / "unfit", 2, **change)
    point(tmp_path / "live", "unfit")
    with pytest.raises((StoreError, ValueError), match=f"/unfit .*{cause}"):
        reader.refresh()
    assert answer() == [1, 1, 1]
    release(tmp_path / "fit", 3)
    point(tmp_path / "live", "fit")
    assert reader.refresh() and answer() == [3, 3, 3]


def test_a_table_that_leaves_and_returns_is_read_again(reader, tmp_path):
    table = reader.table("items")
    Store(tmp_path / "empty").close()
    release(tmp_path / "wide", 2, dim=3)
    for name in ("empty", "wide"):
        point(tmp_path / "live", name)
        assert reader.refresh()
        with pytest.raises(StoreError, match="not in this commit|was replaced"):
            table.get(7)
        assert name == "empty" or reader.table("items").get(7).tolist() == [2, 2, 2]
        point(tmp_path / "live", "first")
        assert reader.refresh() and table.get(7).tolist() == reader.table("items").get(7).tolist() == [1, 1]


def test_a_layer_keeps_its_table(reader, tmp_path):
    answer = served(reader)
    with Store(tmp_path / "first") as store:
        store.delete_table("items")
    with pytest.raises(StoreError, match="lacks it"):
        reader.refresh()
    assert answer() == [1, 1, 1]


def test_copies_of_a_reader_follow_its_link(reader, tmp_path):
    answer, text = served(reader), pickle.dumps(reader)
    answer()
    release(tmp_path / "second", 2)
    with pickle.loads(text) as copy:
        point(tmp_path / "live", "second")
        assert copy.refresh() and copy.table("items").get(7).tolist() == [2, 2]
    shutil.rmtree(tmp_path / "first")
    assert in_child(answer) == [2, 2, 2]
    with pickle.loads(text) as copy:
        assert copy.path == tmp_path / "second"


def test_a_refresh_waits_out_a_swap_and_raises_if_no_store_comes(reader, tmp_path, monkeypatch):
    answer = served(reader)
    release(tmp_path / "second", 2)
    (tmp_path / "live").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("storage.engine.session._SWAP_SECONDS", 0)
        with pytest.raises(StoreError, match="no store at"):
            reader.refresh()
    assert answer() == [1, 1, 1]
    monkeypatch.setattr("time.sleep", lambda _: point(tmp_path / "live", "second"))
    assert reader.refresh() and answer() == [2, 2, 2]
