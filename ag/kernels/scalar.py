"""Scalar functions for kernels.

The C library's versions are calls that stop a loop from being vectorised. The forms here are branch-free
polynomials, good to a few units in the last place. In float64 the less common ones use the C library.
"""

import math
from math import inf, nan
from typing import Any

import numpy as np

from ag.native.jit.fingerprint import Placeholder
from ag.native.jit.intrinsics import (
    fused_multiply_add,
    polynomial,
    power_of_two,
    split_exponent,
    times_power_of_two,
)
from ag.native.jit.specialize import SINGLE, float64_literals, real


def _by_type(single: Any, double: Any) -> Any:
    """A number, or a tuple of them, that depends on the kernel's float type."""

    def resolve(dtype: np.dtype) -> Any:
        chosen = single if dtype == np.float32 else double
        return tuple(map(dtype.type, chosen)) if isinstance(chosen, tuple) else dtype.type(chosen)

    return Placeholder(resolve)


_ROUNDER = _by_type(1.5 * 2**23, 1.5 * 2**52)  # Adding it rounds to a whole number.
# ln 2 in two parts. Multiples of the first are exact.
_LN2_HIGH = _by_type(0.693359375, 0.6931471803691238)
_LN2_LOW = _by_type(-2.12194440e-4, 1.9082149292705877e-10)
_EXP_VANISHES, _EXP_OVERFLOWS = _by_type(-104.0, -746.0), _by_type(89.0, 710.0)
# The polynomial is a minimax one for float32, and Taylor's for float64.
_EXP_TERMS = _by_type(
    (0.499999982, 0.166665435, 0.0416672004, 0.00836653816, 0.0013882518),
    tuple(1 / math.factorial(k) for k in range(2, 14)),
)


def _expm1_near_zero(r: float) -> float:
    """For |r| up to ln(2) / 2."""
    return r + r * r * polynomial(r, _EXP_TERMS)


def _split_exp(x: float) -> tuple[float, float]:
    """`(p, n + _ROUNDER)` with `exp(x) = (1 + p) * 2**n`."""
    biased = x * 1.4426950408889634 + _ROUNDER
    n = biased - _ROUNDER
    return _expm1_near_zero(x - n * _LN2_HIGH - n * _LN2_LOW), biased


def exp(x: float) -> float:
    # Masks of -inf are common, and to reach zero by underflow is slow on some processors.
    vanishes = x < _EXP_VANISHES
    x = 0.0 if vanishes else x
    rest, biased = _split_exp(_EXP_OVERFLOWS if x > _EXP_OVERFLOWS else x)
    result = times_power_of_two(1.0 + rest, biased)
    return 0.0 if vanishes else result


def expm1(x: float) -> float:
    near, far = _expm1_near_zero(x), exp(x) - 1.0
    return math.copysign(near if abs(x) < 0.3465 else far, x)


_LEAST_NORMAL = _by_type(2.0**-126, 2.0**-1022)
_LOG_TERMS = _by_type((0.666667765, 0.39977527, 0.298721536), tuple(2 / k for k in range(3, 23, 2)))


def log(x: float) -> float:
    denormal = x < _LEAST_NORMAL
    m, n = split_exponent(x * (2.0**52 if denormal else 1.0))
    n -= 52.0 if denormal else 0.0
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    result = n * _LN2_HIGH + (2.0 * s + (s * z * polynomial(z, _LOG_TERMS) + n * _LN2_LOW))
    result = result if x < inf else x
    result = -inf if x == 0.0 else result
    return nan if x < 0.0 else result


def log1p(x: float) -> float:
    u = 1.0 + x
    result = log(u) * (x / (u - 1.0))  # The ratio undoes the rounding of u.
    return x if (u == 1.0) | (u == inf) else result


def tanh(x: float) -> float:
    a, z = abs(x), x * x
    if not SINGLE:
        rest, biased = _split_exp(-40.0 if a > 20.0 else -2.0 * a)
        scale = times_power_of_two(1.0, biased)
        less = scale * rest + (scale - 1.0)  # This is expm1(-2 a).
        return math.copysign(less / (less + 2.0), x)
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


