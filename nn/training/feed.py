"""Numbers batches, and hands each to one worker."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

from nn.training.batches import is_fixed
from nn.training.data import arguments_of, copied
from nn.training.workers import Workers

Numbered = Iterator[tuple[int, Any]]


def numbered(
    batches: Iterable[Any], start: int = 0, wanted: Callable[[int], bool] = lambda number: True
) -> Numbered:
    """The wanted batches from `start` on, with their numbers. Of a sequence, the others are never made."""
    if isinstance(batches, Sequence):
        return ((number, batches[number]) for number in range(start, len(batches)) if wanted(number))
    return (pair for pair in itertools.islice(enumerate(batches), start, None) if wanted(pair[0]))


def protected(pairs: Numbered, origin: object, static: Set[int | str]) -> Numbered:
    """Copies the batches if their `origin` may refill its arrays while a worker still uses them."""
    return pairs if is_fixed(origin) else ((number, copied(batch, static)) for number, batch in pairs)


class Feed:
    """Any thread may take the next batch. A stream's `cursors` are those of its `Stream`."""

    def __init__(self, batches: Numbered, cursors: dict[int, str] | None = None) -> None:
        self._batches, self.cursors = batches, cursors
        self._lock = threading.Lock()
        self.finished = False

    def take(self) -> tuple[int, tuple[Any, ...]] | None:
        with self._lock:
            number, batch = next(self._batches, (-1, None))
        if number < 0:
            self.finished = True
            return None
        return number, arguments_of(batch)

    def drain(self, workers: Workers, function: Callable[..., Any], results: dict[int, Any]) -> None:
        while not workers.failing and (taken := self.take()):
            results[taken[0]] = function(*taken[1])
