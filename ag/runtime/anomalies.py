"""Finds the operator that makes the first NaN or infinity."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ag.runtime import layout

if TYPE_CHECKING:
    from ag.runtime.tape import Tape

blocks: list[None] = []  # One for each `with detect_anomaly()` that is open, in any thread.


@contextlib.contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raises FloatingPointError at the first operator that gives a NaN or an infinity, forward or backward.

    The message names the operator, its module and your line. While the `with` block lasts it holds in all threads,
    and so in a Trainer. Operators run one at a time and every value is checked, which is slow.

    An infinity that you gave as a number, or a negative one in a constant, is taken for a mask and may travel on.
    """
    blocks.append(None)
    try:
        yield
    finally:
        blocks.pop()


class Origin(NamedTuple):
    """Where an operator was recorded."""

    line: str
    modules: list[Any]  # Those that were being called, the outermost first.

    def __str__(self) -> str:
        if not self.modules:
            return f"at {self.line}"
        innermost, outer = self.modules[-1], self.modules[:-1]
        paths = [path for each in outer for path, module in each.named_modules() if module is innermost]
        return f"in {f'{paths[0]!r}, a ' if paths else ''}{type(innermost).__name__}, at {self.line}"


def check_value(tape: "Tape", i: int) -> None:
    if not (found := _fault(tape.value(i))):
        return
    faults = {j: fault for j in tape.operands(i) if (fault := _fault(tape.value(j)))}
    if culprits := [j for j, fault in faults.items() if fault == "NaN" or not _may_be_infinite(tape, j)]:
        j = culprits[0]
        source = getattr(tape.params.get(j), "name", "") or ""
        cause = (
            f"Its operand {tape.operands(i).index(j)}, {tape.plans[j].name}{source and f' {source!r}'}, "
            f"already has {faults[j]}"
        )
    elif found != "NaN" and (faults or any(x in (math.inf, -math.inf) for x in _floats(tape, i))):
        return
    else:
        cause = _operands(tape, i)
    raise FloatingPointError(f"{_name(tape, i)} gives {found}. {cause}")


def check_gradients(tape: "Tape", i: int) -> None:
    for k, j in enumerate(tape.operands(i)):
        if tape.plans[i].carries_gradient(k) and (found := _fault(tape.gradient(j))):
            raise FloatingPointError(
                f"the backward pass of {_name(tape, i)} gives {found} in the gradient of its operand {k}"
            )


def _fault(array: np.ndarray | None) -> str:
    if array is None or array.dtype.kind != "f" or np.isfinite(array).all():
        return ""
    return "NaN" if np.isnan(array).any() else "an infinity"


def _may_be_infinite(tape: "Tape", j: int) -> bool:
    """A value that was computed has passed its own check."""
    if tape.plans[j].kind == layout.CONSTANT:
        return not tape.plans[j].spec.ndim or not np.isposinf(tape.value(j)).any()
    return tape.plans[j].kind not in (layout.VARIABLE, layout.PARAM)


def _floats(tape: "Tape", i: int) -> list[float]:
    return [x for x in tape.plans[i].settings.values() if isinstance(x, float)]


def _name(tape: "Tape", i: int) -> str:
    return f"{tape.plans[i].name} ({tape.origins.get(i, 'recorded outside detect_anomaly')})"


def _operands(tape: "Tape", i: int) -> str:
    values = [(k, tape.value(j)) for k, j in enumerate(tape.operands(i)) if j != layout.ABSENT]
    ranges = [
        f"Operand {k} lies in [{x.min():.4g}, {x.max():.4g}]"
        for k, x in values
        if x.size and x.dtype.kind == "f"
    ]
    return ". ".join(ranges) or "No operand is a float"
