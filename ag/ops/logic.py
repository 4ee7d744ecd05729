"""Comparisons, masks, and choosing between values. All broadcast."""

import math

import numpy as np

from ag.core.definition import ALIKE, ANY, FLOAT, MASK, NUMBER, TEXT
from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes, holds_strings
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import linear_in
from ag.ops.shapes import integers
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, LARGEST_BYTES, Spec
from ag.runtime.strings import are_equal
from ag.symbolic.numbers import is_symbolic

_EQ = Elementwise("eq", lambda x, y: x == y, kind=ANY, dtype=BOOL)
_EQ_STRINGS = Elementwise("eq of strings", lambda x, y: are_equal(x, y), kind=TEXT, dtype=BOOL)


def eq(x: Operand, y: Operand) -> Node:
    """`x == y`, for numbers or for strings."""
    return _EQ_STRINGS(x, y, label="eq") if holds_strings(x) or holds_strings(y) else _EQ(x, y)


_NE = Elementwise("ne", lambda x, y: x != y, kind=ANY, dtype=BOOL)
_NE_STRINGS = Elementwise("ne of strings", lambda x, y: not are_equal(x, y), kind=TEXT, dtype=BOOL)


def ne(x: Operand, y: Operand) -> Node:
    """`x != y`, for numbers or for strings."""
    return _NE_STRINGS(x, y, label="ne") if holds_strings(x) or holds_strings(y) else _NE(x, y)


_LT = Elementwise("lt", lambda x, y: x < y, kind=NUMBER, dtype=BOOL)


def lt(x: Operand, y: Operand) -> Node:
    """`x < y`."""
    return _LT(x, y)


_LE = Elementwise("le", lambda x, y: x <= y, kind=NUMBER, dtype=BOOL)


def le(x: Operand, y: Operand) -> Node:
    """`x <= y`."""
    return _LE(x, y)


_GT = Elementwise("gt", lambda x, y: x > y, kind=NUMBER, dtype=BOOL)


def gt(x: Operand, y: Operand) -> Node:
    """`x > y`."""
    return _GT(x, y)


_GE = Elementwise("ge", lambda x, y: x >= y, kind=NUMBER, dtype=BOOL)


def ge(x: Operand, y: Operand) -> Node:
    """`x >= y`."""
    return _GE(x, y)


_ISNAN = Elementwise("isnan", lambda x: x != x, kind=FLOAT, dtype=BOOL)


def isnan(x: Operand) -> Node:
    """Whether each element is NaN."""
    return _ISNAN(x)


_ISFINITE = Elementwise("isfinite", lambda x: x - x == 0.0, kind=FLOAT, dtype=BOOL)


def isfinite(x: Operand) -> Node:
    """Whether each element is neither infinite nor NaN."""
    return _ISFINITE(x)


_NAN_TO_NUM = Elementwise(
    "nan_to_num",
    lambda x, nan, posinf, neginf: x if x - x == 0.0 else nan if x != x else posinf if x > 0.0 else neginf,
    lambda g, out, x, nan, posinf, neginf: g if x - x == 0.0 else 0.0,
    lambda g, out, x, nan, posinf, neginf: g if x != x else 0.0,
    lambda g, out, x, nan, posinf, neginf: g if x == math.inf else 0.0,
    lambda g, out, x, nan, posinf, neginf: g if x == -math.inf else 0.0,
)


