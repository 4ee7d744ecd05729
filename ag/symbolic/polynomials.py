"""Polynomials with integer coefficients, in variables that are numbered and never negative."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

# The variables that are multiplied, in order. With none it stands for 1.
Monomial: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = Mapping[Monomial, int]  # No coefficient is 0.
Range: TypeAlias = tuple[float, float]  # Both ends belong to it, and may be infinite.


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def add(p: Polynomial, q: Polynomial, factor: int = 1) -> Polynomial:
    """`p + factor * q`."""
    total = dict(p)
    for monomial, coefficient in q.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, factor in p.items():
        total = add(total, {tuple(sorted(first + second)): each for second, each in q.items()}, factor)
    return total


def exact_quotient(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """`p / q` by long division, or None if that leaves a remainder."""
    quotient, divisor = dict[Monomial, int](), _leading(q)
    while p:
        rest = list(leading := _leading(p))
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        factor, remainder = divmod(p[leading], q[divisor])
        if remainder:
            return None
        quotient[tuple(rest)] = factor
        p = add(p, multiply({tuple(rest): factor}, q), -1)
    return quotient


def _leading(p: Polynomial) -> Monomial:
    return max(p, key=lambda monomial: (len(monomial), monomial))


def split(p: Polynomial) -> tuple[int, Polynomial, int]:
    """`p` as `factor * core + offset`. All polynomials that differ only in those two numbers have one core."""
    varying = {monomial: coefficient for monomial, coefficient in p.items() if monomial}
    factor = math.gcd(*varying.values()) * (1 if p[_leading(p)] > 0 else -1)
    return factor, {monomial: each // factor for monomial, each in varying.items()}, p.get((), 0)


def evaluate(p: Polynomial, values: Sequence[int]) -> int:
    return sum(each * math.prod([values[k] for k in monomial]) for monomial, each in p.items())


def range_of(p: Polynomial, ranges: Sequence[Range]) -> Range:
    """Bounds on its value, from those of the variables. They need not be tight."""
    lowest = highest = 0  # Floats would round large bounds, so only infinity is one.
    for monomial, coefficient in p.items():
        lows, highs = [ranges[k][0] for k in monomial], [ranges[k][1] for k in monomial]
        ends = coefficient * math.prod(lows), coefficient * (math.prod(highs) if all(highs) else 0)
        lowest, highest = lowest + min(ends), highest + max(ends)  # type: ignore[assignment]
    return lowest, highest


def source(p: Polynomial) -> str:
    """As a Python expression, in which variable k is `vk`."""
    terms = []
    for monomial, coefficient in p.items():
        factors = [f"v{k}" for k in monomial]
        terms.append("*".join(factors if factors and coefficient == 1 else [str(coefficient), *factors]))
    return f"({' + '.join(terms) or 0})"
