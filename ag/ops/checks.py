"""Checks of values, for operators that are written with other operators. They run again at each replay."""

from typing import NamedTuple

import numpy as np

from ag.core.definition import AS_IS, MASK
from ag.core.node import Node
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, Spec


def _plan(holds: Spec, values: Spec, **settings: object) -> Result:
    assert holds.shape == values.shape
    return Result((0,), BOOL, n=holds.size)


def _check(holds: Pointer, n: int) -> int:
    failures = 0
    for i in range(n):
        failures += holds[i] == 0
    return 1 if failures else 0


def _explain(holds: np.ndarray, values: np.ndarray, *, message: str, error: type[Exception]) -> Exception:
    return error(f"{message}, got {values[~holds][0]!s}")


_CHECK = Operator("check", _plan, _check, explain=_explain, holds=MASK, values=AS_IS)


class Check(NamedTuple):
    """A check whose errors start with `name`."""

    name: str
    error: type[Exception] = ValueError

    def require(self, holds: Node, values: Node, message: str) -> None:
        """Raises its error with the first of `values` for which `holds` is false."""
        _CHECK(holds, values, message=message, error=self.error, label=self.name)
