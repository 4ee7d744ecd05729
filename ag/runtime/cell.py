"""The memory of one Param: versions of its value, its gradient, and the locks that guard them.

A reader pins the current version. A writer works in place if nobody has, and otherwise fills another
version and swaps it in, so a pinned value never changes.

The mutex guards the gradient and the optimizer's state, and is held by whoever writes the value. The
latch guards only the choice of version. Its holder never waits for anything, so reading cannot deadlock.
"""

import ctypes
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ag.native.jit import part_kernel
from ag.native.jit.builtin import Native, holding_the_gil
from ag.native.jit.intrinsics import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    copy_bytes,
    free,
    malloc,
    pointer,
    words,
)
from ag.native.jit.specialize import real
from ag.native.memory import ALIGNMENT, address, aligned_bytes, free_memory
from ag.native.threads import pool
from ag.native.threads.critical import critical
from ag.native.threads.locks import acquire, holder_name, is_mine, release, try_lock
from ag.native.threads.work_sharing import PART, cut, share

MUTEX = 0
LATCH = 1
CURRENT = 2  # The address of the current version.
SPARE = 3  # The version before it, kept for reuse, or 0.
SIZE = 4  # In bytes.
GRADIENT = 5  # The address of the gradient.
HAS_GRADIENT = 6  # 0, FINITE or NOT_FINITE.
TRAINABLE = 7
CHANGES = 8  # Counts writes, so that a commit can skip what is unchanged.
PAYLOAD = 9  # The address of the optimizer's state, or 0.
_SUMMER, _TERM, _LENGTH = range(10, 13)  # The job of adding to a large gradient in parts.
# Gradients of single rows: a list of blocks from `malloc`, each of which starts with the next one's address.
ROW_GRADIENTS = 13
# A large Param has a second buffer for its gradient. This is 0 while one of them is lent.
_SPARE_GRADIENT = 14
_WORDS = 16

FINITE, NOT_FINITE = 1, 2

# Some words lie before the data of a version. For the last two, see `packing`.
_REFERENCES, _BLOCK, PACKED_COPY, USES = range(-4, 0)

T = TypeVar("T")

_discards = itertools.count(1)


def _new_version(size: int) -> int:
    block = malloc(size + 2 * ALIGNMENT)
    if block == 0:
        return 0
    version = (block + 2 * ALIGNMENT) & -ALIGNMENT
    header = words(version)
    header[_REFERENCES], header[_BLOCK], header[PACKED_COPY], header[USES] = 1, block, 0, 0
    return version


def pin(cell: Pointer) -> int:
    acquire(cell + LATCH)
    version = cell[CURRENT]
    atomic_add(words(version) + _REFERENCES, 1)
    release(cell + LATCH)
    return version


def unpin(version: int) -> None:
    if version != 0 and atomic_add(words(version) + _REFERENCES, -1) == 1:
        free(words(version)[PACKED_COPY])
        free(words(version)[_BLOCK])


def _is_unpinned(version: int) -> bool:
    return version != 0 and atomic_load(words(version) + _REFERENCES) == 1


def reserve(cell: Pointer) -> bool:
    """With the mutex held: makes sure that the next write needs no memory. Unused pages cost nothing."""
    if not _is_unpinned(cell[SPARE]):
        unpin(cell[SPARE])
        cell[SPARE] = _new_version(cell[SIZE])
    return cell[SPARE] != 0


def begin_write(cell: Pointer, keep: bool) -> int:
    """After `reserve`: where to write, which holds the value if it is to be kept. `end_write` publishes it."""
    acquire(cell + LATCH)
    if _is_unpinned(cell[CURRENT]):
        return cell[CURRENT]
    release(cell + LATCH)
    if keep:
        copy_bytes(cell[SPARE], cell[CURRENT], cell[SIZE])
    return cell[SPARE]


def end_write(cell: Pointer, version: int) -> None:
    free(words(version)[PACKED_COPY])
    words(version)[PACKED_COPY] = words(version)[USES] = 0
    if version != cell[CURRENT]:
        acquire(cell + LATCH)
        cell[SPARE] = cell[CURRENT]
        cell[CURRENT] = version
    cell[CHANGES] += 1
    release(cell + LATCH)


