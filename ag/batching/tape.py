"""The tape of `Graph(batch=True)`: it forms batches for the forward pass, and takes them back in the backward pass."""

import bisect
import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ag.batching.agenda import arrange
from ag.batching.batch import Batch
from ag.native.memory import address, aligned_bytes
from ag.runtime import backward, executor, layout
from ag.runtime.backward import NONE
from ag.runtime.layout import COLUMN
from ag.runtime.plan import Plan
from ag.runtime.span import Span
from ag.runtime.tape import Block, Tape

_INTEGERS = 512  # In one block.
_MOST_AT_FIRST = 1 << 15  # Rows.


class _Run(NamedTuple):
    """How the rows from `start` on were computed. Those from `stop` on have been computed again since."""

    start: int
    stop: int
    order: np.ndarray
    batches: list[Batch]
    places: np.ndarray  # For each row, its place in `order`.
    batch_of: np.ndarray  # For each row, the place of its batch in `batches`, or NONE.


def _new_run(start: int, order: np.ndarray, batches: list[Batch]) -> _Run:
    places, batch_of = np.empty(len(order), np.int64), np.full(len(order), NONE)
    places[order - start] = np.arange(len(order))
    for number, batch in enumerate(batches):
        batch_of[batch.members - start] = number
    return _Run(start, start + len(order), order, batches, places, batch_of)


@functools.lru_cache(4096)
def _shared_operands(plan: Plan) -> list[int] | None:
    """The positions of those that must be the same in all members of a batch. None if it is not batched."""
    stacking = plan.stacking(1)
    return stacking and [source for source, _, stacked in stacking.operands if stacked is None]


