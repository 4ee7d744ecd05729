"""Reads the relevant keys and the ranked answers of queries, and refuses forms that have two meanings."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from storage.backend import last_ties_of


class Tie(NamedTuple):
    """Neighbours in an answer that have the same score, with the gains of the relevant ones among them."""

    start: int
    size: int
    gains: list[float]

    def places(self, k: int) -> range:
        """Their places among the first k, from 0."""
        return range(self.start, min(self.start + self.size, k))


def read_queries(relevant: Any, ranked: Any, k: int, scores: Any) -> Iterator[tuple[list[float], list[Tie]]]:
    """For each query, the gains of all its relevant keys, and the ties in its answer that hold any of them."""
    if operator.index(k) < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    for name, given in (("relevant", relevant), ("ranked", ranked), ("scores", scores)):
        if isinstance(given, Mapping | Set) or hasattr(given, "columns"):
            raise TypeError(
                f"{name} must be a list in the order of the queries, not a {type(given).__name__}"
            )
    searched = last_ties_of(scores)
    has_no_ties = _strictly_ordered(scores, searched)
    relevant, ranked = _listed(relevant), _listed(ranked)
    scores = [None] * len(ranked) if scores is None else list(scores)
    if not len(relevant) == len(ranked) == len(scores):
        raise ValueError(
            f"expected as many queries in relevant, ranked and scores; got {len(relevant)}, {len(ranked)} "
            f"and {len(scores)}"
        )
    sets = _plain_sets(relevant, ranked)
    for number, (wanted, answer, values) in enumerate(zip(relevant, ranked, scores, strict=True)):
        if sets and (values is None or (has_no_ties and has_no_ties[number] and len(values) == len(answer))):
            yield [1.0] * len(sets[number]), _hits(answer, sets[number])
            continue
        try:
            gains = _gains(wanted)
            if searched is not None and (longer := searched.extended(number, k)):
                if list(map(_key, answer)) != longer[0][: len(values)].tolist():
                    raise ValueError(
                        "its answer ends in a tie, whose rest is found only for the keys that table.search "
                        "returned; translate the relevant keys instead of these"
                    )
                answer, values = longer
            keys, values, is_padded = _answer(answer, values)
            _check_comparable(keys, gains)
            if searched is None and not is_padded:
                _check_not_cut(keys, values, gains, k)
            yield list(gains.values()), _ties(keys, values, gains)
        except (TypeError, ValueError) as error:
            raise type(error)(f"query {number} (from 0): {error}") from None


def _listed(queries: Any) -> list[Any]:
    return (
        queries.tolist() if isinstance(queries, np.ndarray) and queries.dtype.kind in "iU" else list(queries)
    )


def _plain_sets(relevant: list[Any], ranked: list[Any]) -> list[set[Any]] | None:
    """Each query's relevant keys, if one look at all the keys shows that none needs a conversion or a check."""
    if set(map(type, relevant)) <= {int, str}:
        relevant = [[key] for key in relevant]
    if not set(map(type, relevant)) | set(map(type, ranked)) <= {list, tuple, set} or set in map(
        type, ranked
    ):
        return None
    keys = list(itertools.chain(*relevant, *ranked))
    if (kinds := set(map(type, keys))) != {str} and not (kinds == {int} and max(keys) < 2**63):
        return None
    sets = list(map(set, relevant))
    # Padding and rows of flags show as repeated keys.
    return sets if all(sets) and sum(map(len, sets)) == sum(map(len, relevant)) else None


def _strictly_ordered(scores: Any, searched: Any) -> list[bool] | None:
    """For a matrix of scores, which rows have neither a tie nor padding."""
    if not (isinstance(scores, np.ndarray) and scores.ndim == 2 and scores.dtype.kind == "f"):
        return None
    before, after = scores[:, :-1], scores[:, 1:]
    ordered = ((before > after).all(1) | (before < after).all(1)) & np.isfinite(scores).all(1)
    return np.asarray(ordered if searched is None else ordered & ~searched.is_cut).tolist()


def _hits(keys: Sequence[Any], wanted: set[Any]) -> list[Tie]:
    """`_ties` for an answer without any."""
    if not (unseen := wanted.intersection(keys)):
        return []
    hits = []
    for place, key in enumerate(keys):
        if key in unseen:
            unseen.remove(key)
            hits.append(Tie(place, 1, [1.0]))
    return hits


def _plain(x: Any) -> Any:
    """Python's values for an array, a node or a tensor. The last two are hashed by identity, so none would match."""
    if hasattr(x, "iloc") and np.asarray(x).dtype.kind in "biuf":
        raise TypeError(
            "a Series of numbers could be keys, or gains or scores by key; pass its .tolist() or its .to_dict()"
        )
    return x.tolist() if hasattr(x, "tolist") else x


