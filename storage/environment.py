"""A store's LMDB environment, which a process may open only once and must not carry through a fork."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import resource
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from storage.errors import CorruptStoreError, StoreError
from storage.gate import Gate
from storage.system import can_map, identity, lock_folder, map_file, open_shared, sync_folder

DATA_FILE, LOCK_FILE = "data.mdb", "lock.mdb"
MAX_READERS = 2046
RESERVE = 1 << 40  # address space for LMDB's map; it costs no memory
PAGE_HEADER = 16

_registry: dict[tuple[int, int], "Environment"] = {}
_registry_lock = threading.Lock()
_released: deque["Environment"] = deque()


def _map_size(needed: int) -> int:
    modest = (max(2 * needed, 1 << 26) >> 20) << 20
    unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return max(modest, RESERVE) if unlimited and can_map(2 * RESERVE) else modest


@contextmanager
def translated(path: Path) -> Iterator[None]:
    """Turns LMDB's exceptions into ones that name the store and the cause."""
    try:
        yield
    except (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError) as error:
        raise CorruptStoreError(f"the store {path} is truncated, damaged or not LMDB: {error}") from error
    except lmdb.Error as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            if str(error).endswith(os.strerror(number)):
                cause = "is the disk full, or is file size limited?" if number == errno.EIO else ""
                text = f"{os.strerror(number)}. The last commit is unharmed" + (cause and f"; {cause}")
                raise OSError(number, text, str(path)) from error
        raise StoreError(f"LMDB failed on the store {path}: {error}") from error


def create(path: Path, key: bytes, value: bytes) -> None:
    """Makes a data file with one entry. It takes its name only when whole, so a kill leaves no half."""
    draft = path / (DATA_FILE + ".new")
    draft.unlink(missing_ok=True)
    with (
        translated(path),
        lmdb.open(str(draft), subdir=False, lock=False, lib_version=0, mode=0o666) as handle,
        handle.begin(write=True) as transaction,
    ):
        transaction.put(key, value)
    (path / LOCK_FILE).touch()
    draft.rename(path / DATA_FILE)
    sync_folder(path)
    sync_folder(path.parent)


