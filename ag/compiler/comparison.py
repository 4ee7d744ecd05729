"""Compares two traces of one function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.compiler.ir import Computed, Value
from ag.compiler.trace import Trace
from ag.runtime import layout
from ag.runtime.layout import ABSENT
from ag.runtime.plan import Plan
from ag.symbolic.numbers import substituted
from ag.symbolic.scope import Variables


def pair_constants(old: Trace, new: Trace, variables: Variables = ()) -> dict[int, int] | None:
    """If the traces differ at most in what their constants hold: for each constant of `old`, that of `new`.

    `old` may be symbolic, and is then taken at these `variables`. What a host call computes is not compared.
    """
    before, after = old.ir.values, new.ir.values
    if (old.structure, old.ir.trained, len(old.draws)) != (new.structure, new.ir.trained, len(new.draws)):
        return None
    if old.ir.results == new.ir.results and (same := _constants_of_one_graph(before, after)) is not None:
        return dict(zip(same, same, strict=True))
    # Equal numbers share a constant, so the two may have different counts of those.
    ours, theirs = (
        [i for i, value in enumerate(each) if not _is_constant(value)] for each in (before, after)
    )
    if len(ours) != len(theirs) or len(old.ir.results) != len(new.ir.results):
        return None
    counterparts = dict(zip([ABSENT, *ours], [ABSENT, *theirs], strict=True))
    plans: set[tuple[Plan, Plan]] = set()
    uses = list(zip(old.ir.results, new.ir.results, strict=True))
    for i, j in zip(ours, theirs, strict=True):
        a, b = before[i], after[j]
        if len(a.inputs) != len(b.inputs) or not _have_one_source(a, b):
            return None
        plans.add((a.plan, b.plan))
        uses += zip(a.inputs, b.inputs, strict=True)

    pairs: dict[int, int] = {}
    for i, j in uses:
        if counterparts.get(i) == j:
            continue
        if i in counterparts or j == ABSENT or not _is_constant(after[j]):
            return None
        plans.add((before[i].plan, after[j].plan))
        if type(source := before[i].source) is Computed:
            array, counterparts[i] = source.at(variables), j
        else:
            array = after[pairs.setdefault(i, j)].source
        if not have_equal_items(array, after[j].source):
            return None
    for a_plan, b_plan in plans:
        if a_plan is not b_plan and _identity(a_plan, variables) != _identity(b_plan, ()):
            return None
    return pairs


def changed_constants(old: Trace, new: Trace, pairs: dict[int, int]) -> set[int]:
    """Those of `old`."""
    before, after = old.ir.values, new.ir.values
    return {i for i, j in pairs.items() if not have_equal_items(before[i].source, after[j].source)}


def are_equal(old: Trace, new: Trace) -> bool:
    pairs = pair_constants(old, new)
    return pairs is not None and not changed_constants(old, new, pairs)


def have_equal_items(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or (a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())


def _constants_of_one_graph(before: Sequence[Value], after: Sequence[Value]) -> list[int] | None:
    """The usual case, which is quick to tell: the two have the very same plans and sources, but for their constants."""
    if len(before) != len(after):
        return None
    constants = []
    for i, (plan, inputs, source) in enumerate(before):
        other = after[i]
        if plan is not other.plan or inputs != other.inputs:
            return None
        if type(source) is type(other.source) is np.ndarray:
            constants.append(i)
        elif source is not other.source and (
            type(source) is Computed or not _have_one_source(before[i], other)
        ):
            return None
    return constants


def _is_constant(value: Value) -> bool:
    return type(value.source) in (np.ndarray, Computed)


def _have_one_source(a: Value, b: Value) -> bool:
    if type(a.source) is not type(b.source):
        return False
    if a.plan.kind == layout.LOOKUP:
        return a.source.signature == b.source.signature
    return a.trainable is b.trainable if a.plan.kind == layout.HOST else a.source == b.source


def _identity(plan: Plan, variables: Variables) -> tuple[Any, ...]:
    """Caches forget their plans, so two plans may be equal without being the same."""
    settings = {
        key: _identity(x, variables) if isinstance(x, Plan) else x for key, x in plan.settings.items()
    }
    sized = substituted((plan.spec.shape, settings), variables) if variables else (plan.spec.shape, settings)
    return getattr(plan, "operator", plan.name), plan.spec.dtype, plan.differentiable, sized
