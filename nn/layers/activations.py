"""Modules without Params: the activations, and two that fill a place in a `Sequential`."""

from typing import Literal, TypeVar

import ag
from ag import Node, Operand
from nn.core.module import Module

T = TypeVar("T")


class Identity(Module):
    """Returns its input."""

    def forward(self, x: T) -> T:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default (batch, ...) gives (batch, features)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Node:
        return ag.flatten(x, self.start_dim, self.end_dim)


class _Plain(Module):
    def __init__(self, inplace: bool = False) -> None:
        """Here and below, `inplace` has no effect. Models that are ported from PyTorch pass it."""


class ReLU(_Plain):
    """`max(x, 0)`."""

    def forward(self, x: Operand) -> Node:
        return ag.relu(x)


class LeakyReLU(Module):
    """`x` if positive, else `negative_slope * x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Operand) -> Node:
        return ag.leaky_relu(x, self.negative_slope)


class GELU(Module):
    """`x * P(Z < x)` for a standard normal Z, or its approximation by tanh."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Node:
        return ag.gelu(x, self.approximate)


class SiLU(_Plain):
    """`x * sigmoid(x)`."""

    def forward(self, x: Operand) -> Node:
        return ag.silu(x)


class Mish(_Plain):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: Operand) -> Node:
        return ag.mish(x)


class ELU(Module):
    """`x` if positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Operand) -> Node:
        return ag.elu(x, self.alpha)


class CELU(Module):
    """`x` if positive, else `alpha * (exp(x / alpha) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Operand) -> Node:
        return ag.celu(x, self.alpha)


class SELU(_Plain):
    """`1.0507 * elu(x, 1.6733)`."""

    def forward(self, x: Operand) -> Node:
        return ag.selu(x)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Operand) -> Node:
        return ag.sigmoid(x)


class LogSigmoid(Module):
    """`log(sigmoid(x))`."""

    def forward(self, x: Operand) -> Node:
        return ag.logsigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Operand) -> Node:
        return ag.tanh(x)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Operand) -> Node:
        return ag.softplus(x, self.beta, self.threshold)


class Softsign(Module):
    """`x / (1 + |x|)`."""

    def forward(self, x: Operand) -> Node:
        return ag.softsign(x)


class Softshrink(Module):
    """Moves `x` towards 0 by `lambd`, but not past it."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, x: Operand) -> Node:
        return ag.softshrink(x, self.lambd)


class Hardtanh(Module):
    """`x` within two bounds."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Operand) -> Node:
        return ag.hardtanh(x, self.min_val, self.max_val)


class Hardsigmoid(_Plain):
    """`x / 6 + 1 / 2`, within 0 and 1."""

    def forward(self, x: Operand) -> Node:
        return ag.hardsigmoid(x)


class Hardswish(_Plain):
    """`x * hardsigmoid(x)`."""

    def forward(self, x: Operand) -> Node:
        return ag.hardswish(x)


class Threshold(Module):
    """`x` where it is above `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value = threshold, value

    def forward(self, x: Operand) -> Node:
        return ag.threshold(x, self.threshold, self.value)


class Softmax(Module):
    """`exp(x) / sum(exp(x))` along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Node:
        return ag.softmax(x, self.dim)


class LogSoftmax(Module):
    """`x - logsumexp(x)` along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Node:
        return ag.log_softmax(x, self.dim)


class Sparsemax(Module):
    """The probabilities nearest to `x` along `dim`, many of them exactly 0."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Node:
        return ag.sparsemax(x, self.dim)
