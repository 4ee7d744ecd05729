"""The losses as modules, which keep their options. As in PyTorch, weights are buffers, unless they are Params."""

from typing import Literal

import numpy.typing as npt

from ag import Node, Operand
from nn import losses
from nn.core.module import Module
from nn.core.param import Buffer, Param
from nn.losses import Reduction
from nn.losses import margin as margin_losses

Weight = npt.ArrayLike | Param | None


def _kept(weight: Weight) -> Param | None:
    return weight if isinstance(weight, Param | None) else Buffer(weight)


class _Loss(Module):
    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self.reduction = reduction


class MSELoss(_Loss):
    """`mse_loss` as a module."""

    def forward(self, prediction: Operand, target: Operand) -> Node:
        return losses.mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` as a module."""

    def forward(self, prediction: Operand, target: Operand) -> Node:
        return losses.l1_loss(prediction, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """`huber_loss` as a module."""

    def __init__(self, reduction: Reduction = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, prediction: Operand, target: Operand) -> Node:
        return losses.huber_loss(prediction, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: Reduction = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, prediction: Operand, target: Operand) -> Node:
        return losses.smooth_l1_loss(prediction, target, reduction=self.reduction, beta=self.beta)


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module."""

    def __init__(
        self, weight: Weight = None, *, ignore_index: int = -100, reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:  # fmt: skip
        self.weight, self.ignore_index = _kept(weight), ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing

    def forward(self, logits: Operand, target: Operand) -> Node:
        return losses.cross_entropy(
            logits, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )  # fmt: skip


class NLLLoss(_Loss):
    """`nll_loss` as a module."""

    def __init__(
        self, weight: Weight = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
    ) -> None:
        self.weight, self.ignore_index, self.reduction = _kept(weight), ignore_index, reduction

    def forward(self, log_probabilities: Operand, target: Operand) -> Node:
        return losses.nll_loss(
            log_probabilities, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCELoss(_Loss):
    """`binary_cross_entropy` as a module."""

    def __init__(self, weight: Weight = None, *, reduction: Reduction = "mean") -> None:
        self.weight, self.reduction = _kept(weight), reduction

    def forward(self, probabilities: Operand, target: Operand) -> Node:
        return losses.binary_cross_entropy(probabilities, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` as a module."""

    def __init__(
        self, weight: Weight = None, *, reduction: Reduction = "mean", pos_weight: Weight = None
    ) -> None:
        self.weight, self.reduction, self.pos_weight = _kept(weight), reduction, _kept(pos_weight)

    def forward(self, logits: Operand, target: Operand) -> Node:
        return losses.binary_cross_entropy_with_logits(
            logits, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(Module):
    """`kl_div` as a module."""

    def __init__(
        self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, log_probabilities: Operand, target: Operand) -> Node:
        return losses.kl_div(log_probabilities, target, reduction=self.reduction, log_target=self.log_target)


class CTCLoss(_Loss):
    """`ctc_loss` as a module."""

    def __init__(self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self, log_probs: Operand, targets: Operand, input_lengths: Operand, target_lengths: Operand
    ) -> Node:
        return losses.ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )


class _MarginLoss(_Loss):
    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        self.margin, self.reduction = margin, reduction


class MarginRankingLoss(_MarginLoss):
    """`margin_ranking_loss` as a module."""

    def forward(self, input1: Operand, input2: Operand, target: Operand) -> Node:
        return margin_losses.margin_ranking_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class CosineEmbeddingLoss(_MarginLoss):
    """`cosine_embedding_loss` as a module."""

    def forward(self, input1: Operand, input2: Operand, target: Operand) -> Node:
        return margin_losses.cosine_embedding_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class TripletMarginLoss(_Loss):
    """`triplet_margin_loss` as a module."""

    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False,
        *, reduction: Reduction = "mean",
    ) -> None:  # fmt: skip
        self.margin, self.p, self.eps, self.swap, self.reduction = margin, p, eps, swap, reduction

    def forward(self, anchor: Operand, positive: Operand, negative: Operand) -> Node:
        return margin_losses.triplet_margin_loss(
            anchor, positive, negative, self.margin, self.p, self.eps, self.swap, reduction=self.reduction
        )
