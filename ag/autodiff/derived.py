"""The gradient of an elementwise operator as another one, whose own gradient functions are derived symbolically."""

import functools
from collections.abc import Callable
from typing import Any

from ag.autodiff.terms import ZERO, Term, as_function, derivative, term, trace, variables
from ag.core.definition import MASK
from ag.core.elementwise import Elementwise
from ag.core.node import Node
from ag.ops.arithmetic import div, mul, neg

_EXISTING: dict[str, Callable[..., Node]] = {"*": mul, "/": div, "neg": neg}  # These need no new kernels.


class _Derived(Elementwise):
    """The operator that computes a term from the variables `used`, of which `masks` are booleans."""

    def __init__(self, name: str, function: Term, used: list[str], masks: list[str]) -> None:
        g = f"{used[0]}_"  # `used[0]` is the last order's gradient and has the most underscores, so this is new.
        # With these names, equal functions share their kernels.
        own = {x: f"x{k}" for k, x in enumerate(used)}
        self.variables = [g, "unused", *used]
        self.shares = {own[x]: ZERO if x in masks else derivative(function, x, term(g)) for x in used}
        parameters = {g: "g", "unused": "out", **own}
        gradients = [None if x is ZERO else as_function(x, parameters) for x in self.shares.values()]
        kinds: dict[str, Any] = {own[x]: MASK for x in masks}
        super().__init__(name, as_function(function, own), *gradients, registered=False, **kinds)


@functools.cache
def derived_rule(operator: Elementwise, operand: str) -> Callable[..., Node | None]:
    """The rule for one operand. It records one node, which reads only what the scalar gradient function reads."""
    roles = ["g", "out", *operator.operands]
    if isinstance(operator, _Derived):
        names, share = operator.variables, operator.shares[operand]
    else:
        names = [f"x{k}" for k in range(len(roles))]
        share = trace(operator.scalar_gradients[operand], names)
    if share is ZERO:
        return lambda *nodes: None
    if share is term(names[0]):
        return lambda g, *others: g
    used = [x.operation for x in share.operands]
    if share.operation in _EXISTING and names[0] in used and set(used) <= set(names):
        apply = _EXISTING[share.operation]
    else:
        used = [names[0], *variables(share, names[1:])]  # With g, it has the result's shape.
        kinds = dict(zip(names[2:], operator.operands.values(), strict=True))
        apply = _Derived(f"{operator.name} gradient", share, used, [x for x in used if kinds.get(x) is MASK])
    places = [names.index(name) for name in used]
    # An operand that has no gradient is a constant at every order.
    fixed = {k for k in places if k > 1 and roles[k] not in operator.scalar_gradients}
    return lambda *nodes: apply(*(_without_gradient(nodes[k]) if k in fixed else nodes[k] for k in places))


def _without_gradient(x: Node) -> Node:
    return x.detach() if x.dtype.kind == "f" else x
