"""Arithmetic, element by element, with NumPy's broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ag.core.definition import NUMBER
from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes, coerce
from ag.kernels.scalar import has_small_quotient, log, power, small_quotient, small_remainder
from ag.ops.checks import Check
from ag.ops.functions import reciprocal, rsqrt, sqrt

_ADD = Elementwise("add", lambda x, y: x + y, lambda g, out, x, y: g, lambda g, out, x, y: g, kind=NUMBER)


def add(x: Operand, y: Operand, *, alpha: float = 1) -> Node:
    """`x + alpha * y`."""
    return _ADD(x, y) if type(alpha) is int and alpha == 1 else _ADD(*_scaled("add", x, y, alpha))


def _scaled(name: str, x: Operand, y: Any, alpha: float) -> tuple[Operand, Operand]:
    if not isinstance(y, Node | int | float | np.number):  # A number stays one, to take the type of `x`.
        x, y = as_nodes(name, x, y)
    return x, y * alpha


_SUB = Elementwise("sub", lambda x, y: x - y, lambda g, out, x, y: g, lambda g, out, x, y: -g, kind=NUMBER)


def sub(x: Operand, y: Operand, *, alpha: float = 1) -> Node:
    """`x - alpha * y`."""
    return _SUB(x, y) if type(alpha) is int and alpha == 1 else _SUB(*_scaled("sub", x, y, alpha))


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


_SQUARE = Elementwise("square", lambda x: x * x, lambda g, out, x: g * (2.0 * x), kind=NUMBER)


def square(x: Operand) -> Node:
    """`x * x`."""
    return _SQUARE(x)


def _sign(x: float) -> float:
    return 1.0 if x > 0.0 else -1.0 if x < 0.0 else 0.0


_SIGN = Elementwise("sign", _sign, kind=NUMBER)


def sign(x: Operand) -> Node:
    """-1, 0 or 1. The sign of NaN is 0."""
    return _SIGN(x)


_ABS = Elementwise("abs", lambda x: np.abs(x), lambda g, out, x: g * _sign(x), kind=NUMBER)


def abs(x: Operand) -> Node:
    """The absolute value. Its gradient at 0 is 0."""
    return _ABS(x)


_POW = Elementwise(
    "pow",
    power,
    lambda g, out, x, y: 0.0 if y == 0.0 else g * (y * power(x, y - 1.0)),
    lambda g, out, x, y: g * (0.0 if (x == 0.0) & (y >= 0.0) else out * log(x)),
)
_CUBE = Elementwise("cube", lambda x: x * x * x, lambda g, out, x: g * (3.0 * x * x), kind=NUMBER)
# These are quicker than the general power.
_POWERS: dict[float, Callable[[Operand], Node]] = {
    2: square,
    3: _CUBE,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: reciprocal,
}


def pow(x: Operand, y: Operand) -> Node:
    """`x ** y`, always in floats."""
    if isinstance(y, (int, float)) and y in _POWERS:
        (x,) = as_nodes("pow", x)
        if x.dtype.kind == "f":
            return _POWERS[y](x)
    return _POW(x, y)


_DIVISORS = {name: Check(name, ZeroDivisionError) for name in ("floor_divide", "remainder")}


def _divide(operator: Elementwise, x: Operand, y: Operand) -> Node:
    """Integers have no infinity or NaN to stand for a division by 0."""
    if (isinstance(y, (int, float)) and y) or (isinstance(y, Node) and y.dtype.kind == "f"):
        return operator(x, y)
    _, (dividend, divisor) = coerce(operator.name, (x, y), operator.kinds(2))
    if divisor is not None and divisor.dtype.kind != "f":
        _DIVISORS[operator.name].require(divisor != 0, divisor, "an integer divisor must not be 0")
    return operator(dividend, divisor)


_FLOOR_DIVIDE = Elementwise(
    "floor_divide", lambda x, y: x // y, kind=NUMBER, shortcut=(has_small_quotient, small_quotient)
)


def floor_divide(x: Operand, y: Operand) -> Node:
    """`x // y`. For integers, a `y` of 0 raises ZeroDivisionError."""
    return _divide(_FLOOR_DIVIDE, x, y)


_REMAINDER = Elementwise(
    "remainder",
    lambda x, y: x % y,  # Numba's np.remainder traps the processor on the lowest integer and -1.
    lambda g, out, x, y: g,
    lambda g, out, x, y: -g * (x // y),
    kind=NUMBER,
    shortcut=(has_small_quotient, small_remainder),
)


def remainder(x: Operand, y: Operand) -> Node:
    """`x % y`, which has the sign of `y`. For integers, a `y` of 0 raises ZeroDivisionError."""
    return _divide(_REMAINDER, x, y)


def _share(g: float, loses: bool, ties: bool) -> float:
    return 0.0 if loses else 0.5 * g if ties else g


def _larger(x: float, y: float) -> float:
    return x if (x > y) | (x != x) else y


def _smaller(x: float, y: float) -> float:
    return x if (x < y) | (x != x) else y


_MAXIMUM = Elementwise(
    "maximum",
    _larger,
    lambda g, out, x, y: _share(g, x < y, x == y),
    lambda g, out, x, y: _share(g, y < x, x == y),
    kind=NUMBER,
)


def maximum(x: Operand, y: Operand) -> Node:
    """The larger of each pair, or NaN if either is. Ties share the gradient evenly."""
    return _MAXIMUM(x, y)


_MINIMUM = Elementwise(
    "minimum",
    _smaller,
    lambda g, out, x, y: _share(g, x > y, x == y),
    lambda g, out, x, y: _share(g, y > x, x == y),
    kind=NUMBER,
)


def minimum(x: Operand, y: Operand) -> Node:
    """The smaller of each pair, or NaN if either is. Ties share the gradient evenly."""
    return _MINIMUM(x, y)


_CLAMP_MIN = Elementwise(
    "clamp_min",
    _larger,
    lambda g, out, x, y: g if x >= y else 0.0,
    lambda g, out, x, y: g if x < y else 0.0,
    kind=NUMBER,
)
_CLAMP_MAX = Elementwise(
    "clamp_max",
    _smaller,
    lambda g, out, x, y: g if x <= y else 0.0,
    lambda g, out, x, y: g if x > y else 0.0,
    kind=NUMBER,
)


_CLAMP = Elementwise(
    "clamp",
    lambda x, low, high: _smaller(_larger(x, low), high),
    lambda g, out, x, low, high: g if (x >= low) & (x <= high) else 0.0,
    lambda g, out, x, low, high: g if (x < low) & (low <= high) else 0.0,
    lambda g, out, x, low, high: g if _larger(x, low) > high else 0.0,
    kind=NUMBER,
)


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Node:
    """`minimum(maximum(x, min), max)`. One bound may be None. At a bound, the gradient goes to `x`."""
    if max is None:
        if min is None:
            raise ValueError("clamp: give min, max or both")
        return _CLAMP_MIN(x, min)
    return _CLAMP_MAX(x, max) if min is None else _CLAMP(x, min, max)
