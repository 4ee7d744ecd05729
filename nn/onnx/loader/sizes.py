"""Arithmetic on shapes, which is done at recording, on NumPy arrays.

An array with symbolic sizes holds objects. Those stay symbolic through the functions here, so that one recording of a
compiled model serves every shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

import ag
from ag.backend import INT64, as_array, is_symbolic, placed


def of_sizes(sizes: Sequence[Any]) -> np.ndarray:
    return np.fromiter(sizes, object if any(map(is_symbolic, sizes)) else INT64, len(sizes))


def as_sizes(x: Any) -> np.ndarray:
    """NumPy gives a bare element where it could give an array without axes."""
    if is_symbolic(x):
        return of_sizes([x]).reshape(())
    array = np.asarray(x)
    return of_sizes(list(array.flat)).reshape(array.shape) if array.dtype == object else array


def array_of(shape: tuple[int, ...], *sizes: int) -> np.ndarray:
    return np.array(sizes, INT64).reshape(shape)


def as_node(graph: ag.Graph, x: Any) -> ag.Node:
    if isinstance(x, ag.Node):
        return x
    if not isinstance(x, np.ndarray):
        return graph.wrap(x)
    if x.dtype != object:
        return graph.constant(x)
    return placed("sizes", graph, x.shape, array_of, x.shape, *x.flat)


def wide_type(element: int) -> np.dtype:
    """The type in which nodes hold one of ONNX's."""
    return as_array(np.empty(0, helper.tensor_dtype_to_np_dtype(element))).dtype


def _cast(x: np.ndarray, *, to: int, **others: Any) -> np.ndarray:
    return x if x.dtype == object and wide_type(to) == INT64 else x.astype(wide_type(to))


def _truncated(x: int, y: int) -> int:
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else np.frompyfunc(_truncated, 2, 1)(x, y)


def _remainder(x: np.ndarray, y: np.ndarray, *, fmod: int) -> np.ndarray:
    if not fmod:
        return x % y
    return np.fmod(x, y) if x.dtype.kind == "f" else x - as_sizes(as_sizes(_divide(x, y)) * y)


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, **others: Any) -> np.ndarray:
    return np.arange(
        start.item(), limit.item(), delta.item(), dtype=INT64 if start.dtype == object else start.dtype
    )


def _filled(shape: np.ndarray, *, value: np.ndarray | None = None) -> np.ndarray:
    return np.full(shape.tolist(), np.float32(0) if value is None else as_array(value).reshape(()))


def _product(x: np.ndarray, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> np.ndarray:
    chosen = () if axes is None else tuple(axes)
    return x.prod(chosen if chosen or noop_with_empty_axes else None, keepdims=bool(keepdims))


# The functions of these operators need only what nodes and arrays both have.
SAME_ON_ARRAYS = {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "If", "wrap"}
SAME_ON_ARRAYS |= {"Add", "Sub", "Mul", "Neg", "Abs", "And", "Or", "Not"}
SAME_ON_ARRAYS |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}

ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _divide,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Floor": np.floor,
    "Gather": lambda x, indices, *, axis: x.take(indices.astype(INT64), axis),
    "Max": lambda *parts: functools.reduce(lambda x, y: np.where(x < y, y, x), parts),
    "Min": lambda *parts: functools.reduce(lambda x, y: np.where(y < x, y, x), parts),
    "Mod": _remainder,
    "Range": _range,
    "ReduceProd": _product,
    "Sqrt": np.sqrt,
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Where": np.where,
}
