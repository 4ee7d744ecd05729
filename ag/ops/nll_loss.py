"""The negative log-likelihood of labels, as one operator."""

import operator

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.native.jit.intrinsics import Pointer
from ag.ops.cross_entropy import check_reduction, explain_label, uncounted
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, Spec


def _plan(scores: Spec, target: Spec, weight: Spec | None, *, ignore_index: int, reduction: str) -> Result:
    """The classes are the last axis of `scores`. `nn.nll_loss` has checked the shapes."""
    n = scores.shape[-1]
    assert target.shape == scores.shape[:-1] and (weight is None or weight.shape == (n,))
    check_reduction(reduction)
    return Result(
        target.shape if reduction == "none" else (),
        scores.dtype,
        rows=target.size,
        n=n,
        ignored=operator.index(ignore_index),
        reduces=reduction != "none",
        averages=reduction == "mean",
        divisor=Scratch(1, FLOAT64),
        slopes=Scratch(n if weight else 0, FLOAT64),
    )


def _forward(
    out: Pointer, scores: Pointer, target: Pointer, weight: Pointer, divisor: Pointer, rows: int, n: int,
    ignored: int, reduces: int, averages: int,
) -> int:  # fmt: skip
    total = total_weight = np.float64(0)
    for row in range(rows):
        label, loss = target[row], 0.0
        if label != ignored:
            if label < 0 or label >= n:
                return 1
            share = weight[label] if weight else 1.0
            loss = -share * scores[row * n + label]
            total_weight += share
        total += loss
        if not reduces:
            out[row] = loss
    divisor[0] = total_weight if averages else 1.0
    if reduces:
        out[0] = total / divisor[0]
    return 0


def _backward(
    d_out: Pointer, out: Pointer, scores: Pointer, d_scores: Pointer, target: Pointer, weight: Pointer,
    d_weight: Pointer, divisor: Pointer, slopes: Pointer, rows: int, n: int, ignored: int, reduces: int, averages: int,
) -> None:  # fmt: skip
    for j in range(n if d_weight else 0):
        slopes[j] = 0.0
    for row in range(rows):
        label, g = target[row], d_out[0 if reduces else row] / divisor[0]
        if label != ignored and d_scores:
            d_scores[row * n + label] -= g * (weight[label] if weight else 1.0)
        if label != ignored and d_weight:  # In a mean, the label's weight is in the divisor too.
            slopes[label] -= g * (scores[row * n + label] + (out[0] if averages else 0.0))
    for j in range(n if d_weight else 0):
        d_weight[j] += slopes[j]


def _gradient(
    g: Node, out: Node, scores: Node, target: Node, weight: Node | None, *, ignore_index: int, reduction: str
) -> Node:
    others = uncounted(scores, target, ignore_index)
    shares = (g.new_ones(()) if weight is None else weight).masked_fill(others, 0)
    g = g / shares.sum() if reduction == "mean" else g
    return (-g.unsqueeze(-1) * shares).masked_fill(others, 0)


def _weight_gradient(
    g: Node, out: Node, scores: Node, target: Node, weight: Node, *, ignore_index: int, reduction: str
) -> Node:
    others = uncounted(scores, target, ignore_index)
    if reduction == "mean":
        g, scores = g / weight.masked_fill(others, 0).sum(), scores + out
    return (-g.unsqueeze(-1) * scores.masked_fill(others, 0)).masked_fill(others, 0)


fused_nll_loss = Operator(
    "nll_loss", _plan, _forward, _backward, explain=explain_label,
    reads={"scores": ("target", "weight"), "weight": ("out", "scores", "target")},
    vjp=by_operand(scores=_gradient, weight=_weight_gradient),
    scores=FLOAT, target=INDEX, weight=FLOAT,
)  # fmt: skip
