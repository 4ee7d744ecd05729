"""The computation graph."""

import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.core import dependencies, dot
from ag.core.node import Node
from ag.core.parameter import Parameter, chosen
from ag.core.recorder import Precision, Recorder, check_precision
from ag.core.seeds import check_seed
from ag.runtime import layout
from ag.runtime.arrays import as_array
from ag.runtime.spec import FLOAT32, INT64


class Graph:
    """Records operators, computes them and takes gradients. One thread at a time may use it.

    Args:
        training: False turns dropout off, uses running statistics and creates no table rows.
        grad: False keeps nothing for backward: a value is freed with the last reference to its node.
        lazy: True only records, until `forward()`, `backward()` or a read of a node's `value`.
        batch: True makes a lazy graph that runs like operators together, such as one layer's product for many
            examples. The results equal those of any other graph to rounding.
        seed: Fixes random draws, such as dropout's masks.
        precision: "bfloat16" lets products, attention and convolutions round their float32 operands to that, on a
            processor that has the instructions. Sums, nodes and gradients stay float32.
    """

    def __init__(
        self,
        *,
        training: bool = True,
        grad: bool = True,
        lazy: bool = False,
        batch: bool = False,
        seed: int | None = None,
        precision: Precision = "float32",
    ) -> None:
        seed = None if seed is None else check_seed(seed)
        if precision != "float32":  # A graph for each example would feel the call.
            check_precision(precision)
        self._recorder = Recorder(
            self, bool(training), bool(grad), bool(lazy or batch), seed, precision, bool(batch)
        )

    @property
    def training(self) -> bool:
        """Whether dropout and batch norm train, and unknown keys get rows."""
        return self._recorder.training

    @property
    def time_step(self) -> int:
        """The time step that new nodes get. It starts at 0."""
        return len(self._recorder.step_starts) - 1

    def constant(self, value: npt.ArrayLike) -> Node:
        """A leaf without a gradient, holding a copy of numbers, booleans or strings.

        Lists of Python floats become float32. So does a single one, until it meets a float64 operand.
        """
        if type(value) is int and -(2**63) <= value < 2**63:  # A graph for each example has one for each key.
            return self._recorder.integer(value)
        if isinstance(value, Parameter):
            dependencies.depend_on(value)
            value = value._cell.read()
        elif isinstance(value, Node):
            value = value.value
        return self._recorder.constant(as_array(value), value if type(value) is float else None)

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
        return self._recorder.variable(array)

    def wrap(self, param: Parameter) -> Node:
        """The node of a Param. It keeps the value that the Param has when the node is computed.

        All uses share one node until `backward`, after which the next use reads the Param again.
        """
        if not isinstance(param, Parameter):
            raise TypeError(
                f"wrap: expected a Param, got {type(param).__name__}; use g.constant or g.variable"
            )
        return self._recorder.wrap(param)

    def next_time_step(self) -> int:
        """Starts the next time step and returns its number."""
        self._recorder.step_starts.append(len(self._recorder.tape.plans))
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
        recorder = self._recorder
        if recorder.keeps:
            recorder.outdate(recorder.step_starts[start])
        elif not recorder.lazy:
            raise RuntimeError("forward: a graph with grad=False keeps nothing that it could compute again")
        recorder.compute(recorder.step_starts[stop] if stop <= self.time_step else len(recorder.tape.plans))

    def replace_value(self, leaf: Node, value: npt.ArrayLike) -> None:
        """Gives a constant or a variable a new value of the same shape, and clears its gradient.

        The graph is computed again from the leaf's time step on, by `forward` or when it is next read.
        """
        self._recorder.check(leaf, "replace_value")
        self._check_idle("replace_value")
        tape, i = self._recorder.tape, leaf.id
        if not self._recorder.keeps:
            raise RuntimeError(
                "replace_value: a graph with grad=False keeps nothing that it could compute again"
            )
        if tape.plans[i].kind not in (layout.CONSTANT, layout.VARIABLE):
            raise ValueError(
                f"replace_value: expected a constant or a variable, got a node of {tape.plans[i].name}"
            )
        for row in (i, tape.numbers[i]) if i in tape.numbers else (i,):
            spec = tape.plans[row].spec
            array = as_array(value, spec.dtype if spec.dtype.kind == "f" else FLOAT32)
            if array.shape != spec.shape:
                raise ValueError(f"replace_value: the leaf has shape {spec.shape}, the value {array.shape}")
            same_kind = np.can_cast(array.dtype, spec.dtype, "same_kind")
            if not same_kind or array.dtype.hasobject != spec.dtype.hasobject:
                raise TypeError(f"replace_value: the leaf holds {spec.dtype}, the value {array.dtype}")
            tape.set_leaf(row, np.array(array, spec.dtype, order="C"))
        self._recorder.totals.pop(i, None)
        self._recorder.outdate(self._recorder.step_starts[self._recorder.step_of(i)])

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
        recorder = self._recorder
        recorder.check(node, "backward")
        self._check_idle("backward")
        if not recorder.keeps:
            raise RuntimeError("backward: this graph was made with grad=False, and keeps nothing for it")
        seed = _output_grad(node, output_grad)
        if truncate is not None and operator.index(truncate) < 1:
            raise ValueError(f"backward: truncate must be at least 1, got {truncate}")
        first_step = 0 if truncate is None else max(recorder.step_of(node.id) + 1 - truncate, 0)
        recorder.backward(node._id, seed, recorder.step_starts[first_step], chosen(params))

    def clear(self) -> None:
        """Drops all nodes and returns to time step 0. Random draws go on with new values."""
        self._check_idle("clear")
        self._recorder.clear()

    def nodes(self) -> list[Node]:
        """All nodes, in the order in which they were recorded."""
        return self._recorder.nodes()

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with names, shapes, and a colour for each time step."""
        return dot.source(self._recorder.tape, self._recorder.step_of)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return dot.for_notebook(self._recorder.tape, self._recorder.step_of)

    def __repr__(self) -> str:
        modes = f"training={self._recorder.training}, grad={self._recorder.keeps}, lazy={self._recorder.lazy}"
        if self._recorder.batch:
            modes += ", batch=True"
        if self._recorder.precision != "float32":
            modes += f", precision={self._recorder.precision!r}"
        return f"<Graph of {len(self._recorder.tape.plans)} nodes at time step {self.time_step}: {modes}>"

    def _check_idle(self, name: str) -> None:
        if self._recorder.tape.in_host:
            raise RuntimeError(
                f"{name}: the graph is in the middle of running the NumPy operator that asks for this"
            )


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
