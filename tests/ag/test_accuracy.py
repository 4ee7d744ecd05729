"""The float32 polynomials against float64, over every magnitude, in units in the last place."""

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
