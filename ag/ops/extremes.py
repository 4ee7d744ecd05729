"""The largest and smallest elements, and where they are. NaN counts as both, as in PyTorch."""

import functools
import math
import operator
from math import inf, nan
from typing import Any, NamedTuple, overload

import numpy as np

from ag.core.broadcast import inlined_if_narrow
from ag.core.definition import FLOAT, NUMBER
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.linalg import fill
from ag.kernels.maxima import column_positions, largest_of, position, position_by_value
from ag.kernels.radix import radix_order, radix_room
from ag.kernels.summation import carry, finish
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.specialize import real
from ag.ops.indexing import gather
from ag.ops.rows import along, axes_of, reduce, reduce_columns, reduced_shape, rows_of
from ag.runtime.plan import Inlined, Kernel, Result, Scratch
from ag.runtime.spec import INT64, Dims, Shape, Spec
from ag.symbolic.numbers import example

_LEAST_RADIX = 64  # A heap sorts a shorter row faster, and finds a few of many faster too.
_NARROW = 16  # A shorter row is not vectorised.


class Found(NamedTuple):
    values: Node
    indices: Node


def _check_length(n: int) -> None:
    if not n:
        raise IndexError("an axis of size 0 has no largest or smallest element")


def _plan_position(x: Spec, *, n: int, shape: Shape, largest: bool, width: int = 1) -> Result:
    """`x` is blocks of n rows of `width`, and each column of a block gives one position."""
    _check_length(n)
    rows, best = math.prod(shape) // width, Scratch(width, x.dtype)
    kernel: Kernel
    if width != 1:
        kernel, width = column_positions, inlined_if_narrow(n, width)
    elif x.dtype.kind == "f" and example(n) >= 2 * _NARROW:
        kernel = position_by_value
    else:
        kernel, n = position, inlined_if_narrow(rows, n)
    sizes: dict[str, Any] = {"rows": rows, "n": n, "width": width, "largest": Inlined(largest)}
    return Result(shape, INT64, kernels=(kernel, None), best=best, **sizes)


_ARGMAX = functools.partial(Operator("argmax", _plan_position, x=NUMBER), largest=True)
_ARGMIN = functools.partial(Operator("argmin", _plan_position, x=NUMBER), largest=False)


@takes_axis
def argmax(x: Operand, dim: int | None = None, keepdim: bool = False) -> Node:
    """The index of the first largest element along `dim`, by default in the flattened `x`."""
    return reduce_columns("argmax", _ARGMAX, x, dim if dim is None else [dim], keepdim)


@takes_axis
def argmin(x: Operand, dim: int | None = None, keepdim: bool = False) -> Node:
    """The index of the first smallest element along `dim`, by default in the flattened `x`."""
    return reduce_columns("argmin", _ARGMIN, x, dim if dim is None else [dim], keepdim)


def _extreme(out: Pointer, x: Pointer, rows: int, n: int, sign: float) -> None:
    for row in range(rows):
        best = inf if n < _NARROW else largest_of(x + row * n, n, sign)
        if best == inf:  # It may stand for a NaN.
            best, has_nan = -inf, False
            for j in range(n):
                value = sign * x[row * n + j]
                best, has_nan = value if value > best else best, has_nan | (value != value)
            best = nan if has_nan else best
        out[row] = sign * best


def _extreme_integer(out: Pointer, x: Pointer, rows: int, n: int, sign: float) -> None:
    for row in range(rows):
        best = x[row * n]
        for j in range(n):
            value = x[row * n + j]
            best = value if (value > best) == (sign > 0.0) else best
        out[row] = best


def _share_among_ties(
    d_out: Pointer, out: Pointer, x: Pointer, d_x: Pointer, unset_x: int, rows: int, n: int
) -> None:
    for row in range(rows):
        best, ties = out[row], 0
        for j in range(n):
            ties += x[row * n + j] == best
        share = d_out[row] / real(ties)
        for j in range(n):
            at = row * n + j
            d_x[at] = (0.0 if unset_x else d_x[at]) + share * (1.0 if x[at] == best else 0.0)


def _column_extremes(out: Pointer, x: Pointer, blocks: int, n: int, width: int, sign: float) -> None:
    for block in range(blocks):
        best = out + block * width
        fill(best, -inf, width)
        for j in range(n):
            row = x + (block * n + j) * width
            for i in range(width):
                value = sign * row[i]
                best[i] = value if (value > best[i]) | (value != value) else best[i]
        for i in range(width):
            best[i] *= sign


