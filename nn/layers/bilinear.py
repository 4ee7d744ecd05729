"""The bilinear layer."""

import math

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from nn import init
from nn.core.module import Module
from nn.core.param import Param


class Bilinear(Module):
    """`y[o] = x1' W[o] x2 + b[o]`: (..., in1_features) and (..., in2_features) give (..., out_features).

    `weight` is (out_features, in1_features, in2_features). It and `bias` start uniform within
    1 / sqrt(in1_features).
    """

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        shape, bound = (out_features, in1_features, in2_features), 1 / math.sqrt(max(in1_features, 1))
        self.weight = Param(init.uniform(shape, -bound, bound, dtype=dtype), kind="weight")
        self.bias = (
            Param(init.uniform(out_features, -bound, bound, dtype=dtype), kind="bias") if bias else None
        )

    def forward(self, x1: Operand, x2: Operand) -> Node:
        return ag.bilinear(x1, x2, self.weight, self.bias)
