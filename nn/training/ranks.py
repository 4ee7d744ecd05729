"""The ranks of a communicator, as a Trainer's group."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import storage
from nn.core import tree
from nn.core.module import Module
from nn.core.param import Buffer, Param
from nn.core.tree import Entry
from nn.distributed.checkpoints import shard_path
from nn.distributed.communicator import communicator_of, known_to_all
from nn.distributed.dense import gather_state
from nn.distributed.exchange import Exchange, without_exchange
from nn.distributed.own import Own
from nn.optim import Optimizer
from nn.training.data import Data, of_epoch
from nn.training.epoch import Epoch, Job
from nn.training.feed import Feed, Numbered, numbered, protected
from nn.training.group import ProcessGroup
from nn.training.interrupts import noting_interrupts
from nn.training.position import Position
from nn.training.ranks_epoch import RanksEpoch
from nn.training.settings import settings_of
from nn.training.stream import Source, Stream
from nn.training.workers import Workers

T = TypeVar("T")


class Ranks(ProcessGroup):
    commits_during_work = False  # A commit involves all ranks.

    def __init__(self, comm: Any, mode: str, store: storage.Store | None) -> None:
        self._communicator = communicator_of(comm)
        if mode != "sync":
            raise ValueError("ranks take each step together, so with comm= the mode must be 'sync'")
        if store is not None and not self._is_shard(store):
            raise ValueError(f"with comm=, open the store as nn.distributed.Shard(path, comm); got {store!r}")
        self._store, self.leads, self.size = store, self._communicator.rank == 0, self._communicator.size
        self._buffers: list[Buffer] = []

    def _is_shard(self, store: storage.Store) -> bool:
        return any(shard.store() is store for shard in self._communicator.shards)

    @contextlib.contextmanager
    def working(self, stop: Callable[[], None] | None) -> Iterator[None]:
        noting = noting_interrupts(stop) if stop else contextlib.nullcontext(list[int]())
        try:
            with self._communicator.together("leaving the Trainer"), noting as noted:
                yield
                if self.any(bool(noted)):
                    raise known_to_all(KeyboardInterrupt())
        except BaseException:
            with contextlib.suppress(Exception):  # A rank may be gone. The first error is the one to report.
                gather_state(self._communicator)
            raise

    def _warn_of_crowding(self, threads: int) -> None:
        cores = self._communicator.gather("counting cores", self._communicator.cores)
        if self.leads and threads > min(cores):
            warnings.warn(
                f"rank {cores.index(min(cores))} has {threads} threads but {min(cores)} of its machine's cores, so "
                "they will take turns. Use fewer threads or fewer ranks on a machine. Open MPI binds a rank to one "
                "core unless mpiexec is given --bind-to none",
                RuntimeWarning,
                stacklevel=2,
            )

    def align(self, model: Module, optimizer: Optimizer, **settings: int) -> None:
        trained = optimizer.parameters()
        for entry in trained:
            if not isinstance(entry, Param) and entry.requires_grad and not self._is_shard(entry.table.store):
                raise ValueError(
                    f"{entry._label} would be trained differently on each rank. "
                    "Open its store as nn.distributed.Shard(path, comm), or freeze it"
                )
        _check_rules(optimizer)
        others = [(f"the optimizer's Param {k}", entry) for k, entry in enumerate(trained)]
        named = tree.once([*tree.named_state(model), *others])
        params = [entry for _, entry in named if isinstance(entry, Param) and entry._share is None]
        self._buffers = [param for param in params if isinstance(param, Buffer)]
        order = {entry: k for k, entry in enumerate(trained)}
        facts = [f"{name}={value}" for name, value in settings.items()]
        facts += [_describe(path, entry, order.get(entry)) for path, entry in named]
        self._check_alike([*facts, f"the optimizer {type(optimizer).__name__}"])
        self.check_settings(optimizer)
        self._warn_of_crowding(settings["threads"])
        digests = self._communicator.gather("comparing weights", list(map(_digest, params)))
        for param, *found in zip(params, *digests, strict=True):
            if len(set(found)) > 1:
                value, payload = self._communicator.broadcast("sharing weights", param._snapshot())
                if not self.leads:
                    param.replace_value(value)
                    param.set_payload(payload)

    def check_settings(self, optimizer: Optimizer) -> None:
        self._check_alike([f"{name}={value}" for name, value in settings_of(optimizer).items()])

    def unwrapped(self, batches: Data) -> Data:
        return batches._batches if isinstance(batches, Own) else batches

    def _check_alike(self, facts: list[str]) -> None:
        leaders = self.from_leader(facts)
        for ours, theirs in itertools.zip_longest(facts, leaders, fillvalue="nothing"):
            if ours != theirs:
                raise ValueError(
                    f"all ranks must train alike, but rank {self._communicator.rank} has {ours} "
                    f"where rank 0 has {theirs}"
                )

    def any(self, flag: bool) -> bool:
        return any(self._communicator.gather("deciding whether to go on", flag))

    def from_leader(self, value: T) -> T:
        return self._communicator.broadcast("hearing from rank 0", value)

    def own_part(self, place: Path) -> Path | None:
        if self._store is None:
            return place if self.leads else None
        if place.parent.is_dir():
            place.mkdir(exist_ok=True)
        return shard_path(place, self._communicator.rank)

    def feed(self, job: Job, position: Position, batches: Iterable[Any], is_iterator: bool) -> Feed:
        if position.ahead:
            raise ValueError(
                "the run was cut off while async threads trained batches out of order, which ranks cannot take up. "
                "Resume it in one process until its epoch ends, or name a new run"
            )
        if isinstance(batches, Own):
            own = of_epoch(self.unwrapped(batches), 0)
            pairs = self._untrained(
                job, position, own, is_iterator, part=self._communicator.rank, parts=self.size
            )
            return self._own_feed(protected(pairs, own, job.loss._static))
        return self._shared_feed(
            functools.partial(self._untrained, job, position, batches, is_iterator),
            batches,
            job.loss._static,
            position.batch,
            job.workers.count,
        )

    def epoch(self, job: Job, position: Position, batches: Iterable[Any], is_iterator: bool) -> Epoch:
        feed = self.feed(job, position, batches, is_iterator)
        return RanksEpoch(job, position, feed, self._communicator, self._buffers)

    def stream(self, job: Job, position: Position, source: Source) -> Epoch:
        if not isinstance(source, Own) or not callable(self.unwrapped(source)):
            raise ValueError(
                "ranks that read one stream may see it end at different batches, so with comm= each must read "
                "a part of its own: pass nn.distributed.Own(source)"
            )
        rank, size = self._communicator.rank, self.size
        stream = Stream(of_epoch(self.unwrapped(source), json.loads(position.cursors[rank])))
        first_round = math.ceil(position.batch / size)
        own = stream.numbered(first_round * size + rank, size)
        feed = Feed(without_exchange(protected(own, source, job.loss._static)), stream.cursors)
        return RanksEpoch(job, position, feed, self._communicator, self._buffers)

    def map(
        self, workers: Workers, function: Callable[..., T], batches: Iterable[Any], static: Set[int | str]
    ) -> list[T]:
        if isinstance(batches, Own):
            own = of_epoch(self.unwrapped(batches), 0)
            feed = self._own_feed(protected(numbered(own), own, static))
        else:
            feed = self._shared_feed(functools.partial(numbered, batches, 0), batches, static, 0, 1)
        results = dict[int, T]()
        exchange = Exchange(self._communicator, workers.count)

        def work() -> None:
            with exchange.participating():
                feed.drain(workers, function, results)

        workers.run(work)
        gathered = self._communicator.gather("ending an evaluation", list(results.items()))
        return [result for _, result in sorted(itertools.chain(*gathered))]

    def _own_feed(self, pairs: Numbered) -> Feed:
        rank, size = self._communicator.rank, self.size
        return Feed(without_exchange((number * size + rank, batch) for number, batch in pairs))

    def _shared_feed(
        self,
        read: Callable[[Callable[[int], bool]], Numbered],
        origin: object,
        static: Set[int | str],
        start: int,
        run: int,
    ) -> Feed:
        """Ranks take `run` batches each in turn, so that going through the ranks keeps the batches' order.

        `read` gives the batches from `start` on whose numbers are wanted.
        """

        def is_ours(number: int) -> bool:
            return (number - start) // run % self.size == self._communicator.rank

        def by_rounds(pairs: Numbered) -> Numbered:
            """Reads whole rounds, so that a stop leaves every rank's iterator at the same batch."""
            while True:
                ours = (pair for pair in itertools.islice(pairs, run * self.size) if is_ours(pair[0]))
                if not (taken := list(protected(ours, origin, static))):
                    return
                yield from taken

        if isinstance(origin, Sequence):
            return Feed(without_exchange(protected(read(is_ours), origin, static)))
        return Feed(without_exchange(by_rounds(read(lambda number: True))))


