"""One optimizer step: on all dense Params in one call, and on rows."""

import functools
from collections.abc import Callable, Sequence
from math import inf

import numpy as np
from numba import types

from ag.backend import (
    GRADIENT,
    HAS_GRADIENT,
    MUTEX,
    NOT_FINITE,
    PAYLOAD,
    CEntry,
    Doubles,
    Native,
    Pointer,
    address,
    address_of,
    atomic_add,
    begin_write,
    call,
    compare_and_swap,
    data_of,
    end_write,
    enter_critical,
    flush_denormals,
    help_or_pause,
    is_mine,
    jit,
    leave_critical,
    plus,
    pointer,
    real,
    release,
    reserve,
    restore_denormals,
    share,
    stack_words,
    try_lock,
    words,
)
from ag.backend import cell as cells
from nn.core import state
from nn.optim.rule_kernel import (
    BLOCK,
    COUNT,
    COUNT_PARTS,
    DONE,
    GRADIENTS,
    JOB,
    LIMIT,
    PARTS,
    SCALE,
    SETTINGS,
    SLOTS,
    SPAN,
    STEP,
    VALUES,
    WIDTH,
)

# A Param's entry is a job, which is guarded by the Param's mutex, and then these fields.
CELL, KERNEL, LAYOUT, FIRST_SETTING, SIZE, NORM_KERNEL, HAS_ROWS, ENTRY = range(JOB, JOB + 8)
_RULE, _STEP, _ROWS, _BLOCK = state.RULE, state.STEP, state.ROWS, state.BLOCK

# Why a step stopped. Only after the last may it have changed something.
OK, NON_FINITE, UNPREPARED, NESTED, NO_MEMORY, OVERTAKEN, FAILED = range(7)

# A step with rows is taken in parts: BEGIN, then APPLY or CANCEL, then END. The Params are locked in between.
BEGIN, APPLY, END, CANCEL = 1, 2, 4, 8
WHOLE = BEGIN | APPLY | END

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
        if is_mine(_cell(entries, k) + MUTEX):
            release(_cell(entries, k) + MUTEX)


def _lock_all(entries: Pointer, n: int) -> None:
    """Locks each Param that may have a gradient. It never waits while it holds a lock, so it cannot deadlock."""
    k = attempt = 0
    while k < n:
        cell = _cell(entries, k)
        if cell[HAS_GRADIENT] | entries[k * ENTRY + HAS_ROWS] == 0 or try_lock(cell + MUTEX):
            k += 1
        else:
            _unlock_all(entries, k)
            k, attempt = 0, help_or_pause(attempt)


def _is_due(cell: Pointer) -> bool:
    return is_mine(cell + MUTEX) and cell[HAS_GRADIENT] != 0


def _run(kernel: int, job: Pointer, scale: float, limit: float) -> int:
    # State that decays towards zero would otherwise spend thousands of steps as slow denormals.
    mode = flush_denormals()
    numbers = pointer(address_of(job), np.float64)
    numbers[SCALE], numbers[LIMIT] = scale, limit
    parts = job[PARTS] = call(kernel, job, COUNT_PARTS)
    done = share(kernel, job, parts)
    restore_denormals(mode)  # A kernel does this too, for the sake of helpers, but not if it raises.
    return OK if done == DONE * parts else FAILED


def _update(cell: Pointer, job: Pointer, kernel: int, scale: float, limit: float) -> int:
    """With the mutex held, the payload prepared, and memory reserved."""
    payload = words(cell[PAYLOAD])
    job[VALUES] = begin_write(cell, True)
    payload[_STEP] += 1
    job[STEP], job[BLOCK] = payload[_STEP], payload[_BLOCK]
    status = _run(kernel, job, scale, limit)
    end_write(cell, job[VALUES])
    return status


def _check(entries: Pointer, n: int) -> tuple[int, int]:
    """With the Params locked: why the step cannot be taken, and the Param that is the cause."""
    status = cause = 0
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if not is_mine(cell + MUTEX):
            continue
        if cell[HAS_GRADIENT] == NOT_FINITE:
            return NON_FINITE, k
        if not reserve(cell):
            status, cause = NO_MEMORY, k
        elif cell[HAS_GRADIENT] and (
            cell[PAYLOAD] == 0 or words(cell[PAYLOAD])[_RULE] != entry[LAYOUT] or entry[KERNEL] == 0
        ):
            status, cause = UNPREPARED, k
    return status, cause


def _apply(entries: Pointer, n: int, settings: int, scale: float, limit: float) -> tuple[int, int]:
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if _is_due(cell):
            entry[COUNT] = words(cell[PAYLOAD])[_ROWS]
            entry[WIDTH] = entry[SIZE] // max(entry[COUNT], 1)
            entry[GRADIENTS], entry[SETTINGS] = cell[GRADIENT], settings + 8 * entry[FIRST_SETTING]
            status = _update(cell, entry, entry[KERNEL], scale, limit)
            cell[HAS_GRADIENT] = 0
            if status != OK:
                return status, k
            if not entry[HAS_ROWS]:
                release(cell + MUTEX)
    return OK, 0


