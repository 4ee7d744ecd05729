"""Checks of values, for operators that are written with other operators. They run again at each replay."""

import functools

import numpy as np

from ag.core.definition import AS_IS, MASK
from ag.core.node import Node
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, Spec


def _plan(holds: Spec, values: Spec, *, message: str) -> Result:
    assert holds.shape == values.shape
    return Result((0,), BOOL, n=holds.size)


def _check(holds: Pointer, n: int) -> int:
    failures = 0
    for i in range(n):
        failures += holds[i] == 0
    return 1 if failures else 0


def _explain(error: type[Exception], holds: np.ndarray, values: np.ndarray, *, message: str) -> Exception:
    return error(f"{message}, got {values[~holds][0]!s}")


class Check(Operator):
    """A check whose errors start with `name`."""

    def __init__(self, name: str, error: type[Exception] = ValueError) -> None:
        super().__init__(
            name, _plan, _check, explain=functools.partial(_explain, error), holds=MASK, values=AS_IS
        )

    def require(self, holds: Node, values: Node, message: str) -> None:
        """Raises its error with the first of `values` for which `holds` is false."""
        self(holds, values, message=message)
