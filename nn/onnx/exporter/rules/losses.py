"""The losses that have operators of their own."""

import math
from typing import Any

from nn.onnx.exporter.builder import Tensor, op
from nn.onnx.exporter.registry import RULES, rule
from nn.onnx.exporter.rules.elementwise import expm1, log1p, soft_relu
from nn.onnx.exporter.rules.indexing import require_below


@rule("weigh")
def _times(share: Tensor, term: Tensor) -> Tensor:
    """Their product, in which zero times infinity is zero."""
    return op.Where(op.Equal(share, 0) & ~op.IsNaN(term), 0, share * term)


RULES.update(
    {
        "binary_cross_entropy": lambda p, y: (y - 1) * op.Max(log1p(-p), -100) - y * op.Max(op.Log(p), -100),
        "binary_cross_entropy_with_logits": lambda x, y, weight: (
            _times(weight * y, soft_relu(-x)) + _times(1 - y, soft_relu(x))
        ),
        "focal": lambda log_p, gamma: -log_p * op.Pow(-expm1(log_p), gamma),
        "kl_div": lambda log_q, p: _times(p, op.Where(op.Equal(p, 0), log_q, op.Log(p) - log_q)),
        "kl_div of logs": lambda log_q, log_p: _times(
            op.Exp(log_p), op.Where(op.Equal(log_p, -math.inf), log_q, log_p - log_q)
        ),
        "mse_loss": lambda x, y: op.Pow(x - y, 2),
    }
)


@rule("huber_loss")
def huber(x: Tensor, y: Tensor, delta: Tensor) -> Tensor:
    error = op.Abs(x - y)
    return op.Where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


@rule("check labels")
def checked_labels(target: Tensor, *, classes: Any, ignore_index: int) -> Tensor:
    labels = op.Where(op.Equal(target, ignore_index), 0, target)
    require_below(labels, classes)
    return labels


@rule("nll_loss")
def label_loss(
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    classes = logs.shape[-1]
    labels = checked_labels(target, classes=classes, ignore_index=ignore_index)
    ignored, weighed = op.Equal(target, ignore_index), logs if weight is None else logs * weight
    losses = -op.GatherElements(weighed, labels.unsqueeze(-1), axis=-1).sum(-1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * weighed.sum(-1) / classes
    losses = op.Where(ignored, 0, losses)
    if reduction == "none":
        return losses
    shares = op.Where(ignored, 0, op.tensor(1, logs.dtype) if weight is None else op.Gather(weight, labels))
    return losses.flat().sum(0) / (shares.flat().sum(0) if reduction == "mean" else 1)


@rule("cross_entropy")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    logs = op.LogSoftmax(logits).shaped(logits.shape)
    return label_loss(
        logs, target, weight, ignore_index=ignore_index, reduction=reduction, smoothing=smoothing
    )
