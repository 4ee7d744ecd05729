"""Operators that put or reduce values at the places that an index gives. Each returns a changed copy of `x`."""

import functools
import math
from typing import Any, Literal

import numpy as np

from ag.core.broadcast import OuterAxes, broadcast_shapes, locate, walk
from ag.core.definition import ANY, INDEX, MASK, NUMBER
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import adjoint_rule
from ag.ops.indexing import axis_of, fits_within, take, unexpanded
from ag.ops.logic import masked_fill, where
from ag.ops.scatter import kernels
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import BOOL, FLOAT64, INT64, Shape, Spec
from ag.runtime.view import strides_of

Reduce = Literal["sum", "prod", "mean", "amax", "amin"]


def _plan_combine(
    x: Spec, index: Spec, source: Spec, *, axis: int | None, reduce: str, x_ties: bool = True
) -> Result:
    """With `axis`, the index lists slices along it. Without, it has a place in the flat `x` for each element.

    Without `x_ties`, `x` is only where a maximum or minimum starts, and takes no share of a tie's gradient.
    """
    outer, size, inner = (1, x.size, 1) if axis is None else x.around(axis)
    if axis is not None:
        expected = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
        if index.ndim > 1:
            raise ValueError(f"the index must have one axis, got shape {index.shape}")
        if source.shape != expected:
            raise ValueError(
                f"{index.size} indices along dim {axis} of shape {x.shape} need a source of shape {expected}, "
                f"got {source.shape}"
            )
    assert source.size == outer * index.size * inner
    own: dict[str, Any]
    if reduce == "assign":
        own = {"kernels": (kernels.assign, kernels.assign_backward), "taken": Scratch(x.size, np.uint8)}
    elif reduce == "sum":
        own = {"kernels": (kernels.add_integers if x.dtype == INT64 else kernels.add, kernels.add_backward)}
    elif reduce == "prod":
        own = {"kernels": (kernels.multiply, kernels.multiply_backward)}
        own |= {"before": Scratch(source.size, x.dtype), "after": Scratch(x.size, x.dtype)}
    else:
        own = {"kernels": (kernels.extreme, kernels.extreme_backward), "largest": reduce == "amax"}
        own |= {"shares": Scratch(x.size, FLOAT64), "x_ties": x_ties}
    return Result(x.shape, x.dtype, outer=outer, size=size, n=index.size, inner=inner, **own)


def _out_of_range(index: np.ndarray, shape: Shape, axis: int) -> IndexError:
    wrong = index[(index < 0) | (index >= shape[axis])][0]
    return IndexError(f"index {wrong} is out of range for dim {axis} of shape {shape}")


def _explain_combine(
    x: np.ndarray, index: np.ndarray, source: np.ndarray, *, axis: int, **others: object
) -> Exception:
    return _out_of_range(index, x.shape, axis)


def _gradient(
    operand: str, g: Node, out: Node, x: Node, index: Node, source: Node, *, axis: int | None, reduce: str,
    x_ties: bool = True,
) -> Node:  # fmt: skip
    def picked(y: Node) -> Node:
        return y.flatten()[index].reshape(source.shape) if axis is None else y.index_select(axis, index)

    if reduce == "prod":
        raise NotImplementedError("grad: a reduction by 'prod' has no rule for its gradient as nodes")
    if reduce == "assign":
        return adjoint_rule(operand)(g, out, x, index, source)
    if reduce == "sum":
        return g if operand == "x" else picked(g)
    own, others = (x == out).to(x.dtype), (source == picked(out)).to(x.dtype)
    ties = COMBINE(own.new_zeros(own.shape), index, others, axis=axis, reduce="sum", label="index_add")
    own = own if x_ties else own * (ties == 0)
    g = g / (ties + own)
    return g * own if operand == "x" else picked(g) * others


_VJP = by_operand(x=functools.partial(_gradient, "x"), source=functools.partial(_gradient, "source"))
# Only an assignment takes booleans as they are.
_ASSIGN, COMBINE = (
    Operator(name, _plan_combine, explain=_explain_combine, vjp=_VJP, x=kind, index=INDEX, source=kind)
    for name, kind in (("scatter", ANY), ("scatter_reduce", NUMBER))
)


def neutral(reduce: str, dtype: np.dtype) -> float:
    """The number that leaves a reduction as it is."""
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (-(2**63), 2**63 - 1)
    return {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)


@takes_axis
def index_add(x: Operand, dim: int, index: Operand, source: Operand, *, alpha: float = 1) -> Node:
    """Adds `alpha` times slice i of `source` to slice `index[i]` of `x`, along `dim`. Repeated indices add up."""
    x, index, source = as_nodes("index_add", x, index, source)
    scaled = source if isinstance(alpha, (int, float)) and alpha == 1 else source * alpha
    return COMBINE(x, index, scaled, axis=axis_of("index_add", x, dim), reduce="sum", label="index_add")


def _plan_places(index: Spec, *, shape: Shape, axis: int) -> Result:
    strides = strides_of(shape)
    stride, strides[axis] = strides[axis], 0
    rows, n, (step,), outer = walk(index.shape, [strides])
    return Result(index.shape, INT64, rows=rows, n=n, step=step, outer=outer, size=shape[axis], stride=stride)


