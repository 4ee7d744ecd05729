"""The kernels that take another path on inputs larger than those of the operators' cases."""

import numpy as np
import pytest

import ag
import nn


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


NARROW = {
    "by-column": lambda x: x * x[0],
    "by-row": lambda x: (x - x[:, :1]) / 2,
    "outer": lambda x: x[:, :1] * x[0],
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "norm": lambda x: x.norm(dim=1),
    "var": lambda x: x.var(0),
    "amax": lambda x: x.amax(0) + x.amin(1, True),
    "max": lambda x: x.max(0).values + x.min(1, True).values,
    "interleave": lambda x: x.repeat_interleave(2, 1),
    "columns": lambda x: x[:, 1:],
    "channels-last": lambda x: x.reshape(2, 3, -1).mT,
}


@pytest.mark.parametrize("name", NARROW)
def test_very_many_narrow_rows(name, rng, torch):
    x = rng.normal(size=(50_002, 3))
    compare(torch, NARROW[name], x, rng)


def test_narrow_rows_give_the_same_bits_when_compiled_for_any_size(rng):
    def loss(x, w):
        return ((x * w).tanh() * x.sum(1, True)).norm(dim=1).sum()

    w = nn.Param(rng.normal(size=3).astype(np.float32))
    compiled = ag.compile(lambda x: loss(x, w))
    for rows in (5, 6, 7, 8, 3071, 3072, 3073, 3500, 50_000, 9):
        x, g = rng.normal(size=(rows, 3)).astype(np.float32), ag.Graph()
        g.backward(expected := loss(g.constant(x), w))
        gradient = w.grad.copy()
        w.zero_grad()
        assert compiled(x) == expected.value
        np.testing.assert_array_equal(w.grad, gradient)
        w.zero_grad()


@pytest.mark.parametrize("shape", [(40, 50), (12, 5000), (4100, 3)])
def test_extremes_of_long_rows_with_ties_infinities_and_nan(shape, rng):
    x = rng.integers(-900, 900, shape).astype(np.float32)
    for row, special in enumerate([[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf, -np.nan, np.nan]]):
        x[row, rng.integers(shape[1], size=len(special))] = special
    x[4], x[5], x[6], x[7, -1], x[8, -1] = -np.inf, np.inf, 0, 1000, -1000
    for each in (x, x.T, x[9:], x[9:].astype(np.int64)):
        node = ag.Graph().constant(each)
        for name in ("argmax", "argmin", "amax", "amin"):
            for axis in (0, 1, None):
                np.testing.assert_array_equal(
                    getattr(ag, name)(node, axis).value, getattr(np, name)(each, axis)
                )


def test_many_joined_inputs_get_their_gradients(rng):
    g = ag.Graph()
    leaves = [g.variable(rng.normal(size=(3, 1 + k % 2))) for k in range(70)]
    weights = rng.normal(size=(3, 105))
    g.backward((ag.cat(leaves * 2, 1) * np.tile(weights, 2)).sum())
    np.testing.assert_array_equal(np.concatenate([x.grad for x in leaves], 1), 2 * weights)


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
