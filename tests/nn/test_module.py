import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from nn.optim import SGD, Adam, schedules

X = np.ones((1, 2), np.float32)


class Net(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 2, bias=False)
        self.blocks = [nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh())]
        self.heads = {"a": nn.Linear(2, 2), "later": None}
        self.slots = [None]
        self.gain = nn.Param([1.0, 2.0])
        self.calls = nn.Buffer(0)
        self.heads["a"].weight = self.first.weight

    def forward(self, x):
        for layer in filter(None, (self.first, *self.blocks, *self.heads.values(), *self.slots)):
            x = layer(x)
        return (x * self.gain).sum()


def paths(model, *patterns, **options):
    return [path for path, _ in model.named_parameters(*patterns, **options)]


def train(model, optimizer):
    g = ag.Graph()
    g.backward(model(g.constant(X)))
    optimizer.step()


def test_walking_finds_a_tied_param_once():
    model = Net()
    model.blocks[0].parent = model
    assert paths(model) == [
        *("gain", "first.weight", "blocks.0.weight", "blocks.0.bias"),
        *("blocks.1.0.weight", "blocks.1.0.bias", "heads.a.bias"),
    ]
    modules = ["", "first", "blocks.0", "blocks.1", "blocks.1.0", "blocks.1.1", "heads.a"]
    assert [path for path, _ in model.named_modules()] == modules
    assert model.named_buffers() == [("calls", model.calls)]
    assert set(model.state_dict()) == {*paths(model), "calls", "heads.a.weight"}
    assert model.num_parameters() == 20
    assert len({param.id for param in model.parameters()}) == 7
    assert model.get_parameter("heads.a.weight") is model.first.weight
    assert model.get_submodule("blocks.1.0") is model.blocks[1][0]
    assert "blocks.0: Linear(in_features=2, out_features=2" in repr(model)


def test_choosing_by_path_glob_and_kind():
    model = Net()
    assert (
        paths(model, "blocks.1") == paths(model, model.blocks[1]) == ["blocks.1.0.weight", "blocks.1.0.bias"]
    )
    assert paths(model, "*.bias") == paths(model, kind="bias")
    assert paths(model, "heads.*", kind="weight") == ["first.weight"]
    assert paths(model, exclude=["blocks", "heads"]) == ["gain"]
    assert paths(model, "gain", "first", exclude=model.gain) == ["first.weight"]
    assert paths(model, "blocks", exclude=model.blocks[1]) == ["blocks.0.weight", "blocks.0.bias"]
    with pytest.raises(KeyError, match="'first.wieght'.*'first.weight'"):
        model.parameters("first.wieght")
    with pytest.raises(KeyError, match="'block'"):
        model.freeze("block")
    with pytest.raises(ValueError, match="'biases'"):
        model.parameters(kind="biases")
    with pytest.raises(TypeError, match="got True"):
        model.parameters(True)


def test_freezing_counting_and_the_summary():
    model = Net().freeze().unfreeze("blocks", kind="bias")
    assert model.num_parameters(trainable=True) == 4
    lines = model.summary().splitlines()
    assert lines[-1] == "4 trainable, 16 frozen, 1 in buffers"
    assert lines[2].split() == ["gain", "(2,)", "float32", "undefined", "2", "frozen"]


