"""Rows and dense weights of different moments are never paired, and weights are not lost or shipped unasked."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from storage import Store, StoreError


def build(store, head="out"):
    return nn.Sequential({"words": nn.StoredEmbedding(store.table("words", 2)), head: nn.Linear(2, 1)})


def train(model):
    optimizer = nn.optim.SGD(model, lr=0.5)
    g = ag.Graph()
    g.backward(model(g.constant([0, 1])).sum())
    optimizer.step()


def answer(model):
    return model(ag.Graph(training=False, grad=False).constant([0, 1])).sum().item()


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "db") as store:
        yield store


@pytest.fixture
def model(store):
    nn.attach(model := build(store), store)
    train(model)
    return model


def test_a_deep_copy_has_rows_of_its_own(model, store):
    model.again = [nn.StoredEmbedding(model.words.table)]
    twin, before = copy.deepcopy(model), answer(model)
    assert twin.again[0].weight is twin.words.weight
    train(model)
    assert answer(twin) == before != answer(model)
    train(twin)
    assert answer(twin) == answer(model)
    assert store.tables() == ["words"]
    folder = twin.words.table.store.path
    del twin
    gc.collect()
    assert not folder.exists()


def test_a_deep_copy_is_kept_by_a_snapshot_and_not_by_a_pickle_or_another_store(model, store, tmp_path):
    best, expected = copy.deepcopy(model), answer(model)
    train(model)
    with pytest.raises(TypeError, match="temporary store"):
        pickle.dumps(best)
    with pytest.raises(ValueError, match="deep copy"):
        nn.attach(best, store, "best")
    nn.save(best, tmp_path / "best.safetensors")
    best.words.table.store.snapshot(tmp_path / "best")
    with Store(tmp_path / "best", readonly=True) as kept:
        nn.load(again := build(kept), tmp_path / "best.safetensors")
        assert answer(again) == expected


def test_a_deep_copy_can_be_told_to_share_the_table(model, store):
    table = model.words.table
    nn.attach(twin := copy.deepcopy(model, {id(table): table}), store, "twin")
    assert twin.words.weight is model.words.weight and twin.out.weight is not model.out.weight


def test_a_deep_copy_of_a_pytorch_model_has_rows_of_its_own(store):
    torch = pytest.importorskip("torch")
    import nn.pytorch

    table, keys = store.table("t", 1), torch.tensor([3])
    table.put(3, [1.0])
    model = torch.nn.Sequential(nn.pytorch.StoredEmbedding(table))
    twin = copy.deepcopy(model)
    for each, rate in (model, 0.25), (twin, 0.5):
        optimizer = nn.optim.SGD(each[0].weight, lr=rate)
        each(keys).sum().backward()
        optimizer.step()
    assert (model(keys).item(), twin(keys).item()) == (0.75, 0.5)


def through_npz(state, path):
    np.savez(path / "state.npz", **state)
    return path / "state.npz"


@pytest.mark.parametrize(
    "keep", [lambda state, _: state, lambda state, _: {k: v.copy() for k, v in state.items()}, through_npz]
)
def test_a_state_dict_is_loaded_only_beside_its_rows(model, tmp_path, keep):
    state, before, weight = keep(model.state_dict(), tmp_path), answer(model), model.out.weight.value
    model.map_parameters(np.zeros_like)
    nn.load(model, state)
    assert answer(model) == before
    train(model)
    after = answer(model)
    with pytest.raises(nn.CheckpointError, match="rows have changed"):
        nn.load(model, state, strict=False)
    assert answer(model) == after
    nn.load(model, state, allow_changed_tables=True)
    assert_array_equal(model.out.weight.value, weight)


def test_an_average_of_state_dicts_has_no_rows_to_go_with(model):
    first = model.state_dict()
    train(model)
    with pytest.raises(nn.CheckpointError, match="rows have changed"):
        model.load_state_dict({key: first[key] / 2 + x / 2 for key, x in model.state_dict().items()})


def test_a_pickled_model_answers_only_from_its_rows(model, store):
    text, expected = pickle.dumps(model), answer(model)
    store.commit()
    revived = pickle.loads(text)
    with revived.words.table.store as reader:
        serve = ag.compile(lambda keys: revived(keys).sum(), training=False, grad=False)
        assert serve([0, 1]) == expected
        train(model)
        store.commit()
        reader.refresh()
        for ask in lambda: answer(revived), lambda: serve([0, 1]):
            with pytest.raises(ValueError, match="with which this model was pickled"):
                ask()
        nn.attach(revived, reader)
        assert serve([0, 1]) == answer(model) != expected


def test_a_model_is_pickled_after_its_store_is_closed(model, store):
    expected = answer(model)
    store.close()
    revived = pickle.loads(pickle.dumps(model))
    with revived.words.table.store:
        assert answer(revived) == expected


@pytest.mark.parametrize("use", [answer, train, lambda model: model.words(ag.Graph().constant([0]))])
def test_stored_rows_are_not_used_with_initial_weights(model, store, use):
    expected = answer(model)
    store.close()
    with Store(store.path) as store:
        model = build(store)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"call nn\.attach"):
                use(model)
        assert answer(nn.StoredEmbedding(store.table("words"))) != 0
        nn.attach(model, store)
        assert answer(model) == expected


def test_a_renamed_layer_does_not_start_afresh_unasked(model, store):
    store.close()
    with Store(store.path) as store:
        with pytest.raises(ValueError, match=r"model\.head\.bias.*model\.out\.bias.*renamed"):
            nn.attach(build(store, "head"), store)
        nn.attach(build(store, "head"), store, drop_unmatched=True)
        store.commit()
        assert sorted(store._session.records.names()) == ["model.head.bias", "model.head.weight"]


def test_a_late_param_does_not_overwrite_its_stored_value(model, store):
    model.gain = nn.Param(42.0)
    store.close()
    with Store(store.path) as store:
        nn.attach(model := build(store), store)
        model.gain = nn.Param(1.0)
        with pytest.raises(ValueError, match=r"model\.gain.*would overwrite"):
            store.commit()
        nn.attach(model, store)
        assert model.gain.item() == 42


def test_weights_that_the_model_lacks_are_not_shipped(model, store, tmp_path):
    secrets = np.float32([[1234.5, 6789.25], [4321.5, 9876.25]])
    model.removed, model.left_out = map(nn.Param, secrets)
    since = store.snapshot(tmp_path / "replica")
    del model.removed
    store.export_changes(tmp_path / "changes", since)
    with Store(tmp_path / "replica") as replica:
        replica.apply_changes(tmp_path / "changes")
        assert "model.removed" not in replica._session.records.names()
    store.close()
    with Store(store.path) as store:
        nn.attach(model := build(store), store)
        with pytest.raises(StoreError, match=r"would ship \['model\.left_out'\]"):
            store.snapshot(tmp_path / "serving", state=False)
        nn.attach(model, store, drop_unmatched=True)
        store.snapshot(tmp_path / "serving", state=False)
    shipped = (tmp_path / "serving" / "data.mdb").read_bytes()
    assert model.out.weight.value.tobytes() in shipped
    assert not any(secret.tobytes() in shipped for secret in secrets)


def test_a_call_on_a_store_that_applies_changes_sees_one_commit(model, store, tmp_path, monkeypatch):
    from ag.compiler.frame import Frame

    since = store.snapshot(tmp_path / "replica")
    train(model)
    store.export_changes(tmp_path / "changes", since)
    with Store(tmp_path / "replica") as replica:
        nn.attach(served := build(replica), replica)
        serve, run = ag.compile(lambda keys: served(keys).sum(), training=False, grad=False), Frame.call
        serve([0, 1])

        def overtaken(*arguments):
            """A run during which the store moved may have read both commits, so its result must not be used."""
            monkeypatch.undo()
            result = run(*arguments)
            replica.apply_changes(tmp_path / "changes")
            return result

        monkeypatch.setattr(Frame, "call", overtaken)
        assert serve([0, 1]) == answer(model)


@pytest.mark.parametrize("name", ["m.pt", "m.ONNX", "m.npz", "pytorch_model.bin", "m.safetensors.gz"])
def test_a_model_is_not_saved_under_the_name_of_another_format(tmp_path, name):
    with pytest.raises(ValueError, match="written as safetensors"):
        nn.save(nn.Linear(1, 1), tmp_path / name)
    assert not list(tmp_path.iterdir())
