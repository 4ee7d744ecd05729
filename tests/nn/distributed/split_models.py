"""A model whose layers are split on ranks, and are plain ones in a single process."""

import functools

import numpy as np

import ag
import nn
import storage
from nn import distributed
from tests.nn.training.models import state_of

SETTINGS = {
    "plain": {"threads": 1},
    "threads": {"threads": 2, "norm_type": np.inf, "frozen": ["first.bias", "twice.weight"]},
    "accumulate": {"threads": 1, "accumulate": 2, "commit_every": 1},
}


def _batches():
    """No number of ranks or threads divides 19. Sizes differ, and one batch has a loss that is NaN."""
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(size, 2, 3)), rng.integers(5, size=size)) for size in [4, 3] * 9 + [0]]
    batches[4][0][0] = np.nan
    return batches


BATCHES = _batches()
QUERIES = [x for x, _ in BATCHES[:3]]


class Model(nn.Module):
    """`middle` is replicated, and large enough for the ranks to divide its step."""

    def __init__(self, comm):
        nn.manual_seed(0)
        layer = functools.partial(distributed.SplitLinear, comm=comm) if comm else nn.Linear
        self.first = layer(3, 101, dtype=np.float64)
        self.middle = nn.Linear(101, 91, dtype=np.float64)
        self.twice = layer(91, 91, bias=False, dtype=np.float64)
        self.out = layer(91, 5, dtype=np.float64)

    def forward(self, x):
        x = ag.dropout(self.middle(self.first(x).tanh().sum(1)), 0.1)
        if x.shape[0] == 3:  # So that ranks and threads ask for different things at the same time.
            x = self.twice(self.twice(x).tanh())
        return self.out(x)


def trainer_for(store, comm, norm_type=2.0, frozen=(), **options):
    model = Model(comm)
    for path in frozen:
        model.freeze(path)
    optimizer = nn.optim.Adam(model, lr=0.01, weight_decay=0.01, clip_grad_norm=0.05, norm_type=norm_type)
    options |= {"store": store, "comm": comm, "progress": False, "skip_nonfinite": True}
    return model, nn.Trainer(model, lambda x, y: nn.cross_entropy(model(x), y), optimizer, **options)


def fit(trainer, epochs):
    return trainer.fit(BATCHES, epochs, validation=BATCHES[5:10])


def saliency(model):
    g = ag.Graph(training=False)
    g.backward(model(x := g.variable(QUERIES[1]))[:, 0].sum())
    return x.grad


def merged(folder):
    distributed.merge(folder, target := folder.with_name(folder.name + "-merged"))
    with storage.Store(target, readonly=True) as store:
        nn.attach(model := Model(None), store)
        return state_of(model)
