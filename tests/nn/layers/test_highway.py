import numpy as np

import ag
import nn


def test_highway_follows_its_formula(rng):
    layer, x = nn.Highway(4, ag.tanh, dtype=np.float64), rng.standard_normal((3, 4))
    state = layer.state_dict()
    gate = 1 / (1 + np.exp(2 - x @ state["gate.weight"].T))
    expected = gate * np.tanh(x @ state["transform.weight"].T + state["transform.bias"]) + (1 - gate) * x
    np.testing.assert_allclose(ag.compile(layer, grad=False)(x), expected)
    assert ag.gradcheck(layer, x)
