"""The memory of one Param: versions of its value, its gradient, and the locks that guard them.

A reader pins the current version. A writer works in place if nobody has, and otherwise fills another
version and swaps it in, so a pinned value never changes.

The mutex guards the gradient and the optimizer's state, and is held by whoever writes the value. The
latch guards only the choice of version. Its holder never waits for anything, so reading cannot deadlock.
"""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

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
)
from ag.native.jit.specialize import real
from ag.native.memory import ALIGNMENT, address, aligned_bytes, free_memory
from ag.native.structs import NEW_LINE, ListItem, Struct
from ag.native.threads import pool
from ag.native.threads.critical import critical
from ag.native.threads.locks import acquire, holder_name, is_mine, release, try_lock
from ag.native.threads.work_sharing import PART, cut, share

FINITE, NOT_FINITE = 1, 2


class NativeCell(Struct):
    mutex: Annotated[int, NEW_LINE]
    latch: int
    current: int  # The address of the current version.
    spare: int  # The version before it, kept for reuse, or 0.
    nbytes: int
    gradient: int  # The address of the dense gradient.
    has_gradient: int  # 0, FINITE or NOT_FINITE.
    trainable: int
    changes: int  # Counts writes, so that a commit can skip what is unchanged.
    payload: int  # The address of the optimizer's state, or 0.
    sparse_gradients: int  # Gradients of single rows: the address of the first `ListItem`, or 0.

    # Only a large Param has these. With the first three, threads share the job of adding to its gradient.
    sum_kernel: int
    term: int
    length: int
    spare_gradient: int  # A second buffer for the gradient. This is 0 while one of the two is lent.


class VersionHeader(Struct):
    """It lies just before the data of a version."""

    references: int
    block: int  # The address that `malloc` gave.
    packed_copy: int  # For these two, see `packing`.
    uses: int


def header_of(version: int) -> VersionHeader:
    return VersionHeader.at(version - VersionHeader.SIZE)


T = TypeVar("T")

_discards = itertools.count(1)
last_discard = 0  # When any cell's gradient was last discarded, as a growing number.


def _new_version(size: int) -> int:
    block = malloc(size + 2 * ALIGNMENT)
    if block == 0:
        return 0
    version = (block + 2 * ALIGNMENT) & -ALIGNMENT
    header = header_of(version)
    header.references, header.block, header.packed_copy, header.uses = 1, block, 0, 0
    return version


def pin(cell: NativeCell) -> int:
    acquire(cell.ref.latch)
    version = cell.current
    atomic_add(header_of(version).ref.references, 1)
    release(cell.ref.latch)
    return version


def unpin(version: int) -> None:
    if version != 0 and atomic_add(header_of(version).ref.references, -1) == 1:
        free(header_of(version).packed_copy)
        free(header_of(version).block)


def _is_unpinned(version: int) -> bool:
    return version != 0 and atomic_load(header_of(version).ref.references) == 1


def reserve(cell: NativeCell) -> bool:
    """With the mutex held: makes sure that the next write needs no memory. Unused pages cost nothing."""
    if not _is_unpinned(cell.spare):
        unpin(cell.spare)
        cell.spare = _new_version(cell.nbytes)
    return cell.spare != 0


def begin_write(cell: NativeCell, keep: bool) -> int:
    """After `reserve`: where to write, which holds the value if it is to be kept. `end_write` publishes it."""
    acquire(cell.ref.latch)
    if _is_unpinned(cell.current):
        return cell.current
    release(cell.ref.latch)
    if keep:
        copy_bytes(cell.spare, cell.current, cell.nbytes)
    return cell.spare


def end_write(cell: NativeCell, version: int) -> None:
    free(header_of(version).packed_copy)
    header_of(version).packed_copy = header_of(version).uses = 0
    if version != cell.current:
        acquire(cell.ref.latch)
        cell.spare = cell.current
        cell.current = version
    cell.changes += 1
    release(cell.ref.latch)


def _sum_into(total: Pointer, term: Pointer, n: int, first: bool) -> bool:
    """Also says whether the sum is finite, which saves the optimizer a pass over it."""
    non_finite = 0
    for i in range(n):
        x = term[i] if first else total[i] + term[i]
        total[i] = x
        non_finite |= x - x != 0.0
    return non_finite == 0


