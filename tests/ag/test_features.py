"""Buckets, missing values and crosses of keys, against NumPy and plain Python."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn

MASK = 2**64 - 1


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_searching_agrees_with_numpy_for_every_length(rng, dtype, side):
    g = ag.Graph()
    for n in [*range(10), 100, 1025]:
        boundaries, x = np.sort(rng.integers(-50, 50, (2, n))).astype(dtype), rng.integers(-60, 60, (2, 9001))
        x = x.astype(dtype)
        if dtype == "i8":
            boundaries, x = boundaries + 2**62, x + 2**62  # No float holds these.
        else:
            x[:, :3], boundaries[1, -1:] = [np.nan, np.inf, -np.inf], np.inf
        expected = [np.searchsorted(*pair, side) for pair in zip(boundaries, x, strict=True)]
        assert_array_equal(ag.searchsorted(boundaries, g.constant(x), side=side).value, expected)
        assert_array_equal(
            ag.bucketize(g.constant(x[1]), boundaries[1], right=side == "right").value, expected[1]
        )


@pytest.mark.parametrize(
    ("boundaries", "cause"),
    [([1, 3, 2], "3.0 precedes 2.0"), ([np.nan], "NaN"), ([0, np.nan], "NaN"), ([[1, 2]], "one axis")],
)
def test_bad_boundaries_are_refused(boundaries, cause):
    with pytest.raises(ValueError, match=f"bucketize.*{cause}"):
        ag.compile(lambda x: ag.bucketize(x, boundaries), grad=False)([0.5])


def test_bad_searches_are_refused():
    x = ag.Graph().constant(np.zeros((2, 3)))
    with pytest.raises(ValueError, match=r"got \(3, 2\) and \(2, 3\)"):
        ag.searchsorted(x.T, x)
    with pytest.raises(ValueError, match="side must be"):
        ag.searchsorted(x, x, right=True, side="left")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_nan_to_num_has_numpys_defaults(dtype):
    x = np.array([1, -2] if dtype == "i8" else [1, np.nan, np.inf, -np.inf], dtype)
    assert_array_equal(ag.Graph().constant(x).nan_to_num().value, np.nan_to_num(x), strict=True)


def test_each_column_can_learn_its_replacement():
    fill, g = nn.Param([5.0, 7.0]), ag.Graph()
    y = g.constant([[np.nan, 1.0], [np.nan, np.nan]]).nan_to_num(fill)
    g.backward(y.sum())
    assert y.value.tolist() == [[5, 1], [5, 7]] and fill.grad.tolist() == [2, 1]


def cross(*keys):
    state = 0
    for key in keys:
        if isinstance(key, str):
            data, key = key.encode(), 0xCBF29CE484222325
            for byte in data:
                key = (key ^ byte) * 0x100000001B3 & MASK
        state = (state + 0x9E3779B97F4A7C15 ^ key) & MASK
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor & MASK
    return state - (state >> 63 << 64)


def test_crosses_never_change():
    cities, hours = ["Oslo", "", "서울"], [0, -1, 2**63 - 1, 7]
    crossed = ag.compile(lambda c, h: ag.cross_keys(c[:, None], h, "day", 3), grad=False)(cities, hours)
    assert crossed.tolist() == [[cross(city, hour, "day", 3) for hour in hours] for city in cities]
    assert cross(0) == 0xE220A8397B1DCDAF - 2**64  # The first number of SplitMix64.


def test_crosses_of_small_ids_neither_collide_nor_cluster():
    ids = ag.Graph().constant(np.arange(-300, 300))
    crossed = ag.cross_keys(ids[:, None], ids).value.ravel()
    assert len(np.unique(crossed)) == 600**2 and np.bincount(crossed % 16).std() < 300


def test_only_keys_are_crossed():
    with pytest.raises(TypeError, match="cross_keys: keys must hold integers or strings, got float32"):
        ag.cross_keys(ag.Graph().constant([1]), [0.5])
