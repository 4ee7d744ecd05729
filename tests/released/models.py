"""Pickles Params, containers, layers, optimizers and compiled functions: `python -m tests.released.models FOLDER`.

It adds what `pickles` leaves out, and uses only public names, so that any release can run it.
"""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np

import ag
import nn
from nn.optim import schedules

X = np.linspace(-1, 1, 32, dtype="f4").reshape(2, 4, 4)
RULES = "Adadelta Adagrad Adam AdamW LAMB RAdam RMSprop SGD"
inference = functools.partial(ag.compile, training=False, grad=False)


class Gain(nn.Param):
    """Users may derive from Param."""


class Net(nn.Module):
    def __init__(self):
        self.gain = Gain(np.full(4, 0.5, "f4"), name="gain", kind="weight")
        self.tied, self.shift = self.gain, nn.Param(np.ones(4, "f4"), kind="bias", requires_grad=False)
        self.wide, self.keys = nn.Param(np.arange(4.0)), nn.Buffer(np.array([2, 0, 2, 1]))
        self.words = nn.Embedding(3, 4)
        self.heads = nn.ModuleDict({"z": nn.Linear(4, 4), "a": nn.Sequential(nn.PReLU(), nn.Dropout2d(0.0))})
        self.stack = nn.ModuleList([nn.InstanceNorm1d(4, affine=True), ag.function(nn.Linear(4, 4))])
        self.attention, self.widen = nn.MultiheadAttention(4, 2), nn.Upsample(scale_factor=2)
        self.transformer, self.criterion = nn.Transformer(4, 2, 1, 1, 4, dropout=0.0), nn.HuberLoss()

    def forward(self, x):
        x = x * self.gain + self.shift + self.words(x.graph.wrap(self.keys))
        for layer in [*self.heads.values(), *self.stack]:
            x = layer(x)
        x = x + self.attention(x, x, x)[0] + self.transformer(x, x)
        y = self.widen(self.squash(x))
        return self.criterion(y, y.new_ones(y.shape)) + (x.double() * self.wide).mean().float()

    @ag.function
    def squash(self, x):
        return (x * self.tied).tanh()

    @inference
    def predict(self, x):
        return self(x)


@inference
def doubled(x):
    return 2 * x


def made():
    """A model, a compiled function of it, and one optimizer for each of some small models."""
    nn.manual_seed(0)
    net = Net()
    rate = schedules.warm_up(2, schedules.cosine(0.01, 10))
    small = {name: nn.Linear(4, 1) for name in RULES.split()}
    return {
        "net": net,
        "loss": ag.compile(net),
        "optimizer": nn.optim.SGD(net, lr=rate, momentum=0.9, clip_grad_norm=1.0),
        "noise": ag.compile(nn.Dropout(), grad=False, seed=3),
        "by name": doubled,
        "small": {name: (each, getattr(nn.optim, name)(each, lr=0.1)) for name, each in small.items()},
    }


def step(held):
    """Uses all that `made` gives, and returns the results by name."""
    found = {"loss": held["loss"](X), "noise": held["noise"](X), "by name": held["by name"](X)}
    held["optimizer"].step()
    for name, (layer, optimizer) in held["small"].items():
        g = ag.Graph()
        g.backward(layer(g.constant(X)).square().sum())
        optimizer.step()
        found[name] = layer.weight.value
    return found | {"predicted": held["net"].predict(X)} | held["net"].state_dict()


if __name__ == "__main__":
    from tests.released import models  # A pickle must name the classes by this module, and not by `__main__`.

    (folder := Path(sys.argv[1])).mkdir()
    models.step(everything := models.made())
    (folder / "models.pickle").write_bytes(pickle.dumps(everything))
    np.savez_compressed(folder / "stepped.npz", **models.step(everything))
