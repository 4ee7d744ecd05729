"""Losses. Each takes predictions and targets, and gives the mean, the sum, or with "none" every term."""

import math
from collections.abc import Callable
from typing import Literal

import ag
from ag import Node, Operand
from ag.backend import as_nodes, ctc, fused_cross_entropy, fused_nll_loss, label_checker
from ag.backend import losses as terms

Reduction = Literal["mean", "sum", "none"]

_CHECKERS = {name: label_checker(name) for name in ("focal_loss", "sparsemax_loss")}


def reduce_terms(name: str, losses: Node, reduction: str) -> Node:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _pair(name: str, prediction: Operand, target: Operand) -> list[Node]:
    # Broadcasting (n, 1) against (n,) would compare every pair, and train on nonsense without a word.
    x, y = nodes = as_nodes(name, prediction, target)
    if x.shape != y.shape:
        raise ValueError(
            f"{name}: the prediction has shape {x.shape} and the target {y.shape}; reshape one of them"
        )
    return nodes


def _weight_for(name: str, x: Node, weight: Operand) -> Node:
    weight = as_nodes(name, x, weight)[1]
    sizes = zip(weight.shape[::-1], x.shape[::-1], strict=False)
    if weight.ndim > x.ndim or any(n not in (1, whole) for n, whole in sizes):
        raise ValueError(f"{name}: a weight of shape {weight.shape} cannot be broadcast to {x.shape}")
    return weight


def _classes_last(name: str, x: Node) -> Node:
    if not x.ndim or not x.shape[min(x.ndim - 1, 1)]:
        raise ValueError(
            f"{name}: expected scores of shape (classes,) or (batch, classes, ...), got {x.shape}"
        )
    return x if x.ndim <= 2 else x.permute(0, *range(2, x.ndim), 1)


def _labelled(name: str, x: Node, target: Node) -> Node:
    """The scores with their classes last, once the labels are known to fit them."""
    scores = _classes_last(name, x)
    if target.shape != scores.shape[:-1]:
        hint = "; classes are in dim 1, so flatten or transpose first" if target.shape == x.shape[:-1] else ""
        raise ValueError(
            f"{name}: scores of shape {x.shape} need labels of shape {scores.shape[:-1]}, "
            f"got {target.shape}{hint}"
        )
    return scores


def _class_weights(name: str, scores: Node, weight: Operand) -> Node:
    weight = as_nodes(name, scores, weight)[1]
    if weight.shape != scores.shape[-1:]:
        n = scores.shape[-1]
        raise ValueError(f"{name}: {n} classes need a weight of shape {(n,)}, got {weight.shape}")
    return weight


def cross_entropy(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    """`-weight[target] * log softmax(logits)[target]`.

    Args:
        logits: (classes,), (batch, classes) or (batch, classes, ...).
        target: Integer labels, of that shape without the classes; or probabilities, of the same shape.
        weight: One for each class. With labels, a mean divides by the sum of their weights.
        ignore_index: A label that gives no loss, and does not count in a mean.
        label_smoothing: The share of the target that is spread evenly over all classes.
    """
    logits, target = as_nodes("cross_entropy", logits, target)
    if target.dtype.kind == "f" and target.shape == logits.shape:
        if ignore_index >= 0:
            raise ValueError(
                f"cross_entropy: ignore_index={ignore_index} needs labels, but got probabilities"
            )
        return _soft_cross_entropy(logits, target, weight, reduction, label_smoothing)
    if logits.ndim > 2:
        scores = _labelled("cross_entropy", logits, target).flatten(0, -2)
        loss = fused_cross_entropy(
            scores,
            target.flatten(),
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            smoothing=label_smoothing,
        )
        return loss.reshape(target.shape) if reduction == "none" else loss
    return fused_cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=reduction, smoothing=label_smoothing
    )


