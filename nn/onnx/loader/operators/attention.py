"""Attention, as ONNX's own operator and as `patterns` finds it, and rotary positions."""

import math

import numpy as np

import ag
from ag import Node
from ag.backend import broadcast_shapes
from nn.onnx.loader.registry import OPERATORS, Known, operator


def _split(x: Node, heads: int) -> Node:
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def _joined(x: Node) -> Node:
    return x.transpose(1, 2).flatten(2)


@operator("attention")
def spelled_out(
    q: Node, k: Node, v: Node, mask: Node | None,
    q_factor: Known, k_factor: Known, factor: Known, divisor: Known,
    *, axis: int, opset: int, was_split: bool, clears_nan: bool,
) -> Node:  # fmt: skip
    """`softmax((q * q_factor) @ (k * k_factor) * factor / divisor + mask) @ v`, whatever the shapes turn out to be."""
    factors = [np.asarray(1.0 if x is None else x, q.dtype) for x in (q_factor, k_factor, factor, divisor)]
    if min(q.ndim, k.ndim, v.ndim) > 1 and all(x.size == 1 and x.ndim < 2 for x in factors):
        scores = (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
        fits = mask is None or broadcast_shapes(mask.shape, scores) == scores
        if fits and factors[3] and axis in (-1, len(scores) - 1):
            scale = math.prod(x.item() for x in factors[:3]) / factors[3].item()
            return _attend(q, k.mT, v, mask, scale, was_split)
    product = (q * factors[0]) @ (k * factors[1]) * factors[2] / factors[3]
    weights = OPERATORS["Softmax"].function(
        product if mask is None else product + mask, axis=axis, opset=opset
    )
    return (weights.masked_fill(weights.isnan(), 0.0) if clears_nan else weights) @ v


def _attend(q: Node, k: Node, v: Node, mask: Node | None, scale: float | None, was_split: bool) -> Node:
    """Heads that were split from one axis are joined again, so that compiling cancels all the transposes."""
    if not (was_split and q.ndim == k.ndim == v.ndim == 4 and q.shape[1] == k.shape[1] == v.shape[1]):
        return ag.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    heads = q.shape[1]
    y = ag.scaled_dot_product_attention(
        _joined(q), _joined(k), _joined(v), mask, scale=scale, num_heads=heads
    )
    return _split(y, heads)


@operator("Attention", outputs=3)
def attention(
    q: Node, k: Node, v: Node, mask: Node | None = None, past_k: Node | None = None, past_v: Node | None = None,
    *, is_causal: int, scale: float | None = None, q_num_heads: int = 0, kv_num_heads: int = 0,
) -> tuple[Node, Node, Node]:  # fmt: skip
    if is_joined := q.ndim == 3:
        q, k, v = _split(q, q_num_heads), _split(k, kv_num_heads), _split(v, kv_num_heads)
    new = k.shape[2]
    if past_k is not None and past_v is not None:
        k, v = ag.cat([past_k, k], 2), ag.cat([past_v, v], 2)
    keys = k.shape[2]
    if mask is not None:
        mask = ag.where(mask, q.new_zeros(()), -math.inf) if mask.dtype.kind == "b" else mask.to(q.dtype)
        mask = ag.pad(mask, (0, keys - mask.shape[-1]), value=-math.inf)
    if is_causal:
        future = q.new_full((q.shape[2], keys), -math.inf).triu(keys - new + 1)
        mask = future if mask is None else mask + future
    y = ag.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return _joined(y) if is_joined else y, k, v


@operator("RotaryEmbedding")
def rotate(
    x: Node, cosines: Node, sines: Node, positions: Node | None = None,
    *, interleaved: int, rotary_embedding_dim: int, num_heads: int = 0,
) -> Node:  # fmt: skip
    heads = _split(x, num_heads) if x.ndim == 3 else x
    n = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (
        (each if positions is None else each[positions])[:, None, :, : n // 2] for each in (cosines, sines)
    )
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = heads[..., :n].unflatten(-1, pairs).unbind(axis)
    y = ag.cat([ag.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2), heads[..., n:]], -1)
    return _joined(y) if x.ndim == 3 else y
