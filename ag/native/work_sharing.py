"""A thread that waits in native code runs parts of the work that it is waiting for.

The working thread cuts a long loop into parts and publishes it in the process's one job slot. The cuts depend only on
sizes, so the result does not depend on which thread runs which part.
"""

from ag.native.intrinsics import (
    Words,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    process_words,
    sleep,
    spin,
    words,
    yield_core,
)
from ag.native.jit import Linked
from ag.native.process import JOB_SLOT

PART = 1 << 14  # Elements: some microseconds of work, and so far more than it costs to claim them.

# Words of the process. The open parts are a range: its start in the low half, and its end in the high half.
_TAKEN, _KERNEL, _JOB, _OPEN, _FINISHED, _TOTAL = range(JOB_SLOT, JOB_SLOT + 6)
_HALF = 32


def _run_a_part(last: bool) -> bool:
    """The owner works from the front and helpers from the back, so each core meets the same memory again."""
    slot = process_words()
    parts = atomic_load(slot + _OPEN)
    start, end = parts & (1 << _HALF) - 1, parts >> _HALF
    if start >= end:
        return False
    if compare_and_swap(slot + _OPEN, parts, parts - (1 << _HALF) if last else parts + 1):
        atomic_add(slot + _TOTAL, call(slot[_KERNEL], words(slot[_JOB]), end - 1 if last else start))
        atomic_add(slot + _FINISHED, 1)
    return True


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
    if _run_a_part(True):
        return 0
    pause(attempt)
    return attempt + 1


@Linked
def share(kernel: int, job: Words, parts: int) -> int:
    """The sum of the C function `kernel(job, part)` over all parts. It must not wait, or need the GIL."""
    slot, total = process_words(), 0
    if parts == 1 or not compare_and_swap(slot + _TAKEN, 0, 1):
        for part in range(parts):
            total += call(kernel, job, part)
        return total
    slot[_KERNEL], slot[_JOB], slot[_FINISHED], slot[_TOTAL] = kernel, address_of(job), 0, 0
    atomic_store(slot + _OPEN, parts << _HALF)
    attempt = 0
    while atomic_load(slot + _FINISHED) < parts:
        if not _run_a_part(False):
            pause(attempt)
            attempt += 1
    total = slot[_TOTAL]
    atomic_store(slot + _TAKEN, 0)
    return total


def cut(n: int, part: int, parts: int, multiple: int) -> tuple[int, int]:
    """Where one of nearly equal parts of n items starts and ends."""
    pieces = (n + multiple - 1) // multiple
    return pieces * part // parts * multiple, min(pieces * (part + 1) // parts * multiple, n)
