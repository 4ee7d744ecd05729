"""Lowers a form to a tape with one schedule, and runs it."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ag.compiler.grouping import Group
from ag.compiler.memory import MemoryPlan
from ag.core.form import RANDOM_KEY, Argument, Form
from ag.core.nested import Structure, rebuild
from ag.native.memory import address
from ag.runtime import executor, fusion, layout, series
from ag.runtime.host import Pending
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import STRING, Spec
from ag.runtime.tape import Tape

_READ_IN_PLACE_BYTES = 1 << 18

Batch = Sequence[Any]  # The arguments of one call.


def ragged_arguments(form: Form, measured: Collection[int]) -> frozenset[int]:
    """The positions of the arguments that only lookups read, and that may have any length."""
    takes_any_length = defaultdict(list)
    for value in form.values:
        for k, j in enumerate(value.inputs):
            takes_any_length[j].append(value.plan.kind == layout.LOOKUP and k in value.source.ragged)
    return frozenset(
        value.source.position
        for i, value in enumerate(form.values)
        if isinstance(value.source, Argument) and value.plan.spec.ndim == 1
        if value.source.position not in measured and i not in form.results and all(takes_any_length[i])
    )


def external_arguments(form: Form, ragged: Collection[int]) -> dict[int, int]:
    """The values that are passed as arrays of their own, each with its argument's position."""
    has_hosts = any(value.plan.kind == layout.HOST for value in form.values)  # They might change an argument.
    return {
        i: source.position
        for i, (plan, _, source) in enumerate(form.values)
        if isinstance(source, Argument)
        if source.position in ragged or plan.spec.dtype == STRING or (_is_large(plan.spec) and not has_hosts)
    }


def _is_large(x: Spec | np.ndarray) -> bool:
    """Such floats are read where they lie. Integers never are: another thread might change a checked index."""
    return x.nbytes >= _READ_IN_PLACE_BYTES and x.dtype.kind == "f"


