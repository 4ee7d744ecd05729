"""Operators that read or write some of a tensor's elements. In ONNX a negative index counts from the end."""

import math
from typing import Any, Literal

import numpy as np

import ag
import nn
from ag import Node
from ag.backend import Check
from nn.onnx.loader.registry import AsIs, Known, operator
from nn.onnx.loader.sizes import as_node

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS: dict[str, Any] = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_ROWS = Check("Gather", IndexError)


def along(x: Node, axis: int, item: Any) -> Node:
    return x[(slice(None),) * range(x.ndim)[axis] + (item,)]


def _from_start(indices: Node, n: int) -> Node:
    return ag.where(indices < 0, indices + n, indices)


@operator("Slice", integers=True)
def sliced(x: Node, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Node:
    key = [slice(None)] * x.ndim
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        # Going backwards from before the first element, ONNX still takes that one, and Python does not.
        key[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[tuple(key)]


@operator("Gather", integers=True)
def gather(x: Node, indices: AsIs, *, axis: int) -> Node:
    is_number = isinstance(indices, np.ndarray) and not indices.ndim
    return along(x, axis, indices.item() if is_number else as_node(x.graph, indices))


@operator("embedding")
def embedding(layer: AsIs, keys: Node, *, rows: int) -> Node:
    keys = _from_start(keys, rows)
    if isinstance(layer, nn.StoredEmbedding):  # It would give zeros, or make a new row.
        _ROWS.require((keys >= 0) & (keys < rows), keys, f"an index must be below {rows}")
    return layer(keys)


@operator("GatherElements", integers=True)
def gather_elements(x: Node, indices: Node, *, axis: int) -> Node:
    return ag.gather(x, axis, _from_start(indices, x.shape[axis]))


@operator("GatherND", integers=True)
def gather_slices(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    batch = [
        ag.arange(x.shape[k], device=x.graph).reshape(-1, *[1] * (indices.ndim - 2 - k))
        for k in range(batch_dims)
    ]
    return x[(*batch, *indices.unbind(-1))]


@operator("ScatterElements", integers=True)
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, axis: int, reduction: Reduction = "none"
) -> Node:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return ag.scatter(x, axis, indices, updates)
    if x.dtype.kind == "b":
        return ag.scatter_reduce(x.long(), axis, indices, updates.long(), _REDUCTIONS[reduction]) != 0
    return ag.scatter_reduce(x, axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND", integers=True)
def scatter_slices(x: Node, indices: Node, updates: Node, *, reduction: Reduction = "none") -> Node:
    leading, count = x.shape[: indices.shape[-1]], math.prod(indices.shape[:-1])
    rows, width = math.prod(leading), math.prod(x.shape[len(leading) :])
    places = ag.arange(rows, device=x.graph).reshape(leading)[indices.unbind(-1)].expand(indices.shape[:-1])
    places, updates = places.reshape(count, 1).expand(count, width), updates.reshape(count, width)
    return scatter_elements(x.reshape(rows, width), places, updates, axis=0, reduction=reduction).reshape(
        x.shape
    )


@operator("OneHot", integers=True)
def one_hot(indices: Node, depth: Known, values: Node, *, axis: int) -> Node:
    n, axis = int(np.ravel(depth)[0]), range(indices.ndim + 1)[axis]
    classes = ag.arange(n, device=indices.graph).reshape(n, *[1] * (indices.ndim - axis))
    return ag.where(_from_start(indices.long(), n).unsqueeze(axis) == classes, values[1], values[0])


@operator("ReverseSequence", integers=True)
def reverse_sequences(x: Node, lengths: Node, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]) -> Node:
    times, lengths = (
        ag.arange(x.shape[time_axis], device=x.graph).unsqueeze(batch_axis),
        lengths.unsqueeze(time_axis),
    )
    sources = ag.where(times < lengths, lengths - 1 - times, times)
    return ag.gather(x, time_axis, sources.reshape(*x.shape[:2], *[1] * (x.ndim - 2)).expand(x.shape))


@operator("NonZero", integers=True)
def nonzero(x: Node) -> Node:
    return ag.nonzero(x).T


@operator("Compress", integers=True)
def compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    return along(x.flatten() if axis is None else x, axis or 0, ag.nonzero(condition)[:, 0])
