"""The cost of an operator: 100 x `h = tanh(h * w + x)` on a few floats, forward and backward."""

import numpy as np

import ag
import nn
from benchmarks.harness import compare, workload


def chain_of(tanh, x, w, steps):
    h = x
    for _ in range(steps):
        h = tanh(h * w + x)
    return h.sum()


def sides(width, steps):
    import torch

    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, width), np.float32)
    param, tensor = nn.Param(w), torch.tensor(w, requires_grad=True)

    def eager():
        g = ag.Graph()
        g.backward(chain_of(ag.tanh, g.constant(x), g.wrap(param), steps))

    step = ag.compile(lambda x: chain_of(ag.tanh, x, param, steps))

    def theirs():
        chain_of(torch.tanh, torch.from_numpy(x), tensor, steps).backward()

    theirs()
    for ours in (eager, lambda: step(x)):
        param.zero_grad()
        ours()
        np.testing.assert_allclose(param.grad, tensor.grad, rtol=1e-3, atol=1e-5)
    return eager, lambda: step(x), theirs


@workload
def chain_eager():
    for name, width, steps in (("chain-eager", 16, 100), ("  21 floats, 77 steps", 21, 77)):
        eager, _, theirs = sides(width, steps)
        yield compare(name, eager, theirs, peer="PyTorch", required=1.5, goal=3)


@workload
def chain():
    for name, width, steps in (("chain", 16, 100), ("  21 floats, 77 steps", 21, 77)):
        _, compiled, theirs = sides(width, steps)
        yield compare(name, compiled, theirs, peer="PyTorch", required=50, goal=150)
