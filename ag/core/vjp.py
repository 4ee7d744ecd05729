"""Gradients as nodes: the walk from a result back to its operands, and two ways to write an operator's `vjp`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ag.core.definition import KernelPlan, Vjp
from ag.core.node import Node
from ag.runtime.tape import Tape

# For each row, the positions and rows of its operands that get a gradient.
Edges = dict[int, list[tuple[int, int]]]
Rule = Callable[..., Node | None]  # `rule(g, out, *operands, **settings)` gives one operand's gradient.


def by_operand(**rules: Rule) -> Vjp:
    """The `vjp` of an operator that has a rule under the name of each operand."""

    def vjp(wanted: Sequence[int], g: Node, out: Node, *operands: Any, **settings: Any) -> list[Node | None]:
        names = list(plan_of(out).operator.operands)
        if any(names[k] not in rules for k in wanted):
            raise no_rule(out.operator)
        return [rules[names[k]](g, out, *operands, **settings) for k in wanted]

    return vjp


def decomposed(compute: Callable[..., Node]) -> Vjp:
    """The `vjp` of an operator whose result `compute(*operands, **settings)` gives with simpler operators."""

    def vjp(wanted: Sequence[int], g: Node, out: Node, *operands: Any, **settings: Any) -> list[Node | None]:
        tape = out._recorder.tape
        floor, rows = len(tape.plans), [operands[k].id for k in wanted]
        again = compute(*operands, **settings)
        found = pull_back(again.id, g, set(rows), edges_from(tape, again.id, floor))
        return [found.pop(j, None) for j in rows]

    return vjp


def plan_of(out: Node) -> KernelPlan:
    plan = out._recorder.tape.plans[out.id]
    assert isinstance(plan, KernelPlan)
    return plan


def no_rule(name: str, cure: str = "g.backward gives its first derivatives") -> NotImplementedError:
    return NotImplementedError(f"grad: {name} has no rule for its gradient as nodes. {cure}")


def edges_from(tape: Tape, root: int, floor: int) -> Edges:
    """The edges of the rows that a gradient reaches from `root`. It goes through no row before `floor`."""
    edges, stack = Edges(), [root]
    while stack:
        if (i := stack.pop()) not in edges:
            plan = tape.plans[i]
            operands = enumerate(tape.operands(i) if i >= floor and plan.spec.size else ())
            edges[i] = [(k, j) for k, j in operands if plan.carries_gradient(k) and tape.plans[j].spec.size]
            stack += [j for _, j in edges[i]]
    return edges


def _leading_to(ends: Collection[int], edges: Edges) -> Edges:
    """The edges that lie on a path to one of `ends`, in the order of the rows."""
    paths = Edges()
    for i in sorted(edges):
        if (onward := [(k, j) for k, j in edges[i] if j in paths]) or i in ends:
            paths[i] = onward
    return paths


def pull_back(root: int, seed: Node, ends: Collection[int], edges: Edges) -> dict[int, Node]:
    """The gradients of those `ends` that `root` depends on, given the gradient `seed` of `root`."""
    gradients, plans = {root: seed}, seed._recorder.tape.plans
    for i, onward in reversed(_leading_to(ends, edges).items()):
        if onward and i in gradients:
            shares = shares_of(i, gradients[i], [k for k, _ in onward])
            for (_, j), share in zip(onward, shares, strict=True):
                if share is not None:
                    share = _summed_to(share, plans[j].spec.shape)
                    gradients[j] = gradients[j] + share if j in gradients else share
    return {i: g for i, g in gradients.items() if i in ends}


def shares_of(i: int, g: Node, wanted: Sequence[int]) -> Sequence[Any]:
    """What row i, whose gradient is `g`, adds to the gradients of the operands at these positions."""
    recorder = g._recorder
    tape, out = recorder.tape, recorder.node(i)
    definition = tape.hosts[i] if i in tape.hosts else plan_of(out).operator
    if (shares := definition.vjp(wanted, g, out, *out.inputs, **tape.plans[i].settings)) is None:
        raise no_rule(out.operator)
    return shares


def _summed_to(share: Node, shape: Sequence[int]) -> Node:
    """Undoes broadcasting."""
    if share.shape == shape:
        return share
    added = share.ndim - len(shape)
    axes = [k for k, n in enumerate(share.shape) if k < added or n != shape[k - added]]
    total = share.sum(axes)
    return total if total.shape == shape else total.reshape(shape)
