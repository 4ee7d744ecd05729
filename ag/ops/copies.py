"""Operators that copy a value: as it is, without its gradient, or as another type."""

from typing import Any

import numpy as np

from ag.core.conversions import CAST, CLONE
from ag.core.definition import ANY
from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.core.operator import apply


def clone(x: Operand) -> Node:
    """A copy of `x`, through which gradients pass."""
    return apply(CLONE, x)


_DETACH = Elementwise("detach", lambda x: x, kind=ANY)


def detach(x: Operand) -> Node:
    """A copy of `x`, through which no gradient passes."""
    return _DETACH(x)


def cast(x: Operand, dtype: Any) -> Node:
    """`x` as float32, float64, int64 or bool. Floats become integers by rounding towards zero."""
    return apply(CAST, x, dtype=np.dtype(dtype))
