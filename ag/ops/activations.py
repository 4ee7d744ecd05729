"""Activation functions. Each keeps the shape of its operand."""

from typing import Literal

from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.kernels.scalar import exp, expm1, normal_cdf, normal_density, soft_relu
from ag.kernels.scalar import sigmoid as _sigmoid
from ag.kernels.scalar import tanh as _tanh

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


def _tanh_gate(x: float) -> float:
    return _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u).


def _gelu_tanh_gradient(g: float, out: float, x: float) -> float:
    gate = _tanh_gate(x)
    return g * (gate + x * gate * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * x * x))


_GELU = Elementwise(
    "gelu",
    lambda x: x * normal_cdf(x),
    lambda g, out, x: g * (normal_cdf(x) + x * normal_density(x)),
)
_GELU_TANH = Elementwise("gelu_tanh", lambda x: x * _tanh_gate(x), _gelu_tanh_gradient)


def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none") -> Node:
    """`x * P(Z < x)` for a standard normal Z, or its approximation by tanh. (Hendrycks and Gimpel, 2016)"""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _GELU(x) if approximate == "none" else _GELU_TANH(x)


def _silu_gradient(g: float, out: float, x: float) -> float:
    gate = _sigmoid(x)
    return g * gate * (1.0 + x * (1.0 - gate))


_SILU = Elementwise("silu", lambda x: x / (1.0 + exp(-x)), _silu_gradient)


def silu(x: Operand) -> Node:
    """`x * sigmoid(x)`, also called swish. (Elfwing et al., 2017)"""
    return _SILU(x)


def _mish_gate(x: float) -> float:
    """`tanh(softplus(x))`, with one exp."""
    e = exp(20.0 if x > 20.0 else x)
    return e * (e + 2.0) / (e * (e + 2.0) + 2.0)


def _mish_gradient(g: float, out: float, x: float) -> float:
    gate = _mish_gate(x)
    return g * (gate + x * _sigmoid(x) * (1.0 - gate * gate))


_MISH = Elementwise("mish", lambda x: x * _mish_gate(x), _mish_gradient)


def mish(x: Operand) -> Node:
    """`x * tanh(softplus(x))`. (Misra, 2019)"""
    return _MISH(x)


_ELU = Elementwise(
    "elu",
    lambda x, alpha: x if x > 0.0 else alpha * expm1(x),
    lambda g, out, x, alpha: g if x > 0.0 else g * alpha * exp(x),
    lambda g, out, x, alpha: 0.0 if x > 0.0 else g * expm1(x),
)


def elu(x: Operand, alpha: float = 1.0) -> Node:
    """`x` if positive, else `alpha * (exp(x) - 1)`. (Clevert et al., 2015)"""
    return _ELU(x, alpha)


_CELU = Elementwise(
    "celu",
    lambda x, alpha: x if x > 0.0 else alpha * expm1(x / alpha),
    lambda g, out, x, alpha: g if x > 0.0 else g * exp(x / alpha),
    lambda g, out, x, alpha: 0.0 if x > 0.0 else g * (out - x * exp(x / alpha)) / alpha,
)


def celu(x: Operand, alpha: float = 1.0) -> Node:
    """`x` if positive, else `alpha * (exp(x / alpha) - 1)`. (Barron, 2017)"""
    if alpha == 0:
        raise ValueError("celu: alpha must not be 0")
    return _CELU(x, alpha)


_SELU_SCALE, _SELU_DEPTH = 1.0507009873554805, 1.7580993408473766
_SELU = Elementwise(
    "selu",
    lambda x: _SELU_SCALE * x if x > 0.0 else _SELU_DEPTH * expm1(x),
    lambda g, out, x: g * (_SELU_SCALE if x > 0.0 else _SELU_DEPTH * exp(x)),
)


def selu(x: Operand) -> Node:
    """`1.0507 * elu(x, 1.6733)`. (Klambauer et al., 2017)"""
    return _SELU(x)


