import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from nn.optim import Adam
from storage import Store


class Net(nn.Module):
    def __init__(self, store, width=2):
        self.words = nn.StoredEmbedding(store.table("words", 2))
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
        self.b.weight = self.a.weight
        self.out = nn.Linear(2, width)
        self.count = nn.Buffer(0)

    def forward(self, keys):
        return self.out(self.b(self.a(self.words(keys)))).sum()


def attached(store):
    model = Net(store)
    nn.attach(model, store)
    return model


def train(model, steps=1):
    step, optimizer = ag.compile(model), Adam(model, lr=0.1)
    for _ in range(steps):
        step(["x", "y"])
        optimizer.step()


def answer(model):
    return model(ag.Graph(training=False).constant(["x", "y"])).item()


def test_training_goes_on_after_reopening_as_if_it_had_not_stopped(tmp_path):
    with Store(tmp_path / "whole") as store:
        nn.manual_seed(0)
        train(model := attached(store), 6)
        expected = answer(model)
    nn.manual_seed(0)
    for _ in range(3):
        with Store(tmp_path / "parts") as store:
            train(model := attached(store), 2)
            model.count.update(lambda count: count + 1)
            found, names = answer(model), store._session.records.names()
    assert found == expected and model.count.item() == 3
    assert "model.a.weight" in names and "model.b.weight" not in names


def test_refresh_moves_params_and_rows_together(tmp_path):
    with Store(tmp_path) as store:
        train(model := attached(store))
        store.commit()
        with Store(tmp_path, readonly=True) as view:
            serve = ag.compile(attached(view), training=False, grad=False)
            old = answer(model)
            train(model)
            store.commit()
            assert serve(["x", "y"]) == old != answer(model)
            assert view.refresh()
            assert serve(["x", "y"]) == answer(model)


def test_a_read_only_store_refuses_missing_entries_and_changes(tmp_path):
    with Store(tmp_path) as store:
        train(attached(store))
    with Store(tmp_path, readonly=True) as store:
        model = Net(store)
        model.extra, before = nn.Param([1.0]), model.out.bias.value
        with pytest.raises(KeyError, match="read-only.*'model.extra'"):
            nn.attach(model, store)
        assert_array_equal(model.out.bias.value, before)
        del model.extra
        nn.attach(model, store)
        before = answer(model)
        with pytest.raises(ValueError, match="read-only"):
            train(model)
        with pytest.raises(ValueError, match="read-only"):
            model.map_parameters(np.zeros_like)
        assert answer(model) == before


def test_commits_follow_replaced_swapped_and_added_params(tmp_path):
    with Store(tmp_path) as store:
        model = attached(store)
        for value in (1.0, 2.0):
            store.commit()
            old, model.out.bias = model.out.bias, nn.Param([value, value])
        store.commit()
        old.replace_value([9, 9])
        model.a.bias, model.b.bias = model.b.bias, model.a.bias
        model.extra = nn.Param([5.0])
        train(model)
        expected = answer(model)
    with Store(tmp_path) as store:
        model = attached(store)
        assert answer(model) == expected
        model.extra = nn.Param([0.0])
        nn.attach(model, store)
        assert model.extra.item() == 5


def test_mistakes_in_attaching(tmp_path):
    with Store(tmp_path / "a") as store, Store(tmp_path / "b") as other:
        model = attached(store)
        with pytest.raises(ValueError, match="another model.*another name"):
            attached(store)
        with pytest.raises(ValueError, match="already attached"):
            nn.attach(model, store, "again")
        with pytest.raises(ValueError, match="already kept"):
            nn.attach(model, other)
        with pytest.raises(TypeError, match="a Module and a Store"):
            nn.attach(store, model)
        nn.attach(Net(store), store, "second")
    with Store(tmp_path / "a") as store:
        wide = Net(store, width=3)
        before = wide.a.weight.value
        with pytest.raises(ValueError, match=r"'model.out.bias' is float32\[3\].*float32\[2\]"):
            nn.attach(wide, store)
        assert_array_equal(wide.a.weight.value, before)
        assert_array_equal(attached(store).a.weight.value, model.a.weight.value)


def test_a_tied_param_is_found_again_whatever_the_order_of_its_attributes(tmp_path):
    def tied(names, value):
        model, param = nn.Module(), nn.Param([value])
        for name in names:
            setattr(model, name, param)
        return model

    with Store(tmp_path / "db") as store:
        nn.attach(tied(["encoder", "decoder"], 1.0), store)
    with Store(tmp_path / "db") as store:
        nn.attach(model := tied(["decoder", "encoder"], 2.0), store)
    assert model.encoder.item() == 1


def test_serving_in_a_training_graph_names_the_mode(tmp_path):
    with Store(tmp_path) as store:
        nn.attach(nn.BatchNorm1d(2), store)
    with Store(tmp_path, readonly=True) as store:
        nn.attach(model := nn.BatchNorm1d(2), store)
        with pytest.raises(ValueError, match="read-only. To serve a model, run it with training=False"):
            ag.compile(model, grad=False)(np.eye(2, dtype=np.float32))
