"""Calls a function on nodes that have no values, and gives what it recorded as a graph form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ag.compiler.guards import Dependencies
from ag.core.dependencies import REPLAYED
from ag.core.form import RANDOM_KEY, Argument, Form, Value
from ag.core.graph import Graph
from ag.core.nested import Structure, flatten, is_container, loss_of
from ag.core.node import Node
from ag.core.parameter import Parameter
from ag.core.recorder import Recorder, recorder_of, spec_of
from ag.native import reads
from ag.ops.copies import clone, detach
from ag.runtime.anomalies import Origin
from ag.runtime.host import Pending
from ag.runtime.spec import Shape
from ag.runtime.tape import Tape
from ag.runtime.template import Template
from ag.runtime.trainable import Trainable


class Trace(NamedTuple):
    form: Form
    structure: Structure  # How the function returned the results. An index past them stands for None.
    measured: frozenset[int]  # The positions of the arguments whose shapes it looked at.
    trainables: frozenset[Trainable]  # All that it used, trained or not.
    origins: dict[int, Origin]  # Only under `detect_anomaly`.


def _refuse(owner: Any, *args: Any, **kwargs: Any) -> NoReturn:
    tracer: Any = recorder_of(owner) if isinstance(owner, Graph) else owner
    raise RuntimeError(tracer.refusal())


class Tracer(Recorder):
    """A recorder that computes nothing unless it must, and refuses what a replay could not repeat."""

    value = grad = _refuse

    def __init__(self, graph: Graph, training: bool) -> None:
        super().__init__(graph, training, keeps=True, lazy=True, seed=0)
        self.nested = False  # Its own Params and draws are read at each replay.
        self.measured: set[int] = set()

    def refusal(self) -> str:
        return (
            f"{REPLAYED} a node's value or gradient, branch on it, or run the graph itself. "
            "Use ag.where to choose, return the node, or use an ag.Graph"
        )

    def record_template(
        self, template: Template, words: np.ndarray, arguments: list[int], inputs: Sequence[Node]
    ) -> list[Node]:
        """An `ag.function` is recorded for the shapes of its arguments, and may have looked at them."""
        self.measured.update(x.id for x in inputs if isinstance(x, _ArgumentNode))
        return super().record_template(template, words, arguments, inputs)

    def _apply(self, pending: Pending) -> None:
        pass  # Rows are computed here only to learn a shape. The replay has the effects.


class TracedGraph(Graph):
    backward = forward = replace_value = clear = _refuse

    def __init__(self, new_tracer: Callable[[Graph], Tracer]) -> None:
        self._recorder = new_tracer(self)

    def constant(self, value: Any) -> Node:
        return detach(self.wrap(value)) if isinstance(value, Parameter) else super().constant(value)


class _ArgumentNode(Node):
    __slots__ = ()
    _recorder: Tracer

    @property
    def shape(self) -> Shape:
        self._recorder.measured.add(self._id)
        return self._spec.shape


def trace(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    training: bool,
    grad: bool,
    chosen: frozenset[Trainable] | None,
    dependencies: Dependencies,
) -> Trace:
    graph = TracedGraph(lambda graph: Tracer(graph, training))
    tracer: Any = recorder_of(graph)
    rows = {graph.constant(x).id: Argument(k) for k, x in enumerate(arguments) if x is not None}
    nodes = {source.position: tracer.node(i, _ArgumentNode) for i, source in rows.items()}
    with reads.listening(dependencies):
        returned, structure = _results(tracer, function(*map(nodes.get, range(len(arguments)))), grad)
    # Nodes that the function has kept now count as cleared.
    tape, tracer.tape = tracer.tape, Tape()

    sources: dict[int, Any] = {**tape.params, **tape.hosts, **tape.lookups, **rows}
    sources |= {wide: rows[i] for i, wide in tape.numbers.items() if i in rows}
    if tracer.key_row is not None:
        sources[tracer.key_row] = RANDOM_KEY
    values = tuple(
        Value(plan, inputs, sources.get(i, None if inputs else tape.buffers[i]))
        for i, (plan, inputs) in enumerate(zip(tape.plans, tape.all_operands(), strict=True))
    )
    trainables = frozenset(tape.trainables())
    trained = frozenset(x for x in trainables if grad and x.requires_grad and (chosen is None or x in chosen))
    for lookup in tape.lookups.values():
        if chosen is not None and lookup.trainable not in chosen:
            lookup.create_no_rows()
    measured = frozenset(rows[i].position for i in tracer.measured)
    return Trace(
        Form(values, tuple(node.id for node in returned), trained),
        structure,
        measured,
        trainables,
        tape.origins,
    )


def _results(tracer: Recorder, returned: Any, grad: bool) -> tuple[list[Node], Structure]:
    """The nodes that were returned, with the loss first."""
    if isinstance(returned, list) and not any(map(is_container, returned)):
        returned = tuple(returned)
    structure = flatten(returned, leaves := list[Any]())
    nodes = [x for x in leaves if x is not None]
    loss = loss_of(returned) if grad else next(iter(nodes), None)
    if not all(isinstance(x, Node) for x in (loss, *nodes)):
        found = ", ".join("Node" if isinstance(x, Node) else type(x).__name__ for x in leaves) or "nothing"
        raise TypeError(
            f"compile: the function must return a node, or tuples, lists and dicts of nodes; got {found}"
        )
    order = sorted(range(len(leaves)), key=lambda k: (leaves[k] is None, leaves[k] is not loss))
    structure = _renumbered(structure, {k: min(place, len(nodes)) for place, k in enumerate(order)})
    nodes = [leaves[k] for k in order[: len(nodes)]]
    for node in nodes:
        tracer.check(node, "compile")
    if grad and (spec_of(nodes[0]).size != 1 or nodes[0].dtype.kind != "f"):
        raise ValueError(
            f"compile: the first result is the loss and must be one float, got {spec_of(nodes[0])}. "
            "Reduce it, or pass grad=False"
        )
    # A Param is pinned only while the schedule runs, and results are read after that.
    return [clone(node) if node.id in tracer.tape.params else node for node in nodes], structure


def _renumbered(structure: Structure, numbers: dict[int, int]) -> Structure:
    if isinstance(structure, int):
        return numbers[structure]
    return structure._replace(children=tuple(_renumbered(child, numbers) for child in structure.children))
