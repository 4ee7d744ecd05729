"""The bilinear layer."""

import math

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import Int8Matrix, as_nodes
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
        if isinstance(self.weight, Int8Matrix):  # Its rows are those of all the outputs' matrices.
            x1, x2 = as_nodes("Bilinear", x1, x2)
            if x1.shape != (*x2.shape[:-1], self.in1_features):
                raise ValueError(
                    f"Bilinear: expected inputs (..., {self.in1_features}) and (..., {self.in2_features}) "
                    f"with the same leading axes, got {x1.shape} and {x2.shape}"
                )
            half = ag.linear(x2, self.weight).reshape(*x1.shape[:-1], self.out_features, self.in1_features)
            y = (half @ x1[..., None])[..., 0]
            return y if self.bias is None else y + self.bias
        return ag.bilinear(x1, x2, self.weight, self.bias)
