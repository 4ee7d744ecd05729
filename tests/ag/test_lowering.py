"""Kernels against the same functions run by Python."""

import itertools

import numpy as np
import pytest

from ag.native.jit.builtin import Native


def ranges(a: int, b: int, c: int) -> int:
    total = 0
    for i in range(a, b, c if c else 1):
        total = total * 3 + i
    for i in range(b, a, -2):
        for j in range(i):
            total += i * j
        for j in range(c, i):
            total -= j
    return total


def exits(a: int, b: int, c: int) -> int:
    last = -9
    for last in range(a, 6):
        if last == b:
            break
        if last < c:
            continue
        a += last
    else:
        return last - a
    while b < 20:
        a, b = b, a * a + b + 1  # Each takes the other's old value.
    return a * 100 + last


def _scaled(x, y, by=3):
    return x * by, y > by


def calls(a: int, b: int, c: int) -> int:
    if a > b:
        only_here = a - b
    both = a, c
    product, is_above = _scaled(*both)
    return product + is_above + _scaled(b, a, by=c)[0] + max(*both) + (only_here if a > b else 0)


@pytest.mark.parametrize("function", [ranges, exits, calls])
def test_a_kernel_computes_what_python_does(function):
    kernel = Native(function).call
    for arguments in itertools.product(range(-4, 7), repeat=3):
        assert kernel(*arguments) == function(*arguments), arguments


def test_a_range_of_unsigned_numbers_is_left_to_numba():
    def count(a: int, b: int) -> int:
        total = 0
        for i in range(np.uint64(a), np.uint64(b)):
            total += i > np.uint64(1 << 62)
        return total

    assert Native(count).call(2**63 - 2, -(2**63) + 3) == 5
