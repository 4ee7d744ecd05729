"""An epoch whose steps are so short that each thread takes several in one native call."""

import itertools
import time
from typing import Any

from ag.backend import Pending, stream_key
from nn.optim.optimizer import StepRoutine, fixed_settings
from nn.training.epoch import AsyncEpoch
from nn.training.position import BatchResult

SERIES_SECONDS = 0.002  # Stopping, and changes to the model or the optimizer, are noticed after this long.
_LONGEST = 64
_RETRY = 16  # After so many single steps, a thread looks again whether it can take several.

Taken = list[tuple[int, tuple[Any, ...]]]


class SeriesEpoch(AsyncEpoch):
    """Each thread takes several batches at once, so the batches must not depend on the training.

    With one thread it serves for sync training too.
    """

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
                    self._train_one(*taken[start])
                start += done or 1
            if len(taken) > 1 or (taken and turn % _RETRY == 0):
                fitting = int(SERIES_SECONDS * len(taken) / max(time.perf_counter() - began, 1e-9))
                length = min(fitting, _LONGEST) if fitting > 1 and self._needs_no_python(taken[-1][1]) else 1

    def _needs_no_python(self, arguments: tuple[Any, ...]) -> bool:
        return bool(self.job.loss._series_entry(arguments) and fixed_settings(self.job.optimizer))

    def _train_one(self, number: int, arguments: tuple[Any, ...]) -> None:
        if self.job.workers.count > 1:
            return self._step_at_once([self._compute(number, arguments, None)])
        self._deliver([(self._compute(number, arguments, held := Pending()), held)])
        self._step()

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
        results: list[BatchResult] = [(waiting[k][0], loss, examples, None) for k, loss in enumerate(losses)]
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
