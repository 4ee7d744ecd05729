"""Operators that change the shape or the order of the axes. A result never changes with its operand."""

import math
from collections.abc import Sequence

from ag.core.broadcast import strides_within
from ag.core.definition import ITEMS
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.ops.adjoints import view_vjp
from ag.ops.strided import reshaped, strided
from ag.runtime.plan import Result
from ag.runtime.spec import Dims, Shape, Spec
from ag.runtime.view import View, strides_of
from ag.symbolic.numbers import integer

Sizes = int | Sequence[int]


def integers(name: str, values: Sizes) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if type(values) is int:
        return (values,)
    try:
        return tuple(map(integer, values if isinstance(values, (tuple, list, Sequence)) else [values]))
    except TypeError:
        raise TypeError(f"{name}: expected integers, got {values!r}") from None


def hashable(dims: Dims) -> Dims:
    return tuple(dims) if isinstance(dims, list) else dims


def _fit(shape: Shape, size: int, what: str) -> Shape:
    """`shape` with its -1 replaced, so that it has `size` elements."""
    if shape.count(-1) > 1 or any(n < -1 for n in shape):
        raise ValueError(f"the shape {shape} may hold one -1, and no other negative size")
    known = math.prod(n for n in shape if n != -1)
    if -1 in shape and known == size == 0:
        raise ValueError(f"the -1 in {shape} could be any size, since {what} is empty")
    fitted = tuple(size // max(known, 1) if n == -1 else n for n in shape)
    if math.prod(fitted) != size:
        raise ValueError(f"{what} has {size} elements, which do not fit the shape {shape}")
    return fitted


def _plan_reshape(x: Spec, *, shape: Shape) -> Result:
    return reshaped(x, _fit(shape, x.size, f"the shape {x.shape}"))


_RESHAPE = Operator("reshape", _plan_reshape, vjp=view_vjp, x=ITEMS)


def reshape(x: Operand, shape: Sizes) -> Node:
    """The same elements, in C order, in a new shape. One size may be -1, for whatever is left."""
    return _RESHAPE(x, shape=integers("reshape", shape))


def _plan_flatten(x: Spec, *, start: int, end: int) -> Result:
    first, stop = x.axis(start), x.axis(end) + 1
    if first >= stop:
        raise ValueError(f"start_dim {start} comes after end_dim {end} in shape {x.shape}")
    return reshaped(x, (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]))


_FLATTEN = Operator("flatten", _plan_flatten, vjp=view_vjp, x=ITEMS)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Node:
    """Merges the axes from `start_dim` to `end_dim`, both included."""
    return _FLATTEN(x, start=start_dim, end=end_dim)


def _plan_unflatten(x: Spec, *, dim: int, sizes: Shape) -> Result:
    axis = x.axis(dim)
    middle = _fit(sizes, x.around(dim)[1], f"dim {dim} of shape {x.shape}")
    return reshaped(x, x.shape[:axis] + middle + x.shape[axis + 1 :])


_UNFLATTEN = Operator("unflatten", _plan_unflatten, vjp=view_vjp, x=ITEMS)


@takes_axis
def unflatten(x: Operand, dim: int, sizes: Sequence[int]) -> Node:
    """Splits one axis into several. One size may be -1."""
    return _UNFLATTEN(x, dim=dim, sizes=integers("unflatten", sizes))


def _plan_squeeze(x: Spec, *, dims: Dims) -> Result:
    axes = x.axes(dims)
    return reshaped(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


_SQUEEZE = Operator("squeeze", _plan_squeeze, vjp=view_vjp, x=ITEMS)


@takes_axis
def squeeze(x: Operand, dim: Dims = None) -> Node:
    """Removes the axes of size 1 among `dim`, by default among all."""
    return _SQUEEZE(x, dims=hashable(dim))


def _plan_unsqueeze(x: Spec, *, dim: int) -> Result:
    axis = x.axis(dim, extra=1)
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


_UNSQUEEZE = Operator("unsqueeze", _plan_unsqueeze, vjp=view_vjp, x=ITEMS)


@takes_axis
def unsqueeze(x: Operand, dim: int) -> Node:
    """Inserts an axis of size 1, which becomes axis `dim`."""
    return _UNSQUEEZE(x, dim=dim)


def _permuted(x: Spec, order: Sequence[int]) -> Result:
    return strided(x, *View.of(x.shape).permuted(order))


def _plan_permute(x: Spec, *, dims: Shape) -> Result:
    order = [x.axis(dim) for dim in dims]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"dims {dims} must name each axis of shape {x.shape} once")
    return _permuted(x, order)


