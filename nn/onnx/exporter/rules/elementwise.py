"""Arithmetic, logic, activations and conversions."""

import math
from typing import Any

import numpy as np

from ag.backend import BOOL, INT64
from nn.onnx.exporter.builder import Tensor, floor_divide, op, remainder
from nn.onnx.exporter.registry import RULES, rule

_SAME = {
    "abs": "Abs", "add": "Add", "ceil": "Ceil", "clamp_max": "Min", "clamp_min": "Max", "cos": "Cos", "div": "Div",
    "eq": "Equal", "eq of strings": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor", "ge": "GreaterOrEqual",
    "gelu": "Gelu", "gt": "Greater", "hardswish": "HardSwish", "isnan": "IsNaN", "le": "LessOrEqual", "log": "Log",
    "logical_and": "And", "logical_not": "Not", "logical_or": "Or", "logical_xor": "Xor", "lt": "Less",
    "maximum": "Max", "minimum": "Min", "mish": "Mish", "mul": "Mul", "neg": "Neg", "pow": "Pow",
    "reciprocal": "Reciprocal", "relu": "Relu", "root": "Sqrt", "round": "Round", "selu": "Selu", "sigmoid": "Sigmoid",
    "sin": "Sin", "softsign": "Softsign", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip


def _same(kind: str) -> Any:
    return lambda *operands: op.add(kind, *operands)


@rule("where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime has no `Where` on booleans."""
    return (condition & x) | (~condition & y) if x.dtype == BOOL else op.Where(condition, x, y)


@rule("log1p")
def log1p(x: Tensor) -> Tensor:
    """The factor undoes the rounding of `1 + x`."""
    whole = x + 1
    return op.Where(op.Equal(whole, 1) | op.Equal(x, math.inf), x, op.Log(whole) * (x / (whole - 1)))


@rule("expm1")
def expm1(x: Tensor) -> Tensor:
    half = op.Tanh(x * 0.5)
    return op.Where(op.Abs(x) < 0.5, 2 * half / (1 - half), op.Exp(x) - 1)


def soft_relu(x: Tensor) -> Tensor:
    return op.Relu(x) + log1p(op.Exp(-op.Abs(x)))


RULES.update({name: _same(kind) for name, kind in _SAME.items()})
RULES.update(
    {
        "cast": lambda x, *, dtype: x.to(dtype),
        "celu": lambda x, alpha: op.Where(x > 0, x, alpha * expm1(x / alpha)),
        "clamp": lambda x, low, high: op.Min(op.Max(x, low), high),
        "clone": lambda x: x,
        "cube": lambda x: x * x * x,
        "detach": lambda x: x,
        "elu": lambda x, alpha: op.Where(x > 0, x, alpha * expm1(x)),
        "floor_divide": floor_divide,
        "gelu_tanh": lambda x: op.Gelu(x, approximate="tanh"),
        "hardsigmoid": lambda x: op.HardSigmoid(x, alpha=1 / 6, beta=0.5),
        "hardtanh": lambda x, low, high: op.Min(op.Max(x, low), high),
        "isfinite": lambda x: op.Abs(x) < math.inf,
        "leaky_relu": lambda x, slope: op.Where(x > 0, x, slope * x),
        "logsigmoid": lambda x: -soft_relu(-x),
        "masked_fill": lambda x, mask, value: where(mask, value, x),
        "ne": lambda x, y: ~op.Equal(x, y),
        "ne of strings": lambda x, y: ~op.Equal(x, y),
        "remainder": remainder,
        "rsqrt": lambda x: op.Reciprocal(op.Sqrt(x)),
        "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
        "silu": lambda x: x * op.Sigmoid(x),
        "softplus": lambda x, beta, threshold: op.Where(x * beta > threshold, x, soft_relu(x * beta) / beta),
        "softshrink": lambda x, lambd: op.Where(op.Abs(x) <= lambd, 0, x - op.Sign(x) * lambd),
        "square": lambda x: x * x,
        "threshold": lambda x, threshold, value: op.Where(x <= threshold, value, x),
    }
)


@rule("nan_to_num")
def replace_non_finite(x: Tensor, nan: Tensor, posinf: Tensor, neginf: Tensor) -> Tensor:
    finite = op.Where(op.Equal(x, math.inf), posinf, op.Where(op.Equal(x, -math.inf), neginf, x))
    return op.Where(op.IsNaN(x), nan, finite)


@rule("cross_keys")
def cross(state: Tensor, key: Tensor) -> Tensor:
    """`ag.native.hashes.mix`. Sums and products of int64 have the same bits as those of uint64."""

    def signed(bits: int) -> np.ndarray:
        return np.array(bits, np.uint64).view(INT64)

    def folded(x: Tensor, shift: int) -> Tensor:
        return op.BitwiseXor(x, op.BitShift(x.to(np.uint64), shift, direction="RIGHT").to(INT64))

    x = op.BitwiseXor(state + signed(0x9E3779B97F4A7C15), key)
    return folded(folded(folded(x, 30) * signed(0xBF58476D1CE4E5B9), 27) * signed(0x94D049BB133111EB), 31)


@rule("check")
def check(holds: Tensor, values: Tensor, *, message: str, error: type) -> None:
    op.require(holds, message)
