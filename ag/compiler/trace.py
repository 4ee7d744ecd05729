"""Calls a function on nodes that have no values, and gives what it recorded as an IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ag.compiler.ir import IR, RANDOM_KEY, Argument, Computed, Value
from ag.core import dependencies
from ag.core.graph import Graph
from ag.core.nested import Structure, leaves_of
from ag.core.node import Node
from ag.core.parameter import Parameter
from ag.core.recorder import Precision, Recorder, number_as_array
from ag.ops.copies import detach
from ag.runtime import layout
from ag.runtime.anomalies import Origin
from ag.runtime.arrays import as_array
from ag.runtime.host import HostCall, Pending
from ag.runtime.spec import FLOAT64, INT64, Shape, Spec, spec
from ag.runtime.tape import Tape
from ag.runtime.trainable import Trainable
from ag.symbolic.captures import fix_captured
from ag.symbolic.numbers import current, is_symbolic
from ag.symbolic.scope import Scope


class Trace(NamedTuple):
    ir: IR
    structure: Structure  # How the function returned the results. An index past them stands for None.
    draws: tuple[int, ...]  # The constants that number its random draws.
    trainables: frozenset[Trainable]  # All that it used, trained or not.
    origins: dict[int, Origin]  # Only under `detect_anomaly`.


class Symbols(NamedTuple):
    """What a symbolic trace needs."""

    scope: Scope
    shapes: Sequence[Shape]  # Of the arguments.
    plain: Trace  # The same call with plain sizes.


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

    def __init__(
        self, graph: Graph, name: str, training: bool, precision: Precision, value_of: Callable[[int], Any]
    ) -> None:
        super().__init__(graph, training, keeps=True, lazy=True, seed=0, precision=precision)
        # A nested recorder reports its Params and draws to the trace around it. This one is itself that trace.
        self.nested = False
        self.name, self._value_of = name, value_of
        self.arguments: dict[int, Argument] = {}  # By their rows.
        self.sources: dict[int, Computed] = {}  # Of the constants that depend on symbolic sizes.
        self.draws: list[int] = []

    def argument(self, position: int, like: Any) -> Node:
        """`like` is an array, a node, or a Python float, which gets a row for each width."""
        if type(like) is float:
            i = self.constant(np.zeros((), np.float32), 0.0).id
            self.arguments[self.tape.numbers[i]] = Argument(position)
        else:
            i = self.placeholder(like.shape, like.dtype)
        self.arguments[i] = Argument(position)
        return self.node(i)

    def compute(self, stop: int) -> None:
        """A NumPy operator needs true operands to show the shape of its result."""
        if not self._computed:
            for i, (position,) in self.arguments.items():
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


class SymbolicTracer(Tracer):
    """A tracer whose arguments have symbolic sizes. It never computes."""

    def __init__(
        self, graph: Graph, name: str, training: bool, precision: Precision, symbols: Symbols
    ) -> None:
        super().__init__(graph, name, training, precision, _no_value)
        self._symbols = symbols

    def argument(self, position: int, like: Any) -> Node:
        sized = like if type(like) is float else spec(self._symbols.shapes[position], like.dtype)
        return super().argument(position, sized)

    def computed(self, shape: Shape, function: Callable[..., np.ndarray], *arguments: Any) -> Node:
        source = Computed(function, arguments)
        array = source.at(tuple(self._symbols.scope.values))
        if not any(map(is_symbolic, leaves_of(arguments))):
            return self.constant(array)
        self.sources[i := self.placeholder(shape, array.dtype)] = source
        return self.node(i)

    def number(self, number: Any, dtype: np.dtype) -> Node:
        if is_symbolic(number := current(number)):
            return self.computed((), number_as_array, number, dtype)
        return super().number(number, dtype)

    def result_of(self, call: HostCall, inputs: Sequence[Node], compute: Callable[..., np.ndarray]) -> Spec:
        """It is as in the plain trace, so long as all the sizes that the call can see stay the same."""
        fix_captured(self._symbols.scope, (call, [node.shape for node in inputs]))
        plans = [value.plan for value in self._symbols.plain.ir.values if value.plan.kind == layout.HOST]
        return plans[len(self.tape.hosts)].spec


def _no_value(position: int) -> NoReturn:
    raise RuntimeError("a symbolic trace has no values")


class TracedGraph(Graph):
    backward = forward = replace_value = clear = _refuse

    def __init__(
        self,
        name: str,
        training: bool,
        precision: Precision,
        value_of: Callable[[int], Any],
        symbols: Symbols | None,
    ) -> None:
        self._recorder = (
            SymbolicTracer(self, name, training, precision, symbols)
            if symbols
            else Tracer(self, name, training, precision, value_of)
        )

    def constant(self, value: Any) -> Node:
        if isinstance(value, Parameter):
            return detach(self.wrap(value))
        if not is_symbolic(value := current(value)):
            return super().constant(value)
        recorder = self._recorder
        node = recorder.computed((), as_array, value)
        if isinstance(value, float):  # As `Recorder.constant` does.
            recorder.tape.numbers[node.id] = recorder.number(value, FLOAT64).id
        return node


def trace(
    name: str,
    function: Callable[[Tracer, list[Any]], tuple[list[Node], Structure]],
    arguments: Sequence[Any],
    value_of: Callable[[int], Any],
    training: bool,
    precision: Precision,
    symbols: Symbols | None = None,
) -> Trace:
    """`function` gets a node for each of the `arguments` that is not None, and gives its results.

    Only their shapes and types count: see `Tracer.argument`. `value_of` gives the value at a position, if needed.
    """
    graph = TracedGraph(name, training, precision, value_of, symbols)
    tracer: Any = graph._recorder
    nodes = [None if x is None else tracer.argument(k, x) for k, x in enumerate(arguments)]
    results, structure = function(tracer, nodes)
    # Nodes that the function has kept now count as cleared.
    tape, tracer.tape = tracer.tape, Tape()

    sources: dict[int, Any] = {
        **tape.params,
        **tape.hosts,
        **tape.lookups,
        **tracer.arguments,
        **tracer.sources,
    }
    if tracer.key_row is not None:
        sources[tracer.key_row] = RANDOM_KEY
    values = tuple(
        Value(plan, inputs, sources.get(i, None if inputs else tape.buffers[i]))
        for i, (plan, inputs) in enumerate(zip(tape.plans, tape.all_operands(), strict=True))
    )
    trainables = frozenset(tape.trainables())
    dependencies.uses(trainables)
    ir = IR(values, tuple(node.id for node in results), frozenset())
    return Trace(ir, structure, tuple(tracer.draws), trainables, tape.origins)
