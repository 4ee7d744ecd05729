"""Gives the rows of a graph's tape their values and gradients. It knows no nodes."""

import bisect
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.batching.tape import BatchTape
from ag.native.memory import BYTE, address
from ag.runtime import anomalies, executor, layout
from ag.runtime.cell import Pin
from ag.runtime.host import NOTHING_PENDING, Pending
from ag.runtime.plan import Plan
from ag.runtime.span import compute_in_order
from ag.runtime.tape import BackwardPass, Tape, Timer
from ag.runtime.template import Template

_FEWEST_ROWS = 16  # Fewer take less time one by one than it takes to make a schedule of them.


class Computation:
    """A tape, and how far it has been computed. With `keeps`, values stay for a backward pass."""

    keeps: bool
    lazy: bool
    batch: bool

    def _start(self) -> None:
        self.tape = BatchTape() if self.batch else Tape()
        self.step_starts = [0]  # The first row of each time step.
        self.totals: dict[int, np.ndarray] = {}  # The gradients of variables.
        self._immediate = not self.lazy  # Whether a row is computed as it is recorded.
        self._computed = 0  # Without `_immediate`, the rows before this one have their values.
        # Without `keeps`, rows that wait to be computed keep their own node and their operands alive.
        # Each entry has the last of some rows, those nodes, and the rows among them that have no node.
        self._waiting: deque[tuple[int, object, Sequence[int]]] = deque()

    def step_of(self, i: int) -> int:
        return bisect.bisect_right(self.step_starts, i) - 1

    def outdate(self, row: int) -> None:
        """Leaves the rows from this one on to `compute`."""
        computed = len(self.tape.plans) if self._immediate else self._computed
        self._immediate, self._computed = False, min(computed, row)

    def set_timer(self, timer: Timer | None) -> None:
        self.tape.timer = timer
        self.outdate(len(self.tape.plans))

    def _compute_from(self, first: int) -> None:
        """Computes the rows that an eager graph has just been given."""
        self.outdate(first)
        self.compute(len(self.tape.plans))

    def _take_back(self, first: int) -> None:
        """Drops the rows from this one on, whose recording has failed or was interrupted."""
        while len(self.tape.plans) > first:
            self.tape.pop()
        self._computed = min(self._computed, first)

    def compute(self, stop: int) -> None:
        """Gives the rows before `stop` their values, each in a new buffer: the old one may have been handed out."""
        if self._immediate:
            return
        tape = self.tape
        while (start := self._computed) < stop:
            end = next((i for i in range(start, stop) if i in tape.hosts), stop) if tape.hosts else stop
            if isinstance(tape, BatchTape):
                tape.forget_from(start)
            if self._has_schedule(end - start):
                self._compute_together(start, end)
            else:
                self._compute_singly(min(end + 1, stop))
        self._immediate = not self.lazy and self._computed == len(tape.plans) and tape.timer is None

    def _has_schedule(self, rows: int) -> bool:
        """A schedule holds all its values at once, which a graph without `keeps` does only in order to batch."""
        if not self.lazy or anomalies.blocks:
            return False
        return rows > 1 if self.batch else self.keeps and rows >= _FEWEST_ROWS

    def _compute_together(self, start: int, stop: int) -> None:
        tape = self.tape
        try:
            if isinstance(tape, BatchTape):
                span = tape.compute(start, stop, self.keeps)
            else:
                span = compute_in_order(tape, start, stop, self.keeps)
        except (IndexError, TypeError, ValueError) as error:
            # One by one, the first row that fails gives its own error, and those before it keep their values.
            if isinstance(tape, BatchTape):
                tape.forget_from(start)
            try:
                self._compute_singly(stop)
            except Exception as cause:
                raise cause from None
            raise error
        self._computed = stop
        if not self.keeps:
            for i in span.lookups().tolist():
                tape.lookups[i].release()
            self._release(stop)

    def _compute_singly(self, stop: int) -> None:
        tape = self.tape
        while (i := self._computed) < stop:
            plan = tape.plans[i]
            if plan.kind == layout.PARAM:
                pin = Pin(tape.params[i]._cell)
                tape.place(i, pin, pin.address)
            elif plan.kind not in (layout.CONSTANT, layout.VARIABLE):
                kernel, began = plan.forward or plan.load_forward(), time.perf_counter()
                try:
                    self._compute_row(i, plan, kernel)
                except Exception as error:
                    if self.lazy:
                        error.add_note(
                            f"This is node {i}, {plan.name}, of time step {self.step_of(i)}. An eager graph would "
                            "raise this at the line that records it."
                        )
                    raise
                if tape.timer:
                    tape.timer(plan.name, True, time.perf_counter() - began, 1)
            self._computed = i + 1
            if self._waiting:
                self._release(i + 1)

    def _release(self, stop: int) -> None:
        """Without `keeps`: the rows before `stop` have been computed, and need their operands no longer."""
        while self._waiting and self._waiting[0][0] < stop:
            for i in self._waiting.popleft()[2]:
                self.tape.buffers[i] = None

    def _compute_row(self, i: int, plan: Plan, kernel: int) -> None:
        tape = self.tape
        buffer = np.empty(plan.room, BYTE)
        tape.place(i, buffer, address(buffer))
        if kernel:
            if i in tape.lookups:
                tape.load_lookup(i)
            while status := plan.run(kernel, id(buffer), i, tape.rows_at, tape.operands_at):
                tape.slow_path(i, status)
            if not self.keeps and i in tape.lookups:
                tape.lookups[i].release()
        else:
            pending = Pending()
            saved = tape.call_host(i, pending)
            if self.keeps:
                tape.saved[i] = saved
            if pending.effects:
                self._apply(pending)
        if anomalies.blocks:
            anomalies.check_value(tape, i)

    def _apply(self, pending: Pending) -> None:
        pending.apply()

    def _run_template(self, template: Template, first: int) -> None:
        lookups = [self.tape.lookups[first + k] for k, _ in template.calls]
        for lookup in lookups:
            lookup.load()
        schedule = template.schedule(first)
        self.tape.run(schedule, 0, len(schedule), len(schedule), NOTHING_PENDING)
        if not self.keeps:
            for lookup in lookups:
                lookup.release()

    def _run_backward(self, planned: BackwardPass, root: int, seed: Any) -> None:
        tape = self.tape
        tape.place_gradients(planned)
        tape.gradient(root)[...] = seed
        schedule = planned.schedule
        tape.checks = bool(anomalies.blocks)
        lenders = [i for i in planned.params if tape.params[i]._cell.is_large and i != root]
        # A host call and a check look for gradients in the pass's own memory, and a timer expects only operators.
        if lenders and not (tape.hosts or tape.checks or tape.timer):
            self._run_borrowing(schedule, lenders)
        else:
            tape.run(schedule, 0, len(schedule), 0, NOTHING_PENDING)
        for i in planned.variables:
            total = self.totals[i] = np.asarray(tape.gradient(i) + self.totals.get(i, 0))
            total.flags.writeable = False

    def _run_borrowing(self, schedule: np.ndarray, lenders: list[int]) -> None:
        """The pass writes the gradients of these Params into their own buffers, so that delivery copies nothing."""
        borrow, give_back = executor.kernel("borrow"), executor.kernel("give back")
        schedule = np.concatenate([[(borrow, i) for i in lenders], schedule])
        try:
            self.tape.run(schedule, 0, len(schedule), 0, NOTHING_PENDING)
        except BaseException:
            self.tape.run(np.array([(give_back, i) for i in lenders]), 0, len(lenders), 0, NOTHING_PENDING)
            raise

    def _gradient(self, i: int) -> np.ndarray | None:
        tape = self.tape
        if i in tape.params:
            return tape.params[i]._gradient()
        if tape.plans[i].kind == layout.VARIABLE:
            return self.totals.get(i)
        if not tape.keeps_gradient(i):
            return None
        if (gradient := tape.gradient(i)) is not None:
            gradient.flags.writeable = False
        return gradient
