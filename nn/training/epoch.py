"""How workers take an epoch's steps: in turns, or in lock-step. `async_epoch` has the third way."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import storage
from ag import Compiled
from ag.backend import Barrier, Mutex, Pending, stream_key
from nn.optim import Optimizer
from nn.training.examples import ExampleCounter
from nn.training.feed import Feed, Numbered
from nn.training.figures import Measured, Outputs
from nn.training.history import PROGRESSIVE
from nn.training.position import BatchResult, Position
from nn.training.resuming import checksum
from nn.training.workers import Workers

Undelivered = tuple[BatchResult, Pending]


class Job(NamedTuple):
    """What stays the same during a `fit`."""

    loss: Compiled[Any]
    optimizer: Optimizer
    workers: Workers
    seed: int
    accumulate: int
    skip_nonfinite: bool
    store: storage.Store | None
    read_ahead: Callable[[Numbered, object], Numbered]  # It takes batches, and what they come from.
    examples: ExampleCounter
    measure: Callable[..., Measured | None] | None  # It evaluates each batch before that is trained.
    outputs: list[Outputs]  # What that has given since the last report, for the metrics that are no means.

    def between_commits(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.store is None else self.store.hold()


class Epoch:
    """`work` runs in every worker, until the batches end, the workers are stopped, or `last_step` is reached."""

    def __init__(self, job: Job, position: Position, feed: Feed) -> None:
        self.job, self.position, self.feed = job, position, feed
        self.last_step = math.inf
        # Commits are held off during a step, so that the position moves with the weights.
        self._between_commits = job.between_commits()
        self._results: list[BatchResult] = []  # These batches' gradients wait for a step.
        self._effects: list[Callable[[], None]] = []  # Their changes to running statistics, which wait too.

    @property
    def finished(self) -> bool:
        return self.feed.finished

    def work(self) -> None:
        raise NotImplementedError

    def _should_pause(self) -> bool:
        return self.finished or self.job.workers.stopping or self.position.steps >= self.last_step

    def _compute(self, number: int, arguments: tuple[Any, ...], held: Pending | None) -> BatchResult:
        key = functools.partial(stream_key, self.job.seed, self.position.earlier_batches + number)
        try:
            measured = self.job.measure(*arguments) if self.job.measure else None
            result = self.job.loss._run(arguments, key, held)
        except Exception as error:
            error.add_note(f"in {self._name(number, (self.feed.cursors or {}).get(number))}")
            raise
        examples = self.job.examples.count(arguments)
        if measured:
            measured = measured._replace(sums={PROGRESSIVE + name: x for name, x in measured.sums.items()})
        if type(result) is tuple:
            (result, entries), measured = result, measured or Measured({}, {})
            measured.sums.update({name: [x.item() * examples, examples] for name, x in entries.items()})
        loss = result.item()
        if self.job.skip_nonfinite and held and examples and not math.isfinite(loss):
            loss, held.gradients, held.effects = None, [], []
        if self.feed.cursors is not None:
            return number, loss, examples, self.feed.cursors.pop(number), measured
        mark = checksum(arguments, self.job.loss._static) if self.position.checksums else None
        return number, loss, examples, mark, measured

    def _name(self, number: int, cursor: Any) -> str:
        if self.position.is_stream:
            return f"batch {number} (from 0) of the stream, up to the cursor {cursor:.80}"
        return f"batch {number} (from 0) of epoch {self.position.epoch + 1}"

    def _explain(self, error: BaseException, results: Sequence[BatchResult]) -> None:
        """The optimizer's error names only a Param. This adds the batches that may be the cause."""
        if not isinstance(error, FloatingPointError):
            return
        spoiled = [result for result in results if not math.isfinite(result[1] or 0)]
        for number, loss, _, cursor, _ in (spoiled or results)[:8]:
            error.add_note(f"The loss was {loss:.4g} in {self._name(number, cursor)}.")
        error.add_note(
            "Train inside `with ag.detect_anomaly():` to find the cause, or pass skip_nonfinite=True to go on."
        )

    def _deliver(self, computed: Sequence[Undelivered]) -> None:
        for result, held in computed:
            held.deliver()
            self._results.append(result)
            self._effects += held.effects

    def _step(self) -> None:
        """Applies the mean of the gradients that were delivered.

        After an error that changed nothing, none of it counts, and a resumed run computes it again.
        """
        job, results, effects = self.job, self._results, self._effects
        self._results, self._effects = [], []
        skipped = sum(loss is None for _, loss, *_ in results) if job.skip_nonfinite else 0
        with self._between_commits:
            steps = job.optimizer.steps
            try:
                if not skipped or skipped < len(results):
                    self._update(1 / (len(results) - skipped))
            except BaseException as error:
                job.optimizer.zero_grad()
                if job.optimizer.steps != steps:  # The weights have moved, as they have after an overflow.
                    self._record(results, effects)
                    number, _, _, cursor, _ = results[-1]
                    error.add_note(f"The step was taken, and ended with {self._name(number, cursor)}.")
                    raise
                if not (job.skip_nonfinite and isinstance(error, FloatingPointError)):
                    self._explain(error, results)
                    raise
                # The gradients have been added up, so it is not known which batch is the cause.
                results, effects = [(number, None, 0, mark, None) for number, _, _, mark, _ in results], []
            self._record(results, effects)

    def _record(self, results: list[BatchResult], effects: list[Callable[[], None]]) -> None:
        self._advance(results, self.job.optimizer.steps)
        for effect in effects:
            effect()

    def _update(self, scale: float) -> None:
        self.job.optimizer._step(scale)

    def _advance(self, results: list[BatchResult], steps: int) -> None:
        self.position.advance(results, steps)
        if self.job.measure:
            for _, loss, _, _, measured in results:
                if loss is not None and measured and measured.outputs:
                    self.job.outputs.append(measured.outputs)


