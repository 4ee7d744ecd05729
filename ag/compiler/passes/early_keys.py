"""Computes the keys of lookups in other processes' tables first, so that one exchange can fetch the rows of all."""

from ag.compiler.ir import IR
from ag.runtime import layout


def compute_keys_early(ir: IR) -> IR:
    """Only values without a gradient move, so the backward pass keeps its order."""
    routed = [value for value in ir.values if value.plan.kind == layout.LOOKUP and value.source.router]
    if len(routed) < 2:
        return ir
    known = {layout.ABSENT}
    for i, (plan, inputs, _) in enumerate(ir.values):
        if plan.kind in (layout.CONSTANT, layout.KERNEL) and known.issuperset(inputs):
            known.add(i)
    early = {i for value in routed if known.issuperset(value.inputs) for i in value.inputs}
    for i in reversed(range(len(ir.values))):
        if i in early:
            early.update(ir.values[i].inputs)
    order = sorted(range(len(ir.values)), key=lambda i: i not in early)
    numbers = {layout.ABSENT: layout.ABSENT} | {old: new for new, old in enumerate(order)}
    values = [ir.values[i]._replace(inputs=tuple(numbers[j] for j in ir.values[i].inputs)) for i in order]
    return IR(tuple(values), tuple(numbers[i] for i in ir.results), ir.trained)
