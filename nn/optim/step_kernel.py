"""One optimizer step in one call: take the gradients, check them all, clip them, and apply each one's rule."""

import functools
from collections.abc import Sequence
from math import inf

import numpy as np
from numba import types

from ag.backend import (
    GRADIENT,
    HAS_GRADIENT,
    MUTEX,
    NOT_FINITE,
    PAYLOAD,
    ROW_GRADIENTS,
    TRAINABLE,
    CEntry,
    Doubles,
    Linked,
    Native,
    Pointer,
    Routine,
    Words,
    address,
    address_of,
    atomic_add,
    begin_write,
    call,
    compare_and_swap,
    data_of,
    discard_rows,
    end_write,
    enter_critical,
    flush_denormals,
    help_or_pause,
    is_mine,
    jit,
    leave_critical,
    lock,
    plus,
    pointer,
    real,
    release,
    reserve,
    set_float_mode,
    share,
    stack_words,
    try_lock,
    unlock,
    words,
)
from nn.core import state
from nn.core.table_param import TableParam
from nn.core.tree import Entry
from nn.optim import row_steps
from nn.optim.entries import (
    CANCEL,
    CELL,
    COLUMNS,
    DRAFT,
    ENTRY,
    FAILED,
    FINISH,
    FIRST_SETTING,
    IS_COUNTED,
    KERNEL,
    LARGE_NORM,
    LAYOUT,
    LEND,
    NESTED,
    NO_SPARE,
    NON_FINITE,
    NORM_KERNEL,
    NOT_KEPT,
    OK,
    OVERFLOW,
    OVERTAKEN,
    ROW_KERNEL,
    SIZE,
    STORE,
    SUM,
    TABLE,
    TABLE_LAYOUT,
    UNPREPARED,
)
from nn.optim.rule_kernel import (
    BLOCK,
    CONSTRAIN,
    COUNT,
    COUNT_PARTS,
    DONE,
    FIRST,
    GRADIENTS,
    LEFT_OUT,
    LIMIT,
    OVERFLOWED,
    PARTS,
    SCALE,
    SETTINGS,
    SLOTS,
    SPAN,
    STEP,
    VALUES,
    WIDTH,
    constrain,
)
from storage.backend import REFUSES_STEPS, STEP_LOCK, STEPPED

_RULE, _STEP, _ROWS, _BLOCK = state.RULE, state.STEP, state.ROWS, state.BLOCK

ANY_NUMBER = -1  # The settings do not depend on the number of the step.


def _add_power_sum(at: int, n: int, sums: Pointer) -> None:
    """Adds the sum of |x| ** p to `sums[0]`, or keeps the largest |x| there if p is infinite. p is `sums[1]`."""
    x, total, p = pointer(at, real), np.float64(0), sums[1]
    if p == 2.0:
        for i in range(n):
            total = plus(total, np.float64(x[i]) * x[i])
    else:
        for i in range(n):
            size = abs(np.float64(x[i]))
            total = max(total, size) if p == inf else total + size**p
    sums[0] = max(sums[0], total) if p == inf else sums[0] + total


@Native
def _add_rows_power_sum(at: int, n: int, sums: Doubles) -> None:
    _add_power_sum(at, n, data_of(sums))


def add_power_sum(total: float, rows: np.ndarray, p: float) -> float:
    """Adds the share of some row gradients to what the global norm is the root of."""
    sums = np.array([total, p])
    _add_rows_power_sum[rows.dtype](address(rows), rows.size, sums)
    return sums.item(0)


def _cell(entries: Pointer, k: int) -> Pointer:
    return words(entries[k * ENTRY + CELL])


def _unlock_all(entries: Pointer, n: int) -> None:
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if is_mine(cell + MUTEX):
            if entry[ROW_KERNEL]:
                call(entry[ROW_KERNEL], entry, CANCEL)
            release(cell + MUTEX)


def _lock_all(entries: Pointer, n: int) -> None:
    """Locks each cell that may have a gradient. It never waits while it holds a lock, so it cannot deadlock."""
    k = attempt = 0
    while k < n:
        cell = _cell(entries, k)
        if cell[HAS_GRADIENT] | cell[ROW_GRADIENTS] == 0 or try_lock(cell + MUTEX):
            k += 1
        else:
            _unlock_all(entries, k)
            k, attempt = 0, help_or_pause(attempt)


def _is_due(cell: Pointer) -> bool:
    return is_mine(cell + MUTEX) and cell[HAS_GRADIENT] | cell[ROW_GRADIENTS] != 0


