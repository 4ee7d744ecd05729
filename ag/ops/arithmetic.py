"""Arithmetic, element by element, with NumPy's broadcasting."""

from ag.elementwise import Elementwise
from ag.node import Node, Operand
from ag.operands import NUMBER

_ADD = Elementwise("add", lambda x, y: x + y, lambda g, out, x, y: g, lambda g, out, x, y: g, kind=NUMBER)


def add(x: Operand, y: Operand) -> Node:
    """`x + y`."""
    return _ADD(x, y)


_SUB = Elementwise("sub", lambda x, y: x - y, lambda g, out, x, y: g, lambda g, out, x, y: -g, kind=NUMBER)


def sub(x: Operand, y: Operand) -> Node:
    """`x - y`."""
    return _SUB(x, y)


_MUL = Elementwise(
    "mul", lambda x, y: x * y, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x, kind=NUMBER
)


def mul(x: Operand, y: Operand) -> Node:
    """`x * y`."""
    return _MUL(x, y)


_DIV = Elementwise("div", lambda x, y: x / y, lambda g, out, x, y: g / y, lambda g, out, x, y: -g * (out / y))


def div(x: Operand, y: Operand) -> Node:
    """`x / y`, always in floats."""
    return _DIV(x, y)


_NEG = Elementwise("neg", lambda x: -x, lambda g, out, x: -g, kind=NUMBER)


def neg(x: Operand) -> Node:
    """`-x`."""
    return _NEG(x)
