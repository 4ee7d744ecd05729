"""Lets lookups whose rows are only joined side by side write them straight into the joined value."""

from ag.compiler.ir import IR, Value
from ag.core.definition import OPERATORS, KernelPlan
from ag.runtime import layout
from ag.runtime.plan import Plan, Result


def look_up_into_joins(ir: IR) -> IR:
    """Each also reads its gradient from the joined one. That saves two copies of every row."""
    readers, values = ir.readers(), list(ir.values)
    joins = OPERATORS["cat"], OPERATORS["stack"]
    for i, (plan, inputs, _) in enumerate(ir.values):
        if not isinstance(plan, KernelPlan) or plan.operator not in joins or not plan.spec.size:
            continue
        parts = [values[j].plan for j in inputs]
        axis = plan.spec.axis(plan.settings["dim"])
        if all(
            readers[j] == 1 and part.kind == layout.LOOKUP and part.spec.ndim == axis + 1
            for j, part in zip(inputs, parts, strict=True)
        ):
            widths = [part.spec.shape[-1] for part in parts]
            for j, part in zip(inputs, parts, strict=True):
                assert isinstance(part, KernelPlan)
                values[j] = values[j]._replace(plan=part.with_settings(stride=sum(widths)))
            joined = Plan(
                plan.name, layout.ASSEMBLED, Result(plan.spec.shape, plan.spec.dtype), len(inputs), -1
            )
            values[i] = Value(joined, inputs)
    return ir._replace(values=tuple(values))