def _check(entry: Pointer, cell: Pointer) -> int:
    """Why a step on this entry cannot be taken. Afterwards it has either a dense gradient or one part of rows."""
    if cell[ROW_GRADIENTS] and not cell[TRAINABLE]:
        discard_rows(cell)
    if entry[STORE] and words(entry[STORE])[REFUSES_STEPS]:
        return NOT_KEPT
    status = OK
    if cell[ROW_GRADIENTS]:
        status = call(entry[ROW_KERNEL], entry, SUM) if entry[ROW_KERNEL] and entry[KERNEL] else UNPREPARED
    elif cell[HAS_GRADIENT] and (
        cell[PAYLOAD] == 0 or words(cell[PAYLOAD])[_RULE] != entry[LAYOUT] or entry[KERNEL] == 0
    ):
        status = UNPREPARED
    if cell[HAS_GRADIENT] == NOT_FINITE:
        return NON_FINITE
    return status or (OK if entry[DRAFT] or reserve(cell) else NO_SPARE)


def _prepare(entries: Pointer, n: int, settings: int) -> tuple[int, int]:
    """Makes a job of each entry that is due. Returns why the step cannot be taken, and the entry that is the cause."""
    status = cause = 0
    for k in range(n):
        if status != NON_FINITE and _is_due(_cell(entries, k)):
            found = _check(entries + k * ENTRY, _cell(entries, k))
            if found != OK:
                status, cause = found, k
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if status == NON_FINITE and _is_due(cell):
            cell[HAS_GRADIENT] = 0
            discard_rows(cell)
        if status == OK and _is_due(cell):
            entry[SETTINGS] = settings + 8 * entry[FIRST_SETTING]
            if cell[ROW_GRADIENTS]:
                status, cause = call(entry[ROW_KERNEL], entry, LEND), k
            else:
                entry[GRADIENTS], entry[SLOTS], entry[COUNT] = cell[GRADIENT], 0, words(cell[PAYLOAD])[_ROWS]
                entry[WIDTH] = entry[SIZE] // max(entry[COUNT], 1)
    return status, cause


def _apply(job: Pointer, cell: Pointer, scale: float, limit: float) -> int:
    """Gives OK, OVERFLOW or FAILED. Some rows have moved in any case, and must not move twice."""
    if not job[TABLE]:
        payload = words(cell[PAYLOAD])
        job[VALUES] = job[DRAFT] if job[DRAFT] else begin_write(cell, True)
        payload[_STEP] += 1
        job[STEP], job[BLOCK] = payload[_STEP], payload[_BLOCK]
    # State that decays towards zero would otherwise spend thousands of steps as slow denormals.
    mode = flush_denormals()
    numbers = pointer(address_of(job), np.float64)
    numbers[SCALE], numbers[LIMIT] = scale, limit
    parts = job[PARTS] = call(job[KERNEL], job, COUNT_PARTS)
    done = share(job[KERNEL], job, parts)
    set_float_mode(mode)
    if job[TABLE] | job[DRAFT] == 0:
        end_write(cell, job[VALUES])
    if cell[ROW_GRADIENTS]:
        call(job[ROW_KERNEL], job, FINISH)
    cell[HAS_GRADIENT] = 0
    release(cell + MUTEX)
    return FAILED if done % OVERFLOWED != DONE * parts else OVERFLOW if done >= OVERFLOWED else OK


# What `_take_step` is given. The first block is the same for every step, and ends with the addresses of the stores.
_ENTRIES, _ENTRY_COUNT, _COUNTER, _STORE_COUNT, _STORES = range(5)
# The second has two integers, and then floats. `_COUNTED` is `Division.counted`, or -1 in an undivided step.
_NUMBER, _SETTINGS, _SCALE, _LIMIT, _MAX_NORM, _P, _COUNTED, _NORM = range(8)
CAUSE_SHIFT = 16


@Linked
def _take_step(fixed: Words, given: Words) -> int:
    """Returns a status. With one that is not OK comes the entry that caused it, shifted left by CAUSE_SHIFT."""
    entries, n, counter, number = words(fixed[_ENTRIES]), fixed[_ENTRY_COUNT], fixed[_COUNTER], given[_NUMBER]
    floats, stores, settings = pointer(address_of(given), np.float64), fixed + _STORES, given[_SETTINGS]
    scale, limit, max_norm, p, counted = (
        floats[_SCALE],
        floats[_LIMIT],
        floats[_MAX_NORM],
        floats[_P],
        floats[_COUNTED],
    )
    for k in range(n):
        if is_mine(_cell(entries, k) + MUTEX):
            return NESTED | k << CAUSE_SHIFT
    enter_critical()
    for k in range(fixed[_STORE_COUNT]):  # A commit falls between steps.
        lock(words(words(stores[k])[STEP_LOCK]), 0)
        words(stores[k])[STEPPED] = 1
    _lock_all(entries, n)
    status, cause = _prepare(entries, n, settings)
    if status == OK and max_norm < inf:
        sums = pointer(stack_words(), np.float64)
        sums[0], sums[1] = 0.0 if counted < 0.0 else counted, p
        for k in range(n):
            entry = entries + k * ENTRY
            if _is_due(_cell(entries, k)) and (counted < 0.0 or entry[TABLE] | entry[IS_COUNTED] == 0):
                call(entry[NORM_KERNEL], entry[GRADIENTS], entry[COUNT] * entry[WIDTH], sums)
        norm = floats[_NORM] = scale * (sums[0] if p == inf else sums[0] ** (1.0 / p))
        scale *= min(max_norm / (norm + 1e-6), 1.0)
        if norm == inf:
            status = LARGE_NORM
    if status == OK and number == ANY_NUMBER:
        atomic_add(words(counter), 1)
    elif status == OK and not compare_and_swap(words(counter), number, number + 1):
        status = OVERTAKEN
    for k in range(n):
        cell = _cell(entries, k)
        if (status == OK) | (status == OVERFLOW) and _is_due(cell):
            found = _apply(entries + k * ENTRY, cell, scale, limit)
            if found != OK:
                status, cause = found, k
    if status == FAILED:
        atomic_add(words(counter), -1)
    _unlock_all(entries, n)
    for k in range(fixed[_STORE_COUNT]):
        unlock(words(words(stores[k])[STEP_LOCK]))
    leave_critical()
    return status | cause << CAUSE_SHIFT if status else OK


