"""Mathematical functions of each element."""

from ag.elementwise import Elementwise
from ag.native.scalar import exp as _exp
from ag.native.scalar import log as _log
from ag.node import Node, Operand

_EXP = Elementwise("exp", _exp, lambda g, out, x: g * out)


def exp(x: Operand) -> Node:
    """`e ** x`."""
    return _EXP(x)


_LOG = Elementwise("log", _log, lambda g, out, x: g / x)


def log(x: Operand) -> Node:
    """The natural logarithm."""
    return _LOG(x)
