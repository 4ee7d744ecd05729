"""Reports: validation, callbacks, and one more entry in the history."""

import math
import numbers
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping

from ag.backend import interruptible
from nn.training.best import Monitor
from nn.training.data import Data, check_data, of_epoch
from nn.training.epoch import Job
from nn.training.evaluation import Evaluator
from nn.training.figures import means_of
from nn.training.group import ProcessGroup
from nn.training.history import PROGRESSIVE, History
from nn.training.position import Position

Callback = Callable[[History], Mapping[str, float] | None]

# A commit after a report writes the whole history, which an endless stream must not make ever longer.
STREAM_HISTORY = 1000

_TRAINED = "steps", "examples", "seconds", "loss"


class Reporter:
    """Makes the reports of one call of `fit` or `fit_stream`."""

    def __init__(
        self,
        every: int | None,
        validation: Data | None,
        evaluator: Evaluator,
        callbacks: Iterable[Callback],
        monitor: Monitor,
        progressive: bool = False,
    ) -> None:
        if every is not None and operator.index(every) < 1:
            raise ValueError(f"report_every must be at least 1, got {every}")
        if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
            raise TypeError(f"callbacks must be functions of the history, in a list; got {callbacks!r:.80}")
        if validation is not None:
            check_data("validation", validation, "report" if every else None)
        elif (evaluator.has_metrics and not progressive) or (
            monitor.is_needed and monitor.name == "val_loss" and not callbacks
        ):
            raise ValueError(
                "metrics, patience and keep_best need validation=, or another figure to monitor=. "
                "A stream can measure its own batches, with progressive=True"
            )
        self.every = None if every is None else operator.index(every)
        self.monitor, self.measure = monitor, evaluator.measure if progressive else None
        self._validation, self._evaluator, self._callbacks = validation, evaluator, callbacks
        # The history that callbacks see. It also has the report that is being made.
        self._shown: list[dict[str, float]] = []

    def check_monitor(self, skips: bool, entries: Collection[str]) -> None:
        """Finds a misspelt name before the first step, unless a callback may add a figure of that name."""
        if not self._callbacks:
            prefixes = ["val_"] * (self._validation is not None) + [PROGRESSIVE] * bool(self.measure)
            evaluated = [prefix + name for prefix in prefixes for name in (*self._evaluator.names, *entries)]
            skipped = ["skipped"] if skips else []
            self.monitor.check(["epoch", *_TRAINED, *entries, *skipped, *evaluated])

    def plan(self, position: Position) -> None:
        """Takes up the run's reports, and sets the step of the next. One that was due at a stop stays due."""
        self._shown = list(position.history)
        for figures in position.history:
            self.monitor.add(figures)
        coming = self._next_after(position.steps)
        position.next_report = min(position.next_report or coming, coming)

    def _next_after(self, steps: int) -> int:
        return (steps // self.every + 1) * self.every if self.every else 0

    def report(self, position: Position, group: ProcessGroup, job: Job) -> dict[str, float]:
        """The figures of the batches since the last report, to be given to `add`."""
        figures: dict[str, float] = {} if position.is_stream else {"epoch": position.epoch + 1}
        figures |= {name: getattr(position, name) for name in _TRAINED}
        figures |= means_of(
            {name: x for name, x in position.sums.items() if not name.startswith(PROGRESSIVE)}
        )
        if self.measure:
            figures |= self._progressive_figures(position, job)
        if job.skip_nonfinite:
            figures["skipped"] = position.skipped
            if position.skipped and not position.examples:
                message = (
                    f"all {position.skipped:,} batches since the last report were skipped, as not finite"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if self._validation is not None:
            validated = self._evaluator.run(group, job.workers, of_epoch(self._validation, 0))
            figures |= {f"val_{name}": x for name, x in validated.items()}
        self._shown.append(figures)
        for callback in self._callbacks:
            added = interruptible(callback, History(self._shown, self.monitor.best_with(figures)))
            if isinstance(added, Mapping):
                for name, value in added.items():
                    figures[str(name)] = int(value) if isinstance(value, numbers.Integral) else float(value)
        group.check_settings(job.optimizer)
        figures = self._shown[-1] = group.from_leader(figures)
        self.monitor.check(figures)
        if self.monitor.is_needed and math.isnan(figures[self.monitor.name]):
            message = f"{self.monitor.name} is NaN, which counts as no better for patience and keep_best"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return figures

    def _progressive_figures(self, position: Position, job: Job) -> dict[str, float]:
        sums = {
            name.removeprefix(PROGRESSIVE): x
            for name, x in position.sums.items()
            if name.startswith(PROGRESSIVE)
        }
        figures = {"loss": math.nan} | self._evaluator.figures(sums, job.outputs)
        job.outputs.clear()
        return {PROGRESSIVE + name: x for name, x in figures.items()}

    def add(self, position: Position, figures: dict[str, float]) -> None:
        position.add_report(figures, self._next_after(position.steps))
        self.monitor.add(figures)
        if position.is_stream:
            self._shorten(position)

    def _shorten(self, position: Position) -> None:
        """Drops a stream's oldest report, but never the best, nor so many that patience would lose count."""
        if len(position.history) > max(STREAM_HISTORY, self.monitor.patience or 0) + 1:
            k = 1 if self.monitor.best == 1 else 0
            del position.history[k], self._shown[k]
            self.monitor.drop(k)
            if position.kept_epoch > k:
                position.kept_epoch -= 1
