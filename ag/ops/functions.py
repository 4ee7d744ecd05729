"""Mathematical functions of each element."""

import math

import numpy as np

from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.kernels.scalar import cos as _cos
from ag.kernels.scalar import erf as _erf
from ag.kernels.scalar import exp as _exp
from ag.kernels.scalar import expm1 as _expm1
from ag.kernels.scalar import is_modest_angle, modest_cos, modest_sin
from ag.kernels.scalar import log as _log
from ag.kernels.scalar import log1p as _log1p
from ag.kernels.scalar import sin as _sin
from ag.kernels.scalar import tan as _tan

_EXP = Elementwise("exp", _exp, lambda g, out, x: g * out)


def exp(x: Operand) -> Node:
    """`e ** x`."""
    return _EXP(x)


_LOG = Elementwise("log", _log, lambda g, out, x: g / x)


def log(x: Operand) -> Node:
    """The natural logarithm."""
    return _LOG(x)


_EXPM1 = Elementwise("expm1", _expm1, lambda g, out, x: g * (out + 1.0))


def expm1(x: Operand) -> Node:
    """`exp(x) - 1`, accurate near 0."""
    return _EXPM1(x)


_LOG1P = Elementwise("log1p", _log1p, lambda g, out, x: g / (1.0 + x))


def log1p(x: Operand) -> Node:
    """`log(1 + x)`, accurate near 0."""
    return _LOG1P(x)


_SQRT = Elementwise("sqrt", lambda x: math.sqrt(x), lambda g, out, x: g / (2.0 * out))


def sqrt(x: Operand) -> Node:
    """The square root."""
    return _SQRT(x)


_RSQRT = Elementwise("rsqrt", lambda x: 1.0 / math.sqrt(x), lambda g, out, x: -0.5 * g * (out * out * out))


def rsqrt(x: Operand) -> Node:
    """`1 / sqrt(x)`."""
    return _RSQRT(x)


_RECIPROCAL = Elementwise("reciprocal", lambda x: 1.0 / x, lambda g, out, x: -g * (out * out))


def reciprocal(x: Operand) -> Node:
    """`1 / x`."""
    return _RECIPROCAL(x)


_SIN = Elementwise(
    "sin",
    _sin,
    lambda g, out, x: g * _cos(x),
    shortcut=(is_modest_angle, modest_sin, lambda g, out, x: g * modest_cos(x)),
)


def sin(x: Operand) -> Node:
    """The sine."""
    return _SIN(x)


_COS = Elementwise(
    "cos",
    _cos,
    lambda g, out, x: -g * _sin(x),
    shortcut=(is_modest_angle, modest_cos, lambda g, out, x: -g * modest_sin(x)),
)


def cos(x: Operand) -> Node:
    """The cosine."""
    return _COS(x)


_TAN = Elementwise("tan", _tan, lambda g, out, x: g * (1.0 + out * out))


def tan(x: Operand) -> Node:
    """The tangent."""
    return _TAN(x)


_ERF = Elementwise("erf", _erf, lambda g, out, x: g * 1.1283791670955126 * _exp(-x * x))


def erf(x: Operand) -> Node:
    """The error function."""
    return _ERF(x)


_FLOOR = Elementwise("floor", lambda x: np.floor(x))


def floor(x: Operand) -> Node:
    """The largest whole number that is not above `x`, as a float."""
    return _FLOOR(x)


_CEIL = Elementwise("ceil", lambda x: np.ceil(x))


def ceil(x: Operand) -> Node:
    """The smallest whole number that is not below `x`, as a float."""
    return _CEIL(x)


_ROUND = Elementwise("round", lambda x: np.rint(x))


def round(x: Operand) -> Node:
    """The nearest whole number, as a float. Halves go to the even one."""
    return _ROUND(x)
