"""Attention, spelled out on padded sequences."""

import math
from typing import Any, NamedTuple

from ag.backend import broadcast_shapes
from nn.onnx.exporter.builder import Tensor, UnsupportedError, op, steps
from nn.onnx.exporter.registry import rule
from nn.onnx.exporter.rules.indexing import runs_of
from nn.onnx.exporter.rules.shapes import swapped


class _Padding(NamedTuple):
    """Lays out sequences that lie one after another as (sequences, longest), and back."""

    longest: Tensor
    sources: Tensor  # For each place of the padded layout: a row.
    is_beyond: Tensor  # For each place: whether its sequence has ended.
    places: Tensor  # For each row.


def _padding(offsets: Tensor, total: Any) -> _Padding:
    def make() -> _Padding:
        numbers = runs_of(offsets, total)
        op.require(numbers >= 0, "offsets must start at 0")
        lengths = op.Concat(offsets, [total], axis=0).part(0, 1, 2**62) - offsets
        longest = op.ReduceMax(op.Concat(lengths, [0], axis=0), keepdims=0)
        is_beyond = steps(longest) >= lengths.unsqueeze(1)
        # A place beyond the end reads a row of zeros that follows the last one.
        sources = op.Where(is_beyond, total, offsets.unsqueeze(1) + steps(longest))
        return _Padding(
            longest, sources, is_beyond, numbers * longest + steps(total) - op.Gather(offsets, numbers)
        )

    return op.once(("padding", offsets.name, total), make)


def _padded(x: Tensor, padding: _Padding) -> Tensor:
    rows = op.Gather(op.Pad(x, [0, 0, 1, 0]), padding.sources)
    return rows.shaped([op.Gather(op.Shape(rows), 0), padding.longest, x.shape[-1]])


def _by_head(x: Tensor, heads: int | None, batch_first: bool, group: int) -> Tensor:
    """As (..., heads, length, features)."""
    if heads is not None:
        x = x if batch_first else x.permute([*range(1, x.ndim - 1), 0, x.ndim - 1])
        return swapped(x.reshape([*x.shape[:-1], heads, x.shape[-1] // heads]), x.ndim + 1, -3, -2)
    if group == 1:
        return x
    shape = [*x.shape[:-3], x.shape[-3] * group, *x.shape[-2:]]
    return op.Expand(x.unsqueeze(-3), [group, 1, 1]).reshape(shape)


def _after(past: Tensor, new: Tensor, unused: Tensor, batch: tuple[Any, ...]) -> Tensor:
    """Appends the new steps to the past. Its unused places become zeros, since they may hold NaN."""
    parts = [op.Expand(x, [*batch, 1, 1]) for x in (op.Where(unused.unsqueeze(-1), 0, past), new)]
    return op.Concat(*parts, axis=-2).shaped([*batch, past.shape[-2] + new.shape[-2], new.shape[-1]])


@rule("attention", "attention with a past", "attention with offsets")
def attention(
    q: Tensor, k: Any, v: Any, past_k: Any, past_v: Any, lengths: Any, offsets: Tensor | None, key_offsets: Any,
    mask: Tensor | None, key: Tensor | None, draw: Tensor | None,
    *, heads: int | None, batch_first: bool, group: int, scale: float | None, causal: bool, p: float, weights: bool,
) -> Tensor:  # fmt: skip
    if key is not None or (weights and offsets is not None):
        raise UnsupportedError("attention with dropout, or the weights of attention with offsets")
    if k is None:
        width = q.shape[-1] // 3
        q, k, v = (x.shaped([*q.shape[:-1], width]) for x in op.Split(q, axis=-1, num_outputs=3, outputs=3))
    if offsets is not None:
        queries, keys = _padding(offsets, q.shape[0]), _padding(key_offsets, k.shape[0])
        q, k, v, batch_first = _padded(q, queries), _padded(k, keys), _padded(v, keys), True
    q, k, v = (_by_head(x, heads, batch_first, n) for x, n in ((q, 1), (k, group), (v, group)))

    hidden = []  # Each broadcasts to the scores.
    new, capacity = k.shape[-2], 0
    if past_k is not None:
        past_k, past_v = (_by_head(x, heads, batch_first, group) for x in (past_k, past_v))
        batch, capacity = (
            broadcast_shapes(*(tuple(x.shape[:-2]) for x in (q, k, v, past_k, past_v))),
            past_k.shape[-2],
        )
        op.require((lengths >= 0) & (lengths <= capacity), "the past must have room for its length")
        unused = steps(capacity) >= (
            lengths.unsqueeze(*range(1, len(batch) + 1)) if lengths.ndim else lengths
        )
        k, v = _after(past_k, k, unused, batch), _after(past_v, v, unused, batch)
        hidden.append(op.Pad(unused, [0, new], None, [-1]).unsqueeze(-2))
    if causal:
        hidden.append(steps(k.shape[-2]) - capacity > steps(q.shape[-2]).unsqueeze(1))
    if offsets is not None:
        hidden.append(keys.is_beyond.unsqueeze(*range(1, q.ndim - 1)))
        if mask is not None:
            rows = mask if mask.ndim < 2 else mask.part(-2, 0, queries.longest)
            mask = rows.part(-1, 0, keys.longest)

    scores = q @ swapped(k, k.ndim) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    for each in hidden:
        scores = op.Where(each, -math.inf, scores)
    shares = op.Softmax(scores)
    if mask is not None or hidden:  # A query that sees no key gives zeros.
        is_blind = op.Equal((~op.Equal(scores, -math.inf)).to(q.dtype).sum(-1, keep=True), 0)
        shares = op.Where(is_blind, 0, shares)
    if weights:
        return shares
    y, ndim = shares @ v, max(q.ndim, k.ndim, v.ndim)
    if heads is not None:
        y = op.Reshape(swapped(y, ndim, -3, -2), [0] * (ndim - 2) + [heads * v.shape[-1]])
        y = y if batch_first else y.permute([ndim - 3, *range(ndim - 3), ndim - 2])
    return y if offsets is None else op.Gather(op.Flatten(y, axis=2), queries.places)
