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
from typing import Annotated, Any

import numpy as np

from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, address_of, free, malloc, plus, pointer
from ag.native.jit.specialize import SINGLE, real
from ag.native.structs import Array, Struct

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

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class _Totals(Struct):
    """The float64 totals of one run of floats that has been set aside.

    `totals` is 0, or the address of the root of a tree of these. The bits of a hash of the run's address lead to its
    node, so the tree needs no balancing.
    """

    children: Annotated[Array[int], 2]
    next: int  # This lists the nodes in an order that does not depend on addresses.
    target: int
    size: int
    sums: Array[float]


def _set_aside(totals: int, target: Pointer, n: int) -> int:
    """Moves n floats into their totals, and leaves zeros. Without memory they stay, and only precision is lost."""
    address, at, parent, side = address_of(target), totals, 0, 0
    path = np.uint64(address) * _GOLDEN
    while at and (_Totals.at(at).target != address or _Totals.at(at).size != n):
        parent, side = at, 1 if np.int64(path) < 0 else 0
        at, path = _Totals.at(at).children[side], path << np.uint64(1)
    is_new = at == 0
    if is_new:
        at = malloc(_Totals.SIZE + 8 * n)
        if at == 0:
            return totals
        node, root = _Totals.at(at), _Totals.at(totals)
        node.children[0] = node.children[1] = node.next = 0
        node.target, node.size = address, n
        if root:
            _Totals.at(parent).children[side] = at
            node.next, root.next = root.next, at
    sums = _Totals.at(at).sums
    for i in range(n):
        sums[i] = target[i] + (0.0 if is_new else sums[i])
        target[i] = 0.0
    return totals if totals else at


def _put_back(totals: int) -> int:
    while totals:
        node = _Totals.at(totals)
        target = pointer(node.target, real)
        for i in range(node.size):
            target[i] += node.sums[i]
        following = node.next
        free(totals)
        totals = following
    return 0


set_aside, put_back = Linked(_set_aside), Linked(_put_back)


def _due_within(term: int) -> int:
    block = np.uint64(term >> 7)
    return np.int64(block * block * _GOLDEN >> np.uint64(57))  # type: ignore[return-value]


def is_due(term: int) -> bool:
    """Whether a float32 partial sum ends with this term: one of each 128, after the first `SHORT`.

    The place within the 128 is scrambled. Targets often take turns, and a fixed place would always miss some.
    """
    return SINGLE and term >= SHORT and term & 127 == _due_within(term)


def carry(totals: int, term: int, target: Pointer, n: int) -> int:
    """Follows the addition of term number `term` to n floats, which then hold only a part of their sum.

    Each term may go to another target. Returns the new `totals`.
    """
    return set_aside(totals, target, n) if is_due(term) else totals


def add_scattered(totals: int, term: int, target: Pointer, places: Pointer, terms: Pointer, n: int) -> int:
    """Adds `terms[i]` to `target[places[i]]`, with a `carry` after each. The first is term number `term`."""
    first = 0
    while first < n:
        start = term + first & -128
        stop = min(start + 128 - term, n)
        due = start + _due_within(start) - term if SINGLE and start >= SHORT else -1
        is_due_here = first <= due < stop
        stop = due + 1 if is_due_here else stop
        for i in range(first, stop):
            target[places[i]] += terms[i]
        if is_due_here:
            totals = set_aside(totals, target + places[due], 1)
        first = stop
    return totals


def finish(totals: int) -> None:
    """Completes the sums in all targets of `carry` and `set_aside`."""
    if totals:
        put_back(totals)
