"""Runs a program in one workspace, with the sizes of one call."""

import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.core.nested import Structure, rebuild
from ag.native.memory import address, aligned_bytes
from ag.runtime import executor, series
from ag.runtime.host import NOTHING_PENDING, HostCall, Pending
from ag.runtime.layout import COLUMN
from ag.runtime.spec import STRING, Spec, spec
from ag.runtime.strings import Strings
from ag.runtime.tape import Tape
from ag.symbolic.numbers import substituted
from ag.symbolic.scope import Variables
from ag.symbolic.vector import SizeVector

_READ_IN_PLACE_BYTES = 1 << 18

Arguments = Sequence[Any]  # Of one call.


def is_read_in_place(x: Spec | np.ndarray) -> bool:
    """Large floats are read where they lie. Integers never are: another thread might change a checked index."""
    return x.dtype.kind == "f" and x.nbytes >= _READ_IN_PLACE_BYTES


class Schedule(NamedTuple):
    """Instructions, and the positions at which their parts begin. The forward pass begins at 0."""

    steps: np.ndarray
    backward: int
    unpinning: int
    delivery: int
    # A successful run ends here. The rest returns the gradient buffers that Params have lent.
    giving_back: int


class Patches(NamedTuple):
    """The words that depend on the workspace or on the sizes, by their positions in the rows or in `Code.words`."""

    addresses: np.ndarray  # In the rows. They point into the workspace.
    offsets: np.ndarray  # In the rows.
    integers: np.ndarray
    values: SizeVector  # For those three, one after another.
    floats: np.ndarray
    plans: dict[int, int]  # These words point to another plan, which starts at that word.


class CallSizes(NamedTuple):
    """What Python needs to know of one call's sizes. A place is a shape, a type and an offset in the workspace."""

    # Each argument's position and place. The random key has position -1.
    inputs: list[tuple[int, tuple[Any, ...]]]
    results: list[tuple[Any, ...] | None]
    # For each result in new memory: its position, shape and type, and the row that writes it, with that row's bytes.
    fresh: list[tuple[Any, ...]]
    loss_gradient: tuple[Any, ...] | None
    floats: list[float]  # See `Patches`.
    computed: list[tuple[int, Callable[..., np.ndarray], tuple[Any, ...]]]  # For each row, how to compute it.


# Each call reads it, and slots are quicker than a tuple.
@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Code:
    """What all frames of one program share. Nothing changes it."""

    tape: Tape
    schedule: Schedule
    # The words of the plans that depend on sizes, of which each frame needs a copy, and where each row's plan starts.
    words: np.ndarray
    own_plans: dict[int, int]
    patches: Patches
    sized: Callable[..., tuple[Any, ...]]  # From the variables to the fields of a `CallSizes`.
    placed: frozenset[int]  # The rows whose values lie in the workspace.
    external: dict[int, int]  # The rows of the arguments that do not, each with its position.
    varying: dict[int, int]  # The rows of the constants that a call brings, each with its number.
    results: tuple[int, ...]
    structure: Structure


def _status_of(steps: np.ndarray, rows: int, operands: int, position: int) -> int:
    return executor.run.call(address(steps), position, position + 1, rows, operands) % (
        1 << executor.STATUS_BITS
    )


