"""Gradients of single rows, from the backward pass until a step applies them."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ag.backend import Mutex
from nn.core import row_kernels as kernels

KeyList = np.ndarray | list[str]  # Flat: int64, or strings.

_MERGE_EVERY = 64  # So many gradients may wait before it is worth summing them.


class Distinct(NamedTuple):
    """Keys without repeats, how often each came, and for each of the original keys its place among them."""

    keys: KeyList
    counts: np.ndarray
    places: np.ndarray


def distinct(keys: KeyList) -> Distinct:
    if isinstance(keys, list):
        numbers = dict(zip(dict.fromkeys(keys), itertools.count()))
        places = np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))
        return Distinct(list(numbers), np.bincount(places), places)
    found, counts, places = np.empty((3, len(keys)), np.int64)
    n = kernels.find_distinct.call(
        keys, found, counts, places, np.zeros(2 << len(keys).bit_length(), np.int64)
    )
    return Distinct(found[:n], counts[:n], places)


class RowGradient(NamedTuple):
    """`rows[i]` is the gradient for `keys[i]`, which was seen `counts[i]` times. No key repeats."""

    keys: KeyList
    counts: np.ndarray
    rows: np.ndarray


def merge(parts: Sequence[RowGradient]) -> RowGradient:
    """The sum of gradients, taken in their order."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0].keys, list):
        keys, _, places = distinct([key for part in parts for key in part.keys])
    else:
        keys, _, places = distinct(np.concatenate([part.keys for part in parts]))
    dtype = parts[0].rows.dtype
    total = RowGradient(
        keys, np.zeros(len(keys), np.int64), np.empty((len(keys), parts[0].rows.shape[1]), dtype)
    )
    start, present = 0, np.ones(len(keys), np.bool_)
    for part in parts:
        own = places[start : start + len(part.keys)]
        kernels.sum_by_place[dtype](total.rows, part.rows, own, present, start == 0)
        total.counts[own] += part.counts
        start += len(own)
    return total


class Taken(NamedTuple):
    """Gradients that a step is applying. They stay visible, and safe from an error, until `finish`."""

    gradient: RowGradient
    queue: list[RowGradient]
    parts: int

    def finish(self) -> None:
        del self.queue[: self.parts]


class PendingRows:
    """Any thread may add at any time. A step holds `stepping` from `take` until it has finished."""

    def __init__(self) -> None:
        self.queue: list[RowGradient] = []
        self.stepping = Mutex()

    def __bool__(self) -> bool:
        return bool(self.queue)

    def add(self, gradient: RowGradient) -> None:
        if len(gradient.keys):
            self.queue.append(gradient)
            if len(self.queue) % _MERGE_EVERY == 0 and not self.stepping.locked():
                with contextlib.suppress(MemoryError):  # Other gradients of this batch have been delivered.
                    self._shorten()

    def _shorten(self) -> None:
        """Keeps the memory of a table that nobody steps in proportion to its rows, not to the batches."""
        with self.stepping:
            queue = self.queue
            parts = list(queue)
            # Until the newer parts outweigh the sum so far, copying that sum would not pay.
            if parts and sum(len(part.keys) for part in parts) >= 2 * len(parts[0].keys):
                queue[: len(parts)] = [merge(parts)]

    def peek(self) -> list[RowGradient]:
        return list(self.queue)

    def take(self) -> Taken | None:
        queue = self.queue
        parts = list(queue)
        return Taken(merge(parts), queue, len(parts)) if parts else None

    def clear(self) -> None:
        self.queue = []  # A step in flight still has the old one.
