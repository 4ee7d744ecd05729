"""Records rows on a graph's tape, and makes and reads its nodes."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from ag.core import callers, cuts, dependencies, dot
from ag.core.computation import Computation
from ag.core.conversions import CAST, CLONE
from ag.core.node import Node, TransientNode
from ag.core.parameter import Parameter
from ag.core.seeds import check_seed, stream_key
from ag.kernels import formats
from ag.native import reads
from ag.native.memory import BYTE, address
from ag.runtime import anomalies, layout
from ag.runtime.arrays import as_array
from ag.runtime.cell import Pin
from ag.runtime.host import HostCall
from ag.runtime.layout import ABSENT
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import FLOAT64, INT64, Shape
from ag.runtime.tape import Block, Tape
from ag.runtime.template import FIRST_ARGUMENT_BYTE, Template
from ag.runtime.trainable import Trainable

if TYPE_CHECKING:
    from ag.core.graph import Graph

Precision = Literal["float32", "bfloat16"]


def check_precision(precision: Precision) -> Precision:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ValueError(
            f"precision must be 'float32' or 'bfloat16', got {precision!r}. For int8, call nn.quantize"
        )
    return precision


@functools.lru_cache(4096)
def _leaf_plan(kind: int, shape: Shape, dtype: np.dtype) -> Plan:
    return Plan("variable" if kind == layout.VARIABLE else "constant", kind, Result(shape, dtype))


def number_as_array(number: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return as_array(number, FLOAT64).astype(dtype) if dtype == INT64 else np.array(number, dtype)


@functools.lru_cache(256, typed=True)
def _shared_number(number: Any, text: str, dtype: np.dtype) -> tuple[Plan, tuple[()], np.ndarray, int]:
    """The arguments of `Tape.append` for a constant. Its `text` tells 0.0 from -0.0."""
    array = number_as_array(number, dtype)
    array.flags.writeable = False
    return _leaf_plan(layout.CONSTANT, (), dtype), (), array, address(array)


_INTEGER = _leaf_plan(layout.CONSTANT, (), INT64)


class Recorder(Computation):
    """What operators see of a `Graph`. It is a subclass, so that recording a small operator needs no further call."""

    is_tracer = False

    def __init__(
        self,
        graph: "Graph",
        training: bool,
        keeps: bool,
        lazy: bool,
        seed: int | None,
        precision: Precision,
        batch: bool = False,
    ) -> None:
        self._graph = weakref.ref(graph)  # Nodes keep the graph alive, and no cycle delays its end.
        self.training, self._seed, self.precision = training, seed, precision
        self._rounds = precision == "bfloat16" and formats.BFLOAT16 is not None
        self._node_type = Node if keeps else TransientNode
        self._clears = 0
        self.keeps, self.lazy, self.batch = keeps, lazy, batch
        self._start()

    def _start(self) -> None:
        Computation._start(self)
        self.key_row: int | None = None  # The constant that random draws start from.
        self.nested = reads.state.listener is not None  # Whether a function that is being compiled uses it.
        self._wrapped: dict[Parameter, tuple[int, weakref.ref[Node]]] = {}
        self._operands: dict[Parameter, Node] = {}
        # Those of `ag.function`. They name the rows of Params, so they too last until the next backward pass.
        self.bound_recordings: dict[Hashable, Any] = {}
        self._numbers: dict[tuple[Any, np.dtype], int] = {}  # Rows of numbers that operators asked for.
        self._draws = 0
        self._gradient_read: cuts.GradientRead | None = None
        self.gradient_of: dict[int, list[int]] = {}  # For each result of `ag.grad`, the row of its output.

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
        if self._rounds:
            plan = plan.in_bfloat16()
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
            tape.strings[len(tape.plans)] = list(map(tape.strings.get, operands))
        if self._immediate and plan.forward and call is None and not anomalies.blocks:
            buffer = np.empty(plan.room, BYTE)
            i = tape.append(plan, operands, buffer, 0)
            if status := plan.run(plan.forward, id(buffer), i, tape.rows_at, tape.operands_at):
                error = tape.failure(i, status)
                tape.pop()
                raise error
        else:
            i = len(tape.plans)
            try:
                tape.append(plan, operands, None, 0)
                if anomalies.blocks:
                    tape.origins[i] = callers.origin()
                if call is not None:
                    self._attach(i, call)
                if not self.lazy:
                    self._compute_from(i)
                elif not self.keeps:
                    self._waiting.append((i, inputs, ()))
            except BaseException:
                self._take_back(i)
                raise
        # As in `node`, whose call would show in the time of small operators.
        node: Any = self._node_type()
        node._graph = self._graph()
        node._recorder = self
        node._tape = tape
        node._id = i
        node._spec = plan.spec
        if not self.keeps and self.lazy:
            self._waiting.append((i, node, ()))
        return node

    def record_template(
        self, template: Template, words: np.ndarray, arguments: list[int], inputs: Sequence[Node]
    ) -> list[Node]:
        """Appends its rows, and gives the nodes of its results. `inputs` own the rows `arguments`."""
        tape = self.tape
        block = Block(np.empty(template.room, BYTE)) if self._immediate and not template.has_hosts else None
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
                elif self.batch:
                    tape.lookups[first + k] = call  # See `BatchTape.load_lookup`.
                else:
                    self._attach(first + k, call.copy())
            if block:
                self._run_template(template, first)
            elif not self.lazy:
                self._compute_from(first)
            elif not self.keeps:
                self._waiting.append((len(tape.plans) - 1, inputs, ()))
        except BaseException:
            self._take_back(first)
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
            if template.has_strings:
                for node in nodes:
                    tape.strings[node._id] = [tape.strings.get(j) for j in arguments]
            self._waiting.append((len(tape.plans) - 1, tuple(nodes), [first + k for k in template.others]))
            if not self.lazy:
                self._release(len(tape.plans))
        return nodes

    def _separate(self, rows: np.ndarray, count: int) -> None:
        """Replaces those of the first `count` that hold floats and come again by copies, as `record` would."""
        last = {i: k for k, i in enumerate(rows.tolist())}
        for k, i in enumerate(rows[:count].tolist()):
            if last[i] > k and (x := self.node(i)).dtype.kind == "f":
                rows[k] = self.record(CLONE.plan(x._spec), [x])._id

    def cast(self, x: Node, dtype: np.dtype, name: str) -> Node:
        """Converts an operand of the operator `name`."""
        if x._tape is not self.tape:
            self.check(x, name)
        return self.record(CAST.plan(x._spec, dtype=dtype), [x])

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

    def placeholder(self, shape: Shape, dtype: np.dtype) -> int:
        """A constant that has no value yet."""
        return self.tape.append(_leaf_plan(layout.CONSTANT, shape, dtype), (), None, 0)

    def constant(self, array: np.ndarray, number: float | None = None) -> Node:
        """`number` is the Python float that it was made of, whose other digits a float64 operand will want."""
        i = self.leaf(layout.CONSTANT, array)
        if self._gradient_read:
            self._gradient_read.note_constant(i, array)
        if number is not None:
            self.tape.numbers[i] = self.leaf(layout.CONSTANT, np.array(number))
        return self.node(i, self._node_type)

    def computed(self, shape: Shape, function: Callable[..., np.ndarray], *arguments: Any) -> Node:
        """The constant `function(*arguments)`. Use it where the arguments are sizes, which a tracer may leave open."""
        return self.constant(function(*arguments))

    def result_of(self, call: HostCall, inputs: Sequence[Node], compute: Callable[..., np.ndarray]) -> Any:
        """What shows the shape and type of a host call's result, where only `compute(values)` can tell."""
        self.compute(max(node.id for node in inputs) + 1)
        return compute([self.tape.value(node.id) for node in inputs])

    def integer(self, value: int) -> Node:
        return self.node(self.tape.append_integer(_INTEGER, value), self._node_type)

    def variable(self, array: np.ndarray) -> Node:
        return self.node(self.leaf(layout.VARIABLE, array), self._node_type)

    def number(self, number: Any, dtype: np.dtype) -> Node:
        text = "" if number else repr(number)
        if not self.keeps:
            return self.node(self.tape.append(*_shared_number(number, text, dtype)), self._node_type)
        if (i := self._numbers.get(key := (text or number, dtype))) is None:
            i = self._numbers[key] = self.tape.append(*_shared_number(number, text, dtype))
        return self.node(i)

    def wrap(self, param: Parameter) -> Node:
        if known := self._wrapped.get(param):
            i, node = known[0], known[1]()
            if node is not None:
                return node
        else:
            if self.nested:
                dependencies.depend_on(param)
            pin = Pin(param._cell) if self._immediate else None
            i = len(self.tape.plans)
            try:
                self.tape.append(param._plan, (), pin, pin.address if pin else 0)
                self.tape.params[i] = param
                if not (self._immediate or self.lazy):
                    self._compute_from(i)
            except BaseException:
                self._take_back(i)
                raise
        node = self.node(i)
        self._wrapped[param] = i, weakref.ref(node)
        return node

    def operand(self, param: Parameter) -> Node:
        """`wrap` for `record` alone. This node does not refer to the graph, so the graph can keep it."""
        if (node := self._operands.get(param)) is None:
            node = Node()
            node._tape, node._id, node._spec = self.tape, self.wrap(param)._id, param._plan.spec
            self._operands[param] = node
        return node

    def draw(self) -> tuple[Node, Node]:
        """What a random operator makes its values of: the graph's key, and a number that no other draw has."""
        self._draws += 1
        return self.random_key(), self.number(self._draws, INT64)

    def random_key(self) -> Node:
        if self.nested and (self._seed is None or self._clears):
            dependencies.never_replay()
        if self.key_row is None:
            key = stream_key(check_seed(self._seed), self._clears)
            self.key_row = self.leaf(layout.CONSTANT, np.array(key, INT64))
        return self.node(self.key_row)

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

    # The backward pass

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
        if planned.nbytes:
            self._run_backward(planned, root, seed)

    def _check_loss(self, root: int, read: cuts.GradientRead) -> None:
        numbers = {i for (number, _), i in self._numbers.items() if not isinstance(number, np.generic)}
        cuts.check_loss(self.tape, root, read, numbers | {*self.tape.numbers, *self.tape.numbers.values()})
        self._gradient_read = None

    # Reading

    def value(self, node: Node) -> np.ndarray:
        if node._tape is not self.tape:
            self.check(node, "value")
        if node._id >= self._computed:  # All of it, since a layer updates its statistics after its result.
            self.compute(len(self.tape.plans))
        value = self.tape.value(node._id).view()
        value.setflags(False)  # That is `write`, which as a keyword would double the time.
        return value

    def convert(self, node: Node) -> np.ndarray:
        """The value, for NumPy code that was given the node itself."""
        value = self.value(node)
        if self.keeps:
            cuts.check_conversion(self.tape, node._id)
        return value

    def grad(self, node: Node) -> np.ndarray | None:
        self.check(node, "grad")
        if (gradient := self._gradient(node._id)) is not None:
            if self._gradient_read is None:
                self._gradient_read = cuts.GradientRead(len(self.tape.plans), callers.user_line(), {}, set())
            self._gradient_read.arrays[node._id] = gradient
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
