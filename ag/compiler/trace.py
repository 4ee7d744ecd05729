"""Calls a function on nodes that have no values, and gives what it recorded as a graph form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ag.core import dependencies
from ag.core.form import RANDOM_KEY, Argument, Form, Value
from ag.core.graph import Graph
from ag.core.nested import Structure
from ag.core.node import Node
from ag.core.parameter import Parameter
from ag.core.recorder import Recorder
from ag.ops.copies import detach
from ag.runtime import layout
from ag.runtime.anomalies import Origin
from ag.runtime.host import Pending
from ag.runtime.spec import INT64, Shape
from ag.runtime.tape import Tape
from ag.runtime.trainable import Trainable


class Trace(NamedTuple):
    form: Form
    structure: Structure  # How the function returned the results. An index past them stands for None.
    measured: frozenset[int]  # The positions of the arguments whose shapes it looked at.
    draws: tuple[int, ...]  # The constants that number its random draws.
    trainables: frozenset[Trainable]  # All that it used, trained or not.
    origins: dict[int, Origin]  # Only under `detect_anomaly`.


def _refuse(owner: Any, *args: Any, **kwargs: Any) -> NoReturn:
    tracer: Any = owner._recorder if isinstance(owner, Graph) else owner
    raise RuntimeError(
        f"{tracer.name}: {dependencies.REPLAYED} a node's value or gradient, branch on it, or run the graph itself. "
        "Use ag.where to choose, return the node, or do that outside the function"
    )


class Tracer(Recorder):
    """A recorder that computes nothing unless it must, and refuses what a replay could not repeat."""

    is_tracer = True
    value = grad = _refuse

    def __init__(self, graph: Graph, name: str, training: bool, value_of: Callable[[int], Any]) -> None:
        super().__init__(graph, training, keeps=True, lazy=True, seed=0)
        self.nested = False  # Its own Params and draws are read at each replay.
        self.name, self._value_of = name, value_of
        self.arguments: dict[int, Argument] = {}  # By their rows.
        self.measured: set[int] = set()
        self.draws: list[int] = []

    def argument(self, position: int, like: Any) -> Node:
        """`like` is an array, a node, or a Python float, which gets a row for each width."""
        if type(like) is float:
            i = self.constant(np.zeros((), np.float32), 0.0).id
            self.arguments[self.tape.numbers[i]] = Argument(position)
        else:
            i = self.placeholder(like.shape, like.dtype)
        self.arguments[i] = Argument(position)
        return self.node(i, _ArgumentNode)

    def compute(self, stop: int) -> None:
        """A NumPy operator needs true operands to show the shape of its result."""
        for i, (position,) in self.arguments.items() if not self._computed else ():
            with np.errstate(over="ignore"):
                self.tape.set_leaf(
                    i, np.array(self._value_of(position), self.tape.plans[i].spec.dtype, order="C")
                )
        super().compute(stop)

    def draw(self) -> tuple[Node, Node]:
        """Each number gets a row of its own, since an `ag.function` takes the numbers from its caller's graph."""
        self.draws.append(self.leaf(layout.CONSTANT, np.array(len(self.draws) + 1, INT64)))
        return self.random_key(), self.node(self.draws[-1])

    def check(self, node: Node, name: str) -> None:
        if isinstance(node, Node) and node._recorder is not self:
            raise ValueError(
                f"{name}: node {node.id} belongs to another graph than the one that {self.name} is recording. "
                "Pass it to the function as an argument"
            )
        super().check(node, name)

    def _apply(self, pending: Pending) -> None:
        pass  # Rows are computed here only to learn a shape. The replay has the effects.


class TracedGraph(Graph):
    backward = forward = replace_value = clear = _refuse

    def __init__(self, name: str, training: bool, value_of: Callable[[int], Any]) -> None:
        self._recorder = Tracer(self, name, training, value_of)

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
    name: str,
    function: Callable[[Tracer, list[Any]], tuple[list[Node], Structure]],
    arguments: Sequence[Any],
    value_of: Callable[[int], Any],
    training: bool,
) -> Trace:
    """`function` gets a node for each of the `arguments` that is not None, and gives its results.

    Only their shapes and types count: see `Tracer.argument`. `value_of` gives the value at a position, if needed.
    """
    graph = TracedGraph(name, training, value_of)
    tracer: Any = graph._recorder
    nodes = [None if x is None else tracer.argument(k, x) for k, x in enumerate(arguments)]
    results, structure = function(tracer, nodes)
    # Nodes that the function has kept now count as cleared.
    tape, tracer.tape = tracer.tape, Tape()

    sources: dict[int, Any] = {**tape.params, **tape.hosts, **tape.lookups, **tracer.arguments}
    if tracer.key_row is not None:
        sources[tracer.key_row] = RANDOM_KEY
    values = tuple(
        Value(plan, inputs, sources.get(i, None if inputs else tape.buffers[i]))
        for i, (plan, inputs) in enumerate(zip(tape.plans, tape.all_operands(), strict=True))
    )
    trainables = frozenset(tape.trainables())
    dependencies.uses(trainables)
    return Trace(
        Form(values, tuple(node.id for node in results), frozenset()),
        structure,
        frozenset(tracer.arguments[i].position for i in tracer.measured),
        tuple(tracer.draws),
        trainables,
        tape.origins,
    )
