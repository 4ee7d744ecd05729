"""The bilinear form."""

import math

from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.stacking import Stacked
from ag.kernels.gemm import check_sizes, gemm
from ag.kernels.linalg import add_scaled
from ag.kernels.summation import carry, dot, finish
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import linear_in, passed_on
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import Spec


def _plan(x1: Spec, x2: Spec, weight: Spec, bias: Spec | None) -> Result:
    if weight.ndim != 3:
        raise ValueError(f"the weight must have shape (out_features, in1, in2), got {weight.shape}")
    outputs, k, n = weight.shape
    if x1.shape[-1:] != (k,) or x2.shape != (*x1.shape[:-1], n):
        raise ValueError(
            f"a weight of shape {weight.shape} takes inputs (..., {k}) and (..., {n}) with the same leading axes, "
            f"got {x1.shape} and {x2.shape}"
        )
    if bias and bias.shape != (outputs,):
        raise ValueError(f"{outputs} outputs need a bias of shape {(outputs,)}, got {bias.shape}")
    m = math.prod(x1.shape[:-1])
    check_sizes(m, n, k)
    half = Scratch(m * n, x1.dtype)  # x1 times one output's matrix, or the gradient of that.
    return Result((*x1.shape[:-1], outputs), x1.dtype, m=m, n=n, k=k, outputs=outputs, half=half)


def _forward(
    out: Pointer, x1: Pointer, x2: Pointer, weight: Pointer, bias: Pointer, half: Pointer,
    m: int, n: int, k: int, outputs: int,
) -> None:  # fmt: skip
    for o in range(outputs):
        gemm(m, n, k, x1, k, False, weight + o * k * n, n, False, half, n, False)
        for i in range(m):
            out[i * outputs + o] = dot(n, half + i * n, x2 + i * n) + (bias[o] if bias else 0.0)


def _backward(
    d_out: Pointer, x1: Pointer, x2: Pointer, weight: Pointer, d_x1: Pointer, d_x2: Pointer, d_weight: Pointer,
    d_bias: Pointer, half: Pointer, m: int, n: int, k: int, outputs: int,
) -> None:  # fmt: skip
    totals = 0
    for o in range(outputs):
        if d_x2:
            gemm(m, n, k, x1, k, False, weight + o * k * n, n, False, half, n, False)
        for i in range(m):
            g = d_out[i * outputs + o]
            if d_x2:
                add_scaled(d_x2 + i * n, g, half + i * n, n)
            if d_bias:
                d_bias[o] += g
                totals = carry(totals, i, d_bias + o, 1)
            for j in range(n):
                half[i * n + j] = g * x2[i * n + j]
        if d_x2:
            totals = carry(totals, o, d_x2, m * n)
        if d_x1:
            gemm(m, k, n, half, n, False, weight + o * k * n, n, True, d_x1, k, True)
            totals = carry(totals, o, d_x1, m * k)
        if d_weight:
            gemm(k, n, m, x1, k, True, half, n, False, d_weight + o * k * n, n, True)
    finish(totals)


def _stack(n: int, x1: Spec, x2: Spec, weight: Spec, bias: Spec | None) -> Stacked:
    return Stacked(x1=(n, *x1.shape), x2=(n, *x2.shape))


_BILINEAR = Operator(
    "bilinear", _plan, _forward, _backward, vjp=linear_in("x1", "x2", "weight", bias=passed_on),
    batch=_stack, x1=FLOAT, x2=FLOAT, weight=FLOAT, bias=FLOAT,
)  # fmt: skip


def bilinear(x1: Operand, x2: Operand, weight: Operand, bias: Operand | None = None) -> Node:
    """`x1 @ weight[o] @ x2 + bias[o]`: (..., in1), (..., in2), (out, in1, in2) and (out,) give (..., out)."""
    return _BILINEAR(x1, x2, weight, bias)
