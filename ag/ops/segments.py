"""Reductions over consecutive runs of slices."""

from typing import Literal

import numpy as np

from ag.core.definition import INDEX
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.native.jit.intrinsics import Pointer
from ag.ops.indexing import axis_of
from ag.ops.scatter import COMBINE, neutral
from ag.runtime.plan import Result
from ag.runtime.spec import FLOAT32, INT64, Spec

_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def _plan(bounds: Spec, *, n: int, are_offsets: bool) -> Result:
    return Result((n,), INT64, n=n, count=bounds.size - are_offsets, are_offsets=are_offsets)


def _number_slices(out: Pointer, bounds: Pointer, n: int, count: int, are_offsets: int) -> int:
    """Gives each slice the number of its segment. Those before the first offset or after the last get `count`."""
    start = bounds[0] if are_offsets else 0
    for i in range(n):
        out[i] = count
    for segment in range(count):
        stop = bounds[segment + 1] if are_offsets else start + min(bounds[segment], n + 1)
        if not 0 <= start <= stop <= n:
            return 1
        for i in range(start, stop):
            out[i] = segment
        start = stop
    return 0 if are_offsets or start == n else 1


def _explain(bounds: np.ndarray, *, n: int, are_offsets: bool) -> Exception:
    rule = (
        "offsets must not fall, and must be from 0 to"
        if are_offsets
        else "lengths must be from 0, and add up to"
    )
    return ValueError(f"{rule} {n}, the size of the axis; got {np.array2string(bounds, threshold=12)}")


_SEGMENTS = Operator("segment_reduce", _plan, _number_slices, explain=_explain, bounds=INDEX)


def segment_reduce(
    x: Operand, reduce: Literal["sum", "mean", "prod", "max", "min"], *, lengths: Operand | None = None,
    offsets: Operand | None = None, axis: int = 0, initial: float | None = None,
) -> Node:  # fmt: skip
    """Reduces each run of slices along `axis`, given `lengths` (segments,) or `offsets` (segments + 1,).

    `initial` takes part in each reduction, though not in a mean's count. Without it an empty segment gives 0 for
    "sum", 1 for "prod", NaN for "mean", -inf for "max" and inf for "min". The result holds floats.
    """
    given = [bounds for bounds in (lengths, offsets) if bounds is not None]
    if len(given) != 1:
        raise TypeError("segment_reduce: give either lengths or offsets")
    if reduce not in _REDUCTIONS:
        raise ValueError(
            f"segment_reduce: reduce must be 'sum', 'mean', 'prod', 'max' or 'min', got {reduce!r}"
        )
    (x, bounds), are_offsets = as_nodes("segment_reduce", x, given[0]), offsets is not None
    axis = axis_of("segment_reduce", x, axis)
    if bounds.ndim != 1 or bounds.shape[0] < are_offsets:
        expected = "offsets of shape (segments + 1,)" if are_offsets else "lengths of shape (segments,)"
        raise ValueError(f"segment_reduce: expected {expected}, got {bounds.shape}")
    segments = _SEGMENTS(bounds, n=x.shape[axis], are_offsets=are_offsets)
    dtype, how = x.dtype if x.dtype.kind == "f" else FLOAT32, _REDUCTIONS[reduce]
    shape = (*x.shape[:axis], bounds.shape[0], *x.shape[axis + 1 :])
    start = x.new_full(shape, neutral(how, dtype) if initial is None else initial, dtype=dtype)
    result = COMBINE(start, segments, x, axis=axis, reduce=how, x_ties=False, label="segment_reduce")
    if are_offsets:  # The last segment has collected the slices that belong to none.
        result = result[(slice(None),) * axis + (slice(-1),)]
    if reduce != "mean":
        return result
    counts = bounds[1:] - bounds[:-1] if are_offsets else bounds
    return result / (counts if initial is None else counts.clamp(1))[(...,) + (None,) * (x.ndim - axis - 1)]