@Native
def _step(
    at: int,
    n: int,
    counter: int,
    parts: int,
    number: int,
    settings: int,
    scale: float,
    limit: float,
    max_norm: float,
    p: float,
    total: float,
) -> tuple[int, int, float, float]:
    entries, status, cause, norm = words(at), OK, 0, 0.0
    for k in range(n if parts & BEGIN else 0):
        if is_mine(_cell(entries, k) + MUTEX):
            return NESTED, k, scale, norm
    if parts == WHOLE:
        enter_critical()
    if parts & BEGIN:
        _lock_all(entries, n)
        status, cause = _check(entries, n)
        if status == OK and number == ANY_NUMBER:
            atomic_add(words(counter), 1)
        elif status == OK and not compare_and_swap(words(counter), number, number + 1):
            status = OVERTAKEN
        sums = pointer(stack_words(), np.float64)
        sums[0], sums[1] = total, p
        for k in range(n):
            entry, cell = entries + k * ENTRY, _cell(entries, k)
            if status == NON_FINITE and _is_due(cell):
                cell[HAS_GRADIENT] = 0
            if status == OK and max_norm < inf and _is_due(cell):
                call(entry[NORM_KERNEL], cell[GRADIENT], entry[SIZE], sums)
        if max_norm < inf:
            norm = scale * (sums[0] if p == inf else sums[0] ** (1.0 / p))
            scale *= min(max_norm / (norm + 1e-6), 1.0)
    if parts & APPLY and status == OK:
        status, cause = _apply(entries, n, settings, scale, limit)
    if parts & CANCEL or status == FAILED:
        atomic_add(words(counter), -1)
    if parts & END or status != OK:
        _unlock_all(entries, n)
    if parts == WHOLE:
        leave_critical()
    return status, cause, scale, norm


class DenseStep:
    """The table of the Params that an optimizer steps. Threads share it."""

    def __init__(self, members: Sequence[tuple[cells.Cell, int, int]], counter: np.ndarray) -> None:
        """Each member is a Param's cell, the number of its state's layout, and where its settings start.

        A step adds 1 to `counter` in the call that takes it, so that no interrupt can come between the two.
        """
        self._counter, self._dtypes, self.can_clip = counter, [cell.dtype for cell, _, _ in members], False
        self._entries = np.zeros((len(members), ENTRY), np.int64)
        for entry, (cell, layout, first_setting) in zip(self._entries, members, strict=True):
            size = cell.gradient.size
            entry[CELL], entry[LAYOUT], entry[FIRST_SETTING] = cell.address, layout, first_setting
            entry[SIZE] = size
            entry[SPAN] = size // max(cell.shape[0], 1) if len(cell.shape) > 1 else size
        # Call it with (which parts, the step's number, the settings' address, scale, limit, max_norm, p, the rows'
        # power sum). It returns (a status, the Param that caused it, the scale after clipping, the norm).
        self.run = functools.partial(_step.call, address(self._entries), len(members), address(counter))

    def load_norm_kernels(self) -> None:
        """Before the first step that clips by the norm. Most optimizers never do, and need not compile them."""
        entry = CEntry((types.int64, types.int64, types.CPointer(types.float64)))
        kernels = {dtype: jit.load(_add_power_sum, dtype, entry) for dtype in set(self._dtypes)}
        self._entries[:, NORM_KERNEL] = [kernels[dtype] for dtype in self._dtypes]
        self.can_clip = True

    def lock_for_rows(self, k: int) -> None:
        """From now on, steps lock this Param even if it has no dense gradient."""
        self._entries[k, HAS_ROWS] = 1

    def set_kernel(self, k: int, kernel: int) -> None:
        self._entries[k, KERNEL] = kernel


@Native
def _run_job(cell: int, kernel: int, job: int, scale: float, limit: float) -> int:
    if cell:
        return _update(words(cell), words(job), kernel, scale, limit)
    return _run(kernel, words(job), scale, limit)


# Takes the gradients' scale and limit, updates some rows, and returns a status. It allocates nothing.
RowJob = Callable[[float, float], int]


def _row_job(
    cell: int,
    kernel: int,
    gradients: np.ndarray,
    slots: np.ndarray,
    settings: np.ndarray,
    lent: Sequence[np.ndarray],
) -> RowJob:
    """`lent` is a table's values and block, or empty for the rows of a Param."""
    assert slots.dtype == np.int64 and slots.flags.c_contiguous and len(slots) == len(gradients)
    job, run = np.zeros(JOB, np.int64), _run_job.call
    job[GRADIENTS], job[SLOTS], job[SETTINGS] = address(gradients), address(slots), address(settings)
    job[COUNT], job[WIDTH] = gradients.shape
    job[SPAN] = job[WIDTH]
    if lent:
        job[VALUES], job[BLOCK] = map(address, lent)
    alive = gradients, slots, settings, lent
    return lambda scale, limit, alive=alive: run(cell, kernel, address(job), scale, limit)  # type: ignore[misc]


def param_rows_job(
    cell: cells.Cell, kernel: int, gradients: np.ndarray, keys: np.ndarray, settings: np.ndarray
) -> RowJob:
    """For a Param that the step has locked, and whose payload is prepared by rows."""
    return _row_job(cell.address, kernel, gradients, keys, settings, ())


def lent_rows_job(
    values: np.ndarray,
    arrays: Sequence[np.ndarray],
    steps: np.ndarray | None,
    kernel: int,
    gradients: np.ndarray,
    slots: np.ndarray,
    settings: np.ndarray,
) -> RowJob:
    """For rows that a table has lent, with their state arrays and step counts."""
    if (values.dtype, values.shape[1]) != (gradients.dtype, gradients.shape[1]):
        raise ValueError("the table was replaced by one of another width or type since the backward pass")
    block = state.block(0 if steps is None else address(steps), arrays, len(values))
    return _row_job(0, kernel, gradients, slots, settings, (values, block))
