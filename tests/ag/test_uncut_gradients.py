"""Whatever can be trained gets its true gradient, also as a weight or a setting, and in a tie."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ag
import nn

X = np.random.default_rng(0).normal(size=(5, 3))
LABELS, SHARES = np.array([2, 0, -100, 2, 1]), np.random.default_rng(1).dirichlet([1, 1, 1], 5)

WEIGHTED = {
    **{
        f"cross_entropy {reduction} {smoothing}": lambda x, w, r=reduction, s=smoothing: nn.cross_entropy(
            x, LABELS, w, reduction=r, label_smoothing=s
        )
        for reduction in ("mean", "sum", "none")
        for smoothing in (0, 0.2)
    },
    "one row": lambda x, w: nn.cross_entropy(x[0], 1, w, label_smoothing=0.1),
    "probabilities": lambda x, w: nn.cross_entropy(x, SHARES, w),
    "nll_loss": lambda x, w: nn.nll_loss(x, LABELS, w),
    "focal_loss": lambda x, w: nn.focal_loss(x, LABELS, w),
    "sparsemax_loss": lambda x, w: nn.sparsemax_loss(x, LABELS, w),
    "with logits": lambda x, w: nn.binary_cross_entropy_with_logits(x, SHARES, w, pos_weight=w.flip(0)),
    "binary": lambda x, w: nn.binary_cross_entropy(x.sigmoid(), SHARES, w),
    "batch_norm": lambda x, w: ag.batch_norm(x, w.flip(0), w, w * 2),
    "elu": lambda x, w: ag.elu(x, w[0]),
    "celu": lambda x, w: ag.celu(x, w[0]),
    "softplus": lambda x, w: ag.softplus(x, w[0], 0.5),
    "softshrink": lambda x, w: ag.softshrink(x, w[0]),
    "hardtanh": lambda x, w: ag.hardtanh(x, -w[0], w[1]),
    "threshold": lambda x, w: ag.threshold(x, w[0], w[1]),
    "huber": lambda x, w: nn.huber_loss(x, SHARES, delta=w[0]),
    "smooth_l1": lambda x, w: nn.smooth_l1_loss(x, SHARES, beta=w[0]),
    "gamma": lambda x, w: nn.focal_loss(x, LABELS, gamma=w[0]),
    "attention": lambda x, w: ag.scaled_dot_product_attention(x, x, x, scale=w[0]),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_weights_and_settings_get_the_gradient_of_finite_differences(name):
    g = ag.Graph()
    x, w = g.variable(X), g.variable(np.array([0.7, 1.1, 2.0]))
    loss = WEIGHTED[name](x, w).square().sum()
    g.backward(loss)

    def at(shift):
        return WEIGHTED[name](g.constant(X), g.constant(w.value + shift)).square().sum().item()

    expected = [(at(shift) - at(-shift)) / 2e-6 for shift in 1e-6 * np.eye(3)]
    assert np.abs(expected).max() > 1e-3
    assert_allclose(w.grad, expected, rtol=1e-5, atol=1e-7)
    assert_allclose(ag.grad(loss, w).value, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: nn.cross_entropy(x, LABELS, label_smoothing=w),
        lambda x, w: ag.layer_norm(x, (3,), eps=w),
        lambda x, w: ag.cdist(x, x, p=w),
    ],
)
def test_a_setting_that_has_no_gradient_refuses_a_node(use):
    g = ag.Graph()
    with pytest.raises(TypeError, match="cannot learn"):
        use(g.constant(X), g.variable(np.array(0.5)))


def test_mixed_second_derivatives_of_a_weighted_cross_entropy():
    loss = WEIGHTED["cross_entropy mean 0.2"]
    ag.gradcheck(lambda x, w: ag.add(*ag.grad(loss(x, w), [x, w])), X, np.array([0.7, 1.1, 2.0]))


@pytest.mark.parametrize("trains_logits", [False, True])
def test_a_criterion_trains_a_weight_that_is_a_param(trains_logits):
    weight, shift = nn.Param(np.ones(3)), nn.Param(np.zeros(3), requires_grad=trains_logits)
    criterion = nn.CrossEntropyLoss(weight, reduction="sum")
    assert criterion.parameters() == [weight]
    masked = np.array([[0, 0, -np.inf], [0, np.log(3), -np.inf], [-np.inf] * 3])
    ag.compile(lambda x: criterion(x + shift, [0, 0, -100]) * 2)(masked)
    assert_allclose(weight.grad, [2 * np.log(8), 0, 0])


@pytest.mark.parametrize(("reduce", "value"), [("max", -np.inf), ("min", np.inf)])
def test_where_a_reduction_starts_takes_no_share_of_a_tie(reduce, value):
    for reduced in (
        lambda x: x.new_zeros(2).scatter_reduce(0, [0, 0, 0], x, f"a{reduce}", include_self=False),
        lambda x: ag.segment_reduce(x, reduce, lengths=[3, 0]),
    ):
        g = ag.Graph()
        out = reduced(x := g.variable(np.full(3, value)))
        g.backward(out, np.ones(2))
        assert_allclose([x.grad, ag.grad(out, x, np.ones(2)).value], 1 / 3)


def test_second_derivatives_at_a_norm_of_zero_are_right_or_nan():
    def curvature(f, at):
        x = ag.Graph().variable(np.array(at, float))
        slope = ag.grad(f(x), x)
        assert np.isfinite(slope.value).all()
        return ag.grad(slope[0], x).value[0]

    assert curvature(lambda x: x.norm() ** 2, [3, 4]) == pytest.approx(2)
    assert np.isnan(curvature(lambda x: x.norm() ** 2, [0, 0]))
    assert np.isnan(curvature(lambda x: x.std() ** 2, [1, 1]))
    assert curvature(lambda x: ag.normalize(x, dim=0, eps=0.5).square().sum(), [0, 0]) == pytest.approx(8)


@pytest.mark.parametrize("divide", [ag.floor_divide, ag.remainder])
def test_only_integers_cannot_be_divided_by_zero(divide):
    compiled, x = ag.compile(divide, grad=False), np.array([7, -7])
    assert compiled(x, np.array([2, 2])).tolist() == getattr(np, divide.__name__)(x, 2).tolist()
    for attempt in (
        lambda: compiled(x, np.array([2, 0])),
        lambda: divide(ag.Graph().constant(x), 0),
        lambda: divide(7, ag.Graph(lazy=True).constant([True, False])).value,
    ):
        with pytest.raises(ZeroDivisionError, match=divide.__name__):
            attempt()
    assert not np.isfinite(divide(ag.Graph().constant([7.0]), 0).value)
