"""An epoch in which each thread steps by itself, and takes several short steps in one native call."""

import itertools
import threading
import time
from typing import Any

from ag.backend import Pending, stream_key
from nn.optim.optimizer import StepRoutine, fixed_settings
from nn.training.epoch import Epoch, Job
from nn.training.feed import Feed
from nn.training.position import BatchResult, Position

SERIES_SECONDS = 0.002  # Stopping, and changes to the model or the optimizer, are noticed after this long.
_LONGEST = 64
_RETRY = 16  # After so many single steps, a thread looks again whether it can take several.

Taken = list[tuple[int, tuple[Any, ...]]]


class AsyncEpoch(Epoch):
    """A step uses whatever gradients have arrived. With one thread that is the same as sync training."""

    def __init__(self, job: Job, position: Position, feed: Feed, takes_series: bool) -> None:
        """A thread that `takes_series` takes several batches at once, so those must not depend on the training."""
        super().__init__(job, position, feed)
        self._takes_series = takes_series
        self._counting = threading.Lock()

    def work(self) -> None:
        length, threads = 1, self.job.workers.count
        for turn in itertools.count():
            if self._should_pause():
                return
            if length > 1:
                length = int(max(min(length, (self.last_step - self.position.steps) / threads), 1))
            began, taken = time.perf_counter(), Taken()
            while len(taken) < length and (batch := self.feed.take()):
                taken.append(batch)
            start = 0
            while start < len(taken):
                done = self._train_several(taken[start:]) if start + 1 < len(taken) else 0
                if not done:
                    self._train_one(taken[start])
                start += done or 1
            if len(taken) > 1 or (self._takes_series and taken and turn % _RETRY == 0):
                fitting = int(SERIES_SECONDS * len(taken) / max(time.perf_counter() - began, 1e-9))
                length = min(fitting, _LONGEST) if fitting > 1 and self._needs_no_python(taken[-1][1]) else 1

    def _needs_no_python(self, arguments: tuple[Any, ...]) -> bool:
        return bool(self.job.loss._series_entry(arguments) and fixed_settings(self.job.optimizer))

    def _train_one(self, first: tuple[int, tuple[Any, ...]]) -> None:
        """One step, on this batch and on the others that it accumulates."""
        batches = itertools.chain(
            [first], itertools.islice(iter(self.feed.take, None), self.job.accumulate - 1)
        )
        if self.job.workers.count == 1:
            for batch in batches:
                self._deliver([(self._compute(*batch, held := Pending()), held)])
            return self._step()
        results = [self._compute(*batch, None) for batch in batches]
        try:
            self._update(1 / len(results))
        except FloatingPointError as error:
            self._explain(error, results)
            raise
        self._count(results)

    def _count(self, results: list[BatchResult]) -> None:
        with self._counting:
            self._advance(results, self.job.optimizer.steps)

    def _train_several(self, waiting: Taken) -> int:
        """Returns how many it has trained. The batch after them needs Python, if only to raise its error."""
        job, first = self.job, self.position.earlier_batches
        entry = job.loss._series_entry(waiting[0][1])
        if not entry or not (settings := fixed_settings(job.optimizer)):
            return 0
        step = StepRoutine(job.optimizer, *settings)
        keys = (stream_key(job.seed, first + number) for number, _ in waiting)
        losses, status = job.loss._run_series(
            entry, (arguments for _, arguments in waiting), keys, step.routine
        )
        examples = job.examples.count(waiting[0][1])
        results: list[BatchResult] = [
            (waiting[k][0], loss, examples, None, None) for k, loss in enumerate(losses)
        ]
        done = len(results) - bool(status)
        self._count(results[:done])
        if results:
            try:
                step.finish(status)
            except FloatingPointError as error:
                self._explain(error, results[done:])
                raise
            self._count(results[done:])
        return len(results)
