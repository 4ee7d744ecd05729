"""Keeps threads from going to sleep on the GIL.

A thread that returns from native code while another runs Python waits in the operating system, and waking it
takes longer than a small training step's Python. So one word says which thread probably has the GIL, and a thread
that returns first spins until that one has entered native code again.

The word guards nothing. The thread that it names may be blocked or gone, so the spinning is bounded.
Another word counts the threads that are in native code, so that the pool can leave their cores to them.
"""

from ag.native.jit import Linked
from ag.native.jit.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    this_process,
    thread_id,
)
from ag.native.threads.work_sharing import pause

_PATIENCE = 300  # Attempts: about 50 microseconds.


@Linked
def released() -> None:
    atomic_store(this_process().ref.gil_holder, 0)
    atomic_add(this_process().ref.native_callers, 1)


@Linked
def wait_for_turn() -> None:
    word, me = this_process().ref.gil_holder, thread_id()
    for attempt in range(_PATIENCE):
        holder = atomic_load(word)
        if holder == me or (holder == 0 and compare_and_swap(word, 0, me)):
            break
        pause(attempt)
    atomic_store(word, me)
    atomic_add(this_process().ref.native_callers, -1)
