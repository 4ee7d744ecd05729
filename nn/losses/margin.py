"""Losses that compare pairs or triples, for ranking and for learning embeddings."""

import ag
from ag import Node, Operand
from ag.backend import Check, as_nodes, broadcast_shapes
from nn.losses import Reduction, reduce_terms

_CHECK_SIGNS = Check("cosine_embedding_loss")
_TINY = 1e-12  # PyTorch adds it to each squared norm.


def _check_shapes(name: str, *operands: Node) -> None:
    """They may broadcast, but only with equally many axes: (n, 1) against (n,) would compare every pair."""
    shapes = [x.shape for x in operands]
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"{name}: the shapes {' and '.join(map(str, shapes))} must have equally many axes")
    try:
        broadcast_shapes(*shapes)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def margin_ranking_loss(
    input1: Operand, input2: Operand, target: Operand, margin: float = 0, *, reduction: Reduction = "mean"
) -> Node:
    """`max(0, margin - target * (input1 - input2))`. `target` is 1 where `input1` should be higher, else -1."""
    name = "margin_ranking_loss"
    first, second, sign = as_nodes(name, input1, input2, target)
    _check_shapes(name, first, second, *([sign] if sign.ndim else []))
    return reduce_terms(name, (margin - sign * (first - second)).clamp(min=0), reduction)


def triplet_margin_loss(
    anchor: Operand, positive: Operand, negative: Operand, margin: float = 1.0, p: float = 2, eps: float = 1e-6,
    swap: bool = False, *, reduction: Reduction = "mean",
) -> Node:  # fmt: skip
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, where `d(x, y)` is the p-norm of `x - y + eps`.

    Each is (..., features). With `swap`, the negative's distance is that to the nearer of the other two.
    (Balntas et al., 2016)
    """
    name = "triplet_margin_loss"
    anchor, positive, negative = as_nodes(name, anchor, positive, negative)
    _check_shapes(name, anchor, positive, negative)
    if not anchor.ndim or not margin > 0 or not p >= 0:
        raise ValueError(
            f"{name}: expected shape (..., features), a margin above 0 and p from 0; got {anchor.shape}, {margin}, {p}"
        )

    def distance(x: Node, y: Node) -> Node:
        gap = (x - y + eps).unsqueeze(-2)
        return ag.cdist(gap, ag.zeros_like(gap), p).reshape(gap.shape[:-2])

    far = distance(anchor, negative)
    if swap:
        far = ag.minimum(far, distance(positive, negative))
    return reduce_terms(name, (margin + distance(anchor, positive) - far).clamp(min=0), reduction)


def cosine_embedding_loss(
    input1: Operand, input2: Operand, target: Operand, margin: float = 0, *, reduction: Reduction = "mean"
) -> Node:
    """`1 - cos(input1, input2)` where `target` is 1, and `max(0, cos(input1, input2) - margin)` where it is -1.

    The inputs are ([batch,] features), and `target` is ([batch]).
    """
    name = "cosine_embedding_loss"
    x, y, sign = as_nodes(name, input1, input2, target)
    _check_shapes(name, x, y)
    if x.ndim not in (1, 2) or x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"{name}: the inputs must have shape ([batch,] features), got {x.shape} and {y.shape}"
        )
    cosine = (x * y).sum(-1) / ((x.square().sum(-1) + _TINY) * (y.square().sum(-1) + _TINY)).sqrt()
    _check_shapes(name, cosine, *([sign] if sign.ndim else []))
    _CHECK_SIGNS.require(abs(sign) == 1, sign, "a target must be 1 or -1")
    return reduce_terms(name, ag.where(sign == 1, 1 - cosine, (cosine - margin).clamp(min=0)), reduction)
