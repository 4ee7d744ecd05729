import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from tests.ag.harness import run

MODES = ("eager", "lazy", "compiled")
WEIGHTS = np.array([1.0, 2.0])


def cubed(x):
    return x * x * x


def test_an_elementwise_operator_in_every_mode(rng):
    wave = ag.elementwise_operator(lambda x: math.sin(cubed(x)), lambda x: 3 * x * x * math.cos(cubed(x)))
    x = rng.standard_normal((3, 5))
    assert ag.gradcheck(wave, x)
    for mode in MODES:
        assert_allclose(run(wave, [x], mode)[0][0], np.sin(x**3))
    assert wave(ag.Graph(grad=False).constant([1.0])).dtype == np.float32


def test_two_operands_broadcast_and_closures_keep_their_own_values(rng):
    def scaled(k):
        return ag.elementwise_operator(lambda x, y: k * x * y, lambda x, y: k * y, lambda x, y: k * x)

    x, y = rng.standard_normal((3, 1)), rng.standard_normal(4)
    for k in (2.0, 3.0):
        assert ag.gradcheck(scaled(k), x, y)
        assert_allclose(scaled(k)(ag.Graph().constant(x), y).value, k * x * y)


def test_an_index_out_of_range_in_users_code_gives_nan():
    pick = ag.elementwise_operator(lambda x: WEIGHTS[int(x)], None)
    assert_array_equal(pick(ag.Graph().constant(np.array([1.0, 1e9]))).value, [2, np.nan])


def test_code_that_numba_cannot_compile_is_named():
    x = ag.Graph().variable([1.0])
    with pytest.raises(TypeError, match=r"odd: Numba cannot compile it; ag\.numpy_operator"):
        ag.elementwise_operator(lambda x: open(x), None, name="odd")(x)  # noqa: SIM115
    with pytest.raises(TypeError, match="a derivative for each"):
        ag.elementwise_operator(math.sin)


def test_a_numpy_operator_in_every_mode(rng):
    def backward(grad, x, a, b, scale):
        d_b = np.linalg.solve(a.T, grad) * scale
        return -np.outer(d_b, x / scale), d_b

    solve = ag.numpy_operator(lambda a, b, scale: scale * np.linalg.solve(a, b), backward)

    def function(a, b):
        return ag.tanh(solve(a * 2, b, scale=3))

    arrays = [rng.standard_normal((3, 3)), rng.standard_normal(3)]
    assert ag.gradcheck(function, *arrays)
    (eager,), gradients = run(function, arrays, "eager")
    assert_allclose(eager, np.tanh(1.5 * np.linalg.solve(*arrays)))
    for mode in MODES[1:]:
        (value,), others = run(function, arrays, mode)
        for found, expected in zip([value, *others], [eager, *gradients], strict=True):
            assert_array_equal(found, expected)


def test_a_shape_that_depends_on_values_works_only_eagerly():
    positives = ag.numpy_operator(lambda x: x[x > 0], name="positives")
    assert positives(ag.Graph().constant([1.0, -1.0])).shape == (1,)
    f = ag.compile(positives, grad=False)
    assert f([1.0, -1.0]) == f([-1.0, 1.0]) == 1
    with pytest.raises(ValueError, match=r"positives: forward returned float32\[2\], but was recorded"):
        f([1.0, 1.0])


def test_a_gradient_of_the_wrong_shape_is_named():
    g = ag.Graph()
    y = ag.numpy_operator(np.sum, lambda grad, out, x: grad)(g.variable([1.0, 2.0]))
    with pytest.raises(ValueError, match=r"sum: operand 0 has shape \(2,\), its gradient \(\)"):
        g.backward(y)


@pytest.mark.parametrize(
    "backward", [lambda grad, out, x: 2.001 * x * grad, None], ids=["slightly wrong", "none"]
)
def test_gradcheck_can_fail(rng, backward):
    with pytest.raises(AssertionError, match="argument 1"):
        ag.gradcheck(lambda a, x: a + ag.numpy_operator(np.square, backward)(x), *rng.standard_normal((2, 5)))


def test_numpy_code_cannot_pull_the_graph_from_under_itself():
    g = ag.Graph()
    y = ag.numpy_operator(np.copy, lambda *arrays: g.clear())(ag.tanh(g.variable(1.0)))
    with pytest.raises(RuntimeError, match="clear: the graph is in the middle"):
        g.backward(y)


SLOPE, TABLE = 2.0, np.array([1.0, 10.0])


def test_an_elementwise_operator_follows_what_it_reads(monkeypatch):
    shift = 0.0

    def line(x):
        return SLOPE * x * TABLE[1] + shift

    operator = ag.elementwise_operator(lambda x: line(x), lambda x: SLOPE * TABLE[1])
    w = nn.Param(np.ones(1))
    compiled = ag.compile(lambda x: operator(x * w).sum())

    def check():
        assert operator(ag.Graph().constant(np.full(1, 3.0))).item() == line(3.0)
        for _ in range(3):
            w.zero_grad()
            assert (compiled(np.full(1, 3.0)), w.grad) == (line(3.0), 3 * SLOPE * TABLE[1])

    check()
    monkeypatch.setitem(globals(), "SLOPE", 5.0)
    check()
    TABLE[1] += 1
    check()
    shift = 7.0
    check()
