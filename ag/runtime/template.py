"""Rows that are appended to tapes again and again, each time by one native call."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ag.native.jit.builtin import Integers, holding_the_gil
from ag.native.jit.intrinsics import Pointer, words
from ag.native.memory import address, padded
from ag.runtime.host import HostCall
from ag.runtime.layout import ABSENT, HAS_NO_NODE, OPERANDS, PLAN, ROW, STATE, VALUE
from ag.runtime.lookup import Lookup
from ag.runtime.plan import Plan

# The words of a template in one tape. Outside rows are those of the tape that it reads.
_ROWS, _ROW_COUNT, _OPERANDS, _OPERAND_COUNT, _ARGUMENT_COUNT, _ABSENT, _OUTSIDE = range(7)
FIRST_ARGUMENT_BYTE = 8 * _OUTSIDE


@holding_the_gil
def write_rows(
    template: Integers, rows_at: int, operand_list: int, first: int, first_operand: int, at: int
) -> bool:
    """Writes rows from `first` on, with their values from the address `at` on. Says whether all outside rows differ."""
    for k in range(template[_ROW_COUNT]):
        own, row = words(template[_ROWS]) + k * ROW, words(rows_at) + (first + k) * ROW
        row[PLAN], row[STATE] = own[PLAN], own[STATE]
        row[VALUE], row[OPERANDS] = at + own[VALUE], first_operand + own[OPERANDS]
    for k in range(template[_OPERAND_COUNT]):
        j = words(template[_OPERANDS])[k]
        words(operand_list)[first_operand + k] = first + j if j >= 0 else template[_ABSENT + ABSENT - j]
    return _are_distinct(template, words(rows_at))


def _are_distinct(template: Integers, rows: Pointer) -> bool:
    """For linear time, each argument's row is flagged meanwhile: its OPERANDS, never negative, is complemented."""
    last, repeats = _OUTSIDE + template[_ARGUMENT_COUNT], 0
    for k in range(_OUTSIDE, len(template)):
        at = template[k] * ROW + OPERANDS
        if rows[at] < 0:
            repeats += 1
        elif k < last:
            rows[at] = ~rows[at]
    for k in range(_OUTSIDE, last):
        at = template[k] * ROW + OPERANDS
        rows[at] = max(rows[at], ~rows[at])
    return repeats == 0


def outside_operand(k: int) -> int:
    """How a template's rows name the k-th of the outside rows."""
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
        self._rows = np.zeros((len(rows), ROW), np.int64)
        self._rows[self.others, STATE] = HAS_NO_NODE
        self.room = self.operand_count = 0  # The room is that of all the values, one after another.
        for row, plan in zip(self._rows, self.plans, strict=True):
            row[[PLAN, VALUE, OPERANDS]] = plan.address, self.room, self.operand_count
            self.room, self.operand_count = self.room + padded(plan.room), self.operand_count + plan.count
        self.has_hosts = any(isinstance(call, HostCall) for call in calls.values())
        self.has_strings = any(plan.spec.dtype.hasobject for plan in self.plans)
        self.pack_arguments: Callable[..., None] = struct.Struct(f"{arguments}q").pack_into
        self._schedule: np.ndarray | None = None

    def words(self, fixed: Sequence[int]) -> np.ndarray:
        """What `write_rows` needs, once the arguments are packed into it."""
        own = (
            address(self._rows),
            len(self._rows),
            address(self._operands),
            len(self._operands),
            self._arguments,
        )
        return np.array([*own, ABSENT, *[0] * self._arguments, *fixed], np.int64)

    @staticmethod
    def outside_rows(words: np.ndarray) -> np.ndarray:
        return words[_OUTSIDE:]

    def schedule(self, first: int) -> np.ndarray:
        """The forward pass of the rows, if they begin at `first`."""
        if self._schedule is None:
            steps = [(plan.forward or plan.load_forward(), k) for k, plan in enumerate(self.plans)]
            self._schedule = np.array(steps, np.int64)
        schedule = self._schedule.copy()
        schedule[:, 1] += first
        return schedule