def _share_in_columns(
    d_out: Pointer, out: Pointer, x: Pointer, d_x: Pointer, unset_x: int, shares: Pointer, blocks: int, n: int,
    width: int,
) -> None:  # fmt: skip
    for block in range(blocks):
        best, start = out + block * width, block * n * width
        fill(shares, 0.0, width)
        totals = 0
        for j in range(n):
            for i in range(width):
                shares[i] += 1.0 if x[start + j * width + i] == best[i] else 0.0
            totals = carry(totals, j, shares, width)
        finish(totals)
        for i in range(width):
            shares[i] = d_out[block * width + i] / shares[i]
        for j in range(n):
            at = start + j * width
            for i in range(width):
                share = shares[i] * (1.0 if x[at + i] == best[i] else 0.0)
                d_x[at + i] = (0.0 if unset_x else d_x[at + i]) + share


def _plan_columns(x: Spec, *, axis: int, keepdim: bool, sign: float) -> Result:
    blocks, n, width = x.around(axis)
    shape, shares = reduced_shape(x, (axis,), keepdim), Scratch(width, x.dtype)
    return Result(
        shape, x.dtype, blocks=blocks, n=n, width=inlined_if_narrow(n, width), sign=sign, shares=shares
    )


def _columns_gradient(g: Node, out: Node, x: Node, *, axis: int, **others: Any) -> Node:
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    ties = (x == out.reshape(kept)).to(x.dtype)
    return g.reshape(kept) / ties.sum(axis, True) * ties


def _rows_gradient(g: Node, out: Node, x: Node, *, n: int, **others: Any) -> Node:
    return _columns_gradient(g, out, x.reshape(-1, n), axis=1).reshape(x.shape)


_COLUMNS = Operator(
    "extremes of columns", _plan_columns, _column_extremes, _share_in_columns, vjp=by_operand(x=_columns_gradient),
    x=FLOAT,
)  # fmt: skip


def _plan_extreme(x: Spec, *, n: int, shape: Shape, sign: float) -> Result:
    _check_length(n)
    kernels = (_extreme_integer, None) if x.dtype == INT64 else (_extreme, _share_among_ties)
    rows = math.prod(shape)
    return Result(shape, x.dtype, kernels=kernels, rows=rows, n=inlined_if_narrow(rows, n), sign=sign)


_AMAX = functools.partial(
    Operator("amax", _plan_extreme, vjp=by_operand(x=_rows_gradient), x=NUMBER), sign=1.0
)
_AMIN = functools.partial(
    Operator("amin", _plan_extreme, vjp=by_operand(x=_rows_gradient), x=NUMBER), sign=-1.0
)


def _extremes(name: str, x: Operand, dim: Dims, keepdim: bool) -> Node:
    (x,) = as_nodes(name, x)
    axes, largest = axes_of(name, x, dim), name == "amax"
    if len(axes) == 1 and axes[0] < x.ndim - 1 and x.dtype.kind == "f" and x.numel():
        # Pooling over time is common, and a transposition would take most of its time.
        return _COLUMNS(x, axis=axes[0], keepdim=keepdim, sign=1.0 if largest else -1.0)
    return reduce(name, _AMAX if largest else _AMIN, x, dim, keepdim)


