"""The product of the elements along axes."""

import math

import numpy as np

from ag.core.definition import NUMBER
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.vjp import decomposed
from ag.native.jit.intrinsics import Pointer
from ag.ops.joins import cat
from ag.ops.rows import reduce
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, INT64, Dims, Shape, Spec


def _plan(x: Spec, *, n: int, shape: Shape) -> Result:
    partial = Scratch(n + 1, INT64 if x.dtype == INT64 else FLOAT64)
    return Result(shape, x.dtype, rows=math.prod(shape), n=n, partial=partial)


def _multiply_up(partial: Pointer, factors: Pointer, n: int) -> None:
    """Leaves the product of the first j factors in `partial[j]`."""
    partial[0] = 1
    for j in range(n):
        partial[j + 1] = partial[j] * factors[j]


def _forward(out: Pointer, x: Pointer, partial: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        _multiply_up(partial, x + row * n, n)
        out[row] = partial[n]


def _backward(d_out: Pointer, x: Pointer, d_x: Pointer, partial: Pointer, rows: int, n: int) -> None:
    """It divides by no factor, so it is right for zeros too."""
    for row in range(rows):
        _multiply_up(partial, x + row * n, n)
        after = np.float64(d_out[row])
        for j in range(n - 1, -1, -1):
            d_x[row * n + j] += partial[j] * after
            after *= x[row * n + j]


def _by_halves(x: Node, *, n: int, shape: Shape) -> Node:
    """It has no division, so derivatives of every order are right for zeros too."""
    x = x.reshape(-1, n)
    while half := x.shape[1] // 2:
        x = cat([x[:, :half] * x[:, half : 2 * half], x[:, 2 * half :]], 1)
    return x.reshape(shape)


_PROD = Operator("prod", _plan, _forward, _backward, vjp=decomposed(_by_halves), x=NUMBER)


def prod(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The product over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return reduce("prod", _PROD, x, dim, keepdim)