def _soft_cross_entropy(
    logits: Node, target: Node, weight: Operand | None, reduction: str, smoothing: float
) -> Node:
    name = "cross_entropy"
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be between 0 and 1, got {smoothing}")
    logits, shares = _classes_last(name, logits), _classes_last(name, target)
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / shares.shape[-1]
    if weight is not None:
        shares = shares * _class_weights(name, logits, weight)
    return reduce_terms(name, -terms.weighed(shares, logits.log_softmax(-1)).sum(-1), reduction)


def _over_labels(
    name: str,
    loss: Callable[[Node, Node, Node], Node],
    scores: Operand,
    target: Operand,
    weight: Operand | None,
    ignore_index: int,
    reduction: str,
) -> Node:
    """Weighs and reduces `loss(scores, labels, counts)` as `cross_entropy` does.

    Classes are the last axis, which has size 1 in the labels and in the mask of those that count. A loss that
    reads whole rows blanks the others, or a row of -inf would get a gradient of NaN.
    """
    scores, target = as_nodes(name, scores, target)
    scores = _labelled(name, scores, target)
    labels = _CHECKERS[name](target, classes=scores.shape[-1], ignore_index=ignore_index)
    counts = target != ignore_index
    losses = loss(scores, labels.unsqueeze(-1), counts.unsqueeze(-1)).squeeze(-1)
    losses, shares = ag.where(counts, losses, 0.0), counts
    if weight is not None:
        shares = ag.where(counts, _class_weights(name, scores, weight)[labels], 0.0)
        losses = losses * shares
    if reduction != "mean":
        return reduce_terms(name, losses, reduction)
    return losses.sum() / shares.sum()


