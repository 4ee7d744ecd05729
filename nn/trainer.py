"""Training from several threads, with validation, commits and resuming."""

import contextlib
import functools
import itertools
import math
import numbers
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, Literal

import ag
import storage
from ag.backend import Runner, deferred, impl_of, interruptible, recorder_of, runner_of
from nn.attachment import attach, is_attached
from nn.core.module import Module
from nn.core.table_param import TableImpl
from nn.core.tree import impls
from nn.distributed.ranks import Ranks
from nn.optim import Optimizer
from nn.training import best
from nn.training.batches import Batches
from nn.training.data import Data, check_data, of_epoch
from nn.training.epoch import Job
from nn.training.evaluation import Evaluator
from nn.training.group import ProcessGroup
from nn.training.history import History
from nn.training.position import Position, Run
from nn.training.read_ahead import ReadAhead
from nn.training.workers import Workers

Metrics = Mapping[str, Callable[..., ag.Node]]
Callback = Callable[[History], Mapping[str, float] | None]

_COMMIT_SECONDS = 60


class Trainer:
    """Trains a model from several threads. With a store, a run survives being stopped or killed.

    Args:
        loss: Takes one node per array of a batch and returns the batch's mean loss. It is compiled.
        optimizer: Only its Params get gradients.
        mode: "sync": each thread takes one batch and one step uses the mean of their gradients. The same seed,
            threads and machine give the same bits. "async": each thread steps by itself and waits for nobody.
        seed: Fixes random draws, such as dropout's.
        store: The model is attached to it. Weights, rows, optimizer state and the run's position are committed
            together after each epoch, and within one each minute or every `commit_every` steps.
        run: The name under which the store keeps the position. A new name starts at epoch 0, with the same weights.
        progress: Shows a progress bar on standard error.
        accumulate: How many batches each thread takes for one step.
        read_ahead: While a table is being read from the disk, so many batches are taken early, and their rows are
            read in the background. It changes no result, unless the batches depend on the training: then pass 0.
        comm: An mpi4py communicator. Its ranks train together, as one process would with all their threads.
            The store is then a `nn.distributed.Shard`.
    """

    def __init__(
        self,
        model: Module,
        loss: Callable[..., Any],
        optimizer: Optimizer,
        *,
        threads: int = 1,
        mode: Literal["sync", "async"] = "sync",
        seed: int = 0,
        store: storage.Store | None = None,
        run: str = "default",
        progress: bool = True,
        accumulate: int = 1,
        commit_every: int | None = None,
        comm: Any = None,
        read_ahead: int = 4,
    ) -> None:
        if not isinstance(model, Module) or not callable(loss) or not isinstance(optimizer, Optimizer):
            kinds = ", ".join(type(x).__name__ for x in (model, loss, optimizer))
            raise TypeError(f"Trainer takes a Module, a function and an Optimizer; got {kinds}")
        if mode not in ("sync", "async"):
            raise ValueError(f"mode must be 'sync' or 'async', got {mode!r}")
        for name, count in (("threads", threads), ("accumulate", accumulate), ("commit_every", commit_every)):
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, got {count}")
        if operator.index(read_ahead) < 0:
            raise ValueError(f"read_ahead must not be negative, got {read_ahead}")
        if not isinstance(store, storage.Store | None):
            raise TypeError(f"store must be a storage.Store, got {store!r:.80}")
        self._group = ProcessGroup(mode, store) if comm is None else Ranks(comm, mode, store)
        if store is not None and not is_attached(model, store):
            attach(model, store)
        self._model, self._optimizer, self._store, self._run = model, optimizer, store, run
        self._loss = runner_of(loss).function if isinstance(loss, ag.Compiled) else loss
        self._threads, self._seed, self._accumulate = threads, operator.index(seed), accumulate
        self._progress, self._commit_every = progress and self._group.leads, commit_every
        # Of earlier fits without a store, so that the next one repeats neither their draws nor their shuffles.
        self._earlier_epochs = self._earlier_batches = 0
        self._stop_asked = False
        self._workers: Workers | None = None
        self._iterator: Data | None = None  # The last one that `fit` was given.
        self._read_ahead = ReadAhead(read_ahead)
        self._last_length: int | None = None  # The batches of the last epoch: a guess for the progress bar.

    def fit(
        self,
        batches: Data,
        epochs: int = 1,
        *,
        validation: Data | None = None,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callback] = (),
        monitor: str = "val_loss",
        maximize: bool | None = None,
        patience: int | None = None,
        keep_best: str | os.PathLike[str] | None = None,
    ) -> History:
        """Trains for `epochs`. With a store it resumes the run, until that has had `epochs` in all.

        Ctrl-C, or `sys.exit` in a signal handler, finishes the step and commits before it goes on. A worker's
        exception is raised here.

        Args:
            batches: Tuples of arrays, from something that can be iterated again, or from a function of the epoch
                (from 0). They are read as needed. To resume in mid-epoch, the order must be repeatable.
            validation: Batches to evaluate after each epoch, giving "val_loss".
            metrics: By name, functions like the loss. On the validation batches each gives "val_<name>".
            callbacks: Each is called with the history after each epoch, and may return more figures for it.
            monitor: The figure that says which epoch is best.
            maximize: Whether more of it is better. By default yes, unless its name ends in "loss".
            patience: Stops after this many epochs without a better figure.
            keep_best: Where to keep the best epoch: a snapshot of the store, or without one a file for `nn.load`.
        """
        if operator.index(epochs) < 0:
            raise ValueError(f"epochs must not be negative, got {epochs}")
        check_data("batches", batches, epochs)
        if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
            raise TypeError(f"callbacks must be functions of the history, in a list; got {callbacks!r:.80}")
        if validation is not None:
            check_data("validation", validation, epochs)
        elif metrics or ((patience or keep_best) and monitor == "val_loss" and not callbacks):
            raise ValueError(
                "metrics, patience and keep_best need validation=, or another figure to monitor="
            )
        if self._store is not None and self._store.readonly:
            raise ValueError(f"the store {self._store.path} is read-only, so a run cannot be kept in it")
        watched = best.Monitor(
            monitor, maximize, patience, needed=bool(patience or keep_best) or monitor != "val_loss"
        )
        evaluator = Evaluator(self._loss, metrics or {})

        self._stop_asked = False
        start = Position(steps=self._optimizer.steps, earlier_batches=self._earlier_batches)
        with (
            self._group.working(self.stop),
            deferred,
            Run(self._store, self._run, start) as run,
            Workers(self._threads) as workers,
            self._cleaning_up(run, workers),
        ):
            place = None if keep_best is None else self._group.own_part(Path(keep_best))
            if place is not None:
                best.check_place(place, self._model, self._store, started=run.position.epoch > 0)
            self._optimizer.steps, self._optimizer.epoch = run.position.steps, run.position.epoch
            self._align(epochs=epochs, seed=self._seed, accumulate=self._accumulate, steps=run.position.steps)
            self._keep_if_best(run, watched, place)
            if run.resumed and self._group.leads:
                self._say_if_finished(run.position, epochs, watched)
            batches = self._from_start(batches, run.position)
            loss = Runner(self._checked_loss, training=True, grad=True, params=self._optimizer)
            ahead = functools.partial(self._read_ahead.over, self._tables(), loss)
            job = Job(loss, self._optimizer, workers, self._seed, self._accumulate, self._store, ahead)
            while run.position.epoch < epochs and not (
                self._should_stop() or watched.has_given_up(run.position.history)
            ):
                with self._bar(run, epochs, batches) as bar:
                    if self._train_epoch(job, run, batches, bar):
                        figures = {}
                        if validation is not None:
                            figures = evaluator.run(self._group, workers, of_epoch(validation, 0))
                        self._end_epoch(run, figures, callbacks, watched, bar)
                self._commit()
                self._keep_if_best(run, watched, place)
        history = run.position.history
        return History(
            history, watched.best_epoch(history), len(history) < epochs and watched.has_given_up(history)
        )

    def evaluate(self, batches: Data, metrics: Metrics | None = None) -> dict[str, float]:
        """The "loss" and each metric, with `training=False`, as means in which each batch counts by its examples."""
        check_data("batches", batches, 1)
        with self._group.working(None), deferred, Workers(self._threads) as workers:
            self._align()
            return Evaluator(self._loss, metrics or {}).run(self._group, workers, of_epoch(batches, 0))

    def stop(self) -> None:
        """Makes `fit` return after the current step, as a callback or another thread may want."""
        self._stop_asked = True
        if (workers := self._workers) is not None:
            workers.stopping = True

    def _tables(self) -> list[TableImpl]:
        entries = dict.fromkeys(impls([*self._model.parameters(), *self._optimizer.parameters()]))
        return [entry for entry in entries if isinstance(entry, TableImpl)]

    def _checked_loss(self, *nodes: ag.Node) -> Any:
        result = self._loss(*nodes)
        if recorder_of(nodes[0]).tape.trainables().isdisjoint(map(impl_of, self._optimizer.parameters())):
            raise ValueError(
                "the loss uses none of the optimizer's Params; it takes a batch, and must call the model"
            )
        return result

    def _from_start(self, batches: Data, position: Position) -> Data:
        """Resuming skips the batches that were trained, so the batches must begin where the epoch did."""
        goes_on, given = batches is self._iterator, batches
        batches = self._read_ahead.begin(batches, goes_on)
        if not isinstance(batches, Iterator):
            return batches
        self._iterator = given
        if goes_on and position.batch:
            position.batch, position.ahead = position.batch + len(position.ahead), []
            return itertools.chain(itertools.repeat(None, position.batch), batches)
        if position.batch:
            warnings.warn(
                f"run {self._run!r} resumes at batch {position.batch:,}, so the iterator's first {position.batch:,} "
                "batches are skipped. If it starts with the same batches as before, pass a function of the epoch "
                "that makes it. If it goes on where it stopped, as a queue does, name a new run",
                stacklevel=3,
            )
        return batches

    def _should_stop(self) -> bool:
        return self._group.any(self._stop_asked)

    def _align(self, **settings: int) -> None:
        self._group.align(self._model, self._optimizer, threads=self._threads, **settings)

    @contextlib.contextmanager
    def _cleaning_up(self, run: Run, workers: Workers) -> Iterator[None]:
        self._workers = workers
        try:
            yield
        except BaseException as error:
            if workers.idle:
                self._optimizer.zero_grad()
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    self._commit()
            raise
        finally:
            self._workers = None
            if self._store is None:
                self._earlier_epochs += run.position.epoch + bool(run.position.batch)
                self._earlier_batches = run.position.earlier_batches + run.position.batch

    def _say_if_finished(self, position: Position, epochs: int, watched: best.Monitor) -> None:
        if position.epoch >= epochs or watched.has_given_up(position.history):
            more = "epochs" if position.epoch >= epochs else "patience"
            print(
                f"Run {self._run!r} has finished, after epoch {position.epoch}. "
                f"Ask for more {more}, or name a new run.",
                file=sys.stderr,
            )

    def _commit(self) -> None:
        if self._store is not None:
            self._store.commit()

    def _bar(self, run: Run, epochs: int, batches: Data) -> Any:
        from tqdm.auto import tqdm

        return tqdm(
            desc=f"epoch {run.position.epoch + 1}/{epochs}",
            total=len(batches) if isinstance(batches, Sized) else self._last_length,
            initial=run.position.batch,
            unit="batch",
            disable=not self._progress,
            mininterval=0.1 if sys.stderr and sys.stderr.isatty() else 10,  # A log keeps every line.
        )

    def _train_epoch(self, job: Job, run: Run, batches: Data, bar: Any) -> bool:
        """Returns whether the epoch was completed. Workers pause for each commit."""
        position = run.position
        number = position.epoch + (self._earlier_epochs if isinstance(batches, Batches) else 0)
        epoch = self._group.epoch(job, position, of_epoch(batches, number))
        by_time = self._store is not None and self._commit_every is None

        def meanwhile() -> None:
            if position.examples:
                bar.set_postfix(loss=f"{position.loss:.4g}", refresh=False)
            bar.update(position.batch - bar.n)
            if self._stop_asked or (by_time and time.perf_counter() - start > _COMMIT_SECONDS):
                job.workers.stopping = True

        while not self._should_stop():
            epoch.last_step = position.steps + (self._commit_every or math.inf)
            start = time.perf_counter()
            try:
                job.workers.run(epoch.work, meanwhile)
            finally:
                position.seconds += time.perf_counter() - start
            meanwhile()
            if epoch.finished:
                self._last_length = position.batch
                if not position.batch:
                    raise ValueError(f"epoch {position.epoch + 1} has no batches")
                return True
            self._commit()
        return False

    def _end_epoch(
        self,
        run: Run,
        validated: dict[str, float],
        callbacks: Iterable[Callback],
        watched: best.Monitor,
        bar: Any,
    ) -> None:
        position = run.position
        figures = {name: getattr(position, name) for name in ("steps", "examples", "seconds", "loss")}
        figures = {
            "epoch": position.epoch + 1,
            **figures,
            **{f"val_{name}": x for name, x in validated.items()},
        }
        history = [*position.history, figures]
        for callback in callbacks:
            added = interruptible(callback, History(history, watched.best_epoch(history)))
            for name, value in added.items() if isinstance(added, Mapping) else ():
                figures[str(name)] = int(value) if isinstance(value, numbers.Integral) else float(value)
        figures = self._group.from_leader(figures)
        watched.check(figures)
        run.position = position.after_epoch(figures)
        self._optimizer.epoch = run.position.epoch
        bar.set_postfix({name: f"{x:.4g}" for name, x in list(figures.items())[4:]}, refresh=False)

    def _keep_if_best(self, run: Run, watched: best.Monitor, place: Path | None) -> None:
        """Also on resuming, since a run can be killed between an epoch's commit and its snapshot."""
        position = run.position
        if (
            place
            and not position.batch
            and position.kept_epoch < position.epoch == watched.best_epoch(position.history)
        ):
            self._commit()
            best.keep(place, self._model, self._store)
            position.kept_epoch = position.epoch
