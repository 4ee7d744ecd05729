"""Runs one schedule on several batches in one native call. Python between them would keep other threads waiting."""

from ag.native.jit.builtin import Doubles, IntegerMatrix, Native
from ag.native.jit.intrinsics import call, copy_bytes, pointer, words
from ag.native.jit.specialize import real
from ag.native.memory import ARRAY_DATA
from ag.native.structs import Struct
from ag.runtime.executor import STATUS_BITS, run_schedule
from ag.runtime.layout import Instruction, Row

Routine = tuple[int, int, int]  # The address of a C function that returns a status, and its two arguments.

FAILED = -1


class Target(Struct):
    """Where a program reads one of its arguments."""

    start: int
    nbytes: int


@Native
def run(
    schedule: Instruction, stop: int, rows: Row, operands: int, loss: int, targets: Target, sources: IntegerMatrix,
    losses: Doubles, routine: int, first: int, second: int,
) -> tuple[int, int]:  # fmt: skip
    """For each column of `sources`: copies its arrays to the `targets`, runs the schedule, and calls the routine.

    A source is the `id` of an array. It returns the batch at which it stopped, and FAILED if the schedule did, or else
    the routine's status.
    """
    row = rows[loss]
    for i in range(len(losses)):
        for k in range(len(sources)):
            copy_bytes(targets[k].start, words(sources[k, i] + ARRAY_DATA)[0], targets[k].nbytes)
        pointer(row.grad, real)[0] = 1.0
        if run_schedule(schedule, 0, stop, rows, operands) != stop << STATUS_BITS:
            return i, FAILED
        losses[i] = pointer(row.value, real)[0]
        status = call(routine, first, second)
        if status:
            return i, status
    return len(losses), 0