_PERMUTE = Operator("permute", _plan_permute, vjp=view_vjp, x=ITEMS)


def permute(x: Operand, dims: Sizes) -> Node:
    """Reorders the axes: axis k of the result is axis `dims[k]` of `x`."""
    return _PERMUTE(x, dims=integers("permute", dims))


def _plan_transpose(x: Spec, *, dim0: int, dim1: int) -> Result:
    a, b = x.axis(dim0), x.axis(dim1)
    return _permuted(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


_TRANSPOSE = Operator("transpose", _plan_transpose, vjp=view_vjp, x=ITEMS)


def transpose(x: Operand, dim0: int, dim1: int) -> Node:
    """Swaps two axes."""
    return _TRANSPOSE(x, dim0=dim0, dim1=dim1)


def _plan_expand(x: Spec, *, sizes: Shape) -> Result:
    added = len(sizes) - x.ndim
    pairs = list(zip(x.shape, sizes[max(added, 0) :], strict=False))
    if added < 0 or any(old != 1 and new not in (old, -1) for old, new in pairs):
        raise ValueError(f"the shape {x.shape} cannot be expanded to {sizes}: only a size of 1 can grow")
    shape = (*sizes[:added], *(old if new == -1 else new for old, new in pairs))
    return strided(x, shape, strides_within(x.shape, shape))


_EXPAND = Operator("expand", _plan_expand, vjp=view_vjp, x=ITEMS)


def expand(x: Operand, sizes: Sizes) -> Node:
    """Broadcasts to a shape, in which -1 keeps a size."""
    return _EXPAND(x, sizes=integers("expand", sizes))


def _plan_repeat(x: Spec, *, counts: Shape) -> Result:
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"the shape {x.shape} needs {x.ndim} or more counts, none negative; got {counts}")
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip(counts, shape, strict=True))
    strides = [step for stride in strides_of(shape) for step in (0, stride)]
    return strided(x, [n for pair in pairs for n in pair], strides, shape=[k * n for k, n in pairs])


_REPEAT = Operator("repeat", _plan_repeat, vjp=view_vjp, x=ITEMS)


def repeat(x: Operand, repeats: Sizes) -> Node:
    """Tiles `x`, `repeats[k]` times along axis k. Further ones add axes in front."""
    return _REPEAT(x, counts=integers("repeat", repeats))


def _plan_interleave(x: Spec, *, count: int, dim: int | None) -> Result:
    if integer(count) < 0:
        raise ValueError(f"repeats must not be negative, got {count}")
    shape, axis = ([x.size], 0) if dim is None else (list(x.shape or (1,)), x.axis(dim))
    shape[axis] *= count
    inner = math.prod(shape[axis + 1 :])
    return strided(x, [x.size // max(inner, 1), count, inner], [inner, 0, 1], shape=shape)


_INTERLEAVE = Operator("repeat_interleave", _plan_interleave, vjp=view_vjp, x=ITEMS)


@takes_axis
def repeat_interleave(x: Operand, repeats: int, dim: int | None = None) -> Node:
    """Repeats each slice along `dim` in its place. Without `dim`, `x` is flattened first."""
    return _INTERLEAVE(x, count=repeats, dim=dim)


def _plan_flip(x: Spec, *, dims: Shape) -> Result:
    strides, start = strides_of(x.shape), 0
    for axis in x.axes(dims):
        start += (x.shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return strided(x, x.shape, strides, start)


_FLIP = Operator("flip", _plan_flip, vjp=view_vjp, x=ITEMS)


def flip(x: Operand, dims: Sizes) -> Node:
    """Reverses the order along each of `dims`."""
    return _FLIP(x, dims=integers("flip", dims))
