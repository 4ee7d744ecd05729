"""Lets an operator whose kernel works on rows, the last axis, work along any axes."""

import functools
import math
from collections.abc import Callable

from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.ops.shapes import hashable, permute
from ag.runtime.spec import Dims, Shape, Spec


def axes_of(name: str, x: Node, dims: Dims) -> tuple[int, ...]:
    try:
        return x._spec.axes(hashable(dims))
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def rows_of(x: Spec) -> tuple[int, int]:
    """The number of rows that have elements, and their length."""
    rows, n, _ = x.around(-1)
    return rows if n else 0, n


def reduced_shape(x: Spec, axes: tuple[int, ...], keepdim: bool) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes)


def along(name: str, by_rows: Callable[[Node], Node], x: Operand, dim: int) -> Node:
    """`by_rows(x)` with `dim` in the place of the last axis."""
    (x,) = as_nodes(name, x)
    if dim is None:
        raise TypeError(f"{name}: dim must be an integer, got None")
    if (type(dim) is int and dim in (-1, x.ndim - 1)) or axes_of(name, x, [dim]) in ((), (x.ndim - 1,)):
        return by_rows(x)
    return by_rows(x.transpose(dim, -1)).transpose(dim, -1)


def reduce(name: str, by_rows: Callable[..., Node], x: Operand, dims: Dims, keepdim: bool) -> Node:
    """`by_rows(x, n=..., shape=...)`: one element of that shape for each run of n in a reordered `x`."""
    (x,) = as_nodes(name, x)
    order, n, shape = _as_runs(x._spec, axes_of(name, x, dims), bool(keepdim))
    return by_rows(permute(x, order) if order else x, n=n, shape=shape)


@functools.lru_cache(1024)
def _as_runs(x: Spec, axes: tuple[int, ...], keepdim: bool) -> tuple[tuple[int, ...] | None, int, Shape]:
    """The order that puts `axes` last, unless they are already; their number of elements; and the result's shape."""
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    n = math.prod(x.shape[axis] for axis in axes)
    return None if order == sorted(order) else tuple(order), n, reduced_shape(x, axes, keepdim)


def reduce_columns(name: str, by_columns: Callable[..., Node], x: Operand, dims: Dims, keepdim: bool) -> Node:
    """`reduce` without a transposition for one axis. The operator then gets `width`, the elements after that axis."""
    (x,) = as_nodes(name, x)
    axes = axes_of(name, x, dims)
    if len(axes) != 1 or not x._spec.size:
        return reduce(name, by_columns, x, dims, keepdim)
    _, n, shape = _as_runs(x._spec, axes, bool(keepdim))
    return by_columns(x, n=n, shape=shape, width=math.prod(x.shape[axes[0] + 1 :]))
