"""Operators that read or write some elements. Ours first turn indices into offsets in the flat operand."""

import math
from collections.abc import Sequence
from typing import Any

from ag.backend import INT64, Spec, indexing, is_symbolic, strides_of, surely_equal
from nn.onnx.exporter.builder import Tensor, op, steps
from nn.onnx.exporter.registry import rule

_REDUCTIONS = {"assign": "none", "sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _times(x: Tensor, factor: Any) -> Tensor:
    return x if surely_equal(factor, 1) else x * factor


def _index_at(offsets: Tensor, stride: Any) -> Tensor:
    return offsets if surely_equal(stride, 1) else offsets / op.Max(op.tensor(stride), 1)


def require_below(index: Tensor, n: Any) -> None:
    op.require((index >= 0) & (index < n), "an index must be within its axis")


@rule("offsets")
def offsets_of(index: Tensor, *, shape: Sequence[Any], axis: int, wraps: bool) -> Tensor:
    index = op.Where(index < 0, index + shape[axis], index) if wraps else index
    require_below(index, shape[axis])
    return _times(index, strides_of(shape)[axis])


@rule("index by mask")
def offsets_of_mask(mask: Tensor, *, count: int, stride: Any) -> Tensor:
    return _times(op.NonZero(mask.flat()).flat(), stride)


def _sliced(x: Tensor, key: Sequence[Any]) -> tuple[Tensor, list[int]]:
    """Applies the slices and the integers of a key, and keeps every axis. Also gives the axes that arrays pick from."""
    shape, bounds, picked, axis = list(x.shape), [], list[int](), 0
    for item in key:
        width = x.ndim - sum(map(indexing._width, key)) if item is ... else indexing._width(item)
        if isinstance(item, indexing._Picker):
            picked += range(axis, axis + width)
        elif isinstance(item, tuple) and any(bound is not None for bound in item):
            first, count, step = indexing._sliced(shape[axis], *item)
            stop = first + count * step - (shape[axis] if step < 0 else 0)
            bounds.append((0, 0, axis, 1) if surely_equal(count, 0) else (first, stop, axis, step))
            shape[axis] = count
        elif isinstance(item, int):
            first = item + shape[axis] if item < 0 else item
            bounds.append((first, first + 1, axis, 1))
            shape[axis] = 1
        axis += width
    return (op.Slice(x, *zip(*bounds, strict=True)).shaped(shape) if bounds else x), picked


@rule("slice")
def select(x: Tensor, *, key: Sequence[Any], out: Spec) -> Tensor:
    y = _sliced(x, key)[0]
    return y if y.ndim == out.ndim and all(map(surely_equal, y.shape, out.shape)) else y.reshape(out.shape)


@rule("pick")
def pick(x: Tensor, offsets: Tensor, *, key: tuple[Any, ...], out: Spec) -> Tensor:
    """The picked axes are brought together and taken as one."""
    (y, picked), strides = _sliced(x, key), strides_of(x.shape)
    before = list(range(picked[0])) if picked and indexing._select(x.shape, key).place else []
    after = [axis for axis in range(x.ndim) if axis not in (*before, *picked)]
    index = _index_at(offsets, strides[picked[0]]) if picked else offsets
    for axis in picked[1:]:
        index = index * x.shape[axis] + op.Mod(
            _index_at(offsets, strides[axis]), op.Max(op.tensor(x.shape[axis]), 1)
        )
    sizes = [[y.shape[axis] for axis in axes] for axes in (before, picked, after)]
    y = y.permute([*before, *picked, *after])
    y = y if len(picked) == 1 else y.reshape([*sizes[0], math.prod(sizes[1]), *sizes[2]])
    return op.Gather(y, index, axis=len(before)).reshape(out.shape)


@rule("pick along")
def gather(x: Tensor, offsets: Tensor, *, axis: int, shape: Sequence[Any]) -> Tensor:
    return op.GatherElements(x, op.Expand(_index_at(offsets, strides_of(x.shape)[axis]), shape), axis=axis)


@rule("one_hot")
def one_hot(labels: Tensor, *, classes: Any) -> Tensor:
    require_below(labels, classes)
    return op.Equal(labels.unsqueeze(-1), steps(classes)).to(INT64)


@rule("scatter places")
def places_of(index: Tensor, *, shape: Sequence[Any], axis: int) -> Tensor:
    require_below(index, shape[axis])
    places = [
        _times(index if k == axis else steps(n).unsqueeze(*range(1, index.ndim - k)), stride)
        for k, (n, stride) in enumerate(zip(index.shape, strides_of(shape), strict=True))
    ]
    return sum(places[1:], places[0])


def combined(x: Tensor, index: Tensor, source: Tensor, axis: int, ndim: int, reduce: str = "sum") -> Tensor:
    """Combines each slice of `source` along an axis with the slice of x that the vector `index` names."""
    places = op.Expand(index.flat().unsqueeze(*range(1, ndim - axis)), op.Shape(source))
    return op.ScatterElements(x, places, source, axis=axis, reduction=_REDUCTIONS[reduce])


@rule("scatter", "scatter_reduce")
def scatter(
    x: Tensor, index: Tensor, source: Tensor, *, axis: int | None, reduce: str, x_ties: bool = True
) -> Tensor:
    if axis is None:
        return combined(x.flat(), index, source.flat(), 0, 1, reduce).reshape(x.shape)
    require_below(index, x.shape[axis])
    return combined(x, index, source, axis, x.ndim, reduce)


@rule("masked_scatter turns")
def turns(mask: Tensor, *, size: Any) -> Tensor:
    return op.Max(op.CumSum(mask.flat().to(INT64), 0) - 1, 0).reshape(mask.shape)


@rule("sparse product")
def sparse_product(
    x: Tensor, rows: Tensor, columns: Tensor, values: Tensor, *, axis: int, m: int, repeated: bool, out: Spec
) -> Tensor:
    terms = op.Gather(x, columns, axis=axis) * values.unsqueeze(*range(1, x.ndim - axis))
    return combined(op.Expand(op.tensor(0, x.dtype), out.shape), rows, terms, axis, x.ndim)


def runs_of(starts: Tensor, total: Any) -> Tensor:
    """For each of `total` rows, the number of the last of the rising `starts` that is not after it, or else -1."""
    bounds = op.Concat([0], starts, [total], axis=0)
    op.require(
        bounds.part(0, 0, -1) <= bounds.part(0, 1, 2**62), "offsets must rise, and lie within the rows"
    )
    counts = combined(op.Expand(0, [total + 1]), starts, op.Expand(1, op.Shape(starts)), 0, 1)
    return op.CumSum(counts.part(0, 0, -1), 0) - 1


@rule("segment_reduce")
def segments(bounds: Tensor, *, n: Any, are_offsets: bool) -> Tensor:
    if not are_offsets:
        op.require(op.Equal(bounds.sum(0), n), "the lengths must add up to the size of the axis")
        return runs_of(op.CumSum(bounds, 0, exclusive=1), n)
    numbers = runs_of(bounds, n)
    return op.Where(numbers < 0, bounds.shape[0] - 1, numbers)


@rule("sequence_positions")
def positions(offsets: Tensor, *, total: Any) -> Tensor:
    numbers = runs_of(offsets, total)
    op.require(numbers >= 0, "offsets must start at 0")
    return steps(total) - op.Gather(offsets, numbers)


@rule("searchsorted")
def search(boundaries: Tensor, x: Tensor, *, right: bool) -> Tensor:
    """A binary search, which decides each bit of the result in turn."""
    n, found = boundaries.shape[-1], op.Expand(0, x.shape)
    for bit in reversed(range(32 if is_symbolic(n) else n.bit_length())):
        more = found + (1 << bit)
        last = op.Min(more, n) - 1
        edge = (
            op.Gather(boundaries, last)
            if boundaries.ndim == 1
            else op.GatherElements(boundaries, last, axis=-1)
        )
        found = op.Where((more <= n) & ~(edge > x if right else edge >= x), more, found)
    return found
