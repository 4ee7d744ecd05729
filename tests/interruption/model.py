"""A model with every kind of state, in which each batch adds 1 to known places. So a torn step shows."""

import collections

import numpy as np

import nn
import storage
from tests.storage.helpers import read_state

WIDTH = 4


class Counting(nn.optim.Optimizer):
    """Subtracts the gradient from the value, and from a second copy in its state."""

    def state(self, width):
        return {"copy": width}

    @staticmethod
    def update(value, grad, copy):
        for i in range(len(value)):
            value[i] -= grad[i]
            copy[i] -= grad[i]


class Model(nn.Module):
    def __init__(self, store):
        self.ids = nn.StoredEmbedding(store.table("ids", WIDTH, init="zeros"))
        self.words = nn.StoredEmbeddingBag(store.table("words", WIDTH, init="zeros"), mode="sum")
        self.rare = nn.StoredEmbedding(store.table("rare", WIDTH, init="zeros", admit_after=2))
        self.matrix = nn.Embedding.from_pretrained(
            np.zeros((4, WIDTH)), freeze=False, padding_idx=3, dtype="f4"
        )
        self.first, self.second = nn.Param(np.zeros(WIDTH, "f4")), nn.Param(np.zeros(WIDTH, "f4"))

    def forward(self, ids, words):
        rows = self.ids(ids).sum() + self.words(words).sum() + self.matrix(ids % 4).sum()
        return -(
            rows
            + 0 * self.rare(ids).sum()
            + ids.graph.wrap(self.first).sum()
            + (0 * rows + self.second).sum()
        )


def batch(k):
    """It shares some keys with every other batch, and has some of its own."""
    ids = np.array([0, 1, 2, *range(100 + 7 * k, 107 + 7 * k)])
    return ids, np.array([[f"word {i}" for i in ids]], object)


def state_of(model, copies=True):
    """All that steps change, as plain values. A row that a lookup has only created counts as absent.

    With `copies`, the optimizer's state must agree.
    """
    state = {}
    for name in ("ids", "words"):
        table = getattr(model, name).table
        keys = table.keys()
        rows = table.get(keys)
        assert (rows == rows[:, :1]).all()
        assert not copies or (rows == read_state(table, keys).get("copy", 0)).all()
        state[name] = {
            key: row[0] for key, row in zip(np.asarray(keys).tolist(), rows, strict=True) if row[0]
        }
    state["admitted"] = sorted(model.rare.table)
    for name, param in (("matrix", model.matrix.weight), ("first", model.first), ("second", model.second)):
        assert (
            not copies or (param.value == (param.payload.data.get("copy", 0) if param.payload else 0)).all()
        )
        state[name] = param.value[..., 0].tolist()
    return state


def state_after(numbers):
    """What `state_of` must give after one step on each of these batches."""
    ids = collections.Counter(i for k in numbers for i in batch(k)[0].tolist())
    return {
        "ids": dict(ids),
        "words": {f"word {i}": count for i, count in ids.items()},
        "admitted": sorted(i for i, count in ids.items() if count >= 2),
        "matrix": [sum(count for i, count in ids.items() if i % 4 == row != 3) for row in range(4)],
        "first": len(numbers),
        "second": len(numbers),
    }


def committed(path, copies=True):
    """The state in the last commit, and the position of the Trainer's run."""
    with storage.Store(path, readonly=True) as store:
        store.verify()
        nn.attach(model := Model(store), store)
        run = store._session.records.read("run:default")
        return state_of(model, copies), run and run.meta["position"]
