"""Matrix products."""

import math
from typing import Any

import numpy as np

from ag.core.broadcast import broadcast_shapes, locate, strides_within, walk
from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.kernels.blas import check_sizes
from ag.kernels.gemm import gemm
from ag.kernels.linalg import add_to, copy
from ag.kernels.summation import SHORT, carry, finish
from ag.native.intrinsics import Pointer
from ag.ops.sparse_products import is_sparse, sparse_matmul
from ag.runtime.plan import Result
from ag.runtime.spec import Shape, Spec


def _plan_matmul(x: Spec, y: Spec) -> Result:
    if not x.ndim or not y.ndim:
        raise ValueError(
            f"both operands need an axis, got shapes {x.shape} and {y.shape}; use * for a number"
        )
    m, k = (1, *x.shape)[-2:]
    rows, n = y.shape[-2:] if y.ndim > 1 else (y.shape[0], 1)
    if k != rows:
        raise ValueError(f"shapes {x.shape} and {y.shape} cannot be multiplied: {k} columns meet {rows} rows")
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = batch + x.shape[-2:-1] + y.shape[1:][-1:]
    if math.prod(y.shape[:-2]) == 1:  # One tall product is faster than many.
        m, count, outer = m * math.prod(batch), 1, [0, 0]
    else:
        count, _, _, outer = walk(batch, [strides_within(z.shape[:-2], batch) for z in (x, y)], runs=False)
    check_sizes(m, n, k)
    repeated = count > SHORT * min(math.prod(z.shape[:-2]) for z in (x, y))
    return Result(shape, x.dtype, count=count, outer=outer, m=m, n=n, k=k, repeated=repeated)


def _matmul(out: Pointer, x: Pointer, y: Pointer, count: int, outer: Pointer, m: int, n: int, k: int) -> None:
    for i in range(count):
        left, right = locate(outer, 0, i) * m * k, locate(outer, 1, i) * k * n
        gemm(m, n, k, x + left, k, False, y + right, n, False, out + i * m * n, n, False)


def _matmul_backward(
    d_out: Pointer,
    x: Pointer,
    y: Pointer,
    d_x: Pointer,
    d_y: Pointer,
    count: int,
    outer: Pointer,
    m: int,
    n: int,
    k: int,
    repeated: int,
) -> None:
    totals = 0
    for i in range(count):
        left, right, g = locate(outer, 0, i) * m * k, locate(outer, 1, i) * k * n, d_out + i * m * n
        if d_x:
            gemm(m, k, n, g, n, False, y + right, n, True, d_x + left, k, True)
            if repeated:
                totals = carry(totals, i, d_x + left, m * k)
        if d_y:
            gemm(k, n, m, x + left, k, True, g, n, False, d_y + right, n, True)
            if repeated:
                totals = carry(totals, i, d_y + right, k * n)
    finish(totals)


_MATMUL = Operator("matmul", _plan_matmul, _matmul, _matmul_backward, x=FLOAT, y=FLOAT)


def matmul(x: Operand, y: Operand) -> Node:
    """`x @ y`: (..., m, k) and (..., k, n) give (..., m, n). Batch axes broadcast, and either may be a vector.

    One of them may be a SciPy sparse matrix. It is copied in the type of the other, and gets no gradient.
    """
    if is_sparse(x) or is_sparse(y):
        return sparse_matmul(x, y)
    return _MATMUL(x, y)


def _shapes(*operands: Any) -> list[Shape]:
    return [np.shape(x) for x in operands]


def mm(x: Operand, y: Operand) -> Node:
    """`matmul` for two matrices."""
    left, right = _shapes(x, y)
    if not len(left) == len(right) == 2:
        raise ValueError(f"mm: expected two matrices, got shapes {left} and {right}; @ takes others")
    return matmul(x, y)


def bmm(x: Operand, y: Operand) -> Node:
    """`matmul` for two batches of as many matrices."""
    left, right = _shapes(x, y)
    if not len(left) == len(right) == 3 or left[0] != right[0]:
        raise ValueError(
            f"bmm: expected shapes (batch, m, k) and (batch, k, n), got {left} and {right}; @ takes others"
        )
    return matmul(x, y)


def _plan_linear(x: Spec, weight: Spec, bias: Spec | None) -> Result:
    if weight.ndim != 2:
        raise ValueError(f"the weight must have shape (out_features, in_features), got {weight.shape}")
    n, k = weight.shape
    if x.shape[-1:] != (k,):
        raise ValueError(
            f"the input has shape {x.shape}, but a weight of shape {weight.shape} takes {k} features"
        )
    if bias and bias.shape != (n,):
        raise ValueError(f"a weight of shape {weight.shape} needs a bias of shape {(n,)}, got {bias.shape}")
    m = math.prod(x.shape[:-1])
    check_sizes(m, n, k)
    return Result((*x.shape[:-1], n), x.dtype, m=m, n=n, k=k)


def _linear(out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, m: int, n: int, k: int) -> None:
    if bias:
        for i in range(m):
            copy(out + i * n, bias, n)
    gemm(m, n, k, x, k, False, weight, k, True, out, n, bool(bias))


def _linear_backward(
    d_out: Pointer,
    x: Pointer,
    weight: Pointer,
    d_x: Pointer,
    d_weight: Pointer,
    d_bias: Pointer,
    unset_x: int,
    unset_weight: int,
    m: int,
    n: int,
    k: int,
) -> None:
    if d_x:
        gemm(m, k, n, d_out, n, False, weight, k, False, d_x, k, not unset_x)
    if d_weight:
        gemm(n, k, m, d_out, n, True, x, k, False, d_weight, k, not unset_weight)
    if d_bias:
        totals = 0
        for i in range(m):
            add_to(d_bias, d_out + i * n, n)
            totals = carry(totals, i, d_bias, n)
        finish(totals)


_LINEAR = Operator("linear", _plan_linear, _linear, _linear_backward, x=FLOAT, weight=FLOAT, bias=FLOAT)


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Node:
    """`x @ weight.T + bias`: (..., in), (out, in) and (out,) give (..., out)."""
    return _LINEAR(x, weight, bias)
