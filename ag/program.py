"""A recorded table with its buffers and its whole schedule, ready to be replayed."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

import ag
from ag import recording
from ag.graph import Graph
from ag.host import Pending
from ag.native import executor, layout, reads
from ag.native.critical import critical
from ag.node import Node
from ag.parameter import Keeper, Parameter, StructureGuard, Trainable
from ag.spec import STRING, Shape
from ag.tape import Tape


class _Argument(Node):
    __slots__ = ()

    @property
    def shape(self) -> Shape:
        self._graph.measured.add(self._id)  # type: ignore[attr-defined]
        return self._spec.shape


class _Recording(Graph):
    """The graph that a compiled function sees. It refuses what a replay could not repeat."""

    def __init__(self, training: bool) -> None:
        super().__init__(training=training, lazy=True, seed=0)
        self._nested = False  # Its own Params and draws are read at each replay.
        self.measured: set[int] = set()  # Arguments whose shape the function has looked at.

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{recording.REPLAYED} a node's value or gradient, branch on it, or run the graph itself. "
            "Use ag.where to choose, return the node, or use an ag.Graph"
        )

    _value = _grad = backward = forward = replace_value = clear = _refuse

    def constant(self, value: Any) -> Node:
        return ag.detach(self.wrap(value)) if isinstance(value, Parameter) else super().constant(value)

    def _apply(self, pending: Pending) -> None:
        pass  # Rows are computed here only to learn a shape. The replay has the effects.


class Program:
    """One function on arguments of fixed shapes. One thread at a time runs it."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        training: bool,
        grad: bool,
        chosen: frozenset[Trainable] | None,
        dependencies: recording.Dependencies,
    ) -> None:
        graph = _Recording(training)
        nodes = [None if x is None else graph._node(graph.constant(x)._id, _Argument) for x in arguments]
        with reads.listening(dependencies):
            outputs = self._outputs(graph, function(*nodes), grad)
        # Nodes that the function has kept now count as cleared, and cannot reach the program's buffers.
        tape, graph._tape = graph._tape, Tape()
        self.tape = tape
        self._results = [node._id for node in outputs]
        self._key = tape.buffers[graph._shared["key"]] if "key" in graph._shared else None
        self._arguments = [(k, node._id) for k, node in enumerate(nodes) if node is not None]

        uses = self._uses()
        # These arguments are read by Python alone, and may have any length.
        self.ragged = frozenset(
            k
            for k, i in self._arguments
            if tape.plans[i].spec.ndim == 1
            and i not in graph.measured
            and i not in self._results
            and all(row in tape.hosts and place in tape.hosts[row].ragged for row, place in uses[i])
        )
        self._lent = [
            (k, i) for k, i in self._arguments if k in self.ragged or tape.plans[i].spec.dtype == STRING
        ]
        self._offsets, self._value_bytes = self._lay_out(uses, reuse=not grad)

        self.read_guards = list(dependencies.reads.values())
        self.structure_guards: list[StructureGuard] = []  # The workspace sets them: programs share some.
        self.trainables = tape.trainables()
        self._generation = Trainable._generation
        self._trained = {trainable: trainable.requires_grad for trainable in self.trainables}
        # A table can be frozen through `storage`, which does not start a new generation.
        self._tables = [trainable for trainable in self.trainables if not isinstance(trainable, Parameter)]
        self._find_keepers()
        self._backward = tape.plan_backward(self._results[0], 0, chosen, reuse=True) if grad else None
        self.nbytes = self._value_bytes + (self._backward.nbytes if self._backward else 0)
        self._schedule_all()

    def _outputs(self, graph: Graph, returned: Any, grad: bool) -> list[Node]:
        self._single = isinstance(returned, Node)
        nodes = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not nodes or not all(isinstance(node, Node) for node in nodes):
            found = ", ".join(type(node).__name__ for node in nodes) or "nothing"
            raise TypeError(f"compile: the function must return a node or a tuple of nodes, got {found}")
        for node in nodes:
            graph._check(node, "compile")
        if grad and (nodes[0]._spec.size != 1 or nodes[0].dtype.kind != "f"):
            raise ValueError(
                f"compile: the first result is the loss and must be one float, got {nodes[0]._spec}. "
                "Reduce it, or pass grad=False"
            )
        # A Param is pinned only while the schedule runs, and results are read after that.
        return [ag.clone(node) if node._id in graph._tape.params else node for node in nodes]

    def _uses(self) -> dict[int, list[tuple[int, int]]]:
        uses = defaultdict(list)
        for i in range(len(self.tape.plans)):
            for place, j in enumerate(self.tape.operands(i)):
                uses[j].append((i, place))
        return uses

    def _lay_out(self, uses: dict[int, list[tuple[int, int]]], reuse: bool) -> tuple[dict[int, int], int]:
        """Where each value lies. Without a backward pass, a buffer is reused after its last reader."""
        plans, offsets, size = self.tape.plans, {}, 0
        copied = {i for _, i in self._arguments} - {i for _, i in self._lent}
        spare: dict[int, list[int]] = defaultdict(list)  # Offsets by size.
        ending: dict[int, list[int]] = defaultdict(list)  # Rows by their last reader.
        for i, plan in enumerate(plans):
            if i in copied or plan.kind in (layout.KERNEL, layout.HOST, layout.LOOKUP):
                room = layout.padded(plan.room)
                if spare[room]:
                    offsets[i] = spare[room].pop()
                else:
                    offsets[i], size = size, size + room
                if reuse and i not in self._results and i not in copied:
                    ending[uses[i][-1][0] if uses[i] else i].append(i)
            for j in ending.pop(i, ()):
                spare[layout.padded(plans[j].room)].append(offsets[j])
        return offsets, size

    def _schedule_all(self) -> None:
        tape, passes = self.tape, self._backward
        computed = [i for i in self._offsets if tape.plans[i].kind != layout.CONSTANT]
        parts = [
            [(executor.kernel("pin"), i) for i in tape.params]
            + [(tape.plans[i].forward, i) for i in computed],
            passes.schedule if passes else [],
            [(executor.kernel("unpin"), i) for i in tape.params],
            tape.deliveries(passes) if passes else [],
        ]
        self.schedule = np.concatenate([np.array(part, np.int64).reshape(-1, 2) for part in parts])
        self.turn, self._unpinning, self._delivery, self._end = np.cumsum(
            [len(part) for part in parts]
        ).tolist()
        self._lookups = passes.lookups if passes else frozenset()

    def place(self, memory: np.ndarray) -> None:
        """Gives the program `nbytes` to work in. Nothing there has to last from one run to the next."""
        tape, base = self.tape, layout.address(memory)
        for i in tape.params:
            tape.place(i, None, 0)
        for i, offset in self._offsets.items():
            plan = tape.plans[i]
            buffer = memory[offset : offset + plan.room]
            if plan.kind == layout.CONSTANT:
                buffer = buffer.view(plan.spec.dtype).reshape(plan.spec.shape)
            tape.place(i, buffer, base + offset)
        self._inputs = [(k, tape.buffers[i]) for k, i in self._arguments if i in self._offsets]
        self._inputs += [(k, tape.buffers[i + 1]) for k, i in self._arguments if i in tape.numbers]
        self._seed = None
        if self._backward and self._backward.nbytes:
            tape.place_gradients(self._backward, memory[self._value_bytes :])
            self._seed = tape.gradient(self._results[0])
        self._views = [None if i in dict(self._lent).values() else tape.value(i) for i in self._results]

    def holds(self) -> bool:
        """Whether its modules have the same parts, and nothing was frozen or unfrozen since it was recorded."""
        for guard in self.structure_guards:
            if not guard.holds():
                return False
        generation = Trainable._generation
        for trainable in self._tables if generation == self._generation else self._trained:
            if trainable.requires_grad != self._trained[trainable]:
                return False
        if generation != self._generation:
            self._find_keepers()
            self._generation = generation
        return True

    def _find_keepers(self) -> None:
        """Every thread holds stores in the same order."""
        with_rows = {table._keeper() for table in self._tables}
        keepers = {keeper for trainable in self.trainables if (keeper := trainable._keeper()) is not None}
        self._keepers: list[tuple[Keeper, bool]] = [(k, k in with_rows) for k in sorted(keepers, key=id)]

    def report_dependencies(self) -> None:
        """Makes the function that is being recorded, and that calls this one, depend on all that this one does."""
        recording.require(self.holds)
        for guard in self.read_guards:
            recording.require(guard.holds)
        for trainable in self.trainables:
            recording.depend_on(trainable)
        has_python = any(host.trainable is None for host in self.tape.hosts.values())
        if has_python or self._key is not None or (self._backward and self._backward.nbytes):
            recording.never_replay()

    def run(self, arguments: Sequence[Any], key: Callable[[], int], held: Pending | None) -> Any:
        """Forward and backward. `key` gives the key of the random draws.

        What would change shared state goes into `held`, if given, and must be delivered before the next run.
        """
        if self._keepers and (readers := [pair for pair in self._keepers if pair[0].readonly]):
            with critical, contextlib.ExitStack() as stack:
                for keeper, for_rows in readers:
                    stack.enter_context(keeper.hold(for_rows))
                return self._run(arguments, key, held)
        return self._run(arguments, key, held)

    def _run(self, arguments: Sequence[Any], key: Callable[[], int], held: Pending | None) -> Any:
        tape = self.tape
        # Even an array that could be read in place is copied: another thread might change a checked index.
        for k, buffer in self._inputs:
            buffer[...] = arguments[k]
        for k, i in self._lent:
            tape.buffers[i] = np.array(arguments[k])
        if self._key is not None:
            self._key[...] = key()
        if self._seed is not None:
            self._seed.fill(1)
        pending = Pending() if held is None else held
        # One native call is whole whatever interrupts it. With Python between the parts, delivery comes apart.
        at_once = held is None and not tape.hosts
        try:
            tape.run(
                self.schedule, 0, self._end if at_once else self._delivery, self.turn, self._lookups, pending
            )
        except BaseException:
            tape.run(self.schedule, self._unpinning, self._delivery, self.turn, self._lookups, pending)
            raise
        finally:
            tape.saved.clear()
        if not at_once:
            if self._end > self._delivery:
                pending.gradients.append(self._deliver)
            if held is None and (pending.gradients or pending.effects):
                pending.apply()
        if self._single and self._views[0] is not None:
            return self._views[0].copy()
        results = tuple(
            (tape.value(i) if view is None else view).copy()
            for i, view in zip(self._results, self._views, strict=True)
        )
        return results[0] if self._single else results

    def _deliver(self) -> None:
        self.tape.run(self.schedule, self._delivery, self._end, self.turn, self._lookups, Pending())
