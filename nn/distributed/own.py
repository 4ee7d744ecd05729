"""Batches that only one rank has."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ag.backend import interruptible


class Own:
    """Marks batches as this rank's alone, as when each rank reads a file of its own. Their numbers may differ.

    Without it every rank is given all the batches, and the Trainer takes its share. For `fit_stream` it wraps the
    source, and each rank has a cursor of its own.
    """

    def __init__(self, batches: Iterable[Any] | Callable[[int], Iterable[Any]]) -> None:
        self._batches = batches

    def __call__(self, epoch: int) -> "Own":
        return Own(interruptible(self._batches, epoch)) if callable(self._batches) else self

    def __iter__(self) -> Iterator[Any]:
        return iter(interruptible(self._batches, 0) if callable(self._batches) else self._batches)