def nll_loss(
    log_probabilities: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Node:
    """`-weight[target] * log_probabilities[target]`. Shapes and options are those of `cross_entropy`."""
    scores, target = as_nodes("nll_loss", log_probabilities, target)
    scores = _labelled("nll_loss", scores, target)
    if weight is not None:
        weight = _class_weights("nll_loss", scores, weight)
    return fused_nll_loss(scores, target, weight, ignore_index=ignore_index, reduction=reduction)


def focal_loss(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Node:
    """`-(1 - p) ** gamma * log(p)` for `p = softmax(logits)[target]`, so that easy examples count for less.

    With `gamma=0` it is `cross_entropy`, whose shapes and options it has. (Lin et al., 2017)
    """
    if not 0 <= gamma < math.inf:
        raise ValueError(f"focal_loss: gamma must be a finite number from 0 up, got {gamma}")

    def loss(scores: Node, labels: Node, counts: Node) -> Node:
        return terms.focal(ag.where(counts, scores, 0.0).log_softmax(-1).gather(-1, labels), gamma)

    return _over_labels("focal_loss", loss, logits, target, weight, ignore_index, reduction)


def sparsemax_loss(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Node:
    """`p . z - z[target] + (1 - p . p) / 2` for logits z and `p = sparsemax(z)`.

    Its gradient is `p - one_hot(target)`. Shapes and options are those of `cross_entropy`.
    (Martins and Astudillo, 2016)
    """

    def loss(scores: Node, labels: Node, counts: Node) -> Node:
        z = ag.where(counts, scores - scores.detach().amax(-1, keepdim=True), 0.0)
        p = ag.sparsemax(z)
        return terms.weighed(p, z - 0.5 * p).sum(-1, keepdim=True) - z.gather(-1, labels) + 0.5

    return _over_labels("sparsemax_loss", loss, logits, target, weight, ignore_index, reduction)


def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Operand | None = None,
) -> Node:
    """`-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))` for `p = sigmoid(logits)`.

    `target` has the shape of `logits`, to which both weights broadcast.
    """
    name = "binary_cross_entropy_with_logits"
    logits, target = _pair(name, logits, target)
    losses = terms.logistic(
        logits, target, 1.0 if pos_weight is None else _weight_for(name, logits, pos_weight)
    )
    return reduce_terms(
        name, losses if weight is None else losses * _weight_for(name, logits, weight), reduction
    )


def binary_cross_entropy(
    probabilities: Operand, target: Operand, weight: Operand | None = None, *, reduction: Reduction = "mean"
) -> Node:
    """`-weight * (target * log(p) + (1 - target) * log(1 - p))`, where neither logarithm goes below -100.

    After a sigmoid, `binary_cross_entropy_with_logits` is more accurate.
    """
    name = "binary_cross_entropy"
    losses = terms.binary(*_pair(name, probabilities, target))
    return reduce_terms(
        name, losses if weight is None else losses * _weight_for(name, losses, weight), reduction
    )


def mse_loss(prediction: Operand, target: Operand, *, reduction: Reduction = "mean") -> Node:
    """`(prediction - target) ** 2`, for equal shapes."""
    return reduce_terms("mse_loss", terms.squared_error(*_pair("mse_loss", prediction, target)), reduction)


def l1_loss(prediction: Operand, target: Operand, *, reduction: Reduction = "mean") -> Node:
    """`|prediction - target|`, for equal shapes."""
    return reduce_terms("l1_loss", ag.sub(*_pair("l1_loss", prediction, target)).abs(), reduction)


def huber_loss(
    prediction: Operand, target: Operand, *, reduction: Reduction = "mean", delta: float = 1.0
) -> Node:
    """`e ** 2 / 2` for an error e within `delta`, and `delta * (|e| - delta / 2)` beyond. (Huber, 1964)"""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    return reduce_terms("huber_loss", terms.huber(*_pair("huber_loss", prediction, target), delta), reduction)


def smooth_l1_loss(
    prediction: Operand, target: Operand, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Node:
    """`huber_loss(delta=beta) / beta`. With `beta=0` it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    x, y = _pair("smooth_l1_loss", prediction, target)
    return reduce_terms("smooth_l1_loss", terms.huber(x, y, beta) / beta if beta else abs(x - y), reduction)


def kl_div(
    log_probabilities: Operand,
    target: Operand,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Node:
    """`target * (log(target) - log_probabilities)`, for equal shapes. With `log_target`, both are logarithms.

    "batchmean" divides the sum by the size of the first axis, which gives a batch's mean Kullback-Leibler
    divergence. "mean" divides by the number of elements, as in PyTorch.
    """
    x, y = _pair("kl_div", log_probabilities, target)
    losses = terms.log_divergence(x, y) if log_target else terms.divergence(x, y)
    if reduction == "batchmean":
        return losses.sum() / (losses.shape[0] if losses.ndim else 1)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"kl_div: reduction must be 'batchmean', 'mean', 'sum' or 'none', got {reduction!r}")
    return reduce_terms("kl_div", losses, reduction)


def ctc_loss(
    log_probs: Operand, targets: Operand, input_lengths: Operand, target_lengths: Operand, blank: int = 0,
    reduction: Reduction = "mean", zero_infinity: bool = False,
) -> Node:  # fmt: skip
    """Minus the log-probability of all alignments of each target with its input. (Graves et al., 2006)

    Args:
        log_probs: (steps, [batch,] classes), as from `log_softmax`.
        targets: Labels other than `blank`. Either (batch, longest) with any padding, or all in one row.
        input_lengths, target_lengths: ([batch]).
        reduction: "mean" first divides each loss by its target's length.
        zero_infinity: An input that is too short for its target gives 0 and no gradient, not inf and NaN.
    """
    x, targets, steps, counts = as_nodes("ctc_loss", log_probs, targets, input_lengths, target_lengths)
    if single := x.ndim == 2:
        x, targets, steps, counts = x[:, None], targets.flatten()[None], steps.flatten(), counts.flatten()
    losses = ctc(x, targets, steps, counts, blank=blank, zero_infinity=bool(zero_infinity))
    if reduction == "mean":
        losses = losses / counts.clamp(min=1)
    return reduce_terms("ctc_loss", losses[0] if single else losses, reduction)