class Program:
    """One function on arguments of fixed shapes. One thread at a time runs it.

    It works in `memory`, where nothing has to last from one run to the next.
    """

    def __init__(
        self, form: Form, plan: MemoryPlan, external: dict[int, int], structure: Structure, memory: np.ndarray
    ) -> None:
        self.tape = tape = Tape()
        self._results, self._external, self._structure = form.results, external, structure
        self._inputs: list[tuple[int, np.ndarray]] = []
        self._key: np.ndarray | None = None
        self.constants: list[np.ndarray] = []  # They follow the arguments of each call.
        for i, (row_plan, inputs, source) in enumerate(form.values):
            buffer = source if isinstance(source, np.ndarray) else None
            if i in plan.values:
                buffer = memory[plan.values[i] : plan.values[i] + row_plan.room]
            if isinstance(source, Argument) and buffer is not None:
                buffer = buffer.view(row_plan.spec.dtype).reshape(row_plan.spec.shape)
                if source == RANDOM_KEY:
                    self._key = buffer
                else:
                    self._inputs.append((source.position, buffer))
            elif row_plan.kind == layout.PARAM:
                tape.params[i] = source
            elif i in external:  # Its size changes with each run, so it needs a plan of its own.
                row_plan = Plan(
                    row_plan.name, row_plan.kind, Result(row_plan.spec.shape, row_plan.spec.dtype)
                )
            tape.append(row_plan, inputs, buffer, 0 if buffer is None else address(buffer))
            if row_plan.kind in (layout.HOST, layout.LOOKUP):
                tape.attach(i, source)
            elif buffer is source is not None and source.dtype == STRING:
                tape.set_leaf(i, source)
        unset = {step.value: step.unset for group in plan.backward for step in group.steps}
        tape.set_gradients(plan.gradients, unset, memory)
        self._seed = tape.gradient(form.results[0])
        self._views = [
            None if i in external or tape.plans[i].spec.dtype == STRING else tape.value(i)
            for i in form.results
        ]
        self._schedule_all(form, plan)

    @property
    def must_run_every_time(self) -> bool:
        """Whether a run does more than compute its results from its arguments, Params and tables."""
        return bool(self.tape.hosts) or self._key is not None or self._seed is not None

    def _instructions(self, groups: list[Group], forward: bool) -> list[tuple[int, int]]:
        tape, instructions = self.tape, []
        for steps, size, _ in groups:
            for step in steps:
                instructions += [(executor.kernel("clear"), j) for j in step.cleared]
            if len(steps) > 1:
                kernel, plan = fusion.fused(
                    [(step.value, tape.plans[step.value]) for step in steps], size, forward
                )
                instructions.append((kernel, tape.append(plan, (), None, 0)))
            else:
                plan = tape.plans[i := steps[0].value]
                kernel = (plan.forward or plan.load_forward()) if forward else plan.load_backward()
                instructions.append((kernel, i))
        return instructions

    def _schedule_all(self, form: Form, plan: MemoryPlan) -> None:
        tape = self.tape
        for lookup in tape.lookups.values():
            lookup.load()
        for i in plan.aliases:
            tape.rows["alias_offset"][i] = form.values[i].source.offset

        def for_each(name: str, rows: Iterable[int]) -> list[tuple[int, int]]:
            return [(executor.kernel(name), i) for i in rows]

        trained = [
            i
            for i in reversed(tape.lookups)
            if i in plan.gradients and tape.lookups[i].trainable in form.trained
        ]
        parts: list[Any] = [
            for_each("pin", tape.params)
            + for_each("alias", plan.aliases)
            + self._instructions(plan.forward, True),
            for_each("borrow", plan.borrowers) + self._instructions(plan.backward, False),
            for_each("unpin", tape.params)
            + [(lookup.release_kernel(), i) for i, lookup in tape.lookups.items()],
            tape.deliveries((i for i in tape.params if i in plan.gradients), trained),
            for_each("give back", plan.borrowers),  # This is run only after a failure.
        ]
        self._schedule = np.concatenate([np.array(part, layout.Instruction.dtype) for part in parts])
        # Where the backward pass, the unpinning and the delivery begin, and where a successful run ends.
        self._turn, self._unpinning, self._delivery, self._end = np.cumsum(list(map(len, parts[:4]))).tolist()

    def run(self, arguments: Sequence[Any], key: Callable[[], int], held: Pending | None) -> Any:
        """Forward and backward. `key` gives the key of the random draws.

        What would change shared state goes into `held`, if given, and must be delivered before the next run.
        """
        tape = self.tape
        if self.constants:
            arguments = [*arguments, *self.constants]
        for k, buffer in self._inputs:
            buffer[...] = arguments[k]
        for i, k in self._external.items():
            in_place = _is_large(array := arguments[k]) and not tape.hosts
            array = np.require(array, None, ("C", "A")) if in_place else np.array(array, order="C")
            tape.set_leaf(i, array)
            tape.plans[i].native.nbytes = array.nbytes
        if self._key is not None:
            self._key[...] = key()
        if self._seed is not None:
            self._seed.fill(1)
        # No signal can split one native call, so that may include the delivery. If Python has to run between the
        # parts, the delivery is left to a `Pending`.
        at_once = held is None and not tape.hosts
        pending = held or (_UNUSED if at_once else Pending())
        try:
            tape.run(self._schedule, 0, self._end if at_once else self._delivery, self._turn, pending)
        except BaseException:
            self._let_go()
            raise
        finally:
            tape.saved.clear()
        if not at_once:
            if self._end > self._delivery:
                pending.gradients.append(self._deliver)
            if held is None and (pending.gradients or pending.effects):
                pending.apply()
        if self._structure == 0 and self._views[0] is not None and not self._external:
            return self._views[0].copy()
        results = [
            (tape.value(i) if view is None else view).copy()
            for i, view in zip(self._results, self._views, strict=True)
        ]
        for i in self._external:
            tape.buffers[i] = None  # The caller's array must not outlive its use.
        return rebuild(self._structure, [*results, None])

    @property
    def can_run_series(self) -> bool:
        return self._seed is not None and not (self.tape.hosts or self._external or self.tape.timer)

    def run_series(
        self, batches: Sequence[Batch], keys: Iterable[int], then: series.Routine
    ) -> tuple[list[float], int]:
        """`run` on each batch, with `then` after it, until either needs Python. See `Runner.series_of`.

        Returns the losses of the batches that have delivered their gradients, and the last status of `then`.
        """
        tape, loss = self.tape, self._results[0]
        if self.constants:
            batches = [(*batch, *self.constants) for batch in batches]
        targets = [buffer for _, buffer in self._inputs]
        sources = [list(map(operator.itemgetter(k), batches)) for k, _ in self._inputs]
        if self._key is not None:
            targets.append(self._key)
            sources.append([np.array(key, np.int64) for key in itertools.islice(keys, len(batches))])
        ids = np.fromiter(map(id, itertools.chain(*sources)), np.int64).reshape(-1, len(batches))
        losses = np.empty(len(batches))
        places = np.array(
            [series.Target.values(start=address(x), nbytes=x.nbytes) for x in targets], np.int64
        )
        count, status = series.run[self._seed.dtype](
            address(self._schedule), self._end, tape.rows_at, tape.operands_at, loss,
            address(places), ids, losses, *then,
        )  # fmt: skip
        if status == series.FAILED:
            self._let_go()
            status = 0
        return losses[: count + bool(status)].tolist(), status

    def _let_go(self) -> None:
        """After a run that did not reach its end."""
        self.tape.run(self._schedule, self._unpinning, self._delivery, self._turn, _UNUSED)
        self.tape.run(self._schedule, self._end, len(self._schedule), self._turn, _UNUSED)

    def _deliver(self) -> None:
        self.tape.run(self._schedule, self._delivery, self._end, self._turn, _UNUSED)


_UNUSED = Pending()  # For parts of a schedule that have no host call.
