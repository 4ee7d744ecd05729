"""New values that depend on no operand's elements.

PyTorch's `device=` says where a value lives. Here that is a graph, and `x.device` is the graph of a node.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.core.graph import Graph
from ag.core.node import Node, Operand
from ag.core.parameter import Parameter
from ag.ops.shapes import Sizes, expand, integers
from ag.runtime.arrays import as_array
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, Shape, spec

Device = Graph | str | None
DType = npt.DTypeLike | None


def graph_of(name: str, device: Device) -> Graph | None:
    """None for "cpu", which is the device of NumPy's arrays."""
    if isinstance(device, Graph):
        return device
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    raise TypeError(f"{name}: device must be an ag.Graph, such as x.device, or 'cpu'; got {device!r}")


def shape_of(name: str, size: Any, by_name: Sizes | None = None) -> Shape:
    """From sizes that were given one by one, as one sequence, or as `size=`."""
    if by_name is not None:
        if size:
            raise TypeError(f"{name}: the size is given twice, as {size} and as size={by_name}")
        size = (by_name,)
    shape = integers(name, size[0] if isinstance(size, tuple) and len(size) == 1 else size)
    try:
        return spec(shape, FLOAT64).shape
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def type_of(name: str, dtype: DType, default: np.dtype) -> np.dtype:
    chosen = default if dtype is None else np.dtype(dtype)
    if chosen not in (FLOAT32, FLOAT64, INT64, BOOL):
        raise TypeError(f"{name}: dtype must be float32, float64, int64 or bool, got {chosen}")
    return chosen


def like(name: str, x: Operand, dtype: DType, device: Device) -> tuple[Shape, np.dtype, Device]:
    """The shape, type and device of `x`, where the last two are not given."""
    model = x if isinstance(x, (Node, Parameter)) else _array(name, x, None)
    own = x.graph if isinstance(x, Node) else None
    return model.shape, type_of(name, dtype, model.dtype), own if device is None else device


def _array(name: str, data: Any, dtype: DType) -> np.ndarray:
    try:
        array = as_array(data, FLOAT32 if dtype is None else FLOAT64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    chosen = type_of(name, dtype, array.dtype)
    if chosen == INT64 and array.dtype.kind == "f" and not (fits := np.abs(array) < 2.0**63).all():
        raise ValueError(f"{name}: {array[~fits][0]} does not fit in int64")
    with np.errstate(over="ignore"):
        return array.astype(chosen)


def placed(name: str, device: Device, shape: Shape, function: Callable[..., np.ndarray], *sizes: Any) -> Any:
    """`function(*sizes)`, as an array or as a node. See `Recorder.computed`."""
    graph = graph_of(name, device)
    return function(*sizes) if graph is None else graph._recorder.computed(shape, function, *sizes)


def _filled(name: str, value: Any, shape: Shape, dtype: DType, device: Device) -> Any:
    if isinstance(device, Graph) and type(value) in (int, float) and value in (0, 1):  # These fit any type.
        dtype = type_of(name, dtype, INT64 if type(value) is int else FLOAT32)
        return expand(device._recorder.number(value, dtype), shape)
    element = placed(name, device, (), _array, name, value, dtype)
    if element.ndim:
        raise ValueError(f"{name}: fill_value must be one number, got shape {element.shape}")
    # A recording then holds one element, however large the result is.
    return expand(element, shape) if isinstance(element, Node) else np.full(shape, element)


def tensor(data: npt.ArrayLike, *, dtype: DType = None, device: Device = None) -> Any:
    """A copy of `data`, in which Python's floats are float32. See `zeros` for `device`."""
    array, graph = _array("tensor", data, dtype), graph_of("tensor", device)
    return array if graph is None else graph.constant(array)


def zeros(*sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None) -> Any:
    """Zeros, in float32 by default. Sizes may be given one by one, or as one sequence.

    With a graph as `device`, such as `x.device`, the result is a node. Without one it is a NumPy array.
    """
    return _filled("zeros", 0.0, shape_of("zeros", sizes, size), dtype, device)


def ones(*sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None) -> Any:
    """Ones. See `zeros`."""
    return _filled("ones", 1.0, shape_of("ones", sizes, size), dtype, device)


def full(size: Sizes, fill_value: float, *, dtype: DType = None, device: Device = None) -> Any:
    """One number everywhere, which also gives the type by default. See `zeros` for `device`."""
    return _filled("full", fill_value, shape_of("full", size), dtype, device)


def arange(
    start: float = 0, end: float | None = None, step: float = 1, *, dtype: DType = None, device: Device = None
) -> Any:
    """From `start` up to but without `end`. `arange(n)` starts at 0. See `zeros` for `device`.

    The type is int64 if all three are integers, and otherwise float32.
    """
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = (x.item() if isinstance(x, Node | np.generic) else x for x in bounds)
    if (
        not all(isinstance(x, int) or math.isfinite(x) for x in (start, end, step))
        or step == 0
        or (end - start) * step < 0
    ):
        raise ValueError(f"arange: steps of {step} do not lead from {start} to {end}")
    whole = all(isinstance(x, int) for x in (start, end, step))
    (n,) = shape_of("arange", -((start - end) // step) if whole else math.ceil((end - start) / step))
    chosen = type_of("arange", dtype, INT64 if whole else FLOAT32)
    return placed("arange", device, (n,), _steps, start, step, n, chosen)


def _steps(start: float, step: float, n: int, dtype: np.dtype) -> np.ndarray:
    return (start + step * np.arange(n)).astype(dtype)


def zeros_like(x: Operand, *, dtype: DType = None, device: Device = None) -> Any:
    """Zeros with the shape, type and graph of `x`. An array or a Param gives an array."""
    return _filled("zeros_like", 0, *like("zeros_like", x, dtype, device))


def ones_like(x: Operand, *, dtype: DType = None, device: Device = None) -> Any:
    """Ones. See `zeros_like`."""
    return _filled("ones_like", 1, *like("ones_like", x, dtype, device))


def full_like(x: Operand, fill_value: float, *, dtype: DType = None, device: Device = None) -> Any:
    """One number everywhere. See `zeros_like`."""
    return _filled("full_like", fill_value, *like("full_like", x, dtype, device))
