"""Losses that estimate a softmax over all items from a sample of them, as retrieval models are trained."""

import math
import numbers

import ag
from ag import Node, Operand
from ag.backend import Check, as_nodes
from nn.losses import Reduction, cross_entropy


def sampled_softmax_loss(
    queries: Operand,
    items: Operand,
    negatives: Operand,
    keys: Operand | None,
    negative_keys: Operand | None,
    probabilities: Operand | None,
    *,
    temperature: Operand = 1.0,
    reduction: Reduction = "mean",
) -> Node:
    """The cross-entropy of each query's own item among all items, estimated from m negatives.

    A score is `query @ item / temperature`. That of a negative is lowered by `log(m * probability)`, which is the logQ
    correction, and a negative that is the query's own item is left out. So the sum of the exponentials is unbiased.

    Args:
        queries: (batch, dim).
        items: (batch, dim), the right item for each query.
        negatives: (m, dim) for all the queries, or (batch, m, dim).
        keys: (batch,), the items' integers or strings. With None for both kinds of keys, no negative is left out.
        negative_keys: (m,) or (batch, m).
        probabilities: (m,) or (batch, m), the chance that one draw gives each negative. None makes no correction.
    """
    operands = queries, items, negatives, keys, negative_keys, probabilities
    return _loss("sampled_softmax_loss", *operands, temperature, reduction)


def in_batch_softmax_loss(
    queries: Operand,
    items: Operand,
    keys: Operand | None,
    probabilities: Operand | None,
    *,
    temperature: Operand = 1.0,
    reduction: Reduction = "mean",
) -> Node:
    """`sampled_softmax_loss` whose negatives are the batch's other items.

    `queries` and `items` are (batch, dim). `keys` are (batch,), or None if no item repeats. `probabilities` are
    (batch,), each item's share of all the examples. With None there is no correction, and popular items score too low.
    """
    name = "in_batch_softmax_loss"
    queries, items = as_nodes(name, queries, items)
    if keys is None and items.ndim:
        keys = ag.arange(items.shape[0], device=items.device)
    return _loss(name, queries, items, items, keys, keys, probabilities, temperature, reduction)


def _loss(
    name: str, queries: Operand, items: Operand, negatives: Operand, keys: Operand | None,
    negative_keys: Operand | None, probabilities: Operand | None, temperature: Operand, reduction: Reduction,
) -> Node:  # fmt: skip
    queries, items, negatives = as_nodes(name, queries, items, negatives)
    if queries.ndim != 2 or items.shape != queries.shape:
        raise ValueError(
            f"{name}: queries and items must both have shape (batch, dim), got {queries.shape} and {items.shape}"
        )
    batch, dim = queries.shape
    if negatives.ndim < 2 or negatives.shape[:-2] not in ((), (batch,)) or negatives.shape[-1] != dim:
        raise ValueError(
            f"{name}: negatives must have shape (m, {dim}) or ({batch}, m, {dim}), got {negatives.shape}"
        )
    if (keys is None) != (negative_keys is None):
        raise ValueError(f"{name}: give both keys and negative_keys, or neither")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")

    queries = queries / _temperature(name, queries, temperature)
    scores = queries @ negatives.mT if negatives.ndim == 2 else (negatives @ queries.unsqueeze(2)).squeeze(2)
    if probabilities is not None:
        chances = _shaped(name, "probabilities", queries, probabilities, negatives.shape[:-1]).detach()
        Check(name).require(
            (chances > 0) & (chances <= 1), chances, "probabilities must be above 0 and at most 1"
        )
        scores = scores - (chances * negatives.shape[-2]).log().to(scores.dtype)
    if keys is not None and negative_keys is not None:
        own = _shaped(name, "keys", queries, keys, (batch,))
        others = _shaped(name, "negative_keys", queries, negative_keys, negatives.shape[:-1])
        if own.dtype != others.dtype or own.dtype.kind not in "iO":
            raise TypeError(
                f"{name}: keys must be all integers or all strings, got {own.dtype} and {others.dtype}"
            )
        scores = scores.masked_fill(own.unsqueeze(1) == others, -math.inf)
    logits = ag.cat([(queries * items).sum(1, keepdim=True), scores], 1)
    first = ag.zeros(batch, dtype=int, device=logits.device)
    return cross_entropy(logits, first, reduction=reduction)


def _temperature(name: str, queries: Node, temperature: Operand) -> Operand:
    if not isinstance(temperature, numbers.Real):
        node = _shaped(name, "temperature", queries, temperature, ())
        Check(name).require(node > 0, node, "temperature must be above 0")
        return node
    if not float(temperature) > 0:
        raise ValueError(f"{name}: temperature must be above 0, got {temperature}")
    return float(temperature)


def _shaped(name: str, role: str, queries: Node, operand: Operand, shape: tuple[int, ...]) -> Node:
    node = as_nodes(name, queries, operand)[1]
    if node.shape != shape:
        raise ValueError(f"{name}: {role} must have shape {shape}, got {node.shape}")
    return node
