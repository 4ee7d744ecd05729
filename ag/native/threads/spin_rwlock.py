"""A reader-writer lock that compiled code takes without the GIL. It is not re-entrant.

Readers and writers take turns (Brandenburg and Anderson's phase-fair lock). A reader waits for one writer at most,
and a writer only for the readers that came before it.
"""

from ag.native.jit import Linked
from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import Words, atomic_add, atomic_load, words
from ag.native.memory import address, aligned_bytes
from ag.native.threads.critical import critical
from ag.native.threads.locks import acquire, is_mine, release
from ag.native.threads.work_sharing import help_or_pause

# _ENTERED and _LEFT count readers in steps of _READER. While a writer is there, the low bits of _ENTERED hold _PHASE,
# which differs from one writer to the next.
_WRITER, _ENTERED, _LEFT, _PHASE = range(4)
_READER, _LOW_BITS = 4, 3


@Linked
def lock(state: Words, exclusive: int) -> None:
    attempt = 0
    if exclusive:
        acquire(state + _WRITER)
        state[_PHASE] = state[_PHASE] & 1 ^ 3
        readers = atomic_add(state + _ENTERED, state[_PHASE])
        while atomic_load(state + _LEFT) != readers:
            attempt = help_or_pause(attempt)
    else:
        phase = atomic_add(state + _ENTERED, _READER) & _LOW_BITS
        while phase and atomic_load(state + _ENTERED) & _LOW_BITS == phase:
            attempt = help_or_pause(attempt)


def is_writer(state: Words) -> bool:
    return is_mine(state + _WRITER)


def downgrade(state: Words) -> None:
    """The writer becomes a reader, and no other writer comes in between."""
    atomic_add(state + _ENTERED, _READER - state[_PHASE])
    release(state + _WRITER)


@Linked
def unlock(state: Words) -> None:
    if is_writer(state):
        downgrade(state)
    atomic_add(state + _LEFT, _READER)


@Native
def _lock(at: int) -> None:
    lock(words(at), 1)


@holding_the_gil
def _unlock(at: int) -> None:
    unlock(words(at))


class SpinRWLock:
    """`with lock:` holds it exclusively, as a critical section. Kernels are given its `address`."""

    def __init__(self) -> None:
        self._state = aligned_bytes(64)
        self.address = address(self._state)
        # They cannot be loaded while the interpreter ends.
        self._take, self._release = (
            _lock.call,
            _unlock.call,
        )
        self.reset()

    def reset(self) -> None:
        """Frees it in a forked child, where the kernels that held it are gone."""
        self._state.fill(0)

    def __enter__(self) -> None:
        critical.__enter__()
        self._take(self.address)

    def __exit__(self, *exception: object) -> None:
        self._release(self.address)
        critical.__exit__()
