"""Keeps threads from going to sleep on the GIL.

A thread that returns from native code while another runs Python waits in the operating system, and waking it
takes longer than a small training step's Python. So threads pass a baton as well. One that returns first spins
until the baton is free, which is the moment at which the other has let go of the GIL.

The baton guards nothing. Its holder may be blocked or gone, so the spinning is bounded.
"""

from ag.native.intrinsics import atomic_load, atomic_store, compare_and_swap, process_words, thread_id
from ag.native.process import GIL_HOLDER
from ag.native.waiting import pause

_PATIENCE = 300  # Attempts: about 50 microseconds.


def put_down() -> None:
    atomic_store(process_words() + GIL_HOLDER, 0)


def pick_up() -> None:
    baton, me = process_words() + GIL_HOLDER, thread_id()
    for attempt in range(_PATIENCE):
        holder = atomic_load(baton)
        if holder == me or (holder == 0 and compare_and_swap(baton, 0, me)):
            return
        pause(attempt)
    atomic_store(baton, me)
