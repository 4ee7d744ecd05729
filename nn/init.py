"""Initial values. Each function takes a shape and returns a new array: `nn.Param(init.orthogonal((8, 8)))`.

A weight's shape is (fan_out, fan_in, kernel...), as in PyTorch. `nn.manual_seed` seeds them all.
"""

import math
import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ag.backend import exports, float_type, module_getattr
from nn.core import hints

__all__ = [
    "achlioptas",
    "calculate_gain",
    "constant",
    "identity",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "orthogonal",
    "sparse",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

globals()["__getattr__"] = module_getattr(__name__, hints.INIT)
exports.offer(__name__)

_Shape = int | Sequence[int]
_Fan = Literal["fan_in", "fan_out"]

_random = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Seeds the initializers, so that a model that is built next starts with the same values each time."""
    global _random
    _random = np.random.default_rng(operator.index(seed) % 2**64)


def _sizes(shape: _Shape, at_least: int = 0) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in sizes):
        raise ValueError(f"sizes must be whole numbers from 0, got {shape}")
    if len(sizes) < at_least:
        raise ValueError(f"this initializer needs a shape with {at_least} axes or more, got {shape}")
    return sizes


def _fans(shape: _Shape) -> dict[str, int]:
    fan_out, fan_in, *kernel = _sizes(shape, 2)
    return {"fan_in": max(fan_in * math.prod(kernel), 1), "fan_out": max(fan_out * math.prod(kernel), 1)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation. `param` is the slope of "leaky_relu"."""
    gains = dict.fromkeys(
        ("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid"), 1.0
    )
    slope = 0.01 if param is None else param
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 0.75}
    if nonlinearity not in gains:
        raise ValueError(f"no gain is known for {nonlinearity!r}; choose from {', '.join(gains)}")
    return gains[nonlinearity]


def constant(shape: _Shape, value: float, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """The same value everywhere."""
    return np.full(_sizes(shape), value, float_type(dtype))


def uniform(shape: _Shape, a: float = 0.0, b: float = 1.0, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Uniform between `a` and `b`."""
    if not a <= b:
        raise ValueError(f"uniform needs a <= b, got {a} and {b}")
    values = _random.random(_sizes(shape), float_type(dtype))
    values *= b - a
    values += a
    return values


def normal(
    shape: _Shape, mean: float = 0.0, std: float = 1.0, *, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Gaussian."""
    if not std >= 0:
        raise ValueError(f"std must not be negative, got {std}")
    values = _random.standard_normal(_sizes(shape), float_type(dtype))
    values *= std
    values += mean
    return values


def xavier_uniform(shape: _Shape, gain: float = 1.0, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Uniform within `gain * sqrt(6 / (fan_in + fan_out))` (Glorot and Bengio, 2010)."""
    bound = gain * math.sqrt(6 / sum(_fans(shape).values()))
    return uniform(shape, -bound, bound, dtype=dtype)


def xavier_normal(shape: _Shape, gain: float = 1.0, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Gaussian with the deviation `gain * sqrt(2 / (fan_in + fan_out))` (Glorot and Bengio, 2010)."""
    return normal(shape, 0, gain * math.sqrt(2 / sum(_fans(shape).values())), dtype=dtype)


def _kaiming_std(shape: _Shape, a: float, mode: _Fan, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(shape)[mode])


def kaiming_uniform(
    shape: _Shape,
    a: float = 0,
    mode: _Fan = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Uniform within `gain * sqrt(3 / fan)` (He et al., 2015). `a` is the slope of "leaky_relu"."""
    bound = math.sqrt(3) * _kaiming_std(shape, a, mode, nonlinearity)
    return uniform(shape, -bound, bound, dtype=dtype)


def kaiming_normal(
    shape: _Shape,
    a: float = 0,
    mode: _Fan = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Gaussian with the deviation `gain / sqrt(fan)` (He et al., 2015). `a` is the slope of "leaky_relu"."""
    return normal(shape, 0, _kaiming_std(shape, a, mode, nonlinearity), dtype=dtype)


def orthogonal(shape: _Shape, gain: float = 1.0, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Orthonormal rows or columns, whichever are fewer, times `gain` (Saxe et al., 2013)."""
    rows, *rest = sizes = _sizes(shape, 2)
    columns = math.prod(rest)
    q, r = np.linalg.qr(_random.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diag(r))  # Without the signs, some matrices would be likelier than others.
    return np.ascontiguousarray(q.T if rows < columns else q, float_type(dtype)).reshape(sizes)


def identity(shape: _Shape, gain: float = 1.0, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A matrix with `gain` on its diagonal."""
    rows, columns, *rest = _sizes(shape, 2)
    if rest:
        raise ValueError(f"identity needs the shape of a matrix, got {shape}")
    return (gain * np.eye(rows, columns)).astype(float_type(dtype))


def achlioptas(shape: _Shape, *, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A sparse random projection: sqrt(3) times -1, 0 or 1, with odds of 1 : 4 : 1 (Achlioptas, 2003)."""
    values = np.array([-1, 0, 0, 0, 0, 1]) * math.sqrt(3)
    return _random.choice(values.astype(float_type(dtype)), _sizes(shape))


def sparse(
    shape: _Shape,
    sparsity: float,
    std: float = 0.01,
    *,
    spectral_radius: float | None = None,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """A Gaussian matrix in which the share `sparsity` of each column is zero (Martens, 2010).

    With `spectral_radius` it must be square, and is scaled so that its largest eigenvalue has that size, as for
    an echo state network.
    """
    sizes = _sizes(shape, 2)
    if len(sizes) != 2 or not 0 <= sparsity <= 1:
        raise ValueError(
            f"sparse needs the shape of a matrix and a sparsity from 0 to 1, got {shape} and {sparsity}"
        )
    ranks = _random.random(sizes).argsort(axis=0)
    values = np.where(ranks < math.ceil(sparsity * sizes[0]), 0, normal(sizes, 0, std, dtype=np.float64))
    if spectral_radius is not None:
        if sizes[0] != sizes[1]:
            raise ValueError(f"only a square matrix has a spectral radius, got {shape}")
        radius = np.abs(np.linalg.eigvals(values)).max(initial=0)
        if radius <= 1e-6 * std:
            raise ValueError(
                f"with a sparsity of {sparsity}, the matrix has no eigenvalue to scale; lower it"
            )
        values *= spectral_radius / radius
    return values.astype(float_type(dtype))