_NORMAL_VANISHES = 12.5  # A little further out, the tail would be a denormal float32.


def normal_density(x: float) -> float:
    """Of the standard normal distribution. Its range is narrower than that of `exp`, which saves half the work."""
    if not SINGLE:
        return 0.3989422804014327 * exp(-0.5 * x * x)
    # exp(-x * x / 2) is 2**(n + r) for a whole n, and the polynomial is 2**r / sqrt(2 pi).
    square = x * x
    biased = square * -0.7213475204444817 + _ROUNDER
    r = square * -0.7213475204444817 - (biased - _ROUNDER)
    high = 0.0221442238 + r * (0.00385837544 + r * 0.000529186059)
    result = (0.39894228 + r * (0.276525636 + r * (0.0958348804 + r * high))) * power_of_two(biased)
    return 0.0 if abs(x) > _NORMAL_VANISHES else result


def normal_cdf(x: float) -> float:
    """The tail is the density times Mills' ratio, so a kernel that needs both computes the density once."""
    if not SINGLE:
        return 0.5 * math.erfc(x * -0.7071067811865476)
    a = abs(x)
    a = _NORMAL_VANISHES if a > _NORMAL_VANISHES else a
    above = 1.25331414 + a * (0.849044901 + a * (0.266513216 + a * 0.0350086273))
    below = 1.0 + a * (1.47532249 + a * (0.889807828 + a * (0.266091884 + a * 0.0350214022)))
    tail = normal_density(x) * (above / below)
    return tail if x < 0.0 else 1.0 - tail


@float64_literals
def _angle(x: float, half_turns: float) -> float:
    """An angle between -pi / 2 and pi / 2 that has the sine of `x + half_turns * pi`, for any float32.

    It multiplies by 1 / pi in two parts. A large x is a multiple of a large power of two, so the leading bits of 1 / pi
    would add only whole turns. Leaving them out keeps the product below 2**51, where it still has a fraction.
    """
    wide, size = np.float64(x), abs(np.float64(x))
    high, low = 0.3183098861837907, -1.9678676675182486e-17
    high, low = (1.665405738066088e-09, -6.491405224893059e-26) if size >= 2.0**52 else (high, low)
    high, low = (8.076898940446426e-18, 4.686003272204884e-34) if size >= 2.0**79 else (high, low)
    high, low = (1.4188110088932633e-25, -3.529380501904391e-42) if size >= 2.0**106 else (high, low)
    even = wide * high + 3.0 * 2.0**52 - 3.0 * 2.0**52
    rest = fused_multiply_add(wide, high, -even) + wide * low + half_turns
    whole = rest + 1.5 * 2.0**52 - 1.5 * 2.0**52
    return real((rest - whole) * (-math.pi if abs(whole) == 1.0 else math.pi))


def _sin_near_zero(r: float) -> float:
    z = r * r
    return r + r * z * (
        -0.166666672 + z * (0.00833333097 + z * (-0.000198408685 + z * (2.75253751e-06 - z * 2.38887594e-08)))
    )


_SIN_TERMS = tuple(np.float64((-1) ** k / math.factorial(2 * k + 1)) for k in range(1, 9))
_COS_TERMS = tuple(np.float64((-1) ** k / math.factorial(2 * k)) for k in range(1, 9))


@float64_literals
def _float64_sine(x: Any, quarter_turns: float) -> float:
    """`sin(x + quarter_turns * pi / 2)` for a modest angle. It takes off multiples of pi / 2, in three parts."""
    k = np.rint(x * (2.0 / math.pi))
    r = fused_multiply_add(k, -math.pi / 2.0, np.float64(x))
    r = fused_multiply_add(k, 1.4973849048591698e-33, fused_multiply_add(k, -6.123233995736766e-17, r))
    z, quadrant = r * r, k + quarter_turns - 4.0 * np.floor(0.25 * (k + quarter_turns))
    sine, cosine = r + r * z * polynomial(z, _SIN_TERMS), 1.0 + z * polynomial(z, _COS_TERMS)
    result = cosine if abs(quadrant - 2.0) == 1.0 else sine
    return real(-result if quadrant >= 2.0 else result)


