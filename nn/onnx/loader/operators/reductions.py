"""Operators along axes."""

import math
from collections.abc import Callable
from typing import Any, Literal

import ag
from ag import Node
from nn.onnx.loader.registry import Known, operator

Reduce = Callable[[Node, list[int], bool], Node]


def _reduction(name: str, reduce: Reduce, integers: bool = False) -> None:
    @operator(name, integers=integers)
    def function(x: Node, axes: Known = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Node:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return reduce(x.unsqueeze(0), [0], False)
        return reduce(x, axes or list(range(x.ndim)), bool(keepdims))


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Node, axes: list[int], keepdim: bool) -> Node:
        if x.dtype.kind == "b":
            return (ag.any if largest else ag.all)(x, axes, keepdim)
        if not math.prod(x.shape[k] for k in axes):
            lowest, highest = (-math.inf, math.inf) if x.dtype.kind == "f" else (-(2**63), 2**63 - 1)
            return x.sum(axes, keepdim) + (lowest if largest else highest)
        return (ag.amax if largest else ag.amin)(x, axes, keepdim)

    return reduce


_reduction("ReduceL1", lambda x, axes, keepdim: abs(x).sum(axes, keepdim), integers=True)
_reduction("ReduceL2", lambda x, axes, keepdim: ag.norm(x, 2, axes, keepdim))
_reduction("ReduceLogSum", lambda x, axes, keepdim: x.sum(axes, keepdim).log())
_reduction("ReduceLogSumExp", ag.logsumexp)
_reduction("ReduceMax", _extreme(largest=True), integers=True)
_reduction("ReduceMean", ag.mean)
_reduction("ReduceMin", _extreme(largest=False), integers=True)
_reduction("ReduceProd", ag.prod, integers=True)
_reduction("ReduceSum", ag.sum, integers=True)
_reduction("ReduceSumSquare", lambda x, axes, keepdim: x.square().sum(axes, keepdim), integers=True)


def _position(name: str, find: Callable[..., Node]) -> None:
    @operator(name, integers=True)
    def function(x: Node, *, axis: int, keepdims: int, select_last_index: int = 0) -> Node:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_position("ArgMax", ag.argmax)
_position("ArgMin", ag.argmin)


def _hardmax(x: Node, axis: int) -> Node:
    places = ag.arange(x.shape[axis], device=x.graph).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (x.argmax(axis, True) == places).to(x.dtype)


def _over_classes(name: str, normalize: Callable[[Node, int], Node]) -> None:
    @operator(name)
    def function(x: Node, *, axis: int, opset: int) -> Node:
        """Before opset 13 it takes all the axes from `axis` on as one."""
        axis = range(x.ndim)[axis]
        if opset < 13 and axis < x.ndim - 1:
            return normalize(x.flatten(axis), axis).reshape(x.shape)
        return normalize(x, axis)


_over_classes("Hardmax", _hardmax)
_over_classes("LogSoftmax", ag.log_softmax)
_over_classes("Softmax", ag.softmax)


@operator("CumSum", integers=True)
def running_sum(x: Node, axis: Known, *, exclusive: int, reverse: int) -> Node:
    axis = range(x.ndim)[axis[0] if isinstance(axis, list) else axis]
    x = x.flip(axis) if reverse else x
    x = ag.pad(x, [0, 0] * (x.ndim - 1 - axis) + [1, -1]) if exclusive and x.shape[axis] else x
    return x.cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


@operator("TopK", outputs=2, integers=True)
def top(x: Node, k: Known, *, axis: int, largest: int, sorted: int) -> tuple[Any, ...]:
    return ag.topk(x, k[0], axis, bool(largest))


@operator("LpNormalization")
def unit_length(x: Node, *, axis: int, p: Literal[1, 2]) -> Node:
    length = ag.norm(x, p, axis, True)
    return x / length.masked_fill(length == 0, 1.0)
