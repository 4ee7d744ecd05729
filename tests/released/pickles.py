"""Pickles a model with every kind of layer: `python -m tests.released.pickles format-N`, after `make`.

A pickle names the module that each class was in, so it also lists where every public name was.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from tests import interface

STORE = "/the/store"  # It stands for the store's path. Protocol 0 is text, so a test can put in the real one.
X, KEYS = np.linspace(-1, 1, 32, dtype="f4").reshape(2, 4, 4), np.array([[0, 1], [2, 1]])


def layers():
    plain = (
        "CELU ELU GELU SELU Flatten Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish ReLU"
    )
    plain += " Sigmoid SiLU Softplus Softshrink Softsign Tanh Dropout"
    found = [getattr(nn, name)() for name in plain.split()]
    found += [nn.Softmax(-1), nn.LogSoftmax(-1), nn.Sparsemax(-1), nn.Threshold(0.1, 2), nn.Linear(4, 3)]
    found += [
        nn.Conv1d(4, 2, 2),
        nn.ConvTranspose1d(4, 2, 2),
        nn.Conv2d(2, 2, 2),
        nn.ConvTranspose2d(2, 2, 2),
    ]
    found += [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.RMSNorm(4), nn.Highway(4)]
    found += [nn.MaxPool1d(2), nn.MaxPool2d(2), nn.AvgPool1d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool1d(2)]
    found += [nn.AdaptiveAvgPool2d(2), nn.RNN(4, 2), nn.GRU(4, 2), nn.LSTM(4, 2, bidirectional=True)]
    return [*found, nn.SinusoidalPositions(4), nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 1)]


def outputs(model, x, keys):
    """By name. `model` is a dict of modules."""
    flat = x.reshape(8, 4)
    found = {f"layer {k}": layer(x) for k, layer in enumerate(model["layers"])}
    found |= {f"cell {k}": cell(flat) for k, cell in enumerate(model["cells"])}
    found |= {f"lookup {k}": lookup(keys) for k, lookup in enumerate(model["lookups"])}
    found |= {"norm": model["norm"](x[None]), "bilinear": model["bilinear"](flat, flat)}
    return {name: y[0] if isinstance(y, tuple) else y for name, y in found.items()}


def evaluate(model):
    g = ag.Graph(training=False)
    return {name: y.value for name, y in outputs(model, g.constant(X), g.constant(KEYS)).items()}


def step(model, optimizer):
    g = ag.Graph(training=False)
    g.backward(sum(y.square().sum() for y in outputs(model, g.constant(X), g.constant(KEYS)).values()))
    optimizer.step()


def used_trainer():
    """A Trainer and its batches, each after one epoch. The model's output is the loss."""
    model = nn.Linear(4, 1)
    nn.load(model, {"weight": X[0, :1], "bias": X[0, 0, :1]})
    batches = nn.Batches(X.reshape(8, 4), batch_size=1)
    trainer = nn.Trainer(model, model, nn.optim.Adam(model, lr=0.1), threads=2, progress=False)
    trainer.fit(list(batches))
    return trainer, batches


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    nn.manual_seed(0)
    model = {"layers": layers(), "cells": [nn.RNNCell(4, 2), nn.GRUCell(4, 2), nn.LSTMCell(4, 2)]}
    model |= {"lookups": [nn.Embedding(3, 2), nn.EmbeddingBag(3, 2)], "norm": nn.BatchNorm2d(2)}
    model |= {"bilinear": nn.Bilinear(4, 4, 2), "crf": nn.CRF(3)}
    sparse = nn.optim.Adagrad(model["lookups"], lr=0.1, constraint=nn.optim.MaxNorm(1))
    dense = nn.optim.SGD([*model["layers"], *model["cells"]], lr=1e-3, momentum=0.9)
    optimizer = nn.optim.Combined(sparse, dense, clip_grad_norm=10)
    step(model, optimizer)
    with storage.Store(folder / "store", readonly=True) as store:
        everything = model, optimizer, nn.StoredEmbedding(store.table("ids")), nn.Batches(X, batch_size=1)
        text = pickle.dumps(everything, 0).replace(bytes(store.path), STORE.encode())
    (folder / "model.pickle").write_bytes(text)
    (folder / "trainer.pickle").write_bytes(pickle.dumps(used_trainer(), 0))
    np.savez_compressed(folder / "unpickled.npz", **evaluate(model))
    step(model, optimizer)
    np.savez_compressed(folder / "stepped.npz", **evaluate(model))
    named = {name: x for name, x in interface.everything().items() if interface.is_ours(x)}
    lines = [f"{name} {x.__module__} {x.__qualname__}\n" for name, x in named.items()]
    (folder / "places.txt").write_text("".join(lines))
