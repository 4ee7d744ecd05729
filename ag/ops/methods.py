"""Python's operators, and the functions of `ag` that are also methods.

A function whose first parameter is the node is its own method, with its docstring and types. The operators import
`Node`, so it cannot inherit from these classes, and their members are copied to it at the end.
"""

# From Python 3.14 on, `bool` and `float` in an annotation would otherwise mean the methods of those names.
from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, Self, TypeVar, cast

import numpy as np

from ag.core.graph import Graph
from ag.core.node import Node, Operand
from ag.core.parameter import Parameter
from ag.ops import (
    activations,
    arithmetic,
    constructors,
    copies,
    extremes,
    functions,
    indexing,
    joins,
    logic,
    nonzero,
    prod,
    products,
    sampling,
    scatter,
    shapes,
    softmax,
    statistics,
    sums,
)
from ag.ops.constructors import Device, DType
from ag.ops.shapes import Sizes

F = TypeVar("F", bound=Callable[..., Node])


class _TakesOther(Protocol):
    def __call__(self, other: Operand) -> Node: ...


def _method_for(function: Callable[..., Node]) -> Callable[[F], F]:
    """Gives a method the name and docstring of a function whose parameters differ."""

    def describe(method: F) -> F:
        method.__name__, method.__qualname__ = function.__name__, f"Methods.{function.__name__}"
        method.__doc__ = re.sub(r"\by\b", "other", function.__doc__ or "")
        return method

    return describe


def _with_other(function: Callable[[Operand, Operand], Node]) -> _TakesOther:
    """As in PyTorch, a method calls its second operand `other`."""

    @_method_for(function)
    def method(self: Node, other: Operand) -> Node:
        return function(self, other)

    return cast(_TakesOther, method)


def _with_sizes(function: Callable[[Operand, Sizes], Node]) -> Callable[..., Node]:
    """A method takes its sizes or axes one by one, or as one sequence."""

    @_method_for(function)
    def method(self: Node, *sizes: Any) -> Node:
        return function(self, sizes[0] if len(sizes) == 1 else sizes)

    return method


def _reflected(function: Callable[[Operand, Operand], Node]) -> Callable[[Any, Operand], Node]:
    return lambda self, other: function(other, self)


def _as_own(x: Node, dtype: DType, device: Device) -> dict[str, Any]:
    return {
        "dtype": x.dtype if dtype is None else dtype,
        "device": device if isinstance(device, Graph) else x.graph,
    }


