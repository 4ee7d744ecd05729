"""The highway layer."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from nn.core.module import Module
from nn.layers.linear import Linear


class Highway(Module):
    """`y = t activation(transform(x)) + (1 - t) x`, with `t = sigmoid(gate(x))`, for x of shape (..., features).

    The gate's bias starts at `gate_bias`. Below zero, a new layer mostly carries x through.
    Srivastava, Greff and Schmidhuber, "Highway networks", 2015.
    """

    def __init__(
        self, features: int, activation: Callable[[Node], Node] = ag.relu, gate_bias: float = -2.0,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        self.features, self.activation = features, activation
        self.transform = Linear(features, features, dtype=dtype)
        self.gate = Linear(features, features, dtype=dtype)
        self.gate.map_parameters(lambda bias: np.full_like(bias, gate_bias), kind="bias")

    def forward(self, x: Operand) -> Node:
        return x + ag.sigmoid(self.gate(x)) * (self.activation(self.transform(x)) - x)
