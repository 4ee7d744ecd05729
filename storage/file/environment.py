"""A store's LMDB environment, through which the store is written and its readers keep their commits."""

import errno
import fcntl
import itertools
import os
import resource
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import numpy as np

from ag.native.threads.rwlock import RWLock
from storage.errors import RESTORE, CorruptStoreError, StoreError
from storage.file import lockfile, pages
from storage.file.lockfile import LOCK_FILE, PID_LIMIT, LockFile
from storage.file.permissions import Audience
from storage.file.system import can_map, is_at, lock_folder, map_file, open_shared, sync

T = TypeVar("T")

DATA_FILE = "data.mdb"
RESERVE = 1 << 40  # LMDB's map reserves this much address space, which costs no memory.


def _map_size(needed: int) -> int:
    modest = (max(2 * needed, 1 << 26) >> 20) << 20
    unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return max(modest, RESERVE) if unlimited and can_map(2 * RESERVE) else modest


@contextmanager
def translated(path: Path) -> Iterator[None]:
    """Turns LMDB's exceptions into ones that name the store and the cause."""
    try:
        yield
    except (pages.PageError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError) as error:
        raise CorruptStoreError(
            f"the store {path} is truncated, damaged or not LMDB: in {DATA_FILE}, {error}; {RESTORE}"
        ) from error
    except lmdb.ReadersFullError as error:
        raise StoreError(
            f"the store {path} has as many readers as its {LOCK_FILE} can list. Each read-only Store and each "
            "unfinished iteration is one, in any process; close some, or share one Store among threads"
        ) from error
    except lmdb.Error as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            if str(error).endswith(os.strerror(number)):
                cause = "is the disk full, or is file size limited?" if number == errno.EIO else ""
                text = f"{os.strerror(number)}. The last commit is unharmed" + (cause and f"; {cause}")
                raise OSError(number, text, str(path)) from error
        raise StoreError(f"LMDB failed on the store {path}: {error}") from error


def replaced_alone(path: Path) -> StoreError:
    return StoreError(
        f"{DATA_FILE} in {path} was replaced while the store was open, and {LOCK_FILE} belongs to "
        "the old one; close the store in every process and open it again. To replace a store that is in "
        "use, rename its whole folder"
    )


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
    sync(path)
    sync(path.parent)


# It is a weak reference to a method, so that a pin keeps no store alive.
Listener = Callable[[], Callable[[], None] | None]


@dataclass
class _Pin:
    """A read transaction keeps a writer from reusing the pages that `meta` leads to."""

    transaction: Any
    meta: pages.Meta
    on_loss: Listener = lambda: None


