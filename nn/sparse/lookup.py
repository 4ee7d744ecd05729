"""Lookups as operators of a graph."""

from typing import Any

import numpy as np

from ag import Node, Operand
from ag.backend import (
    FLOAT,
    INDEX,
    INT64,
    KEYS,
    Definition,
    Result,
    Spec,
    Stacked,
    coerce,
    spec,
)
from nn.sparse import kernels
from nn.sparse.sources import ParamRows, RowSource

MODES = ("sum", "mean", "max")


def _plan_rows(keys: Spec, *, dim: int, dtype: np.dtype, stride: int = 0) -> Result:
    return Result((*keys.shape, dim), dtype, count=keys.size, n=dim, stride=stride or dim)


def _rows_vjp(wanted: object, g: Node, out: Node, keys: Node, *, dim: int, **others: Any) -> list[Node]:
    """Keys have no gradient, so only that of the matrix can be wanted."""
    source = out._recorder.tape.lookups[out.id]
    assert isinstance(source, ParamRows)
    keys, g = keys.flatten(), g.reshape(keys.numel(), dim)
    if source.padding is not None:
        g = g.masked_fill((keys == source.padding).unsqueeze(1), 0)
    return [g.new_zeros(source.trainable._cell.shape).index_add(0, keys, g)]


def _batch_rows(n: int, keys: Spec, **settings: object) -> Stacked:
    return Stacked(keys=(n, *keys.shape))


_ROWS = Definition(
    "look up rows", _plan_rows, kernels.rows, kernels.rows_backward, vjp=_rows_vjp,
    batch=_batch_rows, keys=KEYS,
)  # fmt: skip


def look_up(source: RowSource, keys: Operand) -> Node:
    """Keys (...) give rows (..., dim)."""
    is_ready = isinstance(keys, Node) and keys.dtype is INT64
    node = keys if is_ready else coerce(source.name, [keys], [("keys", KEYS)])[1][0]
    assert isinstance(node, Node)
    if node.dtype.hasobject:
        source.take_strings()
    plan = _ROWS.plan(node._spec, dim=source.dim, dtype=source.dtype, label=source.name)
    return node._recorder.record(plan, [node], source)


def _plan_bags(
    keys: Spec,
    offsets: Spec | None,
    weights: Spec | None,
    *,
    bags: int,
    dim: int,
    dtype: np.dtype,
    mode: str,
    stride: int = 0,
) -> Result:
    return Result(
        (bags, dim),
        dtype,
        kernels=(kernels.maxima, kernels.maxima_backward) if mode == "max" else None,
        bags=bags,
        listed=offsets.size if offsets else 0,
        length=keys.shape[-1],
        n=dim,
        stride=stride or dim,
        mean=mode == "mean",
    )


def _batch_bags(
    n: int, keys: Spec, offsets: Spec | None, weights: Spec | None, *, bags: int, mode: str, **others: object
) -> Stacked | None:
    """Flat keys differ in length. Weights and maxima need the rows as they were, which a batch may not have kept."""
    if offsets or weights or mode == "max":
        return None
    return Stacked(keys=(n * bags, keys.shape[1]), settings={"bags": n * bags})


_BAGS = Definition(
    "look up bags", _plan_bags, kernels.sums, kernels.sums_backward, batch=_batch_bags,
    keys=KEYS, offsets=INDEX, weights=FLOAT,
)  # fmt: skip


def look_up_bags(
    source: RowSource,
    mode: str,
    last_offset: bool,
    keys: Operand,
    offsets: Operand | None,
    weights: Operand | None,
) -> Node:
    """Flat keys (n,) with offsets (bags,), or keys (bags, n) alone, give (bags, dim)."""
    name = source.name
    if isinstance(weights, list | tuple):
        weights = np.array(weights, source.dtype)
    kinds = [("keys", KEYS), ("offsets", INDEX), ("per_sample_weights", FLOAT)]
    recorder, nodes = coerce(name, [keys, offsets, weights], kinds)
    key_spec, offset_spec, weight_spec = (None if node is None else node._spec for node in nodes)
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
    if weight_spec is not None:
        _check_weights(source, mode, key_spec, weight_spec)
    if key_spec.dtype == object:
        source.take_strings()
    if weight_spec is not None or mode == "max":
        source.keep_copies()
    if key_spec.ndim == 1:  # One plan serves all numbers of keys.
        source.flat_operands, key_spec = (0, 2), spec((0,), key_spec.dtype)
        weight_spec = weight_spec and spec((0,), weight_spec.dtype)
    settings = {"bags": bags, "dim": source.dim, "dtype": source.dtype, "mode": mode, "label": name}
    return recorder.record(_BAGS.plan(key_spec, offset_spec, weight_spec, **settings), nodes, source)


def _check_weights(source: RowSource, mode: str, keys: Spec, weights: Spec) -> None:
    if mode != "sum":
        raise ValueError(f"{source.name}: per_sample_weights need mode='sum', not {mode!r}")
    if weights.dtype != source.dtype:
        raise TypeError(
            f"{source.name}: the rows are {source.dtype}, so per_sample_weights must be too, not {weights.dtype}"
        )
    if weights.shape != keys.shape:
        raise ValueError(
            f"{source.name}: keys of shape {keys.shape} came with weights of shape {weights.shape}"
        )
