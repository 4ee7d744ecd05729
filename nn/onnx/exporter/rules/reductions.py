"""Operators along axes. Many of ours take their operand as runs of n elements, or blocks of n rows of `width`."""

import math
from collections.abc import Sequence
from typing import Any

from ag.backend import INT64, Spec, surely_equal
from nn.onnx.exporter.builder import Tensor, op, steps
from nn.onnx.exporter.registry import RULES, rule
from nn.onnx.exporter.rules.shapes import axes_of, swapped


@rule("sum", "mean", "sum of squares")
def total(x: Tensor, *, dims: Any, keepdim: bool, mean: bool, out: Spec, squares: bool = False) -> Tensor:
    axes, terms = axes_of(x, dims), x.to(out.dtype)
    if x.dtype == INT64:  # ONNX Runtime would add them as floats, but not in a running sum.
        for axis in axes:
            terms = op.CumSum(op.Pad(terms, [1, 0], None, [axis]), axis).part(axis, -1, 2**62)
        return terms.reshape(out.shape)
    result = (terms * terms if squares else terms).sum(*axes, keep=bool(keepdim))
    return result / math.prod(x.shape[axis] for axis in axes) if mean else result


def _blocks(x: Tensor, n: Any, shape: Sequence[Any], width: Any = 1) -> Tensor:
    """What is to be reduced is then axis 1."""
    if surely_equal(width, 1):
        return x.reshape([math.prod(shape), n])
    return x.reshape([math.prod(shape) // width, n, width])


@rule("prod")
def product(x: Tensor, *, n: Any, shape: Sequence[Any], width: Any = 1) -> Tensor:
    blocks = _blocks(x, n, shape, width)
    if x.dtype != INT64:
        return op.ReduceProd(blocks, [1]).reshape(shape)
    # ONNX Runtime would multiply integers as floats.
    factors = op.Pad(swapped(blocks, blocks.ndim, 0, 1), [1, 0], 1, [0])
    return op.scan(lambda a, b: [a * b, b], [op.Gather(factors, 0)], [factors], False)[0].reshape(shape)


@rule("argmax", "argmin")
def position(x: Tensor, *, n: Any, shape: Sequence[Any], largest: bool, width: Any = 1) -> Tensor:
    return op.add("ArgMax" if largest else "ArgMin", _blocks(x, n, shape, width), axis=1).reshape(shape)


@rule("extremes of columns")
def extreme(x: Tensor, *, axis: int, keepdim: bool, sign: float) -> Tensor:
    found = op.add("ReduceMax" if sign > 0 else "ReduceMin", x, [axis], keepdims=bool(keepdim))
    if x.dtype.kind != "f":
        return found
    return found + op.Where(op.IsNaN(x), x, 0).sum(axis, keep=bool(keepdim))  # A runtime may pass over NaN.


@rule("argsort", "topk")
def order(x: Tensor, *, k: int | None, descending: bool) -> Tensor:
    if not x.ndim:
        return op.tensor(0)
    return op.TopK(x, [x.shape[-1] if k is None else k], largest=descending, outputs=2)[1]


@rule("sparsemax")
def sparsemax(x: Tensor) -> Tensor:
    """The threshold is the largest of those that the first 1, 2, 3... elements in falling order would give."""
    rows = x if x.ndim else x.reshape([1])
    rows, n = rows - op.ReduceMax(rows, [-1]), rows.shape[-1]
    sums = op.CumSum(op.TopK(rows, [n], outputs=2)[0], op.tensor(-1))
    return op.Relu(rows - op.ReduceMax((sums - 1) / (steps(n) + 1).to(x.dtype), [-1])).reshape(x.shape)


def _on_last_axis(kind: str) -> Any:
    return lambda x: op.add(kind, x) if x.ndim else op.add(kind, x.flat()).reshape(())


RULES.update(
    dict.fromkeys(
        ("amax", "amin"),
        lambda x, *, n, shape, sign: extreme(_blocks(x, n, shape), axis=1, keepdim=False, sign=sign).reshape(
            shape
        ),
    )
    | {
        "cumsum": lambda x, *, axis: op.CumSum(x, op.tensor(axis)) if x.ndim else x,
        "log_softmax": _on_last_axis("LogSoftmax"),
        "logsumexp": lambda x, *, n, shape: op.ReduceLogSumExp(_blocks(x, n, shape), [1]).reshape(shape),
        "softmax": _on_last_axis("Softmax"),
        "softmax of columns": lambda x, *, axis, logs: op.add(
            "LogSoftmax" if logs else "Softmax", x, axis=axis
        ),
    }
)
