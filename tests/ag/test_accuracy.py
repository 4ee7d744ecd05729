"""The polynomials against wider floats, over every magnitude, in units in the last place."""

import operator

import numpy as np
import pytest
from scipy import special

import ag

LIMITS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 4),
    "log": (np.log, 2.5),
    "log1p": (np.log1p, 4),
    "tanh": (np.tanh, 2),
    "sigmoid": (special.expit, 3),
    "erf": (special.erf, 3),
    "logsigmoid": (special.log_expit, 5),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
}


def worst_error(name, stride):
    x = np.arange(0, 2**32, stride, dtype=np.int64).astype(np.uint32).view(np.float32)
    found = getattr(ag, name)(ag.Graph(grad=False).constant(x)).value
    with np.errstate(all="ignore"):
        exact = LIMITS[name][0](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    # Results below the normal range may be flushed to zero.
    normal = finite & (np.abs(rounded) >= np.finfo(np.float32).tiny)
    assert np.abs(found[finite & ~normal]).max(initial=0) <= np.finfo(np.float32).tiny
    return (np.abs(found[normal] - exact[normal]) / np.ldexp(1.0, np.frexp(exact[normal])[1] - 24)).max()


@pytest.mark.parametrize("name", LIMITS)
def test_error_is_a_few_units_in_the_last_place(name):
    assert worst_error(name, 4099) <= LIMITS[name][1]


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 3e-7), (np.float64, 1e-15)])
def test_gelu_is_accurate_also_in_its_tail(dtype, error):
    far = np.geomspace(13, 3e38, 100)
    g, x = ag.Graph(), np.concatenate([np.linspace(-13, 13, 200_001), far, -far]).astype(dtype)
    y = ag.gelu(leaf := g.variable(x))
    g.backward(y, np.ones_like(x))
    x = x.astype(np.float64)
    exact = x * special.ndtr(x)
    # Rounding x * x alone costs this many units.
    assert (abs(y.value - exact) <= error * (2 + np.minimum(x, 0) ** 2) * abs(exact) + 1e-34).all()
    slope = special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(leaf.grad, slope, rtol=0, atol=error)
    assert np.isnan(ag.gelu(g.constant(np.array([np.nan], dtype))).value).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"])
def test_float64_is_as_accurate(name, rng):
    sizes = [
        2 ** rng.uniform(-1000, 1000, 5000),
        2 ** rng.uniform(-8, 32, 50_000),
        rng.uniform(0, 750, 20_000),
        np.pi / 2 * rng.integers(2**28, size=5000),
        [0, 1, 5e-324, 1e-310],
    ]
    x = np.concatenate([*sizes, [np.inf, np.nan]])
    x = np.concatenate([x, -x])
    found = getattr(ag, name)(ag.Graph(grad=False).constant(x)).value
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble)).astype(np.float64)
    np.testing.assert_allclose(found, exact, rtol=3 * 2**-52, atol=np.finfo(np.float64).tiny)
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("divide", [operator.mod, operator.floordiv])
def test_remainder_and_quotient_are_exact(dtype, divide, rng):
    y = (rng.choice([-1, 1], 60_000) * 2 ** rng.uniform(-20, 20, 60_000)).astype(dtype)
    # Ordered by size, the small quotients fill runs of their own.
    quotients = rng.choice([-1, 1], len(y)) * 2 ** np.linspace(-30, 60, len(y))
    quotients[::2] = np.rint(quotients[::2])  # Next to a multiple, the division may round to the wrong side.
    special = np.array([0, -0.0, 1e-30, -1e-30, 1, -1, 3e38, np.inf, -np.inf, np.nan], dtype)
    pairs = [*zip((y * quotients).astype(dtype).reshape(100, -1), y.reshape(100, -1), strict=True)]
    g = ag.Graph(grad=False)
    for x, y in [*pairs, *((a[None], b[None]) for a in special[:, None] for b in special[:, None])]:
        with np.errstate(all="ignore"):
            found, exact = divide(g.constant(x), g.constant(y)).value, divide(x, y)
        np.testing.assert_array_equal(found, exact)
        np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("divide", [operator.mod, operator.floordiv])
def test_integers_of_any_size_are_divided_exactly(divide, rng):
    g = ag.Graph(grad=False)
    for bits in range(1, 64):
        for divisor_bits in (1, 3, 30, 52, 53, 54, 63):
            y = rng.integers(1, 2**divisor_bits, 40) * rng.choice([-1, 1], 40)
            x = rng.integers(-(2**bits), 2**bits, 40)
            x[::2] = x[::2] // y[::2] * y[::2] + rng.integers(-1, 2, 20)
            np.testing.assert_array_equal(divide(g.constant(x), g.constant(y)).value, divide(x, y))


def test_pow_is_as_accurate_and_has_the_special_cases_of_c(rng):
    special = np.float32([0, 1e-45, 0.5, 1, 2, 2.5, 3, 2**23 + 1, 2**24, 3e38, np.inf, np.nan])
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([special, -special])] * 2))
    bases = np.concatenate([2 ** rng.uniform(-149, 128, 50_000), rng.uniform(0.6, 1.5, 50_000)]).astype("f4")
    exponents = rng.uniform(-160, 140, len(bases)) / np.log2(bases, dtype="f8")
    x, y = np.concatenate([x, bases]), np.concatenate([y, exponents.astype("f4")])
    found = ag.pow(ag.Graph(grad=False).constant(x), y).value
    with np.errstate(all="ignore"):
        exact = np.power(x, y, dtype="f8").astype("f4")
    np.testing.assert_allclose(found, exact, rtol=2**-22, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(found[exact == exact]), np.signbit(exact[exact == exact]))