def nan_to_num(
    x: Operand, nan: Operand | None = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Node:
    """`x` with numbers in place of NaN and the infinities, by default 0 and the extremes of its type.

    Those broadcast, so each column can have its own, and they may be Params.
    """
    (x,) = as_nodes("nan_to_num", x)
    if x.dtype.kind in "bi":
        return x
    most = float(np.finfo(np.float32 if x.dtype == np.float32 else np.float64).max)
    return _NAN_TO_NUM(
        x,
        0.0 if nan is None else nan,
        most if posinf is None else posinf,
        -most if neginf is None else neginf,
    )


_AND = Elementwise("logical_and", lambda x, y: x & y, kind=MASK)


def logical_and(x: Operand, y: Operand) -> Node:
    """`x & y`, for booleans."""
    return _AND(x, y)


_OR = Elementwise("logical_or", lambda x, y: x | y, kind=MASK)


def logical_or(x: Operand, y: Operand) -> Node:
    """`x | y`, for booleans."""
    return _OR(x, y)


_XOR = Elementwise("logical_xor", lambda x, y: x != y, kind=MASK)


def logical_xor(x: Operand, y: Operand) -> Node:
    """`x ^ y`, for booleans."""
    return _XOR(x, y)


_NOT = Elementwise("logical_not", lambda x: not x, kind=MASK)


def logical_not(x: Operand) -> Node:
    """`~x`, for booleans."""
    return _NOT(x)


_WHERE = Elementwise(
    "where",
    lambda condition, x, y: x if condition else y,
    None,
    lambda g, out, condition, x, y: g if condition else 0.0,
    lambda g, out, condition, x, y: 0.0 if condition else g,
    kind=ALIKE,
    condition=MASK,
)


def where(condition: Operand, x: Operand, y: Operand) -> Node:
    """`x` where the boolean `condition` holds, and `y` elsewhere."""
    return _WHERE(condition, x, y)


_MASKED_FILL = Elementwise(
    "masked_fill",
    lambda x, mask, value: value if mask else x,
    lambda g, out, x, mask, value: 0.0 if mask else g,
    None,
    lambda g, out, x, mask, value: g if mask else 0.0,
    kind=ALIKE,
    mask=MASK,
)


def masked_fill(x: Operand, mask: Operand, value: Operand) -> Node:
    """`x` with `value` where the boolean `mask` holds."""
    return _MASKED_FILL(x, mask, value)


def _kept(row: int, n: int, diagonal: int, lower: int) -> tuple[int, int]:
    """The start and the stop of a row's part of the triangle."""
    edge = min(max(row + diagonal + lower, 0), n)
    return (0, edge) if lower else (edge, n)


def _keep_triangle(out: Pointer, x: Pointer, blocks: int, m: int, n: int, diagonal: int, lower: int) -> None:
    for block in range(blocks):
        for row in range(m):
            at, (start, stop) = (block * m + row) * n, _kept(row, n, diagonal, lower)
            for j in range(n):
                out[at + j] = x[at + j] if (j >= start) & (j < stop) else type(x[0])(0)


def _triangle_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, blocks: int, m: int, n: int, diagonal: int, lower: int
) -> None:
    for block in range(blocks):
        for row in range(m):
            at, (start, stop) = (block * m + row) * n, _kept(row, n, diagonal, lower)
            for j in range(n):
                share = d_out[at + j] if (j >= start) & (j < stop) else 0.0
                d_x[at + j] = share if unset_x else d_x[at + j] + share


def _plan_triangle(x: Spec, *, diagonal: int, lower: bool) -> Result:
    if x.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, got shape {x.shape}")
    *batch, m, n = x.shape
    diagonal = (
        diagonal if is_symbolic(diagonal) else min(max(diagonal, -LARGEST_BYTES // 2), LARGEST_BYTES // 2)
    )
    blocks = math.prod(batch) if x.size else 0
    return Result(x.shape, x.dtype, blocks=blocks, m=m, n=n, diagonal=diagonal, lower=lower)


_TRIANGLE = Operator(
    "triangle", _plan_triangle, _keep_triangle, _triangle_backward, vjp=linear_in("x"), x=ANY
)


def _triangle(name: str, x: Operand, diagonal: int, lower: bool) -> Node:
    return _TRIANGLE(x, diagonal=integers(name, [diagonal])[0], lower=lower, label=name)


def tril(x: Operand, diagonal: int = 0) -> Node:
    """Matrices (..., m, n) with zeros above a diagonal. 0 is the main one, and 1 the one above it."""
    return _triangle("tril", x, diagonal, lower=True)


def triu(x: Operand, diagonal: int = 0) -> Node:
    """Matrices (..., m, n) with zeros below a diagonal."""
    return _triangle("triu", x, diagonal, lower=False)
