"""One epoch of sync training, with each round spread over the ranks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ag.backend import ROW_GRADIENTS, impl_of
from nn.core.param import Buffer
from nn.core.param_impl import ParamImpl
from nn.core.tree import impls
from nn.distributed import gradients
from nn.distributed.communicator import Communicator
from nn.distributed.lookups import LookupExchange
from nn.optim.optimizer import take_step
from nn.training.epoch import Computed, Feed, Job, SyncEpoch
from nn.training.position import Position, Result


class _Report(NamedTuple):
    """What a rank tells the others after a round."""

    results: list[Result]
    dense: bytes
    has_rows: bool
    has_effects: bool
    finished: bool
    stopping: bool


class RanksEpoch(SyncEpoch):
    """Every decision rests on the reports of all ranks, so all make it alike."""

    def __init__(
        self, job: Job, position: Position, feed: Feed, communicator: Communicator, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(job, position, feed)
        self._communicator, self._buffers = communicator, buffers
        self._shards = [shard for shard in communicator.shards if shard.is_open]
        self._entries = impls(job.optimizer.parameters())
        self._params = [entry for entry in self._entries if isinstance(entry, ParamImpl)]
        exchange = LookupExchange(communicator, job.workers.count)
        self._participating = exchange.participating if self._shards else contextlib.nullcontext
        self._reports: list[_Report] = []

    @property
    def finished(self) -> bool:
        return all(report.finished for report in self._reports)

    def _should_pause(self) -> bool:
        return self.finished or any(report.stopping for report in self._reports)

    def _turn(self) -> None:
        with self._participating():
            super()._turn()

    def _deliver(self, computed: Sequence[Computed]) -> None:
        effects = [effect for _, held in computed for effect in held.effects]
        for _, held in computed:
            held.deliver()
        report = _Report(
            [result for result, _ in computed],
            gradients.dense_flags(self._params),
            any(entry.cell.words[ROW_GRADIENTS] for entry in self._entries),
            bool(effects),
            self.feed.finished,
            self.job.workers.stopping or self.position.steps + 1 >= self.last_step,
        )
        self._reports = list(map(_Report._make, self._communicator.gather("ending a round", tuple(report))))
        for report in self._reports:
            self._results += report.results
        if any(report.has_effects for report in self._reports):
            self._effects.append(functools.partial(self._apply_in_order, effects))

    def _apply_in_order(self, effects: list[Callable[[], None]]) -> None:
        """Running statistics take the batches one after another, as they would in one process."""

        def adopt(values: dict[int, np.ndarray]) -> None:
            for k, value in values.items():
                self._buffers[k].replace_value(value)

        def advance(values: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            before = [impl_of(buffer).version() for buffer in self._buffers]
            adopt(values)
            for effect in effects:
                effect()
            changed = enumerate(self._buffers)
            return {k: buffer.value for k, buffer in changed if impl_of(buffer).version() != before[k]}

        adopt(self._communicator.relay("updating buffers", {}, advance))

    def _update(self, scale: float) -> None:
        communicator, optimizer, tables = self._communicator, self.job.optimizer, None
        gradients.add_dense(communicator, self._params, [report.dense for report in self._reports])
        if any(report.has_rows for report in self._reports):
            tables = gradients.check_tables(
                communicator, optimizer, gradients.send_rows(communicator, self._entries)
            )
        try:
            take_step(optimizer, scale, tables)
        # All ranks have the same dense gradients, so none has changed anything.
        except FloatingPointError:
            raise
        except BaseException:
            for shard in self._shards:
                shard.torn = True
            raise

    def _advance(self, results: list[Result], steps: int) -> None:
        super()._advance(results, steps)
        # Numbers have gaps once a rank has run out of its own batches.
        self.position.batch, self.position.ahead = max(results)[0] + 1, []
