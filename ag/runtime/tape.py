"""The tape, and the Python side of running it."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.native.memory import ALIGNMENT, BYTE, address, copy_from
from ag.native.threads.signals import deferred
from ag.runtime import anomalies, backward, executor, layout
from ag.runtime.cell import Pin
from ag.runtime.host import HostCall, Pending
from ag.runtime.layout import ABSENT, COLUMN, INSTRUCTION_WORDS, ROW_WORDS, Row
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan
from ag.runtime.spec import INT64, Spec
from ag.runtime.strings import Strings, as_objects
from ag.runtime.template import Template, write_rows
from ag.runtime.trainable import Trainable

# It is told (an operator's name, whether it ran forward, seconds, how many calls to count).
Timer = Callable[[str, bool, float, int], None]

_pack_row = Row.packer("plan", "value", "first_operand")
_ROW_BYTES = Row.SIZE
_FIRST_ROWS = 64
_LEAVES = (layout.CONSTANT, layout.VARIABLE)
_NO_BYTES = np.empty(0, BYTE)
_ZERO = array("q", [0])
_NO_ROWS, _NO_OPERANDS = _ZERO * (ROW_WORDS * (_FIRST_ROWS + 1)), _ZERO * (2 * _FIRST_ROWS)


def _word(i: int, column: int) -> int:
    """Where a field of row i lies among a tape's words. Row -1 is the row of zeros for ABSENT."""
    return ROW_WORDS * (i + 1) + column


class BackwardPass(NamedTuple):
    # It ends with the deliveries, so one native call makes them all, whatever interrupts it.
    schedule: np.ndarray
    nbytes: int  # The room that the gradients need.
    order: np.ndarray  # The rows that it reaches.
    variables: list[int]
    params: list[int]
    lookups: list[int]


class Block:
    """Memory that holds the values of several rows. They are handed out as copies, so that none keeps it all alive."""

    __slots__ = ("memory",)

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory


