"""One optimizer step: on all dense Params in one call, and on rows."""

import functools
from collections.abc import Sequence
from math import inf

import numpy as np

from ag.native import cell as cells
from ag.native.cell import GRADIENT, HAS_GRADIENT, MUTEX, NOT_FINITE, PAYLOAD, begin_write, end_write
from ag.native.intrinsics import (
    Pointer,
    address_of,
    call,
    flush_denormals,
    plus,
    pointer,
    restore_denormals,
    words,
)
from ag.native.jit import Native
from ag.native.layout import address
from ag.native.locks import is_mine, release, try_lock
from ag.native.waiting import help_or_pause, share
from nn.native import state
from nn.native.rule import (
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
    SPAN,
    STEP,
    VALUES,
    WIDTH,
)

# A Param's entry is a job, which is guarded by the Param's mutex, and then these fields.
CELL, KERNEL, LAYOUT, FIRST_SETTING, SIZE, IS_SINGLE, ENTRY = range(JOB, JOB + 7)
_RULE, _STEP, _ROWS, _BLOCK = state.RULE, state.STEP, state.ROWS, state.BLOCK

# Why a step stopped. Only after the last two may it have changed something.
OK, SPOILED, UNPREPARED, NESTED, NO_MEMORY, FAILED = range(6)


def _power_sum(x: Pointer, n: int, p: float) -> float:
    """The sum of |x| ** p, or the largest |x| if p is infinite."""
    total = 0.0
    if p == 2.0:
        for i in range(n):
            total = plus(total, np.float64(x[i]) * x[i])
    else:
        for i in range(n):
            size = abs(np.float64(x[i]))
            total = max(total, size) if p == inf else total + size**p
    return total


def _add_power_sum(total: float, at: int, n: int, single: int, p: float) -> float:
    part = _power_sum(pointer(at, np.float32), n, p) if single else _power_sum(pointer(at, np.float64), n, p)
    return max(total, part) if p == inf else total + part


@Native
def _add_rows_power_sum(total: float, at: int, n: int, single: int, p: float) -> float:
    return _add_power_sum(total, at, n, single, p)


def add_power_sum(total: float, rows: np.ndarray, p: float) -> float:
    """Adds the share of some row gradients to what the global norm is the root of."""
    return _add_rows_power_sum.call(total, address(rows), rows.size, rows.itemsize == 4, p)


def _cell(entries: Pointer, k: int) -> Pointer:
    return words(entries[k * ENTRY + CELL])


def _unlock_all(entries: Pointer, n: int) -> None:
    for k in range(n):
        if is_mine(_cell(entries, k) + MUTEX):
            release(_cell(entries, k) + MUTEX)


def _lock_all(entries: Pointer, n: int) -> None:
    """Locks each Param that has a gradient. It never waits while it holds a lock, so it cannot deadlock."""
    k = attempt = 0
    while k < n:
        if _cell(entries, k)[HAS_GRADIENT] == 0 or try_lock(_cell(entries, k) + MUTEX):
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
    """With the mutex held, and the payload prepared."""
    payload = words(cell[PAYLOAD])
    job[VALUES] = begin_write(cell)
    if job[VALUES] == 0:
        return NO_MEMORY
    payload[_STEP] += 1
    job[STEP], job[BLOCK] = payload[_STEP], payload[_BLOCK]
    status = _run(kernel, job, scale, limit)
    end_write(cell, job[VALUES])
    return status


