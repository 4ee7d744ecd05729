"""Kernels that combine slices of `source` into a copy of `x`, at the places that `index` lists.

`x` is (outer, size, inner), `source` (outer, n, inner) and `index` (n,). Slices are taken in order, so the result
is always the same. Each forward kernel checks the index, and the backward ones rely on that.
"""

from ag.kernels.linalg import add_to, copy, fill, pass_on
from ag.kernels.summation import add_scattered, carry, finish
from ag.native.jit.intrinsics import Pointer


def _start(out: Pointer, x: Pointer, index: Pointer, outer: int, size: int, n: int, inner: int) -> bool:
    """Copies `x`, and returns whether the index is in range."""
    wrong = 0
    for i in range(n):
        wrong += (index[i] < 0) | (index[i] >= size)
    copy(out, x, outer * size * inner)
    return wrong == 0


def add(
    out: Pointer, x: Pointer, index: Pointer, source: Pointer, outer: int, size: int, n: int, inner: int
) -> int:
    if not _start(out, x, index, outer, size, n, inner):
        return 1
    for block in range(outer):
        targets, terms, totals = out + block * size * inner, source + block * n * inner, 0
        if inner == 1:
            totals = add_scattered(totals, 0, targets, index, terms, n)
        else:
            for i in range(n):
                add_to(targets + index[i] * inner, terms + i * inner, inner)
                totals = carry(totals, i, targets + index[i] * inner, inner)
        finish(totals)
    return 0


def add_integers(
    out: Pointer, x: Pointer, index: Pointer, source: Pointer, outer: int, size: int, n: int, inner: int
) -> int:
    if not _start(out, x, index, outer, size, n, inner):
        return 1
    for block in range(outer):
        for i in range(n):
            add_to(out + (block * size + index[i]) * inner, source + (block * n + i) * inner, inner)
    return 0


def add_backward(
    d_out: Pointer, d_x: Pointer, index: Pointer, d_source: Pointer, unset_x: int, unset_source: int,
    outer: int, size: int, n: int, inner: int,
) -> None:  # fmt: skip
    if d_x:
        pass_on(d_x, d_out, outer * size * inner, unset_x)
    if d_source:
        for block in range(outer):
            g, d_terms = d_out + block * size * inner, d_source + block * n * inner
            if inner == 1:
                for i in range(n):
                    d_terms[i] = g[index[i]] + (0.0 if unset_source else d_terms[i])
            else:
                for i in range(n):
                    pass_on(d_terms + i * inner, g + index[i] * inner, inner, unset_source)


def assign(out: Pointer, x: Pointer, index: Pointer, source: Pointer, size: int, n: int) -> int:
    """For single elements only."""
    if not _start(out, x, index, 1, size, n, 1):
        return 1
    for i in range(n):
        out[index[i]] = source[i]
    return 0


def assign_backward(
    d_out: Pointer, d_x: Pointer, index: Pointer, d_source: Pointer, taken: Pointer, size: int, n: int
) -> None:
    fill(taken, 0, size)
    for i in range(n - 1, -1, -1):  # Only the last element that went to a place is in the result.
        at = index[i]
        if d_source and not taken[at]:
            d_source[i] += d_out[at]
        taken[at] = 1
    if d_x:
        for at in range(size):
            d_x[at] += 0.0 if taken[at] else d_out[at]


def _keep_extremes(target: Pointer, terms: Pointer, n: int, largest: int) -> None:
    for j in range(n):
        old, new = target[j], terms[j]
        best = max(old, new) if largest else min(old, new)
        target[j] = new if new != new else best


def extreme(
    out: Pointer, x: Pointer, index: Pointer, source: Pointer, outer: int, size: int, n: int, inner: int, largest: int
) -> int:  # fmt: skip
    if not _start(out, x, index, outer, size, n, inner):
        return 1
    for block in range(outer):
        for i in range(n):
            at, own = (block * size + index[i]) * inner, (block * n + i) * inner
            _keep_extremes(out + at, source + own, inner, largest)
    return 0


def extreme_backward(
    d_out: Pointer, out: Pointer, x: Pointer, index: Pointer, source: Pointer, d_x: Pointer, d_source: Pointer,
    shares: Pointer, outer: int, size: int, n: int, inner: int, x_ties: int,
) -> None:  # fmt: skip
    """Ties share the gradient evenly. `shares` first counts them. Without `x_ties`, `x` yields to any source."""
    for at in range(outer * size * inner):
        shares[at] = 0
    for block in range(outer):
        for i in range(n):
            at, own = (block * size + index[i]) * inner, (block * n + i) * inner
            for j in range(inner):
                shares[at + j] += source[own + j] == out[at + j]
    for at in range(outer * size * inner):
        counts = (x[at] == out[at]) & ((x_ties != 0) | (shares[at] == 0))
        shares[at] = d_out[at] / (shares[at] + counts)
        if d_x:
            d_x[at] += shares[at] * counts
    if d_source:
        for block in range(outer):
            for i in range(n):
                at, own = (block * size + index[i]) * inner, (block * n + i) * inner
                for j in range(inner):
                    d_source[own + j] += shares[at + j] * (source[own + j] == out[at + j])


def multiply(
    out: Pointer, x: Pointer, index: Pointer, source: Pointer, before: Pointer,
    outer: int, size: int, n: int, inner: int,
) -> int:  # fmt: skip
    if not _start(out, x, index, outer, size, n, inner):
        return 1
    for block in range(outer):
        for i in range(n):
            at, own = (block * size + index[i]) * inner, (block * n + i) * inner
            for j in range(inner):
                before[own + j] = out[at + j]
                out[at + j] *= source[own + j]
    return 0


def multiply_backward(
    d_out: Pointer, index: Pointer, source: Pointer, d_x: Pointer, d_source: Pointer, before: Pointer,
    after: Pointer, outer: int, size: int, n: int, inner: int,
) -> None:  # fmt: skip
    """A factor's gradient is the product of those before it and those after it, which is right for zeros too."""
    copy(after, d_out, outer * size * inner)
    for block in range(outer):
        for i in range(n - 1, -1, -1):
            at, own = (block * size + index[i]) * inner, (block * n + i) * inner
            for j in range(inner):
                if d_source:
                    d_source[own + j] += before[own + j] * after[at + j]
                after[at + j] *= source[own + j]
    if d_x:
        add_to(d_x, after, outer * size * inner)
