"""Scaled dot-product attention, on heads that are an axis or that lie side by side in the last one."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import broadcast_shapes, walk
from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.recorder import recorder_of
from ag.kernels.blas import check_sizes
from ag.ops.attention_kernels import QUERIES, backward, forward
from ag.ops.logic import where
from ag.ops.random import check_probability
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import BOOL, Shape, Spec


class _View(NamedTuple):
    """An operand seen as (..., rows, columns)."""

    shape: Shape
    strides: list[int]

    def strides_in(self, batch: Shape) -> list[int]:
        own = [0 if n == 1 else s for n, s in zip(self.shape[:-2], self.strides, strict=False)]
        return [0] * (len(batch) - len(own)) + own


def _view(shape: Shape, heads: int | None = None, batch_first: bool = True, parts: int = 1) -> _View:
    """With `heads`, the last axis holds `parts` tensors side by side, each of that many heads."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if heads is None:
        return _View(shape, strides)
    if heads < 1 or shape[-1] % (heads * parts):
        raise ValueError(f"the last axis of shape {shape} cannot be split into {heads} heads")
    depth = shape[-1] // (heads * parts)
    axes = list(zip(shape[:-1], strides, strict=False))
    rows = axes.pop(-1 if batch_first else 0)
    sizes, steps = zip(*axes, (heads, depth), rows, (depth, 1), strict=True)
    return _View(sizes, list(steps))


def _plan(
    q: Spec, k: Spec | None, v: Spec | None, mask: Spec | None, key: Spec | None, draw: Spec | None, *,
    heads: int | None, batch_first: bool, scale: float | None, causal: bool, p: float, weights: bool,
) -> Result:  # fmt: skip
    """Without k and v, q holds all three side by side."""
    given = (q, k or q, v or q)
    shapes = "query {}, key {} and value {}".format(*(x.shape for x in given))
    if min(x.ndim for x in given) < 2:
        raise ValueError(f"{shapes} must each have an axis of positions and one of features")
    views = [_view(x.shape, heads, batch_first, 1 if k else 3) for x in given]
    (queries, depth), (keys, key_depth), (values, width) = (view.shape[-2:] for view in views)
    if depth != key_depth or keys != values:
        raise ValueError(f"{shapes} do not fit: a key is as wide as a query, and each key has one value")
    batch = broadcast_shapes(*(view.shape[:-2] for view in views))
    scores = (*batch, queries, keys)
    masked = _view((1,) * (len(scores) - mask.ndim) + mask.shape if mask else (1, keys))
    if masked.shape[-1] != keys or broadcast_shapes(masked.shape, scores) != scores:
        raise ValueError(f"a mask of shape {masked.shape} cannot be broadcast to scores of shape {scores}")

    if weights or heads is None:
        out = _view(shape := scores if weights else (*batch, queries, width))
    else:
        leading = (*batch[:-1], queries) if batch_first else (queries, *batch[:-1])
        out = _view(shape := (*leading, heads * width), heads, batch_first)
    count, _, _, outer = walk(batch, [view.strides_in(batch) for view in (*views, out, masked)], runs=False)
    strides = [view.strides[-2] for view in (*views, out)] + [keys if masked.shape[-2] > 1 else 0]
    check_sizes(queries, keys, depth, width, *strides)
    block = Scratch(min(queries, QUERIES) * keys, q.dtype)
    return Result(
        shape, q.dtype, probs=block, slopes=block, count=count, outer=outer, strides=strides,
        queries=queries, keys=keys, depth=depth, width=width, packed=0 if k else q.shape[-1] // 3,
        scale=float(max(depth, 1) ** -0.5 if scale is None else scale), causal=causal,
        p=p, boost=1 / (1 - p) if p < 1 else 0.0, weights=weights,
    )  # fmt: skip


_ATTENTION = Operator(
    "attention", _plan, forward, backward, q=FLOAT, k=FLOAT, v=FLOAT, mask=FLOAT, key=INDEX, draw=INDEX
)