class BatchTape(Tape):
    """Rows have one *signature* if they have the same plan and shared operands, and look up in the same way."""

    # The rows and operands of the last one that ran. The next starts with such room, since growing takes time.
    _usual_size = 0, 0

    def __init__(self) -> None:
        super().__init__()
        rows, operands = BatchTape._usual_size
        self._grow(max(rows + rows // 4, self._row_room), max(operands + operands // 4, self._operand_room))
        self._new_integers()
        self._runs: list[_Run] = []
        self._running: dict[int, Batch] = {}  # Those of the last pass, by their first rows.
        self._stacked_gradients = np.empty(0, np.uint8)

    def _new_integers(self) -> None:
        memory = np.empty(_INTEGERS, np.int64)
        self._integers = memory.data, Block(memory), address(memory), iter(range(_INTEGERS))

    def append_integer(self, plan: Plan, value: int) -> int:
        """They share blocks, since an array for each key would cost as much as a call of an `ag.function`."""
        integers, block, at, free = self._integers
        if (k := next(free, None)) is None:
            self._new_integers()
            return self.append_integer(plan, value)
        integers[k] = value
        return self.append(plan, (), block, at + 8 * k)

    def compute(self, start: int, stop: int, keeps: bool) -> Span:
        """As `compute_in_order`. With `keeps`, the batches stay for a backward pass."""
        BatchTape._usual_size = min(stop, _MOST_AT_FIRST), min(self._operand_count, 2 * _MOST_AT_FIRST)
        span = Span(self, start, stop, keeps)
        order, groups = arrange(self, start, self._signatures(span))
        batches = [Batch(self, order[begin:end]) for begin, end in groups]
        for batch in batches:
            span.kernels[batch.members - start] = 0
        lookups = span.lookups()
        for i in lookups[span.kernels[lookups - start] != 0].tolist():
            self.load_lookup(i)
        for batch in batches:
            span.kernels[batch.first - start] = batch.forward(self)
        self._running = {batch.first: batch for batch in batches}
        span.run(order)
        self._running = {}
        if keeps:
            self._runs.append(_new_run(start, order, batches))
        return span

    def _signatures(self, span: Span) -> np.ndarray:
        signatures, numbers = np.full(span.stop - span.start, NONE), dict[Hashable, int]()
        for number, plan in enumerate(span.plans):
            if plan.kind not in (layout.KERNEL, layout.LOOKUP) or (shared := _shared_operands(plan)) is None:
                continue
            rows = span.rows_where(span.plan_numbers == number)
            columns = (
                self.operand_list[np.add.outer(shared, self.rows[rows, COLUMN.first_operand])].tolist()
                if shared
                else []
            )
            if plan.kind == layout.LOOKUP:
                columns.append([self.lookups[i].signature for i in rows.tolist()])
            # Most often all rows share the same, and one key stands for them all.
            varying = [column for column in columns if column.count(column[0]) < len(column)]
            keys = zip(*varying, strict=True) if varying else [()]
            signatures[rows - span.start] = [numbers.setdefault((number, key), len(numbers)) for key in keys]
        return signatures

    def forget_from(self, row: int) -> None:
        """The rows from this one on are about to be computed, perhaps again."""
        self._running = {}
        while self._runs and self._runs[-1].start >= row:
            self._runs.pop()
        if self._runs and self._runs[-1].stop > row:
            self._runs[-1] = self._runs[-1]._replace(stop=row)

    def load_lookup(self, i: int) -> None:
        """Calls of an `ag.function` share one `Lookup` here, since few of them will run by themselves."""
        self.attach(i, self.lookups[i].copy())
        super().load_lookup(i)

    def slow_path(self, i: int, status: int) -> None:
        if (batch := self._running.get(i)) is None:
            return super().slow_path(i, status)
        if batch.lookup is None:  # The graph then runs the members singly, and the one at fault says why.
            raise ValueError(
                f"{self.plans[i].name}: one of {len(batch.members)} batched operators has failed"
            )

        def operand(k: int) -> Any:
            return np.stack([self.value(self.operands(member)[k]) for member in batch.members.tolist()])

        self._in_host(batch.lookup.slow_path, status, operand)

    def keeps_gradient(self, i: int) -> bool:
        return self.plans[i].kind != layout.KERNEL or not self.rows[i, COLUMN.has_no_node]

    def _in_reverse(self, reached: np.ndarray) -> tuple[np.ndarray, list[Batch], np.ndarray]:
        """These rows in the reverse order of the forward pass, which keeps members together.

        It also gives batches, and for each of the rows the place of its own among them. Its time does not grow
        with the rows that are not reached.
        """
        order, batches, batch_of = np.sort(reached), list[Batch](), np.empty(len(self.plans), np.int64)
        batch_of[order] = NONE
        end = len(order)
        while end and (
            k := bisect.bisect_right(self._runs, order[end - 1], key=operator.attrgetter("start"))
        ):
            run = self._runs[k - 1]
            end, last = np.searchsorted(order[:end], (run.start, run.stop)).tolist()
            rows = order[end:last]
            own = run.batch_of[rows - run.start]
            batch_of[rows] = np.where(own == NONE, NONE, own + len(batches))
            batches += run.batches
            rows[:] = run.order[np.sort(run.places[rows - run.start])]
        return order[::-1].copy(), batches, batch_of

    def _lay_out(
        self, schedule: np.ndarray, reached: np.ndarray, lookups: list[int]
    ) -> tuple[int, int, list[int]]:
        """Members that get no gradient are left out of their batch. Zeros would spread their NaNs, and train rows."""
        order, batches, batch_of = self._in_reverse(reached)
        count = len(self.plans)
        found = np.empty(len(batches), backward.FoundBatch.dtype)
        first_free, (next_free, members) = np.full(backward.SIZES, NONE), np.empty((2, count), np.int64)
        steps, listed, nbytes = backward.lay_out_natively.call(
            self.rows_at, self.operand_list, order, executor.kernel("clear"), address(schedule), batch_of, members,
            address(found), first_free, next_free,
        )  # fmt: skip
        running, begin = {}, 0
        for number, position, end in zip(
            *(found[name][:listed].tolist() for name in ("number", "position", "end")), strict=True
        ):
            batch = batches[number]
            is_whole = end - begin == len(batch.members)
            running[position], begin = batch if is_whole else batch.part(self, members[begin:end]), end
        self._running = {batch.first: batch for batch in running.values()}
        self._stacked_gradients = aligned_bytes(max((batch.nbytes for batch in running.values()), default=0))
        for position, batch in running.items():
            schedule[position] = batch.backward(self, self._stacked_gradients), batch.first
        batch_of[list(self._running)] = NONE  # A batch of lookups delivers through its first row.
        delivering = np.array(lookups, np.int64)
        return steps, nbytes, delivering[batch_of[delivering] == NONE].tolist()
