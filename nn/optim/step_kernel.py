"""One optimizer step in one call: take the gradients, check them all, clip them, and apply each one's rule."""

import functools
from collections.abc import Sequence
from math import inf

import numpy as np

from ag.backend import (
    NOT_FINITE,
    Array,
    Linked,
    Native,
    NativeCell,
    Ref,
    Routine,
    Struct,
    address,
    atomic_add,
    begin_write,
    call,
    compare_and_swap,
    discard_rows,
    end_write,
    enter_critical,
    flush_denormals,
    help_or_pause,
    is_mine,
    leave_critical,
    lock,
    plus,
    pointer,
    real,
    release,
    reserve,
    set_float_mode,
    share,
    try_lock,
    unlock,
    words,
)
from nn.core.state import NativeState
from nn.core.table_param import TableParam
from nn.core.tree import Entry
from nn.optim import row_steps
from nn.optim.entries import (
    CANCEL,
    FAILED,
    FINISH,
    LARGE_NORM,
    LEND,
    NESTED,
    NO_SPARE,
    NON_FINITE,
    NOT_KEPT,
    OK,
    OVERFLOW,
    OVERTAKEN,
    SUM,
    UNPREPARED,
    StepEntry,
)
from nn.optim.rule_kernel import (
    COUNT_PARTS,
    DONE,
    OVERFLOWED,
    RuleSettings,
    constrain,
)
from storage.backend import NativeStore

ANY_NUMBER = -1  # The settings do not depend on the number of the step.


class _PowerSum(Struct):
    """The sum of |x| ** p, or the largest |x| if p is infinite."""

    total: float
    p: float


@Linked
def _add_power_sum(at: int, n: int, sums: _PowerSum) -> None:
    x, total, p = pointer(at, real), np.float64(0), sums.p
    if p == 2.0:
        for i in range(n):
            total = plus(total, np.float64(x[i]) * x[i])
    else:
        for i in range(n):
            size = abs(np.float64(x[i]))
            total = max(total, size) if p == inf else total + size**p
    sums.total = max(sums.total, total) if p == inf else sums.total + total


@Native
def _add_rows_power_sum(at: int, n: int, sums: _PowerSum) -> None:
    _add_power_sum(at, n, sums)


def add_power_sum(total: float, rows: np.ndarray, p: float) -> float:
    """Adds the share of some row gradients to what the global norm is the root of."""
    sums = _PowerSum.blank()
    sums.total, sums.p = total, p
    _add_rows_power_sum[rows.dtype](address(rows), rows.size, sums.address)
    return sums.total


def _unlock_all(entries: StepEntry, n: int) -> None:
    for k in range(n):
        entry, cell = entries[k], entries[k].cell
        if is_mine(cell.ref.mutex):
            if entry.row_kernel:
                call(entry.row_kernel, entry, CANCEL)
            release(cell.ref.mutex)


def _lock_all(entries: StepEntry, n: int) -> None:
    """Locks each cell that may have a gradient. It never waits while it holds a lock, so it cannot deadlock."""
    k = attempt = 0
    while k < n:
        cell = entries[k].cell
        if cell.has_gradient | cell.sparse_gradients == 0 or try_lock(cell.ref.mutex):
            k += 1
        else:
            _unlock_all(entries, k)
            k, attempt = 0, help_or_pause(attempt)


def _is_due(cell: NativeCell) -> bool:
    return is_mine(cell.ref.mutex) and cell.has_gradient | cell.sparse_gradients != 0


def _check(entry: StepEntry, cell: NativeCell) -> int:
    """Why a step on this entry cannot be taken. Afterwards it has either a dense gradient or one sparse gradient."""
    if cell.sparse_gradients and not cell.trainable:
        discard_rows(cell)
    if entry.store and entry.store.refuses_steps:
        return NOT_KEPT
    status = OK
    if cell.sparse_gradients:
        status = call(entry.row_kernel, entry, SUM) if entry.row_kernel and entry.kernel else UNPREPARED
    elif cell.has_gradient and (
        cell.payload == 0 or NativeState.at(cell.payload).layout != entry.layout or entry.kernel == 0
    ):
        status = UNPREPARED
    if cell.has_gradient == NOT_FINITE:
        return NON_FINITE
    return status or (OK if entry.draft or reserve(cell) else NO_SPARE)


