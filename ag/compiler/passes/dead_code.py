"""Removes values that no result needs."""

from ag.core.form import Form


def remove_dead_code(form: Form) -> Form:
    """What Python computes may have effects, and a kernel that checks indices may raise, so those stay."""
    live, dead = set(form.results), set()
    for i in reversed(range(len(form.values))):
        value = form.values[i]
        if i in live or (value.inputs and value.plan.can_fail):
            live.update(value.inputs)
        else:
            dead.add(i)
    return form.without(dead, {})
