"""NaN, infinity, large inputs, ties and kinks, where random inputs never go."""

import itertools
from math import inf, nan

import numpy as np
import pytest

import ag
import nn
from tests.ag.cases.basics import same
from tests.ag.cases.elementwise import UNARY, named
from tests.ag.harness import Case, run, run_torch

KINKS = [-3, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3]
SPECIAL = np.array([nan, -inf, inf, -1e4, 1e4, -50, 50, *KINKS])
PAIRS = np.array(list(itertools.product([nan, -inf, inf, -2, 0, 1, 3], repeat=2))).T
ROWS = np.array(
    [
        [1e4, 1e4 - 1, -1e4, 0],
        [-1e4, -1e4, -1e4 - 2, -1e4],
        [1, -inf, 2, -inf],
        [-inf, -inf, -inf, -inf],
        [0, inf, 1, 2],
        [1, nan, 3, nan],
        [2, 1, 2, 1],
        [0, 0, 0, 0],
    ]
)


def agree(torch, case, *arrays):
    for dtype in (np.float32, np.float64):
        typed = [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]
        (values, gradients), theirs = run(case.ours, typed, "eager"), run_torch(torch, case.theirs, typed)
        for found, expected in zip(values, theirs[0], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg="value")
        # Where the value is NaN, PyTorch's own vector and scalar loops disagree about the gradient.
        defined = ~np.isnan(theirs[0][0]) if values[0].ndim else np.ones(len(arrays[0]), bool)
        for found, expected in zip(gradients, theirs[1], strict=True):
            np.testing.assert_allclose(
                found[defined], expected[defined], rtol=1e-3, atol=1e-6, err_msg="gradient"
            )


def cases(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


@cases(*UNARY, *(named(name, None) for name in ("exp", "log", "relu", "tanh", "sigmoid")))
def test_functions_of_one_operand(torch, case):
    # PyTorch's float32 gelu of infinity is NaN.
    agree(torch, case, SPECIAL[inf != SPECIAL] if case.name == "gelu" else SPECIAL)


@cases(
    *(
        named(name, None)
        for name in ("maximum", "minimum", "pow", "div", "remainder", "floor_divide", "le", "ne")
    )
)
def test_functions_of_two_operands(torch, case):
    if case.name == "floor_divide":  # PyTorch refuses its gradient.
        case = case._replace(theirs=lambda t, x, y: (x // y).detach())
    agree(torch, case, *PAIRS)


@cases(
    *(named(name, None, 1) for name in ("softmax", "log_softmax", "logsumexp", "cumsum", "var", "std")),
    *(named(name, None, 1) for name in ("max", "min", "amax", "amin", "argmax", "argmin")),
    same("amax-of-columns", lambda x: x.T.amax(0), None),
    same("norm", lambda x: x.norm(2, 1), None),
    Case(
        "sort",
        lambda x: (*ag.sort(x), *ag.sort(x, 1, True)),
        lambda t, x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)),
        None,
    ),
)
def test_reductions(torch, case):
    agree(torch, case, ROWS)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("labels", [[1] * 8, [2] * 8, [-100] * 8])
def test_losses_of_labels(torch, name, labels):
    case = Case(
        name,
        lambda *xs: getattr(nn, name)(*xs, reduction="none"),
        named(name, None, reduction="none").theirs,
        None,
    )
    agree(torch, case, ROWS[[0, 1, 2, 6]], np.array(labels[:4]))
    agree(
        torch,
        case._replace(ours=getattr(nn, name), theirs=named(name, None).theirs),
        ROWS[:3],
        np.array(labels[:3]),
    )


def value_and_gradient(function, array, *others, **options):
    g = ag.Graph()
    x = g.variable(np.array(array, np.float32))
    y = function(x, *others, **options)
    g.backward(y.sum())
    return y.value, x.grad


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.focal_loss, nn.sparsemax_loss])
def test_masked_classes_and_large_offsets_change_no_loss(loss):
    value, gradient = value_and_gradient(loss, [[0.5, 0, 0.25]], [1])
    for offset in (-1e4, 1e4):
        found = value_and_gradient(loss, offset + np.array([[0.5, 0, 0.25, -inf]]), [1])
        np.testing.assert_allclose(found[0], value, rtol=1e-6)
        np.testing.assert_allclose(found[1], np.pad(gradient, [(0, 0), (0, 1)]), atol=1e-6)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll_loss, nn.focal_loss, nn.sparsemax_loss])
def test_an_ignored_row_may_be_wholly_masked(loss):
    value, gradient = value_and_gradient(loss, [[0.5, 0]], [1])
    found = value_and_gradient(loss, [[0.5, 0], [-inf, -inf]], [1, -100])
    np.testing.assert_allclose(found[0], value, rtol=1e-6)
    np.testing.assert_allclose(found[1], [gradient[0], [0, 0]], atol=1e-6)


def test_a_target_of_zero_may_meet_a_masked_class():
    logits, target = [[1.0, -inf, 1.0]], np.array([[0.25, 0, 0.75]], np.float32)
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    with np.errstate(divide="ignore"):
        logs = np.log(target)
    for loss, expected in [
        (lambda x: nn.cross_entropy(x, target), np.log(2)),
        (lambda x: nn.kl_div(x.log_softmax(1), target, reduction="sum"), np.log(2) - entropy),
        (lambda x: nn.kl_div(x.log_softmax(1), logs, reduction="sum", log_target=True), np.log(2) - entropy),
    ]:
        value, gradient = value_and_gradient(loss, logits)
        np.testing.assert_allclose(value, expected, rtol=1e-5)
        np.testing.assert_allclose(gradient, [[0.25, 0, -0.25]], atol=1e-6)


def test_logistic_loss_at_the_extremes():
    logits, target = [1e4, 1e4, -1e4, -1e4, -inf, inf, 30, nan], [1, 0, 1, 0, 0, 1, 1, 1]
    value, gradient = value_and_gradient(
        nn.binary_cross_entropy_with_logits, logits, target, reduction="none"
    )
    np.testing.assert_allclose(value, [0, 1e4, 1e4, 0, 0, 0, np.exp(-30), nan], rtol=1e-6)
    np.testing.assert_allclose(gradient, [0, 1, -1, 0, 0, 0, -np.exp(-30), nan], rtol=1e-6)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_of_certain_predictions(gamma):
    value, gradient = value_and_gradient(
        nn.focal_loss, [[1e4, 0], [0, 1e4]], [0, 0], gamma=gamma, reduction="none"
    )
    assert (value.tolist(), gradient.tolist()) == ([0, 1e4], [[0, 0], [-1, 1]])


def test_sparsemax_with_masks_ties_and_nan():
    value = ag.sparsemax(ag.Graph().constant(ROWS)).value
    third = 1 / 3
    expected = [
        [1, 0, 0, 0],
        [third, third, 0, third],
        [0, 0, 1, 0],
        *[[nan] * 4] * 3,
        [0.5, 0, 0.5, 0],
        [0.25] * 4,
    ]
    np.testing.assert_allclose(value, expected)


def test_integer_division_never_traps():
    x, y = np.array([5, -(2**63), 0]), np.array([-1, -1, 3])
    node = ag.Graph().constant(x)
    assert (node // y).value[[0, 2]].tolist() == [-5, 0]
    assert (node % y).value.tolist() == [0, 0, 0]
