"""Draws from distributions. They come from the graph's stream in every mode, and are new at each replay."""

import math
import operator
from typing import Any

import numpy as np

from ag.core.broadcast import broadcast_shapes
from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.kernels.scalar import log
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.specialize import SINGLE, float64_literals, real
from ag.ops.checks import Check
from ag.ops.constructors import Device, DType, graph_of, like, shape_of, type_of
from ag.ops.extremes import topk
from ag.ops.random import random_bits, stream, uniform
from ag.ops.shapes import Sizes, integers
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT32, FLOAT64, INT64, Shape, Spec, float_type


@float64_literals
def _fine_uniform(start: np.uint64, i: int) -> float:
    """As `uniform`, with all 53 bits of a float64."""
    return np.float64(np.int64(random_bits(start, i) >> np.uint64(11))) * 1.1102230246251565e-16


def _uniforms(out: Pointer, key: Pointer, draw: Pointer, n: int) -> None:
    start = stream(key, draw)
    for i in range(n):
        out[i] = uniform(start, i) if SINGLE else _fine_uniform(start, i)


def _sine(x: float) -> float:
    """For |x| up to pi / 2. In float32 it is Taylor's series, which lets the loop be vectorised."""
    if not SINGLE:
        return math.sin(x)
    z = x * x
    return x + x * z * (
        -0.166666667 + z * (8.33333333e-3 + z * (-1.98412698e-4 + z * (2.75573192e-6 - z * 2.50521084e-8)))
    )


def _normals(out: Pointer, key: Pointer, draw: Pointer, n: int) -> None:
    """One coordinate of a point with a random radius and angle (Box and Muller, 1958)."""
    start = stream(key, draw)
    for i in range(n):
        bits = random_bits(start, i)
        u = (real(np.int32(bits >> np.uint64(33))) + 0.5) * 4.656612873077393e-10  # 2**-31
        angle = (real(np.int32(bits)) + 0.5) * 7.314590396335798e-10  # pi / 2**32
        out[i] = math.sqrt(-2.0 * log(u)) * _sine(angle)


def _plan_floats(key: Spec, draw: Spec, *, shape: Shape, dtype: np.dtype) -> Result:
    return Result(shape, float_type(dtype), n=math.prod(shape))


def _plan_integers(key: Spec, draw: Spec, *, shape: Shape, low: int, high: int) -> Result:
    if not -(2**63) <= low < high < 2**63:
        raise ValueError(f"low must be below high, and both must fit in int64; got {low} and {high}")
    return Result(shape, INT64, n=math.prod(shape), low=low, high=high)


def _integers(out: Pointer, key: Pointer, draw: Pointer, n: int, low: int, high: int) -> None:
    start, span = stream(key, draw), np.uint64(high) - np.uint64(low)
    # Without the numbers below this one, each remainder occurs equally often.
    surplus = (np.uint64(0) - span) % span
    for i in range(n):
        at = i
        while random_bits(start, at) < surplus:
            at += n
        out[i] = np.int64(np.uint64(low) + random_bits(start, at) % span)


_RAND = Operator("rand", _plan_floats, _uniforms, key=INDEX, draw=INDEX)
_RANDN = Operator("randn", _plan_floats, _normals, key=INDEX, draw=INDEX)
_RANDINT = Operator("randint", _plan_integers, _integers, key=INDEX, draw=INDEX)


def _draw(name: str, device: Device) -> tuple[Node, Node]:
    graph = graph_of(name, device)
    if graph is None:
        raise TypeError(
            f"{name}: random numbers come from a graph, so pass device=x.device, where x is any node, or an "
            "ag.Graph. For a Param's first value, use nn.init.normal or nn.init.uniform"
        )
    return graph._recorder.draw()


def rand(*sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None) -> Node:
    """Uniform numbers from 0 up to but without 1. `device` is the graph that draws them, such as `x.device`."""
    return _RAND(
        *_draw("rand", device), shape=shape_of("rand", sizes, size), dtype=type_of("rand", dtype, FLOAT32)
    )


