"""Records rows on a graph's tape, computes them, and makes and reads its nodes."""

import bisect
import functools
import time
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ag.batching.tape import BatchTape
from ag.core import callers, cuts, dependencies, dot
from ag.core.conversions import CLONE
from ag.core.node import Node, TransientNode
from ag.core.seeds import check_seed, stream_key
from ag.native import reads
from ag.native.memory import address, aligned_bytes
from ag.runtime import anomalies, layout
from ag.runtime.arrays import as_array
from ag.runtime.cell import Pin
from ag.runtime.host import HostCall, Pending
from ag.runtime.layout import ABSENT
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan, Result
from ag.runtime.span import compute_in_order
from ag.runtime.spec import FLOAT64, INT64, Shape, Spec
from ag.runtime.tape import Block, Tape, Timer
from ag.runtime.template import FIRST_ARGUMENT_BYTE, Template
from ag.runtime.trainable import Dense, Trainable

if TYPE_CHECKING:
    from ag.core.graph import Graph

_BYTE = np.dtype(np.uint8)
_FEWEST_ROWS = 16  # Fewer take less time one by one than it takes to make a schedule of them.


def recorder_of(owner: "Node | Graph") -> "Recorder":
    return owner._recorder


def spec_of(node: Node) -> Spec:
    return node._spec


@functools.lru_cache(4096)
def _leaf_plan(kind: int, shape: Shape, dtype: np.dtype) -> Plan:
    return Plan("variable" if kind == layout.VARIABLE else "constant", kind, Result(shape, dtype))


_INTEGER = _leaf_plan(layout.CONSTANT, (), INT64)


