"""LMDB's lock file on Linux, with locks that outlast a copy of the file and tell containers apart.

The file is a table with a slot for each read transaction. LMDB puts the process id in the slot, and
locks the byte at that offset to show that the process lives. A shared lock on byte 0 shows that the table
is in use. These are POSIX record locks, which a process loses when it closes any descriptor of the file,
and processes in two containers may need the same byte.

So a process takes an alias that no other has, and moves each of its slots there. It locks the alias's
byte and byte 0 with open file description locks, which LMDB in other processes sees as it sees its own.
The real id's byte is locked only during calls into LMDB that use the id.
"""

import errno
import fcntl
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from ag.native.process import thread_ident
from ag.native.threads.mutex import Mutex
from storage.errors import StoreError
from storage.file.system import is_at

LOCK_FILE = "lock.mdb"
MAX_READERS = 2046
SUPPORTED = sys.platform == "linux"
PID_LIMIT = 1 << 22  # Linux gives no process an id this large. An alias is the id plus a multiple of this.

_ALIAS_LIMIT = 1 << 31  # Above it, each id has a byte by which the processes with that id take turns.
_SLOT = np.dtype(
    {"names": ["transaction", "pid", "thread"], "formats": ["u8", "i4", "u8"], "itemsize": 64}, align=True
)
_HEADER_SIZE = 128  # On some processors it is larger, and LMDB then extends the file.
_FLOCK = struct.Struct("hhqqi4x")
# These are Linux's own numbers. A Python that was built on old headers lacks them in `fcntl`.
_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38


class LockFile:
    """Each method takes or makes the LMDB handle that uses the file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pid, self._alias = folder, os.getpid(), 0
        self._slots: np.ndarray = np.empty(0, _SLOT)
        self._thread_lock = Mutex()
        self._descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)

    def is_in(self, folder: Path) -> bool:
        return is_at(self._descriptor, folder / LOCK_FILE)

    def _lock(self, kind: int, start: int, *, length: int = 1, wait: bool = False) -> bool:
        command = _F_OFD_SETLKW if wait else _F_OFD_SETLK
        try:
            fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except BlockingIOError:
            return False
        return True

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Locks the real id. False if a process that takes no alias has it, as in an earlier release."""
        with self._thread_lock:
            try:
                self._lock(fcntl.F_WRLCK, _ALIAS_LIMIT + self._pid, wait=True)
                alone = self._lock(fcntl.F_WRLCK, self._pid)
                if alone:  # Any slot with the id was left by a killed process.
                    self._relabel(self._pid, 0)
                yield alone
            finally:
                self._lock(fcntl.F_UNLCK, self._pid)
                self._lock(fcntl.F_UNLCK, _ALIAS_LIMIT + self._pid)

    def _relabel(self, old: int, new: int) -> np.ndarray:
        pids = self._slots["pid"]
        found = np.flatnonzero(pids == old)
        pids[found] = new
        return found

    def _same_pid(self) -> StoreError:
        return StoreError(
            f"the store {self._folder} is open in another container, whose process has the same id "
            f"({self._pid}) and runs an earlier threadgrad or another LMDB program; upgrade it, or let "
            "the containers share process ids (docker run --pid)"
        )

    def _allocate(self) -> int:
        """LMDB leaves the file sparse, and on a full disk, writing to a hole through a map is a bus error."""
        # A file that has a size keeps it, since other processes may have mapped just that much.
        size = os.fstat(self._descriptor).st_size or _HEADER_SIZE + MAX_READERS * _SLOT.itemsize
        try:
            os.posix_fallocate(self._descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # The file system cannot reserve space.
                raise OSError(error.errno, error.strerror, str(self._folder / LOCK_FILE)) from None
        return size

    def check_pid(self) -> None:
        """Raises if `open` would, because another process keeps this one's id."""
        with self._turn() as alone:
            if not alone:
                raise self._same_pid()

    def open(self, start: Callable[[], Any]) -> Any:
        """Gives the handle that `start` opens."""
        with self._turn() as alone:
            if not alone:
                raise self._same_pid()
            self._allocate()
            self._lock(fcntl.F_UNLCK, self._pid)  # LMDB locks this byte itself as it opens.
            handle = start()
            try:
                self._lock(fcntl.F_RDLCK, 0, wait=True)
                size, count = self._allocate(), handle.max_readers()
                if not len(self._slots):
                    table = mmap.mmap(self._descriptor, size)
                    self._slots = np.frombuffer(table, _SLOT, size // _SLOT.itemsize)[-count:]
                # A killed process's slots must be freed before another takes its alias.
                handle.reader_check()
                self._alias = self._alias or self._take_alias()
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._pid)
            except BaseException:
                handle.close()
                raise
            return handle

    def _take_alias(self) -> int:
        for alias in range(self._pid + PID_LIMIT, _ALIAS_LIMIT, PID_LIMIT):
            if self._lock(fcntl.F_WRLCK, alias):
                return alias
        raise StoreError(
            f"the store {self._folder} is open in {_ALIAS_LIMIT // PID_LIMIT - 1} containers with the process "
            f"id {self._pid}, which is the most that it can tell apart; serve some from a snapshot"
        )

    def begin(self, handle: Any, since: int | None = None) -> Any:
        """A read transaction under the alias. With `since`, it protects the pages of that older one too."""
        with self._turn():
            transaction = handle.begin()
            slots = self._slots
            found = np.flatnonzero(slots["pid"] == self._pid)
            found = found[slots["thread"][found] == thread_ident()]
            if len(found) != 1:
                transaction.abort()
                raise self._same_pid()
            # LMDB takes the first free slot. It needs one to open the store, so the last is left for that.
            if found[0] == len(slots) - 1:
                transaction.abort()
                raise lmdb.ReadersFullError("only the last slot is free")
            if since is not None:
                slots["transaction"][found] = since
            slots["pid"][found] = self._alias
            return transaction

    def close_handle(self, handle: Any) -> None:
        """Closing frees every slot with the real id, so those of another process are moved aside for it."""
        with self._turn():
            foreign = self._relabel(self._pid, self._alias)
            try:
                handle.close()
            finally:
                pids = self._slots["pid"]
                pids[foreign[pids[foreign] == self._alias]] = self._pid

    def close(self, handle: Any) -> None:
        """A forked child shares its parent's locks, and must leave them as they are."""
        if os.getpid() == self._pid:
            if handle is not None:
                self.close_handle(handle)
            # Closing alone would leave the locks held by a child that has just forked.
            self._lock(fcntl.F_UNLCK, 0, length=0)
        elif handle is not None:
            handle.close()
        self._slots = np.empty(0, _SLOT)
        os.close(self._descriptor)
