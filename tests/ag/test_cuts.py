"""A gradient that is cut by NumPy, or by a loss that is built on `.grad`, is reported, and nothing else is."""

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
def test_numpy_gets_the_numbers_and_the_user_a_warning_at_their_line(case, source):
    g, convert = ag.Graph(), CONVERSIONS[case]
    h = {
        "variable": lambda: g.variable(X),
        "param": lambda: g.constant(0.0) + nn.Param(X),
        "lookup": lambda: nn.Embedding.from_pretrained(X, freeze=False)(g.constant([0, 1])),
    }[source]()
    with pytest.warns(UserWarning, match="no gradient flows.*node.value") as said:
        assert_array_equal(convert(h * 2), convert(X * 2))
    assert {(w.filename, w.lineno) for w in said} == {(__file__, convert.__code__.co_firstlineno)}


def test_there_is_no_warning_where_no_gradient_can_flow():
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
        lambda g, x, score: score + float((x.grad**2).sum()),
        lambda g, x, score: (score + np.square(x.grad)).mean(),
        lambda g, x, score: score + (g.constant(x.grad + 1) ** 2).sum(),
        lambda g, x, score: score + (x * x.grad).sum(),
    ],
)
def test_a_loss_that_is_built_on_a_gradient_is_reported(build):
    with pytest.warns(
        UserWarning, match=f"built on the .grad.*py:{build.__code__.co_firstlineno}\\."
    ) as said:
        assert_allclose(after_backward(build), X)
    assert [w.filename for w in said] == [__file__]


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, score: (x.grad, score + (1 - x).mean() * 0.5)[1],
        lambda g, x, score: (x.grad, score + ((x - X * 7) ** 2).mean())[1],
        lambda g, x, score: score + ag.tanh(x + 0.1 * np.sign(x.grad)).sum(),
        lambda g, x, score: score + (x * g.constant(x.grad).detach()).sum(),
        lambda g, x, score: score + g.constant(x.grad.sum()).detach(),
        lambda g, x, score: score + 0.37,
    ],
)
def test_other_uses_of_a_gradient_are_not(build):
    assert_allclose(after_backward(build), X)