class Recorder:
    """What operators see of a `Graph`. With `keeps`, values stay for a backward pass."""

    def __init__(
        self, graph: "Graph", training: bool, keeps: bool, lazy: bool, seed: int | None, batch: bool = False
    ) -> None:
        self._graph = weakref.ref(graph)  # Nodes keep the graph alive, and no cycle delays its end.
        self.training, self.keeps, self.lazy, self._seed = training, keeps, lazy, seed
        self.batch = batch
        self._node_type = Node if keeps else TransientNode
        self._clears = 0
        self._start()

    def _start(self) -> None:
        self.tape = BatchTape() if self.batch else Tape()
        self.step_starts = [0]  # The first row of each time step.
        self.key_row: int | None = None  # The constant that random draws start from.
        self.totals: dict[int, np.ndarray] = {}  # The gradients of variables.
        self.nested = reads.state.listener is not None  # Whether a function that is being compiled uses it.
        self._immediate = not self.lazy  # Whether a row is computed as it is recorded.
        self._computed = 0  # Without `_immediate`, the rows before this one have their values.
        self._wrapped: dict[Dense, tuple[int, weakref.ref[Node]]] = {}
        self._operands: dict[Dense, Node] = {}
        # Those of `ag.function`. They name the rows of Params, so they too last until the next backward pass.
        self.bound_recordings: dict[Hashable, Any] = {}
        self._numbers: dict[tuple[Any, np.dtype], int] = {}  # Rows of numbers that operators asked for.
        self._draws = 0
        self._gradient_read: cuts.GradientRead | None = None  # The first since the last backward pass.
        # Without `keeps`, rows that wait to be computed keep their own node and their operands alive.
        # Each entry has the last of some rows, those nodes, and the rows among them that have no node.
        self._waiting: deque[tuple[int, object, Sequence[int]]] = deque()

    def clear(self) -> None:
        timer = self.tape.timer
        self.tape.__init__()  # type: ignore[misc]  # Nodes that users still hold must not keep it all alive.
        self._clears += 1
        self._start()
        self.set_timer(timer)

    # Recording

    def record(
        self, plan: Plan, inputs: Sequence[Node | None], call: HostCall | Lookup | None = None
    ) -> Node:
        tape = self.tape
        operands = []
        for x in inputs:
            if x is None:
                operands.append(ABSENT)
                continue
            if x._tape is not tape:
                self.check(x, plan.name)
            # A kernel may assume that the gradients of its operands lie apart.
            if plan.separates and x._id in operands and self.keeps and x._spec.dtype.kind == "f":
                x = self.record(CLONE.plan(x._spec), [x])
            operands.append(x._id)
        if not self.keeps and plan.spec.dtype.hasobject:  # It points into text that its operands' nodes own.
            tape.strings[len(tape.plans)] = [tape.strings.get(j) for j in operands]
        if self._immediate and plan.forward and call is None and not anomalies.blocks:
            buffer = np.empty(plan.room, _BYTE)
            i = tape.append(plan, operands, buffer, 0)
            if status := plan.run(plan.forward, id(buffer), i, tape.rows_at, tape.operands_at):
                error = tape.failure(i, status)
                tape.pop()
                raise error
        else:
            i = tape.append(plan, operands, None, 0)
            if anomalies.blocks:
                tape.origins[i] = callers.origin()
            if call is not None:
                self._attach(i, call)
            if not self.lazy:
                self._compute_last()
        # As in `node`, whose call would show in the time of small operators.
        node: Any = self._node_type()
        node._graph = self._graph()
        node._recorder = self
        node._tape = tape
        node._id = i
        node._spec = plan.spec
        if not self.keeps and self.lazy:
            self._waiting.append((i, (node, inputs), ()))
        return node

    def record_template(
        self, template: Template, words: np.ndarray, arguments: list[int], inputs: Sequence[Node]
    ) -> list[Node]:
        """Appends its rows, and gives the nodes of its results. `inputs` own the rows `arguments`."""
        tape = self.tape
        block = Block(np.empty(template.room, _BYTE)) if self._immediate and not template.has_hosts else None
        first = len(tape.plans)
        try:
            template.pack_arguments(words, FIRST_ARGUMENT_BYTE, *arguments)
            if not tape.extend(template, words, block, self.keeps):
                self._separate(template.outside_rows(words), len(arguments))
                first = len(tape.plans)
                block = block if self._immediate else None
                tape.extend(template, words, block, False)
            for k, call in template.calls:
                if not isinstance(call, Lookup):
                    self._attach(first + k, call)
                elif self.batch and not self.nested:
                    tape.lookups[first + k] = call  # See `BatchTape.load_lookup`.
                else:
                    self._attach(first + k, call.copy())
            if block:
                self._run_template(template, first)
            elif not self.lazy:
                self.outdate(first)
                self.compute(len(tape.plans))
        except BaseException:
            while len(tape.plans) > first:
                tape.pop()
            self._computed = min(self._computed, len(tape.plans))
            raise
        nodes, graph = [], self._graph()
        for k, spec in template.results:  # As in `record`.
            node: Any = self._node_type()
            node._graph = graph
            node._recorder = self
            node._tape = tape
            node._id = first + k
            node._spec = spec
            nodes.append(node)
        if not self.keeps:
            for node in nodes if template.has_strings else ():
                tape.strings[node._id] = [tape.strings.get(j) for j in arguments]
            self._waiting.append(
                (len(tape.plans) - 1, (*nodes, *inputs), [first + k for k in template.others])
            )
            if not self.lazy:
                self._release(len(tape.plans))
        return nodes

    def _separate(self, rows: np.ndarray, count: int) -> None:
        """Replaces those of the first `count` that hold floats and come again by copies, as `record` would."""
        for k, i in enumerate(rows[:count].tolist()):
            if i in rows[k + 1 :] and (x := self.node(i)).dtype.kind == "f":
                rows[k] = self.record(CLONE.plan(x._spec), [x])._id

    def _run_template(self, template: Template, first: int) -> None:
        lookups = [self.tape.lookups[first + k] for k, _ in template.calls]
        for lookup in lookups:
            lookup.load()
        schedule = template.schedule(first)
        self.tape.run(schedule, 0, len(schedule), len(schedule), Pending())
        for lookup in () if self.keeps else lookups:
            lookup.release()

    def _attach(self, i: int, call: HostCall | Lookup) -> None:
        self.tape.attach(i, call)
        if self.nested and isinstance(call, Lookup):
            dependencies.depend_on(call.trainable)
        elif self.nested:
            dependencies.never_replay()

    def node(self, i: int, node_type: type[Node] = Node) -> Node:
        node: Any = node_type()
        node._graph, node._recorder, node._tape = self._graph(), self, self.tape
        node._id, node._spec = i, self.tape.plans[i].spec
        return node

    def leaf(self, kind: int, array: np.ndarray) -> int:
        array = np.array(array, order="C")
        i = self.tape.append(_leaf_plan(kind, array.shape, array.dtype), (), array, address(array))
        if array.dtype.hasobject:
            self.tape.set_leaf(i, array)
        return i

    def constant(self, array: np.ndarray, number: float | None = None) -> Node:
        """`number` is the Python float that it was made of, whose other digits a float64 operand will want."""
        i = self.leaf(layout.CONSTANT, array)
        if number is not None:
            self.tape.numbers[i] = self.leaf(layout.CONSTANT, np.array(number))
        return self.node(i, self._node_type)

    def integer(self, value: int) -> Node:
        return self.node(self.tape.append_integer(_INTEGER, value), self._node_type)

    def variable(self, array: np.ndarray) -> Node:
        return self.node(self.leaf(layout.VARIABLE, array), self._node_type)

    def number(self, number: Any, dtype: np.dtype) -> Node:
        key = (number or repr(number), dtype)  # The number itself would confuse 0.0 with -0.0.
        if key not in self._numbers:
            with np.errstate(over="ignore"):
                array = as_array(number, FLOAT64).astype(dtype) if dtype == INT64 else np.array(number, dtype)
            if not self.keeps:
                return self.constant(array)
            self._numbers[key] = self.leaf(layout.CONSTANT, array)
        return self.node(self._numbers[key])

    def wrap(self, param: Dense) -> Node:
        if known := self._wrapped.get(param):
            i, node = known[0], known[1]()
            if node is not None:
                return node
        else:
            if self.nested:
                dependencies.depend_on(param)
            pin = Pin(param.cell) if self._immediate else None
            i = self.tape.append(param.plan, (), pin, pin.address if pin else 0)
            self.tape.params[i] = param
            if not (self._immediate or self.lazy):
                self._compute_last()
        node = self.node(i)
        self._wrapped[param] = i, weakref.ref(node)
        return node

    def operand(self, param: Dense) -> Node:
        """`wrap` for `record` alone. This node does not refer to the graph, so the graph can keep it."""
        if (node := self._operands.get(param)) is None:
            node = Node()
            node._tape, node._id, node._spec = self.tape, self.wrap(param)._id, param.plan.spec
            self._operands[param] = node
        return node

    def draw(self) -> tuple[Node, Node]:
        """What a random operator makes its values of: the graph's key, and a number that no other draw has."""
        if self.nested and (self._seed is None or self._clears):
            dependencies.never_replay()
        if self.key_row is None:
            key = stream_key(check_seed(self._seed), self._clears)
            self.key_row = self.leaf(layout.CONSTANT, np.array(key, INT64))
        self._draws += 1
        return self.node(self.key_row), self.number(self._draws, INT64)

    def check(self, node: Node, name: str) -> None:
        if not isinstance(node, Node):
            raise TypeError(f"{name}: expected a node, got {type(node).__name__}")
        if node._recorder is not self:
            raise ValueError(
                f"{name}: node {node._id} belongs to another graph. Nodes of two graphs cannot be mixed; "
                "carry a value over with g.constant(node.value)"
            )
        if node._tape is not self.tape:
            raise ValueError(
                f"{name}: node {node._id} was dropped when its graph was cleared; keep its .value instead"
            )

    # Computing

    def step_of(self, i: int) -> int:
        return bisect.bisect_right(self.step_starts, i) - 1

    def outdate(self, row: int) -> None:
        """Leaves the rows from this one on to `compute`."""
        computed = len(self.tape.plans) if self._immediate else self._computed
        self._immediate, self._computed = False, min(computed, row)

    def set_timer(self, timer: Timer | None) -> None:
        self.tape.timer = timer
        self.outdate(len(self.tape.plans))

    def _compute_last(self) -> None:
        """In an eager graph. If the new row fails, the graph is as it was before."""
        last = len(self.tape.plans) - 1
        self.outdate(last)
        try:
            self.compute(last + 1)
        except BaseException:
            self.tape.pop()
            raise

    def compute(self, stop: int) -> None:
        """Gives the rows before `stop` their values, each in a new buffer: the old one may have been handed out."""
        if self._immediate:
            return
        tape = self.tape
        while (start := self._computed) < stop:
            end = next((i for i in range(start, stop) if i in tape.hosts), stop) if tape.hosts else stop
            if isinstance(tape, BatchTape):
                tape.forget_from(start)
            if self._has_schedule(end - start):
                self._compute_together(start, end)
            else:
                self._compute_singly(min(end + 1, stop))
        self._immediate = not self.lazy and self._computed == len(tape.plans) and tape.timer is None

    def _has_schedule(self, rows: int) -> bool:
        """A schedule holds all its values at once, which a graph without `keeps` does only in order to batch."""
        if not self.lazy or anomalies.blocks:
            return False
        return rows > 1 if self.batch else self.keeps and rows >= _FEWEST_ROWS

    def _compute_together(self, start: int, stop: int) -> None:
        tape = self.tape
        try:
            if isinstance(tape, BatchTape):
                span = tape.compute(start, stop, self.keeps)
            else:
                span = compute_in_order(tape, start, stop, self.keeps)
        except (IndexError, TypeError, ValueError) as error:
            # One by one, the first row that fails gives its own error, and those before it keep their values.
            if isinstance(tape, BatchTape):
                tape.forget_from(start)
            try:
                self._compute_singly(stop)
            except Exception as cause:
                raise cause from None
            raise error
        self._computed = stop
        if not self.keeps:
            for i in span.lookups().tolist():
                tape.lookups[i].release()
            self._release(stop)

    def _compute_singly(self, stop: int) -> None:
        tape = self.tape
        while (i := self._computed) < stop:
            plan = tape.plans[i]
            if plan.kind == layout.PARAM:
                pin = Pin(tape.params[i].cell)
                tape.place(i, pin, pin.address)
            elif plan.kind not in (layout.CONSTANT, layout.VARIABLE):
                kernel, began = plan.forward or plan.load_forward(), time.perf_counter()
                try:
                    self._compute_row(i, plan, kernel)
                except Exception as error:
                    if self.lazy:
                        error.add_note(
                            f"This is node {i}, {plan.name}, of time step {self.step_of(i)}. An eager graph would "
                            "raise this at the line that records it."
                        )
                    raise
                if tape.timer:
                    tape.timer(plan.name, True, time.perf_counter() - began, 1)
            self._computed = i + 1
            if self._waiting:
                self._release(i + 1)

    def _release(self, stop: int) -> None:
        """Without `keeps`: the rows before `stop` have been computed, and need their operands no longer."""
        while self._waiting and self._waiting[0][0] < stop:
            for i in self._waiting.popleft()[2]:
                self.tape.buffers[i] = None

    def _compute_row(self, i: int, plan: Plan, kernel: int) -> None:
        tape = self.tape
        buffer = np.empty(plan.room, _BYTE)
        tape.place(i, buffer, address(buffer))
        if kernel:
            if i in tape.lookups:
                tape.load_lookup(i)
            while status := plan.run(kernel, id(buffer), i, tape.rows_at, tape.operands_at):
                tape.repair(i, status)
            if not self.keeps and i in tape.lookups:
                tape.lookups[i].release()
        else:
            pending = Pending()
            saved = tape.call_host(i, pending)
            if self.keeps:
                tape.saved[i] = saved
            if pending.effects:
                self._apply(pending)
        if anomalies.blocks:
            anomalies.check_value(tape, i)

    def _apply(self, pending: Pending) -> None:
        pending.apply()

    def backward(self, root: int, seed: Any, floor: int, chosen: frozenset[Trainable] | None) -> None:
        """Passes the gradient `seed` back from `root` through the rows from `floor` on."""
        tape = self.tape
        self.compute(len(tape.plans))
        if self._gradient_read:
            self._check_loss(root, self._gradient_read)
        planned = tape.plan_backward(root, floor, chosen)
        if self.nested and (planned.params or planned.lookups):
            dependencies.never_replay()
        self._wrapped.clear()
        self._operands.clear()
        self.bound_recordings.clear()
        if not planned.nbytes:
            return
        tape.place_gradients(planned, aligned_bytes(planned.nbytes))
        tape.gradient(root)[...] = seed
        schedule = planned.schedule
        if planned.params or planned.lookups:  # One native call delivers them all, whatever interrupts it.
            schedule = np.concatenate([schedule, tape.deliveries(planned.params, planned.lookups)])
        tape.checks = bool(anomalies.blocks)
        tape.run(schedule, 0, len(schedule), 0, Pending())
        for i in planned.variables:
            total = self.totals[i] = np.asarray(tape.gradient(i) + self.totals.get(i, 0))
            total.flags.writeable = False

    def _check_loss(self, root: int, read: cuts.GradientRead) -> None:
        self._gradient_read = None
        gradients = [gradient for i in read.nodes if (gradient := self._gradient(i)) is not None]
        literals = {
            i for (number, _), i in self._numbers.items() if type(number) in (int, str) or number == 1
        }
        cuts.warn_of_loss_on_gradient(self.tape, root, read, gradients, literals)

    # Reading

    def value(self, node: Node) -> np.ndarray:
        self.check(node, "value")
        if node._id >= self._computed:  # All of it, since a layer updates its statistics after its result.
            self.compute(len(self.tape.plans))
        value = self.tape.value(node._id).view()
        value.flags.writeable = False
        return value

    def convert(self, node: Node) -> np.ndarray:
        """The value, for NumPy code that was given the node itself."""
        value = self.value(node)
        if self.keeps:
            cuts.warn_of_conversion(self.tape, node._id)
        return value

    def grad(self, node: Node) -> np.ndarray | None:
        self.check(node, "grad")
        if (gradient := self._gradient(node._id)) is not None:
            if self._gradient_read is None:
                self._gradient_read = cuts.GradientRead(len(self.tape.plans), callers.user_line(), set())
            self._gradient_read.nodes.add(node._id)
        return gradient

    def _gradient(self, i: int) -> np.ndarray | None:
        tape = self.tape
        if i in tape.params:
            return tape.params[i].gradient()
        if tape.plans[i].kind == layout.VARIABLE:
            return self.totals.get(i)
        if not tape.keeps_gradient(i):
            return None
        if (gradient := tape.gradient(i)) is not None:
            gradient.flags.writeable = False
        return gradient

    def inputs(self, node: Node) -> tuple[Node | None, ...]:
        self.check(node, "inputs")
        return tuple(None if j == ABSENT else self.node(j) for j in self._kept("inputs").operands(node._id))

    def nodes(self) -> list[Node]:
        return [self.node(i) for i in self._kept("nodes").visible_rows()]

    def _kept(self, name: str) -> Tape:
        if not self.keeps:
            raise RuntimeError(f"{name}: a graph with grad=False keeps only the nodes that you hold")
        return self.tape

    def describe(self, node: Node) -> str:
        if node._tape is not self.tape:
            return f"<Node {node._id} of a cleared graph>"
        text = f"<Node {node._id}: {dot.label(self.tape, node._id)} {node._spec}"
        if not self._immediate and node._id >= self._computed:
            return f"{text}, not computed>"
        value = np.array2string(node.value, threshold=24, precision=4)
        return text + ("\n" if node.ndim > 1 else " ") + value + ">"
