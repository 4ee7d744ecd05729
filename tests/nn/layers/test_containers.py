import copy
import pickle

import numpy as np
import pytest

import ag
import nn


def edited(library):
    layers = library.ModuleList(library.Linear(1, n) for n in (1, 2, 3))
    layers.append(library.Linear(1, 4)).extend([library.ReLU(), None])
    layers.insert(1, library.Linear(1, 5))
    del layers[0]
    layers[-2] = layers.pop(1)
    layers += layers[1:2] + library.ModuleList([library.Linear(1, 6)])
    model = library.ModuleDict([("b", library.Linear(1, 7)), ("layers", layers), ("gone", library.ReLU())])
    model.update(library.ModuleDict({"a": library.Linear(1, 8)}))
    model["b"] = model.pop("b")
    del model["gone"]
    return model


def test_edits_give_pytorchs_names_and_order(torch):
    def shapes(model):
        return [(name, tuple(value.shape)) for name, value in model.state_dict().items()]

    ours, theirs = edited(nn), edited(torch.nn)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert shapes(model) == shapes(theirs) and list(model.keys()) == list(theirs.keys())
        assert len(model.layers) == len(theirs.layers) and model["a"] is model.a and "gone" not in model
        assert len(model.layers.parameters()) == len(list(theirs.layers.parameters()))


def scaling(factor, shift=0.0):
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": np.float32([[factor]]), "bias": np.float32([shift])})
    return layer


def test_a_compiled_function_follows_edits():
    class Model(nn.Module):
        def __init__(self):
            self.first = nn.ModuleList([scaling(2)])
            self.second = nn.ModuleDict({"times": scaling(3), "plus": scaling(1, 1)})

        def forward(self, x):
            for layer in [*self.first, *self.second.values()]:
                x = layer(x)
            return x

    model = Model()
    predict = ag.compile(model, grad=False)
    assert predict([1.0]) == 7
    model.first.append(scaling(5))
    assert predict([1.0]) == 31
    del model.first[0]
    assert predict([1.0]) == 16
    model.second["times"] = model.second.pop("times")
    assert predict([1.0]) == 18


def test_a_parameter_is_a_param():
    assert isinstance(nn.Linear(1, 1).weight, nn.Parameter) and nn.Parameter(ag.zeros(2)).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ModuleList([nn.ReLU]), "got the class ReLU"),
        (lambda: nn.ModuleList([nn.Param(1.0)]), "expected a module, got Param"),
        (lambda: nn.ModuleList([nn.ReLU()])[1], "index 1 is out of range for 1 modules"),
        (lambda: nn.ModuleDict({"keys": nn.ReLU()}), "the name of an attribute"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), "holds a dot"),
        (lambda: nn.ModuleDict({1: nn.ReLU()}), "must be a string"),
    ],
)
def test_bad_members(call, message):
    with pytest.raises((LookupError, TypeError), match=message):
        call()
