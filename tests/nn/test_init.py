import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
from nn import init

SHAPE = (60, 40, 5)  # A fan-in of 200 and a fan-out of 300.


@pytest.fixture(autouse=True)
def seeded():
    nn.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "options", "mean", "variance", "is_uniform"),
    [
        ("uniform", {"a": 1, "b": 4}, 2.5, 0.75, True),
        ("normal", {"mean": 3, "std": 2}, 3, 4, False),
        ("xavier_uniform", {"gain": 2}, 0, 8 / 500, True),
        ("xavier_normal", {}, 0, 2 / 500, False),
        ("kaiming_uniform", {"a": 1}, 0, 1 / 200, True),
        ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "relu"}, 0, 2 / 300, False),
        ("achlioptas", {}, 0, 1, True),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_distributions(name, options, mean, variance, is_uniform, dtype):
    values = getattr(init, name)(SHAPE, **options, dtype=dtype)
    assert (values.shape, values.dtype) == (SHAPE, dtype)
    standard = (values - mean) / variance**0.5
    assert abs(standard.mean()) < 0.04 and abs(standard.var() - 1) < 0.05
    assert (np.abs(standard).max() < 1.7321) == is_uniform
    nn.manual_seed(0)
    assert_array_equal(getattr(init, name)(SHAPE, **options, dtype=dtype), values)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3), (0, 3)])
def test_orthogonal(shape):
    matrix = init.orthogonal(shape, gain=2).reshape(shape[0], np.prod(shape[1:]))
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_constant_identity_and_sparse():
    assert init.constant(2, 7).tolist() == [7, 7]
    assert init.identity((2, 3), 2).tolist() == [[2, 0, 0], [0, 2, 0]]
    matrix = init.sparse((20, 20), 0.75, spectral_radius=0.9)
    assert set((matrix == 0).sum(axis=0)) == {15}
    assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(0.9, 1e-4)


@pytest.mark.parametrize("name", ["linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"])
def test_gains_are_pytorchs(torch, name):
    assert init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: init.normal((2, -1)), "-1"),
        (lambda: init.normal(2, std=-1), "std"),
        (lambda: init.uniform(2, 1, 0), "a <= b"),
        (lambda: init.xavier_normal(3), "2 axes"),
        (lambda: init.kaiming_normal((2, 2), mode="in"), "'in'"),
        (lambda: init.calculate_gain("swish"), "'swish'"),
        (lambda: init.sparse((2, 3), 0.5, spectral_radius=1), "square"),
        (lambda: init.sparse((3, 3), 1, spectral_radius=1), "lower it"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
