"""Locks on a store's folder and on bytes of its data file. Each ends with its process.

The locks on bytes belong to an open file description, and not to a process id as POSIX's older ones do. So they
outlast the closing of another descriptor, as when the folder is copied, and they tell containers apart.
"""

import contextlib
import fcntl
import os
import struct
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from storage.file import forks

# These are the systems' own numbers, which a Python that was built on old headers lacks.
if sys.platform == "darwin":
    _SET, _SET_WAITING, _GET = 90, 91, 92
    _FLOCK, _FIELDS = struct.Struct("qqihh"), ("start", "length", "pid", "kind", "whence")
else:
    _GET, _SET, _SET_WAITING = 36, 37, 38
    _FLOCK, _FIELDS = struct.Struct("hhqqi4x"), ("kind", "whence", "start", "length", "pid")


def _fcntl(descriptor: int, command: int, kind: int, start: int, length: int) -> dict[str, int]:
    fields = {"kind": kind, "whence": os.SEEK_SET, "start": start, "length": length, "pid": 0}
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(*(fields[name] for name in _FIELDS)))
    return dict(zip(_FIELDS, _FLOCK.unpack(answer), strict=True))


def locked_blocks(descriptor: int, start: int, stop: int, size: int) -> Iterator[int]:
    """The numbers of the blocks of `size` bytes, from `start` on, in which another description has a lock."""
    ranges = [(start, stop)]
    while ranges:
        low, high = ranges.pop()
        found = _fcntl(descriptor, _GET, fcntl.F_WRLCK, low, high - low)
        # The system names any one lock, so there may be more on both sides.
        if found["kind"] != fcntl.F_UNLCK:
            yield (number := (max(found["start"], low) - start) // size)
            at = start + number * size
            ranges += [(first, end) for first, end in ((low, at), (at + size, high)) if first < end]


class Locks:
    """A description of its own, on which locks are taken. A forked child shares them, and leaves them as they are."""

    descriptor = -1

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self._process = os.getpid()
        self.descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
        _open.add(self)

    def lock_whole(self, *, shared: bool) -> bool:
        """Takes or changes a `flock`. False if another has one that excludes it."""
        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def share(self, byte: int) -> None:
        _fcntl(self.descriptor, _SET_WAITING, fcntl.F_RDLCK, byte, 1)

    def take(self, start: int, length: int) -> bool:
        """Locks bytes exclusively, unless another has one of them. A length of 0 takes all the rest."""
        try:
            _fcntl(self.descriptor, _SET, fcntl.F_WRLCK, start, length)
        except BlockingIOError:
            return False
        return True

    def unlock(self, start: int, length: int) -> None:
        if self._are_ours():
            _fcntl(self.descriptor, _SET, fcntl.F_UNLCK, start, length)

    def release(self) -> None:
        """Ends all its locks. Closing would leave them held by a child that has just forked."""
        if self._are_ours():
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):  # Some systems lock no bytes of a folder.
                self.unlock(0, 0)

    def _are_ours(self) -> bool:
        return self.descriptor >= 0 and self._process == os.getpid()

    def close(self) -> None:
        self.release()
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


_open: "weakref.WeakSet[Locks]" = weakref.WeakSet()


def _close_in_child() -> None:
    """Otherwise the locks would outlast a parent that is killed."""
    for locks in list(_open):
        locks._process = 0  # A child in a new container may have its parent's id.
        locks.close()


forks.in_child(_close_in_child)
