"""The activation that has a Param."""

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import as_nodes
from nn.core.module import Module
from nn.core.param import Param
from nn.init import constant


class PReLU(Module):
    """`x` if positive, else `weight * x`, with one learned slope, or one for each channel of (batch, channels, ...).

    He et al., "Delving deep into rectifiers", 2015.
    """

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = np.float32) -> None:
        self.init = init  # `num_parameters` is not kept, since every module has a method of that name.
        self.weight = Param(constant(num_parameters, init, dtype=dtype), kind="weight")

    def forward(self, x: Operand) -> Node:
        x, weight = as_nodes("PReLU", x, self.weight)
        if len(weight) != 1 and x.shape[1:2] != weight.shape:
            raise ValueError(f"PReLU: the input must have shape (batch, {len(weight)}, ...), got {x.shape}")
        return ag.leaky_relu(x, weight.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim else ()))