def randn(*sizes: Sizes, size: Sizes | None = None, dtype: DType = None, device: Device = None) -> Node:
    """Standard normal numbers. `device` is the graph that draws them, such as `x.device`."""
    shape, dtype = shape_of("randn", sizes, size), type_of("randn", dtype, FLOAT32)
    return _RANDN(*_draw("randn", device), shape=shape, dtype=dtype)


def rand_like(x: Operand, *, dtype: DType = None, device: Device = None) -> Node:
    """`rand` with the shape, type and graph of `x`."""
    shape, dtype, device = like("rand_like", x, dtype, device)
    return _RAND(*_draw("rand_like", device), shape=shape, dtype=dtype)


def randn_like(x: Operand, *, dtype: DType = None, device: Device = None) -> Node:
    """`randn` with the shape, type and graph of `x`."""
    shape, dtype, device = like("randn_like", x, dtype, device)
    return _RANDN(*_draw("randn_like", device), shape=shape, dtype=dtype)


def _randint(name: str, low: int, high: int | None, shape: Shape, dtype: np.dtype, device: Device) -> Node:
    low, high = integers(name, (0, low) if high is None else (low, high))
    drawn = _RANDINT(*_draw(name, device), shape=shape, low=low, high=high)
    return drawn if dtype == INT64 else drawn.to(dtype)


def randint(
    low: int = 0, high: Any = None, size: Sizes | None = None, *, dtype: DType = None, device: Device = None
) -> Node:
    """Integers from `low` up to but without `high`. `randint(high, size)` starts at 0. See `rand` for `device`."""
    if size is None:
        high, size = None, high
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: size must be a tuple, as in randint(0, 10, (3,)); got {size!r}")
    shape, dtype = shape_of("randint", size), type_of("randint", dtype, INT64)
    return _randint("randint", low, high, shape, dtype, device)


def randint_like(
    x: Operand, low: int = 0, high: int | None = None, *, dtype: DType = None, device: Device = None
) -> Node:
    """`randint` with the shape, type and graph of `x`. `randint_like(x, high)` starts at 0."""
    return _randint("randint_like", low, high, *like("randint_like", x, dtype, device))


_CHECK_NORMAL, _CHECK_BERNOULLI = Check("normal"), Check("bernoulli")


def normal(
    mean: Operand = 0.0, std: Operand = 1.0, size: Sizes | None = None, *, dtype: DType = None, device: Device = None
) -> Node:  # fmt: skip
    """Normal numbers for each `mean` and `std`, which broadcast. Two plain numbers need `size` and `device`.

    As in PyTorch, no gradient passes. `mean + std * randn_like(std)` has one.
    """
    if size is not None or not (isinstance(mean, Node) or isinstance(std, Node)):
        if size is None or not (np.isscalar(mean) and np.isscalar(std)):
            raise TypeError("normal: expected a node as mean or std, or two numbers and a size")
        shape, dtype = shape_of("normal", size), type_of("normal", dtype, FLOAT32)
        noise = _RANDN(*_draw("normal", device), shape=shape, dtype=dtype)
        _, mean, std = as_nodes("normal", noise, mean, std)
    else:
        mean, std = as_nodes("normal", mean, std)
        try:
            shape = broadcast_shapes(mean.shape, std.shape)
        except ValueError as error:
            raise ValueError(f"normal: {error}") from None
        dtype = type_of("normal", dtype, FLOAT64 if FLOAT64 in (mean.dtype, std.dtype) else FLOAT32)
        noise = _RANDN(*mean._recorder.draw(), shape=shape, dtype=dtype)
    _CHECK_NORMAL.require(std >= 0, std, "std must not be negative")
    return (mean + std * noise).detach()


