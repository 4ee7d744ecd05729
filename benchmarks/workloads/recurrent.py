"""Training steps of recurrent models with Adam: the library's LSTM, and a cell written from basic operators.

The loss is the mean squared error between the state and a target at every step.
"""

import numpy as np

import ag
import nn
from benchmarks.harness import compare, workload
from benchmarks.steps import check, our_step, torch_step, with_state


def lstm(library, functions, width):
    model = library.LSTM(width, width)
    return model, lambda x: model(x)[0]


def gated_unit(library, functions, width):
    """A minimal gated unit (Zhou et al., 2016). The same code runs on both libraries."""
    model = library.Sequential(*(library.Linear(width, width, bias=k < 2) for k in range(4)))
    x_gate, x_new, h_gate, h_new = model

    def run(x):
        h, states = x[0] * 0, []
        for step in x:
            gate = functions.sigmoid(x_gate(step) + h_gate(h))
            new = functions.tanh(x_new(step) + h_new(gate * h))
            h = h + gate * (new - h)
            states.append(h)
        return functions.stack(states)

    return model, run


def make_batches(width, steps, batch):
    """Enough different batches that the model does not learn them by heart while it is timed."""
    count = max(8, 2**20 // (steps * batch * width))
    return np.random.default_rng(0).standard_normal((count, 2, steps, batch, width), np.float32)


def race(name, build, width, steps, batch, **targets):
    import torch

    nn.manual_seed(0)
    (model, run), batches = build(nn, ag, width), list(map(tuple, make_batches(width, steps, batch)))
    peer, peer_run = build(torch.nn, torch, width)
    with_state(peer, model.state_dict())
    theirs = torch_step(peer, lambda x, y: torch.nn.functional.mse_loss(peer_run(x), y), batches)
    ours = our_step(model, lambda x, y: nn.mse_loss(run(x), y), batches)
    check(ours, theirs, 2e-5)
    return compare(name, ours, theirs, peer="PyTorch", **targets)


@workload
def lstm_1():
    yield race("lstm-1", lstm, 64, 25, 1, required=2, goal=5)
    yield race("  70 wide, 21 steps", lstm, 70, 21, 1, required=2, goal=5)


@workload
def lstm_32():
    yield race("lstm-32", lstm, 64, 25, 32, required=1.2, goal=2)
    yield race("  70, 21 steps, batch 29", lstm, 70, 21, 29, required=1.2, goal=2)


@workload
def own_cell():
    yield race("own-cell", gated_unit, 64, 25, 1, required=8, goal=25)
    yield race("  70 wide, 21 steps", gated_unit, 70, 21, 1, required=8, goal=25)