@takes_axis
def amax(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The largest element over one axis, several, or by default all. Ties share the gradient evenly."""
    return _extremes("amax", x, dim, keepdim)


@takes_axis
def amin(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """The smallest element over one axis, several, or by default all. Ties share the gradient evenly."""
    return _extremes("amin", x, dim, keepdim)


def _find(name: str, x: Operand, dim: int | None, keepdim: bool) -> Node | Found:
    (x,) = as_nodes(name, x)
    if dim is None:
        return reduce(name, _AMAX if name == "max" else _AMIN, x, None, keepdim)
    if not hasattr(dim, "__index__"):
        raise TypeError(
            f"{name}: dim must be an integer, got {type(dim).__name__}; "
            f"use a{name} for several axes, and {name}imum for two operands"
        )
    if any(not x.shape[axis] for axis in axes_of(name, x, dim)):
        raise IndexError(f"{name}: dim {dim} of shape {x.shape} is empty")
    indices = reduce_columns(name, _ARGMAX if name == "max" else _ARGMIN, x, dim, True)
    found = Found(gather(x, dim, indices) if x.ndim else x, indices)
    return found if keepdim else Found(found.values.squeeze(dim), indices.squeeze(dim))


@overload
def max(x: Operand, dim: None = None, keepdim: bool = False) -> Node: ...
@overload
def max(x: Operand, dim: int, keepdim: bool = False) -> Found: ...
@takes_axis
def max(x: Operand, dim: int | None = None, keepdim: bool = False) -> Node | Found:
    """The largest of all elements; or with `dim`, `(values, indices)`, where the first of ties wins."""
    return _find("max", x, dim, keepdim)


@overload
def min(x: Operand, dim: None = None, keepdim: bool = False) -> Node: ...
@overload
def min(x: Operand, dim: int, keepdim: bool = False) -> Found: ...
@takes_axis
def min(x: Operand, dim: int | None = None, keepdim: bool = False) -> Node | Found:
    """The smallest of all elements; or with `dim`, `(values, indices)`, where the first of ties wins."""
    return _find("min", x, dim, keepdim)


def _plan_order(x: Spec, *, k: int | None, descending: bool) -> Result:
    rows, n = rows_of(x)
    k = n if k is None else operator.index(k)
    if not 0 <= k <= n:
        raise ValueError(f"k must be between 0 and the size of the axis, {n}; got {k}")
    shape, rows = (*x.shape[:-1], k)[: x.ndim], rows if k else 0
    if n >= _LEAST_RADIX and 8 * k >= n:
        room = Scratch(radix_room(n), INT64)
        return Result(
            shape, INT64, kernels=(_by_radix, None), rows=rows, n=n, k=k, descending=descending, room=room
        )
    return Result(shape, INT64, rows=rows, n=n, k=k, descending=descending)


def _by_radix(out: Pointer, x: Pointer, room: Pointer, rows: int, n: int, k: int, descending: int) -> None:
    for row in range(rows):
        radix_order(out + row * k, k, x + row * n, n, descending, room)


_TOP: Any = np.int64(0)  # For a literal 0, Numba would compile `_sift` again.


def _comes_after(x: Pointer, i: int, j: int, descending: int) -> bool:
    a, b = (x[j], x[i]) if descending else (x[i], x[j])
    if a > b or a < b:
        return a > b
    return i > j if (a != a) == (b != b) else a != a


def _sift(heap: Pointer, size: int, at: int, item: int, x: Pointer, descending: int) -> None:
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _comes_after(x, heap[child + 1], heap[child], descending):
            child += 1
        if not _comes_after(x, heap[child], item, descending):
            break
        heap[at], at = heap[child], child
    heap[at] = item


def _order(out: Pointer, x: Pointer, rows: int, n: int, k: int, descending: int) -> None:
    for row in range(rows):
        # A heap of the first k in order so far, with the last of them on top.
        heap, values = out + row * k, x + row * n
        for j in range(k - 1, -1, -1):
            _sift(heap, k, j, j, values, descending)
        for j in range(k, n):
            if _comes_after(values, heap[0], j, descending):
                _sift(heap, k, _TOP, j, values, descending)
        for size in range(k - 1, 0, -1):
            item, heap[size] = heap[size], heap[0]
            _sift(heap, size, _TOP, item, values, descending)


_ARGSORT = Operator("argsort", _plan_order, _order, x=NUMBER)
_TOPK = Operator("topk", _plan_order, _order, x=NUMBER)


@takes_axis
def argsort(x: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Node:
    """The indices that sort `x` along `dim`. Equal elements keep their order whatever `stable` is. NaN is largest."""
    return along("argsort", functools.partial(_ARGSORT, k=None, descending=bool(descending)), x, dim)


@takes_axis
def sort(x: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Found:
    """`(values, indices)`, sorted along `dim` as by `argsort`."""
    (x,) = as_nodes("sort", x)
    indices = argsort(x, dim, descending)
    return Found(gather(x, dim, indices) if x.ndim else x, indices)


@takes_axis
def topk(x: Operand, k: int, dim: int = -1, largest: bool = True) -> Found:
    """`(values, indices)` of the k largest elements along `dim`, or the k smallest, in order."""
    (x,) = as_nodes("topk", x)
    if not x.ndim and k != 1:
        raise ValueError(f"topk: k must be 1 for a 0-d operand, got {k}")
    indices = along("topk", functools.partial(_TOPK, k=k, descending=bool(largest)), x, dim)
    return Found(gather(x, dim, indices) if x.ndim else x, indices)