def _check_rules(optimizer: Optimizer) -> None:
    for entry, (rule, _) in optimizer._stepper().owners.items():
        is_split = isinstance(entry, Param) and entry._share is not None and entry.requires_grad
        if is_split and not rule.is_elementwise(whole_rows=len(entry._cell.shape) == 2):
            raise ValueError(
                f"{entry._label} is split over the ranks, but {rule.label} or its constraint may need all of it "
                "at once. Give it a rule such as SGD, Adagrad or Adam, with nn.optim.Combined"
            )


def _describe(path: str, entry: Entry, number: int | None) -> str:
    if isinstance(entry, Param):
        share, form = entry._share, str(entry._plan.spec)
        if share is not None:
            form = f"a share of {entry.dtype}{[share.rows, *entry.shape[1:]]}"
    else:
        settings = dataclasses.asdict(entry.table._open_table.settings)
        del settings["key_type"]  # A shard without rows has no type of key yet.
        form = f"{entry._label} with {', '.join(f'{k}={x!r}' for k, x in settings.items())}"
    role = f"trained as number {number}" if entry.requires_grad and number is not None else "fixed"
    return f"{path} ({form}, {role})"


def _digest(param: Param) -> bytes:
    value, payload = param._snapshot()
    digest = hashlib.sha256(repr(payload and payload[:2]).encode())
    for array in (value, *(payload.data.values() if payload else ())):
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()[:16]
