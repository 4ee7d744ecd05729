"""Long sums that keep their precision.

A float32 sum of n similar terms is off by about n * 1e-8 of its value. So kernels add only a few hundred terms in
float32, and keep the total of those partial sums in float64. Where the partial sums end depends on shapes alone.

`summing` makes a function that sums a run of terms into one number. A kernel that adds many terms into an array,
such as a bias gradient, calls `carry` after each one and `finish` at the end:

    totals = 0
    for i in range(m):
        add_to(d_bias, d_out + i * n, n)
        totals = carry(totals, i, d_bias, n)
    finish(totals)
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, address_of, free, malloc, plus, pointer, words
from ag.native.jit.specialize import SINGLE, real

RUN = 1024  # The terms of a vectorised partial sum, which are spread over at least four lanes.
SHORT = 256  # A sum of up to so many terms, added one by one, needs no `carry`.


def summing(term: Callable[..., float]) -> Callable[..., float]:
    """Makes `f(n, *arguments)` for kernels: the sum of `term(j, *arguments)` over j below n."""

    def blocked_sum(n: int, *arguments: Any) -> float:
        total, first = np.float64(0), 0
        while True:
            partial = 0.0
            for j in range(min(RUN, n - first)):
                partial = plus(partial, term(first + j, *arguments))
            if n <= RUN:  # Short rows are common, and would notice the conversions.
                return partial
            total, first = total + partial, first + RUN
            if first >= n:
                return real(total)

    return blocked_sum


sum_of = summing(lambda j, x: x[j])  # (n, x)
dot = summing(lambda j, a, b: a[j] * b[j])  # (n, a, b)

# `totals` is 0, or the address of a tree with one node for each run of floats that has been set aside. A node is
# these words and then the run's float64 totals. The bits of a hash of the run's address lead to it from the root,
# so the tree needs no balancing. _NEXT lists the nodes in an order that does not depend on addresses.
_LEFT, _RIGHT, _NEXT, _TARGET, _SIZE, _HEADER = range(6)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _set_aside(totals: int, target: Pointer, n: int) -> int:
    """Moves n floats into their totals, and leaves zeros. Without memory they stay, and only precision is lost."""
    address, at, parent, side = address_of(target), totals, 0, 0
    path = np.uint64(address) * _GOLDEN
    while at and (words(at)[_TARGET] != address or words(at)[_SIZE] != n):
        parent, side = at, _RIGHT if np.int64(path) < 0 else _LEFT
        at, path = words(at)[side], path << np.uint64(1)
    is_new = at == 0
    if is_new:
        at = malloc(8 * (_HEADER + n))
        if at == 0:
            return totals
        node = words(at)
        node[_LEFT], node[_RIGHT], node[_NEXT], node[_TARGET], node[_SIZE] = 0, 0, 0, address, n
        if totals:
            words(parent)[side] = at
            node[_NEXT], words(totals)[_NEXT] = words(totals)[_NEXT], at
    sums = pointer(at + 8 * _HEADER, np.float64)
    for i in range(n):
        sums[i] = target[i] + (0.0 if is_new else sums[i])
        target[i] = 0.0
    return totals if totals else at


def _put_back(totals: int) -> int:
    while totals:
        node, sums = words(totals), pointer(totals + 8 * _HEADER, np.float64)
        target = pointer(node[_TARGET], real)
        for i in range(node[_SIZE]):
            target[i] += sums[i]
        following = node[_NEXT]
        free(totals)
        totals = following
    return 0


set_aside, put_back = Linked(_set_aside), Linked(_put_back)


def is_due(term: int) -> bool:
    """Whether a float32 partial sum ends with this term: one of each 128, after the first `SHORT`.

    The place within the 128 is scrambled. Targets often take turns, and a fixed place would always miss some.
    """
    if not SINGLE or term < SHORT:
        return False
    block = np.uint64(term >> 7)
    return term & 127 == np.int64(block * block * _GOLDEN >> np.uint64(57))


def carry(totals: int, term: int, target: Pointer, n: int) -> int:
    """Follows the addition of term number `term` to n floats, which then hold only a part of their sum.

    Each term may go to another target. Returns the new `totals`.
    """
    return set_aside(totals, target, n) if is_due(term) else totals


def finish(totals: int) -> None:
    """Completes the sums in all targets of `carry` and `set_aside`."""
    if totals:
        put_back(totals)
