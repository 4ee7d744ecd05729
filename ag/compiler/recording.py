"""What an `ag.function` has recorded for one kind of call, and how that is tied to a caller's graph."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ag.compiler.guards import Dependencies
from ag.compiler.trace import TracedGraph, Tracer
from ag.core import dependencies
from ag.core.graph import Graph
from ag.core.nested import Branch, flatten
from ag.core.node import Node
from ag.core.recorder import Recorder, recorder_of
from ag.native import reads
from ag.ops.shapes import reshape
from ag.runtime import layout
from ag.runtime.layout import ABSENT
from ag.runtime.plan import Plan
from ag.runtime.spec import INT64, STRING
from ag.runtime.tape import Tape
from ag.runtime.template import Template, outside_operand


class _FunctionTracer(Tracer):
    def __init__(self, graph: Graph, training: bool, name: str) -> None:
        super().__init__(graph, training)
        self.name = name
        self.arguments: dict[int, tuple[Recorder, int]] = {}  # For each such row, where its value is.
        self.drawn: list[int] = []
        self.literals: dict[int, tuple[Any, np.dtype]] = {}

    def argument(self, x: Node) -> Node:
        """A node in place of the caller's, whose value a lazy graph does not have yet."""
        caller = recorder_of(x)
        if x.id in caller.tape.numbers:
            node = self.constant(np.zeros((), x.dtype), 0.0)
        else:
            node = self.constant(np.full(x.shape, "" if x.dtype == STRING else 0, x.dtype))
        self.arguments[node.id] = caller, x.id
        return node

    def compute(self, stop: int) -> None:
        """A NumPy operator needs true operands to show the shape of its result."""
        for i, (caller, j) in self.arguments.items():
            caller.compute(j + 1)
            self.tape.set_leaf(i, np.array(caller.tape.value(j)))
            if i in self.tape.numbers:
                self.tape.set_leaf(self.tape.numbers[i], caller.tape.value(caller.tape.numbers[j]))
        super().compute(stop)

    def draw(self) -> tuple[Node, Node]:
        """Each call takes these two from the caller's graph."""
        key, number = (self.constant(np.zeros((), INT64)) for _ in range(2))
        self.drawn += key.id, number.id
        return key, number

    def number(self, number: Any, dtype: np.dtype) -> Node:
        node = super().number(number, dtype)
        self.literals[node.id] = number, dtype
        return node

    def check(self, node: Node, name: str) -> None:
        if isinstance(node, Node) and recorder_of(node) is not self:
            raise ValueError(
                f"{name}: node {node.id} comes from outside the ag.function {self.name}; pass it as an argument"
            )
        super().check(node, name)

    def refusal(self) -> str:
        return (
            f"{self.name}: an ag.function is recorded once and replayed, so it cannot read a node's value or "
            "gradient, branch on it, or run the graph itself. Use ag.where to choose, or branch outside it"
        )


