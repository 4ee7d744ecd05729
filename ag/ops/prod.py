"""The product of the elements along axes."""

import math

import numpy as np

from ag.core.definition import NUMBER
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.vjp import decomposed
from ag.kernels.linalg import copy, fill
from ag.native.jit.intrinsics import Pointer, times
from ag.ops.joins import cat
from ag.ops.rows import reduce_columns
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, INT64, Dims, Shape, Spec


def _plan(x: Spec, *, n: int, shape: Shape, width: int = 1) -> Result:
    """`x` is blocks of n rows of `width`, and each column of a block gives one product."""
    partial = Scratch((n + 1) * width, INT64 if x.dtype == INT64 else FLOAT64)
    kernels = (_forward, _backward) if width == 1 else (_columns, _columns_backward)
    rows = math.prod(shape) // width
    return Result(shape, x.dtype, kernels=kernels, rows=rows, n=n, width=width, partial=partial)


def _multiply_up(partial: Pointer, factors: Pointer, n: int) -> None:
    """Leaves the product of the first j factors in `partial[j]`."""
    partial[0] = 1
    for j in range(n):
        partial[j + 1] = partial[j] * factors[j]


def _forward(out: Pointer, x: Pointer, partial: Pointer, rows: int, n: int) -> None:
    for row in range(rows):
        product = type(partial[0])(1)
        for j in range(n):
            product = times(product, type(product)(x[row * n + j]))
        if product - product != 0:  # One lane of a vector may overflow where the product in order does not.
            _multiply_up(partial, x + row * n, n)
            product = partial[n]
        out[row] = product


def _backward(d_out: Pointer, x: Pointer, d_x: Pointer, partial: Pointer, rows: int, n: int) -> None:
    """It divides by no factor, so it is right for zeros too.

    One product runs from each end, so that neither waits for the other. Each finds the other's partial products
    beyond the middle.
    """
    for row in range(rows):
        factors, d, before, after = x + row * n, d_x + row * n, np.float64(1), np.float64(d_out[row])
        for j in range(n):
            k = n - 1 - j
            if j < k:
                partial[j], partial[k] = before, after
            elif j == k:
                d[j] += before * after
            else:
                d[j] += before * partial[j]
                d[k] += partial[k] * after
            before, after = before * factors[j], after * factors[k]


def _columns(out: Pointer, x: Pointer, partial: Pointer, rows: int, n: int, width: int) -> None:
    for block in range(rows):
        fill(partial, 1, width)
        for j in range(block * n, (block + 1) * n):
            for i in range(width):
                partial[i] *= x[j * width + i]
        copy(out + block * width, partial, width)


def _columns_backward(
    d_out: Pointer, x: Pointer, d_x: Pointer, partial: Pointer, rows: int, n: int, width: int
) -> None:
    after = partial + n * width
    for block in range(rows):
        factors, d = x + block * n * width, d_x + block * n * width
        fill(partial, 1, width)
        for i in range((n - 1) * width):
            partial[i + width] = partial[i] * factors[i]
        copy(after, d_out + block * width, width)
        for at in range((n - 1) * width, -1, -width):
            for i in range(width):
                d[at + i] += partial[at + i] * after[i]
                after[i] *= factors[at + i]


def _by_halves(x: Node, *, n: int, shape: Shape, width: int = 1) -> Node:
    """It has no division, so derivatives of every order are right for zeros too."""
    x = x.reshape(-1, n, width)
    while half := x.shape[1] // 2:
        x = cat([x[:, :half] * x[:, half : 2 * half], x[:, 2 * half :]], 1)
    return x.reshape(shape)


_PROD = Operator("prod", _plan, vjp=decomposed(_by_halves), x=NUMBER)


@takes_axis
def prod(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The product over one axis, several, or by default all. With `keepdim` they stay, with size 1."""
    return reduce_columns("prod", _PROD, x, dim, keepdim)