def is_modest_angle(x: float) -> bool:
    """Whether `modest_sin` and `modest_cos` can take it. They take any float32."""
    return SINGLE | (abs(x) < 2.0**30)


def modest_sin(x: float) -> float:
    result = _sin_near_zero(_angle(x, 0.0)) if SINGLE else _float64_sine(x, 0.0)
    return x if x == 0.0 else result


def modest_cos(x: float) -> float:
    return _sin_near_zero(_angle(x, 0.5)) if SINGLE else _float64_sine(x, 1.0)


def sin(x: float) -> float:
    return modest_sin(x) if is_modest_angle(x) else math.sin(x)


def cos(x: float) -> float:
    return modest_cos(x) if is_modest_angle(x) else math.cos(x)


def tan(x: float) -> float:
    return sin(x) / cos(x) if SINGLE else math.tan(x)


_SMALL_QUOTIENT = _by_type(2.0**21, 2.0**50)


def has_small_quotient(x: Any, y: Any) -> bool:
    """Whether `small_quotient` and `small_remainder` can take them. Integers must be exact as floats."""
    a, b, is_float = abs(real(x)), abs(real(y)), type(x)(0.5) != 0
    return (a < _SMALL_QUOTIENT * b) & (b < inf) & (is_float | (max(a, b) < 2.0**53))


def small_quotient(x: Any, y: Any) -> float:
    """`x // y`, bit for bit."""
    a, b = real(x), real(y)
    whole = np.floor(a / b)
    return whole - 1.0 if fused_multiply_add(-whole, b, a) * math.copysign(1.0, b) < 0.0 else whole


def small_remainder(x: Any, y: Any) -> float:
    """`x % y`, bit for bit. The C library finds a quotient one bit at a time, which only a huge one needs."""
    a, b = real(x), real(y)
    rest = fused_multiply_add(-np.floor(a / b), b, a) * math.copysign(1.0, b)
    return math.copysign(rest + abs(b) if rest < 0.0 else rest, b)  # The division may have rounded up.


@float64_literals
def _times_log2(y: float, m: float, n: float) -> tuple[float, float]:
    """`y * log2(m * 2**n)` as a whole number, and the natural logarithm of the factor that is left."""
    s = np.float64(m - 1.0) / (m + 1.0)
    z = s * s
    series = 1.0 + z * (1.0 / 3.0 + z * (0.2 + z * (1.0 / 7.0 + z * (1.0 / 9.0 + z * (1.0 / 11.0)))))
    exponent = min(max(y * (n + s * series * 2.8853900817779268), -160.0), 160.0)
    whole = exponent + 1.5 * 2.0**52 - 1.5 * 2.0**52
    return real(whole), real((exponent - whole) * 0.6931471805599453)


def power(x: float, y: float) -> float:
    """With the C library's results for zeros, infinities, NaN and a negative x."""
    if not SINGLE:
        return math.pow(x, y)
    a = abs(x)
    denormal = a < 1.17549435e-38
    m, n = split_exponent(a * (8388608.0 if denormal else 1.0))
    n = -inf if a == 0.0 else n - (23.0 if denormal else 0.0) if a < inf else a
    whole, rest = _times_log2(y, m, n)
    result = times_power_of_two(1.0 + _expm1_near_zero(rest), whole + _ROUNDER)
    is_whole, is_even = np.rint(y) == y, np.rint(0.5 * y) == 0.5 * y
    result = 1.0 if (y == 0.0) | (x == 1.0) | ((x == -1.0) & is_whole) else result
    result = math.copysign(result, x) if is_whole & (not is_even) else result
    return nan if (x < 0.0) & (a < inf) & (not is_whole) else result


def soft_relu(x: float) -> float:
    """`log(1 + exp(x))`, without overflow."""
    return (0.0 if x < 0.0 else x) + log1p(exp(-abs(x)))
