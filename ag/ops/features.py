"""Operators that turn a model's raw inputs into keys: buckets of numbers, and crosses of keys."""

import math

import numpy as np

from ag.core.definition import INDEX, KEYS, NUMBER, TEXT
from ag.core.elementwise import Elementwise
from ag.core.node import Node, Operand
from ag.core.operands import coerce
from ag.core.operator import Operator
from ag.native.hashes import mix, text_tag
from ag.native.jit.intrinsics import Pointer
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.runtime.plan import Result
from ag.runtime.spec import INT64, Spec
from ag.runtime.strings import NativeString

_RUN = 256  # So many values are searched together, which lets their comparisons overlap.


def _plan_search(boundaries: Spec, x: Spec, *, right: bool) -> Result:
    if boundaries.ndim != 1 and (not boundaries.ndim or x.ndim == 0 or boundaries.shape[:-1] != x.shape[:-1]):
        raise ValueError(
            "expected sorted numbers of shape (n,), or (..., n) with values of shape (..., m); "
            f"got {boundaries.shape} and {x.shape}"
        )
    rows, count = math.prod(boundaries.shape[:-1]), x.size if boundaries.ndim == 1 else x.shape[-1]
    return Result(x.shape, INT64, rows=rows, n=boundaries.shape[-1], count=count, right=right)


def _lies_before(boundary: float, value: float, right: int) -> bool:
    """Every boundary lies before a NaN."""
    return not (boundary > value if right else boundary >= value)


def _search_run(out: Pointer, boundaries: Pointer, x: Pointer, n: int, count: int, right: int) -> None:
    """Bisects for all the values in step, without a branch. Each answer is from `out[i]` to `out[i] + n`."""
    for i in range(count):
        out[i] = 0
    while n:
        half = (n + 1) >> 1
        for i in range(count):
            out[i] += half * _lies_before(boundaries[out[i] + half - 1], x[i], right)
        n -= half


def _search_values(
    start: int, stop: int, out: Pointer, boundaries: Pointer, x: Pointer, n: int, count: int, right: int
) -> int:
    while start < stop:
        row = start // count
        length = min(min(stop, (row + 1) * count) - start, _RUN)
        _search_run(out + start, boundaries + row * n, x + start, n, length, right)
        start += length
    return 0


def _search(out: Pointer, boundaries: Pointer, x: Pointer, rows: int, n: int, count: int, right: int) -> int:
    is_sorted = True
    for row in range(rows):
        own = boundaries + row * n
        is_sorted &= n == 0 or own[0] == own[0]
        for j in range(n - 1):
            is_sorted &= own[j] <= own[j + 1]
    if not is_sorted:
        return 1
    parallel_for(rows * count, rows_per_part(16), _search_values, out, boundaries, x, n, count, right)
    return 0


def _explain_search(boundaries: np.ndarray, x: np.ndarray, *, right: bool) -> Exception:
    if np.isnan(boundaries).any():
        return ValueError("the sorted numbers include NaN")
    earlier, later = boundaries[..., :-1], boundaries[..., 1:]
    falls = earlier > later
    return ValueError(f"the numbers must be sorted, but {earlier[falls][0]!s} precedes {later[falls][0]!s}")


_SEARCH = Operator(
    "searchsorted", _plan_search, _search, explain=_explain_search, boundaries=NUMBER, x=NUMBER
)


def searchsorted(
    sorted_sequence: Operand, values: Operand, *, right: bool = False, side: str | None = None
) -> Node:
    """For each value, how many of the sorted numbers are below it, or with `right` not above it. NaN comes last.

    The sorted numbers are (n,), or (..., n) for values (..., m). `side="right"` is the same as `right=True`.
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(f"searchsorted: side must be 'right', or 'left' without right=True; got {side!r}")
    return _SEARCH(sorted_sequence, values, right=bool(right) or side == "right")


def bucketize(x: Operand, boundaries: Operand, *, right: bool = False) -> Node:
    """The bucket of each number, from 0 to n, given n sorted boundaries. NaN falls into the last.

    A number that equals a boundary falls into the bucket below it, or with `right` into the one above.
    """
    _, (node, sorted_numbers) = coerce("bucketize", [x, boundaries], [("x", NUMBER), ("boundaries", NUMBER)])
    assert sorted_numbers is not None
    if sorted_numbers.ndim != 1:
        raise ValueError(f"bucketize: boundaries must have one axis, got shape {sorted_numbers.shape}")
    return _SEARCH(sorted_numbers, node, right=bool(right), label="bucketize")


def _crossed(state: int, key: int | np.int64) -> np.int64:
    return np.int64(mix((np.uint64(state) + np.uint64(0x9E3779B97F4A7C15)) ^ np.uint64(key)))


def _crossed_with_text(state: int, key: int) -> np.int64:
    return _crossed(state, text_tag(NativeString.at(key).text, NativeString.at(key).length))


_CROSS = Elementwise("cross_keys", lambda state, key: _crossed(state, key), kind=INDEX)
_CROSS_STRINGS = Elementwise(
    "cross_keys of strings", lambda state, key: _crossed_with_text(state, key), kind=INDEX, key=TEXT
)


def cross_keys(*keys: Operand) -> Node:
    """One int64 key for each combination of integer or string keys, which broadcast. Their order matters.

    It is a 64-bit hash that is the same in every process and release, so a table can be trained on it.
    """
    recorder, nodes = coerce("cross_keys", keys, [("keys", KEYS)] * len(keys))
    state = recorder.number(0, INT64)
    for node in nodes:
        if node is None:
            raise TypeError("cross_keys: keys must hold integers or strings, got None")
        state = (_CROSS_STRINGS if node.dtype.hasobject else _CROSS)(state, node, label="cross_keys")
    return state
