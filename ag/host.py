"""Instructions that Python carries out: the executor returns, and resumes after them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.native import layout
from ag.native.critical import critical
from ag.node import Node
from ag.operands import AS_IS, coerce
from ag.parameter import Trainable
from ag.plan import Plan, Result
from ag.spec import BOOL, Shape


class Pending:
    """Changes to shared state that a pass has computed, and that wait until it has succeeded."""

    __slots__ = ("effects", "gradients")

    def __init__(self) -> None:
        self.gradients: list[
            Callable[[], None]
        ] = []  # Each adds to some Params or to a table, and cannot fail.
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


class HostCall:
    """One row that Python computes. It keeps nothing between runs: `forward` returns what `backward` needs.

    The arrays that it is given belong to the graph, which may reuse them after the backward pass.
    """

    name: str
    differentiable: Sequence[int] = ()  # The operands that `backward` gives a gradient.
    # 1-D operands whose length the result's shape does not depend on. `forward` must check their lengths.
    ragged: Sequence[int] = ()
    trainable: Trainable | None = None  # Receives gradients from `backward`, as a table does.

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> Any:
        raise NotImplementedError

    def backward(self, saved: Any, d_out: np.ndarray, d_inputs: list[Any], pending: Pending | None) -> None:
        """Adds to each of `d_inputs` that is not None. `pending` is None if `trainable` is to get nothing."""
        raise NotImplementedError

    def record(self, inputs: Sequence[Node | None], shape: Shape, dtype: np.dtype) -> Node:
        mask = 0
        for k in self.differentiable:
            if (x := inputs[k]) is not None and x._spec.dtype.kind == dtype.kind == "f":
                mask |= 1 << min(k, layout.LAST_BIT)
        kind = layout.HOST if self.trainable is None else layout.LOOKUP
        graph = next(x for x in inputs if x is not None)._graph
        return graph._record(_plan(self.name, kind, shape, dtype, len(inputs), mask), inputs, self)


@functools.lru_cache(4096)
def _plan(name: str, kind: int, shape: Shape, dtype: np.dtype, count: int, differentiable: int) -> Plan:
    return Plan(name, kind, Result(shape, dtype), count, differentiable)


class _Effect(HostCall):
    name = "effect"

    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> None:
        pending.effects.append(functools.partial(self._action, *(x.copy() for x in inputs)))


def effect(action: Callable[..., None], *inputs: Node) -> None:
    """Calls `action(*values)` once per forward pass. This is how a layer updates running statistics.

    A compiled function calls it when it delivers its gradients, which sync training does in batch order.
    """
    _Effect(action).record(coerce("effect", inputs, [("x", AS_IS)] * len(inputs))[1], (0,), BOOL)
