"""A value in a graph."""

# From Python 3.14 on, `bool` and `float` in an annotation would otherwise mean the methods of those names.
from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ag.core.parameter import Parameter
from ag.runtime.spec import Shape, Spec
from ag.runtime.tape import Tape

if TYPE_CHECKING:
    from ag.core.graph import Graph
    from ag.core.recorder import Recorder
    from ag.ops.methods import Methods
else:
    Methods = object  # `ag.ops.methods` binds them.


class Node(Methods):
    """A value in a `Graph`, made by `g.constant`, `g.variable`, `g.wrap` or an operator.

    Arrays that a node hands out are read-only, and stay as they are whatever happens to the graph.
    In the description of a method, `x` is the node.
    """

    __slots__ = ("__weakref__", "_graph", "_id", "_recorder", "_spec", "_tape")
    _graph: Graph
    _tape: Tape
    _recorder: Recorder
    _id: int
    _spec: Spec

    @property
    def graph(self) -> Graph:
        """The graph that it belongs to."""
        return self._graph

    @property
    def id(self) -> int:
        """Its number in the graph. Operands have smaller numbers than their results."""
        return self._id

    @property
    def operator(self) -> str:
        """The name of the operator that made it, or "constant", "variable" or "param"."""
        self._recorder.check(self, "operator")
        return self._tape.plans[self._id].name

    @property
    def inputs(self) -> tuple[Node | None, ...]:
        """Its operands, with None for an optional one that was left out."""
        return self._recorder.inputs(self)

    @property
    def time_step(self) -> int:
        """The graph's time step when it was made."""
        self._recorder.check(self, "time_step")
        return self._recorder.step_of(self._id)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._spec.ndim

    @property
    def dtype(self) -> np.dtype:
        """float32, float64, int64, bool, or object for strings."""
        return self._spec.dtype

    @property
    def value(self) -> np.ndarray:
        """The value. A lazy graph computes it now."""
        return self._recorder.value(self)

    @property
    def grad(self) -> np.ndarray | None:
        """The gradient, or None if it has none.

        For a variable that is the sum over all backward passes, for a Param its own gradient, and for any other
        node the gradient in the last backward pass.
        """
        return self._recorder.grad(self)

    def item(self) -> Any:
        """The value as a Python number. It must have one element."""
        if self._spec.size != 1:
            raise ValueError(f"a node of shape {self.shape} is not one number; reduce it, or read .value")
        return self.value.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._recorder.convert(self), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d node has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Node]:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> Any:
        raise TypeError("a node cannot be copied or pickled; keep its .value")

    def __repr__(self) -> str:
        return self._recorder.describe(self)


class TransientNode(Node):
    """A node of a graph with `grad=False`. Its value is freed with it."""

    __slots__ = ()

    def __del__(self) -> None:
        tape = self._tape
        if self._id < len(tape.buffers):
            tape.buffers[self._id] = None
            if tape.strings:
                tape.strings.pop(self._id, None)


Operand: TypeAlias = Node | Parameter | npt.ArrayLike
