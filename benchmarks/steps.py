"""A training step on each side. Every call takes the next batch and returns its loss."""

import itertools

import numpy as np

import ag
import nn


def our_step(model, loss, batches, *optimizers, precision="float32"):
    """`loss(*batch)` is compiled. The optimizer is Adam, unless others are given."""
    optimizers = optimizers or [nn.optim.Adam(model)]
    compiled, stream = ag.compile(loss, precision=precision), itertools.cycle(batches)

    def step():
        value = compiled(*next(stream))
        for optimizer in optimizers:
            optimizer.step()
        return value

    return step


def torch_step(model, loss, batches, optimizers=None):
    """The batches hold arrays or tensors. The optimizer is fused Adam, unless others are given."""
    import torch

    optimizers = optimizers or [torch.optim.Adam(model.parameters(), fused=True)]
    stream = itertools.cycle([tuple(map(torch.as_tensor, batch)) for batch in batches])

    def step():
        value = loss(*next(stream))
        value.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return value.detach()

    return step


def with_state(torch_model, state):
    import torch

    torch_model.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return torch_model


def check(ours, theirs, rtol):
    for _ in range(5):
        np.testing.assert_allclose(ours(), theirs(), rtol=rtol)
