"""The computation graph."""

import bisect
import functools
import operator
import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

import ag
from ag import callers, cuts, dot, recording
from ag.host import HostCall, Pending
from ag.native import layout, reads
from ag.native.cell import Pin
from ag.native.layout import ABSENT, address
from ag.node import Node, TransientNode
from ag.parameter import Parameter, chosen
from ag.plan import Plan, Result
from ag.spec import FLOAT32, FLOAT64, INT64, Shape, as_array
from ag.tape import Tape, Timer

_BYTE = np.dtype(np.uint8)


@functools.lru_cache(4096)
def _leaf_plan(kind: int, shape: Shape, dtype: np.dtype) -> Plan:
    return Plan("variable" if kind == layout.VARIABLE else "constant", kind, Result(shape, dtype))


def stream_key(seed: int, stream: int) -> int:
    """The key of one of a seed's random streams. Operators mix it further."""
    return (seed * 0x9E3779B97F4A7C15 + stream * 0xD1B54A32D192ED03 + 2**63) % 2**64 - 2**63


def check_seed(seed: int | None) -> int:
    return int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)


class Graph:
    """Records operators, computes them and takes gradients. One thread at a time may use it.

    Args:
        training: False turns dropout off, uses running statistics and creates no table rows.
        grad: False keeps nothing for backward: a value is freed with the last reference to its node.
        lazy: True only records, until `forward()`, `backward()` or a read of a node's `value`.
        seed: Fixes random draws, such as dropout's masks.
    """

    def __init__(
        self, *, training: bool = True, grad: bool = True, lazy: bool = False, seed: int | None = None
    ) -> None:
        self._training, self._keeps, self._lazy = bool(training), bool(grad), bool(lazy)
        self._seed = None if seed is None else check_seed(seed)
        self._node_type = Node if grad else TransientNode
        self._clears = 0
        self._start()

    def _start(self) -> None:
        self._tape = Tape()
        self._immediate = not self._lazy  # Whether a row is computed as it is recorded.
        self._computed = 0  # Unless it is: the rows before this one have their values.
        self._step_starts = [0]
        self._wrapped: dict[Parameter, tuple[int, weakref.ref[Node]]] = {}
        self._shared: dict[object, int] = {}  # Rows of constants that operators asked for.
        self._grads: dict[int, np.ndarray] = {}
        self._draws = 0
        self._gradient_read: cuts.GradientRead | None = None  # The first since the last backward pass.
        self._nested = reads.state.listener is not None  # Whether a function that is being compiled uses it.
        # With grad=False, rows that wait to be computed keep their own node and their operands alive.
        self._waiting: deque[tuple[Node, Sequence[Node | None]]] = deque()

    @property
    def training(self) -> bool:
        return self._training

    @property
    def time_step(self) -> int:
        """The time step that new nodes get. It starts at 0."""
        return len(self._step_starts) - 1

    def constant(self, value: npt.ArrayLike) -> Node:
        """A leaf without a gradient, holding a copy of numbers, booleans or strings.

        Lists of Python floats become float32. So does a single one, until it meets a float64 operand.
        """
        if isinstance(value, Parameter):
            recording.depend_on(value)
            value = value._cell.read()
        elif isinstance(value, Node):
            value = value.value
        node = self._constant(as_array(value))
        if type(value) is float:
            self._tape.numbers.add(node._id)
            self._leaf(layout.CONSTANT, np.array(value))
        return node

    def variable(self, value: npt.ArrayLike) -> Node:
        """A leaf whose `grad` sums the gradients of all backward passes. Python numbers become float32."""
        if isinstance(value, Parameter):
            raise TypeError("variable: to use a Param in a graph, call g.wrap(param)")
        array = as_array(value.value if isinstance(value, Node) else value)
        if array.dtype == INT64 and not isinstance(value, np.ndarray):
            array = array.astype(FLOAT32)
        if array.dtype.kind != "f":
            raise TypeError(
                f"variable: only floats have gradients, got {array.dtype}; use g.constant, or .astype(np.float32)"
            )
        return self._node(self._leaf(layout.VARIABLE, array), self._node_type)

    def wrap(self, param: Parameter) -> Node:
        """The node of a Param. It keeps the value that the Param has when the node is computed.

        All uses share one node until `backward`, after which the next use reads the Param again.
        """
        if not isinstance(param, Parameter):
            raise TypeError(
                f"wrap: expected a Param, got {type(param).__name__}; use g.constant or g.variable"
            )
        if known := self._wrapped.get(param):
            i, node = known[0], known[1]()
            if node is not None:
                return node
        else:
            if self._nested:
                recording.depend_on(param)
            pin = Pin(param._cell) if self._immediate else None
            i = self._tape.append(param._plan, (), pin, pin.address if pin else 0)
            self._tape.params[i] = param
            if not (self._immediate or self._lazy):
                self._compute_last()
        node = self._node(i, Node)
        self._wrapped[param] = i, weakref.ref(node)
        return node

    def next_time_step(self) -> int:
        """Starts the next time step and returns its number."""
        self._step_starts.append(len(self._tape.plans))
        return self.time_step

    def forward(self, start: int = 0, stop: int | None = None) -> None:
        """Computes the time steps from `start` up to but without `stop`, again if they have been before.

        Params that were first used in those steps are read anew. Dropout keeps its masks. No node is ever
        stale: those of later steps are computed when they are next read.
        """
        self._check_idle("forward")
        stop = self.time_step + 1 if stop is None else stop
        if not 0 <= start < stop <= self.time_step + 1:
            raise IndexError(
                f"forward: no time steps from {start} up to {stop}; the graph has 0 to {self.time_step}"
            )
        if self._keeps:
            self._outdate(self._step_starts[start])
        elif not self._lazy:
            raise RuntimeError("forward: a graph with grad=False keeps nothing that it could compute again")
        self._compute(self._step_starts[stop] if stop <= self.time_step else len(self._tape.plans))

    def replace_value(self, leaf: Node, value: npt.ArrayLike) -> None:
        """Gives a constant or a variable a new value of the same shape, and clears its gradient.

        The graph is computed again from the leaf's time step on, by `forward` or when it is next read.
        """
        self._check(leaf, "replace_value")
        self._check_idle("replace_value")
        tape, i = self._tape, leaf._id
        if not self._keeps:
            raise RuntimeError(
                "replace_value: a graph with grad=False keeps nothing that it could compute again"
            )
        if tape.plans[i].kind not in (layout.CONSTANT, layout.VARIABLE):
            raise ValueError(
                f"replace_value: expected a constant or a variable, got a node of {tape.plans[i].name}"
            )
        for row in (i, i + 1) if i in tape.numbers else (i,):
            spec = tape.plans[row].spec
            array = as_array(value, spec.dtype if spec.dtype.kind == "f" else FLOAT32)
            if array.shape != spec.shape:
                raise ValueError(f"replace_value: the leaf has shape {spec.shape}, the value {array.shape}")
            if not np.can_cast(array.dtype, spec.dtype, "same_kind") or (array.dtype == object) != (
                spec.dtype == object
            ):
                raise TypeError(f"replace_value: the leaf holds {spec.dtype}, the value {array.dtype}")
            array = np.array(array, spec.dtype, order="C")
            tape.place(row, array, address(array))
        self._grads.pop(i, None)
        self._outdate(self._step_starts[self._step_of(i)])

    def backward(
        self,
        node: Node,
        output_grad: npt.ArrayLike | None = None,
        *,
        truncate: int | None = None,
        params: Any = None,
    ) -> None:
        """Adds the gradient of `node` to every variable, Param and table row that it depends on.

        Args:
            output_grad: The gradient of `node` itself, of its shape. Needed unless it has one element.
            truncate: Goes back through this many time steps, counting the node's own. Results of earlier
                steps are treated as constants; variables and Params get gradients whenever they were made.
            params: A module or Params. No other Param or table gets a gradient.
        """
        self._check(node, "backward")
        self._check_idle("backward")
        if not self._keeps:
            raise RuntimeError("backward: this graph was made with grad=False, and keeps nothing for it")
        seed = _output_grad(node, output_grad)
        if truncate is not None and operator.index(truncate) < 1:
            raise ValueError(f"backward: truncate must be at least 1, got {truncate}")
        floor = 0 if truncate is None else self._step_starts[max(self._step_of(node._id) + 1 - truncate, 0)]
        tape = self._tape
        self._compute(len(tape.plans))
        if self._gradient_read:
            self._check_loss(node, self._gradient_read)
        planned = tape.plan_backward(node._id, floor, chosen(params), reuse=False)
        if self._nested and (planned.params or planned.lookups):
            recording.never_replay()
        self._wrapped.clear()
        if not planned.nbytes:
            return
        tape.place_gradients(planned, layout.aligned_bytes(planned.nbytes))
        tape.gradient(node._id)[...] = seed
        pending = Pending()
        if planned.lookups:
            tape.run(planned.schedule, 0, len(planned.schedule), 0, planned.lookups, pending)
            deliveries = tape.deliveries(planned)
            pending.gradients.append(
                lambda: tape.run(deliveries, 0, len(deliveries), 0, frozenset(), pending)
            )
            pending.apply()
        else:
            schedule = planned.schedule
            if planned.params:
                schedule = np.concatenate([schedule, tape.deliveries(planned)])
            tape.run(schedule, 0, len(schedule), 0, planned.lookups, pending)
        for i in planned.variables:
            total = self._grads[i] = np.asarray(tape.gradient(i) + self._grads.get(i, 0))
            total.flags.writeable = False

    def clear(self) -> None:
        """Drops all nodes and returns to time step 0. Random draws go on with new values."""
        self._check_idle("clear")
        timer = self._tape.timer
        self._tape.__init__()  # type: ignore[misc]  # Nodes that users still hold must not keep it all alive.
        self._clears += 1
        self._start()
        self._set_timer(timer)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with names, shapes, and a colour for each time step."""
        return dot.source(self._tape, self._step_of)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return dot.for_notebook(self._tape, self._step_of)

    def __repr__(self) -> str:
        modes = f"training={self._training}, grad={self._keeps}, lazy={self._lazy}"
        return f"<Graph of {len(self._tape.plans)} nodes at time step {self.time_step}: {modes}>"

    # Recording

    def _record(self, plan: Plan, inputs: Sequence[Node | None], host: "HostCall | None" = None) -> Node:
        tape = self._tape
        operands = []
        for x in inputs:
            if x is None:
                operands.append(ABSENT)
                continue
            if x._tape is not tape:
                self._check(x, plan.name)
            # A kernel may assume that the gradients of its operands lie apart.
            if plan.separates and x._id in operands and self._keeps and x._spec.dtype.kind == "f":
                x = ag.clone(x)
            operands.append(x._id)
        if self._immediate and plan.forward:
            buffer = np.empty(plan.room, _BYTE)
            i = tape.append(plan, operands, buffer, 0)
            if status := plan.run(plan.forward, id(buffer), i, tape.rows_at, tape.operands_at):
                error = tape.failure(i, status)
                tape.pop()
                raise error
            node = self._node_type()  # As in `_node`, whose call would show in the time of small operators.
            node._graph, node._tape, node._id, node._spec = self, tape, i, plan.spec
            return node
        i = tape.append(plan, operands, None, 0)
        if host is not None:
            tape.hosts[i] = host
            if self._nested and host.trainable is not None:
                recording.depend_on(host.trainable)
            elif self._nested:
                recording.never_replay()
        if not self._lazy:
            self._compute_last()
        node = self._node(i, self._node_type)
        if self._lazy and not self._keeps:
            self._waiting.append((node, inputs))
        return node

    def _node(self, i: int, node_type: type[Node]) -> Node:
        node = node_type()
        node._graph, node._tape, node._id, node._spec = self, self._tape, i, self._tape.plans[i].spec
        return node

    def _leaf(self, kind: int, array: np.ndarray) -> int:
        array = np.array(array, order="C")
        return self._tape.append(_leaf_plan(kind, array.shape, array.dtype), (), array, address(array))

    def _constant(self, array: np.ndarray) -> Node:
        return self._node(self._leaf(layout.CONSTANT, array), self._node_type)

    def _number(self, number: Any, dtype: np.dtype) -> Node:
        key = (number or repr(number), dtype)  # The number itself would confuse 0.0 with -0.0.
        if key not in self._shared:
            with np.errstate(over="ignore"):
                array = as_array(number, FLOAT64).astype(dtype) if dtype == INT64 else np.array(number, dtype)
            if not self._keeps:
                return self._constant(array)
            self._shared[key] = self._leaf(layout.CONSTANT, array)
        return self._node(self._shared[key], Node)

    def _widen(self, number: Node) -> Node:
        return self._node(number._id + 1, Node)

    def _draw(self) -> tuple[Node, Node]:
        """What a random operator makes its values of: the graph's key, and a number that no other draw has."""
        if self._nested and (self._seed is None or self._clears):
            recording.never_replay()
        if "key" not in self._shared:
            key = stream_key(check_seed(self._seed), self._clears)
            self._shared["key"] = self._leaf(layout.CONSTANT, np.array(key, INT64))
        self._draws += 1
        return self._node(self._shared["key"], Node), self._number(self._draws, INT64)

    def _check(self, node: Node, name: str) -> None:
        if not isinstance(node, Node):
            raise TypeError(f"{name}: expected a node, got {type(node).__name__}")
        if node._graph is not self:
            raise ValueError(
                f"{name}: node {node._id} belongs to another graph. Nodes of two graphs cannot be mixed; "
                "carry a value over with g.constant(node.value)"
            )
        if node._tape is not self._tape:
            raise ValueError(
                f"{name}: node {node._id} was dropped when its graph was cleared; keep its .value instead"
            )

    def _check_loss(self, loss: Node, read: cuts.GradientRead) -> None:
        tape, self._gradient_read = self._tape, None
        gradients = [gradient for i in read.nodes if (gradient := self._gradient(i)) is not None]
        numbers = ((key[0], i) for key, i in self._shared.items() if isinstance(key, tuple))
        literals = {i for number, i in numbers if type(number) in (int, str) or number == 1}
        cuts.warn_of_loss_on_gradient(tape, loss._id, read, gradients, literals)

    def _check_idle(self, name: str) -> None:
        if self._tape.in_host:
            raise RuntimeError(
                f"{name}: the graph is in the middle of running the NumPy operator that asks for this"
            )

    # Computing

    def _step_of(self, i: int) -> int:
        return bisect.bisect_right(self._step_starts, i) - 1

    def _outdate(self, row: int) -> None:
        """Leaves the rows from this one on to `_compute`."""
        computed = len(self._tape.plans) if self._immediate else self._computed
        self._immediate, self._computed = False, min(computed, row)

    def _set_timer(self, timer: Timer | None) -> None:
        self._tape.timer = timer
        self._outdate(len(self._tape.plans))

    def _compute_last(self) -> None:
        """In an eager graph. If the new row fails, the graph is as it was before."""
        last = len(self._tape.plans) - 1
        self._outdate(last)
        try:
            self._compute(last + 1)
        except BaseException:
            self._tape.pop()
            raise

    def _compute(self, stop: int) -> None:
        """Gives the rows before `stop` their values, each in a new buffer: the old one may have been handed out."""
        if self._immediate:
            return
        tape = self._tape
        while (i := self._computed) < stop:
            plan = tape.plans[i]
            if plan.kind == layout.PARAM:
                pin = Pin(tape.params[i]._cell)
                tape.place(i, pin, pin.address)
            elif plan.kind not in (layout.CONSTANT, layout.VARIABLE):
                began = time.perf_counter()
                self._compute_row(i, plan)
                if tape.timer:
                    tape.timer(plan.name, True, time.perf_counter() - began, 1)
            self._computed = i + 1
        self._immediate = not self._lazy and self._computed == len(tape.plans) and tape.timer is None

    def _compute_row(self, i: int, plan: Plan) -> None:
        tape = self._tape
        buffer = np.empty(plan.room, _BYTE)
        tape.place(i, buffer, address(buffer))
        if plan.forward:
            if status := plan.run(plan.forward, id(buffer), i, tape.rows_at, tape.operands_at):
                raise tape.failure(i, status)
        else:
            pending = Pending()
            saved = tape.call_host(i, pending)
            if self._keeps:
                tape.saved[i] = saved
            self._apply(pending)
        if self._waiting:
            self._waiting.popleft()

    def _apply(self, pending: "Pending") -> None:
        if pending.effects:
            pending.apply()

    # Reading

    def _value(self, node: Node) -> np.ndarray:
        self._check(node, "value")
        if node._id >= self._computed:  # All of it, since a layer updates its statistics after its result.
            self._compute(len(self._tape.plans))
        value = self._tape.value(node._id).view()
        value.flags.writeable = False
        return value

    def _convert(self, node: Node) -> np.ndarray:
        """The value, for NumPy code that was given the node itself."""
        value = self._value(node)
        if self._keeps:
            cuts.warn_of_conversion(self._tape, node._id)
        return value

    def _grad(self, node: Node) -> np.ndarray | None:
        self._check(node, "grad")
        if (gradient := self._gradient(node._id)) is not None:
            if self._gradient_read is None:
                self._gradient_read = cuts.GradientRead(len(self._tape.plans), callers.user_line(), set())
            self._gradient_read.nodes.add(node._id)
        return gradient

    def _gradient(self, i: int) -> np.ndarray | None:
        tape = self._tape
        if i in tape.params:
            return tape.params[i].grad
        if tape.plans[i].kind == layout.VARIABLE:
            return self._grads.get(i)
        if (gradient := tape.gradient(i)) is not None:
            gradient.flags.writeable = False
        return gradient

    def _describe(self, node: Node) -> str:
        if node._tape is not self._tape:
            return f"<Node {node._id} of a cleared graph>"
        text = f"<Node {node._id}: {dot.label(self._tape, node._id)} {node._spec}"
        if not self._immediate and node._id >= self._computed:
            return f"{text}, not computed>"
        value = np.array2string(node.value, threshold=24, precision=4)
        return text + ("\n" if node.ndim > 1 else " ") + value + ">"


def _output_grad(node: Node, output_grad: npt.ArrayLike | None) -> Any:
    if node.dtype.kind != "f":
        raise TypeError(f"backward: only floats have gradients, and the node holds {node.dtype}")
    if output_grad is None:
        if node._spec.size != 1:
            raise ValueError(
                f"backward: a node of shape {node.shape} needs output_grad, or a reduction such as .sum()"
            )
        return 1
    seed = as_array(output_grad, node.dtype)
    if seed.shape != node.shape or seed.dtype == object:
        raise ValueError(
            f"backward: the node is {node._spec}, but output_grad is {seed.dtype}{list(seed.shape)}"
        )
    return seed