class Environment:
    """One open data file. Get it from `registry.acquire`. Calls into LMDB share `_lock`.

    LMDB writes the file and keeps the list of its readers. Values are read by `pages`.
    """

    def __init__(self, path: Path, signature: bytes, *, writable: bool) -> None:
        self.path = path
        self._lock = RWLock()
        # Nothing else refers to their transactions, so dropping a pin ends it.
        self._pins: dict[int, _Pin] = {}
        self._pin_numbers = itertools.count()
        self._handle: Any = None
        self._lock_file: LockFile | None = None
        self._folder_lock: int | None = None
        # Opening a file of a container's image to write copies all of it, so on Linux a reader does not. Elsewhere
        # it must, since its pins would not survive the reopening that a writer in this process needs.
        self.is_writable = writable or (
            not lockfile.SUPPORTED and self._may_lock() and os.access(path / DATA_FILE, os.W_OK)
        )
        self._descriptor = open_shared(path / DATA_FILE, writable=self.is_writable)
        self._mapping = np.empty(0, np.uint8)
        try:
            with translated(path):
                # The check comes first, so as to leave nothing in a folder that is not ours.
                self.page_size = self._on_newest(lambda meta: self._check(signature, meta))
                self._open()
        except BaseException:
            self.close()
            raise

    def _check(self, signature: bytes, meta: pages.Meta) -> int:
        """Gives the size of a page."""
        self.check_length()
        if pages.find(self._descriptor, meta, signature) is None:
            last = pages.last_key(self._descriptor, meta)
            if len(last) == 9 and last[0] == 0xFF:  # This is the form of a blob's key.
                raise pages.PageError("the manifest is missing")
            raise StoreError(f"{self.path} is an LMDB database of another program, not a store")
        pages.check_path(self._descriptor, meta, signature)
        return meta.page_size

    def _may_lock(self) -> bool:
        lock_file = self.path / LOCK_FILE
        return os.access(lock_file if lock_file.exists() else self.path, os.W_OK)

    def _open(self) -> None:
        if not self._may_lock():
            return self._open_unlisted(f"permission to write {LOCK_FILE}")
        try:
            if lockfile.SUPPORTED:
                self._lock_file = LockFile(self.path)
            self._start()
        except OSError as error:
            if self.is_writable or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._close_handle()
            self._open_unlisted(f"room for {LOCK_FILE}, and the disk is full")
            text = f"the disk is too full for {self.path / LOCK_FILE}, so this reader keeps writers out"
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        else:
            if self.is_writable:  # LMDB would write from the transaction that the lock file names.
                with suppress(lmdb.ReadersFullError):
                    self._begin_pin()

    def _open_unlisted(self, need: str) -> None:
        """A writer cannot know of a reader that is not in the lock file, so this keeps writers out."""
        self._folder_lock = lock_folder(self.path, shared=True)
        if self._folder_lock is None:
            raise StoreError(f"reading {self.path} beside its writer needs {need}")
        self._start()

    def _start(self) -> None:
        def start() -> Any:
            return lmdb.open(
                str(self.path),
                map_size=_map_size(self.size()),
                readonly=not self.is_writable,
                lock=self._folder_lock is None,
                create=False,
                readahead=False,
                max_readers=lockfile.MAX_READERS,
                max_spare_txns=0,
                mode=0o666,
            )

        self._handle = start() if self._lock_file is None else self._lock_file.open(start)

    def uses_lock_file_of(self, path: Path) -> bool:
        return self._lock_file is not None and self._lock_file.is_in(path)

    def make_writable(self) -> None:
        """Reopens what was opened for readers. The caller is the only writer, so no page is reused meanwhile."""
        if self._lock_file is None:
            raise StoreError(
                f"close this process's read-only Stores of {self.path} before opening it to write"
            )
        with translated(self.path), self._lock.exclusive:
            self._reopen_descriptor(writable=True)
            self._lock_file.check_pid()
            self._lock_file.close_handle(self._handle)
            try:
                self.is_writable = True
                self._start()
                for pin in list(self._pins.values()):
                    pin.transaction = self._lock_file.begin(self._handle, since=pin.meta.transaction)
            except BaseException:
                self._drop_pins()
                self._lock_file.close_handle(self._handle)
                self.is_writable = False
                self._start()
                raise

    def _reopen_descriptor(self, *, writable: bool) -> None:
        """In overlayfs the first writer gets a copy of the file, which older descriptors do not map."""
        descriptor = open_shared(self.path / DATA_FILE, writable=writable)
        try:
            if os.path.sameopenfile(descriptor, self._descriptor):
                os.dup2(descriptor, self._descriptor, inheritable=False)
                self._mapping = np.empty(0, np.uint8)
        finally:
            os.close(descriptor)

    def is_at(self, path: Path) -> bool:
        """False once the store was moved or removed, or another has taken its place."""
        return is_at(self._descriptor, path / DATA_FILE)

    def is_removed(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def audience(self) -> Audience:
        """Who may read the store. If its folder is gone, only its owner is sure to have been able to."""
        file = os.fstat(self._descriptor)
        return Audience.of(file, self.path.stat() if self.is_at(self.path) else file)

    def _newest(self) -> pages.Meta:
        return pages.metas(self._descriptor)[1]

    def check_length(self) -> None:
        """Reading past the end of a mapped file would be a bus error."""
        with translated(self.path):
            meta = self._newest()
        needed, size = meta.file_size, self.size()
        if size < needed and not (needed - size <= 16 * meta.page_size and self._lacks_only_free_pages()):
            raise CorruptStoreError(
                f"the store {self.path} is truncated: {DATA_FILE} has {size:,} bytes of {needed:,}; {RESTORE}"
            )

    def _lacks_only_free_pages(self) -> bool:
        """True after a kill between a commit and the padding that `writing` adds."""
        try:
            pages.check(self._descriptor)
        except pages.PageError:
            return False
        return True

    def check_pages(self) -> None:
        """Checks LMDB's own pages, which no checksum covers. The caller holds a pin."""
        self.check_length()
        with translated(self.path):
            pages.check(self._descriptor)

    def check_before_writing(self) -> None:
        """LMDB trusts its pages, so a damaged one could make it overwrite rows, or crash."""
        with translated(self.path):
            pages.check(self._descriptor, values=False)

    def check_before_deleting(self, keys: list[bytes]) -> None:
        with translated(self.path):
            pages.check_values(self._descriptor, self._newest(), keys)

    def keys(self, first: bytes) -> list[bytes]:
        """Those from `first` on, in order. Only the writer may call it."""
        with translated(self.path):
            return list(pages.keys_from(self._descriptor, self._newest(), first))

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
        with self._lock.exclusive:
            size = _map_size(needed)
            if size > self._handle.info()["map_size"]:
                if not can_map(size):  # A resize that fails would destroy the handle.
                    raise OSError(
                        errno.ENOMEM, f"no address space is left for {size:,} bytes", str(self.path)
                    )
                self._drop_pins()
                self._handle.set_mapsize(size)

    def _begin(self) -> Any:
        return self._handle.begin() if self._lock_file is None else self._lock_file.begin(self._handle)

    def _begin_pin(self) -> _Pin:
        missed = None
        while True:
            try:
                transaction = self._begin()
            except lmdb.ReadersFullError:
                self._handle.reader_check()
                transaction = self._begin()
            number = transaction.id()
            for meta in pages.metas(self._descriptor):
                if meta.transaction == number:
                    return _Pin(transaction, meta)
            transaction.abort()
            if missed == number:  # Otherwise a writer has committed twice since the transaction began.
                raise replaced_alone(self.path)
            missed = number

    def pin(self, on_loss: Listener) -> int:
        """Keeps the file as it is now readable, until `unpin`."""
        while True:
            with translated(self.path), self._lock.shared, suppress(lmdb.MapResizedError):
                pin = self._begin_pin()
                if not self.is_writable and not self._maps(pin.meta):
                    self._reopen_descriptor(writable=False)
                number = next(self._pin_numbers)
                pin.on_loss, self._pins[number] = on_loss, pin
                return number
            self._grow(self.size())  # Another process has outgrown this one's map.

    def _maps(self, meta: pages.Meta) -> bool:
        """Whether `file()` shows a transaction. It does not if it maps what overlayfs has since copied."""
        start = meta.transaction % 2 * meta.page_size
        return pages.META.unpack_from(self.file().data, start)[-1] >= meta.transaction

    def unpin(self, pin: int) -> None:
        self._pins.pop(pin, None)

    def pins(self) -> list[object]:
        """An object for each pin, which is collected when the pin ends."""
        return list(self._pins.values())

    def check_pin(self, pin: int) -> None:
        if pin not in self._pins:
            raise StoreError(
                f"this view of {self.path} ended when the store outgrew its address space; "
                "call refresh() or start the iteration again"
            )

    def _drop_pins(self) -> None:
        pins = list(self._pins.values())  # Their transactions last until the listeners have been told.
        self._pins.clear()
        for pin in pins:
            if listener := pin.on_loss():
                listener()

    def _search(self, search: Callable[[pages.Meta], T], pin: int | None) -> T:
        with translated(self.path), self._lock.shared:
            if pin is None:
                return self._on_newest(search)
            self.check_pin(pin)
            return search(self._pins[pin].meta)

    def _on_newest(self, read: Callable[[pages.Meta], T]) -> T:
        """Reads without a pin. The pages of the newest tree are reused only after another has replaced it."""
        while True:
            meta = self._newest()
            try:
                found = read(meta)
            except (pages.PageError, StoreError):
                if self._newest() == meta:
                    raise
            else:
                if self._newest() == meta:
                    return found

    def get(self, key: bytes, pin: int | None) -> bytes | None:
        return self._search(lambda meta: pages.read(self._descriptor, meta, key), pin)

    def locate(self, keys: list[bytes], pin: int | None) -> list[int]:
        """Where in the file the values start that `get` would give, up to the first key that is missing."""
        return self._search(
            lambda meta: [start for start, _ in pages.find_all(self._descriptor, meta, keys)], pin
        )

    @contextmanager
    def writing(self, size: int) -> Iterator[Any]:
        """A write transaction with room for `size` bytes, which is on the disk when the block ends."""
        with translated(self.path):
            with self._lock.shared:
                needed = self._newest().file_size + 2 * size + (1 << 24)
                cramped = needed > self._handle.info()["map_size"]
                self._handle.reader_check()  # A killed reader would pin its pages for ever.
            if cramped:
                self._grow(needed)
            with self._lock.shared:
                with self._handle.begin(write=True) as transaction:
                    yield transaction
                # LMDB does not write a last page that it freed again, which would look like truncation.
                # The transaction is durable by now, so a failure here must not be taken for its failure.
                with suppress(OSError):
                    if self.size() < (used := self._newest().file_size):
                        os.ftruncate(self._descriptor, used)

    def readers(self) -> tuple[int, list[tuple[int, int]]]:
        """The newest transaction, and the (transaction, process) of each reader."""
        with translated(self.path), self._lock.shared:
            if self._folder_lock is None:
                self._handle.reader_check()
            lines = [line.split() for line in self._handle.readers().splitlines()]
            found = [
                (int(line[2]), int(line[0]) % PID_LIMIT)
                for line in lines
                if len(line) == 3 and line[2].isdigit()
            ]
            return self._newest().transaction, found

    def lock_out_others(self) -> bool:
        """Keeps other processes from opening the file. False if one has it open, or if it is pinned or moved."""
        if self._pins or not self.is_at(self.path):
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.let_others_in()  # A failed attempt gives up the shared lock.
            return False
        return True

    def let_others_in(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    @contextmanager
    def replaced_by(self, file: Path) -> Iterator[None]:
        """Swaps in another data file after `lock_out_others`. The block must close this environment."""
        with open(file, "rb") as new:
            try:
                # Nobody may open the new file until the lock file, which describes the old one, is closed.
                fcntl.flock(new, fcntl.LOCK_EX)
                file.rename(self.path / DATA_FILE)
            except BaseException:
                self.let_others_in()
                raise
            yield

    def _close_handle(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close(self._handle)
        elif self._handle is not None:
            self._handle.close()
        self._lock_file = None

    def close(self) -> None:
        # In a forked child the order matters: py-lmdb lets go of a parent's transaction when it is
        # dropped, but closing the handle over it would free the parent's place among the readers.
        self._pins.clear()
        self._close_handle()
        for descriptor in (self._descriptor, self._folder_lock):
            if descriptor is not None:
                os.close(descriptor)
        self._descriptor, self._folder_lock = -1, None
        self._mapping = np.empty(0, np.uint8)
