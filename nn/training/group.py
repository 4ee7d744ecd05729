"""All that a Trainer needs to know about other processes. `ranks.py` has the form for several."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Any, TypeVar

import storage
from ag.backend import interruptible
from nn.core.module import Module
from nn.distributed.checkpoints import SHARD_RECORD
from nn.optim import Optimizer
from nn.training.async_epoch import AsyncEpoch
from nn.training.batches import is_fixed
from nn.training.data import Data
from nn.training.epoch import Epoch, Job, SerialEpoch, SyncEpoch
from nn.training.feed import Feed, Numbered, numbered, protected
from nn.training.position import Position
from nn.training.resuming import OtherBatches, untrained
from nn.training.stream import Source, Stream
from nn.training.workers import Workers

T = TypeVar("T")


class ProcessGroup:
    """A process that trains alone. In a group of several, all make the same calls in the same order."""

    leads, size = True, 1
    commits_during_work = True  # Whether the store can be committed without pausing the workers.

    def __init__(self, mode: str, store: storage.Store | None) -> None:
        if store is not None and store._session.records.read(SHARD_RECORD):
            raise ValueError(
                f"the store {store.path} is one shard of several; pass comm=, "
                "or join the shards with `python -m nn.distributed merge`"
            )
        self._mode = mode

    def working(self, stop: Callable[[], None] | None) -> contextlib.AbstractContextManager[None]:
        """Surrounds a whole `fit`, which `stop` ends early, or a whole `evaluate`."""
        return contextlib.nullcontext()

    def align(self, model: Module, optimizer: Optimizer, **settings: int) -> None:
        """Gives everyone the leader's weights, and checks that all have the same settings."""

    def check_settings(self, optimizer: Optimizer) -> None:
        """Checks that callbacks have left everyone's optimizer alike."""

    def unwrapped(self, batches: Data) -> Data:
        """The batches without an `Own` around them."""
        return batches

    def any(self, flag: bool) -> bool:
        return flag

    def from_leader(self, value: T) -> T:
        return value

    def own_part(self, place: Path) -> Path | None:
        """Where this process writes its part of `keep_best`, or None if it has nothing to write."""
        return place

    def feed(self, job: Job, position: Position, batches: Iterable[Any], is_iterator: bool) -> Feed:
        """The rest of an epoch. An iterator goes on where it is, and other batches skip what was trained."""
        pairs = self._untrained(job, position, batches, is_iterator)
        pairs = protected(pairs, batches, job.loss._static)
        # What was taken early from an iterator would be lost at a stop.
        return Feed(pairs if is_iterator else job.read_ahead(pairs, batches))

    def _untrained(
        self,
        job: Job,
        position: Position,
        batches: Iterable[Any],
        is_iterator: bool,
        wanted: Callable[[int], bool] = lambda number: True,
        part: int = 0,
        parts: int = 1,
    ) -> Numbered:
        """The wanted batches that the run has not trained yet.

        With `Own` batches each of `parts` ranks has one part of the epoch, and the numbers count within this `part`.
        """
        start, ahead = math.ceil(position.batch / parts), frozenset(position.ahead)
        if job.store is not None and not (start or ahead):
            position.checksums = [[0, 0] for _ in range(parts)]
        if is_iterator:
            free = (number for number in itertools.count(start) if number not in ahead)
            return (pair for pair in zip(free, batches, strict=False) if wanted(pair[0]))
        if len(position.checksums) not in (0, parts):
            raise OtherBatches
        checksums = list(position.checksums[part]) if position.checksums else None
        return interruptible(untrained, batches, job.loss._static, start, ahead, checksums, wanted)

    def epoch(self, job: Job, position: Position, batches: Iterable[Any], is_iterator: bool) -> Epoch:
        feed = self.feed(job, position, batches, is_iterator)
        needs_whole_batches = job.store is not None or job.skip_nonfinite
        takes_series = job.accumulate == 1 and is_fixed(batches)
        is_async = self._mode == "async" or (job.workers.count == 1 and takes_series)
        if is_async and not needs_whole_batches:
            return AsyncEpoch(job, position, feed, takes_series)
        return (SyncEpoch if self._mode == "sync" else SerialEpoch)(job, position, feed)

    def stream(self, job: Job, position: Position, source: Source) -> Epoch:
        stream = Stream(interruptible(source, json.loads(position.cursors[0])))
        pairs = protected(stream.numbered(position.batch), source, job.loss._static)
        feed = Feed(job.read_ahead(pairs, source), stream.cursors)
        return (SyncEpoch if self._mode == "sync" else SerialEpoch)(job, position, feed)

    def map(
        self, workers: Workers, function: Callable[..., T], batches: Iterable[Any], static: Set[int | str]
    ) -> list[T]:
        """`function(*batch)` for each batch, in their order."""
        feed, results = Feed(protected(interruptible(numbered, batches), batches, static)), dict[int, T]()
        workers.run(lambda: feed.drain(workers, function, results))
        return [results[number] for number in sorted(results)]


Team = ProcessGroup  # Trainers that the first release pickled name it so.