def _key(key: Any) -> Any:
    """As a table gives it back, which reads uint64 as int64."""
    key = _plain(key)
    return key - 2**64 if type(key) is int and 2**63 <= key < 2**64 else key


def _gains(wanted: Any) -> dict[Any, float]:
    if not isinstance(wanted := _plain(wanted), Mapping):
        keys = [wanted] if np.isscalar(wanted) else list(map(_plain, wanted))
        _check_are_keys(keys)
        wanted = dict.fromkeys(keys, 1.0)
    if not all(0 <= gain < math.inf for gain in wanted.values()):
        raise ValueError("a gain must be finite and not negative")
    if not (gains := {_key(key): float(gain) for key, gain in wanted.items() if gain}):
        raise ValueError("it has no relevant key, so nothing can be measured; leave it out")
    return gains


def _is_not_a_key(x: Any) -> bool:
    return isinstance(x, bool) or (isinstance(x, float) and not x.is_integer())


def _check_are_keys(keys: list[Any]) -> None:
    """Other libraries take a matrix with a gain for each candidate, or pad the keys of a query to one length."""
    if keys.count(-1) > 1 or None in keys:
        raise ValueError("the list of its relevant keys has padding; give each query only its own keys")
    if any(map(_is_not_a_key, keys)) or keys.count(0) > 1 or (len(keys) > 2 and set(keys) == {0, 1}):
        raise ValueError(
            f"{keys!r:.60} looks like a row of gains or flags. Give the relevant keys as a set, "
            "or as a dict from key to gain, such as dict(enumerate(row))"
        )


def _answer(answer: Any, scores: Any) -> tuple[list[Any], np.ndarray, bool]:
    """Its keys and scores without padding, and whether it had any. Without scores, no two keys tie."""
    if isinstance(answer, Mapping):
        if scores is not None:
            raise ValueError("its answer is a dict from key to score, so leave scores= out")
        scores = np.array(list(map(_plain, answer.values())), np.float64)
        order, keys = np.argsort(-scores), list(answer)
        answer, scores = [keys[i] for i in order], scores[order]
    if np.isscalar(keys := _plain(answer)) or isinstance(keys, Set):
        raise TypeError(f"its answer must be a list of keys, got {answer!r:.80}")
    if not (isinstance(answer, np.ndarray) and answer.dtype.kind == "i"):
        keys = list(map(_key, keys))
    values = np.arange(len(keys)) if scores is None else np.asarray(_plain(scores), np.float64)
    if values.shape != (len(keys),):
        raise ValueError(f"it has {len(keys)} keys, but scores of shape {values.shape}")
    is_key = np.isfinite(values)
    keys, finite = list(itertools.compress(keys, is_key)), values[is_key]
    if not is_key[: len(keys)].all():
        raise ValueError("a score that is not finite is padding, so it cannot come before a finite one")
    if (wrong := next(filter(_is_not_a_key, keys), None)) is not None:
        raise TypeError(f"its answer must be keys, best first, and not scores such as {wrong!r}")
    if (np.diff(finite) > 0).any() and (np.diff(finite) < 0).any():
        raise ValueError("its scores are not in order; sort the keys, best first")
    return keys, finite, len(finite) < len(values)


def _check_comparable(keys: list[Any], gains: dict[Any, float]) -> None:
    wanted, first = next(iter(gains)), keys[0] if keys else None
    if first is not None and any(
        isinstance(first, kind) != isinstance(wanted, kind) for kind in (str, tuple)
    ):
        raise TypeError(f"keys such as {first!r} can never equal {wanted!r}")


def _check_not_cut(keys: list[Any], scores: np.ndarray, gains: dict[Any, float], k: int) -> None:
    """An answer that is exactly `k` long, or lacks a relevant key, is only the top of a longer ranking."""
    ends_in_tie = len(keys) >= max(k, 2) and scores[-1] == scores[-2] == scores[k - 1]
    if ends_in_tie and (len(keys) == k or not gains.keys() <= set(keys)):
        raise ValueError(
            f"its {len(keys):,} keys end in a tie at place {k:,}, to which more keys may belong. Give more of the "
            "ranking, or the very arrays that table.search returned. If there are no more candidates, say so by "
            "adding a key with the score NaN"
        )


def _ties(keys: list[Any], scores: np.ndarray, gains: dict[Any, float]) -> list[Tie]:
    unseen, ties, start = dict(gains), [], 0
    for end in [*(np.flatnonzero(np.diff(scores)) + 1).tolist(), len(keys)]:
        if found := [unseen.pop(key) for key in keys[start:end] if key in unseen]:
            ties.append(Tie(start, end - start, found))
        start = end
    return ties
