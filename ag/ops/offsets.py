"""The `offsets` operand of operators on sequences without padding: the row at which each sequence starts."""

import numpy as np

from ag.core.definition import INDEX
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import INT64, Spec
from ag.symbolic.numbers import integer


def end_of(offsets: Pointer, sequence: int, count: int, total: int) -> int:
    """In a kernel. The last of the `count` sequences ends with the `total` rows."""
    return offsets[sequence + 1] if sequence + 1 < count else total


def offsets_fit(offsets: Pointer, count: int, total: int) -> bool:
    fit = (offsets[0] if count else total) == 0
    for sequence in range(count):
        fit &= offsets[sequence] <= end_of(offsets, sequence, count, total)
    return fit


def longest(offsets: Pointer, count: int, total: int) -> int:
    most = 0
    for sequence in range(count):
        most = max(most, end_of(offsets, sequence, count, total) - offsets[sequence])
    return most


def check_offsets(offsets: Spec) -> None:
    if offsets.ndim != 1:
        raise ValueError(f"offsets must have one number for each sequence, got shape {offsets.shape}")


def explain_offsets(offsets: np.ndarray, total: int) -> ValueError | None:
    """None if they are in order."""
    bounds = np.append(offsets, total)
    if bounds[0] == 0 and (bounds[:-1] <= bounds[1:]).all():
        return None
    shown = np.array2string(offsets, threshold=12)
    return ValueError(f"offsets must start at 0 and rise to at most the {total} rows; got {shown}")


def _plan(offsets: Spec, *, total: int) -> Result:
    check_offsets(offsets)
    if total < 0:
        raise ValueError(f"total cannot be negative, got {total}")
    return Result((total,), INT64, count=offsets.size, total=total)


def _count_rows(out: Pointer, offsets: Pointer, count: int, total: int) -> int:
    if not offsets_fit(offsets, count, total):
        return 1
    for sequence in range(count):
        for row in range(offsets[sequence], end_of(offsets, sequence, count, total)):
            out[row] = row - offsets[sequence]
    return 0


def _explain(offsets: np.ndarray, *, total: int) -> Exception:
    error = explain_offsets(offsets, total)
    assert error
    return error


_POSITIONS = Operator("sequence_positions", _plan, _count_rows, explain=_explain, offsets=INDEX)


def sequence_positions(offsets: Operand, total: int) -> Node:
    """The position of each of `total` rows within its sequence. `offsets` has the row at which each one starts.

    The offsets [0, 3] and a total of 5 give [0, 1, 2, 0, 1].
    """
    return _POSITIONS(offsets, total=integer(total))
