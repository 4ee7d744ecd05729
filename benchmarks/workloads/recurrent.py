"""Training steps of recurrent models with Adam: the library's LSTM, and a cell written from basic operators.

The loss is the mean squared error between the state and a target at every step.
"""

import itertools

import numpy as np

import ag
import nn
from benchmarks.harness import compare, workload

CHECKED_STEPS = 5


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


def our_step(model, run, batches):
    optimizer, batches = nn.optim.Adam(model), itertools.cycle(map(tuple, batches))
    compiled = ag.compile(lambda x, y: nn.mse_loss(run(x), y))

    def step():
        loss = compiled(*next(batches))
        optimizer.step()
        return loss

    return step


def torch_step(build, width, state, batches):
    import torch

    model, run = build(torch.nn, torch, width)
    model.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = itertools.cycle(map(tuple, torch.from_numpy(batches)))

    def step():
        x, y = next(batches)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(run(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def race(name, build, width, steps, batch, **targets):
    nn.manual_seed(0)
    (model, run), batches = build(nn, ag, width), make_batches(width, steps, batch)
    theirs, ours = torch_step(build, width, model.state_dict(), batches), our_step(model, run, batches)
    for _ in range(CHECKED_STEPS):
        np.testing.assert_allclose(ours(), theirs(), rtol=2e-5)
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
