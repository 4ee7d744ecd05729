"""Lookups of rows and of bags."""

import math
from typing import Any

import numpy as np

from nn.onnx.exporter.builder import Tensor, op
from nn.onnx.exporter.registry import rule
from nn.onnx.exporter.rules.indexing import combined, runs_of
from nn.onnx.exporter.tables import RowFinder


@rule("look up rows")
def look_up(keys: Tensor, *, dim: int, dtype: np.dtype, rows: RowFinder) -> Tensor:
    return rows(keys, False)[0]


@rule("look up bags")
def look_up_bags(
    keys: Tensor, offsets: Tensor | None, weights: Tensor | None,
    *, bags: Any, dim: int, dtype: np.dtype, mode: str, rows: RowFinder,
) -> Tensor:  # fmt: skip
    found, counted = rows(keys, True)
    ones = op.Expand(op.tensor(1, dtype), keys.shape) if counted is None else counted.to(dtype)
    if offsets is not None:
        numbers = runs_of(offsets, keys.shape[0])
        op.require(numbers >= 0, "offsets must start at 0")

    def pooled(x: Tensor, width: int, reduce: str) -> Tensor:
        if offsets is None:
            return op.add("ReduceSum" if reduce == "sum" else "ReduceMax", x, [1], keepdims=0)
        # With a last offset, the keys after it fall into one more bag, which is dropped.
        start = op.Expand(op.tensor(0 if reduce == "sum" else -math.inf, dtype), [offsets.shape[0], width])
        return combined(start, numbers, x, 0, 2, reduce).part(0, 0, bags)

    if mode == "sum":
        return pooled(found if weights is None else found * weights.unsqueeze(-1), dim, "sum")
    counts = pooled(ones.unsqueeze(-1), 1, "sum")
    if mode == "mean":
        return pooled(found, dim, "sum") / op.Max(counts, 1)
    return op.Where(counts > 0, pooled(op.Where(ones.unsqueeze(-1) > 0, found, -math.inf), dim, "amax"), 0)
