"""All that a Trainer needs to know about other processes. `nn.distributed` has the form for several."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import storage
from ag.backend import interruptible
from nn.core.module import Module
from nn.optim import Optimizer
from nn.training.batches import is_fixed
from nn.training.epoch import AsyncEpoch, Epoch, Job, OrderedAsyncEpoch, SerialAsyncEpoch, SyncEpoch
from nn.training.feed import Feed, numbered
from nn.training.position import Position
from nn.training.series import SeriesEpoch
from nn.training.stream import Source, Stream
from nn.training.workers import Workers
from storage.backend import records_of

T = TypeVar("T")

SHARD_RECORD = "shard:"  # A store with this record has only some of each table's rows.


class ProcessGroup:
    """A process that trains alone. In a group of several, all make the same calls in the same order."""

    leads, size = True, 1
    commits_during_work = True  # Whether the store can be committed without pausing the workers.

    def __init__(self, mode: str, store: storage.Store | None) -> None:
        if store is not None and records_of(store).read(SHARD_RECORD):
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

    def any(self, flag: bool) -> bool:
        return flag

    def from_leader(self, value: T) -> T:
        return value

    def own_part(self, place: Path) -> Path | None:
        """Where this process writes what it has of a kept epoch, if it has to."""
        return place

    def epoch(self, job: Job, position: Position, batches: Iterable[Any]) -> Epoch:
        used = frozenset(position.ahead)
        wanted = interruptible(numbered, batches, position.batch, lambda number: number not in used)
        feed = Feed(job.read_ahead(wanted))
        needs_whole_batches = job.store is not None or job.skip_nonfinite
        steps_alone = job.accumulate == 1 and (self._mode == "async" or job.workers.count == 1)
        if steps_alone and is_fixed(batches) and not needs_whole_batches:
            return SeriesEpoch(job, position, feed)
        if self._mode == "sync":
            return SyncEpoch(job, position, feed)
        return (SerialAsyncEpoch if needs_whole_batches else AsyncEpoch)(job, position, feed)

    def stream(self, job: Job, position: Position, source: Source) -> Epoch:
        stream = Stream(interruptible(source, json.loads(position.cursors[0])))
        feed = Feed(job.read_ahead(stream.numbered(position.batch)), stream.cursors)
        return (SyncEpoch if self._mode == "sync" else OrderedAsyncEpoch)(job, position, feed)

    def map(self, workers: Workers, function: Callable[..., T], batches: Iterable[Any]) -> list[T]:
        """`function(*batch)` for each batch, in their order."""
        feed, results = Feed(interruptible(numbered, batches)), dict[int, T]()
        workers.run(lambda: feed.drain(workers, function, results))
        return [results[number] for number in sorted(results)]


Team = ProcessGroup  # Trainers that the first release pickled name it so.
