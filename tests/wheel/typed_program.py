"""A user's program, for mypy alone. `assert_type` fails on Any, and an unused ignore fails too."""

from typing import Any, assert_type

import numpy as np

import ag
import nn
import storage


class Classifier(nn.Module):
    def __init__(self, store: storage.Store) -> None:
        self.words = nn.StoredEmbeddingBag(store.table("words", dim=64), mode="mean")
        self.out = nn.Linear(64, 77)

    def forward(self, keys: ag.Node, offsets: ag.Node) -> ag.Node:
        return assert_type(self.out(self.words(keys, offsets)), ag.Node)


def train(batches: list[tuple[list[str], np.ndarray, np.ndarray]]) -> None:
    with storage.Store("intents.db") as store:
        assert_type(store.table("words", dim=64), storage.Table)
        model = Classifier(store)
        nn.attach(model, store)
        optimizer = nn.optim.Adam(model, lr=nn.optim.schedules.cosine(0.01, 100), clip_grad_norm=1.0)

        def loss(keys: ag.Node, offsets: ag.Node, labels: ag.Node) -> ag.Node:
            return nn.cross_entropy(assert_type(model(keys, offsets), ag.Node), labels)

        g = ag.Graph()
        x = assert_type(ag.tanh(g.variable([1.0]) * model.out.weight + 1).sum(), ag.Node)
        g.backward(x)
        assert_type(x.value, np.ndarray)
        assert_type((1 - x).mul(other=x).reshape(1, 1).softmax(dim=0).max(), ag.Node)
        assert_type(x.max(0).indices.split(1), tuple[ag.Node, ...])
        assert_type(model.out.weight.grad, np.ndarray | None)
        assert_type(ag.compile(loss)(*batches[0]), np.ndarray)
        assert_type(ag.compile(lambda x: (x, x), grad=False)([1.0]), tuple[np.ndarray, ...])
        assert_type(ag.compile(nn.LSTM(4, 8), grad=False)(np.ones((3, 4), np.float32)), Any)
        history = nn.Trainer(model, loss, optimizer, threads=2, store=store).fit(batches, epochs=5)
        assert_type(history["loss"], list[float])

        x.sum(axis=0)  # type: ignore[call-arg]
        x.mul()  # type: ignore[call-arg]
        model(x)  # type: ignore[call-arg]
        nn.optim.Adam(model, clip=1.0)  # type: ignore[call-arg]
        nn.Trainer(model, loss, optimizer, mode="both")  # type: ignore[arg-type]
