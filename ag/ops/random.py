"""The random stream, and dropout. A draw depends only on the graph's key, its number and the element's position."""

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.native.hashes import mix
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import Spec


def stream(key: Pointer, draw: Pointer) -> np.uint64:
    """In a kernel whose operands `key` and `draw` came from `Recorder.draw`: the start of its random numbers."""
    return mix(mix(np.uint64(key[0])) + np.uint64(draw[0]))


def random_bits(start: np.uint64, i: int) -> np.uint64:
    """Word i of a stream."""
    return mix(start + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15))


def uniform(start: np.uint64, i: int) -> float:
    """Number i of a stream, from 0 up to but without 1. It is the same in float32 and float64."""
    bits = random_bits(start, i) >> np.uint64(40)
    return np.float32(np.int32(bits)) * 5.9604644775390625e-08  # type: ignore[return-value]


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"the probability of dropout must be between 0 and 1, got {p}")
    return float(p)


def _plan(x: Spec, key: Spec, draw: Spec, *, p: float) -> Result:
    return Result(x.shape, x.dtype, p=p, scale=1 / (1 - p) if p < 1 else 0.0)


def _dropout(
    out: Pointer, x: Pointer, key: Pointer, draw: Pointer, strip: tuple[int, int], p: float, scale: float
) -> None:
    start = stream(key, draw)
    for i in range(strip[0], strip[1]):
        out[i] = x[i] * (0.0 if uniform(start, i) < p else scale)


def _dropout_backward(
    d_out: Pointer, d_x: Pointer, unset_x: int, key: Pointer, draw: Pointer, strip: tuple[int, int], p: float,
    scale: float,
) -> None:  # fmt: skip
    start = stream(key, draw)
    for i in range(strip[0], strip[1]):
        share = d_out[i] * (0.0 if uniform(start, i) < p else scale)
        d_x[i] = share if unset_x else d_x[i] + share


def _same_mask(g: Node, out: Node, x: Node, key: Node, draw: Node, *, p: float) -> Node:
    return _DROPOUT(g, key, draw, p=p)


_DROPOUT = Operator(
    "dropout",
    _plan,
    _dropout,
    _dropout_backward,
    vjp=by_operand(x=_same_mask),
    x=FLOAT,
    key=INDEX,
    draw=INDEX,
)


def _drops(x: Node, p: float, training: bool | None) -> bool:
    return check_probability(p) > 0 and bool(x.graph.training if training is None else training)


def dropout(x: Operand, p: float = 0.5, training: bool | None = None, inplace: bool = False) -> Node:
    """In a training graph, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    In any other graph it returns `x`. `training` overrides the graph's mode, and `inplace` has no effect.
    (Srivastava et al., 2014)
    """
    (x,) = as_nodes("dropout", x)
    return _DROPOUT(x, *x._recorder.draw(), p=float(p)) if _drops(x, p, training) else x


def dropout2d(x: Operand, p: float = 0.5, training: bool | None = None, inplace: bool = False) -> Node:
    """`dropout` of whole channels of (batch, channels, ...). (Tompson et al., 2015)"""
    (x,) = as_nodes("dropout2d", x)
    if x.ndim < 2:
        raise ValueError(f"dropout2d: the input must have shape (batch, channels, ...), got {x.shape}")
    if not _drops(x, p, training):
        return x
    return x * dropout(x.new_ones(x.shape[:2] + (1,) * (x.ndim - 2)), p, True)