def _places(
    out: Pointer, index: Pointer, rows: int, n: int, step: int, outer: OuterAxes, size: int, stride: int
) -> int:
    wrong = 0
    for row in range(rows):
        start = locate(outer, 0, row)
        for i in range(n):
            wrong += (index[row * n + i] < 0) | (index[row * n + i] >= size)
            out[row * n + i] = start + i * step + index[row * n + i] * stride
    return 1 if wrong else 0


_PLACES = Operator("scatter places", _plan_places, _places, explain=_out_of_range, index=INDEX)


def _scatter(
    name: str, x: Operand, dim: int, index: Operand, src: Operand, reduce: str, include_self: bool = True
) -> Node:
    x, index, source = as_nodes(name, x, index, src)
    axis = axis_of(name, x, dim)
    if not source.ndim:
        source = (source.to(x.dtype) if np.isscalar(src) else source).expand(index.shape)
    if not (fits_within(index._spec, x._spec, axis) and fits_within(index._spec, source._spec, None)):
        raise ValueError(
            f"{name}: an index of shape {index.shape} does not fit x of shape {x.shape} and src of shape "
            f"{source.shape}: all need as many axes, and the index none longer than src's, nor than x's but dim {dim}"
        )
    if source.shape != index.shape:
        source = source[tuple(map(slice, index.shape))]
    places, along = unexpanded(index), None
    # An index that was expanded over whole slices needs no place for each element.
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    counted = (*[1] * len(before), x.shape[axis], *[1] * len(after))
    if (
        places is not index
        and reduce != "assign"
        and places.numel() == index.shape[axis] == places.shape[axis]
        and index.shape == (*before, index.shape[axis], *after)
    ):
        ones, places, along = places.shape, places.flatten(), axis
    else:
        ones, places, counted = index.shape, _PLACES(index, shape=x.shape, axis=axis, label=name), x.shape

    def combined(x: Node, source: Node, reduce: str, **settings: bool) -> Node:
        operator = _ASSIGN if name == "scatter" else COMBINE
        return operator(x, places, source, axis=along, reduce=reduce, **settings, label=name)

    if reduce != "mean" and include_self:
        return combined(x, source, reduce)
    counts = combined(places.new_zeros(counted), places.new_ones(ones), "sum")
    if not include_self:
        x = masked_fill(x, counts > 0, neutral(reduce, np.result_type(x.dtype, source.dtype)))
    if reduce != "mean":
        return combined(x, source, reduce, x_ties=False)
    sums, counts = combined(x, source, "sum"), counts + 1 if include_self else counts.clamp(1)
    return sums // counts if sums.dtype == INT64 else sums / counts


@takes_axis
def scatter(
    x: Operand, dim: int, index: Operand, src: Operand | None = None, *, value: float | None = None
) -> Node:
    """For `dim=1`, `out[i, index[i, j, k], k] = src[i, j, k]`. `src` may be one number, also under the name `value`.

    Of several elements for one place, the last stays, and only it gets a gradient.
    """
    given = [source for source in (src, value) if source is not None]
    if len(given) != 1:
        raise TypeError("scatter: give either src or value")
    return _scatter("scatter", x, dim, index, given[0], "assign")


@takes_axis
def scatter_add(x: Operand, dim: int, index: Operand, src: Operand) -> Node:
    """For `dim=1`, `out[i, index[i, j, k], k] += src[i, j, k]`. `index_add` adds whole rows."""
    return _scatter("scatter_add", x, dim, index, src, "sum")


@takes_axis
def scatter_reduce(
    x: Operand, dim: int, index: Operand, src: Operand, reduce: Reduce, *, include_self: bool = True
) -> Node:
    """`scatter_add` with "sum", "prod", "mean", "amax" or "amin". Ties share the gradient evenly.

    Without `include_self`, an element of `x` counts only where nothing is scattered.
    """
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise ValueError(
            f"scatter_reduce: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', got {reduce!r}"
        )
    return _scatter("scatter_reduce", x, dim, index, src, reduce, include_self)


def _plan_turns(mask: Spec, *, size: int) -> Result:
    return Result(mask.shape, INT64, n=mask.size, size=size)


def _turns(out: Pointer, mask: Pointer, n: int, size: int) -> int:
    """For each element that the mask selects, how many it has selected before. The others get a place that exists."""
    count = 0
    for i in range(n):
        count += mask[i]
        out[i] = max(count - 1, 0)
    return 1 if count > size else 0


def _explain_turns(mask: np.ndarray, *, size: int) -> Exception:
    return ValueError(f"the mask may select at most the source's {size} elements, got {mask.sum()}")


_TURNS = Operator("masked_scatter turns", _plan_turns, _turns, explain=_explain_turns, mask=MASK)


def masked_scatter(x: Operand, mask: Operand, source: Operand) -> Node:
    """`x` with the elements of `source`, in turn, where the boolean `mask` holds. `x` and `mask` broadcast."""
    x, mask, source = as_nodes("masked_scatter", x, mask, source)
    if mask.dtype != BOOL:
        raise TypeError(f"masked_scatter: mask must hold booleans, got {mask.dtype}")
    if mask.shape != x.shape:
        try:
            mask = mask.expand(broadcast_shapes(x.shape, mask.shape))
        except ValueError as error:
            raise ValueError(f"masked_scatter: {error}") from None
    turns = _TURNS(mask, size=source.numel(), label="masked_scatter")
    return where(mask, take(source, turns), x) if source.numel() else x.expand(mask.shape)
