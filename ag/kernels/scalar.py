"""Scalar functions for kernels.

The C library's versions are calls that stop a loop from being vectorised. The float32 forms here are
branch-free minimax polynomials, good to a few units in the last place. float64 uses the C library.
"""

import math
from math import inf, nan

from ag.native.intrinsics import split_exponent, times_power_of_two
from ag.native.specialize import SINGLE

_ROUNDER = 12582912.0  # Adding 1.5 * 2**23 rounds a float32 to a whole number.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # ln 2 in two parts; multiples of the first are exact.


def _expm1_near_zero(r: float) -> float:
    """For |r| up to ln(2) / 2."""
    return r + r * r * (
        0.499999982 + r * (0.166665435 + r * (0.0416672004 + r * (0.00836653816 + r * 0.0013882518)))
    )


def exp(x: float) -> float:
    if not SINGLE:
        return math.exp(x)
    # Masks of -inf are common, and to reach zero by underflow is slow on some processors.
    vanishes = x < -104.0
    x = 0.0 if vanishes else x
    x = 89.0 if x > 89.0 else x
    biased = x * 1.44269504089 + _ROUNDER
    n = biased - _ROUNDER
    result = times_power_of_two(1.0 + _expm1_near_zero(x - n * _LN2_HIGH - n * _LN2_LOW), biased)
    return 0.0 if vanishes else result


def expm1(x: float) -> float:
    if not SINGLE:
        return math.expm1(x)
    near, far = _expm1_near_zero(x), exp(x) - 1.0
    return near if abs(x) < 0.3465 else far


def log(x: float) -> float:
    if not SINGLE:
        return math.log(x)
    denormal = x < 1.17549435e-38
    m, n = split_exponent(x * (8388608.0 if denormal else 1.0))
    n -= 23.0 if denormal else 0.0
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    result = n * _LN2_HIGH + (
        2.0 * s + (s * z * (0.666667765 + z * (0.39977527 + z * 0.298721536)) + n * _LN2_LOW)
    )
    result = result if x < inf else x
    result = -inf if x == 0.0 else result
    return nan if x < 0.0 else result


def log1p(x: float) -> float:
    if not SINGLE:
        return math.log1p(x)
    u = 1.0 + x
    result = log(u) * (x / (u - 1.0))  # The ratio undoes the rounding of u.
    return x if (u == 1.0) | (u == inf) else result


def tanh(x: float) -> float:
    if not SINGLE:
        return math.tanh(x)
    a, z = abs(x), x * x
    near = a + a * z * (
        -0.333332839 + z * (0.133314913 + z * (-0.0537434979 + z * (0.0206505868 - z * 0.00571704451)))
    )
    far = 1.0 - 2.0 / (exp(2.0 * a) + 1.0)
    return math.copysign(near if a < 0.625 else far, x)


def sigmoid(x: float) -> float:
    return 1.0 / (1.0 + exp(-x))


def erf(x: float) -> float:
    if not SINGLE:
        return math.erf(x)
    a = abs(x)
    a = 4.0 if a > 4.0 else a
    z = a * a
    near = -0.0268544446 + z * (0.00518953545 + z * (-0.000802084226 + z * 7.88912279e-05))
    near = a * (1.12837917 + z * (-0.376126271 + z * (0.112836002 + z * near)))
    log_rest = 0.0252082408 + a * (-0.00420455627 + a * (0.000441335302 - a * 2.16867633e-05))
    log_rest = 0.000188037053 + a * (-1.12957841 + a * (-0.633219919 + a * (-0.108418551 + a * log_rest)))
    far = 1.0 - exp(log_rest)
    return math.copysign(near if a < 1.0 else far, x)
