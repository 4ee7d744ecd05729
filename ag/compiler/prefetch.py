"""Turns an IR into one that only computes the keys of its lookups, and has their rows read from the disk."""

from typing import Any

import numpy as np

from ag.compiler.ir import IR, RANDOM_KEY, Argument, Value
from ag.runtime import layout
from ag.runtime.host import HostCall, Pending
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import BOOL
from ag.runtime.trainable import Trainable

_NOTHING = Result((0,), BOOL)


class _Prefetch(HostCall):
    def __init__(self, table: Trainable) -> None:
        self._table = table

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> None:
        self._table._prefetch(inputs[0].flatten())


def keys_only(ir: IR) -> IR:
    """Keys that depend on a Param, a table, a random draw or Python code are not known ahead, and are left out."""
    values, known, needed = list(ir.values), {layout.ABSENT}, set()
    for i, (plan, inputs, source) in enumerate(ir.values):
        if plan.kind == layout.LOOKUP and source.trainable._is_on_disk and inputs[0] in known:
            values[i] = Value(
                Plan("prefetch", layout.HOST, _NOTHING, 1), inputs[:1], _Prefetch(source.trainable)
            )
            needed.add(i)
        elif isinstance(source, Argument) and source == RANDOM_KEY:
            pass
        elif plan.kind in (layout.CONSTANT, layout.KERNEL) and known.issuperset(inputs):
            known.add(i)
    for i in reversed(range(len(values))):
        if i in needed:
            needed.update(values[i].inputs)
    values.append(Value(Plan("constant", layout.CONSTANT, _NOTHING), (), np.empty(0, BOOL)))
    whole = IR(tuple(values), (len(ir.values),), frozenset())
    return whole.without(set(range(len(ir.values))) - needed, {})
