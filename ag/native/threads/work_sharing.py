"""Jobs in parts, which the pool's workers help with, and so does any thread that waits in native code.

The thread that owns a job publishes it in a slot, and runs parts itself until none is left. So it needs no helper.
"""

from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    float_mode,
    process_words,
    set_float_mode,
    sleep,
    spin,
    words,
    yield_core,
)
from ag.native.process import JOB_SLOTS, LINE, MOST_JOBS, WAKER

PART = 1 << 14  # Elements: some microseconds of work, and so far more than it costs to claim them.

# The words of a slot. The open parts are a range: its start in the low half, and its end in the high half.
_TAKEN, _KERNEL, _JOB, _FLOAT_MODE, _OPEN, _FINISHED, _TOTAL = range(7)
_HALF = 32


def _run_a_part(slot: Pointer, helping: bool) -> bool:
    """The owner works from the front and helpers from the back, so each core meets the same memory again."""
    parts = atomic_load(slot + _OPEN)
    start, end = parts & (1 << _HALF) - 1, parts >> _HALF
    if start >= end:
        return False
    if compare_and_swap(slot + _OPEN, parts, parts - (1 << _HALF) if helping else parts + 1):
        own_mode = float_mode()
        set_float_mode(slot[_FLOAT_MODE])  # Helpers must treat denormals as the owner does.
        atomic_add(slot + _TOTAL, call(slot[_KERNEL], words(slot[_JOB]), end - 1 if helping else start))
        set_float_mode(own_mode)
        atomic_add(slot + _FINISHED, 1)
    return True


def _slot(number: int) -> Pointer:
    return process_words() + (JOB_SLOTS + number * LINE)


def _take(slot: Pointer) -> bool:
    return atomic_load(slot + _TAKEN) == 0 and compare_and_swap(slot + _TAKEN, 0, 1)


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
        if _run_a_part(_slot(number), True):
            return 0
    pause(attempt)
    return attempt + 1


@Linked
def share(kernel: int, job: Words, parts: int) -> int:
    """The sum of the C function `kernel(job, part)` over all parts. It must not wait, or need the GIL."""
    number, total = 0 if parts > 1 else MOST_JOBS, 0
    while number < MOST_JOBS and not _take(_slot(number)):
        number += 1
    if number == MOST_JOBS:
        for part in range(parts):
            total += call(kernel, job, part)
        return total
    slot = _slot(number)
    slot[_KERNEL], slot[_JOB], slot[_FLOAT_MODE] = kernel, address_of(job), float_mode()
    slot[_FINISHED], slot[_TOTAL] = 0, 0
    atomic_store(slot + _OPEN, parts << _HALF)
    if process_words()[WAKER]:
        call(process_words()[WAKER], parts - 1)
    attempt = 0
    while atomic_load(slot + _FINISHED) < parts:
        if not _run_a_part(slot, False):
            pause(attempt)
            attempt += 1
    total = slot[_TOTAL]
    atomic_store(slot + _TAKEN, 0)
    return total


def cut(n: int, part: int, parts: int, multiple: int) -> tuple[int, int]:
    """Where one of nearly equal parts of n items starts and ends."""
    pieces = (n + multiple - 1) // multiple
    return pieces * part // parts * multiple, min(pieces * (part + 1) // parts * multiple, n)
