"""The two operators that recording itself inserts: a conversion to another type, and a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.core.definition import AS_IS, Definition
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, Spec
from ag.runtime.view import View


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


def _convert_back(d_out: Pointer, d_x: Pointer, unset_x: int, n: int) -> None:
    for i in range(n):
        d_x[i] = d_out[i] if unset_x else d_x[i] + d_out[i]


def _plan_cast(x: Spec, *, dtype: np.dtype) -> Result:
    if dtype not in (FLOAT32, FLOAT64, INT64, BOOL):
        raise TypeError(f"dtype must be float32, float64, int64 or bool, got {dtype}")
    forward = _test if dtype == BOOL else _truncate if dtype == INT64 and x.dtype.kind == "f" else _convert
    view = View.of(x.shape) if dtype == x.dtype else None
    return Result(x.shape, dtype, kernels=(forward, _convert_back), view=view, n=x.size)


def _plan_clone(x: Spec) -> Result:
    return _plan_cast(x, dtype=x.dtype)


def _vjp(wanted: Sequence[int], g: Any, out: Any, x: Any, **settings: Any) -> list[Any]:
    return [g if g.dtype == x.dtype else g.to(x.dtype)]


CAST = Definition("cast", _plan_cast, vjp=_vjp, x=AS_IS)
CLONE = Definition("clone", _plan_clone, vjp=_vjp, x=AS_IS)