class Frame(Tape):
    """A program's tape, filled in for one workspace. One thread at a time uses it."""

    def __init__(self, code: Code, memory: np.ndarray) -> None:
        super().__init__()
        self.copy_rows(code.tape)
        self.code, self._memory, self._gradients = code, memory, memory
        self._words = code.words.copy()
        starts = np.array(list(code.own_plans.values()), np.int64)
        self.rows[list(code.own_plans), COLUMN.plan] = address(self._words) + 8 * starts
        for position, start in code.patches.plans.items():
            self._words[position] = address(self._words) + 8 * start
        self._steps_at, self._end = address(code.schedule.steps), code.schedule.giving_back
        self._row_words = self.rows.reshape(-1)
        for i, lookup in code.tape.lookups.items():
            self.attach(i, lookup.copy())
            self.load_lookup(i)
        if routed := [i for i, lookup in self.lookups.items() if lookup.router]:
            self._group_lookups(routed)
        self.variables: Variables | None = None
        self.constants: Sequence[np.ndarray] | None = None
        self.is_undelivered = False  # Whether it holds gradients that a `Pending` is yet to deliver.

    def _group_lookups(self, routed: list[int]) -> None:
        """Each lookup that no earlier one fetches for, fetches for those whose operands are there by its turn."""
        while routed:
            router, first = self.lookups[routed[0]].router, routed.pop(0)
            ready = [i for i in routed if self.lookups[i].router is router and max(self.operands(i)) < first]
            routed = [i for i in routed if i not in ready]
            steps = np.array([(self.plans[i].forward, i) for i in ready], np.int64)
            run = functools.partial(_status_of, steps, self.rows_at, self.operands_at)
            self.lookups[first].companions = [
                (self.lookups[i], functools.partial(run, k)) for k, i in enumerate(ready)
            ]

    def bind(
        self, variables: Variables, constants: Sequence[np.ndarray], hosts: Mapping[int, HostCall]
    ) -> None:
        """Prepares it for other sizes, or for a newer trace of the function."""
        earlier, self.variables = self.variables, None  # Ctrl-C may come before the end.
        for i, k in self.code.varying.items():
            self.set_leaf(i, constants[k])
        self.constants, self.hosts = constants, hosts  # type: ignore[assignment]
        if variables != earlier:
            self._resize(variables)
        self.variables = variables

    def _resize(self, variables: Variables) -> None:
        code, memory, rows = self.code, self._memory, self._row_words
        if self.is_undelivered:  # The rows still point to what Params have lent.
            self._run_part(code.schedule.giving_back, len(code.schedule.steps))
        addresses, offsets, integers, vector, floats, _ = code.patches
        inputs, results, self._fresh, loss, reals, computed = code.sized(*variables)
        values, middle = vector.at(variables), len(addresses) + len(offsets)
        rows[addresses] = values[: len(addresses)] + address(memory)
        rows[offsets] = values[len(addresses) : middle]
        self._words[integers] = values[middle:]
        if reals:
            self._words.view(np.float64)[floats] = reals
        for i, function, arguments in computed:
            self.set_leaf(i, np.require(function(*arguments), None, "C"))

        views = [(k, np.ndarray(shape, dtype, memory, offset)) for k, (shape, dtype, offset) in inputs]
        self._key = views.pop()[1] if views and views[-1][0] < 0 else None
        self._inputs = views
        self._loss_gradient = loss and np.ndarray(loss[0], loss[1], memory, loss[2])
        self._views: list[Any] = [
            place and np.ndarray(place[0], place[1], memory, place[2]) for place in results
        ]
        self._has_outside_values = bool(code.external or self._fresh)  # Those that are not in the workspace.
        self._has_only_views = all(results) and not self._has_outside_values
        # The structure 0 stands for one result that is in no container.
        self._only_result = self._views[0] if code.structure == 0 and self._has_only_views else None

    # What Python reads of the rows

    def spec(self, i: int) -> Spec:
        known = self.plans[i].spec
        return spec(substituted(known.shape, self.variables), known.dtype) if self.variables else known

    def value(self, i: int) -> Any:
        if i not in self.code.placed or (found := self.spec(i)).dtype == STRING:
            return super().value(i)
        offset = int(self.rows[i, COLUMN.value]) - address(self._memory)
        return np.ndarray(found.shape, found.dtype, self._memory, offset)

    def failure(self, i: int, status: int) -> Exception:
        plan = copy.copy(self.plans[i])
        plan.settings = substituted(dict(plan.settings), self.variables or ())
        return plan.error(status, [self.value(j) for j in self.operands(i)])

    # Running

    def call(self, arguments: Arguments, random_key: Callable[[], int], deferred: Pending | None) -> Any:
        """Forward and backward. `random_key` gives the key of the random draws.

        Changes to shared state go into `deferred`, if given, and must be delivered before this thread's next call.
        """
        for k, buffer in self._inputs:
            buffer[...] = arguments[k]
        if self._has_outside_values:
            self._place_outside_values(arguments)
        if self._key is not None:
            self._key[...] = random_key()
        if self._loss_gradient is not None:
            self._loss_gradient.fill(1)
        self.is_undelivered = False
        if deferred or self.hosts:
            self._run_before_delivery(deferred)
        else:  # No signal can split one native call, so that may include the delivery.
            try:
                if self.timer or self.checks:
                    self._run_part(0, self._end)
                else:  # This is the start of `run`, whose call would show in the time of a small request.
                    stopped = executor.run.call(self._steps_at, 0, self._end, self.rows_at, self.operands_at)
                    if stopped != self._end << executor.STATUS_BITS:
                        steps, backward, *_ = self.code.schedule
                        self._run_part(self.step_in(steps, stopped, backward, NOTHING_PENDING), self._end)
            except BaseException:
                self._let_go()
                raise
        return self._results() if self._only_result is None else self._only_result.copy()

    def _place_outside_values(self, arguments: Arguments) -> None:
        for i, k in self.code.external.items():
            array = arguments[k]
            in_place = is_read_in_place(array) and array.flags.c_contiguous and array.flags.aligned
            is_safe = type(array) is Strings or (in_place and not self.hosts)
            self.set_leaf(i, array if is_safe else np.array(array, order="C"))
        for *_, i, nbytes in self._fresh:
            self.set_leaf(i, aligned_bytes(nbytes))

    def _run_before_delivery(self, deferred: Pending | None) -> None:
        """If Python has to run between the parts, the delivery is left to a `Pending`."""
        steps, backward, _, delivery, end = self.code.schedule
        pending = deferred or Pending()
        try:
            self.run(steps, 0, delivery, backward, pending)
        except BaseException:
            self.saved.clear()
            self._let_go()
            raise
        self.saved.clear()
        if end > delivery:
            self.is_undelivered = True
            pending.gradients.append(self._deliver)
        if deferred is None and (pending.gradients or pending.effects):
            pending.apply()

    def _results(self) -> Any:
        code = self.code
        if self._has_only_views:
            return rebuild(code.structure, [*map(np.ndarray.copy, self._views), None])
        fresh = {k: np.ndarray(shape, dtype, self.buffers[i]) for k, shape, dtype, i, _ in self._fresh}
        results = [
            fresh[k] if k in fresh else (self.value(code.results[k]) if view is None else view).copy()
            for k, view in enumerate(self._views)
        ]
        # Neither the caller's arrays nor the results may outlive their use.
        for i in code.external:
            self.buffers[i] = None
        for *_, i, _ in self._fresh:
            self.buffers[i] = None
        return results[0] if code.structure == 0 else rebuild(code.structure, [*results, None])

    def call_series(
        self, batches: Sequence[Arguments], keys: Iterable[int], then: series.Routine
    ) -> tuple[list[float], int]:
        """`call` on each batch, with `then` after it, until either needs Python.

        Returns the losses of the batches that have delivered their gradients, and the last status of `then`.
        """
        assert self._loss_gradient is not None
        schedule, targets = self.code.schedule, [buffer for _, buffer in self._inputs]
        sources = [list(map(operator.itemgetter(k), batches)) for k, _ in self._inputs]
        if self._key is not None:
            targets.append(self._key)
            sources.append([np.array(key, np.int64) for key in itertools.islice(keys, len(batches))])
        ids = np.fromiter(map(id, itertools.chain(*sources)), np.int64).reshape(-1, len(batches))
        losses = np.empty(len(batches))
        places = np.array(
            [series.Target.values(start=address(x), nbytes=x.nbytes) for x in targets], np.int64
        )
        count, status = series.run[self._loss_gradient.dtype](
            address(schedule.steps), schedule.giving_back, self.rows_at, self.operands_at, self.code.results[0],
            address(places), ids, losses, *then,
        )  # fmt: skip
        if status == series.FAILED:
            self._let_go()
            status = 0
        return losses[: count + bool(status)].tolist(), status

    def _let_go(self) -> None:
        """After a run that did not reach its end."""
        schedule = self.code.schedule
        self._run_part(schedule.unpinning, schedule.delivery)
        self._run_part(schedule.giving_back, len(schedule.steps))

    def _deliver(self) -> None:
        self._run_part(self.code.schedule.delivery, self.code.schedule.giving_back)
        self.is_undelivered = False

    def _run_part(self, start: int, stop: int) -> None:
        self.run(self.code.schedule.steps, start, stop, self.code.schedule.backward, NOTHING_PENDING)
