"""Training from several threads, with validation, commits and resuming."""

import contextlib
import dataclasses
import functools
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, Literal

import numpy as np

import ag
import storage
from ag.backend import (
    Precision,
    Static,
    check_precision,
    deferred,
    interruptible,
    nested,
    static_arguments,
    unwatched,
)
from nn.core.attachment import attach, is_attached
from nn.core.module import Module
from nn.core.table_param import TableParam
from nn.optim import Optimizer
from nn.training import best, evaluation
from nn.training.batches import Batches, is_shuffled
from nn.training.data import Data, check_batch, check_data, of_epoch, takes
from nn.training.epoch import Job
from nn.training.evaluation import Evaluator, Metrics
from nn.training.examples import ExampleCounter
from nn.training.figures import entries_of
from nn.training.group import ProcessGroup
from nn.training.history import History
from nn.training.loop import Loop
from nn.training.position import Position, Run
from nn.training.ranks import Ranks
from nn.training.read_ahead import ReadAhead
from nn.training.reports import Callback, Reporter
from nn.training.resuming import OtherBatches
from nn.training.settings import Settings
from nn.training.stream import Source
from nn.training.workers import Workers

_NEW_RUN = "To train on them from the stored weights, name a new run, as in Trainer(..., run='second')"


class Trainer:
    """Trains a model from several threads. With a store, a run survives being stopped or killed.

    Args:
        loss: Takes a batch, with a node for each array, and returns the batch's mean loss. It is compiled.
            If it returns a dict with a "loss", the means of its other nodes go into the history too.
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
            read in the background. By default that is 4 for a list or `nn.Batches`, and none for other batches.
            Give a number only if those do not depend on the training, and can be read again after a stop.
        comm: An mpi4py communicator. Its ranks train together, as one process would with all their threads.
            The store is then a `nn.distributed.Shard`.
        skip_nonfinite: Skips a batch whose loss is not finite, and all batches of a step whose gradient is not,
            instead of raising FloatingPointError. The history counts them as "skipped".
        static: The names or positions of the loss's arguments that it gets as they are, as for `ag.compile`.
            Metrics and `predict` get the same positions of their batches so.
        precision: As for `ag.Graph`, in training, evaluation and `predict`.
    """

    _precision: Precision = "float32"  # Pickles of earlier releases have none.
    _epochs_per_commit = 1  # The text classifier's epochs can be quicker than a commit.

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
        read_ahead: int | None = None,
        skip_nonfinite: bool = False,
        static: Static = (),
        precision: Precision = "float32",
    ) -> None:
        if not isinstance(model, Module) or not callable(loss) or not isinstance(optimizer, Optimizer):
            kinds = ", ".join(type(x).__name__ for x in (model, loss, optimizer))
            raise TypeError(f"Trainer takes a Module, a function and an Optimizer; got {kinds}")
        if mode not in ("sync", "async"):
            raise ValueError(f"mode must be 'sync' or 'async', got {mode!r}")
        for name, count in (("threads", threads), ("accumulate", accumulate), ("commit_every", commit_every)):
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, got {count}")
        if read_ahead is not None and operator.index(read_ahead) < 0:
            raise ValueError(f"read_ahead must not be negative, got {read_ahead}")
        if not isinstance(store, storage.Store | None):
            raise TypeError(f"store must be a storage.Store, got {store!r:.80}")
        self._precision = check_precision(precision)
        self._group = ProcessGroup(mode, store) if comm is None else Ranks(comm, mode, store)
        if store is not None and not is_attached(model, store):
            attach(model, store)
        self._model, self._optimizer, self._store, self._run = model, optimizer, store, run
        self._loss, self._static = _uncompiled(loss, static)
        self._threads, self._seed, self._accumulate = threads, operator.index(seed), accumulate
        self._progress, self._commit_every = progress and self._group.leads, commit_every
        # Without a store, a fit counts on from the earlier ones, so it repeats neither their draws nor their shuffles.
        self._earlier_epochs = self._earlier_batches = 0
        self._stream: Position | None = None  # Where `fit_stream` goes on, if there is no store to say so.
        self._skip_nonfinite = bool(skip_nonfinite)
        self._stop_asked = False
        self._workers: Workers | None = None
        self._iterator: Data | None = None  # The last one that `fit` was given.
        self._trained_runs: set[str] = set()  # Their changed settings are in place, and need no restoring.
        self._read_ahead = ReadAhead(read_ahead)
        self._last_length: int | None = None  # The batches of the last epoch: a guess for the progress bar.

    def __repr__(self) -> str:
        kept = "no store" if self._store is None else f"run {self._run!r} in {self._store.path}"
        names = type(self._model).__name__, type(self._optimizer).__name__
        return f"<Trainer of {names[0]} with {names[1]}: threads={self._threads}, {self._precision}, {kept}>"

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
        report_every: int | None = None,
    ) -> History:
        """Trains for `epochs`. With a store it resumes the run, until that has had `epochs` in all.

        Ctrl-C, or `sys.exit` in a signal handler, finishes the step and commits before it goes on. A worker's
        exception is raised here.

        Args:
            batches: Tuples or dicts of arrays, from something that can be iterated again, or from a function of the
                epoch (from 0). They are read as needed. To resume in mid-epoch, they must come again as they did;
                other batches are an error, there and for a run that has finished.
            validation: Batches to evaluate after each epoch, giving "val_loss".
            metrics: By name, functions like the loss. On the validation batches each gives "val_<name>". See
                `evaluate` for those that need all outputs at once.
            callbacks: Each is called with the history after each epoch, and may return more figures for it.
            monitor: The figure that says which epoch is best.
            maximize: Whether more of it is better. Only usual names such as "val_loss" and "val_accuracy" need none.
            patience: Stops after this many epochs without a better figure.
            keep_best: Where to keep the best epoch: a snapshot of the store, or without one a file for `nn.load`.
            report_every: Also validates, calls the callbacks and adds to the history every so many steps.
                `patience` and `keep_best` then go by these reports.
        """
        if operator.index(epochs) < 0:
            raise ValueError(f"epochs must not be negative, got {epochs}")
        each = f"of {epochs} epochs" if epochs > 1 else None
        check_data("batches", batches, each)
        if validation is not None:
            check_data("validation", validation, each)
        watched = best.Monitor(monitor, maximize, patience, bool(keep_best))
        reporter = Reporter(report_every, validation, self._evaluator(metrics), callbacks, watched)
        start = Position(steps=self._optimizer.steps, earlier_batches=self._earlier_batches)
        with self._fitting(self._run, start, reporter, keep_best, epochs=epochs) as loop:
            position, plain = loop.run.position, self._group.unwrapped(batches)
            is_iterator = bool(epochs) and self._accept_iterator(plain, position)
            if loop.run.resumed and (position.epoch >= epochs or loop.has_given_up):
                if epochs and not is_iterator:
                    self._check_finished(loop.job, position, batches)
                self._say_finished(
                    f"epoch {position.epoch}", "epochs" if position.epoch >= epochs else "patience"
                )
            while (epoch := position.epoch) < epochs and loop.goes_on():
                number = epoch + (self._earlier_epochs if isinstance(plain, Batches) else 0)
                total = len(batches) if isinstance(batches, Sized) else self._last_length
                with self._bar(f"epoch {epoch + 1}/{epochs}", position.batch, total) as bar:
                    try:
                        work = self._group.epoch(loop.job, position, of_epoch(batches, number), is_iterator)
                        loop.train(work, bar, epoch % self._epochs_per_commit == 0 or epoch + 1 == epochs)
                    except OtherBatches:
                        raise ValueError(
                            f"run {self._run!r} stopped at batch {position.batch:,} of epoch {epoch + 1}, but these "
                            "batches do not begin with those that it has trained. To resume, give the same data in "
                            f"the same order and batch size, with any shuffle seeded by the epoch. {_NEW_RUN}"
                        ) from None
                if position.epoch > epoch:
                    self._last_length = position.last_batches
        return loop.history(position.epoch < epochs and loop.has_given_up)

    def fit_stream(
        self,
        source: Source,
        *,
        validation: Data | None = None,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callback] = (),
        monitor: str = "val_loss",
        maximize: bool | None = None,
        patience: int | None = None,
        keep_best: str | os.PathLike[str] | None = None,
        report_every: int | None = None,
        progressive: bool = False,
    ) -> History:
        """Trains until the source ends, and can be called again for more. Each batch counts once, across crashes.

        The other arguments are those of `fit`. It reports every `report_every` steps, and when the source ends.

        Args:
            source: `source(cursor)` yields `(batch, cursor)`, where the cursor is any JSON value that says where
                to go on after that batch. It is committed with the weights. The source is given that of the last
                trained batch, or None at first. With `comm`, it must be wrapped in `nn.distributed.Own`.
            progressive: Evaluates each batch before training on it. That gives "progressive_loss", and
                "progressive_<name>" for each metric, without `validation`.
        """
        if not callable(source) or not takes(source, 1):
            found = "one with other arguments" if callable(source) else type(source).__name__
            raise TypeError(
                f"source must be a function of the cursor that yields (batch, cursor); got {found}"
            )
        watched = best.Monitor(monitor, maximize, patience, bool(keep_best))
        reporter = Reporter(
            report_every, validation, self._evaluator(metrics), callbacks, watched, progressive
        )
        start = self._stream or Position(cursors=["null"] * self._group.size)
        earlier = self._earlier_batches - start.batch
        start = dataclasses.replace(start, steps=self._optimizer.steps, earlier_batches=earlier)
        # A stream has a position of its own, so that it can follow a `fit` under the same name.
        with self._fitting(f"{self._run}/stream", start, reporter, keep_best) as loop:
            position = loop.run.position
            if len(position.cursors) != self._group.size:
                raise ValueError(
                    f"the stream of run {self._run!r} has a cursor for each of {len(position.cursors)} processes, "
                    f"so it cannot go on with {self._group.size}; name a new run"
                )
            if loop.has_given_up:
                self._say_finished(f"step {position.steps}", "patience")
            else:
                with self._bar("stream", position.batch, None) as bar:
                    loop.train(self._group.stream(loop.job, position, source), bar)
        return loop.history(loop.has_given_up)

    def evaluate(self, batches: Data, metrics: Metrics | None = None) -> dict[str, float]:
        """The "loss", a dict loss's other entries, and each metric, with `training=False`, as means over all examples.

        A metric's node may have a value for each example, or be their mean.
        A metric that is not a mean is a pair `(score, outputs)`. `outputs` is a function like the loss, which gives
        one node or several. Each is joined over all batches, and `score` takes those arrays and gives a number:

            {"auc": (roc_auc_score, lambda x, y: (y, model(x)))}
        """
        check_data("batches", batches)
        with self._group.working(None), deferred, Workers(self._threads) as workers:
            self._align()
            return self._evaluator(metrics).run(self._group, workers, of_epoch(batches, 0))

    def predict(self, batches: Data, outputs: Callable[..., Any] | None = None) -> Any:
        """The model's outputs with `training=False`, joined along their first axis in the order of the batches.

        It gives an array for each node that the model gives, in the same tuples, lists and dicts.

        Args:
            batches: As for `fit`, but `nn.Batches` needs `shuffle=False`.
            outputs: A function of a batch's nodes to call instead of the model, such as `lambda x, y: model(x)`.
        """
        check_data("batches", batches)
        if isinstance(batches, np.ndarray) or is_shuffled(self._group.unwrapped(batches)):
            raise ValueError(
                "predict takes batches in the order of the examples: nn.Batches(x, batch_size=..., shuffle=False)"
            )
        function, static = self._model if outputs is None else outputs, self._static
        if isinstance(function, ag.Compiled):
            function, static = _uncompiled(function, ())
        with self._group.working(None), deferred, Workers(self._threads) as workers:
            self._align()
            return evaluation.predict(
                function, static, self._precision, self._group, workers, of_epoch(batches, 0)
            )

    def stop(self) -> None:
        """Makes `fit` or `fit_stream` return after the current step, as a callback or another thread may want."""
        self._stop_asked = True
        if (workers := self._workers) is not None:
            workers.stopping = True

    def _tables(self) -> list[TableParam]:
        entries = dict.fromkeys([*self._model.parameters(), *self._optimizer.parameters()])
        return [entry for entry in entries if isinstance(entry, TableParam)]

    def __getstate__(self) -> dict[str, Any]:
        if self._store is not None or isinstance(self._group, Ranks):
            raise TypeError("a Trainer with a store or comm cannot be copied or pickled; make a new one")
        return vars(self) | {"_workers": None, "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_team" in state:  # The first release pickled it, and lacked these.
            self._group, self._static, self._skip_nonfinite = state.pop("_team"), frozenset(), False
            self._stream, self._iterator, self._read_ahead = None, None, ReadAhead(0)
        self._trained_runs = set()
        vars(self).update(state)

    def _evaluator(self, metrics: Metrics | None) -> Evaluator:
        return Evaluator(self._loss, metrics or {}, self._static, self._precision)

    def _checked_loss(
        self, of_stream: bool, examples: ExampleCounter, reporter: Reporter
    ) -> Callable[..., Any]:
        loss = self._loss

        def inspect(batch: Sequence[Any], result: ag.Node, entries: Collection[str]) -> None:
            if self._group.size == 1:  # Of several ranks, only the first needs the callbacks.
                reporter.check_monitor(self._skip_nonfinite, entries)
            if result._recorder.tape.trainables().isdisjoint(self._optimizer.parameters()):
                raise ValueError(
                    "the loss uses none of the optimizer's Params; it takes a batch, and must call the model"
                )
            examples.learn(batch, result)

        def checked(*batch: Any) -> Any:
            check_batch(loss, batch, of_stream)
            returned = loss(*batch)
            result, entries = nested.loss_of(returned), entries_of(returned)
            if isinstance(result, ag.Node):
                with unwatched():  # A change in the Trainer's own state is no reason to record again.
                    inspect(batch, result, entries)
            means = {
                name: (x if x.dtype.kind == "f" else x.double()).detach().mean()
                for name, x in entries.items()
            }
            return (result, means) if means else result

        return checked

    def _accept_iterator(self, batches: Data, position: Position) -> bool:
        """Whether the batches are an iterator. A run can go on only with the iterator that it stopped on."""
        if not isinstance(batches, Iterator):
            return False
        if position.epoch or (batches is not self._iterator and (position.batch or position.ahead)):
            raise ValueError(
                f"run {self._run!r} has already trained {position.earlier_batches + position.batch:,} batches, and an "
                "iterator does not say whether it has them again. If it does, pass a function of the epoch that "
                f"makes it. If its batches are new, as a queue's are, use fit_stream. {_NEW_RUN}"
            )
        self._iterator = batches
        return True

    def _check_finished(self, job: Job, position: Position, batches: Data) -> None:
        """A finished run trains nothing, so this raises unless the batches are those that it ended with."""
        ended = dataclasses.replace(position)
        if not position.batch:  # Asking for more than the epoch had shows whether batches were added.
            more = position.last_batches + self._group.size
            ended = Position(epoch=position.epoch - 1, batch=more, checksums=position.last_checksums)
        try:
            if ended.checksums:
                interruptible(self._group.feed(job, ended, of_epoch(batches, ended.epoch), False).take)
        except OtherBatches:
            raise ValueError(
                f"run {self._run!r} has finished on other batches than these, so these would not be trained. "
                f"{_NEW_RUN}. To get its history alone, pass epochs=0"
            ) from None

    def _align(self, **settings: int) -> None:
        self._group.align(self._model, self._optimizer, threads=self._threads, **settings)

    @contextlib.contextmanager
    def _fitting(
        self,
        name: str,
        start: Position,
        reporter: Reporter,
        keep_best: str | os.PathLike[str] | None,
        **settings: int,
    ) -> Iterator[Loop]:
        model, optimizer, store, group = self._model, self._optimizer, self._store, self._group
        if store is not None and store.readonly:
            raise ValueError(f"the store {store.path} is read-only, so a run cannot be kept in it")
        reporter.monitor.check_direction()
        self._stop_asked = False
        with (
            group.working(self.stop),
            deferred,
            Run(store, name, start) as run,
            Workers(self._threads) as workers,
            self._cleaning_up(name, run, workers),
        ):
            place = None if keep_best is None else group.own_part(Path(keep_best))
            if place is not None:
                best.check_place(place, model, store, started=bool(run.position.history))
            optimizer.steps, optimizer.epoch = run.position.steps, run.position.epoch
            followed = Settings(model, optimizer)
            followed.restore(run.position.changes, is_new_program=name not in self._trained_runs)
            settings |= {"seed": self._seed, "accumulate": self._accumulate, "steps": optimizer.steps}
            self._align(**settings, report_every=reporter.every or 0, skip_nonfinite=self._skip_nonfinite)
            examples = ExampleCounter(self._static)
            checked = self._checked_loss(start.is_stream, examples, reporter)
            loss = ag.compile(
                checked, params=optimizer, seed=self._seed, static=self._static, precision=self._precision
            )
            ahead = functools.partial(self._read_ahead.over, self._tables(), loss)
            job = Job(
                loss,
                optimizer,
                workers,
                self._seed,
                self._accumulate,
                self._skip_nonfinite,
                store,
                ahead,
                examples,
                reporter.measure,
                [],
            )
            loop = Loop(
                job,
                group,
                run,
                reporter,
                followed,
                model,
                place,
                self._commit_every,
                lambda: self._stop_asked,
            )
            yield loop
            loop.check_kept()

    @contextlib.contextmanager
    def _cleaning_up(self, name: str, run: Run, workers: Workers) -> Iterator[None]:
        self._workers, steps = workers, run.position.steps
        try:
            yield
        except BaseException as error:
            if workers.idle:
                self._optimizer.zero_grad()
                if isinstance(error, KeyboardInterrupt | SystemExit) and self._store is not None:
                    self._store.commit()
                    error.add_note(
                        f"Run {self._run!r} is committed at step {run.position.steps:,}, and will resume there."
                    )
            raise
        finally:
            self._workers = None
            if run.position.steps != steps:
                self._trained_runs.add(name)
            if self._store is None:
                self._earlier_batches = run.position.earlier_batches + run.position.batch
                if run.position.is_stream:
                    self._stream = run.position
                else:
                    begun = run.position.epoch + 1 if run.position.batch else run.position.epoch
                    self._earlier_epochs += begun

    def _say_finished(self, when: str, more: str) -> None:
        if self._group.leads:
            message = f"Run {self._run!r} has finished, after {when}. Ask for more {more}, or name a new run."
            print(message, file=sys.stderr)

    def _bar(self, title: str, done: int, total: int | None) -> Any:
        from tqdm.auto import tqdm  # It is slow to import, and a program that only serves never needs it.

        return tqdm(
            desc=title,
            total=total,
            initial=done,
            unit="batch",
            disable=not self._progress,
            mininterval=0.1 if sys.stderr and sys.stderr.isatty() else 10,  # A log keeps every line.
        )


def _uncompiled(function: Callable[..., Any], static: Static) -> tuple[Callable[..., Any], frozenset[int]]:
    """The plain function, and the positions of its static arguments."""
    own: frozenset[int | str] = frozenset()
    if isinstance(function, ag.Compiled):
        own, function = function._static, function._function
    return function, frozenset(k for k in own | static_arguments(function, static) if isinstance(k, int))
