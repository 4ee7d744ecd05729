"""Makes one copy of a slice or a transposition and the reshapes and transpositions that follow it."""

from ag.compiler.ir import IR, Value
from ag.core.definition import OPERATORS


def merge_rearrangements(ir: IR) -> IR:
    """The merged one takes the place of the first, so the input's gradient gets its shares in the same order."""
    values, readers, merged = list(ir.values), ir.readers(), dict[int, int]()
    for i, (plan, inputs, _) in enumerate(ir.values):
        if plan.view is None or readers[inputs[0]] > 1:
            continue
        j = merged.get(inputs[0], inputs[0])
        first = values[j].plan.view
        if first is None or not first.is_disjoint or not plan.view.covers(values[j].plan.spec.size):
            continue
        if first.is_contiguous and plan.view.is_contiguous:  # Neither will be a copy.
            continue
        if view := first.then(plan.view):
            x = values[values[j].inputs[0]].plan.spec
            copy = OPERATORS["rearrange"].plan(x, view=view, shape=plan.spec.shape)
            values[j] = Value(copy, values[j].inputs)
            merged[i] = j
    return ir._replace(values=tuple(values)).without(merged, merged)
