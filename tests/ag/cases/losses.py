import numpy as np

import nn
from tests.ag.cases.reductions import sparsemax_by_sorting
from tests.ag.harness import Case, normal

REDUCTIONS = ("mean", "sum", "none")
WEIGHT = np.array([0.5, 2.0, 1.0, 0.25])  # Weights get no gradient, so they are not among a case's arrays.


def labelled(*shape):
    def make(rng):
        logits = 2 * rng.standard_normal([n or rng.integers(3, 20) for n in shape])
        labels = rng.integers(4, size=logits.sum(min(logits.ndim - 1, 1)).shape)
        labels.flat[: labels.size > 1] = -100
        return logits, labels

    return make


def soft(rng):
    shares = rng.random((3, 4, 2)) + 0.1
    return rng.standard_normal(shares.shape), shares / shares.sum(1, keepdims=True)


def binary(rng):
    return 3 * rng.standard_normal((5, 4)), rng.uniform(0.1, 0.9, (5, 4))


def loss(name, label, make, reference=None, reductions=REDUCTIONS, **options):
    """A loss in every reduction, against PyTorch's or against `reference(torch, ...)`."""

    def settings(convert):
        return {key: convert(value) if value is WEIGHT else value for key, value in options.items()}

    def ours(x, y):
        chosen = settings(lambda weight: weight.astype(x.dtype))
        return [getattr(nn, name)(x, y, reduction=reduction, **chosen) for reduction in reductions]

    def theirs(torch, x, y):
        function = reference(torch) if reference else getattr(torch.nn.functional, name)
        return [function(x, y, reduction=reduction, **settings(x.new_tensor)) for reduction in reductions]

    return Case(f"{name}-{label}", ours, theirs, make)


def focal(torch):
    def function(x, y, gamma=2.0, **options):
        log_p = x.log_softmax(1)
        return torch.nn.functional.nll_loss((1 - log_p.exp()) ** gamma * log_p, y, **options)

    return function


def sparse(torch):
    def function(z, y, **options):
        p = sparsemax_by_sorting(torch, z, 1)
        # As in the paper: the support's `z ** 2 - threshold ** 2`, where the threshold is `z - p`.
        shared = (z * z - (z - p) ** 2).sum(1, keepdim=True) / 2 + 0.5
        return torch.nn.functional.nll_loss(z - shared, y, **options)

    return function


CASES = [
    loss("cross_entropy", "plain", labelled(0, 4)),
    loss("cross_entropy", "one-row", labelled(4)),
    loss("cross_entropy", "weighted", labelled(0, 4), weight=WEIGHT, label_smoothing=0.2),
    loss("cross_entropy", "images", labelled(2, 4, 3, 0), label_smoothing=0.1),
    loss("cross_entropy", "probabilities", soft),
    loss("cross_entropy", "weighted-probabilities", soft, weight=WEIGHT, label_smoothing=0.2),
    loss("nll_loss", "plain", labelled(0, 4)),
    loss("nll_loss", "weighted", labelled(3, 4, 0), weight=WEIGHT),
    loss("focal_loss", "plain", labelled(0, 4), focal),
    loss("focal_loss", "weighted", labelled(0, 4, 2), focal, weight=WEIGHT, gamma=0.5),
    loss("sparsemax_loss", "plain", labelled(0, 4), sparse),
    loss("binary_cross_entropy_with_logits", "plain", binary),
    loss("binary_cross_entropy_with_logits", "weighted", binary, weight=WEIGHT, pos_weight=WEIGHT),
    loss("binary_cross_entropy", "weighted", lambda rng: rng.uniform(0.1, 0.9, (2, 5, 4)), weight=WEIGHT),
    loss("mse_loss", "plain", normal("3 b", "3 b")),
    loss("l1_loss", "plain", normal("3 b", "3 b")),
    loss("huber_loss", "plain", normal("3 b", "3 b"), delta=0.7),
    loss("smooth_l1_loss", "plain", normal("3 b", "3 b"), beta=0.7),
    loss("kl_div", "plain", soft, reductions=("batchmean", "sum", "none")),
    loss("kl_div", "of-logs", normal("3 b", "3 b"), reductions=("batchmean", "none"), log_target=True),
]
