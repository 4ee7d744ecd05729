"""Warns where a gradient is cut in a way that the user may not have meant."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ag.core import callers
from ag.runtime import layout
from ag.runtime.tape import Tape

_SUMS = frozenset(("add", "sub"))
_LINEAR = _SUMS | {"mul", "div", "neg", "sum", "mean"}


class GradientRead(NamedTuple):
    """The first read of a node's `grad` after a backward pass."""

    rows: int  # How many rows the tape had then.
    line: str
    nodes: set[int]  # It and the others that were read since.


def _differentiable(tape: Tape, i: int) -> list[int]:
    return [j for k, j in enumerate(tape.operands(i)) if tape.plans[i].carries_gradient(k)]


def _reached(tape: Tape, root: int, floor: int = 0, through: frozenset[str] | None = None) -> Iterator[int]:
    """The rows from `floor` on that a gradient reaches from `root`, nearest first, `through` some operators."""
    queue, seen = [root], {root}
    for i in queue:
        if i >= floor:
            yield i
            if through is None or tape.plans[i].name in through:
                fresh = set(_differentiable(tape, i)) - seen
                seen |= fresh
                queue += fresh


def _trains(tape: Tape, root: int) -> bool:
    """Whether a gradient from this row would end in a variable, or in a Param or table that is not frozen."""
    for i in _reached(tape, root):
        target = tape.trainable_at(i)
        if tape.plans[i].kind == layout.VARIABLE or (target is not None and target.requires_grad):
            return True
    return False


def warn_of_conversion(tape: Tape, i: int) -> None:
    """Row i is being turned into an array, by NumPy or by code that calls it."""
    if _trains(tape, i):
        callers.warn(
            "a node is turned into a NumPy array here, and no gradient flows back through the result. Use ag's "
            "operators, such as ag.cat and @, or ag.numpy_operator. If only the numbers are wanted, pass node.value"
        )


def warn_of_loss_on_gradient(
    tape: Tape, root: int, read: GradientRead, gradients: list[np.ndarray], literals: set[int]
) -> None:
    """Looks for what NumPy code may have made of `gradients` in the rows that were recorded since `read`.

    An array does not show where it came from, so there are two signs. One is a constant that equals a gradient.
    The other is a term of the loss that trains nothing, as a penalty does that was computed with NumPy.
    `literals` are rows that are no such sign, such as the 1 in `1 - similarity`.
    """
    constants = [
        tape.value(i)
        for i in _reached(tape, root, read.rows)
        if tape.plans[i].kind == layout.CONSTANT and i not in literals
    ]
    if not constants:
        return
    sums = (i for i in _reached(tape, root, read.rows, _LINEAR) if tape.plans[i].name in _SUMS)
    terms = {root, *(j for i in sums for j in tape.operands(i))} - literals
    copies = (np.array_equal(x, gradient) for gradient in gradients if gradient.any() for x in constants)
    new_terms = (i for i in terms if i >= read.rows and tape.plans[i].name != "detach")
    if any(copies) or not all(_trains(tape, i) for i in new_terms):
        callers.warn(
            f"backward: the loss seems to be built on the .grad that was read at {read.line}. That is a plain "
            "array, so no gradient flows back through it, and a penalty on it trains nothing. ag.grad gives "
            "a gradient as a node. If a constant is meant, write g.constant(array).detach()"
        )