def _sum_part(cell: NativeCell, part: int) -> int:
    start, end = cut(cell.length, part, cell.length // PART, ALIGNMENT)
    total, term = pointer(cell.gradient, real) + start, pointer(cell.term, real) + start
    if cell.term != cell.gradient:
        return 0 if _sum_into(total, term, end - start, cell.has_gradient == 0) else 1
    non_finite = 0
    for i in range(end - start):
        non_finite |= total[i] - total[i] != 0.0
    return non_finite


def borrow_gradient(cell: NativeCell) -> int:
    """The buffer of a large Param that has no gradient, for a backward pass to write into. Otherwise 0."""
    buffer = 0
    if cell.has_gradient == 0 and try_lock(cell.ref.mutex):
        if cell.has_gradient == 0 and cell.spare_gradient:
            buffer, cell.gradient, cell.spare_gradient = cell.gradient, cell.spare_gradient, 0
        release(cell.ref.mutex)
    return buffer


def give_back_gradient(cell: NativeCell, buffer: int) -> None:
    atomic_store(cell.ref.spare_gradient, buffer)


def add_gradient(cell: NativeCell, gradient: Pointer, n: int, is_borrowed: bool) -> None:
    """A borrowed buffer goes back to the cell. Unless another gradient came first, nothing is copied."""
    nested, spare = is_mine(cell.ref.mutex), address_of(gradient)
    if not nested:
        acquire(cell.ref.mutex)
    if cell.trainable:
        if is_borrowed and cell.has_gradient == 0:
            cell.gradient, spare = spare, cell.gradient
        if cell.sum_kernel:
            cell.term, cell.length = address_of(gradient), n
            finite = share(cell.sum_kernel, cell, n // PART) == 0
        else:
            finite = _sum_into(pointer(cell.gradient, real), gradient, n, cell.has_gradient == 0)
        cell.has_gradient = FINITE if finite else NOT_FINITE
    if is_borrowed:
        give_back_gradient(cell, spare)
    if not nested:
        release(cell.ref.mutex)


def discard_rows(cell: NativeCell) -> None:
    block, cell.sparse_gradients = cell.sparse_gradients, 0
    while block:
        following = ListItem.at(block).next
        free(block)
        block = following


@Native
def _add_gradient(cell: NativeCell, gradient: int, n: int) -> None:
    add_gradient(cell, pointer(gradient, real), n, False)


@Native
def _lock(cell: NativeCell) -> None:
    acquire(cell.ref.mutex)


@Native
def _assign(cell: NativeCell, source: int) -> bool:
    """Without a source it only reserves the memory."""
    if not reserve(cell):
        return False
    if source:
        version = begin_write(cell, False)
        copy_bytes(version, source, cell.nbytes)
        end_write(cell, version)
        unpin(cell.spare)  # A checkpoint that is loaded should not leave the model in memory twice.
        cell.spare = 0
    return True


@Native
def _pin(cell: NativeCell) -> int:
    return pin(cell)


@holding_the_gil
def _unlock(cell: NativeCell) -> None:
    if is_mine(cell.ref.mutex):
        release(cell.ref.mutex)


@holding_the_gil
def _discard_if_free(cell: NativeCell) -> bool:
    """With the GIL held, neither a signal handler nor a `fork` can catch it half done."""
    if not try_lock(cell.ref.mutex):
        return False
    cell.has_gradient = 0
    discard_rows(cell)
    release(cell.ref.mutex)
    return True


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
    """The Python side of a cell. `native` may be read at any time, and written with the mutex held."""

    _holder: int | None = None  # The thread or greenlet that is inside `locked`.
    discarded_at = 0  # Like `last_discard`, for this cell.

    def __init__(self, value: np.ndarray) -> None:
        self.shape, self.dtype, self.nbytes = value.shape, value.dtype, value.nbytes
        self._release = _unpin.call
        self.native = NativeCell.new()
        self.address = self.native.address
        self.size = value.size
        self.is_large = value.size >= 2 * PART and value.dtype.kind == "f"
        # New pages cost nothing until a dense gradient arrives, but reused ones do. Integers never have a gradient.
        buffers = [aligned_bytes(value.nbytes) for _ in range((value.dtype.kind == "f") + self.is_large)]
        self._gradients = {address(each): each.view(value.dtype).reshape(value.shape) for each in buffers}
        self.native.nbytes, self.native.gradient = value.nbytes, address(buffers[0]) if buffers else 0
        if self.is_large:
            pool.enable()
            self.native.sum_kernel = part_kernel(_sum_part, value.dtype)
            self.native.spare_gradient = address(buffers[1])
        self.write(value)

    def __del__(self) -> None:
        if "native" in self.__dict__:
            self._release(self.native.current)
            self._release(self.native.spare)
            self.discard_rows()

    @property
    def gradient(self) -> np.ndarray:
        """The buffer of the dense gradient. Another may take its place while the mutex is not held."""
        return self._gradients[self.native.gradient]

    @property
    def has_gradient(self) -> bool:
        return bool(self.native.has_gradient or self.native.sparse_gradients)

    def discard_rows(self, free: Any = free_memory, item_at: Any = ListItem.at) -> None:
        """With the mutex held. The defaults are for `__del__`: at exit, globals may be gone."""
        block, self.native.sparse_gradients = self.native.sparse_gradients, 0
        while block:
            following = item_at(block).next
            free(block)
            block = following

    def discard_gradient(self) -> None:
        global last_discard
        if self.has_gradient:
            if not _discard_if_free.call(self.address):
                self.locked(self._discard)
            last_discard = self.discarded_at = next(_discards)

    def _discard(self) -> None:
        self.native.has_gradient = 0
        self.discard_rows()

    def locked(self, action: Callable[[], T]) -> T:
        """Runs `action` with the mutex held, as a critical section. It can be nested."""
        while self.native.mutex == holder_name():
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
        return np.ndarray(self.shape, self.dtype, np.asarray(Pin(self)))

    def write(self, value: np.ndarray) -> None:
        """With the mutex held."""
        value = self._dense(value)
        self._assign(address(value))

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
        array = np.asarray(array, self.dtype, "C")
        return array if array.flags.aligned else array.copy()