def _prepare(entries: StepEntry, n: int, settings: int) -> tuple[int, int]:
    """Makes a job of each entry that is due. Returns why the step cannot be taken, and the entry that is the cause."""
    status = cause = 0
    for k in range(n):
        if status != NON_FINITE and _is_due(entries[k].cell):
            found = _check(entries[k], entries[k].cell)
            if found != OK:
                status, cause = found, k
    for k in range(n):
        entry, cell = entries[k], entries[k].cell
        if status == NON_FINITE and _is_due(cell):
            cell.has_gradient = 0
            discard_rows(cell)
        if status == OK and _is_due(cell):
            entry.settings = RuleSettings.at(settings + 8 * entry.first_setting)
            if cell.sparse_gradients:
                status, cause = call(entry.row_kernel, entry, LEND), k
            else:
                entry.gradients, entry.slots = cell.gradient, words(0)
                entry.row_count = NativeState.at(cell.payload).rows
                entry.width = entry.size // max(entry.row_count, 1)
    return status, cause


def _apply(job: StepEntry, cell: NativeCell, scale: float, limit: float) -> int:
    """Gives OK, OVERFLOW or FAILED. Some rows have moved in any case, and must not move twice."""
    if not job.table:
        payload = NativeState.at(cell.payload)
        job.rows = job.draft if job.draft else begin_write(cell, True)
        payload.step += 1
        job.step, job.state = payload.step, payload.arrays
    # State that decays towards zero would otherwise spend thousands of steps as slow denormals.
    mode = flush_denormals()
    job.scale, job.limit = scale, limit
    parts = job.parts = call(job.kernel, job, COUNT_PARTS)
    done = share(job.kernel, job, parts)
    set_float_mode(mode)
    if not job.table and not job.draft:
        end_write(cell, job.rows)
    if cell.sparse_gradients:
        call(job.row_kernel, job, FINISH)
    cell.has_gradient = 0
    release(cell.ref.mutex)
    return FAILED if done % OVERFLOWED != DONE * parts else OVERFLOW if done >= OVERFLOWED else OK


class _Members(Struct):
    """What is the same for every step."""

    entries: Ref[StepEntry]
    entry_count: int
    counter: Ref[int]
    store_count: int
    stores: Array[int]  # Their addresses.


class StepArguments(Struct):
    number: int  # Of the step that the settings hold for, or ANY_NUMBER.
    settings: int  # The address of those of all rules.
    scale: float
    limit: float
    max_norm: float
    p: float
    counted: float  # `Division.counted`, or -1 in an undivided step.
    norm: float  # A step that clips by the norm leaves it here.


CAUSE_SHIFT = 16


@Linked
def _take_step(members: _Members, given: StepArguments) -> int:
    """Returns a status. With one that is not OK comes the entry that caused it, shifted left by CAUSE_SHIFT."""
    entries, n, counter, number = members.entries, members.entry_count, members.counter, given.number
    stores, settings = members.stores, given.settings
    scale, limit, max_norm, p, counted = given.scale, given.limit, given.max_norm, given.p, given.counted
    for k in range(n):
        if is_mine(entries[k].cell.ref.mutex):
            return NESTED | k << CAUSE_SHIFT
    enter_critical()
    for k in range(members.store_count):  # A commit falls between steps.
        lock(NativeStore.at(stores[k]).step_lock, 0)
        NativeStore.at(stores[k]).stepped = 1
    _lock_all(entries, n)
    status, cause = _prepare(entries, n, settings)
    if status == OK and max_norm < inf:
        sums = _PowerSum.on_stack()
        sums.total, sums.p = 0.0 if counted < 0.0 else counted, p
        for k in range(n):
            entry = entries[k]
            if _is_due(entries[k].cell) and (counted < 0.0 or not (bool(entry.table) or entry.is_counted)):
                call(entry.norm_kernel, entry.gradients, entry.row_count * entry.width, sums)
        norm = given.norm = scale * (sums.total if p == inf else sums.total ** (1.0 / p))
        scale *= min(max_norm / (norm + 1e-6), 1.0)
        if norm == inf:
            status = LARGE_NORM
    if status == OK and number == ANY_NUMBER:
        atomic_add(counter, 1)
    elif status == OK and not compare_and_swap(counter, number, number + 1):
        status = OVERTAKEN
    for k in range(n):
        cell = entries[k].cell
        if (status == OK) | (status == OVERFLOW) and _is_due(cell):
            found = _apply(entries[k], cell, scale, limit)
            if found != OK:
                status, cause = found, k
    if status == FAILED:
        atomic_add(counter, -1)
    _unlock_all(entries, n)
    for k in range(members.store_count):
        unlock(NativeStore.at(stores[k]).step_lock)
    leave_critical()
    return status | cause << CAUSE_SHIFT if status else OK


