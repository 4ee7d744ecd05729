"""`x[key]` by NumPy's rules, and the other operators that pick elements by index."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import broadcast_shapes, strides_within
from ag.core.definition import INDEX, ITEMS, MASK
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import linear_in, view_vjp
from ag.ops.arithmetic import add
from ag.ops.strided import picked, strided
from ag.runtime.arrays import as_array
from ag.runtime.plan import Result
from ag.runtime.spec import BOOL, INT64, Shape, Spec
from ag.runtime.view import strides_of
from ag.symbolic.numbers import integer, is_symbolic, surely_equal

# Offsets: checked indices, times the stride of their axis.


def _plan_offsets(index: Spec, *, shape: Shape, axis: int, wraps: bool) -> Result:
    size, stride = shape[axis], strides_of(shape)[axis]
    return Result(index.shape, INT64, n=index.size, lowest=-size if wraps else 0, size=size, stride=stride)


def _offsets(out: Pointer, index: Pointer, n: int, lowest: int, size: int, stride: int) -> int:
    wrong = 0
    for i in range(n):
        at = index[i]
        wrong |= (at < lowest) | (at >= size)
        out[i] = (at + size if at < 0 else at) * stride
    return wrong


def _out_of_range(index: int, shape: Shape, axis: int) -> IndexError:
    return IndexError(f"index {index} is out of range for dim {axis} of shape {shape}")


def _explain_offsets(index: np.ndarray, *, shape: Shape, axis: int, wraps: bool) -> Exception:
    wrong = (index < (-shape[axis] if wraps else 0)) | (index >= shape[axis])
    return _out_of_range(index[wrong][0], shape, axis)


_OFFSETS = Operator("offsets", _plan_offsets, _offsets, explain=_explain_offsets, index=INDEX)


def _plan_mask_offsets(mask: Spec, *, count: int, stride: int) -> Result:
    return Result((count,), INT64, n=mask.size, count=count, stride=stride)


def _mask_offsets(out: Pointer, mask: Pointer, n: int, count: int, stride: int) -> int:
    found = 0
    for i in range(n):
        if found < count:  # A branch on the mask itself could not be predicted.
            out[found] = i * stride
        found += mask[i]
    return 0 if found == count else 1


def _explain_mask(mask: np.ndarray, *, count: int, stride: int) -> Exception:
    return ValueError(
        f"the mask selected {count} elements when it was recorded, and now selects {mask.sum()}"
    )


_MASK_OFFSETS = Operator("index by mask", _plan_mask_offsets, _mask_offsets, explain=_explain_mask, mask=MASK)

# x[key]. As a setting, a key holds ints, None, ..., slices as tuples, and a `_Picker` for each array.


class _Picker(NamedTuple):
    axes: int


class _Selection(NamedTuple):
    """What the slices and integers of a key select. The axes of its arrays go in at `place`."""

    sizes: list[int]
    strides: list[int]
    start: int
    place: int
    picked_axes: list[int]  # The first axis of `x` that each array stands for.


def _width(item: Any) -> int:
    return item.axes if isinstance(item, _Picker) else int(item is not None and item is not ...)


def _sliced(n: int, start: int | None, stop: int | None, step: int | None) -> tuple[int, int, int]:
    """The first index, the count and the step of `range(n)[start:stop:step]`, which would pin symbolic sizes."""
    if (step := 1 if step is None else step) == 0:
        raise ValueError("slice step cannot be zero")
    lowest, highest = (0, n) if step > 0 else (-1, n - 1)

    def clipped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return max(bound + n, lowest) if bound < 0 else min(bound, highest)

    first = clipped(start, lowest if step > 0 else highest)
    span = clipped(stop, highest if step > 0 else lowest) - first
    return first, max(-(-span // step), 0), step


def _select(shape: Shape, key: tuple[Any, ...]) -> _Selection:
    used = sum(map(_width, key))
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for shape {shape}")
    if key.count(...) > 1:
        raise IndexError("an index can hold only one ...")
    dense = strides_of(shape)
    sizes: list[int] = []
    strides: list[int] = []
    picked_axes, places, start, axis = [], {}, 0, 0
    for position, item in enumerate(key if ... in key else (*key, ...)):
        if item is None:
            sizes.append(1)
            strides.append(0)
        elif item is ...:
            stop = axis + len(shape) - used
            sizes += shape[axis:stop]
            strides += dense[axis:stop]
            axis = stop
        elif isinstance(item, _Picker):
            places[position] = len(sizes)
            picked_axes.append(axis)
        elif isinstance(item, tuple):
            first, count, step = _sliced(shape[axis], *item)
            sizes.append(count)
            strides.append(step * dense[axis] if is_symbolic(count) or count > 1 else 0)
            start += first * dense[axis]
        else:
            if not -shape[axis] <= item < shape[axis]:
                raise _out_of_range(item, shape, axis)
            places[position] = len(sizes)
            start += (item + shape[axis] if item < 0 else item) * dense[axis]
        axis += _width(item)
    # The axes of arrays and integers that stand together stay in their place; otherwise they come first.
    together = places and max(places) - min(places) < len(places)
    return _Selection(sizes, strides, start, places[min(places)] if together else 0, picked_axes)


def _plan_slice(x: Spec, *, key: tuple[Any, ...]) -> Result:
    return strided(x, *_select(x.shape, key)[:3])


def _plan_pick(x: Spec, offsets: Spec, *, key: tuple[Any, ...]) -> Result:
    sizes, strides, start, place, _ = _select(x.shape, key)
    hops = [0] * len(sizes)
    sizes[place:place] = offsets.shape
    strides[place:place] = [0] * offsets.ndim
    hops[place:place] = strides_of(offsets.shape)
    return picked(x, sizes, strides, hops, start)


SLICE = Operator("slice", _plan_slice, vjp=view_vjp, x=ITEMS)
_PICK = Operator("pick", _plan_pick, vjp=linear_in("x"), x=ITEMS, offsets=INDEX)


def _bound(value: Any) -> int | None:
    try:
        return None if value is None else integer(value)
    except TypeError:
        raise TypeError(f"slice: bounds must be Python integers, got {type(value).__name__}") from None


def _index_array(item: Any) -> Node | np.ndarray:
    try:
        array = item if isinstance(item, Node) else as_array(item)
    except (TypeError, ValueError) as error:
        raise type(error)(f"index: {error}") from None
    if array.dtype not in (INT64, BOOL):
        found = repr(item) if np.isscalar(item) else array.dtype
        raise TypeError(f"index: indices must be integers or booleans, got {found}")
    # As int64, such an index would count from the end.
    if isinstance(array, np.ndarray) and (array < 0).any() and np.max(item) >= 2**63:
        raise IndexError(f"index: index {np.max(item)} is out of range")
    return array


def index(x: Operand, key: Any) -> Node:
    """`x[key]`. A key holds integers, slices, None, `...`, and arrays or nodes of integers or booleans."""
    items: list[Any] = []
    arrays = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            items.append((_bound(item.start), _bound(item.stop), _bound(item.step)))
        elif item is None or item is ...:
            items.append(item)
        elif isinstance(item, (int, np.integer)) and not isinstance(item, bool):
            items.append(integer(item))
        else:
            arrays.append(array := _index_array(item))
            items.append(_Picker(array.ndim if array.dtype == BOOL else 1))
    return _pick(x, tuple(items), arrays) if arrays else SLICE(x, key=tuple(items))


@functools.lru_cache(1024)
def _picked_axes(x: Spec, key: tuple[Any, ...]) -> list[int]:
    return _select(x.shape, key).picked_axes


def _pick(x: Operand, key: tuple[Any, ...], arrays: list[Node | np.ndarray]) -> Node:
    x, *nodes = as_nodes("index", x, *arrays)
    try:
        axes = _picked_axes(x._spec, key)
    except (IndexError, ValueError) as error:
        raise type(error)(f"index: {error}") from None
    parts = []
    for array, node, axis in zip(arrays, nodes, axes, strict=True):
        if node.dtype == INT64:
            parts.append(_OFFSETS(node, shape=x.shape, axis=axis, wraps=True, label="index"))
            continue
        stop = axis + node.ndim
        if node.shape != x.shape[axis:stop]:
            raise IndexError(
                f"index: a mask of shape {node.shape} does not fit shape {x.shape} at dim {axis}"
            )
        parts.append(_MASK_OFFSETS(node, count=_count(array), stride=math.prod(x.shape[stop:])))
    offsets = parts[0]
    for part in parts[1:]:
        try:
            broadcast_shapes(offsets.shape, part.shape)
        except ValueError as error:
            raise IndexError(f"index: index arrays of {error}") from None
        offsets = add(offsets, part)
    return _PICK(x, offsets, key=key)


def take(x: Node, offsets: Node) -> Node:
    """The elements of the flattened `x` at `offsets`, which must have been checked."""
    return _PICK(x.flatten(), offsets, key=(_Picker(1),))


def places_of(mask: Node) -> Node:
    """The indices at which the flattened `mask` holds."""
    return _MASK_OFFSETS(mask, count=_count(mask), stride=1)


def _count(mask: Node | np.ndarray) -> int:
    try:
        return int(np.count_nonzero(np.asarray(mask)))
    except RuntimeError as error:
        raise RuntimeError(
            "index: the shape of x[mask] depends on the mask's values, so it cannot be compiled; "
            "use ag.where or masked_fill, or pass integer indices"
        ) from error


def axis_of(name: str, x: Node, dim: int) -> int:
    """`dim`, checked and counted from the front, for an operator that needs a real axis."""
    try:
        if not x._spec.ndim:
            raise IndexError(f"a 0-d operand has no dim {dim}")
        return x._spec.axis(dim)
    except (IndexError, TypeError) as error:
        raise type(error)(f"{name}: {error}") from None


@takes_axis
def index_select(x: Operand, dim: int, index: Operand) -> Node:
    """The slices along `dim` that a 1-D `index` lists."""
    x, index = as_nodes("index_select", x, index)
    axis = axis_of("index_select", x, dim)
    if index.ndim > 1:
        raise ValueError(f"index_select: the index must have one axis, got shape {index.shape}")
    index = index if index.ndim else index[None]
    offsets = _OFFSETS(index, shape=x.shape, axis=axis, wraps=False, label="index_select")
    return _PICK(x, offsets, key=((None, None, None),) * axis + (_Picker(1),))


def unexpanded(index: Node) -> Node:
    """If `index` is the result of `expand`, that with a size of 1 on the axes that only repeat it."""
    view = index._tape.plans[index._id].view
    if view is None or view.sizes != index.shape or not index.numel():
        return index
    repeats = [surely_equal(step, 0) and not surely_equal(n, 1) for n, step in zip(*view[:2], strict=True)]
    key = tuple((None, 1 if is_repeat else None, None) for is_repeat in repeats)
    return SLICE(index, key=key) if any(repeats) else index


def _plan_gather(x: Spec, offsets: Spec, *, axis: int, shape: Shape) -> Result:
    strides = strides_of(x.shape)
    strides[axis] = 0
    return picked(x, shape, strides, strides_within(offsets.shape, shape))


_GATHER = Operator("pick along", _plan_gather, vjp=linear_in("x"), x=ITEMS, offsets=INDEX)


@functools.lru_cache(1024)
def fits_within(index: Spec, x: Spec, axis: int | None) -> bool:
    """Whether it has as many axes, and none longer but `axis`."""
    return index.ndim == x.ndim and all(n <= x.shape[k] for k, n in enumerate(index.shape) if k != axis)


@takes_axis
def gather(x: Operand, dim: int, index: Operand) -> Node:
    """For `dim=1`, `out[i, j, k] = x[i, index[i, j, k], k]`. The result has the shape of `index`."""
    x, index = as_nodes("gather", x, index)
    axis = axis_of("gather", x, dim)
    if not fits_within(index._spec, x._spec, axis):
        raise ValueError(
            f"gather: an index of shape {index.shape} does not fit shape {x.shape}: "
            f"it needs as many axes, and none longer but dim {dim}"
        )
    offsets = _OFFSETS(unexpanded(index), shape=x.shape, axis=axis, wraps=False, label="gather")
    return _GATHER(x, offsets, axis=axis, shape=index.shape)


def _plan_one_hot(labels: Spec, *, classes: int) -> Result:
    if integer(classes) < 1:
        raise ValueError(f"num_classes must be at least 1, got {classes}")
    return Result((*labels.shape, classes), INT64, rows=labels.size, n=classes)


def _one_hot(out: Pointer, labels: Pointer, rows: int, n: int) -> int:
    for row in range(rows):
        label = labels[row]
        if label < 0 or label >= n:
            return 1
        for j in range(n):
            out[row * n + j] = j == label
    return 0


def _explain_one_hot(labels: np.ndarray, *, classes: int) -> Exception:
    return IndexError(
        f"label {labels[(labels < 0) | (labels >= classes)][0]} is out of range for {classes} classes"
    )


_ONE_HOT = Operator("one_hot", _plan_one_hot, _one_hot, explain=_explain_one_hot, labels=INDEX)


def one_hot(labels: Operand, num_classes: int) -> Node:
    """Integers (...) become int64 (..., num_classes), with a 1 at each label."""
    return _ONE_HOT(labels, classes=num_classes)