class Tape:
    """Rows of integers for native code, and beside them the Python objects that the rows point to.

    It refers to no node and no graph, so that dropping those frees it at once.
    """

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        self.buffers: list[Any] = []  # What owns each row's value, or None.
        self.params: dict[int, Trainable] = {}
        self.hosts: dict[int, HostCall] = {}
        self.lookups: dict[int, Lookup] = {}
        self.strings: dict[int, object] = {}  # What owns the text that a row of strings points into.
        self.saved: dict[int, Any] = {}  # What host calls keep for backward.
        # For a leaf made of a Python float, the row that holds it as float64.
        self.numbers: dict[int, int] = {}
        self.in_host = False  # Whether Python code is running in the middle of a pass.
        self.timer: Timer | None = None
        self.checks = False  # Whether `run` looks for anomalies.
        self.origins: dict[int, anomalies.Origin] = {}
        self._operand_count = 0
        self._passes = 0
        self._gradients = _NO_BYTES
        self._adopt(_NO_ROWS * 1, _NO_OPERANDS * 1)

    def _grow(self, rows: int, operands: int) -> None:
        grown, listed = _ZERO * (ROW_WORDS * (rows + 1)), _ZERO * operands
        grown[: len(self._rows)], listed[: len(self._operands)] = self._rows, self._operands
        self._adopt(grown, listed)

    def _adopt(self, rows: "array[int]", operands: "array[int]") -> None:
        """These are not NumPy's arrays, since making those would take as long as a small graph's operators."""
        self._rows, self._operands = rows, operands
        self.operands_at, self._operand_room = operands.buffer_info()
        at, words = rows.buffer_info()
        self.rows_at, self._row_room = at + _ROW_BYTES, words // ROW_WORDS - 1

    @property
    def rows(self) -> np.ndarray:
        """A view of the rows as a matrix, which holds until the tape grows."""
        return np.ndarray((self._row_room, ROW_WORDS), INT64, self._rows, _ROW_BYTES)

    @property
    def operand_list(self) -> np.ndarray:
        """A view of all rows' operands, which holds until the tape grows."""
        return np.ndarray(self._operand_room, INT64, self._operands)

    def copy_rows(self, other: "Tape") -> None:
        """Makes an empty tape like another one, but for its lookups and host calls, which have state."""
        self.plans, self.params, self.origins, self.checks = (
            other.plans,
            other.params,
            other.origins,
            other.checks,
        )
        self.buffers, self.strings = list(other.buffers), dict(other.strings)
        self._rows, self._operands, self._operand_count = other._rows, other._operands, other._operand_count
        self._grow(other._row_room, other._operand_room)

    def append(self, plan: Plan, operands: Sequence[int], buffer: Any, at: int) -> int:
        """Adds a row whose value is at the address `at`, which `buffer` owns, and returns its number."""
        i, k = len(self.plans), self._operand_count
        end = k + plan.count
        if i == self._row_room or end > self._operand_room:
            with deferred:
                self._grow(max(2 * i, self._row_room), max(2 * end, self._operand_room))
        _pack_row(self._rows, _ROW_BYTES * (i + 1), plan.address, at, k)
        for j in operands:
            self._operands[k] = j
            k += 1
        self._operand_count = end
        if len(self.buffers) > i:  # Ctrl-C may have left a buffer here without its plan.
            del self.buffers[i:]
        self.buffers.append(buffer)
        self.plans.append(plan)
        return i

    def append_integer(self, plan: Plan, value: int) -> int:
        integer = np.array(value, INT64)
        return self.append(plan, (), integer, address(integer))

    def extend(self, template: Template, words: np.ndarray, block: Block | None, separates: bool) -> bool:
        """Adds a template's rows, with their values in `block` if there is one.

        With `separates` it adds nothing, and returns False, if they would read one row under two names.
        """
        plans, buffers, start = self.plans, self.buffers, self._operand_count
        i, count, end = len(plans), len(template.plans), start + template.operand_count
        if i + count > self._row_room or end > self._operand_room:
            with deferred:
                self._grow(max(4 * (i + count), self._row_room), max(4 * end, self._operand_room))
        at = address(block.memory) if block else 0
        if not write_rows.call(words, self.rows_at, self.operands_at, i, start, at) and separates:
            return False
        self._operand_count = end
        if len(buffers) > i:  # As in `append`.
            del buffers[i:]
        buffers += [block] * count if block else template.no_buffers
        plans += template.plans
        return True

    def pop(self) -> None:
        self._operand_count -= self.plans.pop().count
        del self.buffers[len(self.plans) :]
        self.hosts.pop(len(self.plans), None)
        self.lookups.pop(len(self.plans), None)
        self.params.pop(len(self.plans), None)

    def attach(self, i: int, call: HostCall | Lookup) -> None:
        if isinstance(call, Lookup):
            self.lookups[i], self._rows[_word(i, COLUMN.lookup)] = call, call.address
        else:
            self.hosts[i] = call

    def load_lookup(self, i: int) -> None:
        """Before row i runs."""
        self.lookups[i].load()

    def operands(self, i: int) -> list[int]:
        start = self._rows[_word(i, COLUMN.first_operand)]
        return self._operands[start : start + self.plans[i].count].tolist()

    def operands_between(self, first: int, last: int) -> int:
        """How many operands these two rows and those between them have."""
        rows, column = self._rows, COLUMN.first_operand
        return rows[_word(last, column)] - rows[_word(first, column)] + self.plans[last].count

    def all_operands(self) -> list[tuple[int, ...]]:
        listed = tuple(self._operands[: self._operand_count])
        starts = self.rows[: len(self.plans), COLUMN.first_operand].tolist()
        return [listed[start : start + plan.count] for start, plan in zip(starts, self.plans, strict=True)]

    def visible_rows(self) -> list[int]:
        """All but the float64 copies of numbers that nothing has asked for."""
        unused = set(self.numbers.values()).difference(*self.all_operands())
        return [i for i in range(len(self.plans)) if i not in unused]

    def trainables(self) -> set[Trainable]:
        calls: list[Lookup | HostCall] = [*self.lookups.values(), *self.hosts.values()]
        return {*self.params.values(), *(call.trainable for call in calls if call.trainable is not None)}

    def trainable_at(self, i: int) -> Trainable | None:
        return self.lookups[i].trainable if i in self.lookups else self.params.get(i)

    def set_leaf(self, i: int, value: np.ndarray | Strings) -> None:
        """`value` is in C order, and nobody else may change it."""
        if isinstance(value, Strings) or value.dtype.hasobject:
            strings = value if isinstance(value, Strings) else Strings.of(value)
            at = address(strings.words)
            self._rows[_word(i, COLUMN.value)], self.strings[i], self.buffers[i] = at, strings, value
        else:
            self.place(i, value, address(value))

    def place(self, i: int, buffer: Any, at: int) -> None:
        self.buffers[i] = buffer
        self._rows[_word(i, COLUMN.value)] = at

    def spec(self, i: int) -> Spec:
        return self.plans[i].spec

    def value(self, i: int) -> Any:
        """Row i's value, not copied if it has a buffer of its own. None for an absent operand."""
        if i == ABSENT:
            return None
        buffer, spec = self.buffers[i], self.spec(i)
        if self.plans[i].kind in _LEAVES and type(buffer) is not Block:
            return np.asarray(buffer) if type(buffer) is Strings else buffer
        # An alias has no buffer, and neither has a Param that a compiled function pins.
        if buffer is None or type(buffer) is Block:
            buffer = copy_from(self._rows[_word(i, COLUMN.value)], spec.nbytes)
        if spec.dtype.hasobject:
            return as_objects(np.ndarray(spec.size, np.int64, buffer), spec.shape)
        return np.ndarray(spec.shape, spec.dtype, buffer if type(buffer) is not Pin else np.asarray(buffer))

    def gradient(self, i: int) -> Any:
        """Row i's gradient from the last backward pass, not copied, or None."""
        at = self._rows[_word(i, COLUMN.grad)]
        if i == ABSENT or not at or self._rows[_word(i, COLUMN.last_pass)] != self._passes:
            return None
        spec = self.spec(i)
        return np.ndarray(spec.shape, spec.dtype, self._gradients, at - address(self._gradients))

    def failure(self, i: int, status: int) -> Exception:
        return self.plans[i].error(status, [self.value(j) for j in self.operands(i)])

    def slow_path(self, i: int, status: int) -> None:
        """For a kernel that has returned a status. Unless this raises, the kernel is to be run again."""
        if i not in self.lookups:
            raise self.failure(i, status)
        self._in_host(self.lookups[i].slow_path, status, lambda k: self.value(self.operands(i)[k]))

    def call_host(self, i: int, pending: Pending) -> Any:
        return self._in_host(
            self.hosts[i].forward, self.value(i), [self.value(j) for j in self.operands(i)], pending
        )

    def _in_host(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self.in_host = True
            return function(*arguments)
        finally:
            self.in_host = False

    def plan_backward(self, root: int, floor: int, chosen: frozenset[Trainable] | None) -> BackwardPass:
        """The backward pass from `root` through the rows from `floor` on. `place_gradients` completes it."""
        self._passes += 1
        most = root + 1 - floor + (self.operands_between(floor, root) if floor else 0)  # See `reach`.
        order, ends = np.empty(most, INT64), np.empty(most, INT64)
        reached, kept = backward.reach.call(
            self.rows_at, self.operands_at, root, floor, self._passes, order, ends
        )
        wanted: dict[int, list[int]] = {layout.VARIABLE: [], layout.PARAM: [], layout.LOOKUP: []}
        asked, is_trained = None, True  # Many lookups in a row are in one table.
        for i in ends[:kept].tolist():
            target = self.lookups[i].trainable if i in self.lookups else self.params.get(i)
            if target is not asked:
                asked = target
                is_trained = target is None or (target.requires_grad and (chosen is None or target in chosen))
            if is_trained:
                wanted[self.plans[i].kind].append(i)
                self._rows[_word(i, COLUMN.grad)] = backward.WANTED
        variables, params, lookups = wanted.values()
        # A row's gradient may be cleared, passed back and delivered.
        schedule = np.empty((3 * reached, INSTRUCTION_WORDS), INT64)
        steps, nbytes, lookups = self._lay_out(schedule, order := order[:reached], lookups)
        for kernel, i in self.deliveries(params, lookups):
            schedule[steps, COLUMN.kernel], schedule[steps, COLUMN.row] = kernel, i
            steps += 1
        return BackwardPass(schedule[:steps], nbytes, order, variables, params, lookups)

    def _lay_out(
        self, schedule: np.ndarray, reached: np.ndarray, lookups: list[int]
    ) -> tuple[int, int, list[int]]:
        """Fills the schedule. Gives its length, the room for its gradients, and the lookups that will have one."""
        clear = executor.kernel("clear")
        steps, _, nbytes = backward.lay_out_natively.call(
            self.rows_at, self.operand_list, reached, clear, address(schedule), *backward.NO_BATCHES
        )
        return steps, nbytes, lookups

    def keeps_gradient(self, i: int) -> bool:
        """Whether row i's gradient can still be read after the backward pass."""
        return True

    def place_gradients(self, planned: BackwardPass) -> None:
        memory = self._gradients = np.empty(planned.nbytes, BYTE)
        # No offset is less than ALIGNMENT, so the base may lie before the memory.
        backward.relocate.call(self.rows_at, planned.order, address(memory) & -ALIGNMENT)

    def deliveries(self, params: Iterable[int], lookups: Iterable[int]) -> Iterator[tuple[int, int]]:
        """The instructions that add the gradients of these rows to their Params and tables."""
        for i in lookups:
            yield self.lookups[i].delivery_kernel(), i
        for i in params:
            yield executor.kernel("deliver", self.plans[i].spec.dtype), i

    def run(self, schedule: np.ndarray, start: int, stop: int, turn: int, pending: Pending) -> None:
        """Runs part of a schedule. Instructions before position `turn` go forwards, the others backwards."""
        if (timer := self.timer) is None and not self.checks:
            return self._run(schedule, start, stop, turn, pending)
        for position, (kernel, i) in enumerate(schedule[start:stop].tolist(), start):
            if kernel == 0 and i not in self.hosts:
                schedule[position, COLUMN.kernel] = self.plans[i].load_backward()
            began = time.perf_counter()
            self._run(schedule, position, position + 1, turn, pending)
            plan, forward = self.plans[i], position < turn
            if timer:
                timer(plan.name, forward, time.perf_counter() - began, forward)
            if self.checks and kernel in (0, plan.forward if forward else plan.native.backward):
                (anomalies.check_value if forward else anomalies.check_gradients)(self, i)

    def _run(self, schedule: np.ndarray, start: int, stop: int, turn: int, pending: Pending) -> None:
        at = address(schedule)
        while start < stop:
            stopped = executor.run.call(at, start, stop, self.rows_at, self.operands_at)
            if stopped == stop << executor.STATUS_BITS:
                return
            start = self.step_in(schedule, stopped, turn, pending)

    def step_in(self, schedule: np.ndarray, stopped: int, turn: int, pending: Pending) -> int:
        """Does what the executor has stopped for, and returns the position from which it is to go on."""
        position, status = divmod(stopped, 1 << executor.STATUS_BITS)
        i = schedule.item(position, COLUMN.row)
        if status:
            self.slow_path(i, status)
            return position
        if i not in self.hosts:
            schedule[position, COLUMN.kernel] = self.plans[i].load_backward()
            return position
        if position < turn:
            self.saved[i] = self.call_host(i, pending)
        else:
            host, operands = self.hosts[i], self.operands(i)
            d_inputs = [
                self.gradient(j) if k in host.differentiable else None for k, j in enumerate(operands)
            ]
            self._in_host(host.backward, self.saved[i], self.gradient(i), d_inputs)
        return position + 1
