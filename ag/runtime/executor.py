"""The one loop that runs every graph, and the instructions that belong to no operator.

A schedule is an array of (kernel address, row number). The loop stops at an address of 0, which stands
for work that Python must do, and at a kernel that reports an error.
"""

import functools

import numpy as np

from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import Pointer, call, pointer, words, zero_bytes
from ag.native.jit.specialize import real
from ag.native.memory import ARRAY_DATA
from ag.runtime.binding import instruction_kernel
from ag.runtime.cell import add_gradient, borrow_gradient, give_back_gradient, pin, unpin
from ag.runtime.layout import ARGUMENTS, GRAD, NBYTES, OPERANDS, PLAN, ROW, STATE, VALUE

STATUS_BITS = 8


def run_schedule(schedule: int, position: int, stop: int, rows: int, operands: int) -> int:
    """Returns the position at which it stopped, shifted left by STATUS_BITS, plus the kernel's error code."""
    steps, tape = words(schedule), words(rows)
    for i in range(position, stop):
        kernel = steps[2 * i]
        if kernel == 0:
            return i << STATUS_BITS
        status = call(kernel, tape + steps[2 * i + 1] * ROW, tape, words(operands), 0)
        if status != 0:
            return i << STATUS_BITS | status
    return stop << STATUS_BITS


run = Native(run_schedule)


def _run_row(kernel: int, array: int, i: int, rows: int, operands: int) -> int:
    """Computes one row into the NumPy array with this `id`."""
    row = words(rows) + i * ROW
    row[VALUE] = words(array + ARRAY_DATA)[0]
    return call(kernel, row, words(rows), words(operands), 0)


run_large_row, run_small_row = Native(_run_row), holding_the_gil(_run_row)


def _clear_gradient(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    zero_bytes(row[GRAD], words(row[PLAN])[NBYTES])
    return 0


def _point_into_input(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    row[VALUE] = rows[operands[row[OPERANDS]] * ROW + VALUE] + row[STATE]
    return 0


# The arguments in a Param's plan are its cell and its number of elements.


def _pin_param(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    row[VALUE] = pin(words(words(row[PLAN])[ARGUMENTS]))
    return 0


def _unpin_param(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    unpin(row[VALUE])
    row[VALUE] = 0
    return 0


def _borrow(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    buffer = 0 if row[STATE] else borrow_gradient(words(words(row[PLAN])[ARGUMENTS]))
    if buffer:
        row[GRAD], row[STATE] = buffer, row[GRAD]
    return 0


def _give_back(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    if row[STATE]:
        give_back_gradient(words(words(row[PLAN])[ARGUMENTS]), row[GRAD])
        row[GRAD], row[STATE] = row[STATE], 0
    return 0


def _deliver(row: Pointer, rows: Pointer, operands: Pointer) -> int:
    plan = words(row[PLAN])
    add_gradient(words(plan[ARGUMENTS]), pointer(row[GRAD], real), plan[ARGUMENTS + 1], row[STATE] != 0)
    if row[STATE]:
        row[GRAD], row[STATE] = row[STATE], 0
    return 0


_KERNELS = {
    "clear": _clear_gradient,
    "alias": _point_into_input,
    "pin": _pin_param,
    "unpin": _unpin_param,
    "borrow": _borrow,
    "give back": _give_back,
    "deliver": _deliver,
}


@functools.cache
def kernel(name: str, dtype: np.dtype | None = None) -> int:
    return instruction_kernel(_KERNELS[name], dtype)