class Operators:
    """Shared by nodes and Params. A Param has no graph, so it needs a node as its partner."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array * node` come here.

    __add__, __radd__ = arithmetic.add, _reflected(arithmetic.add)
    __sub__, __rsub__ = arithmetic.sub, _reflected(arithmetic.sub)
    __mul__, __rmul__ = arithmetic.mul, _reflected(arithmetic.mul)
    __truediv__, __rtruediv__ = arithmetic.div, _reflected(arithmetic.div)
    __floordiv__, __rfloordiv__ = arithmetic.floor_divide, _reflected(arithmetic.floor_divide)
    __mod__, __rmod__ = arithmetic.remainder, _reflected(arithmetic.remainder)
    __pow__, __rpow__ = arithmetic.pow, _reflected(arithmetic.pow)
    __matmul__, __rmatmul__ = products.matmul, _reflected(products.matmul)
    __and__, __rand__ = logic.logical_and, _reflected(logic.logical_and)
    __or__, __ror__ = logic.logical_or, _reflected(logic.logical_or)
    __xor__, __rxor__ = logic.logical_xor, _reflected(logic.logical_xor)
    __lt__, __le__, __gt__, __ge__ = logic.lt, logic.le, logic.gt, logic.ge
    __neg__, __abs__, __invert__ = arithmetic.neg, arithmetic.abs, logic.logical_not
    __getitem__ = indexing.index

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "values cannot be changed in place. Make a new node with ag.where, masked_fill or ag.cat; "
            "change a Param with update or replace_value"
        )

    def size(self: Any, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self: Any) -> int:
        """The number of axes."""
        return len(self.shape)

    def numel(self: Any) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Methods(Operators):
    """What a node has and a Param has not."""

    __slots__ = ()

    def __eq__(self: Any, other: Any) -> Node:  # type: ignore[override]
        return NotImplemented if other is None else logic.eq(self, other)

    def __ne__(self: Any, other: Any) -> Node:  # type: ignore[override]
        return NotImplemented if other is None else logic.ne(self, other)

    def __array_function__(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions see the value. `np.nonzero` alone would take the method of its name for NumPy's."""
        if function is np.nonzero:
            return np.asarray(self).nonzero()
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def __hash__(self) -> int:
        return id(self)

    @property
    def T(self: Any) -> Node:
        """With all axes in reverse order."""
        return shapes.permute(self, range(len(self.shape))[::-1])

    @property
    def mT(self: Any) -> Node:
        """With the last two axes swapped."""
        return shapes.transpose(self, -2, -1)

    @property
    def device(self: Any) -> Graph:
        """Its graph, for the argument `device=` of `zeros`, `randn` and their relatives."""
        return self.graph

    def contiguous(self) -> Self:
        """Itself: every value is dense."""
        return self

    # Shapes

    reshape = _with_sizes(shapes.reshape)
    permute = _with_sizes(shapes.permute)
    expand = _with_sizes(shapes.expand)
    repeat = _with_sizes(shapes.repeat)
    flip = _with_sizes(shapes.flip)
    view = reshape
    flatten = shapes.flatten
    unflatten = shapes.unflatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    transpose = shapes.transpose
    repeat_interleave = shapes.repeat_interleave
    roll = joins.roll
    split = joins.split
    chunk = joins.chunk
    unbind = joins.unbind

    def reshape_as(self: Any, other: Node) -> Node:
        """With the shape of `other`."""
        return shapes.reshape(self, other.shape)

    view_as = reshape_as

    def t(self: Any) -> Node:
        """The transpose of a matrix. A vector or a number stays as it is."""
        if self.ndim > 2:
            raise ValueError(f"t: expected at most two axes, got shape {self.shape}; use mT or transpose")
        return self.T

    def expand_as(self: Any, other: Node) -> Node:
        """Broadcast to the shape of `other`."""
        return shapes.expand(self, other.shape)

    # Elements by index

    gather = indexing.gather
    index_select = indexing.index_select
    nonzero = nonzero.nonzero
    index_add = scatter.index_add
    scatter_add = scatter.scatter_add
    scatter_reduce = scatter.scatter_reduce
    masked_scatter = scatter.masked_scatter
    scatter = scatter.scatter

    # Element by element

    abs = arithmetic.abs
    sign = arithmetic.sign
    square = arithmetic.square
    neg = arithmetic.neg
    pow = arithmetic.pow
    clamp = arithmetic.clamp
    sqrt = functions.sqrt
    rsqrt = functions.rsqrt
    reciprocal = functions.reciprocal
    exp = functions.exp
    expm1 = functions.expm1
    log = functions.log
    log1p = functions.log1p
    sin = functions.sin
    cos = functions.cos
    tan = functions.tan
    erf = functions.erf
    ceil = functions.ceil
    floor = functions.floor
    round = functions.round
    relu = activations.relu
    sigmoid = activations.sigmoid
    tanh = activations.tanh
    isnan = logic.isnan
    nan_to_num = logic.nan_to_num
    isfinite = logic.isfinite
    logical_not = logic.logical_not
    masked_fill = logic.masked_fill
    tril = logic.tril
    triu = logic.triu
    mul = _with_other(arithmetic.mul)
    div = _with_other(arithmetic.div)
    floor_divide = _with_other(arithmetic.floor_divide)
    remainder = _with_other(arithmetic.remainder)
    maximum = _with_other(arithmetic.maximum)
    minimum = _with_other(arithmetic.minimum)
    eq = _with_other(logic.eq)
    ne = _with_other(logic.ne)
    lt = _with_other(logic.lt)
    le = _with_other(logic.le)
    gt = _with_other(logic.gt)
    ge = _with_other(logic.ge)
    logical_and = _with_other(logic.logical_and)
    logical_or = _with_other(logic.logical_or)
    logical_xor = _with_other(logic.logical_xor)
    greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne

    @_method_for(arithmetic.add)
    def add(self: Any, other: Operand, *, alpha: float = 1) -> Node:
        return arithmetic.add(self, other, alpha=alpha)

    @_method_for(arithmetic.sub)
    def sub(self: Any, other: Operand, *, alpha: float = 1) -> Node:
        return arithmetic.sub(self, other, alpha=alpha)

    def clamp_min(self: Any, min: Operand) -> Node:
        """`maximum(x, min)`. At the bound, the gradient goes to `x`."""
        return arithmetic.clamp(self, min=min)

    def clamp_max(self: Any, max: Operand) -> Node:
        """`minimum(x, max)`. At the bound, the gradient goes to `x`."""
        return arithmetic.clamp(self, max=max)

    def where(self: Any, condition: Operand, other: Operand) -> Node:
        """Itself where `condition` holds, and `other` elsewhere."""
        return logic.where(condition, self, other)

    # Matrix products

    matmul = _with_other(products.matmul)
    mm = _with_other(products.mm)
    bmm = _with_other(products.bmm)

    # Along axes

    sum = sums.sum
    mean = sums.mean
    cumsum = sums.cumsum
    prod = prod.prod
    any = statistics.any
    all = statistics.all
    var = statistics.var
    std = statistics.std
    norm = statistics.norm
    max = extremes.max
    min = extremes.min
    amax = extremes.amax
    amin = extremes.amin
    argmax = extremes.argmax
    argmin = extremes.argmin
    sort = extremes.sort
    argsort = extremes.argsort
    topk = extremes.topk
    logsumexp = softmax.logsumexp
    log_softmax = softmax.log_softmax
    softmax = softmax.softmax

    # New values in its graph, by default of its type

    def new_zeros(
        self: Any, *sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None
    ) -> Node:
        """Zeros in its graph, by default of its type."""
        return constructors.zeros(*sizes, size=size, **_as_own(self, dtype, device))

    def new_ones(
        self: Any, *sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None
    ) -> Node:
        """Ones in its graph, by default of its type."""
        return constructors.ones(*sizes, size=size, **_as_own(self, dtype, device))

    def new_full(
        self: Any, size: Sizes, fill_value: float, *, dtype: DType = None, device: Device = None
    ) -> Node:
        """One number all over, in its graph and by default of its type."""
        return constructors.full(size, fill_value, **_as_own(self, dtype, device))

    def new_tensor(self: Any, data: Any, *, dtype: DType = None, device: Device = None) -> Node:
        """`data` as a constant in its graph, by default of its type."""
        return constructors.tensor(data, **_as_own(self, dtype, device))

    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial

    # Copies. These come last, since three of their names hide built-in types.

    clone = copies.clone
    detach = copies.detach

    def to(self: Any, dtype: Any = None, *, device: Device = None) -> Node:
        """As another type, or as the type of another node. Its own graph or "cpu", as a device, changes nothing."""
        if isinstance(dtype, Graph) or (isinstance(dtype, str) and dtype == "cpu"):
            dtype, device = None, dtype
        if constructors.graph_of("to", device) not in (None, self.graph):
            raise ValueError(
                "to: a node cannot move to another graph; carry its value over with g.constant(x.value)"
            )
        if dtype is None:
            return self
        return copies.cast(self, dtype.dtype if isinstance(dtype, (Node, Parameter)) else dtype)

    def type_as(self: Any, other: Node | Parameter | np.ndarray) -> Node:
        """As the type of `other`."""
        return copies.cast(self, other.dtype)

    def tolist(self: Any) -> Any:
        """The value as nested lists of Python numbers."""
        return self.value.tolist()

    def float(self: Any) -> Node:
        """As float32."""
        return copies.cast(self, "float32")

    def double(self: Any) -> Node:
        """As float64."""
        return copies.cast(self, "float64")

    def long(self: Any) -> Node:
        """As int64. Fractions are dropped."""
        return copies.cast(self, "int64")

    def int(self: Any) -> Node:
        """As int64, which is the only type of integers. Fractions are dropped."""
        return copies.cast(self, "int64")

    def bool(self: Any) -> Node:
        """Whether each element differs from 0."""
        return copies.cast(self, "bool")


def _bind(methods: type, owner: type) -> None:
    kept = "__module__", "__doc__", "__slots__", "__hash__", "__firstlineno__", "__static_attributes__"
    for name, member in vars(methods).items():
        if name not in kept:
            setattr(owner, name, member)


_bind(Operators, Parameter)
_bind(Operators, Node)
_bind(Methods, Node)
