"""Lets reshapes, copies and contiguous slices lie within their input, so that their forward kernels need not run."""

from ag.compiler.ir import IR, Alias
from ag.runtime import layout


def alias_contiguous_views(ir: IR) -> IR:
    """A result stays a copy unless its input is computed: Params and arguments are at hand only during the run."""
    values = list(ir.values)
    for i, (plan, inputs, _) in enumerate(ir.values):
        view, spec = plan.view, plan.spec
        if view is None or not view.is_contiguous or spec.dtype.hasobject or not spec.size:
            continue
        base = values[inputs[0]]
        while type(base.source) is Alias:
            base = values[base.inputs[0]]
        if i not in ir.results or base.plan.kind not in (layout.CONSTANT, layout.VARIABLE, layout.PARAM):
            values[i] = values[i]._replace(source=Alias(view.start * spec.dtype.itemsize))
    return ir._replace(values=tuple(values))
