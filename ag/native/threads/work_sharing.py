"""Jobs in parts, which the pool's workers help with, and so does any thread that waits in native code.

The thread that owns a job publishes it in a slot, and runs parts itself until none is left. So it needs no helper.
"""

from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    float_mode,
    set_float_mode,
    sleep,
    spin,
    this_process,
    yield_core,
)
from ag.native.process import MOST_JOBS, JobSlot
from ag.native.structs import Struct

PART = 1 << 14  # Elements: some microseconds of work, and so far more than it costs to claim them.

_HALF = 32  # The bits in each half of `JobSlot.open_parts`.


def _run_a_part(slot: JobSlot, helping: bool) -> bool:
    """The owner works from the front and helpers from the back, so each core meets the same memory again."""
    parts = atomic_load(slot.ref.open_parts)
    start, end = parts & (1 << _HALF) - 1, parts >> _HALF
    if start >= end:
        return False
    if compare_and_swap(slot.ref.open_parts, parts, parts - (1 << _HALF) if helping else parts + 1):
        own_mode = float_mode()
        set_float_mode(slot.float_mode)  # Helpers must treat denormals as the owner does.
        atomic_add(slot.ref.total, call(slot.kernel, slot.job, end - 1 if helping else start))
        set_float_mode(own_mode)
        atomic_add(slot.ref.finished, 1)
    return True


def _take(slot: JobSlot) -> bool:
    return atomic_load(slot.ref.is_taken) == 0 and compare_and_swap(slot.ref.is_taken, 0, 1)


@Linked
def pause(attempt: int) -> None:
    """Most waits last microseconds, less than it takes to wake a sleeper. Longer ones give up the core."""
    if attempt < 200:
        spin()
    elif attempt < 4000:
        yield_core()
    else:
        sleep(100)


@Linked
def help_or_pause(attempt: int) -> int:
    """One turn of a loop that waits. Start with 0, and pass the result back in."""
    for number in range(MOST_JOBS):
        if _run_a_part(this_process().slots[number], True):
            return 0
    pause(attempt)
    return attempt + 1


@Linked
def share(kernel: int, job: Struct, parts: int) -> int:
    """The sum of the C function `kernel(job, part)` over all parts. It must not wait, or need the GIL."""
    total = 0
    number = 0 if parts > 1 else MOST_JOBS  # A single part needs no slot.
    while number < MOST_JOBS and not _take(this_process().slots[number]):
        number += 1
    if number == MOST_JOBS:
        for part in range(parts):
            total += call(kernel, job, part)
        return total
    slot = this_process().slots[number]
    slot.kernel, slot.job, slot.float_mode = kernel, address_of(job), float_mode()
    slot.finished, slot.total = 0, 0
    atomic_store(slot.ref.open_parts, parts << _HALF)
    if this_process().wake_workers:
        call(this_process().wake_workers, parts - 1)
    attempt = 0
    while atomic_load(slot.ref.finished) < parts:
        if not _run_a_part(slot, False):
            pause(attempt)
            attempt += 1
    total = slot.total
    atomic_store(slot.ref.is_taken, 0)
    return total


def cut(n: int, part: int, parts: int, multiple: int) -> tuple[int, int]:
    """Where one of nearly equal parts of n items starts and ends."""
    pieces = (n + multiple - 1) // multiple
    return pieces * part // parts * multiple, min(pieces * (part + 1) // parts * multiple, n)
