"""The loss modules against PyTorch's, and the edges of the losses on pairs and sequences."""

import numpy as np
import pytest

import ag
import nn
from tests.ag.harness import assert_close

X, Y, Z = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4, 3))
WEIGHT, LABELS, SIGNS = np.array([0.5, 2, 1]), np.array([0, 2, 1, 2]), np.array([1, -1, -1, 1])
CRITERIA = {
    "MSELoss": ({}, X, Y),
    "L1Loss": ({}, X, Y),
    "HuberLoss": ({"delta": 0.2}, X, Y),
    "SmoothL1Loss": ({"beta": 0.2}, X, Y),
    "CrossEntropyLoss": ({"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1}, X, LABELS),
    "NLLLoss": ({"weight": WEIGHT, "ignore_index": 1}, X, LABELS),
    "BCELoss": ({"weight": WEIGHT}, X, Y),
    "BCEWithLogitsLoss": ({"weight": WEIGHT, "pos_weight": WEIGHT + 1}, X, Y),
    "KLDivLoss": ({"log_target": True}, X, Y),
    "CTCLoss": ({"blank": 2, "zero_infinity": True}, np.stack([X, Y], 1), [[0, 1], [1, 1]], [4, 2], [2, 2]),
    "MarginRankingLoss": ({"margin": 0.2}, X[:, 0], Y[:, 0], SIGNS),
    "CosineEmbeddingLoss": ({"margin": 0.2}, X, Y, SIGNS),
    "TripletMarginLoss": ({"margin": 0.2, "p": 1, "eps": 0.1, "swap": True}, X, Y, Z),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_a_loss_module_passes_on_its_options(torch, name):
    options, x, *others = CRITERIA[name]
    tensors = {key: torch.tensor(value) for key, value in options.items() if "weight" in key}
    ours = getattr(nn, name)(**options, reduction="sum")
    theirs = getattr(torch.nn, name)(**options | tensors, reduction="sum")
    assert list(ours.state_dict()) == list(theirs.state_dict()) and not ours.parameters()
    assert_close(
        ours(ag.Graph().constant(x), *others).value, theirs(*map(torch.tensor, (x, *others))).numpy()
    )


def test_ctc_of_a_long_input_keeps_its_digits_and_of_a_short_one_is_infinite():
    # With two equally likely classes, a target of one label has one alignment for each run of steps.
    steps, g = 5000, ag.Graph()
    x = g.variable(np.full((steps, 3, 2), np.log(0.5), np.float32))
    losses = nn.ctc_loss(x, [[1, 0], [1, 1], [0, 0]], [steps, 2, 0], [1, 2, 0], reduction="none")
    np.testing.assert_allclose(
        losses.value, [steps * np.log(2) - np.log(steps * (steps + 1) / 2), np.inf, 0], 1e-6
    )
    g.backward(losses.sum())
    np.testing.assert_allclose(x.grad[:, 0].sum(-1), -1, 1e-5)
    assert np.isnan(x.grad[:2, 1]).all() and not x.grad[2:, 1:].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.ctc_loss(x, [1, 0], 4, 2), "ctc_loss: .* not the blank, 0; got 0"),
        (lambda x: nn.ctc_loss(x, [1, 3], 4, 2), "one of the 3 classes.*got 3"),
        (lambda x: nn.ctc_loss(x, [1], 5, 1), "in input_lengths, sequence 0 has the length 5"),
        (lambda x: nn.ctc_loss(x, [1], 4, 2), "in target_lengths, sequence 0 has the length 2"),
        (lambda x: nn.ctc_loss(x, [1], 4, 1, blank=3), "blank must be one of the 3 classes"),
        (lambda x: nn.ctc_loss(x[:, None], [1, 2], [4], [1]), "add up to 1, but there are 2 labels"),
        (lambda x: nn.ctc_loss(x[None], [[1]], [4], [1]), "a batch of 4 in dim 1"),
        (lambda x: nn.cosine_embedding_loss(x, x, [1, 0, 1, 1]), "must be 1 or -1, got 0"),
        (lambda x: nn.cosine_embedding_loss(x, x, SIGNS[:, None]), "equally many axes"),
        (lambda x: nn.margin_ranking_loss(x[:, :1], x[:, 0], 1), "equally many axes"),
        (lambda x: nn.triplet_margin_loss(x, x, x[:2]), "triplet_margin_loss: .*cannot be broadcast"),
        (lambda x: nn.triplet_margin_loss(x, x, x, margin=0), "a margin above 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((IndexError, ValueError), match=message):
        call(ag.Graph().constant(X))
