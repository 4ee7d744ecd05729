"""One epoch of sync training, with each round spread over the ranks."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.backend import Pending
from nn.core.param import Buffer, Param
from nn.distributed import gradients
from nn.distributed.bucket import LARGE_BYTES
from nn.distributed.communicator import Communicator
from nn.distributed.dense import DenseStep, flags_of, gather_state
from nn.distributed.exchange import Exchange
from nn.distributed.products import servers_of
from nn.optim.stepper import Division
from nn.training.epoch import Job, SyncEpoch, Undelivered
from nn.training.feed import Feed
from nn.training.position import BatchResult, Position


class _Report(NamedTuple):
    """What a rank tells the others after a round."""

    results: list[BatchResult]
    dense: bytes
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
        self._entries = job.optimizer.parameters()
        params = [entry for entry in self._entries if isinstance(entry, Param)]
        replicated = [param for param in params if param._share is None]
        small = {param for param in replicated if param._cell.nbytes < LARGE_BYTES}
        if sum(param._cell.nbytes for param in small) * (communicator.size - 1) > LARGE_BYTES:
            small.clear()  # Sending all of them to every rank would take longer than a sum in ranges.
        self._summed = [param for param in replicated if param not in small]
        self._gradients = gradients.Gradients(communicator.size, self._entries, small)
        # The messages with the gradients for the next step.
        self._received: list[tuple[np.ndarray, Any]] = []
        self._split = [param for param in params if param._share is not None]
        self._layers = servers_of(communicator)
        for layer in self._layers:
            layer.forget()  # An error may have ended an earlier round.
        self._exchange = Exchange(communicator, job.workers.count, concludes=False)
        # A layer that was dropped may be collected on one rank sooner than on another, so all ranks decide.
        has_servers = bool(self._layers) or any(shard.is_open for shard in communicator.shards)
        is_needed = any(communicator.gather("starting an epoch", has_servers))
        self._participating = self._exchange.participating if is_needed else contextlib.nullcontext
        self._reports: list[_Report] = []
        self._dense: DenseStep | None = None

    @property
    def finished(self) -> bool:
        return all(report.finished for report in self._reports)

    def _should_pause(self) -> bool:
        return self.finished or any(report.stopping for report in self._reports)

    def _turn(self) -> None:
        with self._participating():
            super()._turn()

    def _compute(self, number: int, arguments: tuple[Any, ...], held: Pending | None) -> BatchResult:
        self._exchange.batch = number
        return super()._compute(number, arguments, held)

    def _deliver(self, computed: Sequence[Undelivered]) -> None:
        effects = [effect for _, held in computed for effect in held.effects]
        for _, held in computed:
            held.deliver()
        if not self._rounds:
            for param in self._split:
                if param._cell.native.has_gradient and param._cell.gradient.any():
                    raise ValueError(
                        f"the loss uses {param._label} outside its SplitLinear, but a rank has only its own rows. "
                        "For a penalty on its size, give the optimizer weight_decay="
                    )
        report = _Report(
            [result for result, _ in computed],
            flags_of(self._summed, self.job.optimizer._stepper().owners) if self._summed else b"",
            bool(effects),
            self.feed.finished,
            self.job.workers.stopping or self.position.steps + 1 >= self.last_step,
        )
        # If a step is sure to follow, its gradients go with the report.
        notes, is_last = (
            [pickle.dumps(tuple(report))] * self._communicator.size,
            self._rounds + 1 >= self.job.accumulate,
        )
        received = self._exchange.conclude(
            (self._gradients.take if is_last else self._gradients.notes_alone)(notes)
        )
        self._received = received if is_last else []
        self._reports = [_Report._make(note) for _, note in received]
        for report in self._reports:
            self._results += report.results
        for layer in self._layers:
            layer.deliver({result[0] for result in self._results if result[1] is not None}, self._split)
        if any(report.has_effects for report in self._reports):
            self._effects.append(functools.partial(self._apply_in_order, effects))

    def _apply_in_order(self, effects: list[Callable[[], None]]) -> None:
        """Running statistics take the batches one after another, as they would in one process."""

        def adopt(values: dict[int, np.ndarray]) -> None:
            for k, value in values.items():
                self._buffers[k].replace_value(value)

        def advance(values: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            before = [buffer._version() for buffer in self._buffers]
            adopt(values)
            for effect in effects:
                effect()
            changed = enumerate(self._buffers)
            return {k: buffer.value for k, buffer in changed if buffer._version() != before[k]}

        if not self._failed:  # The other ranks must hear of an error before any other call.
            adopt(self._communicator.relay("updating buffers", {}, advance))

    def _update(self, scale: float) -> None:
        communicator, optimizer = self._communicator, self.job.optimizer
        received = self._received or self._exchange.conclude(self._gradients.take([]))
        flags = [report.dense for report in self._reports]
        if self._dense is None or self._dense.flags != flags:
            self._dense = DenseStep(communicator, self._summed, flags)
        dense, split = self._dense, [param for param in self._split if param._cell.native.has_gradient]
        parts = dense.add_up() + [(param, param._cell.gradient) for param in split]
        is_taken, division = False, None
        try:
            may_overflow = self._gradients.add([message for message, _ in received])
            if dense.ranges or self._split or may_overflow or optimizer.clip_grad_norm is not None:
                drafts = dict(zip(dense.ranges, dense.drafts.open(), strict=True))
                counted = gradients.check_parts(communicator, optimizer, parts + self._gradients.of_tables())
                ranges = dense.ranges | {param: slice(0, param._cell.size) for param in split}
                division = Division(ranges, drafts, counted)
            self._take_step(scale, division, dense)
            is_taken = True
        finally:
            self._gradients.discard()
            if dense.ranges:
                dense.drafts.close(publish=is_taken)

    def _take_step(self, scale: float, division: Division | None, dense: DenseStep) -> None:
        if division:
            self._communicator.divided |= dict.fromkeys(division.drafts)
        try:
            self.job.optimizer._step(scale, division)
            if division and division.drafts:
                dense.share(tuple(division.drafts.values()))
        except FloatingPointError:
            raise  # All ranks have the gradient that is the cause, so none has changed anything.
        except BaseException:
            self._failed = True
            self._communicator.tear_shards()
            raise

    def _end_round(self) -> None:
        super()._end_round()
        if not self._going and not self._failed:
            gather_state(self._communicator)

    def _advance(self, results: list[BatchResult], steps: int) -> None:
        super()._advance(results, steps)
        # Numbers have gaps once a rank has run out of its own batches.
        self.position.batch, self.position.ahead = max(results)[0] + 1, []
