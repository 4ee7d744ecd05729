"""One call of `fit` or `fit_stream`: the workers train, and pause for commits and reports."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nn.core.module import Module
from nn.training import best
from nn.training.epoch import Epoch, Job
from nn.training.group import ProcessGroup
from nn.training.history import BOOKKEEPING, History
from nn.training.position import Run
from nn.training.reports import Reporter
from nn.training.settings import Settings

COMMIT_SECONDS = 60


class Loop:
    """Runs epochs, with their reports and commits.

    Another thread may commit `run.position` at any time, so it is changed between commits.
    """

    def __init__(
        self,
        job: Job,
        group: ProcessGroup,
        run: Run,
        reporter: Reporter,
        settings: Settings,
        model: Module,
        keep_best: Path | None,
        commit_every: int | None,
        stop_asked: Callable[[], bool],
    ) -> None:
        self.job, self.run, self._group, self._reporter = job, run, group, reporter
        self._model, self._place, self._stop_asked = model, keep_best, stop_asked
        self._settings = settings
        self._commit_every = commit_every or math.inf
        # A stream may fall silent before `commit_every` is reached.
        self._by_time = job.store is not None and (commit_every is None or run.position.is_stream)
        self._committed_steps, self._committed_at = run.position.steps, time.perf_counter()
        reporter.plan(run.position)
        self._keep_if_best()

    @property
    def has_given_up(self) -> bool:
        return self._reporter.monitor.has_given_up

    def goes_on(self) -> bool:
        return not (self._group.any(self._stop_asked()) or self.has_given_up)

    def history(self, stopped_early: bool) -> History:
        return History(list(self.run.position.history), self._reporter.monitor.best, stopped_early)

    def check_kept(self) -> None:
        """Raises if `keep_best` does not hold the best report, so that nobody loads a worse one."""
        position, monitor = self.run.position, self._reporter.monitor
        if self._place and position.history and position.kept_epoch != monitor.best:
            if monitor.best is None:
                raise ValueError(f"keep_best has kept nothing, since {monitor.name} was never a number")
            raise ValueError(
                f"keep_best could not keep the best {monitor.name}, since report {monitor.best} had it, before "
                "these options were given. Leave keep_best out, or name a new run"
            )

    def train(self, epoch: Epoch, bar: Any, commits: bool = True) -> None:
        """Trains until the batches end, or the run is stopped or gives up. Then it commits.

        If `commits` is false, a run that goes on leaves that to a later epoch.
        """
        self._settings.check()
        while self.goes_on():
            if not self.run.position.is_report_due:
                self._work(epoch, bar)
                if epoch.finished:
                    self._finish(bar)
                    break
            if self.run.position.is_report_due:
                self._report(bar)
                self._keep_if_best()
            steps = self.run.position.steps - self._committed_steps
            if self._group.any(steps >= self._commit_every or self._is_time_to_commit()):
                self._commit()
        if commits or not self.goes_on():
            self._commit()
        self._keep_if_best()

    def _work(self, epoch: Epoch, bar: Any) -> None:
        position, workers = self.run.position, self.job.workers

        def show() -> None:
            if position.examples:
                skipped = {"skipped": position.skipped} if position.skipped else {}
                bar.set_postfix({"loss": f"{position.loss:.4g}", **skipped}, refresh=False)
            bar.update(position.batch - bar.n)

        def meanwhile() -> None:
            show()
            if self._is_time_to_commit() and position.is_stream and self._group.commits_during_work:
                self._commit()  # Workers that wait for their source cannot pause.
            if self._stop_asked() or self._is_time_to_commit():
                workers.stopping = True

        epoch.last_step = min(self._committed_steps + self._commit_every, position.next_report or math.inf)
        start = time.perf_counter()
        try:
            workers.run(epoch.work, meanwhile)
        finally:
            if not position.is_reported:  # Asking a source that has nothing leaves nothing to commit.
                position.seconds += time.perf_counter() - start
        show()

    def _finish(self, bar: Any) -> None:
        position = self.run.position
        if not position.batch and not position.is_stream:
            raise ValueError(f"epoch {position.epoch + 1} has no batches")
        if not position.is_reported:
            self._report(bar)
        if not position.is_stream:
            with self.job.between_commits():
                position.end_epoch()
        self.job.optimizer.epoch = position.epoch

    def _report(self, bar: Any) -> None:
        position = self.run.position
        figures = self._reporter.report(position, self._group, self.job)
        changes = {} if self.job.store is None else self._settings.changes()
        with self.job.between_commits():
            self._reporter.add(position, figures)
            position.changes = changes
        shown = {name: f"{x:.4g}" for name, x in figures.items() if name not in BOOKKEEPING}
        bar.set_postfix(shown, refresh=False)

    def _is_time_to_commit(self) -> bool:
        return self._by_time and time.perf_counter() - self._committed_at > COMMIT_SECONDS

    def _commit(self) -> None:
        """An idle stream makes no commits, since each would send readers and replicas to a new one."""
        self._committed_steps = self.run.position.steps
        if self.job.store is not None and self._group.any(self.run.has_moved):
            self.job.store.commit()
        self._committed_at = time.perf_counter()

    def _keep_if_best(self) -> None:
        """This is called on resuming too, since a run can be killed between a report's commit and its snapshot."""
        position = self.run.position
        last = len(position.history)
        if self._place and position.is_reported and position.kept_epoch < last == self._reporter.monitor.best:
            self._commit()
            best.keep(self._place, self._model, self.job.store)
            position.kept_epoch = last
