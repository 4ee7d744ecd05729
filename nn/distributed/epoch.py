"""One epoch of sync training, with each round spread over the ranks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ag.native import cell
from nn.distributed import gradients
from nn.distributed.link import Link
from nn.distributed.lookups import Meeting, open_shards
from nn.param import Buffer, Param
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
        self, job: Job, position: Position, feed: Feed, link: Link, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(job, position, feed)
        self._link, self._buffers, self._shards = link, buffers, open_shards(link)
        self._entries = job.optimizer.parameters()
        self._params = [entry for entry in self._entries if isinstance(entry, Param)]
        meeting = Meeting(link, job.workers.count)
        self._attended = meeting.attended if self._shards else contextlib.nullcontext
        self._reports: list[_Report] = []

    @property
    def finished(self) -> bool:
        return all(report.finished for report in self._reports)

    def _should_pause(self) -> bool:
        return self.finished or any(report.stopping for report in self._reports)

    def _turn(self) -> None:
        with self._attended():
            super()._turn()

    def _deliver(self, computed: Sequence[Computed]) -> None:
        effects = [effect for _, held in computed for effect in held.effects]
        for _, held in computed:
            held.deliver()
        report = _Report(
            [result for result, _ in computed],
            gradients.dense_flags(self._params),
            any(entry._rows for entry in self._entries),
            bool(effects),
            self.feed.finished,
            self.job.workers.stopping or self.position.steps + 1 >= self.last_step,
        )
        self._reports = list(map(_Report._make, self._link.gather("ending a round", tuple(report))))
        for report in self._reports:
            self._results += report.results
        if any(report.has_effects for report in self._reports):
            self._apply_in_order(effects)

    def _apply_in_order(self, effects: list[Callable[[], None]]) -> None:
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

    def _step(self, scale: float) -> None:
        link, optimizer, tables = self._link, self.job.optimizer, None
        results, self._results = self._results, []
        gradients.add_dense(link, self._params, [report.dense for report in self._reports])
        if any(report.has_rows for report in self._reports):
            tables = gradients.check_tables(link, optimizer, gradients.send_rows(link, self._entries))
        with self._between_commits:
            try:
                optimizer._step(scale, tables)
            except (
                FloatingPointError
            ):  # All ranks have the same dense gradients, so none has changed anything.
                raise
            except BaseException:
                for shard in self._shards:
                    shard._torn = True
                raise
            self.position.advance(results, optimizer.steps)
            # Numbers have gaps once a rank has run out of its own batches.
            self.position.batch, self.position.ahead = max(results)[0] + 1, []