_LEAKY_RELU = Elementwise(
    "leaky_relu",
    lambda x, slope: x if x > 0.0 else slope * x,
    lambda g, out, x, slope: g if x > 0.0 else g * slope,
    lambda g, out, x, slope: 0.0 if x > 0.0 else g * x,
)


def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Node:
    """`x` if positive, else `negative_slope * x`. The slope may be a node or a Param, which learns."""
    return _LEAKY_RELU(x, negative_slope)


_SOFTPLUS = Elementwise(
    "softplus",
    lambda x, beta, threshold: x if x * beta > threshold else soft_relu(x * beta) / beta,
    lambda g, out, x, beta, threshold: g if x * beta > threshold else g * _sigmoid(x * beta),
    lambda g, out, x, beta, threshold: (
        0.0 if x * beta > threshold else g * (x * _sigmoid(x * beta) - out) / beta
    ),
)


def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Node:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    return _SOFTPLUS(x, beta, threshold)


_LOGSIGMOID = Elementwise("logsigmoid", lambda x: -soft_relu(-x), lambda g, out, x: g * _sigmoid(-x))


def logsigmoid(x: Operand) -> Node:
    """`log(sigmoid(x))`, without underflow."""
    return _LOGSIGMOID(x)


_SOFTSIGN = Elementwise(
    "softsign", lambda x: x / (1.0 + abs(x)), lambda g, out, x: g / ((1.0 + abs(x)) * (1.0 + abs(x)))
)


def softsign(x: Operand) -> Node:
    """`x / (1 + |x|)`."""
    return _SOFTSIGN(x)


_SOFTSHRINK = Elementwise(
    "softshrink",
    lambda x, lambd: 0.0 if abs(x) <= lambd else x - lambd if x > 0.0 else x + lambd,
    lambda g, out, x, lambd: 0.0 if abs(x) <= lambd else g,
    lambda g, out, x, lambd: 0.0 if abs(x) <= lambd else -g if x > 0.0 else g,
)


def softshrink(x: Operand, lambd: float = 0.5) -> Node:
    """Moves `x` towards 0 by `lambd`, but not past it."""
    if not lambd >= 0:
        raise ValueError(f"softshrink: lambd must not be negative, got {lambd}")
    return _SOFTSHRINK(x, lambd)


def _clip(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x


_HARDTANH = Elementwise(
    "hardtanh",
    _clip,
    lambda g, out, x, low, high: 0.0 if (x <= low) | (x >= high) else g,
    lambda g, out, x, low, high: g if x <= low else 0.0,
    lambda g, out, x, low, high: g if (x >= high) & (x > low) else 0.0,
)


def hardtanh(x: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    """`x` within two bounds. Unlike `clamp`, it has no gradient at a bound."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _HARDTANH(x, min_val, max_val)


_HARDSIGMOID = Elementwise(
    "hardsigmoid",
    lambda x: _clip(x + 3.0, 0.0, 6.0) / 6.0,
    lambda g, out, x: g / 6.0 if abs(x) < 3.0 else 0.0,
)


def hardsigmoid(x: Operand) -> Node:
    """`x / 6 + 1 / 2`, within 0 and 1."""
    return _HARDSIGMOID(x)


_HARDSWISH = Elementwise(
    "hardswish",
    lambda x: x * _clip(x + 3.0, 0.0, 6.0) / 6.0,
    lambda g, out, x: 0.0 if x <= -3.0 else g * (x / 3.0 + 0.5) if x < 3.0 else g,
)


def hardswish(x: Operand) -> Node:
    """`x * hardsigmoid(x)`. (Howard et al., 2019)"""
    return _HARDSWISH(x)


_THRESHOLD = Elementwise(
    "threshold",
    lambda x, threshold, value: value if x <= threshold else x,
    lambda g, out, x, threshold, value: 0.0 if x <= threshold else g,
    None,
    lambda g, out, x, threshold, value: g if x <= threshold else 0.0,
)


def threshold(x: Operand, threshold: float, value: float) -> Node:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    return _THRESHOLD(x, threshold, value)
