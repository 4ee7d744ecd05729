"""Scaled dot-product attention, on heads that are an axis or that lie side by side in the last one."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import broadcast_shapes, strides_within, walk
from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.parameter import Parameter
from ag.core.vjp import decomposed
from ag.kernels.bfloat16 import routine
from ag.kernels.gemm import check_sizes
from ag.native.structs import Values
from ag.ops.attention.blocks import MASK, OUT, PAST_K, PAST_V, SEQUENCE, AttentionSizes, K, Q, V
from ag.ops.attention.kernels import backward, forward
from ag.ops.joins import cat
from ag.ops.logic import where
from ag.ops.offsets import check_offsets, explain_offsets, sequence_positions
from ag.ops.random import check_probability
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import BOOL, Shape, Spec
from ag.runtime.view import strides_of


class _Strided(NamedTuple):
    """An operand seen as (..., rows, columns)."""

    shape: Shape
    strides: list[int]

    def strides_in(self, batch: Shape) -> list[int]:
        own = [0 if n == 1 else s for n, s in zip(self.shape[:-2], self.strides, strict=False)]
        return [0] * (len(batch) - len(own)) + own


def _strided(shape: Shape, heads: int | None = None, batch_first: bool = True, parts: int = 1) -> _Strided:
    """With `heads`, the last axis holds `parts` tensors side by side, each of that many heads."""
    strides = strides_of(shape)
    if heads is None:
        return _Strided(shape, strides)
    if heads < 1 or shape[-1] % (heads * parts):
        raise ValueError(f"the last axis of shape {shape} cannot be split into {heads} heads")
    depth = shape[-1] // (heads * parts)
    axes = list(zip(shape[:-1], strides, strict=False))
    rows = axes.pop(-1 if batch_first else 0)
    sizes, steps = zip(*axes, (heads, depth), rows, (depth, 1), strict=True)
    return _Strided(sizes, list(steps))


def _sizes_of(views: list[_Strided], described: str) -> tuple[int, int, int, int]:
    """The numbers of queries and keys, and the widths of a key and a value."""
    (queries, depth), (keys, key_depth), (values, width) = (view.shape[-2:] for view in views)
    if depth != key_depth or keys != values:
        raise ValueError(f"{described} do not fit: a key is as wide as a query, and each key has one value")
    return queries, keys, depth, width


def _walk(batch: Shape, strides: list[list[int]], group: int, flat: bool) -> tuple[Values, int, int]:
    """A walk over the heads, in which those that share an operand are neighbours.

    Also gives how many in a row share queries, keys or values, and how many share those or the mask. Sequences
    that lie `flat` have a stride of 0, and yet share no rows.
    """
    axes = list(zip(batch, zip(*strides, strict=True), strict=True))
    if group > 1:  # The last axis becomes two, and keys and values stay the same along the second.
        heads, steps = axes.pop()
        across = tuple(step if k in (K, V, PAST_K, PAST_V) else step * group for k, step in enumerate(steps))
        within = tuple(0 if k in (K, V, PAST_K, PAST_V) else step for k, step in enumerate(steps))
        axes += [(heads // group, across), (group, within)]

    def sharing(axis: tuple[int, tuple[int, ...]]) -> int:
        steps = axis[1]
        return 2 if 0 in steps[:OUT] and not (flat and steps[SEQUENCE]) else int(steps[MASK] == 0)

    axes.sort(key=sharing)
    ordered = [[steps[k] for _, steps in axes] for k in range(len(strides))]
    shared, with_mask = (max(math.prod(x[0] for x in axes if sharing(x) >= level), 1) for level in (2, 1))
    return walk(tuple(n for n, _ in axes), ordered, runs=False).outer, shared, with_mask


def _count_sequences(offsets: Spec, key_offsets: Spec, operands: Sequence[Spec], past: Spec | None) -> int:
    check_offsets(offsets)
    if key_offsets.shape != offsets.shape:
        raise ValueError(
            f"key_offsets must have the shape of offsets, {offsets.shape}; got {key_offsets.shape}"
        )
    if past:
        raise ValueError("offsets cannot be combined with a past")
    if any(x.ndim != 2 for x in operands):
        shapes = ", ".join(str(x.shape) for x in operands[:PAST_K])
        raise ValueError(f"with offsets, query, key and value must be (tokens, features); got {shapes}")
    return offsets.size


def _plan(
    q: Spec, k: Spec | None, v: Spec | None, past_k: Spec | None, past_v: Spec | None, lengths: Spec | None,
    offsets: Spec | None, key_offsets: Spec | None, mask: Spec | None, key: Spec | None, draw: Spec | None, *,
    heads: int | None, batch_first: bool, group: int, scale: float | None, causal: bool, p: float, weights: bool,
    precision: str = "float32",
) -> Result:  # fmt: skip
    """Without k and v, q holds all three side by side. Each head of keys serves `group` heads of queries."""
    given = (q, k or q, v or q, past_k or k or q, past_v or v or q)
    shapes = "query {}, key {} and value {}".format(*(x.shape for x in given))
    past_shapes = f"query {q.shape}, past keys {given[PAST_K].shape} and past values {given[PAST_V].shape}"
    for described, operands in ((shapes, given[:PAST_K]), (past_shapes, given[PAST_K:])):
        if min(x.ndim for x in operands) < 2:
            raise ValueError(f"{described} must each have an axis of positions and one of features")
    views = [_strided(x.shape, heads, batch_first, 1 if k else 3) for x in given]
    queries, keys, depth, width = _sizes_of(views[:PAST_K], shapes)
    _, capacity, _, past_width = _sizes_of([views[Q], *views[PAST_K:]], past_shapes)
    if past_width != width:
        raise ValueError(f"past values {given[PAST_V].shape} must be as wide as value {given[V].shape}")
    capacity = capacity if past_k else 0
    batches = [view.shape[:-2] for view in views]
    batch = broadcast_shapes(batches[Q], *(x if group == 1 else (*x[:-1], 1) for x in batches[K:]))
    scores = (*batch, queries, capacity + keys)
    masked = _strided((1,) * (len(scores) - mask.ndim) + mask.shape if mask else (1, scores[-1]))
    covered = scores  # With offsets, the kernel checks that the mask covers the longest sequence.
    if offsets and mask:
        covered = (*batch, masked.shape[-2] if masked.shape[-2] != 1 else queries, masked.shape[-1])
    if masked.shape[-1] != covered[-1] or broadcast_shapes(masked.shape, covered) != covered:
        raise ValueError(f"a mask of shape {masked.shape} cannot be broadcast to scores of shape {covered}")
    sequences = (batch if heads is None else batch[:-1])[:1]
    if lengths and lengths.shape not in ((), sequences):
        each = f", or one for each of {sequences[0]} sequences" if sequences else ""
        raise ValueError(f"the length of the past must be one number{each}; got shape {lengths.shape}")

    if weights or heads is None:
        out = _strided(shape := scores if weights else (*batch, queries, width))
    else:
        leading = (*batch[:-1], queries) if batch_first else (queries, *batch[:-1])
        out = _strided(shape := (*leading, heads * width), heads, batch_first)
    strides = [view.strides[-2] for view in (*views, out)] + [covered[-1] if masked.shape[-2] > 1 else 0]
    check_sizes(queries, scores[-1], depth, width, *strides)
    steps = [view.strides_in(batch) for view in (*views, out, masked)]
    steps.append([int(axis == 0 and bool(lengths and lengths.ndim)) for axis in range(len(batch))])
    steps.append(strides_within(batch, batch))
    statistics, count = Scratch(2 * math.prod(batch) * queries, q.dtype), lengths.size if lengths else 0
    if offsets and key_offsets:
        count = _count_sequences(offsets, key_offsets, given, past_k)
        batch, steps = (count, *batch), [[int(n == SEQUENCE), *step] for n, step in enumerate(steps)]
    outer, shared, shared_with_mask = _walk(batch, steps, group, bool(offsets))
    sizes = AttentionSizes.values(
        heads=math.prod(batch), sequences=count, queries=queries, keys=keys, capacity=capacity, depth=depth,
        width=width, causal=causal, weights=weights, routine=routine("multiply", precision),
    )  # fmt: skip
    return Result(
        shape, q.dtype, statistics=statistics, outer=outer, strides=strides, sizes=sizes,
        packed=0 if k else q.shape[-1] // 3, mask_rows=covered[-2], mask_columns=covered[-1],
        shared=shared, shared_with_mask=shared_with_mask, p=p, boost=1 / (1 - p) if p < 1 else 0.0,
        scale=max(depth, 1) ** -0.5 if scale is None else float(scale),
    )  # fmt: skip


def _explain_past(*operands: Any, **settings: Any) -> ValueError:
    capacity, lengths = operands[PAST_K].shape[-2], operands[PAST_V + 1]
    wrong = lengths[(lengths < 0) | (lengths > capacity)][0]
    return ValueError(f"the past has room for {capacity} positions, so its length cannot be {wrong}")


def _explain_offsets(*operands: Any, **settings: Any) -> ValueError:
    q, k, *_, offsets, key_offsets, mask, _, _ = operands
    pairs = (offsets, len(q)), (key_offsets, len(q if k is None else k))
    if error := explain_offsets(*pairs[0]) or explain_offsets(*pairs[1]):
        return error
    queries, keys = (np.diff(starts, append=total).max() for starts, total in pairs)
    return ValueError(
        f"a mask of shape {mask.shape} is too small for a sequence of {queries} queries or {keys} keys"
    )


def _decompose(
    q: Node, k: Node | None, v: Node | None, past_k: Node | None, past_v: Node | None, lengths: Node | None,
    offsets: Node | None, key_offsets: Node | None, mask: Node | None, key: Node | None, draw: Node | None,
    **settings: Any,
) -> Node:  # fmt: skip
    """Unlike the kernels, it holds all the scores at once."""
    heads, batch_first, group = settings["heads"], settings["batch_first"], settings["group"]
    blank = [x if x is None else x.new_zeros(x.shape) for x in (q, k, v, past_k, past_v)]

    def even_weights(p: float) -> Node:
        """Those of equal scores. They show which keys the kernel lets a query see, and which it drops."""
        draws = (key, draw) if p else (None, None)
        changed = {"scale": 1.0, "p": p, "weights": True}
        attention = _WITH_PAST if offsets is None else _WITH_OFFSETS
        return attention(*blank, lengths, offsets, key_offsets, None, *draws, **settings | changed)

    def by_head(x: Node, repeats: int) -> Node:
        if heads is None:
            return x if repeats == 1 else x.repeat_interleave(repeats, -3)
        x = x if batch_first else x.permute(*range(1, x.ndim - 1), 0, -1)
        return x.unflatten(-1, (heads, -1)).transpose(-2, -3)

    q, k, v = q.chunk(3, -1) if k is None or v is None else (q, k, v)
    q, k, v = by_head(q, 1), by_head(k, group), by_head(v, group)
    hidden = even_weights(0.0) == 0
    if past_k is not None and past_v is not None:
        unused, batch = hidden.all(-2).unsqueeze(-1), hidden.shape[:-2]
        k, v = (
            cat([x.expand(*batch, -1, -1) for x in (by_head(past, group), new)], -2).masked_fill(unused, 0)
            for past, new in ((past_k, k), (past_v, v))
        )
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if settings["scale"] is None else settings["scale"])
    if mask is not None and offsets is not None and key_offsets is not None:
        mask = mask[..., sequence_positions(key_offsets, k.shape[-2])]
        if mask.ndim > 1 and mask.shape[-2] != 1:
            mask = mask[..., sequence_positions(offsets, q.shape[-2]), :]
    if mask is not None:
        scores, hidden = scores + mask, hidden | (mask == -math.inf)
    blind = hidden.all(-1, True)
    weights = scores.masked_fill(hidden, -math.inf).masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if key is not None:
        p = settings["p"]
        weights = weights.masked_fill(even_weights(p) == 0, 0) * (1 / (1 - p) if p < 1 else 0.0)
    if settings["weights"]:
        return weights
    out = weights @ v
    if heads is None:
        return out
    out = out.transpose(-2, -3).flatten(-2)
    return out if batch_first else out.permute(-2, *range(out.ndim - 2), -1)


# Only a past or offsets can make the kernel fail, and the compiler must keep every operator that can.
_ATTENTION, _WITH_PAST, _WITH_OFFSETS = (
    Operator(
        name, _plan, forward, backward, explain=explain, vjp=decomposed(_decompose), rounds=True,
        q=FLOAT, k=FLOAT, v=FLOAT, past_k=FLOAT, past_v=FLOAT, lengths=INDEX, offsets=INDEX, key_offsets=INDEX,
        mask=FLOAT, key=INDEX, draw=INDEX,
    )
    for name, explain in (
        ("attention", None), ("attention with a past", _explain_past), ("attention with offsets", _explain_offsets)
    )
)  # fmt: skip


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
    scale: Any = None, heads: int | None = None, batch_first: bool = True, weights: bool = False,
    past: Sequence[Node] = (), group: int = 1, offsets: Operand | None = None, key_offsets: Operand | None = None,
) -> tuple[Node, Node | None]:  # fmt: skip
    """The result, and if asked the weights after dropout. Without k and v, q holds all three side by side."""
    p = check_probability(p)
    draw = q._recorder.draw() if p > 0 and q.graph.training else (None, None)
    if offsets is None and key_offsets is not None:
        raise TypeError(
            "attention: key_offsets needs offsets, which say where the queries of each sequence start"
        )
    starts = (
        ()
        if offsets is None
        else as_nodes("attention", q, offsets, offsets if key_offsets is None else key_offsets)[1:]
    )
    if k is not None and starts and key_offsets is None and k.shape[:1] != q.shape[:1]:
        raise ValueError(
            f"attention: query {q.shape} and key {k.shape} differ in length, so give key_offsets too"
        )
    operands = q, k, v, *(past or (None, None, None)), *(starts or (None, None)), mask, *draw
    settings: dict[str, Any] = {
        "heads": heads,
        "batch_first": batch_first,
        "group": group,
        "scale": scale,
        "causal": bool(causal),
    }
    attention = functools.partial(
        _WITH_OFFSETS if starts else _WITH_PAST if past else _ATTENTION, label="attention"
    )
    out = attention(*operands, **settings, p=p, weights=False)
    return out, attention(*operands, **settings, p=p, weights=True) if weights else None


def scaled_dot_product_attention(
    query: Operand, key: Operand, value: Operand, attn_mask: Operand | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: Operand | None = None, enable_gqa: bool = False,
    num_heads: int | None = None, past: tuple[Operand, Operand, Operand] | None = None,
    offsets: Operand | None = None, key_offsets: Operand | None = None,
) -> Node:  # fmt: skip
    """`softmax(query @ key.T * scale + mask) @ value` (Vaswani et al., 2017).

    (..., L, E), (..., S, E) and (..., S, V) give (..., L, V). Memory does not grow with L x S.

    Args:
        attn_mask: Broadcasts to (..., L, S). True where a query may see a key, or floats to add to the scores.
            A query that may see no key gives zeros.
        dropout_p: Drops weights, in a training graph only.
        is_causal: Query i sees the keys up to number i, and of those what `attn_mask` allows.
        scale: By default `1 / sqrt(E)`. It may be a node or a Param, which learns.
        enable_gqa: Keys and values have fewer heads, on axis -3. Each serves a run of the query's heads.
        num_heads: The last axes hold this many heads side by side, as linear layers give and take them. That
            saves four transposes. The mask then broadcasts to (..., num_heads, L, S).
        past: `(keys, values, length)`, a key-value cache with room for C positions, laid out as `key` and `value`.
            Every query also sees its first `length` positions, whatever `is_causal` says, and the rest is never
            read. `length` is an integer operand, or has one for each sequence on the first axis. The mask then
            broadcasts to (..., L, C + S).
        offsets: The rows of (tokens, features) operands are sequences without padding, which start at these
            offsets. A query sees only its own sequence. The mask is then for one sequence of the longest length
            or more, and each sequence uses its first rows and columns.
        key_offsets: Those of the keys and values, if they differ from the queries'.
    """
    if past is not None and (not isinstance(past, tuple | list) or len(past) != 3):
        raise TypeError("attention: past must be a tuple of three: (keys, values, length)")
    masks = [] if attn_mask is None else [attn_mask]
    q, k, v, *cache = as_nodes("attention", query, key, value, *(past or ()), *masks)
    mask = additive_mask("attn_mask", cache.pop(), q, true_hides=False) if masks else None
    if mask is not None and mask.shape[-1:] in ((), (1,)):  # The kernels read one number for each key.
        mask = mask.expand(*mask.shape[:-1], sum(x.shape[-2] for x in (k, *cache[:1]) if x.ndim > 1))
    if isinstance(scale, Node | Parameter):
        if math.prod(scale.shape) != 1:
            raise ValueError(f"attention: scale must be one number, got shape {scale.shape}")
        q, scale = q * as_nodes("attention", q, scale)[1].reshape(()), 1.0
    group = 1
    if enable_gqa:
        if num_heads is not None:
            raise ValueError(
                "attention: enable_gqa needs the heads on an axis of their own, without num_heads"
            )
        group, (k, v, *cache[:2]) = _grouped(q, [k, v, *cache[:2]])
    heads = None if num_heads is None else operator.index(num_heads)
    return attend(
        q, k, v, mask, p=dropout_p, causal=is_causal, scale=scale, heads=heads, past=cache, group=group,
        offsets=offsets, key_offsets=key_offsets,
    )[0]  # fmt: skip


def _grouped(q: Node, operands: list[Node]) -> tuple[int, list[Node]]:
    """How many heads of the query one head serves, and the keys and values with equal numbers of heads."""
    for x in operands:
        if min(x.ndim, q.ndim) < 3 or not x.shape[-3] or q.shape[-3] % x.shape[-3]:
            raise ValueError(
                f"attention: with enable_gqa, axis -3 of {x.shape} must divide that of the query {q.shape}"
            )
    heads = math.lcm(*(x.shape[-3] for x in operands))
    return q.shape[-3] // heads, [
        x if x.shape[-3] == heads else x[..., np.arange(heads) // (heads // x.shape[-3]), :, :]
        for x in operands
    ]