class SerialEpoch(Epoch):
    """Threads compute side by side, but take turns to step. So a step uses whole batches, and the position says which.

    In a stream the turns follow the order of the batches, so that one cursor says which have been trained.
    """

    def __init__(self, job: Job, position: Position, feed: Feed) -> None:
        super().__init__(job, position, feed)
        self._turn = Mutex()
        self._order = threading.Condition()
        self._next = position.batch  # The batch of a stream whose turn it is.
        self._returns = 0  # How often a worker has left `work`, as each does at every pause.
        self._failed = False

    def work(self) -> None:
        try:
            # A step that has some of its batches gets the rest before a pause.
            while not self._failed and (self._results or not self._should_pause()):
                if not (taken := self.feed.take()):
                    break
                computed = self._compute(*taken, held := Pending()), held
                with self._in_order(taken[0]) if self.position.is_stream else contextlib.nullcontext():
                    self._take_turn([computed], self.job.accumulate)
            with self._turn:
                self._returns += 1
                is_last = self._returns % self.job.workers.count == 0
            if is_last:  # At the end of the batches, a step may have fewer than `accumulate`.
                self._take_turn([], 1)
        except BaseException:
            with self._order:
                self._failed = True
                self._order.notify_all()
            raise

    def _take_turn(self, computed: Sequence[Undelivered], least: int) -> None:
        """Delivers the gradients, and steps if at least `least` batches are waiting."""
        with self._turn:
            if self._failed:
                return
            try:
                self._deliver(computed)
                if len(self._results) >= least:
                    self._step()
            except BaseException:
                self._failed = True  # Before the next turn, which would step past the discarded batches.
                raise

    @contextlib.contextmanager
    def _in_order(self, number: int) -> Iterator[None]:
        with self._order:
            self._order.wait_for(lambda: number == self._next or self._failed)
            yield
            self._next += 1
            self._order.notify_all()


class SyncEpoch(Epoch):
    """In a round each thread takes one batch. The last to finish delivers them all, in the order of the batches.

    So the sums, and with them every bit, do not depend on which thread was faster.
    """

    def __init__(self, job: Job, position: Position, feed: Feed) -> None:
        super().__init__(job, position, feed)
        self._barrier = Barrier(job.workers.count)
        self._round: list[Undelivered] = []
        self._rounds = 0  # Since the last step.
        self._failed = False
        self._going = True

    def work(self) -> None:
        while True:
            try:
                self._turn()
            except BaseException:
                self._failed = True
                raise
            finally:
                self._barrier.wait(self._end_round)
            if not self._going:
                return

    def _turn(self) -> None:
        if taken := self.feed.take():
            self._round.append((self._compute(*taken, held := Pending()), held))

    def _end_round(self) -> None:
        computed, self._round = sorted(self._round), []
        self._going = False
        if self._failed:
            return
        self._deliver(computed)
        self._rounds += 1
        if self._results and (self.finished or self._rounds >= self.job.accumulate):
            self._step()
            self._rounds = 0
        self._going = bool(self._results) or not self._should_pause()