def additive_mask(name: str, mask: Operand, like: Node, *, true_hides: bool) -> Node:
    """A boolean or float mask as floats to add to the scores, in the graph and of the type of `like`."""
    mask = as_nodes("attention", like, mask)[1]
    dtype = like.dtype if like.dtype.kind == "f" else np.dtype(np.float32)
    if mask.dtype == BOOL:
        shown, hidden = np.zeros((), dtype), np.full((), -np.inf, dtype)
        return where(mask, hidden, shown) if true_hides else where(mask, shown, hidden)
    if mask.dtype.kind != "f":
        meaning = "hidden" if true_hides else "seen"
        raise TypeError(
            f"attention: {name} must hold booleans, True for what is {meaning}, or floats to add; got {mask.dtype}"
        )
    return mask if mask.dtype == dtype else mask.to(dtype)


def attend(
    q: Node, k: Node | None, v: Node | None, mask: Node | None, *, p: float, causal: bool,
    scale: float | None = None, heads: int | None = None, batch_first: bool = True, weights: bool = False,
) -> tuple[Node, Node | None]:  # fmt: skip
    """The result, and if asked the weights after dropout. Without k and v, q holds all three side by side."""
    p = check_probability(p)
    operands = q, k, v, mask, *(recorder_of(q).draw() if p > 0 and q.graph.training else (None, None))
    settings: dict[str, Any] = {
        "heads": heads,
        "batch_first": batch_first,
        "scale": scale,
        "causal": bool(causal),
    }
    out = _ATTENTION(*operands, **settings, p=p, weights=False)
    return out, _ATTENTION(*operands, **settings, p=p, weights=True) if weights else None


def scaled_dot_product_attention(
    query: Operand, key: Operand, value: Operand, attn_mask: Operand | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False, num_heads: int | None = None,
) -> Node:  # fmt: skip
    """`softmax(query @ key.T * scale + mask) @ value` (Vaswani et al., 2017).

    (..., L, E), (..., S, E) and (..., S, V) give (..., L, V). Memory does not grow with L x S.

    Args:
        attn_mask: Broadcasts to (..., L, S). True where a query may see a key, or floats to add to the scores.
            A query that may see no key gives zeros.
        dropout_p: Drops weights, in a training graph only.
        is_causal: Query i sees the keys up to number i, and of those what `attn_mask` allows.
        scale: By default `1 / sqrt(E)`.
        enable_gqa: Keys and values have fewer heads, on axis -3. Each serves a run of the query's heads.
        num_heads: The last axes hold this many heads side by side, as linear layers give and take them. That
            saves four transposes. The mask then broadcasts to (..., num_heads, L, S).
    """
    q, k, v, *given = as_nodes("attention", query, key, value, *([] if attn_mask is None else [attn_mask]))
    mask = additive_mask("attn_mask", given[0], q, true_hides=False) if given else None
    if mask is not None and mask.shape[-1:] in ((), (1,)) and k.ndim > 1:
        mask = mask + np.zeros(k.shape[-2], mask.dtype)  # The kernels read one number for each key.
    if enable_gqa:
        if num_heads is not None:
            raise ValueError(
                "attention: enable_gqa needs the heads on an axis of their own, without num_heads"
            )
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    heads = None if num_heads is None else operator.index(num_heads)
    return attend(q, k, v, mask, p=dropout_p, causal=is_causal, scale=scale, heads=heads)[0]


def _repeat_heads(x: Node, q: Node) -> Node:
    if min(x.ndim, q.ndim) < 3 or not x.shape[-3] or q.shape[-3] % x.shape[-3]:
        raise ValueError(
            f"attention: with enable_gqa, axis -3 of {x.shape} must divide that of the query {q.shape}"
        )
    return x[..., np.repeat(np.arange(x.shape[-3]), q.shape[-3] // x.shape[-3]), :, :]
