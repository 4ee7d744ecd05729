"""Removes values that no result needs."""

from ag.compiler.ir import IR


def remove_dead_code(ir: IR) -> IR:
    """What Python computes may have effects, and a kernel that checks indices may raise, so those stay."""
    live, dead = set(ir.results), set()
    for i in reversed(range(len(ir.values))):
        value = ir.values[i]
        if i in live or (value.inputs and value.plan.can_fail):
            live.update(value.inputs)
        else:
            dead.add(i)
    return ir.without(dead, {})
