"""One epoch of sync training, with each round spread over the ranks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ag.host import Later
from ag.native import cell
from nn.distributed import gradients
from nn.distributed.link import Link
from nn.distributed.lookups import Meeting, open_shards
from nn.param import Buffer, Param
from nn.sparse.gradient import RowGradient
from nn.training.epoch import Computed, Feed, Job, SyncEpoch
from nn.training.position import Position


class _Report(NamedTuple):
    """What a rank tells the others after a round."""

    results: list[tuple[float, int]]
    last_batch: int
    dense: bytes
    has_rows: bool
    has_effects: bool
    finished: bool
    stopping: bool


class RanksEpoch(SyncEpoch):
    """Every decision rests on the reports of all ranks, so all make it alike."""

    def __init__(
        self, job: Job, position: Position, feed: Feed, link: Link, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(job, position, feed)
        self._link, self._buffers, self._shards = link, buffers, open_shards(link)
        self._entries = job.optimizer.parameters()
        self._params = [entry for entry in self._entries if isinstance(entry, Param)]
        meeting = Meeting(link, job.workers.count)
        self._attended = meeting.attended if self._shards else contextlib.nullcontext
        self._reports: list[_Report] = []
        self._last_batch = position.batch - 1

    @property
    def finished(self) -> bool:
        return all(report.finished for report in self._reports)

    def _should_pause(self) -> bool:
        return self.finished or any(report.stopping for report in self._reports)

    def _turn(self) -> None:
        with self._attended():
            super()._turn()

    def _deliver(self, computed: list[Computed]) -> None:
        effects: Later = []
        for _, _, (dense, *others) in computed:
            dense()
            for action in others:
                if _delivers_rows(action):
                    action()
                else:
                    effects.append(action)
        report = _Report(
            [result for _, result, _ in computed],
            computed[-1][0] if computed else -1,
            gradients.dense_flags(self._params),
            any(entry._rows for entry in self._entries),
            bool(effects),
            self.feed.finished,
            self.job.workers.stopping or self.position.steps + 1 >= self.last_step,
        )
        self._reports = list(map(_Report._make, self._link.gather("ending a round", tuple(report))))
        for report in self._reports:
            self._results += report.results
            self._last_batch = max(self._last_batch, report.last_batch)
        if any(report.has_effects for report in self._reports):
            self._apply_in_order(effects)

    def _apply_in_order(self, effects: Later) -> None:
        """Running statistics take the batches one after another, as they would in one process."""

        def adopt(values: dict[int, np.ndarray]) -> None:
            for k, value in values.items():
                self._buffers[k].replace_value(value)

        def advance(values: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            before = [buffer._cell.words[cell.CHANGES] for buffer in self._buffers]
            adopt(values)
            for effect in effects:
                effect()
            changed = enumerate(self._buffers)
            return {k: buffer.value for k, buffer in changed if buffer._cell.words[cell.CHANGES] != before[k]}

        adopt(self._link.relay("updating buffers", {}, advance))

    def _step(self) -> None:
        link, optimizer, tables = self._link, self.job.optimizer, None
        gradients.add_dense(link, self._params, [report.dense for report in self._reports])
        if any(report.has_rows for report in self._reports):
            tables = gradients.check_tables(link, optimizer, gradients.send_rows(link, self._entries))
        try:
            optimizer._step(1 / len(self._results), tables)
        except FloatingPointError:  # All ranks have the same dense gradients, so none has changed anything.
            raise
        except BaseException:
            for shard in self._shards:
                shard._torn = True
            raise
        self.position.advance(self._results, optimizer)
        self.position.batch = self._last_batch + 1  # Numbers have gaps once a rank has run out of its own.


def _delivers_rows(action: Callable[[], None]) -> bool:
    return isinstance(action, functools.partial) and any(isinstance(x, RowGradient) for x in action.args)
