"""A reader-writer lock that compiled code takes without the GIL. It is not re-entrant.

Readers and writers take turns (Brandenburg and Anderson's phase-fair lock). A reader waits for one writer at most,
and a writer only for the readers that came before it.
"""

from ag.native.jit import Linked
from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import atomic_add, atomic_load
from ag.native.memory import address, aligned_bytes, padded
from ag.native.structs import Struct
from ag.native.threads.critical import critical
from ag.native.threads.locks import acquire, is_mine, release
from ag.native.threads.work_sharing import help_or_pause

_READER, _LOW_BITS = 4, 3


class LockState(Struct):
    """Readers are counted in steps of _READER. While a writer is there, the low bits of `entered` hold its `phase`."""

    writer: int
    entered: int
    left: int
    phase: int  # It differs from one writer to the next.


@Linked
def lock(state: LockState, exclusive: int) -> None:
    attempt = 0
    if exclusive:
        acquire(state.ref.writer)
        state.phase = state.phase & 1 ^ 3
        readers = atomic_add(state.ref.entered, state.phase)
        while atomic_load(state.ref.left) != readers:
            attempt = help_or_pause(attempt)
    else:
        phase = atomic_add(state.ref.entered, _READER) & _LOW_BITS
        while phase and atomic_load(state.ref.entered) & _LOW_BITS == phase:
            attempt = help_or_pause(attempt)


def is_writer(state: LockState) -> bool:
    return is_mine(state.ref.writer)


def downgrade(state: LockState) -> None:
    """The writer becomes a reader, and no other writer comes in between."""
    atomic_add(state.ref.entered, _READER - state.phase)
    release(state.ref.writer)


@Linked
def unlock(state: LockState) -> None:
    if is_writer(state):
        downgrade(state)
    atomic_add(state.ref.left, _READER)


@Native
def _lock(state: LockState) -> None:
    lock(state, 1)


@holding_the_gil
def _unlock(state: LockState) -> None:
    unlock(state)


class SpinRWLock:
    """`with lock:` holds it exclusively, as a critical section. Kernels are given its `address`."""

    def __init__(self) -> None:
        self._state = aligned_bytes(padded(LockState.SIZE))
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
