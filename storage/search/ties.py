"""Remembers where a search has cut through rows of equal score, so that a measure of its answers can count them all.

A search returns plain arrays, so what is known of an answer is kept here for as long as its scores live.
"""

import weakref
from collections.abc import Callable

import numpy as np

Answers = tuple[np.ndarray, np.ndarray]  # Keys and scores.
Search = Callable[[int, int], Answers]

_known: dict[int, "LastTies"] = {}  # By the id of the scores.


class LastTies:
    """`search(number, k)` repeats the search for one query. `is_cut` says which answers end in the middle of a tie."""

    def __init__(self, search: Search, scores: np.ndarray, is_cut: np.ndarray) -> None:
        self._search, self._scores, self.is_cut = search, scores, is_cut

    def extended(self, number: int, k: int) -> Answers | None:
        """A query's answer up to the end of the tie at place `k` at least, or None if it already reaches that."""
        first = self._scores[number]
        if not self.is_cut[number] or first[:k][-1] != first[-1]:
            return None
        depth = len(first)
        while True:
            depth *= 16
            (keys,), (scores,) = self._search(number, depth)
            if scores[-1] != first[-1]:
                length = np.count_nonzero(scores[len(first) :] == first[-1]) + len(first)
                return keys[:length], scores[:length]


def remember(scores: np.ndarray, is_cut: np.ndarray, search: Search) -> None:
    """For answers of which some end in a tie."""
    _known[id(scores)] = LastTies(search, scores.copy(), is_cut)
    weakref.finalize(scores, _known.pop, id(scores))


def last_ties_of(scores: object) -> LastTies | None:
    """For the very array that a search has returned, if any of its answers ends in a tie."""
    return _known.get(id(scores))
