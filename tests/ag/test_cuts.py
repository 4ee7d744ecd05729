"""A gradient that is cut by NumPy, or by a loss that is built on `.grad`, is an error, and nothing else is."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[1.0, 2.0], [3.0, 5.0]], np.float32)

CONVERSIONS = {
    "sparse": lambda h: scipy.sparse.identity(2, np.float32, "csr") @ h,
    "concatenate": lambda h: np.concatenate([h, h]),
    "norm": lambda h: np.linalg.norm(h),
    "a list as an operand": lambda h: np.array(ag.add(ag.Graph().constant(0.0), [h, h]).value),
}


@pytest.mark.parametrize("case", CONVERSIONS)
@pytest.mark.parametrize("source", ["variable", "param", "lookup"])
def test_numpy_is_refused_a_node_that_trains(case, source):
    g, convert = ag.Graph(), CONVERSIONS[case]
    h = {
        "variable": lambda: g.variable(X),
        "param": lambda: g.constant(0.0) + nn.Param(X),
        "lookup": lambda: nn.Embedding.from_pretrained(X, freeze=False)(g.constant([0, 1])),
    }[source]()
    with pytest.raises(TypeError, match="none would flow back.*node.value"):
        convert(h * 2)
    assert_array_equal(convert((h * 2).detach()), convert(X * 2))


@pytest.mark.parametrize("case", CONVERSIONS)
def test_numpy_is_refused_a_param_that_trains(case):
    with pytest.raises(TypeError, match="no gradient would flow back.*param.value"):
        CONVERSIONS[case](nn.Param(X))
    assert_array_equal(CONVERSIONS[case](nn.Param(X, requires_grad=False)), CONVERSIONS[case](X))


def test_calls_that_only_copy_numbers_take_a_param_or_a_node():
    source, layer = nn.Param(X), nn.Linear(2, 2, bias=False)
    layer.weight.replace_value(source)
    layer.weight.apply_delta(ag.Graph().wrap(source) * 3)
    assert_array_equal(nn.Param(layer.weight).value, -2 * X)
    layer.load_state_dict({"weight": source})
    assert_array_equal(nn.Embedding.from_pretrained(layer.weight).weight.value, X)


def test_there_is_no_error_where_no_gradient_can_flow():
    g, p, frozen = ag.Graph(), nn.Param(X), nn.Param(X, requires_grad=False)
    x = g.variable(X)
    for node in (
        ag.Graph(grad=False).wrap(p) * 1,
        g.constant(X) * 1,
        g.wrap(frozen) * 1,
        x.detach() * 1,
        (x > 0) * X,
        g.constant(x),
        ag.Graph().variable(x).value,
    ):
        assert_array_equal(np.asarray(node), X)


def after_backward(build):
    """Runs backward on `build(g, x, score)`, after a first pass that gave `x` its gradient, `w`."""
    g, w = ag.Graph(), nn.Param(X * 0.3)
    x = g.variable(X)
    score = (x * w).sum()
    g.backward(score, params=())
    g.backward(build(g, x, score))
    return w.grad


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, score: score + 10 * ((np.linalg.norm(x.grad, axis=1) - 1) ** 2).mean(),
        lambda g, x, score: (score + np.square(x.grad)).mean(),
        lambda g, x, score: score + (g.constant(x.grad + 1) ** 2).sum(),
        lambda g, x, score: score + (x * x.grad).sum(),
        lambda g, x, score: score + (x * x.grad[0]).sum(),
    ],
)
def test_a_loss_that_is_built_on_a_gradient_is_refused(build):
    with pytest.raises(RuntimeError, match=f"a .grad was read at .*py:{build.__code__.co_firstlineno},"):
        after_backward(build)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, score: (x.grad, score + (0.9 - x).mean() * 0.5)[1],
        lambda g, x, score: (x.grad, score + ((x - X * 7) ** 2).mean())[1],
        lambda g, x, score: score + ag.tanh(x + 0.1 * np.sign(x.grad)).sum(),
        lambda g, x, score: score + (x * g.constant(x.grad).detach()).sum(),
        lambda g, x, score: score + g.constant(x.grad.sum()).detach(),
        lambda g, x, score: score + 0.37,
    ],
)
def test_other_uses_of_a_gradient_are_not(build):
    assert_allclose(after_backward(build), X)
