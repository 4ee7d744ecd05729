"""Measures of ranked answers to queries, such as `table.search` gives."""

import math
from collections.abc import Iterable
from typing import Any

from nn.metrics.answers import Tie, read_queries


def recall_at_k(relevant: Iterable[Any], ranked: Iterable[Any], k: int, *, scores: Any = None) -> float:
    """The share of a query's relevant keys that are among its first `k`, as a mean over the queries.

    With one relevant key for each query, this is also called Hits@k.

    Args:
        relevant: For each query a key, a collection of keys, or a dict from key to gain. None may be empty.
        ranked: For each query its keys, best first, or a dict from key to score, where more is better.
            A key that is repeated counts once.
        scores: The scores of `ranked`. Keys of equal score then count as the mean over all their orders, so that
            ties bring no luck. A key whose score is not finite is padding. An answer must reach past the tie
            at place `k`, unless its scores are the array that `table.search` returned.
    """
    return _mean(
        sum(len(tie.gains) / tie.size * len(tie.places(k)) for tie in ties) / len(gains) if ties else 0.0
        for gains, ties in read_queries(relevant, ranked, k, scores)
    )


def ndcg_at_k(relevant: Iterable[Any], ranked: Iterable[Any], k: int, *, scores: Any = None) -> float:
    """The sum of `gain / log2(1 + rank)` over the first `k`, divided by the best possible, as a mean over the queries.

    A relevant key has the gain 1, unless a dict gives another. The arguments are those of `recall_at_k`.
    """
    return _mean(
        sum(sum(tie.gains) / tie.size / math.log2(place + 2) for tie in ties for place in tie.places(k))
        / sum(gain / math.log2(place + 2) for place, gain in enumerate(sorted(gains, reverse=True)[:k]))
        if ties
        else 0.0
        for gains, ties in read_queries(relevant, ranked, k, scores)
    )


def mrr_at_k(relevant: Iterable[Any], ranked: Iterable[Any], k: int, *, scores: Any = None) -> float:
    """1 / the rank of the first relevant key, or 0 if none is among the first `k`, as a mean over the queries.

    The arguments are those of `recall_at_k`.
    """
    return _mean(
        _reciprocal_rank(ties[0], k) if ties else 0.0 for _, ties in read_queries(relevant, ranked, k, scores)
    )


def _reciprocal_rank(tie: Tie, k: int) -> float:
    total, none_so_far = 0.0, 1.0
    for passed, place in enumerate(tie.places(k)):
        chance = min(len(tie.gains) / (tie.size - passed), 1.0)
        total += none_so_far * chance / (place + 1)
        none_so_far *= 1 - chance
    return total


def _mean(values: Iterable[float]) -> float:
    if not (listed := list(values)):
        raise ValueError("there are no queries to measure")
    return math.fsum(listed) / len(listed)
