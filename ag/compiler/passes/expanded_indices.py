"""Spares the expansion of an index that is only cut back again, as `gather` and `scatter` do."""

from ag.compiler.ir import IR, Value
from ag.core.definition import OPERATORS
from ag.runtime.spec import INT64
from ag.runtime.view import View
from ag.symbolic.numbers import surely_equal


def _is_corner(second: View, first: View) -> bool:
    """Whether `second` takes the first or all along each axis of what `first` selects."""
    whole = View.of(first.sizes)
    return (
        surely_equal(second.start, 0)
        and len(second.sizes) == len(whole.sizes)
        and all(
            surely_equal(n, 1) or (n == whole.sizes[k] and second.strides[k] == whole.strides[k])
            for k, n in enumerate(second.sizes)
        )
    )


def skip_expansions(ir: IR) -> IR:
    values = list(ir.values)
    for i, (plan, inputs, _) in enumerate(ir.values):
        if plan.view is None or plan.spec.dtype != INT64:
            continue
        expanded = values[inputs[0]]
        first = expanded.plan.view
        if (
            first
            and any(surely_equal(stride, 0) for stride in first.strides)
            and _is_corner(plan.view, first)
        ):
            x, view = values[expanded.inputs[0]].plan.spec, first._replace(sizes=plan.view.sizes)
            values[i] = Value(
                OPERATORS["rearrange"].plan(x, view=view, shape=plan.spec.shape), expanded.inputs
            )
    return ir._replace(values=tuple(values))
