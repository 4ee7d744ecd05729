"""Rows that are appended to tapes again and again, each time by one native call."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import words
from ag.native.memory import address, padded
from ag.native.structs import Array, Ref, Struct, words_of
from ag.runtime.host import HostCall
from ag.runtime.layout import ABSENT, COLUMN, INSTRUCTION_WORDS, Row
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan


class _Binding(Struct):
    """A template in one tape."""

    rows: Ref[Row]
    row_count: int
    operands: Ref[int]
    operand_count: int
    argument_count: int
    outside_count: int
    outside: Array[int]  # The rows of the tape that it reads: the arguments, and then the fixed ones.


FIRST_ARGUMENT_BYTE = _Binding.offset_of("outside")


@holding_the_gil
def write_rows(
    template: Integers, rows: Row, operand_list: int, first: int, first_operand: int, at: int
) -> bool:
    """Writes rows from `first` on, with their values from the address `at` on. Says whether all outside rows differ."""
    binding = _Binding.of(template)
    for k in range(binding.row_count):
        own, row = binding.rows[k], rows[first + k]
        row.plan, row.has_no_node = own.plan, own.has_no_node
        row.value, row.first_operand = at + own.value, first_operand + own.first_operand
    operands = words(operand_list) + first_operand
    for k in range(binding.operand_count):
        j = binding.operands[k]
        if j >= 0:
            operands[k] = first + j
        else:
            operands[k] = ABSENT if j == ABSENT else binding.outside[outside_operand(j)]
    return _are_distinct(binding, rows)


def _are_distinct(binding: _Binding, rows: Row) -> bool:
    """For linear time, each argument's row is flagged meanwhile: its `first_operand` is made negative."""
    repeats = 0
    for k in range(binding.outside_count):
        row = rows[binding.outside[k]]
        if row.first_operand < 0:
            repeats += 1
        elif k < binding.argument_count:
            row.first_operand = ~row.first_operand
    for k in range(binding.argument_count):
        row = rows[binding.outside[k]]
        if row.first_operand < 0:
            row.first_operand = ~row.first_operand
    return repeats == 0


def outside_operand(k: int) -> int:
    """How a template's rows name the k-th of the outside rows. The function is its own inverse."""
    return ABSENT - 1 - k


class Template:
    """Each row has a plan and operands. An operand is an earlier row's position, ABSENT, or an `outside_operand`.

    So many of the outside rows as `arguments` says are given with each use, and the others are fixed for a tape.
    Only the rows at the positions `results` get nodes.
    """

    def __init__(
        self, rows: Sequence[tuple[Plan, Sequence[int]]], calls: Mapping[int, HostCall | Lookup], arguments: int,
        results: Collection[int],
    ) -> None:  # fmt: skip
        self.plans, self._arguments = [plan for plan, _ in rows], arguments
        self.results = [(k, self.plans[k].spec) for k in results]
        self.no_buffers = [None] * len(rows)
        self.others = sorted(set(range(len(rows))).difference(results))
        self.calls = [(k, call.copy() if isinstance(call, Lookup) else call) for k, call in calls.items()]
        self._operands = np.array([j for _, operands in rows for j in operands], np.int64)
        self._rows = np.zeros(len(rows), Row.dtype)
        self._rows["has_no_node"][self.others] = True
        self.room = self.operand_count = 0  # The room is that of all the values, one after another.
        for k, plan in enumerate(self.plans):
            row = Row.at(address(self._rows))[k]
            row.plan, row.value, row.first_operand = plan.address, self.room, self.operand_count
            self.room, self.operand_count = self.room + padded(plan.room), self.operand_count + plan.count
        self.has_hosts = any(isinstance(call, HostCall) for call in calls.values())
        self.has_strings = any(plan.spec.dtype.hasobject for plan in self.plans)
        self.pack_arguments: Callable[..., None] = struct.Struct(f"{arguments}q").pack_into
        self._schedule: np.ndarray | None = None

    def words(self, fixed: Sequence[int]) -> np.ndarray:
        """What `write_rows` needs, once the arguments are packed into it."""
        outside = [0] * self._arguments + list(fixed)
        binding = _Binding.values(
            rows=address(self._rows), row_count=len(self._rows), operands=address(self._operands),
            operand_count=len(self._operands), argument_count=self._arguments, outside_count=len(outside),
            outside=outside,
        )  # fmt: skip
        return np.array(words_of(binding), np.int64)

    @staticmethod
    def outside_rows(words: np.ndarray) -> np.ndarray:
        return words[FIRST_ARGUMENT_BYTE // 8 :]

    def schedule(self, first: int) -> np.ndarray:
        """The forward pass of the rows, if they begin at `first`."""
        if self._schedule is None:
            steps = [(plan.forward or plan.load_forward(), k) for k, plan in enumerate(self.plans)]
            self._schedule = np.array(steps, np.int64).reshape(-1, INSTRUCTION_WORDS)
        schedule = self._schedule.copy()
        schedule[:, COLUMN.row] += first
        return schedule
