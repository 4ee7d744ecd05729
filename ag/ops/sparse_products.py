"""Products with a fixed sparse matrix. SciPy is never imported: its matrices convert themselves."""

import math
from typing import Any, NamedTuple

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.kernels.linalg import add_scaled, fill
from ag.kernels.summation import SHORT, carry, finish
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import linear_in
from ag.runtime.plan import Result
from ag.runtime.spec import FLOAT32, INT64, Spec


class Entries(NamedTuple):
    """A matrix as the row, the column and the value of each entry. Entries in one place add up."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]


def _plan(x: Spec, rows: Spec, columns: Spec, values: Spec, *, axis: int, m: int, repeated: bool) -> Result:
    outer, k, inner = x.around(axis)
    shape = (*x.shape[:axis], m, *x.shape[axis + 1 :])
    return Result(shape, x.dtype, outer=outer, m=m, k=k, inner=inner, n=values.size, repeated=repeated)


def _add_product(
    target: Pointer, to: Pointer, source: Pointer, at: Pointer, values: Pointer, n: int, inner: int, repeated: int
) -> None:  # fmt: skip
    totals = 0
    for i in range(n):
        row = target + to[i] * inner
        if inner == 1:
            row[0] += values[i] * source[at[i]]
        else:
            add_scaled(row, values[i], source + at[i] * inner, inner)
        if repeated:
            totals = carry(totals, i, row, inner)
    finish(totals)


def _forward(
    out: Pointer, x: Pointer, rows: Pointer, columns: Pointer, values: Pointer,
    outer: int, m: int, k: int, inner: int, n: int, repeated: int,
) -> None:  # fmt: skip
    for block in range(outer):
        target = out + block * m * inner
        fill(target, 0.0, m * inner)
        _add_product(target, rows, x + block * k * inner, columns, values, n, inner, repeated)


def _backward(
    d_out: Pointer, d_x: Pointer, rows: Pointer, columns: Pointer, values: Pointer,
    outer: int, m: int, k: int, inner: int, n: int, repeated: int,
) -> None:  # fmt: skip
    for block in range(outer):
        _add_product(
            d_x + block * k * inner, columns, d_out + block * m * inner, rows, values, n, inner, repeated
        )


_PRODUCT = Operator(
    "sparse product", _plan, _forward, _backward, vjp=linear_in("x"),
    x=FLOAT, rows=INDEX, columns=INDEX, values=FLOAT,
)  # fmt: skip


def multiply_along(matrix: Entries, x: Node, axis: int) -> Node:
    """The matrix times each vector along `axis`, which must be as long as a row of the matrix."""
    assert x.shape[axis] == matrix.shape[1]
    longest = 0
    for places, size in zip(matrix[:2], matrix.shape, strict=True):
        if places.size and not 0 <= places.min() <= places.max() < size:  # The kernels check no index.
            raise IndexError(f"matmul: the sparse matrix has an entry outside its shape {matrix.shape}")
        if places.size > SHORT:
            longest = max(longest, int(np.bincount(places).max()))
    values = matrix.values.astype(x.dtype if x.dtype.kind == "f" else FLOAT32, copy=False)
    return _PRODUCT(
        x, matrix.rows, matrix.columns, values, axis=axis, m=matrix.shape[0], repeated=longest > SHORT
    )


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocoo")


def sparse_matmul(x: Any, y: Any) -> Node:
    """`x @ y`, where one is a SciPy sparse matrix."""
    on_left = is_sparse(x)
    matrix, other = (x, y) if on_left else (y, x)
    (dense,) = as_nodes("matmul", other)
    shapes = f"{matrix.shape} and {dense.shape}" if on_left else f"{dense.shape} and {matrix.shape}"
    axis = max(dense.ndim - 2, 0) if on_left else dense.ndim - 1
    if matrix.ndim != 2 or not dense.ndim or dense.shape[axis] != matrix.shape[on_left]:
        raise ValueError(
            f"matmul: shapes {shapes} cannot be multiplied, where the sparse one must be a matrix"
        )
    if matrix.dtype.kind not in "fiub":
        raise TypeError(f"matmul: the sparse matrix must hold real numbers, got {matrix.dtype}")
    listed = (matrix if on_left else matrix.T).tocoo()
    entries = Entries(listed.row.astype(INT64), listed.col.astype(INT64), listed.data, listed.shape)
    if on_left or dense.ndim == 1:
        return multiply_along(entries, dense, axis)
    # With the other axes last, each entry scales a whole run of elements.
    columns = dense.reshape(math.prod(dense.shape[:-1]), dense.shape[-1]).T
    return multiply_along(entries, columns, 0).T.reshape(*dense.shape[:-1], entries.shape[0])
