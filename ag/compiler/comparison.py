"""Compares two traces of one function."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ag.compiler.trace import Trace
from ag.core.form import Argument
from ag.runtime import layout
from ag.runtime.plan import Plan


def changed_constants(old: Trace, new: Trace, ragged: Collection[int] = ()) -> list[int] | None:
    """The numbers of the constants that differ, or None if anything else does.

    The arguments at the positions `ragged` may differ in length. What a host call computes is not compared.
    """
    before, after = old.form, new.form
    if len(before.values) != len(after.values):
        return None
    if (before.results, before.trained) != (after.results, after.trained):
        return None
    if (old.structure, old.measured, old.draws) != (new.structure, new.measured, new.draws):
        return None
    changed = []
    for i, (a, b) in enumerate(zip(before.values, after.values, strict=True)):
        if a.inputs != b.inputs or type(a.source) is not type(b.source):
            return None
        is_ragged = type(a.source) is Argument and a.source.position in ragged
        if a.plan is not b.plan and not is_ragged and _identity(a.plan) != _identity(b.plan):
            return None
        if isinstance(a.source, np.ndarray):
            if _contents(a.source) != _contents(b.source):
                changed.append(i)
        elif a.plan.kind == layout.LOOKUP:
            if a.source.signature != b.source.signature:
                return None
        elif a.trainable is not b.trainable if a.plan.kind == layout.HOST else a.source != b.source:
            return None
    return changed


def _identity(plan: Plan) -> tuple[Any, ...]:
    """Caches forget their plans, so two plans may be equal without being the same."""
    return (
        getattr(plan, "operator", plan.name),
        plan.spec.shape,
        plan.spec.dtype,
        plan.settings,
        plan.differentiable,
    )


def _contents(array: np.ndarray) -> Any:
    return array.tolist() if array.dtype.hasobject else array.tobytes()
