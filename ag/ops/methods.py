"""Python's operators, and the operators that are also methods. Each one forwards to a function of `ag`.

They are bound to `Node` and `Parameter` here, so that `ag.core` does not import the operators.
"""

# From Python 3.14 on, `bool` and `float` in an annotation would otherwise mean the methods of those names.
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self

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
from ag.ops.extremes import Found
from ag.ops.scatter import Reduce
from ag.ops.shapes import Sizes
from ag.runtime.spec import Dims


def _one_sequence(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _as_own(x: Node, dtype: DType, device: Device) -> dict[str, Any]:
    return {
        "dtype": x.dtype if dtype is None else dtype,
        "device": device if isinstance(device, Graph) else x.graph,
    }


class Operators:
    """Shared by nodes and Params. A Param has no graph, so it needs a node as its partner."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array * node` come here.

    def __add__(self: Any, other: Operand) -> Node:
        return arithmetic.add(self, other)

    def __radd__(self: Any, other: Operand) -> Node:
        return arithmetic.add(other, self)

    def __sub__(self: Any, other: Operand) -> Node:
        return arithmetic.sub(self, other)

    def __rsub__(self: Any, other: Operand) -> Node:
        return arithmetic.sub(other, self)

    def __mul__(self: Any, other: Operand) -> Node:
        return arithmetic.mul(self, other)

    def __rmul__(self: Any, other: Operand) -> Node:
        return arithmetic.mul(other, self)

    def __truediv__(self: Any, other: Operand) -> Node:
        return arithmetic.div(self, other)

    def __rtruediv__(self: Any, other: Operand) -> Node:
        return arithmetic.div(other, self)

    def __matmul__(self: Any, other: Operand) -> Node:
        return products.matmul(self, other)

    def __rmatmul__(self: Any, other: Operand) -> Node:
        return products.matmul(other, self)

    def __neg__(self: Any) -> Node:
        return arithmetic.neg(self)

    def __floordiv__(self: Any, other: Operand) -> Node:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self: Any, other: Operand) -> Node:
        return arithmetic.floor_divide(other, self)

    def __mod__(self: Any, other: Operand) -> Node:
        return arithmetic.remainder(self, other)

    def __rmod__(self: Any, other: Operand) -> Node:
        return arithmetic.remainder(other, self)

    def __pow__(self: Any, other: Operand) -> Node:
        return arithmetic.pow(self, other)

    def __rpow__(self: Any, other: Operand) -> Node:
        return arithmetic.pow(other, self)

    def __and__(self: Any, other: Operand) -> Node:
        return logic.logical_and(self, other)

    def __rand__(self: Any, other: Operand) -> Node:
        return logic.logical_and(other, self)

    def __or__(self: Any, other: Operand) -> Node:
        return logic.logical_or(self, other)

    def __ror__(self: Any, other: Operand) -> Node:
        return logic.logical_or(other, self)

    def __xor__(self: Any, other: Operand) -> Node:
        return logic.logical_xor(self, other)

    def __rxor__(self: Any, other: Operand) -> Node:
        return logic.logical_xor(other, self)

    def __lt__(self: Any, other: Operand) -> Node:
        return logic.lt(self, other)

    def __le__(self: Any, other: Operand) -> Node:
        return logic.le(self, other)

    def __gt__(self: Any, other: Operand) -> Node:
        return logic.gt(self, other)

    def __ge__(self: Any, other: Operand) -> Node:
        return logic.ge(self, other)

    def __invert__(self: Any) -> Node:
        return logic.logical_not(self)

    def __abs__(self: Any) -> Node:
        return arithmetic.abs(self)

    def __getitem__(self: Any, key: Any) -> Node:
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "values cannot be changed in place. Make a new node with ag.where, masked_fill or ag.cat; "
            "change a Param with update or replace_value"
        )

    def size(self: Any, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self: Any) -> int:
        return len(self.shape)

    def numel(self: Any) -> int:
        return math.prod(self.shape)


class Methods(Operators):
    """A node's own. Sizes may be given one by one, or as one sequence."""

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

    def reshape(self: Any, *sizes: Any) -> Node:
        return shapes.reshape(self, _one_sequence(sizes))

    def permute(self: Any, *dims: Any) -> Node:
        return shapes.permute(self, _one_sequence(dims))

    def expand(self: Any, *sizes: Any) -> Node:
        return shapes.expand(self, _one_sequence(sizes))

    def repeat(self: Any, *repeats: Any) -> Node:
        return shapes.repeat(self, _one_sequence(repeats))

    def flip(self: Any, *dims: Any) -> Node:
        return shapes.flip(self, _one_sequence(dims))

    view = reshape

    def reshape_as(self: Any, other: Node) -> Node:
        return shapes.reshape(self, other.shape)

    view_as = reshape_as

    def t(self: Any) -> Node:
        """The transpose of a matrix. A vector or a number stays as it is."""
        if self.ndim > 2:
            raise ValueError(f"t: expected at most two axes, got shape {self.shape}; use mT or transpose")
        return self.T

    def expand_as(self: Any, other: Node) -> Node:
        return shapes.expand(self, other.shape)

    def flatten(self: Any, start_dim: int = 0, end_dim: int = -1) -> Node:
        return shapes.flatten(self, start_dim, end_dim)

    def unflatten(self: Any, dim: int, sizes: Sequence[int]) -> Node:
        return shapes.unflatten(self, dim, sizes)

    def squeeze(self: Any, dim: Dims = None) -> Node:
        return shapes.squeeze(self, dim)

    def unsqueeze(self: Any, dim: int) -> Node:
        return shapes.unsqueeze(self, dim)

    def transpose(self: Any, dim0: int, dim1: int) -> Node:
        return shapes.transpose(self, dim0, dim1)

    def repeat_interleave(self: Any, repeats: int, dim: int | None = None) -> Node:
        return shapes.repeat_interleave(self, repeats, dim)

    def roll(self: Any, shifts: Sizes, dims: Dims = None) -> Node:
        return joins.roll(self, shifts, dims)

    def split(self: Any, sizes: Sizes, dim: int = 0) -> tuple[Node, ...]:
        return joins.split(self, sizes, dim)

    def chunk(self: Any, chunks: int, dim: int = 0) -> tuple[Node, ...]:
        return joins.chunk(self, chunks, dim)

    def unbind(self: Any, dim: int = 0) -> tuple[Node, ...]:
        return joins.unbind(self, dim)

    def gather(self: Any, dim: int, index: Operand) -> Node:
        return indexing.gather(self, dim, index)

    def index_select(self: Any, dim: int, index: Operand) -> Node:
        return indexing.index_select(self, dim, index)

    def nonzero(self: Any, *, as_tuple: bool = False) -> Any:
        return nonzero.nonzero(self, as_tuple=as_tuple)

    def index_add(self: Any, dim: int, index: Operand, source: Operand, *, alpha: float = 1) -> Node:
        return scatter.index_add(self, dim, index, source, alpha=alpha)

    def scatter(
        self: Any, dim: int, index: Operand, src: Operand | None = None, *, value: float | None = None
    ) -> Node:
        return scatter.scatter(self, dim, index, src, value=value)

    def scatter_add(self: Any, dim: int, index: Operand, src: Operand) -> Node:
        return scatter.scatter_add(self, dim, index, src)

    def scatter_reduce(
        self: Any, dim: int, index: Operand, src: Operand, reduce: Reduce, *, include_self: bool = True
    ) -> Node:
        return scatter.scatter_reduce(self, dim, index, src, reduce, include_self=include_self)

    def masked_scatter(self: Any, mask: Operand, source: Operand) -> Node:
        return scatter.masked_scatter(self, mask, source)

    # Element by element

    def abs(self: Any) -> Node:
        return arithmetic.abs(self)

    def sign(self: Any) -> Node:
        return arithmetic.sign(self)

    def square(self: Any) -> Node:
        return arithmetic.square(self)

    def sqrt(self: Any) -> Node:
        return functions.sqrt(self)

    def rsqrt(self: Any) -> Node:
        return functions.rsqrt(self)

    def exp(self: Any) -> Node:
        return functions.exp(self)

    def log(self: Any) -> Node:
        return functions.log(self)

    def relu(self: Any) -> Node:
        return activations.relu(self)

    def sigmoid(self: Any) -> Node:
        return activations.sigmoid(self)

    def tanh(self: Any) -> Node:
        return activations.tanh(self)

    def sin(self: Any) -> Node:
        return functions.sin(self)

    def cos(self: Any) -> Node:
        return functions.cos(self)

    def neg(self: Any) -> Node:
        return arithmetic.neg(self)

    def ceil(self: Any) -> Node:
        return functions.ceil(self)

    def floor(self: Any) -> Node:
        return functions.floor(self)

    def round(self: Any) -> Node:
        return functions.round(self)

    def reciprocal(self: Any) -> Node:
        return functions.reciprocal(self)

    def erf(self: Any) -> Node:
        return functions.erf(self)

    def expm1(self: Any) -> Node:
        return functions.expm1(self)

    def log1p(self: Any) -> Node:
        return functions.log1p(self)

    def tan(self: Any) -> Node:
        return functions.tan(self)

    def isnan(self: Any) -> Node:
        return logic.isnan(self)

    def isfinite(self: Any) -> Node:
        return logic.isfinite(self)

    def logical_not(self: Any) -> Node:
        return logic.logical_not(self)

    def add(self: Any, other: Operand, *, alpha: float = 1) -> Node:
        return arithmetic.add(self, other, alpha=alpha)

    def sub(self: Any, other: Operand, *, alpha: float = 1) -> Node:
        return arithmetic.sub(self, other, alpha=alpha)

    def mul(self: Any, other: Operand) -> Node:
        return arithmetic.mul(self, other)

    def div(self: Any, other: Operand) -> Node:
        return arithmetic.div(self, other)

    def floor_divide(self: Any, other: Operand) -> Node:
        return arithmetic.floor_divide(self, other)

    def remainder(self: Any, other: Operand) -> Node:
        return arithmetic.remainder(self, other)

    def maximum(self: Any, other: Operand) -> Node:
        return arithmetic.maximum(self, other)

    def minimum(self: Any, other: Operand) -> Node:
        return arithmetic.minimum(self, other)

    def eq(self: Any, other: Operand) -> Node:
        return logic.eq(self, other)

    def ne(self: Any, other: Operand) -> Node:
        return logic.ne(self, other)

    def lt(self: Any, other: Operand) -> Node:
        return logic.lt(self, other)

    def le(self: Any, other: Operand) -> Node:
        return logic.le(self, other)

    def gt(self: Any, other: Operand) -> Node:
        return logic.gt(self, other)

    def ge(self: Any, other: Operand) -> Node:
        return logic.ge(self, other)

    def logical_and(self: Any, other: Operand) -> Node:
        return logic.logical_and(self, other)

    def logical_or(self: Any, other: Operand) -> Node:
        return logic.logical_or(self, other)

    def logical_xor(self: Any, other: Operand) -> Node:
        return logic.logical_xor(self, other)

    greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne

    def where(self: Any, condition: Operand, other: Operand) -> Node:
        """Itself where `condition` holds, and `other` elsewhere."""
        return logic.where(condition, self, other)

    def pow(self: Any, y: Operand) -> Node:
        return arithmetic.pow(self, y)

    def clamp(self: Any, min: Operand | None = None, max: Operand | None = None) -> Node:
        return arithmetic.clamp(self, min, max)

    def masked_fill(self: Any, mask: Operand, value: Operand) -> Node:
        return logic.masked_fill(self, mask, value)

    def tril(self: Any, diagonal: int = 0) -> Node:
        return logic.tril(self, diagonal)

    def triu(self: Any, diagonal: int = 0) -> Node:
        return logic.triu(self, diagonal)

    # Matrix products

    def matmul(self: Any, other: Operand) -> Node:
        return products.matmul(self, other)

    def mm(self: Any, other: Operand) -> Node:
        return products.mm(self, other)

    def bmm(self: Any, other: Operand) -> Node:
        return products.bmm(self, other)

    # Along axes

    def prod(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return prod.prod(self, dim, keepdim)

    def sum(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return sums.sum(self, dim, keepdim)

    def mean(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return sums.mean(self, dim, keepdim)

    def amax(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return extremes.amax(self, dim, keepdim)

    def amin(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return extremes.amin(self, dim, keepdim)

    def logsumexp(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return softmax.logsumexp(self, dim, keepdim)

    def any(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return statistics.any(self, dim, keepdim)

    def all(self: Any, dim: Dims = None, keepdim: bool = False) -> Node:
        return statistics.all(self, dim, keepdim)

    def var(self: Any, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Node:
        return statistics.var(self, dim, correction=correction, keepdim=keepdim)

    def std(self: Any, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Node:
        return statistics.std(self, dim, correction=correction, keepdim=keepdim)

    def norm(self: Any, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Node:
        return statistics.norm(self, p, dim, keepdim)

    def max(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return extremes.max(self, dim, keepdim)

    def min(self: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return extremes.min(self, dim, keepdim)

    def argmax(self: Any, dim: int | None = None, keepdim: bool = False) -> Node:
        return extremes.argmax(self, dim, keepdim)

    def argmin(self: Any, dim: int | None = None, keepdim: bool = False) -> Node:
        return extremes.argmin(self, dim, keepdim)

    def sort(self: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Found:
        return extremes.sort(self, dim, descending)

    def argsort(self: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Node:
        return extremes.argsort(self, dim, descending)

    def topk(self: Any, k: int, dim: int = -1, largest: bool = True) -> Found:
        return extremes.topk(self, k, dim, largest)

    def cumsum(self: Any, dim: int) -> Node:
        return sums.cumsum(self, dim)

    def softmax(self: Any, dim: int = -1) -> Node:
        return softmax.softmax(self, dim)

    def log_softmax(self: Any, dim: int = -1) -> Node:
        return softmax.log_softmax(self, dim)

    # New values in its graph, by default of its type

    def new_zeros(
        self: Any, *sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None
    ) -> Node:
        return constructors.zeros(*sizes, size=size, **_as_own(self, dtype, device))

    def new_ones(
        self: Any, *sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None
    ) -> Node:
        return constructors.ones(*sizes, size=size, **_as_own(self, dtype, device))

    def new_full(
        self: Any, size: Sizes, fill_value: float, *, dtype: DType = None, device: Device = None
    ) -> Node:
        return constructors.full(size, fill_value, **_as_own(self, dtype, device))

    def new_tensor(self: Any, data: Any, *, dtype: DType = None, device: Device = None) -> Node:
        return constructors.tensor(data, **_as_own(self, dtype, device))

    def bernoulli(self: Any, p: float | None = None) -> Node:
        return sampling.bernoulli(self, p)

    def multinomial(self: Any, num_samples: int, replacement: bool = False) -> Node:
        return sampling.multinomial(self, num_samples, replacement)

    # Copies. These come last, since two of their names hide built-in types.

    def clone(self: Any) -> Node:
        return copies.clone(self)

    def detach(self: Any) -> Node:
        return copies.detach(self)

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
        return copies.cast(self, dtype.dtype if isinstance(dtype, Node | Parameter) else dtype)

    def type_as(self: Any, other: Node | Parameter | np.ndarray) -> Node:
        return copies.cast(self, other.dtype)

    def tolist(self: Any) -> Any:
        """The value as nested lists of Python numbers."""
        return self.value.tolist()

    def float(self: Any) -> Node:
        return copies.cast(self, "float32")

    def double(self: Any) -> Node:
        return copies.cast(self, "float64")

    def long(self: Any) -> Node:
        return copies.cast(self, "int64")

    def bool(self: Any) -> Node:
        return copies.cast(self, "bool")


def _bind(methods: type, owner: type) -> None:
    kept = "__module__", "__doc__", "__slots__", "__hash__", "__firstlineno__", "__static_attributes__"
    for name, member in vars(methods).items():
        if name not in kept:
            setattr(owner, name, member)


_bind(Operators, Parameter)
_bind(Operators, Node)
_bind(Methods, Node)
