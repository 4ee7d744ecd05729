"""Shapes and types of values."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Dims = int | Sequence[int] | None

FLOAT32, FLOAT64, INT64, BOOL, STRING = map(np.dtype, (np.float32, np.float64, np.int64, np.bool_, object))

LARGEST_BYTES = 2**46


class Spec:
    """The shape and dtype of a value. `spec()` shares them, so that they are quick as dictionary keys."""

    __slots__ = ("dtype", "nbytes", "ndim", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        if any(n < 0 for n in shape):
            raise ValueError(f"the shape {shape} has a negative size")
        # Sizes are multiplied in int64 by kernels, also beside a size of 0.
        if math.prod(n or 1 for n in shape) * dtype.itemsize > LARGEST_BYTES or len(shape) > 64:
            raise ValueError(f"the shape {shape} is too large")

    def __repr__(self) -> str:
        return f"{'str' if self.dtype == STRING else self.dtype}{list(self.shape)}"

    def axis(self, dim: int, extra: int = 0) -> int:
        """`dim`, checked and counted from the front. `extra` allows for axes that are being added."""
        ndim = self.ndim + extra or 1  # As in PyTorch, a 0-d value takes 0 and -1.
        if not -ndim <= (axis := operator.index(dim)) < ndim:
            raise IndexError(f"dim {dim} is out of range for shape {self.shape}")
        return axis % ndim

    def axes(self, dims: Dims) -> tuple[int, ...]:
        """Several dims, checked and sorted. None stands for all."""
        if dims is None:
            return tuple(range(self.ndim))
        if type(dims) is int and -self.ndim <= dims < self.ndim:
            return (dims % self.ndim,)
        axes = sorted(map(self.axis, dims if isinstance(dims, (tuple, Sequence)) else [dims]))
        if len(set(axes)) < len(axes):
            raise ValueError(f"dims {dims} name an axis twice")
        return tuple(axes) if self.ndim else ()

    def around(self, dim: int) -> tuple[int, int, int]:
        """The numbers of elements before `dim`, along it, and after it."""
        axis, shape = self.axis(dim), self.shape or (1,)
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@functools.lru_cache(1 << 14)
def spec(shape: Shape, dtype: np.dtype) -> Spec:
    return Spec(shape, dtype)


def float_type(dtype: Any) -> np.dtype:
    if dtype is None or np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, got {dtype and np.dtype(dtype)}")
    return np.dtype(dtype)
