"""Distances between all pairs of rows."""

import functools
import math

from ag.core.broadcast import broadcast_shapes
from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.summation import SHORT, carry, finish, summing
from ag.native.jit.intrinsics import Pointer, larger
from ag.ops.statistics import root
from ag.runtime.plan import Result
from ag.runtime.spec import Spec

_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
_MOST_ROWS_WITHOUT_PRODUCT = 25  # PyTorch's limit.

_squares = summing(lambda j, a, b: (a[j] - b[j]) * (a[j] - b[j]))
_sizes = summing(lambda j, a, b: abs(a[j] - b[j]))
_powers = summing(lambda j, a, b, p: math.pow(abs(a[j] - b[j]), p) if a[j] - b[j] != 0.0 else 0.0)


def _plan(x1: Spec, x2: Spec, *, p: float) -> Result:
    *batch, m, width = x1.shape
    n = x2.shape[-2]
    return Result(
        (*batch, m, n),
        x1.dtype,
        count=math.prod(batch),
        m=m,
        n=n,
        width=width,
        p=float(p),
        repeated=max(m, n) > SHORT,
    )


def _distance(a: Pointer, b: Pointer, width: int, p: float) -> float:
    if p == 2.0:
        return math.sqrt(_squares(width, a, b))
    if p == 1.0:
        return _sizes(width, a, b)
    if p == math.inf:
        most = 0.0
        for j in range(width):
            most = larger(most, abs(a[j] - b[j]))
        return most
    total = _powers(width, a, b, p)
    return total if p == 0.0 else math.pow(total, 1.0 / p)


def _forward(
    out: Pointer, x1: Pointer, x2: Pointer, count: int, m: int, n: int, width: int, p: float
) -> None:
    for row in range(count * m):
        for k in range(n):
            out[row * n + k] = _distance(x1 + row * width, x2 + (row // m * n + k) * width, width, p)


def _add_slopes(
    d_a: Pointer, a: Pointer, b: Pointer, width: int, p: float, distance: float, g: float
) -> None:
    """Adds `g` times the gradient of the distance with respect to `a`."""
    if p == 2.0:
        scale = g / distance
        for j in range(width):
            d_a[j] += scale * (a[j] - b[j])
    elif p == 1.0 or p == math.inf:
        least = 0.0 if p == 1.0 else distance
        for j in range(width):
            d_a[j] += (g if a[j] > b[j] else -g if a[j] < b[j] else 0.0) if abs(a[j] - b[j]) >= least else 0.0
    else:
        for j in range(width):
            if a[j] != b[j]:
                d_a[j] += g * math.copysign(math.pow(abs(a[j] - b[j]) / distance, p - 1.0), a[j] - b[j])


def _backward(
    d_out: Pointer, out: Pointer, x1: Pointer, x2: Pointer, d_x1: Pointer, d_x2: Pointer,
    count: int, m: int, n: int, width: int, p: float, repeated: int,
) -> None:  # fmt: skip
    totals = 0
    if p:
        for row in range(count * m):
            for k in range(n):
                pair, first, second = row * n + k, row * width, (row // m * n + k) * width
                for side in range(2):
                    d_own, own, other = (d_x2, second, x1 + first) if side else (d_x1, first, x2 + second)
                    if d_own and out[pair] != 0.0:
                        _add_slopes(
                            d_own + own, (x2 if side else x1) + own, other, width, p, out[pair], d_out[pair]
                        )
                        if repeated:
                            totals = carry(totals, pair, d_own + own, width)
    finish(totals)


def _gradient(first: bool, g: Node, out: Node, x1: Node, x2: Node, *, p: float) -> Node | None:
    if p == 0:
        return None
    differences, distances = x1.unsqueeze(-2) - x2.unsqueeze(-3), out.unsqueeze(-1)
    if p == 1:
        slopes = differences.sign()
    elif p == math.inf:
        slopes = differences.sign() * (differences.abs() >= distances)
    else:
        slopes = differences / distances.masked_fill(distances == 0, math.inf)
        if p != 2:
            slopes = slopes.sign() * slopes.abs().masked_fill(slopes == 0, 1) ** (p - 1)
    shares = g.unsqueeze(-1) * slopes
    return shares.sum(-2) if first else -shares.sum(-3)


_VJP = by_operand(x1=functools.partial(_gradient, True), x2=functools.partial(_gradient, False))
_CDIST = Operator("cdist", _plan, _forward, _backward, vjp=_VJP, x1=FLOAT, x2=FLOAT)


def cdist(x1: Operand, x2: Operand, p: float = 2.0, compute_mode: str = _MODES[0]) -> Node:
    """The p-norm of each difference of rows: (..., m, width) and (..., n, width) give (..., m, n).

    For p = 2 and more than 25 rows it uses a matrix product, which is fast but loses the digits of small distances.
    `compute_mode="donot_use_mm_for_euclid_dist"` prevents that, and "use_mm_for_euclid_dist" forces it.
    """
    x1, x2 = as_nodes("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"cdist: expected shapes (..., m, width) and (..., n, width), got {x1.shape} and {x2.shape}"
        )
    if not p >= 0:
        raise ValueError(f"cdist: p must not be negative, got {p}")
    if compute_mode not in _MODES:
        raise ValueError(f"cdist: compute_mode must be one of {', '.join(_MODES)}; got {compute_mode!r}")
    try:
        batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    except ValueError as error:
        raise ValueError(f"cdist: the batch {error}") from None
    many = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_WITHOUT_PRODUCT
    if p == 2 and (compute_mode == _MODES[1] or (compute_mode == _MODES[0] and many)):
        squares = x1.square().sum(-1, keepdim=True) + x2.square().sum(-1).unsqueeze(-2)
        return root(((-2 * x1) @ x2.mT + squares).relu())
    x1, x2 = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (x1, x2))
    return _CDIST(x1, x2, p=p)
