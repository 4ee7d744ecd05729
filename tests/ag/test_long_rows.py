"""The kernels that take another path on inputs larger than those of the operators' cases."""

import numpy as np
import pytest

import ag


def compare(torch, function, x, rng):
    """Checks the value, and the gradient where it is set and where it is added to."""
    g = ag.Graph()
    ours, theirs = g.variable(x), torch.tensor(x, requires_grad=True)
    for _ in range(2):
        y, expected = function(ours), function(theirs)
        np.testing.assert_allclose(y.value, expected.detach(), rtol=1e-4, atol=1e-4)
    weights = rng.normal(size=y.shape).astype(x.dtype)
    g.backward(((y + function(ours)) * g.constant(weights)).sum())
    expected.backward(torch.tensor(2 * weights))
    np.testing.assert_allclose(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("n", [64, 3000])
def test_long_sorts_are_stable(dtype, n, rng, torch):
    if dtype == np.int64:
        special, spread = [-(2**63), 2**63 - 1, 0, -1], rng.integers(-(2**63), 2**63, n)
    else:
        special, spread = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], rng.normal(size=n)
    rows = [
        spread,
        rng.choice(np.array(special, dtype), n),
        rng.integers(-3, 3, n) * 2**20,
        np.ones(n, dtype),
    ]
    x = np.stack([row.astype(dtype) for row in rows])
    node = ag.Graph().constant(x)
    for descending in (False, True):
        expected = torch.tensor(x).argsort(dim=1, descending=descending, stable=True)
        np.testing.assert_array_equal(node.argsort(1, descending).value, expected)
        np.testing.assert_array_equal(
            node.topk(n // 2, largest=descending).indices.value, expected[:, : n // 2]
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
def test_transpositions_in_tiles(dtype, rng, torch):
    for shape in [(2, 8, 8), (3, 19, 43), (1, 40, 7)]:
        x = (rng.normal(size=shape) * 2).astype(np.int64 if dtype is bool else dtype).astype(dtype)
        found = ag.Graph().constant(x).transpose(1, 2).flip(2).value
        np.testing.assert_array_equal(found, x.swapaxes(1, 2)[..., ::-1])
        if x.dtype.kind == "f":
            compare(torch, lambda x: x.transpose(1, 2), x, rng)
            compare(torch, lambda x: x.flip(2), x, rng)


@pytest.mark.parametrize("shape", [(1, 301, 2), (3, 200, 3), (2, 17, 32), (2, 17, 33)])
def test_reductions_of_narrow_rows(shape, rng, torch):
    x = rng.uniform(0.95, 1.05, shape).astype(np.float32)
    for function in (lambda x: x.sum(1), lambda x: x.mean((0, 1)), lambda x: x.prod(1), lambda x: x.prod(2)):
        compare(torch, function, x, rng)
    whole = rng.integers(-(2**50), 2**50, shape)
    np.testing.assert_array_equal(ag.Graph().constant(whole).sum(1).value, whole.sum(1))


def test_a_product_does_not_overflow_in_one_lane():
    assert ag.Graph().constant(np.tile(np.float32([2.0**100, 2.0**-100]), 500)).prod().value == 1


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_many_columns(name, rng, torch):
    x = rng.normal(size=(2, 5, 300)).astype(np.float32)
    compare(torch, lambda x: getattr(x, name)(1), x, rng)
    x[0, 1, :4], x[1, :, 7] = [np.nan, np.inf, -np.inf, 3e38], -np.inf
    found, expected = (getattr(y, name)(1) for y in (ag.Graph().constant(x), torch.tensor(x)))
    np.testing.assert_allclose(found.value, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_of_every_axis_is_numpys(mode, rng):
    ours = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    for width in (3, 8, 21, 140):
        edges = rng.integers(3, size=(4, 2))
        places = np.arange(1, 1 + 36 * width).reshape(3, 4, 3, width)
        expected, sizes, g = np.pad(places, edges, mode), edges[::-1].ravel().tolist(), ag.Graph()
        np.testing.assert_array_equal(ag.pad(g.constant(places), sizes, ours).value, expected)
        x, weights = g.variable(places.astype(float)), rng.normal(size=expected.shape)
        g.backward((ag.pad(x, sizes, ours) * weights).sum())
        np.testing.assert_allclose(
            x.grad.ravel(), np.bincount(expected.ravel(), weights.ravel())[1:], atol=1e-12
        )


def test_a_compiled_function_does_not_expand_an_index(rng):
    x, index = rng.normal(size=(5, 77)), rng.integers(5, size=9)
    compiled = ag.compile(lambda x, i: x.gather(0, i[:, None].expand(-1, 77)), grad=False)
    np.testing.assert_array_equal(compiled(x, index), x[index])
    assert "expand" not in compiled.describe(x, index)
    with pytest.raises(IndexError, match="gather: index 5 is out of range"):
        compiled(x, np.full(9, 5))
