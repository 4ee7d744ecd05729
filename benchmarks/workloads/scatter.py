"""A training step of a graph network that passes messages with `index_add`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import nn
from benchmarks.harness import Result, compare, workload
from benchmarks.steps import check, our_step, torch_step, with_state

NODES, EDGES, WIDTH, CLASSES = 10_000, 100_000, 64, 10


def _layers(library):
    return library.Sequential(*(library.Linear(WIDTH, n) for n in (WIDTH, WIDTH, CLASSES)))


def _loss(functions, layers, h, senders, receivers, weights, labels):
    """Two rounds of weighted messages. The same code serves both libraries."""
    for layer in (layers[0], layers[1]):
        h = layer(h)
        messages = h.index_select(0, senders) * weights  # PyTorch's h[senders] has a slower gradient.
        h = h.index_add(0, receivers, messages).relu()
    return functions.cross_entropy(layers[2](h), labels)


@workload
def scatter() -> Iterator[Result]:
    import torch

    rng = np.random.default_rng(0)
    batches = [
        (
            rng.standard_normal((NODES, WIDTH), np.float32),
            *rng.integers(NODES, size=(2, EDGES)),
            rng.random((EDGES, 1), np.float32) / 5,
            rng.integers(CLASSES, size=NODES),
        )
        for _ in range(4)
    ]
    model = _layers(nn)
    peer = with_state(_layers(torch.nn), model.state_dict())
    ours = our_step(model, partial(_loss, nn, model), batches)
    theirs = torch_step(peer, partial(_loss, torch.nn.functional, peer), batches)
    check(ours, theirs, 1e-4)
    yield compare("scatter", ours, theirs, peer="PyTorch", required=1.2, goal=2)
