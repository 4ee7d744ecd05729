"""Reductions that are made of sums: variance, norms, and tests of masks."""

import math

from ag.core.broadcast import broadcast_shapes
from ag.core.elementwise import Elementwise
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.ops.rows import axes_of
from ag.ops.sums import sum_of_squares
from ag.runtime.spec import BOOL, Dims, spec

# Where a norm or a deviation is 0, its gradient is taken to be 0 too. That is written as a square root, whose own
# slope is infinite: a second derivative through this point is then NaN, where 0 would be wrong for a squared norm.
root = Elementwise(
    "root", lambda x: math.sqrt(x), lambda g, out, x: math.sqrt(x) if x == 0.0 else g / (2.0 * out)
)


def _variance(name: str, x: Operand, dim: Dims, correction: float, keepdim: bool) -> Node:
    (x,) = as_nodes(name, x)
    axes = axes_of(name, x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    return sum_of_squares(x - x.mean(axes, keepdim=True), axes, keepdim) / max(count - correction, 0)


@takes_axis
def var(x: Operand, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Node:
    """`sum((x - mean) ** 2) / (count - correction)` over one axis, several, or by default all."""
    return _variance("var", x, dim, correction, keepdim)


@takes_axis
def std(x: Operand, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Node:
    """The square root of `var`."""
    return root(_variance("std", x, dim, correction, keepdim))


def _norm(name: str, x: Node, p: float, dim: Dims, keepdim: bool) -> Node:
    axes = axes_of(name, x, dim)
    if p == 2:
        return root(sum_of_squares(x, axes, keepdim))
    if p == 1:
        return x.abs().sum(axes, keepdim)
    if p == math.inf:
        return x.abs().amax(axes, keepdim)
    raise ValueError(f"{name}: p must be 1, 2 or inf, got {p!r}")


@takes_axis
def norm(x: Operand, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    """The vector norm for p = 1, 2 or inf, over one axis, several, or by default all."""
    return _norm("norm", as_nodes("norm", x)[0], p, dim, keepdim)


@takes_axis
def normalize(x: Operand, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Node:
    """`x / max(norm(x), eps)` along `dim`."""
    (x,) = as_nodes("normalize", x)
    if p == 2 and eps > 1e-18:  # Its square is a float32. Clamping first keeps the root away from 0.
        return x / root(sum_of_squares(x, axes_of("normalize", x, dim), True).clamp(min=eps * eps))
    return x / _norm("normalize", x, p, dim, True).clamp(min=eps)


@takes_axis
def cosine_similarity(x: Operand, y: Operand, dim: int = 1, eps: float = 1e-8) -> Node:
    """The sum along `dim` of `normalize(x) * normalize(y)`. The operands broadcast."""
    x, y = as_nodes("cosine_similarity", x, y)
    try:
        shape = broadcast_shapes(x.shape, y.shape)
        axis = spec(shape, x.dtype).axis(dim) - max(len(shape), 1)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"cosine_similarity: {error}") from None

    def unit(z: Node) -> Node:
        fits = z.ndim >= -axis and z.shape[axis] == shape[axis]
        return normalize(z if fits else z.expand(shape), 2, axis, eps)

    return (unit(x) * unit(y)).sum(axis)


@takes_axis
def any(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """Whether any element is true or nonzero, over one axis, several, or by default all."""
    (x,) = as_nodes("any", x)
    return (x if x.dtype == BOOL else x != 0).sum(axes_of("any", x, dim), keepdim) != 0


@takes_axis
def all(x: Operand, dim: Dims = None, keepdim: bool = False) -> Node:
    """Whether every element is true or nonzero, over one axis, several, or by default all."""
    (x,) = as_nodes("all", x)
    return (~x if x.dtype == BOOL else x == 0).sum(axes_of("all", x, dim), keepdim) == 0
