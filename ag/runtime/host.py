"""Instructions that Python carries out: the executor returns, and resumes after them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.native.threads.critical import critical
from ag.runtime.trainable import Trainable


class Pending:
    """Changes to shared state that a pass has computed, and that wait until it has succeeded."""

    __slots__ = ("effects", "gradients")

    def __init__(self) -> None:
        # Each adds to some Params or to a table, and cannot fail.
        self.gradients: list[Callable[[], None]] = []
        self.effects: list[Callable[[], None]] = []  # Such as updates of running statistics.

    def deliver(self) -> None:
        """The caller keeps signal handlers out, so that all the gradients arrive or none."""
        for add in self.gradients:
            add()

    def apply(self) -> None:
        with critical:
            self.deliver()
            for effect in self.effects:
                effect()


NOTHING_PENDING = Pending()  # For a run that calls no `HostCall.forward`, and so adds nothing to it.


class HostCall:
    """One row that Python computes. It keeps nothing between runs: `forward` returns what `backward` needs.

    The arrays that it is given belong to the graph, which may reuse them after the backward pass.
    """

    name: str
    differentiable: Sequence[int] = ()  # The operands that `backward` gives a gradient.
    trainable: Trainable | None = None  # A Param that is no operand, and whose gradient `backward` sees to.

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> Any:
        raise NotImplementedError

    def backward(self, saved: Any, d_out: np.ndarray, d_inputs: list[Any]) -> None:
        """Adds to each of `d_inputs` that is not None."""
        raise NotImplementedError

    def vjp(self, wanted: Sequence[int], g: Any, out: Any, /, *operands: Any) -> Sequence[Any] | None:
        """As `Definition.vjp`, for `ag.grad`."""
        return None
