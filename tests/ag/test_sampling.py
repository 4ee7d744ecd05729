"""Random operators against SciPy's distributions, and the constructors."""

import itertools

import numpy as np
import pytest
from scipy import stats

import ag
import nn

N = 200_000
LEVEL = 1e-3


@pytest.fixture
def g():
    return ag.Graph(training=False, seed=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("draw", "law"), [(ag.rand, "uniform"), (ag.randn, "norm")])
def test_floats_follow_their_law_and_are_independent(g, draw, law, dtype):
    x, y = (draw(N, dtype=dtype, device=g).value for _ in range(2))
    assert x.dtype == dtype and stats.kstest(x, law).pvalue > LEVEL
    for a, b in ((x, y), (x[1:], x[:-1]), (x[1:] ** 2, x[:-1] ** 2)):
        assert stats.pearsonr(a, b).pvalue > LEVEL


def test_normal_has_its_tails_and_no_gradient(g):
    x = ag.normal(1, 2.0, (10 * N,), device=g).value
    assert stats.binomtest(int((abs(x - 1) > 7).sum()), x.size, 2 * stats.norm.sf(3.5)).pvalue > LEVEL
    mean = g.variable([[-3.0], [5.0]])
    y = ag.normal(mean, np.full(N, 0.5, np.float32))
    assert stats.kstest(y.value[1], stats.norm(5, 0.5).cdf).pvalue > LEVEL
    g.backward(y.sum())
    assert mean.grad is None


def test_integers_are_even_in_any_range(g):
    assert (
        stats.chisquare(np.bincount(ag.randint(-2, 5, (N,), device=g).value + 2, minlength=7)).pvalue > LEVEL
    )
    # A plain remainder would give the first third of this range half of the draws.
    wide = ag.randint(-(2**63), 2**62, (N,), device=g).value
    assert stats.kstest(wide / 2.0**62, "uniform", (-2, 3)).pvalue > LEVEL
    for x in (ag.randint(3, (99,), device=g), ag.randint(high=3, size=[99], device=g)):
        assert set(x.value) == {0, 1, 2}
    assert ag.randint_like(g.constant([0.5]), 4, 5).value == np.float32([4])


def test_bernoulli(g):
    drawn = g.constant(np.tile([0, 0.2, 1], (N, 1))).bernoulli().value
    assert drawn.dtype == np.float64 and not drawn[:, 0].any() and drawn[:, 2].all()
    assert stats.binomtest(int(drawn[:, 1].sum()), N, 0.2).pvalue > LEVEL
    assert stats.binomtest(int(ag.bernoulli(ag.zeros(N, device=g), 0.7).value.sum()), N, 0.7).pvalue > LEVEL


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_gives_each_ordered_pair_its_probability(g, replacement):
    weights = np.float32([0, 1, 0, 2, 5, 0])
    drawn = ag.multinomial(g.constant(np.tile(weights, (N, 1))), 2, replacement).value
    expected = np.zeros((6, 6))
    for i, j in itertools.product(range(6), repeat=2):
        second = weights[j] / 8 if replacement else (i != j) * float(weights[j]) / (8 - float(weights[i]))
        expected[i, j] = N * float(weights[i]) / 8 * second
    counts = np.bincount(drawn @ [6, 1], minlength=36).reshape(6, 6)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > LEVEL


def draws(x):
    return ag.rand_like(x), ag.randn_like(x), ag.randint_like(x, 99), x.bernoulli(), x.multinomial(9)


@pytest.mark.filterwarnings("error")
def test_each_replay_draws_anew_and_a_seed_fixes_the_sequence():
    x = np.full(64, 0.5)
    first, second = (ag.compile(draws, training=False, grad=False, seed=3) for _ in range(2))
    calls = [first(x), first(x)]
    assert not any(map(np.array_equal, *calls))
    np.testing.assert_equal([second(x), second(x)], calls)
    np.testing.assert_equal([y.value for y in draws(ag.Graph(seed=3).constant(x))], calls[0])