def test_mapping_and_vectors_keep_identity_trainability_and_payload():
    model = Net().freeze("gain")
    train(model, Adam(model))
    params, vector = model.parameters(), nn.parameters_to_vector(model)
    model.map_parameters(lambda value: value * 2)
    assert_array_equal(nn.parameters_to_vector(model), vector * 2)
    nn.vector_to_parameters(np.arange(20), model)
    assert model.first.weight.value.tolist() == [[2, 3], [4, 5]]
    assert model.parameters() == params and not model.gain.requires_grad
    assert all(param.requires_grad and param.payload.step == 1 for param in params[1:])
    with pytest.raises(ValueError, match=r"20.*\(19,\)"):
        nn.vector_to_parameters(np.zeros(19), model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_and_its_optimizer_trains_alike_and_apart(clone):
    model = Net()
    optimizer = Adam(model, lr=schedules.warm_up(2, schedules.cosine(0.1, 5)))
    train(model, optimizer)
    twin, its_optimizer = clone((model, optimizer))
    assert twin.first.weight is twin.heads["a"].weight is not model.first.weight
    for pair in [(model, optimizer), (twin, its_optimizer)] * 3:
        train(*pair)
    assert_array_equal(nn.parameters_to_vector(twin), nn.parameters_to_vector(model))
    step = ag.compile(twin, grad=False)
    step(X)
    twin.gain = nn.Param([0.0, 0.0])
    assert step(X) == 0


CHANGES = {
    "weight": lambda m: setattr(m.blocks[0], "weight", nn.Param(np.eye(2, dtype="f4"))),
    "add bias": lambda m: setattr(m.first, "bias", nn.Param([1.0, 2.0])),
    "drop bias": lambda m: setattr(m.blocks[0], "bias", None),
    "submodule": lambda m: setattr(m, "first", nn.Linear(2, 2)),
    "list item": lambda m: m.blocks.__setitem__(0, nn.Linear(2, 2)),
    "append": lambda m: m.blocks.append(nn.Linear(2, 2)),
    "reverse": lambda m: m.blocks.reverse(),
    "dict item": lambda m: m.heads.update(later=nn.Linear(2, 2)),
    "empty slot": lambda m: m.slots.__setitem__(0, nn.Linear(2, 2)),
    "activation": lambda m: m.blocks[1].__setitem__(1, ag.exp),
    "sequential": lambda m: m.blocks[1].append(nn.Linear(2, 2)),
    "freeze": lambda m: m.freeze("blocks"),
    "unfreeze": lambda m: m.unfreeze(),
    "load": lambda m: m.load_state_dict(Net().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("chosen", [False, True])
def test_compiled_functions_and_optimizers_follow_a_change(change, chosen):
    nn.manual_seed(0)
    model = Net().freeze("gain")
    step, optimizer = ag.compile(lambda x: model(x), params=model if chosen else None), SGD(model, lr=0.1)
    step(X)
    optimizer.step()
    CHANGES[change](model)
    twin = copy.deepcopy(model)
    train(twin, SGD(twin, lr=0.1))
    step(X)
    optimizer.step()
    assert_allclose(nn.parameters_to_vector(model), nn.parameters_to_vector(twin), rtol=1e-6)


def test_other_attributes_cause_no_recording_and_hide_no_change():
    model, recordings = Net(), []
    step, optimizer = ag.compile(lambda x: recordings.append(1) or model(x)), SGD(model)
    model.log = []
    for k in range(80):
        model.count, model.array = k, np.zeros(3)
        model.log.append(k)
        step(X)
    assert len(recordings) == 2
    model.extra = []
    optimizer.step()
    model.extra.append(nn.Param([1.0]))
    assert model.extra[0] in optimizer.parameters()


def test_sequential():
    model = nn.Sequential(nn.Linear(2, 3), ag.relu, nn.Linear(3, 1))
    tail = model[1:].append(nn.Linear(1, 4))
    assert paths(tail, kind="bias") == ["2.bias", "3.bias"] and tail[1] is model[-1]
    assert tail(model[0](ag.Graph().constant(X))).shape == (1, 4)
    assert paths(nn.Sequential({"out": model[0]})) == ["out.weight", "out.bias"]
    with pytest.raises(TypeError, match="instance"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(TypeError, match="unpack"):
        nn.Sequential([nn.ReLU()])


def test_linear_and_dropout(rng):
    layer, x = nn.Linear(100, 50, dtype=np.float64), rng.normal(size=(2, 3, 100))
    assert 0.099 < np.abs(layer.weight.value).max() <= 0.1
    assert_allclose(layer(ag.Graph().constant(x)).value, x @ layer.weight.value.T + layer.bias.value)
    dropped = nn.Dropout(0.75)(ag.Graph(seed=0).constant(np.ones(4000))).value
    assert set(dropped) == {0, 4} and dropped.mean() == pytest.approx(1, abs=0.1)
    assert_array_equal(nn.Dropout(0.75)(ag.Graph(training=False).constant(x)).value, x)


@pytest.mark.parametrize("name", ["ag.py", "storage.py", "storage/__init__.py"])
def test_a_shadowing_file_is_named(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    environment = {**os.environ, "PYTHONPATH": str(Path(nn.__file__).parents[1])}
    command = [sys.executable, "-c", "import nn"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"{tmp_path / name} shadows it" in result.stderr
