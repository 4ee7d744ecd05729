"""Dropout."""

import ag
from ag import Node, Operand
from ag.backend import check_probability
from nn.core.module import Module


class Dropout(Module):
    """In a training graph, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    Srivastava et al., "Dropout: a simple way to prevent neural networks from overfitting", 2014.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_probability(p)

    def forward(self, x: Operand) -> Node:
        return ag.dropout(x, self.p)


class Dropout2d(Module):
    """`Dropout` of whole channels of (batch, channels, ...).

    Tompson et al., "Efficient object localization using convolutional networks", 2015.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_probability(p)

    def forward(self, x: Operand) -> Node:
        return ag.dropout2d(x, self.p)