@Native
def _step(
    fixed: int,
    number: int,
    settings: int,
    scale: float,
    limit: float,
    max_norm: float,
    p: float,
    counted: float,
) -> tuple[int, float]:
    given = words(stack_words())
    floats = pointer(address_of(given), np.float64)
    given[_NUMBER], given[_SETTINGS], floats[_SCALE], floats[_LIMIT] = number, settings, scale, limit
    floats[_MAX_NORM], floats[_P], floats[_COUNTED], floats[_NORM] = max_norm, p, counted, 0.0
    outcome = _take_step(words(fixed), given)
    return outcome, floats[_NORM]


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
        self._entries = np.zeros((len(members), ENTRY), np.int64)
        self._states: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # What the entries of tables point to.
        for entry, (member, layout, first_setting) in zip(self._entries, members, strict=True):
            cell = member._cell
            entry[CELL], entry[LAYOUT], entry[FIRST_SETTING] = cell.address, layout, first_setting
            entry[SIZE] = size = cell.size
            entry[SPAN] = size // max(cell.shape[0], 1) if len(cell.shape) > 1 else size
            if isinstance(member, TableParam):
                entry[TABLE], entry[SPAN] = member._rows.descriptor.address, member.table.dim
            elif member._store is not None:
                entry[STORE] = address(member._store._session.records.words)
        self._stores = {member._store for member, _, _ in members if member._store is not None}
        stores = sorted(address(store._session.records.words) for store in self._stores)
        self._fixed = np.array(
            [address(self._entries), len(members), address(counter), len(stores), *stores], np.int64
        )
        # It takes the words from `_NUMBER` to `_COUNTED`, and returns the outcome of `_take_step` and the norm.
        self.run = functools.partial(_step.call, address(self._fixed))

    def routine(self, settings: int, clipping: tuple[float, float, float]) -> tuple[Routine, np.ndarray]:
        """The step as other kernels call it, and an array that must live meanwhile. Its last float is the norm."""
        given = np.array([0, 0, 1, *clipping, -1, 0], np.float64)
        given.view(np.int64)[:_SCALE] = ANY_NUMBER, settings
        return (_take_step.address(), address(self._fixed), address(given)), given

    def load_norm_kernels(self) -> None:
        """Before the first step that clips by the norm. Most optimizers never do, and need not compile them."""
        entry = CEntry((types.int64, types.int64, types.CPointer(types.float64)))
        kernels = {dtype: jit.load(_add_power_sum, dtype, entry) for dtype in set(self._dtypes)}
        self._entries[:, NORM_KERNEL] = [kernels[dtype] for dtype in self._dtypes]
        self.can_clip = True

    def load_constraint_kernels(self) -> None:
        self._entries[:, CONSTRAIN] = [constrain.address(dtype) for dtype in self._dtypes]
        self.can_constrain = True

    def load_row_kernel(self, k: int) -> None:
        kernel = row_steps.table_rows if self._entries[k, TABLE] else row_steps.param_rows
        self._entries[k, ROW_KERNEL] = kernel.address(self._dtypes[k])

    def set_range(self, k: int, is_counted: bool, draft: int, first: int, left_out: int) -> None:
        entry = self._entries[k]
        entry[IS_COUNTED], entry[DRAFT], entry[FIRST], entry[LEFT_OUT] = is_counted, draft, first, left_out

    def set_kernel(self, k: int, kernel: int) -> None:
        self._entries[k, KERNEL] = kernel

    def has_state_of(self, k: int, layout: int) -> bool:
        return self._entries.item(k, TABLE_LAYOUT) == layout

    def set_state(self, k: int, layout: int, block: np.ndarray, columns: np.ndarray) -> None:
        """For a table, with its cell's mutex held."""
        entry, self._states[k] = self._entries[k], (block, columns)
        entry[TABLE_LAYOUT], entry[BLOCK], entry[COLUMNS] = layout, address(block), address(columns)
