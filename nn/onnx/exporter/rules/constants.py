"""Constants that are computed from sizes that vary."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.backend import FLOAT32, FLOAT64, INT64, Computed
from nn.onnx.exporter.builder import Tensor, UnsupportedError, op, steps


def _range(start: Any, step: Any, n: Any, dtype: np.dtype) -> Tensor:
    wide = INT64 if isinstance(start, int) and isinstance(step, int) else FLOAT64
    return (steps(n).to(wide) * step + start).to(dtype)


def _future_mask(size: Any, dtype: Any) -> Tensor:
    return op.Trilu(op.Expand(op.tensor(-math.inf, dtype or FLOAT32), [size, size]), op.tensor(1))


def _sinusoids(layer: Any, length: Any, start: Any, dtype: np.dtype) -> Tensor:
    features = np.arange(layer.dim)
    angles = _range(start, 1, length, FLOAT64).unsqueeze(1) * layer.base ** (-2 * (features // 2) / layer.dim)
    return op.Where(features % 2 == 1, op.Cos(angles), op.Sin(angles)).to(dtype)


# By the names of the functions that compute them for our own runtime.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "as_array": lambda x, floats=FLOAT32: op.tensor(x, floats if isinstance(x, float) else INT64),
    "number_as_array": lambda x, dtype: op.tensor(x, dtype),
    "_array": lambda name, x, dtype: op.tensor(x, dtype or (FLOAT32 if isinstance(x, float) else INT64)),
    "_steps": _range,
    "array_of": lambda shape, *sizes: op.tensor(sizes).reshape(shape),
    "_future_mask": _future_mask,
    "SinusoidalPositions._typed_table": _sinusoids,
}


def computed(source: Computed) -> Tensor:
    function: Any = source.function
    if function.__qualname__ not in _FUNCTIONS:
        raise UnsupportedError(f"the constant that {function.__qualname__} computes from sizes")
    owner = [function.__self__] if hasattr(function, "__self__") else []
    return _FUNCTIONS[function.__qualname__](*owner, *source.arguments)