class Recording:
    """The rows of one kind of call, which threads may share. Each call appends those of its `template`.

    A graph gets the other, *fixed* rows only once. They are the Params and constants. In a batched graph they also
    include what is computed from those alone, such as a transposed weight, since operators run together only if they
    share their weights.
    """

    def __init__(
        self, fn: Callable[..., Any], name: str, nodes: Sequence[Node], call: Callable[[list[Node]], Any]
    ) -> None:
        """`call` calls `fn` with other nodes in the place of `nodes`."""
        caller, needs = recorder_of(nodes[0]), Dependencies(None)
        graph = TracedGraph(lambda graph: _FunctionTracer(graph, caller.training, name))
        tracer: Any = recorder_of(graph)
        stand_ins = [tracer.argument(x) for x in nodes]
        needs.draws.begin(fn)
        with reads.listening(needs):
            self.structure = flatten(call(stand_ins), returned := list[Any]())
        needs.draws.warn(name)
        if graph.time_step:  # The caller's graph would stay where it is, and truncate at the wrong place.
            raise RuntimeError(f"{name}: an ag.function cannot start a time step; do that between its calls")
        results = _results(tracer, returned)
        tape, tracer.tape = tracer.tape, Tape()  # Nodes that the function has kept now count as cleared.

        given = [x.id for x in stand_ins]
        changing = given + [tape.numbers[i] for i in given if i in tape.numbers] + tracer.drawn
        self._split(tape, changing, results, caller.batch)
        self._literals, self.draws = tracer.literals, len(tracer.drawn) // 2
        positions = iter(range(len(results)))
        self.leaves = [None if x is None else next(positions) for x in returned]
        self.is_tuple = self.structure == Branch(tuple, (), tuple(range(len(results))))
        trainables = tape.trainables() | needs.trainables
        holders = [next(iter(trainables)).guard_holders(trainables)] if trainables else []
        self._guards = [guard.holds for guard in (*holders, *needs.structures, *needs.reads.values())]

    def _split(self, tape: Tape, changing: list[int], results: list[int], hoists: bool) -> None:
        operands, fixed = tape.all_operands(), dict[int, None]()
        for i, plan in enumerate(tape.plans):
            is_leaf = plan.kind in (layout.CONSTANT, layout.VARIABLE, layout.PARAM)
            may_move = hoists and plan.kind == layout.KERNEL and i not in results
            if i not in changing and (
                is_leaf or (may_move and all(j in fixed or j == ABSENT for j in operands[i]))
            ):
                fixed[i] = None
        numbers = {ABSENT: ABSENT} | {i: outside_operand(k) for k, i in enumerate([*changing, *fixed])}
        own = [i for i in range(len(tape.plans)) if i not in numbers]
        numbers |= {i: k for k, i in enumerate(own)}
        calls: dict[int, Any] = {numbers[i]: call for i, call in (*tape.hosts.items(), *tape.lookups.items())}
        rows = [(tape.plans[i], [numbers[j] for j in operands[i]]) for i in own]
        self.template = Template(rows, calls, len(changing), [numbers[i] for i in results])
        self._fixed: list[tuple[int, Plan, Sequence[int], Any]] = [
            (i, tape.plans[i], operands[i], tape.params.get(i) or tape.buffers[i]) for i in fixed
        ]
        self.has_moved_rows = any(plan.kind == layout.KERNEL for _, plan, _, _ in self._fixed)

    def holds(self) -> bool:
        return all(holds() for holds in self._guards)

    def record_fixed(self, recorder: Recorder) -> list[int]:
        """Gives the graph the rows that all its calls share."""
        if reads.state.listener is not None:  # The caller is being recorded too.
            dependencies.require(self.holds)
        rows = {ABSENT: ABSENT}
        for i, plan, operands, source in self._fixed:
            if plan.kind == layout.PARAM:
                rows[i] = recorder.wrap(source).id
            elif plan.kind == layout.KERNEL:
                rows[i] = recorder.tape.append(plan, [rows[j] for j in operands], None, 0)
            elif i in self._literals and recorder.keeps:
                rows[i] = recorder.number(*self._literals[i]).id
            else:
                rows[i] = recorder.leaf(plan.kind, source)
        return list(rows.values())[1:]


def _results(tracer: _FunctionTracer, returned: list[Any]) -> list[int]:
    """Each gets a computed row of its own, so that each call gives new nodes."""
    nodes, rows = [x for x in returned if x is not None], list[int]()
    if not nodes or not all(isinstance(x, Node) for x in nodes):
        found = ", ".join(type(x).__name__ for x in returned) or "nothing"
        raise TypeError(
            f"{tracer.name}: an ag.function must return a node, or tuples, lists and dicts of nodes; got {found}"
        )
    for x in nodes:
        tracer.check(x, "return")
        is_new = x.id not in rows and tracer.tape.plans[x.id].count
        rows.append(x.id if is_new else reshape(x, x.shape).id)
    return rows


class BoundRecording:
    """A recording in one graph, until that graph's next backward pass."""

    def __init__(self, recording: Recording, recorder: Recorder) -> None:
        self.recording, self.words = recording, recording.template.words(recording.record_fixed(recorder))
        # A truncated backward pass would take what was computed in an earlier time step for a constant.
        self.last_step = len(recorder.step_starts) if recording.has_moved_rows else sys.maxsize
