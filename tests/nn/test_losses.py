"""What losses refuse, and the modules without Params. Values and gradients are cases in tests/ag."""

import numpy as np
import pytest

import ag
import nn
from nn.layers import activations
from tests.ag.harness import assert_close

OF_LABELS = [nn.cross_entropy, nn.nll_loss, nn.focal_loss, nn.sparsemax_loss]
OF_PAIRS = [
    *(nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.smooth_l1_loss, nn.kl_div),
    *(nn.binary_cross_entropy, nn.binary_cross_entropy_with_logits),
]


def zeros(*shape):
    return ag.Graph().variable(np.zeros(shape))


@pytest.mark.parametrize("loss", OF_LABELS)
def test_wrong_labels_are_named(loss):
    for arguments, options, error, message in [
        (([0, 3],), {}, IndexError, "label 3 at position 1 is out of range for 3 classes"),
        (([-1, 0],), {}, IndexError, "label -1 at position 0"),
        (([[0], [1]],), {}, ValueError, r"labels of shape \(2,\), got \(2, 1\)"),
        (([0.0, 1.0],), {}, TypeError, "must hold integers"),
        (([0, 1], [1.0, 2.0]), {}, ValueError, r"a weight of shape \(3,\)"),
        (([0, 1],), {"reduction": "avg"}, ValueError, "got 'avg'"),
    ]:
        with pytest.raises(error, match=f"^{loss.__name__}: .*{message}"):
            loss(zeros(2, 3), *arguments, **options)
    with pytest.raises(ValueError, match="classes are in dim 1"):
        loss(zeros(2, 5, 3), np.zeros((2, 5), int))


@pytest.mark.parametrize("loss", OF_PAIRS)
def test_a_column_is_not_broadcast_against_a_row(loss):
    with pytest.raises(ValueError, match=rf"^{loss.__name__}: .*\(4, 1\) and the target \(4,\)"):
        loss(zeros(4, 1), np.zeros(4))
    with pytest.raises(ValueError, match="got 'avg'"):
        loss(zeros(4), np.zeros(4), reduction="avg")


@pytest.mark.parametrize("loss", OF_LABELS + OF_PAIRS)
def test_an_empty_batch_sums_to_zero_and_has_no_mean(loss):
    x, target = zeros(0, 3), np.zeros(0, int) if loss in OF_LABELS else np.zeros((0, 3))
    assert loss(x, target, reduction="sum").item() == 0
    assert np.isnan(loss(x, target).item())
    x.graph.backward(loss(x, target))


def test_logits_are_not_taken_for_probabilities():
    with pytest.raises(ValueError, match="probabilities must be between 0 and 1, got -2"):
        nn.binary_cross_entropy(zeros(2) - 2, [0, 1])


SETTINGS = {
    "Flatten": (0, 1),
    "LeakyReLU": (0.3,),
    "GELU": ("tanh",),
    "ELU": (0.5,),
    "CELU": (0.5,),
    "Softplus": (2.0, 1.0),
    "Softshrink": (0.2,),
    "Hardtanh": (-0.3, 0.8),
    "Threshold": (0.1, 4.0),
    "Softmax": (1,),
    "LogSoftmax": (0,),
}
MODULES = [
    name for name in nn.__all__ if getattr(getattr(nn, name), "__module__", "") == activations.__name__
]


@pytest.mark.parametrize("name", sorted(set(MODULES) - {"Sparsemax"}))
def test_modules_match_pytorch(torch, name, rng):
    x = rng.standard_normal((2, 3, 4))
    given = SETTINGS.get(name, ())
    for settings in {given, given if name in ("Threshold", "Softmax", "LogSoftmax") else ()}:
        ours = getattr(nn, name)(*settings)(ag.Graph().constant(x))
        assert_close(ours.value, getattr(torch.nn, name)(*settings)(torch.tensor(x)).numpy())


def test_sparsemax_module():
    assert nn.Sparsemax(0)(ag.Graph().constant([[1.0], [0.5], [-1.0]])).value.tolist() == [
        [0.75],
        [0.25],
        [0],
    ]
