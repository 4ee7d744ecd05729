"""Arithmetic, logic, activations and conversions."""

import functools
import math
from typing import Any, Literal

import numpy as np

import ag
from ag import Node
from nn.onnx.loader.registry import AsIs, Known, operator, operators
from nn.onnx.loader.sizes import as_node, wide_type

operators(
    integers=True,
    Abs=lambda x: abs(x),
    Add=lambda x, y: x + y,
    And=lambda x, y: x & y,
    CastLike=lambda x, like: x.to(like.dtype),
    Clip=lambda x, low=None, high=None: x if low is None and high is None else ag.clamp(x, low, high),
    Equal=lambda x, y: x == y,
    Greater=lambda x, y: x > y,
    GreaterOrEqual=lambda x, y: x >= y,
    Less=lambda x, y: x < y,
    LessOrEqual=lambda x, y: x <= y,
    Max=lambda *parts: functools.reduce(ag.maximum, parts),
    Min=lambda *parts: functools.reduce(ag.minimum, parts),
    Mul=lambda x, y: x * y,
    Neg=lambda x: -x,
    Not=lambda x: ~x,
    Or=lambda x, y: x | y,
    PRelu=lambda x, slope: ag.where(x < 0, x * slope, x),
    Relu=lambda x: ag.relu(x) if x.dtype.kind == "f" else x.clamp(min=0),
    Sign=lambda x: ag.where(x != x, x, ag.sign(x)),
    Sub=lambda x, y: x - y,
    Where=ag.where,
    Xor=ag.logical_xor,
    wrap=lambda x, *, low, high: (x - low) % (high + 1 - low) + low,
)
operators(
    Acosh=lambda x: ag.log(x + ag.sqrt(x - 1) * ag.sqrt(x + 1)),
    Atanh=lambda x: (ag.log1p(x) - ag.log1p(-x)) / 2,
    Ceil=ag.ceil,
    Celu=lambda x, *, alpha: ag.celu(x, alpha),
    Cos=ag.cos,
    Cosh=lambda x: (ag.exp(x) + ag.exp(-x)) / 2,
    Elu=lambda x, *, alpha: ag.elu(x, alpha),
    Erf=ag.erf,
    Exp=ag.exp,
    Expm1=ag.expm1,
    Floor=ag.floor,
    HardSigmoid=lambda x, *, alpha, beta: ag.hardtanh(x * alpha + beta, 0.0, 1.0),
    HardSwish=ag.hardswish,
    IsNaN=ag.isnan,
    LeakyRelu=lambda x, *, alpha: ag.leaky_relu(x, alpha),
    Log=ag.log,
    Log1p=ag.log1p,
    Mean=lambda *parts: functools.reduce(ag.add, parts) / len(parts),
    Mish=ag.mish,
    Reciprocal=ag.reciprocal,
    Round=ag.round,
    Selu=lambda x, *, alpha, gamma: gamma * ag.elu(x, alpha),
    Shrink=lambda x, *, bias, lambd: ag.where(x < -lambd, x + bias, ag.where(x > lambd, x - bias, 0.0)),
    Sigmoid=ag.sigmoid,
    Sin=ag.sin,
    Sinh=lambda x: (ag.expm1(x) - ag.expm1(-x)) / 2,
    Softplus=lambda x: ag.softplus(x, threshold=40.0),
    Softsign=ag.softsign,
    Sqrt=ag.sqrt,
    Sum=lambda *parts: functools.reduce(ag.add, parts),
    SwiGLU=lambda x, y, *, alpha: x * ag.sigmoid(alpha * x) * y,
    Swish=lambda x, *, alpha: x * ag.sigmoid(alpha * x),
    Tan=ag.tan,
    Tanh=ag.tanh,
    ThresholdedRelu=lambda x, *, alpha: ag.threshold(x, alpha, 0.0),
)


@operator("Gelu")
def gelu(x: Node, *, approximate: Literal["none", "tanh"]) -> Node:
    return ag.gelu(x, approximate)


@operator("GeGLU")
def gated_gelu(x: Node, y: Node, *, approximate: Literal["none", "tanh"]) -> Node:
    return ag.gelu(x, approximate) * y


@operator("Cast", integers=True)
def cast(x: Node, *, to: int, saturate: int = 1) -> Node:
    """`saturate` is for floats of 8 bits, which are refused."""
    return x if x.dtype == wide_type(to) else x.to(wide_type(to))


@operator("Div", integers=True)
def divide(x: Node, y: Node) -> Node:
    """Integers are rounded towards zero."""
    return x / y if x.dtype.kind == "f" else (x - remainder(x, y, fmod=1)) // y


@operator("Mod", integers=True)
def remainder(x: Node, y: Node, *, fmod: Literal[0, 1]) -> Node:
    """With `fmod` it has the sign of x, and otherwise that of y."""
    return ag.sign(x) * (abs(x) % abs(y)) if fmod else x % y


@operator("Pow", integers=True)
def power(x: Node, y: AsIs) -> Node:
    exponent = y.item() if isinstance(y, np.ndarray) and not y.ndim else as_node(x.graph, y)
    base = x if x.dtype.kind == "f" else x.to(np.float64)
    result = ag.pow(base, exponent.to(base.dtype) if isinstance(exponent, Node) else exponent)
    if base is x:
        return result
    return (result if y.dtype.kind == "f" else ag.where(abs(result) < 1, 0.0, result.round())).to(x.dtype)


@operator("IsInf")
def is_infinite(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Dropout", outputs=2)
def dropout(
    x: Node, ratio: Known = None, training_mode: Known = None, *, outputs: int, seed: int = 0
) -> tuple[Node, Any]:
    """It drops only if both the file and the graph are for training. The graph's seed decides what."""
    p = (0.5 if ratio is None else ratio) if training_mode else 0.0
    if outputs == 1:
        return ag.dropout(x, p), None
    factors = ag.dropout(ag.ones_like(x), p)
    return x * factors, factors != 0
