"""Comparisons, masks, and choosing between values. All broadcast."""

import numpy as np

from ag.core.definition import ALIKE, ANY, FLOAT, MASK, NUMBER, TEXT
from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes, holds_strings
from ag.ops.shapes import integers
from ag.runtime.spec import BOOL
from ag.runtime.strings import are_equal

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


def _triangle(name: str, x: Operand, diagonal: int, lower: bool) -> Node:
    (x,), (diagonal,) = as_nodes(name, x), integers(name, [diagonal])
    if x.ndim < 2:
        raise ValueError(f"{name}: expected a matrix or a batch of them, got shape {x.shape}")
    return masked_fill(x, x._recorder.computed(x.shape[-2:], _outside, *x.shape[-2:], diagonal, lower), False)


def _outside(rows: int, columns: int, diagonal: int, lower: bool) -> np.ndarray:
    diagonal = min(max(diagonal, -rows), columns)
    return ~np.tri(rows, columns, diagonal, bool) if lower else np.tri(rows, columns, diagonal - 1, bool)


def tril(x: Operand, diagonal: int = 0) -> Node:
    """Matrices (..., m, n) with zeros above a diagonal. 0 is the main one, and 1 the one above it."""
    return _triangle("tril", x, diagonal, lower=True)


def triu(x: Operand, diagonal: int = 0) -> Node:
    """Matrices (..., m, n) with zeros below a diagonal."""
    return _triangle("triu", x, diagonal, lower=False)
