"""The fully connected layer."""

import math

import numpy as np
import numpy.typing as npt

import ag
from ag import Node, Operand
from nn import init
from nn.core.module import Module
from nn.core.param import Param


class Linear(Module):
    """`y = x W' + b`: (..., in_features) gives (..., out_features).

    `weight` is (out_features, in_features). It and `bias` start uniform within 1 / sqrt(in_features).
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: npt.DTypeLike = np.float32
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(in_features) if in_features > 0 else 0
        self.weight = Param(
            init.uniform((out_features, in_features), -bound, bound, dtype=dtype), kind="weight"
        )
        self.bias = (
            Param(init.uniform((out_features,), -bound, bound, dtype=dtype), kind="bias") if bias else None
        )

    def forward(self, x: Operand) -> Node:
        return ag.linear(x, self.weight, self.bias)
