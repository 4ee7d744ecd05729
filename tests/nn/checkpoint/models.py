"""Small models for the tests of saving and loading."""

from contextlib import contextmanager

import numpy as np
import pytest

import nn
from tests.nn.checkpoint.writers import assert_same


class Net(nn.Module):
    def __init__(self, **parts):
        vars(self).update(parts)


def mlp():
    return Net(body=nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 4)), head=nn.Linear(4, 2))


def tied():
    model = Net(words=nn.Embedding(5, 3), out=nn.Linear(3, 5, bias=False))
    model.out.weight = model.words.weight
    return model


def copied(model):
    return {name: np.array(value) for name, value in model.state_dict().items()}


def other_values(model, rng):
    return {name: rng.uniform(1, 9, v.shape).astype(v.dtype) for name, v in model.state_dict().items()}


@contextmanager
def refused(model, message=None):
    """Expects our error, and the model as it was."""
    before = copied(model)
    with pytest.raises(nn.CheckpointError, match=message) as caught:
        yield caught
    assert_same(model.state_dict(), before)
