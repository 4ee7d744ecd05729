"""Softmax cross-entropy of rows and their labels, as one operator, and the labels of other losses."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.linalg import fill
from ag.kernels.maxima import largest_of
from ag.kernels.scalar import exp, log
from ag.kernels.summation import sum_of, summing
from ag.native.jit.intrinsics import Pointer
from ag.native.jit.specialize import real
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.ops.constructors import arange
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import Spec

_NONE, _SUM, _MEAN = range(3)


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _plan(
    logits: Spec, target: Spec, weight: Spec | None, *, ignore_index: int, reduction: str, smoothing: float
) -> Result:
    if logits.ndim not in (1, 2) or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape (classes,) or (batch, classes), got {logits.shape}")
    classes = logits.shape[-1]
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, got {target.shape}"
        )
    if weight and weight.shape != (classes,):
        raise ValueError(f"{classes} classes need a weight of shape {(classes,)}, got {weight.shape}")
    check_reduction(reduction)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    return Result(
        target.shape if reduction == "none" else (),
        logits.dtype,
        rows=math.prod(target.shape),
        grain=rows_per_part(classes),
        n=classes,
        ignored=operator.index(ignore_index),
        reduction=("none", "sum", "mean").index(reduction),
        smoothing=float(smoothing),
        losses=Scratch(target.size, logits.dtype),
        exps=Scratch(logits.size, logits.dtype),
        sums=Scratch(target.size + 1, logits.dtype),  # Each row's sum of exps, then what a mean divides by.
        slopes=Scratch(classes if weight else 0, np.float64),
    )


_loss_of_all_classes = summing(
    lambda j, x, weight, largest, log_sum: (weight[j] if weight else 1.0) * (log_sum - (x[j] - largest))
)


def _losses_of_rows(
    start: int, stop: int, losses: Pointer, logits: Pointer, target: Pointer, weight: Pointer, exps: Pointer,
    sums: Pointer, n: int, ignored: int, smoothing: float,
) -> None:  # fmt: skip
    for row in range(start, stop):
        x, largest = logits + row * n, largest_of(logits + row * n, n, 1.0)
        for j in range(n):
            exps[row * n + j] = x[j] - largest
        sums[row] = largest
    own = exps + start * n
    for i in range((stop - start) * n):  # One long loop is vectorised even where there are few classes.
        own[i] = exp(own[i])
    for row in range(start, stop):
        label, x, largest, loss = target[row], logits + row * n, sums[row], 0.0
        if label != ignored:
            exp_sum = sums[row] = sum_of(n, exps + row * n)
            log_sum, share = log(exp_sum), weight[label] if weight else 1.0
            loss = (1.0 - smoothing) * share * (log_sum - (x[label] - largest))
            if smoothing > 0.0:
                loss += smoothing * _loss_of_all_classes(n, x, weight, largest, log_sum) / real(n)
        losses[row] = loss


def _forward(
    out: Pointer, logits: Pointer, target: Pointer, weight: Pointer, exps: Pointer, sums: Pointer, losses: Pointer,
    rows: int, grain: int, n: int, ignored: int, reduction: int, smoothing: float,
) -> int:  # fmt: skip
    total = total_weight = np.float64(0)
    for row in range(rows):
        label = target[row]
        if label != ignored:
            if label < 0 or label >= n:
                return 1
            total_weight += weight[label] if weight else 1.0
    sums[rows] = total_weight if reduction == _MEAN else 1.0
    each = out if reduction == _NONE else losses
    parallel_for(
        rows, grain, _losses_of_rows, each, logits, target, weight, exps, sums, n, ignored, smoothing
    )
    if reduction != _NONE:
        for row in range(rows):
            total += losses[row]
        out[0] = total / sums[rows]
    return 0


def _gradients_of_rows(
    start: int, stop: int, d_out: Pointer, d_logits: Pointer, unset: int, target: Pointer, weight: Pointer,
    exps: Pointer, sums: Pointer, rows: int, n: int, ignored: int, reduction: int, smoothing: float,
) -> None:  # fmt: skip
    even, all_weights = smoothing / real(n), real(n)
    if weight and smoothing > 0.0:
        all_weights = sum_of(n, weight)
    fill(d_logits + start * n, 0.0, (stop - start) * n if unset else 0)
    for row in range(start, stop):
        label, d = target[row], d_logits + row * n
        if label == ignored:
            continue
        g = d_out[row if reduction == _NONE else 0] / sums[rows]
        share = (1.0 - smoothing) * (weight[label] if weight else 1.0)
        scale = g * (share + even * all_weights) / sums[row]
        for j in range(n):
            d[j] += scale * exps[row * n + j]
        if smoothing > 0.0:
            for j in range(n):
                d[j] -= g * even * (weight[j] if weight else 1.0)
        d[label] -= g * share


def _add_weight_gradient(
    d_weight: Pointer, d_out: Pointer, out: Pointer, logits: Pointer, target: Pointer, sums: Pointer,
    slopes: Pointer, rows: int, n: int, ignored: int, reduction: int, smoothing: float,
) -> None:  # fmt: skip
    for j in range(n):
        slopes[j] = 0.0
    for row in range(rows):
        label, x = target[row], logits + row * n
        if label == ignored:
            continue
        largest = largest_of(x, n, 1.0)
        g, log_sum = d_out[row if reduction == _NONE else 0] / sums[rows], log(sums[row])
        slopes[label] += g * (1.0 - smoothing) * (log_sum - (x[label] - largest))
        if reduction == _MEAN:  # The label's weight is in the divisor too.
            slopes[label] -= g * out[0]
        if smoothing > 0.0:
            for j in range(n):
                slopes[j] += g * smoothing / real(n) * (log_sum - (x[j] - largest))
    for j in range(n):
        d_weight[j] += slopes[j]


def _backward(
    d_out: Pointer, out: Pointer, logits: Pointer, d_logits: Pointer, unset_logits: int, target: Pointer,
    weight: Pointer, d_weight: Pointer, exps: Pointer, sums: Pointer, slopes: Pointer, rows: int, grain: int, n: int,
    ignored: int, reduction: int, smoothing: float,
) -> None:  # fmt: skip
    if d_logits:
        parallel_for(
            rows, grain, _gradients_of_rows, d_out, d_logits, unset_logits, target, weight, exps, sums, rows, n,
            ignored, reduction, smoothing,
        )  # fmt: skip
    if d_weight:
        _add_weight_gradient(
            d_weight, d_out, out, logits, target, sums, slopes, rows, n, ignored, reduction, smoothing
        )


def uncounted(scores: Node, target: Node, ignore_index: int) -> Node:
    """The mask of all scores but those of the labels that count."""
    labels = target.unsqueeze(-1)
    return (labels != arange(scores.shape[-1], device=scores.graph)) | (labels == ignore_index)


def _gradient(
    g: Node, out: Node, logits: Node, target: Node, weight: Node | None, *, ignore_index: int, reduction: str,
    smoothing: float,
) -> Node:  # fmt: skip
    n, ignored = logits.shape[-1], target.unsqueeze(-1) == ignore_index
    weight = g.new_ones(n) if weight is None else weight
    shares = weight.masked_fill(uncounted(logits, target, ignore_index), 0)
    g = g.unsqueeze(-1) / shares.sum() if reduction == "mean" else g.unsqueeze(-1)
    if smoothing:
        shares = (1 - smoothing) * shares + smoothing / n * weight
    return (g * (logits.softmax(-1) * shares.sum(-1, True) - shares)).masked_fill(ignored, 0)


def _weight_gradient(
    g: Node, out: Node, logits: Node, target: Node, weight: Node, *, ignore_index: int, reduction: str,
    smoothing: float,
) -> Node:  # fmt: skip
    n, ignored = logits.shape[-1], target.unsqueeze(-1) == ignore_index
    others, losses = uncounted(logits, target, ignore_index), -logits.masked_fill(ignored, 0).log_softmax(-1)
    slopes = (1 - smoothing) * losses.masked_fill(others, 0)
    if smoothing:
        slopes = slopes + smoothing / n * losses.masked_fill(ignored, 0)
    if reduction == "mean":
        slopes = (slopes - out.masked_fill(others, 0)) / weight.masked_fill(others, 0).sum()
    return g.unsqueeze(-1) * slopes


def explain_label(
    logits: np.ndarray, target: np.ndarray, weight: object, *, ignore_index: int, **others: object
) -> Exception:
    return _wrong_label(target, classes=logits.shape[-1], ignore_index=ignore_index)


def _wrong_label(target: np.ndarray, *, classes: int, ignore_index: int) -> Exception:
    n, labels = classes, target.ravel()
    at = np.flatnonzero(((labels < 0) | (labels >= n)) & (labels != ignore_index))[0]
    return IndexError(f"label {labels[at]} at position {at} is out of range for {n} classes, 0 to {n - 1}")


fused_cross_entropy = Operator(
    "cross_entropy", _plan, _forward, _backward, explain=explain_label,
    reads={"logits": ("target", "weight"), "weight": ("out", "logits", "target")},
    vjp=by_operand(logits=_gradient, weight=_weight_gradient),
    logits=FLOAT, target=INDEX, weight=FLOAT,
)  # fmt: skip


def _plan_labels(target: Spec, *, classes: int, ignore_index: int) -> Result:
    return Result(
        target.shape, target.dtype, rows=target.size, n=classes, ignored=operator.index(ignore_index)
    )


def _labels(out: Pointer, target: Pointer, rows: int, n: int, ignored: int) -> int:
    for row in range(rows):
        label = 0 if target[row] == ignored else target[row]
        if label < 0 or label >= n:
            return 1
        out[row] = label
    return 0


_LABELS = Operator("check labels", _plan_labels, _labels, explain=_wrong_label, target=INDEX)


def label_checker(name: str) -> Callable[..., Node]:
    """An operator that checks labels in the name of a loss, and turns ignored ones into 0."""
    return functools.partial(_LABELS, label=name)