@Native
def _step(
    at: int, n: int, settings: int, scale: float, limit: float, max_norm: float, p: float, total: float
) -> tuple[int, int, float, float]:
    entries = words(at)
    for k in range(n):
        if is_mine(_cell(entries, k) + MUTEX):
            return NESTED, k, scale, 0.0
    _lock_all(entries, n)
    for k in range(n):
        cell = _cell(entries, k)
        if _is_due(cell) and cell[HAS_GRADIENT] == NOT_FINITE:
            for other in range(n):
                if _is_due(_cell(entries, other)):
                    _cell(entries, other)[HAS_GRADIENT] = 0
            _unlock_all(entries, n)
            return SPOILED, k, scale, 0.0
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if not _is_due(cell):
            continue
        if cell[PAYLOAD] == 0 or words(cell[PAYLOAD])[_RULE] != entry[LAYOUT] or entry[KERNEL] == 0:
            _unlock_all(entries, n)
            return UNPREPARED, k, scale, 0.0
        if max_norm < inf:
            total = _add_power_sum(total, cell[GRADIENT], entry[SIZE], entry[IS_SINGLE], p)
    norm = scale * (total if p == inf else total ** (1.0 / p))
    if max_norm < inf:
        scale *= min(max_norm / (norm + 1e-6), 1.0)
    for k in range(n):
        entry, cell = entries + k * ENTRY, _cell(entries, k)
        if _is_due(cell):
            entry[COUNT] = words(cell[PAYLOAD])[_ROWS]
            entry[WIDTH] = entry[SIZE] // max(entry[COUNT], 1)
            entry[GRADIENTS], entry[SETTINGS] = (
                cell[GRADIENT],
                address_of(words(settings) + entry[FIRST_SETTING]),
            )
            status = _update(cell, entry, entry[KERNEL], scale, limit)
            cell[HAS_GRADIENT] = 0
            if status != OK:
                _unlock_all(entries, n)
                return status, k, scale, norm
        if is_mine(cell + MUTEX):
            release(cell + MUTEX)
    return OK, 0, scale, norm


class DenseStep:
    """The table of the Params that an optimizer steps. Threads share it."""

    def __init__(self, members: Sequence[tuple[cells.Cell, int, int]]) -> None:
        """Each member is a Param's cell, the number of its state's layout, and where its settings start."""
        self._entries = np.zeros((len(members), ENTRY), np.int64)
        for entry, (cell, layout, first_setting) in zip(self._entries, members, strict=True):
            size = cell.gradient.size
            entry[CELL], entry[LAYOUT], entry[FIRST_SETTING] = cell.address, layout, first_setting
            entry[SIZE], entry[IS_SINGLE] = size, cell.dtype == np.float32
            entry[SPAN] = size // max(cell.shape[0], 1) if len(cell.shape) > 1 else size
        # Call it with (the settings' address, scale, limit, max_norm, p, the rows' power sum).
        # It returns (a status, the number of the Param that caused it, the scale after clipping, the norm).
        self.run = functools.partial(_step.call, address(self._entries), len(members))

    def set_kernel(self, k: int, kernel: int) -> None:
        self._entries[k, KERNEL] = kernel


@Native
def _run_job(kernel: int, job: int, scale: float, limit: float) -> int:
    return _run(kernel, words(job), scale, limit)


@Native
def _run_job_on_param(cell: int, kernel: int, job: int, scale: float, limit: float) -> int:
    return _update(words(cell), words(job), kernel, scale, limit)


def _job(
    values: int, gradients: np.ndarray, slots: np.ndarray, block: int, settings: np.ndarray
) -> np.ndarray:
    assert slots.dtype == np.int64 and slots.flags.c_contiguous and len(slots) <= len(gradients)
    width = gradients.shape[1]
    job = [values, address(gradients), address(slots), len(slots), width, block, 0, address(settings), width]
    return np.array(job + [0] * (JOB - len(job)), np.int64)


def update_param_rows(
    cell: cells.Cell,
    kernel: int,
    gradients: np.ndarray,
    keys: np.ndarray,
    settings: np.ndarray,
    scale: float,
    limit: float,
) -> int:
    """With the mutex held, and the payload prepared by rows. Returns a status."""
    job = _job(0, gradients, keys, 0, settings)
    return _run_job_on_param.call(cell.address, kernel, address(job), scale, limit)


def update_lent_rows(
    values: np.ndarray,
    arrays: Sequence[np.ndarray],
    steps: np.ndarray | None,
    kernel: int,
    gradients: np.ndarray,
    slots: np.ndarray,
    settings: np.ndarray,
    scale: float,
    limit: float,
) -> int:
    """Updates rows that a table has lent, with their state arrays and step counts. Returns a status."""
    if (values.dtype, values.shape[1]) != (gradients.dtype, gradients.shape[1]):
        raise ValueError("the table was replaced by one of another width or type since the backward pass")
    block = state.block(0 if steps is None else address(steps), arrays, len(values))
    job = _job(address(values), gradients, slots, address(block), settings)
    return _run_job.call(kernel, address(job), scale, limit)