@Native
def _step(
    members: _Members, number: int, settings: int, scale: float, limit: float, max_norm: float, p: float,
    counted: float,
) -> tuple[int, float]:  # fmt: skip
    given = StepArguments.on_stack()
    given.number, given.settings, given.scale, given.limit = number, settings, scale, limit
    given.max_norm, given.p, given.counted, given.norm = max_norm, p, counted, 0.0
    outcome = _take_step(members, given)
    return outcome, given.norm


class NativeStep:
    """The entries of the Params and tables that an optimizer steps. Threads share it."""

    def __init__(self, members: Sequence[tuple[Entry, int, int]], counter: np.ndarray) -> None:
        """Each member comes with the number of its rule's layout, and where its settings start.

        A step adds 1 to `counter` in the call that takes it, so that no interrupt can come between the two.
        """
        self._counter, self._dtypes, self.can_clip = (
            counter,
            [member.dtype for member, _, _ in members],
            False,
        )
        self.can_constrain = False
        self._entries = np.zeros(len(members), StepEntry.dtype)
        self._states: dict[int, np.ndarray] = {}  # What the entries of tables point to.
        for k, (member, layout, first_setting) in enumerate(members):
            entry, cell = self._entry(k), member._cell
            entry.cell, entry.layout, entry.first_setting = cell.address, layout, first_setting
            entry.size = size = cell.size
            entry.span = size // max(cell.shape[0], 1) if len(cell.shape) > 1 else size
            if isinstance(member, TableParam):
                entry.table, entry.span = member._open_table.descriptor.address, member.table.dim
            elif member._store is not None:
                entry.store = member._store._session.records.native.address
        self._stores = {member._store for member, _, _ in members if member._store is not None}
        stores = sorted(store._session.records.native.address for store in self._stores)
        self._members = _Members.new(
            entries=address(self._entries), entry_count=len(members), counter=address(counter),
            store_count=len(stores), stores=stores,
        )  # fmt: skip
        # It takes the fields of `StepArguments` but the norm, and returns the outcome of `_take_step` and the norm.
        self.run = functools.partial(_step.call, self._members.address)

    def _entry(self, k: int) -> StepEntry:
        return StepEntry.at(address(self._entries))[k]

    def routine(self, settings: int, clipping: tuple[float, float, float]) -> tuple[Routine, StepArguments]:
        """The step as other kernels call it, and its arguments, which must live meanwhile."""
        given = StepArguments.blank()
        given.number, given.settings, given.scale, given.counted = ANY_NUMBER, settings, 1.0, -1.0
        given.limit, given.max_norm, given.p = clipping
        return (_take_step.address(), self._members.address, given.address), given

    def load_norm_kernels(self) -> None:
        """Before the first step that clips by the norm. Most optimizers never do, and need not compile them."""
        kernels = {dtype: _add_power_sum.address(dtype) for dtype in set(self._dtypes)}
        self._entries["norm_kernel"] = [kernels[dtype] for dtype in self._dtypes]
        self.can_clip = True

    def load_constraint_kernels(self) -> None:
        self._entries["constrain"] = [constrain.address(dtype) for dtype in self._dtypes]
        self.can_constrain = True

    def load_row_kernel(self, k: int) -> None:
        kernel = row_steps.table_rows if self._entry(k).table else row_steps.param_rows
        self._entry(k).row_kernel = kernel.address(self._dtypes[k])

    def set_range(self, k: int, is_counted: bool, draft: int, first: int, left_out: int) -> None:
        entry = self._entry(k)
        entry.is_counted, entry.draft, entry.first, entry.left_out = is_counted, draft, first, left_out

    def set_kernel(self, k: int, kernel: int) -> None:
        self._entry(k).kernel = kernel

    def has_state_of(self, k: int, layout: int) -> bool:
        return self._entry(k).table_layout == layout

    def set_state(self, k: int, layout: int, arrays: np.ndarray) -> None:
        """For a table, with its cell's mutex held."""
        entry, self._states[k] = self._entry(k), arrays
        entry.table_layout, entry.state = layout, address(arrays)
