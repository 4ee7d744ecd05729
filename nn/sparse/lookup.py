"""Lookups as instructions of a graph. Each fetches a key's row once, however often the key repeats."""

from typing import Any

import numpy as np

from ag import Node, Operand
from ag.backend import FLOAT, INDEX, KEYS, HostCall, Pending, coerce, record_host_call, spec_of
from nn.core.row_gradients import RowGradient, distinct
from nn.core.row_kernels import sum_by_place
from nn.sparse import kernels
from nn.sparse.sources import RowSource

MODES = {"sum": kernels.SUM, "mean": kernels.MEAN, "max": kernels.MAX}


class _Rows(HostCall):
    def __init__(self, name: str, source: RowSource) -> None:
        self.name, self._source, self.trainable = name, source, source.trainable

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> Any:
        seen = distinct(self._source.flatten(inputs[0]))
        rows, present = self._source.fetch(seen.keys)
        rows.take(seen.places, 0, out.reshape(len(seen.places), self._source.dim), "clip")
        return seen, present

    def backward(self, saved: Any, d_out: np.ndarray, d_inputs: list[Any], pending: Pending | None) -> None:
        (keys, counts, places), present = saved
        if pending is not None:
            d_rows = np.empty((len(keys), self._source.dim), d_out.dtype)
            sum_by_place[d_out.dtype](
                d_rows, d_out.reshape(len(places), self._source.dim), places, present, True
            )
            pending.gradients.append(self._source.delivery(RowGradient(keys, counts, d_rows)))


def look_up(name: str, source: RowSource, keys: Operand) -> Node:
    """Keys (...) give rows (..., dim)."""
    _, (node,) = coerce(name, [keys], [("keys", KEYS)])
    assert node is not None
    return record_host_call(_Rows(name, source), [node], (*spec_of(node).shape, source.dim), source.dtype)


class _Bags(HostCall):
    differentiable = (2,)
    ragged = (0, 2)

    def __init__(self, name: str, source: RowSource, mode: int) -> None:
        self.name, self._source, self.trainable, self._mode = name, source, source.trainable, mode
        self._no_weights = np.empty(0, source.dtype)

    def forward(self, out: np.ndarray, inputs: list[Any], pending: Pending) -> Any:
        keys, offsets, weights = inputs
        if weights is not None and weights.shape != keys.shape:
            raise ValueError(
                f"{self.name}: keys of shape {keys.shape} came with weights of shape {weights.shape}"
            )
        # A Param's value is read-only, which the kernels' signatures refuse.
        weights = self._no_weights if weights is None else weights.flatten()
        offsets = np.arange(len(keys)) * keys.shape[1] if offsets is None else offsets.copy()
        seen = distinct(self._source.flatten(keys))
        rows, present = self._source.fetch(seen.keys)
        if (
            bad := kernels.pool[out.dtype](out, rows, present, seen.places, offsets, weights, self._mode)
        ) >= 0:
            raise ValueError(
                f"{self.name}: offsets must start at 0 and rise to at most the {keys.size} keys, "
                f"but offset {bad} is {offsets[bad]}"
            )
        return seen, present, offsets, weights, rows if len(weights) or self._mode == kernels.MAX else None

    def backward(self, saved: Any, d_out: np.ndarray, d_inputs: list[Any], pending: Pending | None) -> None:
        (keys, counts, places), present, offsets, weights, rows = saved
        dtype = d_out.dtype
        if d_inputs[2] is not None and len(weights):
            kernels.weight_gradients[dtype](d_inputs[2].reshape(-1), d_out, rows, present, places, offsets)
        if pending is not None:
            d_rows = np.empty((len(keys), self._source.dim), dtype)
            if self._mode == kernels.MAX:
                kernels.unpool_max[dtype](d_rows, d_out, rows, present, places, offsets)
            else:
                kernels.unpool[dtype](d_rows, d_out, present, places, offsets, weights, self._mode)
            pending.gradients.append(self._source.delivery(RowGradient(keys, counts, d_rows)))


def look_up_bags(
    name: str,
    source: RowSource,
    mode: str,
    last_offset: bool,
    keys: Operand,
    offsets: Operand | None,
    weights: Operand | None,
) -> Node:
    """Flat keys (n,) with offsets (bags,), or keys (bags, n) alone, give (bags, dim)."""
    if isinstance(weights, list | tuple):
        weights = np.array(weights, source.dtype)
    kinds = [("keys", KEYS), ("offsets", INDEX), ("per_sample_weights", FLOAT)]
    _, nodes = coerce(name, [keys, offsets, weights], kinds)
    key_spec, offset_spec, weight_spec = (None if node is None else spec_of(node) for node in nodes)
    assert key_spec is not None
    if key_spec.ndim == 2 and offset_spec is None:
        bags = key_spec.shape[0]
    elif (
        key_spec.ndim == 1
        and offset_spec is not None
        and offset_spec.ndim == 1
        and offset_spec.size >= last_offset
    ):
        bags = offset_spec.size - last_offset
    else:
        offsets_found = f"offsets of shape {offset_spec.shape}" if offset_spec else "no offsets"
        raise ValueError(
            f"{name}: expected flat keys with an offset for each bag, or keys of shape (bags, n) alone; "
            f"got keys of shape {key_spec.shape} and {offsets_found}"
        )
    if weight_spec is not None and mode != "sum":
        raise ValueError(f"{name}: per_sample_weights need mode='sum', not {mode!r}")
    if weight_spec is not None and weight_spec.dtype != source.dtype:
        raise TypeError(
            f"{name}: the rows are {source.dtype}, so per_sample_weights must be too, not {weight_spec.dtype}"
        )
    return record_host_call(_Bags(name, source, MODES[mode]), nodes, (bags, source.dim), source.dtype)
