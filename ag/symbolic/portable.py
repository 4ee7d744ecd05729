"""The scope of a recording that another runtime is to run, which has only this one recording for all sizes.

Most guards choose a kernel, or a shorter way to the same result. They mean nothing elsewhere, and are dropped. Each
other one is a condition that the runtime must check.
"""

import itertools
import math
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from ag.symbolic.numbers import Symbolic, is_symbolic
from ag.symbolic.scope import Scope, source_of

# These compare sizes only to choose between ways that are right for all sizes, or with the limits of memory.
_FREE_TO_CHOOSE = ("ag.ops.softmax", "ag.ops.distances", "ag.runtime.spec")
# These read sizes only to lay out the work of a kernel.
_LAYING_OUT = ("ag.core.broadcast", "ag.kernels.", "ag.ops.convolution.", "ag.ops.pooling")
# In these the formula for the size of a result depends on a comparison.
_SHAPING = ("broadcast_shapes", "_select", "_sliced", "_sliced.<locals>.clipped", "_slide")


class Requirements(NamedTuple):
    """The guards of a scope. Symbols go by their numbers."""

    values: dict[int, int]  # Of the symbols that may have only one.
    pairs: list[list[int]]  # That must be equal.
    others: list[str]  # As Python expressions.


class PortableScope(Scope):
    _is_fixing = False

    def fix(self, number: Symbolic) -> None:
        if not next(_callers())[0].startswith(_LAYING_OUT):
            self._is_fixing = True
            super().fix(number)
            self._is_fixing = False

    def _guard(self, name: str, difference: Any) -> None:
        if is_symbolic(difference) and (
            self._is_fixing or _matters(name in ("eq", "ne"), difference.value == 0)
        ):
            super()._guard(name, difference)

    def _guard_floats(self, name: str, a: Any, b: Any, outcome: bool) -> None:
        if _matters(asks_for_equality=False, is_equal=False):
            super()._guard_floats(name, a, b, outcome)

    def definitions(self) -> dict[str, str]:
        """For the name of each variable that is no symbol, its source."""
        return {source_of(variable).strip("()"): text for text, variable in self._derived.items()}

    def requirements(self) -> Requirements:
        found = Requirements({}, [], [])
        for core, (low, high) in self._ranges.items():
            symbols = [k for monomial in core.terms for k in monomial if k < len(self.symbols)]
            if low == high and len(symbols) == 1 and core is self.symbols[symbols[0]]:
                found.values[symbols[0]] = int(low)
            elif (
                low == high == 0
                and len(symbols) == 2
                and _is_difference(core, *(self.symbols[k] for k in symbols))
            ):
                found.pairs.append(symbols)
            else:
                bounds = [f"{low} <= "] * (low > -math.inf), [f" <= {high}"] * (high < math.inf)
                found.others.append("".join([*bounds[0], source_of(core)[1:-1], *bounds[1]]))
        found.others.extend(self._conditions)
        return found


def _is_difference(size: Any, a: Any, b: Any) -> bool:
    return size is a - b or size is b - a


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the name of each function on the way to a comparison, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not (module := frame.f_globals.get("__name__", "")).startswith("ag.symbolic."):
            yield module, frame.f_code.co_qualname


def _matters(asks_for_equality: bool, is_equal: bool) -> bool:
    callers = list(itertools.takewhile(lambda caller: caller[0].startswith("ag."), _callers()))
    if not callers:
        return True
    module, function = callers[0]
    if asks_for_equality and not is_equal:  # An operator's general way is right for the special sizes too.
        return False
    if function in _SHAPING:
        return True
    if any(name == "Definition.plan" for _, name in callers):
        # The other runtime plans for itself. It only has to know which sizes an operator needs equal.
        return asks_for_equality and module.startswith("ag.ops.") and not module.startswith(_LAYING_OUT)
    return asks_for_equality or module not in _FREE_TO_CHOOSE
