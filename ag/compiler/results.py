"""Takes apart what a traced function has returned."""

from typing import Any

from ag.compiler.trace import Tracer
from ag.core.nested import Structure, flatten, is_container, loss_of
from ag.core.node import Node
from ag.ops.copies import clone
from ag.ops.shapes import reshape


def of_compiled(tracer: Tracer, returned: Any, grad: bool) -> tuple[list[Node], Structure]:
    """With `grad`, the loss comes first."""
    if isinstance(returned, list) and not any(map(is_container, returned)):
        returned = tuple(returned)
    nodes, structure = _nodes_in(tracer, returned, [loss_of(returned)] if grad else [])
    if grad and (nodes[0]._spec.size != 1 or nodes[0].dtype.kind != "f"):
        raise ValueError(
            f"compile: the first result is the loss and must be one float, got {nodes[0]._spec}. "
            "Reduce it, or pass grad=False"
        )
    # A Param is pinned only while the schedule runs, and results are read after that.
    return [clone(node) if node.id in tracer.tape.params else node for node in nodes], structure


def of_function(tracer: Tracer, returned: Any) -> tuple[list[Node], Structure]:
    """Each result gets a computed row of its own, so that each call gives new nodes."""
    # The caller's graph would stay where it is, and truncate at the wrong place.
    if len(tracer.step_starts) > 1:
        raise RuntimeError(
            f"{tracer.name}: an ag.function cannot start a time step; do that between its calls"
        )
    nodes, structure = _nodes_in(tracer, returned, [])
    taken = set()
    for k, node in enumerate(nodes):
        if node.id in taken or not tracer.tape.plans[node.id].count:
            nodes[k] = reshape(node, node._spec.shape)
        taken.add(node.id)
    return nodes, structure


def _nodes_in(tracer: Tracer, returned: Any, first: list[Any]) -> tuple[list[Node], Structure]:
    """In the structure, the number past the last node stands for None."""
    structure = flatten(returned, leaves := list[Any]())
    count = sum(x is not None for x in leaves)
    if not count or not all(isinstance(x, Node) for x in (*first, *(x for x in leaves if x is not None))):
        found = ", ".join("Node" if isinstance(x, Node) else type(x).__name__ for x in leaves) or "nothing"
        raise TypeError(
            f"{tracer.name}: the function must return a node, or tuples, lists and dicts of nodes; got {found}"
        )
    order = sorted(
        range(len(leaves)), key=lambda k: (leaves[k] is None, all(leaves[k] is not x for x in first))
    )
    nodes = [leaves[k] for k in order[:count]]
    for node in nodes:
        tracer.check(node, "return")
    return nodes, _renumbered(structure, {k: min(place, count) for place, k in enumerate(order)})


def _renumbered(structure: Structure, numbers: dict[int, int]) -> Structure:
    if isinstance(structure, int):
        return numbers[structure]
    return structure._replace(children=tuple(_renumbered(child, numbers) for child in structure.children))