def _sum_into(total: Pointer, term: Pointer, n: int, first: bool) -> bool:
    """Also says whether the sum is finite, which saves the optimizer a pass over it."""
    non_finite = 0
    for i in range(n):
        x = term[i] if first else total[i] + term[i]
        total[i] = x
        non_finite |= x - x != 0.0
    return non_finite == 0


def _sum_part(cell: Pointer, part: int) -> int:
    start, end = cut(cell[_LENGTH], part, cell[_LENGTH] // PART, ALIGNMENT)
    total, term = pointer(cell[GRADIENT], real) + start, pointer(cell[_TERM], real) + start
    if cell[_TERM] != cell[GRADIENT]:
        return 0 if _sum_into(total, term, end - start, cell[HAS_GRADIENT] == 0) else 1
    non_finite = 0
    for i in range(end - start):
        non_finite |= total[i] - total[i] != 0.0
    return non_finite


def borrow_gradient(cell: Pointer) -> int:
    """The buffer of a large Param that has no gradient, for a backward pass to write into. Otherwise 0."""
    buffer = 0
    if cell[HAS_GRADIENT] == 0 and try_lock(cell + MUTEX):
        if cell[HAS_GRADIENT] == 0 and cell[_SPARE_GRADIENT]:
            buffer, cell[GRADIENT], cell[_SPARE_GRADIENT] = cell[GRADIENT], cell[_SPARE_GRADIENT], 0
        release(cell + MUTEX)
    return buffer


def give_back_gradient(cell: Pointer, buffer: int) -> None:
    atomic_store(cell + _SPARE_GRADIENT, buffer)


def add_gradient(cell: Pointer, gradient: Pointer, n: int, is_borrowed: bool) -> None:
    """A borrowed buffer goes back to the cell. Unless another gradient came first, nothing is copied."""
    nested, spare = is_mine(cell + MUTEX), address_of(gradient)
    if not nested:
        acquire(cell + MUTEX)
    if cell[TRAINABLE]:
        if is_borrowed and cell[HAS_GRADIENT] == 0:
            cell[GRADIENT], spare = spare, cell[GRADIENT]
        if cell[_SUMMER]:
            cell[_TERM], cell[_LENGTH] = address_of(gradient), n
            finite = share(cell[_SUMMER], cell, n // PART) == 0
        else:
            finite = _sum_into(pointer(cell[GRADIENT], real), gradient, n, cell[HAS_GRADIENT] == 0)
        cell[HAS_GRADIENT] = FINITE if finite else NOT_FINITE
    if is_borrowed:
        give_back_gradient(cell, spare)
    if not nested:
        release(cell + MUTEX)


def discard_rows(cell: Pointer) -> None:
    block, cell[ROW_GRADIENTS] = cell[ROW_GRADIENTS], 0
    while block:
        following = words(block)[0]
        free(block)
        block = following


@Native
def _add_gradient(cell: int, gradient: int, n: int) -> None:
    add_gradient(words(cell), pointer(gradient, real), n, False)


@Native
def _lock(cell: int) -> None:
    acquire(words(cell) + MUTEX)


@Native
def _assign(at: int, source: int) -> bool:
    """Without a source it only reserves the memory."""
    cell = words(at)
    if not reserve(cell):
        return False
    if source:
        version = begin_write(cell, False)
        copy_bytes(version, source, cell[SIZE])
        end_write(cell, version)
        unpin(cell[SPARE])  # A checkpoint that is loaded should not leave the model in memory twice.
        cell[SPARE] = 0
    return True


@Native
def _pin(cell: int) -> int:
    return pin(words(cell))


@holding_the_gil
def _unlock(cell: int) -> None:
    if is_mine(words(cell) + MUTEX):
        release(words(cell) + MUTEX)


@holding_the_gil
def _unpin(version: int) -> None:
    unpin(version)


class Pin:
    """Keeps one version unchanged. `np.asarray(pin)` is its bytes, read-only."""

    __slots__ = ("_release", "_size", "address")

    def __init__(self, cell: "Cell") -> None:
        self.address = 0
        self._release = _unpin.call
        self._size = cell.nbytes
        self.address = _pin.call(cell.address)

    def __del__(self) -> None:
        if self.address:
            self._release(self.address)

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "shape": (self._size,), "typestr": "|u1", "data": (self.address, True)}


class Cell:
    """The Python side of a cell. `words` may be read at any time, and written with the mutex held."""

    _holder: int | None = None  # The thread or greenlet that is inside `locked`.
    # When a gradient was last discarded, as a growing number: that of any cell, and that of this one.
    last_discard = discarded_at = 0

    def __init__(self, value: np.ndarray) -> None:
        self.shape, self.dtype, self.nbytes = value.shape, value.dtype, value.nbytes
        self._release = _unpin.call
        self._header = aligned_bytes(8 * _WORDS)
        self.address = address(self._header)
        self.words = (ctypes.c_int64 * _WORDS).from_buffer(self._header.data)
        self._header[:] = 0
        self.size = value.size
        self.is_large = value.size >= 2 * PART and value.dtype.kind == "f"
        # Their pages cost nothing until a dense gradient arrives.
        buffers = [aligned_bytes(value.nbytes) for _ in range(1 + self.is_large)]
        self._gradients = {address(each): each.view(value.dtype).reshape(value.shape) for each in buffers}
        self.words[SIZE], self.words[GRADIENT] = value.nbytes, address(buffers[0])
        if self.is_large:
            pool.enable()
            self.words[_SUMMER] = part_kernel(_sum_part, value.dtype)
            self.words[_SPARE_GRADIENT] = address(buffers[1])
        self.write(value)

    def __del__(self, versions: tuple[int, int] = (CURRENT, SPARE)) -> None:  # At exit, globals may be gone.
        if "words" in self.__dict__:
            for version in versions:
                self._release(self.words[version])
        if "words" in self.__dict__:
            self.discard_rows()

    @property
    def gradient(self) -> np.ndarray:
        """The buffer of the dense gradient. Another may take its place while the mutex is not held."""
        return self._gradients[self.words[GRADIENT]]

    @property
    def has_gradient(self) -> bool:
        return bool(self.words[HAS_GRADIENT] or self.words[ROW_GRADIENTS])

    def discard_rows(
        self, field: int = ROW_GRADIENTS, free: Any = free_memory, word: Any = ctypes.c_int64
    ) -> None:
        """With the mutex held."""
        block, self.words[field] = self.words[field], 0
        while block:
            following = word.from_address(block).value
            free(block)
            block = following

    def discard_gradient(self) -> None:
        def discard() -> None:
            self.words[HAS_GRADIENT] = 0
            self.discard_rows()
            Cell.last_discard = self.discarded_at = next(_discards)

        if self.has_gradient:
            self.locked(discard)

    def locked(self, action: Callable[[], T]) -> T:
        """Runs `action` with the mutex held, as a critical section. It can be nested."""
        while self.words[MUTEX] == holder_name():
            if self._holder in (None, threading.get_ident()):
                return action()
            time.sleep(1e-4)  # Another greenlet of this thread has it, and runs only if this one gives way.
        with critical:
            unlock = _unlock.call
            _lock.call(self.address)
            try:
                self._holder = threading.get_ident()
                return action()
            finally:
                self._holder = None
                unlock(self.address)

    def read(self) -> np.ndarray:
        return np.asarray(Pin(self)).view(self.dtype).reshape(self.shape)

    def write(self, value: np.ndarray) -> None:
        """With the mutex held."""
        self.prepare_write(value)()

    def prepare_write(self, value: np.ndarray) -> Callable[[], None]:
        """Allocates all that the write needs, and gives the function that makes it. Both need the mutex."""
        value = self._dense(value)
        self._assign(0)
        return lambda: self._assign(address(value))

    def _assign(self, source: int) -> None:
        if not _assign.call(self.address, source):
            raise MemoryError(f"no memory for a Param of shape {self.shape}")

    def add_gradient(self, gradient: np.ndarray) -> None:
        gradient = self._dense(gradient)
        _add_gradient[self.dtype](self.address, address(gradient), gradient.size)

    def _dense(self, array: np.ndarray) -> np.ndarray:
        if array.shape != self.shape:
            raise ValueError(f"expected an array of shape {self.shape}, got {array.shape}")
        return np.require(array, self.dtype, ("C", "A", "E"))