def bernoulli(x: Operand, p: float | None = None) -> Node:
    """1 with the probability `x`, and else 0, in the type of `x`. With `p`, `x` gives only the shape and type."""
    x, chance = as_nodes("bernoulli", x, x if p is None else p)
    if p is not None and chance.ndim:
        raise ValueError(f"bernoulli: p must be one number, got shape {chance.shape}")
    _CHECK_BERNOULLI.require((chance >= 0) & (chance <= 1), chance, "probabilities must be from 0 to 1")
    return (rand_like(x, dtype=FLOAT64 if chance.dtype == FLOAT64 else FLOAT32) < chance).to(x.dtype)


def _plan_multinomial(x: Spec, key: Spec, draw: Spec, *, samples: int, replacement: bool) -> Result:
    if x.ndim not in (1, 2) or not x.shape[-1]:
        raise ValueError(f"expected weights of shape (classes,) or (batch, classes), got {x.shape}")
    rows, n, _ = x.around(-1)
    if operator.index(samples) < 1 or (samples > n and not replacement):
        raise ValueError(f"num_samples must be from 1, and without replacement at most {n}; got {samples}")
    if not replacement:
        return Result(x.shape, FLOAT64, kernels=(_priorities, None), rows=rows, n=n, samples=samples)
    return Result((*x.shape[:-1], samples), INT64, rows=rows, n=n, samples=samples, ends=Scratch(n, FLOAT64))


def _count_positive(weights: Pointer, n: int) -> int:
    """0 if any is negative or not finite."""
    count = wrong = 0
    for j in range(n):
        count += weights[j] > 0.0
        wrong += not ((weights[j] >= 0.0) & (weights[j] < math.inf))
    return 0 if wrong else count


def _choose(
    out: Pointer, x: Pointer, key: Pointer, draw: Pointer, ends: Pointer, rows: int, n: int, samples: int
) -> int:
    start = stream(key, draw)
    for row in range(rows):
        weights, total, last = x + row * n, np.float64(0), 0
        if not _count_positive(weights, n):
            return 1
        for j in range(n):
            total += weights[j]
            ends[j] = total
            last = j if weights[j] > 0.0 else last
        if total == math.inf:
            return 1
        for i in range(row * samples, (row + 1) * samples):
            point, low, high = _fine_uniform(start, i) * total, 0, last
            while low < high:
                middle = (low + high) >> 1
                low, high = (low, middle) if point < ends[middle] else (middle + 1, high)
            out[i] = low
    return 0


def _priorities(
    out: Pointer, x: Pointer, key: Pointer, draw: Pointer, rows: int, n: int, samples: int
) -> int:
    """Log-weights plus Gumbel noise. The largest are a sample without replacement, in the order of its draws."""
    start = stream(key, draw)
    for row in range(rows):
        if _count_positive(x + row * n, n) < samples:
            return 1
    for i in range(rows * n):
        noise = -math.log(-math.log(_fine_uniform(start, i)))
        out[i] = math.log(np.float64(x[i])) + noise
    return 0


def _explain_multinomial(x: np.ndarray, *others: np.ndarray, samples: int, replacement: bool) -> Exception:
    if not (valid := np.isfinite(x) & (x >= 0)).all():
        return ValueError(f"weights must be finite and not negative, got {x[~valid][0]!s}")
    counts, least = np.atleast_1d((x > 0).sum(-1)), 1 if replacement else samples
    if counts.min() >= least:
        return ValueError("the sum of the weights is too large for float64")
    return ValueError(f"row {counts.argmin()} has {counts.min()} weights above 0, and needs at least {least}")


_MULTINOMIAL = Operator(
    "multinomial", _plan_multinomial, _choose, explain=_explain_multinomial, x=FLOAT, key=INDEX, draw=INDEX
)


def multinomial(x: Operand, num_samples: int, replacement: bool = False) -> Node:
    """Draws classes in proportion to the weights ([batch,] classes), and gives int64 ([batch,] num_samples)."""
    (x,), (samples,) = as_nodes("multinomial", x), integers("multinomial", [num_samples])
    replacement = bool(replacement) or samples == 1
    drawn = _MULTINOMIAL(x, *x._recorder.draw(), samples=samples, replacement=replacement)
    return drawn if replacement else topk(drawn, samples).indices
