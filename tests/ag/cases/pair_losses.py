import numpy as np

import nn
from tests.ag.harness import Case, normal


def both(name, function, make):
    """For `function(F, *operands)`, where F is `nn` or `torch.nn.functional`."""
    return Case(name, lambda *xs: function(nn, *xs), lambda t, *xs: function(t.nn.functional, *xs), make)


def signed(*shape):
    return lambda rng: (*rng.standard_normal((2, *shape)), rng.choice([-1, 1], shape[0]))


def spoken(rng):
    """Labels repeat, one target is empty, and the last input is too short for its target."""
    targets = np.array([[1, 1, 2], [3, 2, -1], [-1, -1, -1], [2, 2, 2]])
    return (
        rng.standard_normal((7, 4, 5)),
        targets,
        np.array([7, rng.integers(2, 7), 3, 4]),
        np.array([3, 2, 0, 3]),
    )


def aligned(F, x, targets, steps, counts):
    # PyTorch's gradient is right only after log_softmax.
    x, joined = x.log_softmax(-1), targets.flatten()[[0, 1, 2, 3, 4]]
    return (
        F.ctc_loss(x, targets, steps, counts, zero_infinity=True),
        F.ctc_loss(x[:, :3], joined, steps[:3], counts[:3], blank=4, reduction="none"),
        F.ctc_loss(x[:, 1], targets[1, :2], steps[1], counts[1], reduction="none"),
    )


CASES = [
    both("ctc_loss", aligned, spoken),
    Case("ctc_loss-unnormalised", lambda *xs: nn.ctc_loss(*xs, zero_infinity=True), None, spoken),
    both("margin_ranking_loss", lambda F, *xs: F.margin_ranking_loss(*xs, 0.3, reduction="none"), signed(9)),
    both(
        "cosine_embedding_loss",
        lambda F, x, y, sign: (
            F.cosine_embedding_loss(x, y, sign, -0.2),
            F.cosine_embedding_loss(x[0], y[0], sign[0]),
        ),
        signed(9, 4),
    ),
    both(
        "triplet_margin_loss",
        lambda F, *xs: (
            F.triplet_margin_loss(*xs),
            F.triplet_margin_loss(*xs, 0.5, 3, swap=True, reduction="none"),
        ),
        normal("9 4", "9 4", "9 4"),
    ),
]
