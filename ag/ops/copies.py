"""Operators that copy a value: as it is, without its gradient, or as another type."""

from typing import Any

import numpy as np

from ag.elementwise import Elementwise
from ag.native.intrinsics import Pointer
from ag.node import Node, Operand
from ag.operands import ANY, AS_IS
from ag.operator import Operator
from ag.plan import Result
from ag.spec import BOOL, FLOAT32, FLOAT64, INT64, Spec

_CLONE = Elementwise("clone", lambda x: x, lambda g, out, x: g, kind=ANY)


def clone(x: Operand) -> Node:
    """A copy of `x`, through which gradients pass."""
    return _CLONE(x)


_DETACH = Elementwise("detach", lambda x: x, kind=ANY)


def detach(x: Operand) -> Node:
    """A copy of `x`, through which no gradient passes."""
    return _DETACH(x)


def _convert(out: Pointer, x: Pointer, n: int) -> None:
    for i in range(n):
        out[i] = x[i]


def _truncate(out: Pointer, x: Pointer, n: int) -> None:
    for i in range(n):
        # Out of range the conversion is undefined, and the result may go on to be an index.
        out[i] = np.int64(x[i]) if abs(x[i]) < 9223372036854775808.0 else np.int64(-(2**63))


def _test(out: Pointer, x: Pointer, n: int) -> None:
    for i in range(n):
        out[i] = x[i] != 0


def _convert_back(d_out: Pointer, d_x: Pointer, n: int) -> None:
    for i in range(n):
        d_x[i] += d_out[i]


def _plan_cast(x: Spec, *, dtype: np.dtype) -> Result:
    if dtype not in (FLOAT32, FLOAT64, INT64, BOOL):
        raise TypeError(f"dtype must be float32, float64, int64 or bool, got {dtype}")
    forward = _test if dtype == BOOL else _truncate if dtype == INT64 and x.dtype.kind == "f" else _convert
    return Result(x.shape, dtype, kernels=(forward, _convert_back), n=x.size)


_CAST = Operator("cast", _plan_cast, x=AS_IS)


def cast(x: Operand, dtype: Any) -> Node:
    """`x` as float32, float64, int64 or bool. Floats become integers by rounding towards zero."""
    return _CAST(x, dtype=np.dtype(dtype))
