"""Activation functions. Each keeps the shape of its operand."""

from ag.elementwise import Elementwise
from ag.native.scalar import sigmoid as _sigmoid
from ag.native.scalar import tanh as _tanh
from ag.node import Node, Operand

_RELU = Elementwise("relu", lambda x: 0.0 if x < 0.0 else x, lambda g, out, x: 0.0 if out <= 0.0 else g)


def relu(x: Operand) -> Node:
    """`max(x, 0)`."""
    return _RELU(x)


_TANH = Elementwise("tanh", _tanh, lambda g, out, x: g * (1.0 - out * out))


def tanh(x: Operand) -> Node:
    """The hyperbolic tangent."""
    return _TANH(x)


_SIGMOID = Elementwise("sigmoid", _sigmoid, lambda g, out, x: g * out * (1.0 - out))


def sigmoid(x: Operand) -> Node:
    """`1 / (1 + exp(-x))`."""
    return _SIGMOID(x)