def test_training_overrides_the_graphs_mode(g):
    x, trained = g.constant(ag.ones(99)), ag.Graph(seed=0).constant(ag.ones(99))
    assert ag.dropout(x) is x and ag.dropout(trained, 0.5, training=False) is trained
    assert set(ag.dropout(x, 0.5, True).value) == {0, 2}


def test_dropout2d_drops_whole_channels(g):
    x = ag.Graph(seed=0).variable(ag.ones(50, 40, 2, 3))
    y = ag.dropout2d(x, 0.75)
    x.graph.backward(y.sum())
    assert (y.value == y.value[:, :, :1, :1]).all() and (x.grad == y.value).all()
    assert stats.binomtest(int((y.value[:, :, 0, 0] == 4).sum()), 2000, 0.25).pvalue > LEVEL
    assert ag.dropout2d(idle := g.constant(x.value)) is idle


def test_without_a_graph_constructors_give_arrays_of_pytorchs_types():
    made = [
        ag.zeros(2),
        ag.full((2,), 7),
        ag.full([2], True),
        ag.arange(2.0),
        ag.arange(1, 7, 3),
        ag.tensor([0.5, 1]),
    ]
    made += [ag.ones_like(nn.Param(np.zeros(2))), ag.ones(2, dtype=bool, device="cpu")]
    expected = [np.float32([0, 0]), [7, 7], [True, True], np.float32([0, 1]), [1, 4], np.float32([0.5, 1])]
    for found, array in zip(made, [*expected, [1.0, 1.0], [True, True]], strict=True):
        assert isinstance(found, np.ndarray)
        np.testing.assert_array_equal(found, array, strict=True)


def test_to_takes_a_device_or_a_node(g):
    x = g.constant([1.0])
    assert x.to(x.device) is x and x.to("cpu") is x
    assert x.to(g.constant(1)).dtype == x.to(device=g, dtype=np.int64).dtype == np.int64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: ag.randn(3), "randn: .*device=x.device.*nn.init"),
        (lambda g: ag.rand_like(np.zeros(3)), "rand_like: .*device=x.device"),
        (lambda g: ag.rand(3, device="cuda"), "rand: device must be an ag.Graph"),
        (lambda g: ag.rand(-1, device=g), "rand: .*negative size"),
        (lambda g: ag.randn_like(g.constant([1])), "randn: dtype must be float32 or float64"),
        (lambda g: ag.randint(3, 3, (1,), device=g), "low must be below high"),
        (lambda g: ag.randint(0, 3, device=g), "size must be a tuple"),
        (lambda g: ag.normal(g.constant([0.0]), -1.0), "normal: std must not be negative, got -1"),
        (lambda g: ag.normal(0.0, 1.0, device=g), "two numbers and a size"),
        (lambda g: g.constant([0.5, np.nan]).bernoulli(), "bernoulli: .*from 0 to 1, got nan"),
        (lambda g: g.constant([1.0, -2.0]).multinomial(1), "multinomial: .*not negative, got -2"),
        (lambda g: g.constant([[1.0], [0.0]]).multinomial(1), "row 1 has 0 weights above 0"),
        (lambda g: g.constant([1.0, 0.0]).multinomial(2), "has 1 weights above 0, and needs at least 2"),
        (lambda g: g.constant([1.0, 1.0]).multinomial(3), "at most 2; got 3"),
        (lambda g: ag.zeros(2.5), "zeros: expected integers"),
        (lambda g: ag.zeros(2**40, 2**40), "zeros: .*too large"),
        (lambda g: ag.ones(2, dtype=np.int8), "ones: dtype must be"),
        (lambda g: ag.full_like(g.constant([1]), np.inf), "full_like: inf does not fit in int64"),
        (lambda g: ag.arange(3, 0), "steps of 1 do not lead from 3 to 0"),
        (lambda g: g.constant(1).to(ag.Graph()), "another graph"),
    ],
)
def test_bad_arguments(g, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(g)
