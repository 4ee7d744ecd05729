"""Records instructions that Python carries out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.core.definition import AS_IS
from ag.core.node import Node
from ag.core.operands import coerce
from ag.runtime import layout
from ag.runtime.host import HostCall, Pending
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import BOOL, Shape


def record_host_call(call: HostCall, inputs: Sequence[Node | None], shape: Shape, dtype: np.dtype) -> Node:
    mask = 0
    for k in call.differentiable:
        if (x := inputs[k]) is not None and x.dtype.kind == dtype.kind == "f":
            mask |= 1 << min(k, layout.LAST_BIT)
    recorder = next(x for x in inputs if x is not None)._recorder
    return recorder.record(_plan(call.name, shape, dtype, len(inputs), mask), inputs, call)


@functools.lru_cache(4096)
def _plan(name: str, shape: Shape, dtype: np.dtype, count: int, differentiable: int) -> Plan:
    return Plan(name, layout.HOST, Result(shape, dtype), count, differentiable)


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
    record_host_call(_Effect(action), coerce("effect", inputs, [("x", AS_IS)] * len(inputs))[1], (0,), BOOL)
