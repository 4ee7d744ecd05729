"""Refuses to cut a gradient without being asked to."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ag.runtime import layout
from ag.runtime.tape import Tape

_SUMS = frozenset(("add", "sub"))
_LINEAR = _SUMS | {"mul", "div", "neg", "sum", "mean"}


class GradientRead(NamedTuple):
    """The reads of nodes' `grad` since the last backward pass."""

    rows: int  # How many rows the tape had at the first.
    line: str
    arrays: dict[int, np.ndarray]  # What they gave, by the node's row.
    copies: set[int]  # The constants that have been made of those arrays.

    def note_constant(self, i: int, array: np.ndarray) -> None:
        # Gradients are handed out read-only, and so are their views.
        if not array.flags.writeable and any(np.may_share_memory(array, x) for x in self.arrays.values()):
            self.copies.add(i)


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


def check_conversion(tape: Tape, i: int) -> None:
    """Row i is about to be turned into an array, by NumPy or by code that calls it."""
    if _trains(tape, i):
        raise TypeError(
            "a node that has a gradient cannot be given to NumPy, since none would flow back. Use ag's "
            "operators, such as ag.cat and @, or ag.numpy_operator. If only the numbers are wanted, pass node.value"
        )


def check_loss(tape: Tape, root: int, read: GradientRead, numbers: set[int]) -> None:
    """Refuses a loss that uses a gradient which was read, or that adds a new term which trains nothing.

    Such a term is what a penalty becomes that NumPy has computed. `numbers` are the rows of Python numbers.
    """
    rows = set(_reached(tape, root, read.rows))
    if not any(tape.plans[i].kind == layout.CONSTANT for i in rows - numbers):
        return
    sums = (i for i in _reached(tape, root, read.rows, _LINEAR) if tape.plans[i].name in _SUMS)
    terms = {root, *(j for i in sums for j in tape.operands(i))} - numbers
    new_terms = (i for i in terms if i >= read.rows and tape.plans[i].name != "detach")
    if rows & read.copies or not all(_trains(tape, i) for i in new_terms):
        raise RuntimeError(
            f"backward: after a .grad was read at {read.line}, the loss uses it or adds a term that trains "
            "nothing. A .grad is a plain array, through which no gradient flows back; ag.grad gives a gradient "
            "as a node. If a constant is meant, write g.constant(array).detach()"
        )