class Environment:
    """One open data file. Get it from `acquire`, and `release` it. Calls into LMDB share `_gate`."""

    def __init__(self, path: Path, signature: bytes) -> None:
        self.path = path
        self._users = 0
        self._gate = Gate()
        self._pins: dict[int, Any] = {}  # the only references to lasting read transactions
        self._pin_numbers = itertools.count()
        self._pin_lock = threading.Lock()
        self._handle: Any = None
        self._folder_lock: int | None = None
        self._descriptor = open_shared(path / DATA_FILE)
        self._identity = identity(os.fstat(self._descriptor))
        self._mapping = np.empty(0, np.uint8)
        try:
            with translated(path):
                self._open(signature)
        except BaseException:
            self._close()
            raise

    def _open(self, signature: bytes) -> None:
        if not self.size():
            raise CorruptStoreError(f"the store {self.path} is truncated: {DATA_FILE} is empty")
        lock_file = self.path / LOCK_FILE
        if not lock_file.exists():  # look first, so as to leave nothing in a folder that is not ours
            self._start(readonly=True, lock=False)
            self._check(signature)
            self._handle.close()
        locking = os.access(lock_file if lock_file.exists() else self.path, os.W_OK)
        writable = locking and os.access(self.path / DATA_FILE, os.W_OK)
        if not locking:
            # A writer cannot know of a reader that is not in the lock file, so keep writers out.
            self._folder_lock = lock_folder(self.path, shared=True)
            if self._folder_lock is None:
                raise StoreError(
                    f"reading {self.path} beside its writer needs permission to write {LOCK_FILE}"
                )
        self._start(readonly=not writable, lock=locking)
        if locking:
            self._handle.reader_check()
        self._check(signature)

    def _start(self, **options: bool) -> None:
        self._handle = lmdb.open(
            str(self.path),
            map_size=_map_size(self.size()),
            create=False,
            readahead=False,
            max_readers=MAX_READERS,
            max_spare_txns=0,
            mode=0o666,
            **options,
        )
        self.page_size: int = self._handle.stat()["psize"]

    def _check(self, signature: bytes) -> None:
        self.check_length()
        if self.get(signature) is None:
            raise StoreError(f"{self.path} is an LMDB database of another program, not a store")

    def check_length(self) -> None:
        """Reading past the end of a mapped file would be a bus error."""
        needed, size = self._used(), self.size()
        if size < needed and not (needed - size <= 16 * self.page_size and self._lacks_only_free_pages()):
            raise CorruptStoreError(
                f"the store {self.path} is truncated: {DATA_FILE} has {size:,} bytes of {needed:,}"
            )

    def _lacks_only_free_pages(self) -> bool:
        """True after a kill between a commit and the padding that `writing` adds."""
        from lmdb import verify

        try:
            return not verify.verify(str(self.path))
        except verify.VerifyError:
            return False

    def _used(self) -> int:
        return (self._handle.info()["last_pgno"] + 1) * self.page_size

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def file(self) -> np.ndarray:
        """The bytes that the data file has now. The array must not be written to."""
        size, mapping = self.size() & ~7, self._mapping
        if size > len(mapping):
            mapping = self._mapping = map_file(self._descriptor, 1 << max(26, size.bit_length()))
        return mapping[:size]

    def will_read(self, start: int, size: int) -> None:
        """Asks for a range in one piece, since the map reads no page ahead."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def _grow(self, needed: int) -> None:
        with self._gate.alone:
            size = _map_size(needed)
            if size > self._handle.info()["map_size"]:
                if not can_map(size):  # a resize that fails would destroy the handle
                    raise OSError(
                        errno.ENOMEM, f"no address space is left for {size:,} bytes", str(self.path)
                    )
                self._pins.clear()
                self._handle.set_mapsize(size)

    def _begin(self) -> Any:
        """A read transaction, or None if another process has outgrown this one's map."""
        try:
            return self._handle.begin(buffers=True)
        except lmdb.MapResizedError:
            return None
        except lmdb.ReadersFullError:
            self._handle.reader_check()
            return self._handle.begin(buffers=True)

    def pin(self) -> int:
        """Keeps the file as it is now readable, until `unpin`."""
        while True:
            with translated(self.path), self._gate:
                number = next(self._pin_numbers)
                self._pins[number] = self._begin()
                if self._pins[number] is not None:
                    return number
                del self._pins[number]
            self._grow(self.size())

    def unpin(self, pin: int) -> None:
        self._pins.pop(pin, None)

    def check_pin(self, pin: int) -> None:
        if pin not in self._pins:
            raise StoreError(
                f"this view of {self.path} ended when the store outgrew its address space; "
                "call refresh() or start the iteration again"
            )

    @contextmanager
    def _reading(self, key: bytes, pin: int | None) -> Iterator[memoryview | None]:
        own = self.pin() if pin is None else pin
        try:
            with translated(self.path), self._gate, self._pin_lock:
                self.check_pin(own)
                yield self._pins[own].get(key)
        finally:
            if pin is None:
                self.unpin(own)

    def get(self, key: bytes, pin: int | None = None) -> bytes | None:
        with self._reading(key, pin) as value:
            return None if value is None else bytes(value)

    def locate(self, key: bytes, pin: int | None = None) -> int | None:
        """Where in the file a value starts that has pages of its own. This reads all of them."""
        with self._reading(key, pin) as value:
            if value is None:
                return None
            address = np.frombuffer(value, np.uint8).ctypes.data
            if address % self.page_size % mmap.PAGESIZE != PAGE_HEADER:
                return None
            page_number = ctypes.c_uint64.from_address(address - PAGE_HEADER).value
            return page_number * self.page_size + PAGE_HEADER

    @contextmanager
    def writing(self, size: int) -> Iterator[Any]:
        """A write transaction with room for `size` bytes, which is on the disk when the block ends."""
        with translated(self.path):
            with self._gate:
                needed = self._used() + 2 * size + (1 << 24)
                cramped = needed > self._handle.info()["map_size"]
                self._handle.reader_check()  # a killed reader would pin its pages for ever
            if cramped:
                self._grow(needed)
            with self._gate:
                with self._handle.begin(write=True) as transaction:
                    yield transaction
                # LMDB does not write a last page that it freed again, which would look like truncation.
                if self.size() < self._used():
                    os.truncate(self.path / DATA_FILE, self._used())

    def readers(self) -> tuple[int, list[tuple[int, int]]]:
        """The newest transaction, and the (transaction, process) of each reader."""
        with translated(self.path), self._gate:
            if self._folder_lock is None:
                self._handle.reader_check()
            lines = [line.split() for line in self._handle.readers().splitlines()]
            found = [(int(line[2]), int(line[0])) for line in lines if len(line) == 3 and line[2].isdigit()]
            return self._handle.info()["last_txnid"], found

    def _lock_out_others(self) -> bool:
        _close_released()
        if self._users > 1 or self._pins:
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # a failed attempt gives up the shared lock
            return False
        return True

    def has_one_user(self) -> bool:
        with _registry_lock:
            alone = self._lock_out_others()
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
            return alone

    def replace_file(self, file: Path) -> bool:
        """Swaps in another data file and ends this environment, unless anybody else is using it."""
        with _registry_lock:
            if not self._lock_out_others():
                return False
            try:
                file.rename(self.path / DATA_FILE)
            except BaseException:
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)
                raise
            del _registry[self._identity]
            self._close()
            return True

    def release(self) -> None:
        """Never waits, since the garbage collector may call it while any lock is held."""
        _released.append(self)
        if _registry_lock.acquire(blocking=False):
            try:
                _close_released()
            finally:
                _registry_lock.release()

    def _close(self) -> None:
        # In a forked child the order matters: py-lmdb lets go of a parent's transaction when it is
        # dropped, but closing the handle over it would free the parent's place among the readers.
        self._pins.clear()
        if self._handle is not None:
            self._handle.close()
        for descriptor in (self._descriptor, self._folder_lock):
            if descriptor is not None:
                os.close(descriptor)
        self._descriptor, self._folder_lock = -1, None
        self._mapping = np.empty(0, np.uint8)


def _close_released() -> None:
    while _released:
        environment = _released.popleft()
        environment._users -= 1
        if not environment._users and _registry.get(environment._identity) is environment:
            del _registry[environment._identity]
            environment._close()


def acquire(path: Path, signature: bytes) -> Environment:
    """Opens or shares the environment in a folder. One without the key `signature` is refused."""
    with _registry_lock:
        _close_released()
        environment = _registry.get(identity(os.stat(path / DATA_FILE)))
        if environment is None:
            environment = Environment(path, signature)
            _registry[environment._identity] = environment
        else:
            environment.path = path
            environment.check_length()
        environment._users += 1
        return environment


def _before_fork() -> None:
    _registry_lock.acquire()
    for environment in _registry.values():
        environment._gate.alone.__enter__()  # so that the child inherits no transaction under way


def _after_fork_in_parent() -> None:
    for environment in _registry.values():
        environment._gate.alone.__exit__()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    for environment in _registry.values():
        environment._gate.reset()
        environment._close()
    _registry.clear()
    _registry_lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
