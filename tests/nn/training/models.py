"""Small models and data that the tests of training share, also with the processes that they start."""

import numpy as np

import ag
import nn
from tests.storage.helpers import read_state


def regression(examples=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(examples, 4))
    return x, x @ np.array([[1.0], [-2.0], [0.5], [0.0]])


def linear():
    nn.manual_seed(0)
    model = nn.Linear(4, 1, dtype=np.float64)
    return model, lambda x, y: nn.mse_loss(model(x), y)


class Classifier(nn.Module):
    """Rows on disk with string and integer keys, rows in memory, and dense layers."""

    def __init__(self, store, noisy=True, admit_after=3, seed=0):
        nn.manual_seed(seed)
        options = {"dim": 6, "dtype": np.float64, "init_scale": 0.5}
        self.words = nn.StoredEmbeddingBag(store.table("words", admit_after=admit_after, **options))
        self.users = nn.StoredEmbedding(store.table("users", **options))
        self.days = nn.Embedding(7, 6, dtype=np.float64)
        self.noise = nn.Sequential(nn.BatchNorm1d(6, dtype=np.float64), nn.Dropout(0.2)) if noisy else None
        self.out = nn.Linear(6, 3, dtype=np.float64)

    def forward(self, words, offsets, users, days):
        x = self.words(words, offsets) + self.users(users) + self.days(days)
        return self.out(self.noise(x) if self.noise else x)

    def loss(self, *batch):
        return nn.cross_entropy(self(*batch[:-1]), batch[-1])

    def accuracy(self, *batch):
        return ag.argmax(self(*batch[:-1]), -1) == batch[-1]


def texts(examples, batch_size=8, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=examples)
    odd = ["", "é\0", "\udc80", "long" * 200]
    words = [
        [f"w{label + 3 * k}" for k in rng.zipf(1.5, rng.integers(5)) % 40] + [odd[rng.integers(4)]]
        for label in labels
    ]
    users, days = rng.integers(-20, 20, examples) << 40, rng.integers(7, size=examples)
    return nn.Batches(nn.Bags(words), users, days, labels, batch_size=batch_size)


def contents(store):
    """Every Param, buffer, payload and row of a Classifier's store, with the rows' optimizer state."""
    model = Classifier(store, admit_after=None)
    nn.attach(model, store)
    return state_of(model)


def state_of(model):
    state = {name: x for name, x in model.state_dict().items() if not name.endswith("_version")}
    for path, entry in model.named_parameters():
        if isinstance(entry, nn.Param):
            state |= {
                f"{path}:{name}": x for name, x in (entry.payload.data if entry.payload else {}).items()
            }
        else:
            keys = sorted(entry.table)
            state |= {f"{path}:keys": keys, path: entry.table.get(keys)}
            state |= {f"{path}:{name}": x for name, x in read_state(entry.table, keys).items()}
    return state


def assert_same(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        if isinstance(value, list):
            assert value == theirs[name], name
        else:
            np.testing.assert_allclose(value, theirs[name], tolerance, tolerance, False, err_msg=name)
