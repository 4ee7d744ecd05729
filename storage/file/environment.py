"""The LMDB environment through which a store is written, and the locks that make its writer the only one."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import lmdb

from ag.native.threads.rwlock import RWLock
from storage.errors import StoreError
from storage.file import forks, pins
from storage.file.data_file import DATA_FILE, DataFile, damaged
from storage.file.locks import Locks
from storage.file.system import can_map, is_at, sync

LOCK_FILE = "lock.mdb"
RESERVE = 1 << 40  # LMDB's map reserves this much address space, which costs no memory.
_LOCK_FILE_BYTES = 8192  # This is LMDB's own size for it.


def _map_size(needed: int) -> int:
    modest = (max(2 * needed, 1 << 26) >> 20) << 20
    unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return max(modest, RESERVE) if unlimited and can_map(2 * RESERVE) else modest


@contextmanager
def _translated(path: Path) -> Iterator[None]:
    """Turns LMDB's exceptions into ones that name the store and the cause."""
    try:
        yield
    except (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError) as error:
        raise damaged(path, error) from error
    except lmdb.LockError as error:
        raise StoreError(
            f"the store {path} is open in another container, whose process has the same id ({os.getpid()}) and "
            "runs an earlier threadgrad or another LMDB program; upgrade it, or let the containers share process "
            "ids (docker run --pid)"
        ) from error
    except lmdb.Error as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            if str(error).endswith(os.strerror(number)):
                cause = "is the disk full, or is file size limited?" if number == errno.EIO else ""
                text = f"{os.strerror(number)}. The last commit is unharmed" + (cause and f"; {cause}")
                raise OSError(number, text, str(path)) from error
        raise StoreError(f"LMDB failed on the store {path}: {error}") from error


def _create(path: Path, key: bytes, value: bytes) -> None:
    """Makes a data file with one entry. It takes its name only when whole, so a kill leaves no half."""
    draft = path / (DATA_FILE + ".new")
    draft.unlink(missing_ok=True)
    with (
        _translated(path),
        lmdb.open(str(draft), subdir=False, lock=False, lib_version=0, mode=0o666) as handle,
        handle.begin(write=True) as transaction,
    ):
        transaction.put(key, value)
    draft.rename(path / DATA_FILE)
    sync(path)
    sync(path.parent)


def _allocate(file: Path) -> None:
    """LMDB leaves its lock file sparse, and on a full disk, writing to a hole through a map is a bus error."""
    with open(file, "ab") as opened:
        try:  # A file that has a size keeps it, since other processes may have mapped just that much.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(opened.fileno(), 0, opened.tell() or _LOCK_FILE_BYTES)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # The file system cannot reserve space.
                raise OSError(error.errno, error.strerror, str(file)) from None


class Environment:
    """Get it from `take`. Only readers of earlier releases, and other programs, are in LMDB's list of readers."""

    file: DataFile

    def __init__(self, path: Path, signature: bytes, folder: Locks, locks: Locks) -> None:
        self.path, self._signature, self._folder, self._locks = path, signature, folder, locks
        self._lock = RWLock()
        self._handle: Any = None
        self._kept_tree: Any = None  # It is a read transaction, on behalf of those who walk the tree.
        _open.add(self)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @classmethod
    def take(cls, path: Path, signature: bytes, first_value: bytes) -> "Environment | None":
        """None if the store has a writer. A new one gets `first_value` under the key `signature`."""
        file = path / DATA_FILE
        with ExitStack() as stack:
            folder = stack.enter_context(closing(Locks(path)))
            alone = folder.lock_whole(shared=False)
            if alone and not file.exists():
                _create(path, signature, first_value)
            if not (folder.lock_whole(shared=True) and file.exists()):
                return None
            locks = stack.enter_context(closing(Locks(file, writable=True)))
            # Without a pin, the folder is shared with a writer, or with an earlier release that keeps writers out.
            is_free = alone or pins.pinned_ids(locks.descriptor)
            if not (is_free and locks.take(pins.WRITER, 1) and is_at(locks.descriptor, file)):
                return None
            stack.pop_all()
        return cls(path, signature, folder, locks)

    def _start(self) -> None:
        # Its check leaves nothing in a folder that is not ours.
        self.file = DataFile(self.path, self._signature)
        _allocate(self.path / LOCK_FILE)
        with _translated(self.path):
            self._handle = lmdb.open(
                str(self.path),
                map_size=_map_size(self.file.size()),
                create=False,
                readahead=False,
                max_spare_txns=0,
                mode=0o666,
            )
            with self._handle.begin() as transaction:  # LMDB writes from the one that its lock file names.
                fits = transaction.id() == self.file.newest().transaction
        if not (fits and is_at(self._locks.descriptor, self.path / DATA_FILE)):
            raise StoreError(
                f"{DATA_FILE} in {self.path} was replaced while the store was open; close the store in every "
                "process and open it again. To replace a store that is in use, rename its whole folder"
            )

    def pinned_ids(self) -> set[int]:
        return pins.pinned_ids(self.file.descriptor)

    @contextmanager
    def writing(self, size: int) -> Iterator[Any]:
        """A write transaction with room for `size` bytes, which is on the disk when the block ends."""
        file = self.file
        with _translated(self.path), self._lock.exclusive:
            if (needed := file.size() + 2 * size + (1 << 24)) > self._handle.info()["map_size"]:
                self._grow(_map_size(needed))
            self._handle.reader_check()  # A killed reader would keep its pages for ever.
            if pins.is_tree_kept(file.descriptor):
                self._kept_tree = self._kept_tree or self._handle.begin()
            else:
                self._kept_tree = None
            with self._handle.begin(write=True) as transaction:
                yield transaction
            # LMDB does not write a last page that it freed again, which would look like truncation.
            # The transaction is durable by now, so a failure here must not be taken for its failure.
            with suppress(OSError):
                if file.size() < (used := file.newest().file_size):
                    os.ftruncate(self._locks.descriptor, used)

    def _grow(self, size: int) -> None:
        if not can_map(size):  # A resize that fails would destroy the handle.
            raise OSError(errno.ENOMEM, f"no address space is left for {size:,} bytes", str(self.path))
        self._kept_tree = None
        self._handle.set_mapsize(size)

    def is_alone(self) -> bool:
        """Whether the file is still in its place, and nobody reads it."""
        with _translated(self.path), self._lock.exclusive:
            self._kept_tree = None
            self._handle.reader_check()
            listed = any(line.split()[-1].isdigit() for line in self._handle.readers().splitlines())
        return not listed and not pins.pinned_ids(self._locks.descriptor) and self.file.is_at(self.path)

    def replace_file(self, file: Path) -> bool:
        """Puts another data file in the place of this one, unless somebody reads it. `reopen` must follow."""
        new = Locks(file, writable=True)
        new.take(pins.WRITER, 1)
        try:  # A reader that comes meanwhile waits for its pin, and then finds that the file was replaced.
            if not (self._locks.take(pins.FIRST_PIN, 0) and self.is_alone()):
                return False
            file.rename(self.path / DATA_FILE)
        finally:
            self._locks.unlock(pins.FIRST_PIN, 0)
        self._locks = new
        return True

    def reopen(self) -> None:
        self._stop()
        sync(self.path)
        self._start()

    def _stop(self) -> None:
        # In a forked child the order matters: py-lmdb lets go of a parent's transaction when it is
        # dropped, but closing the handle over it would free the parent's place among the readers.
        self._kept_tree = None
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()

    def close(self) -> None:
        self._stop()
        self._locks.close()
        self._folder.close()
        _open.discard(self)


# A writer that is dropped has yet to commit, so the garbage collector must leave its files open.
_open: set[Environment] = set()


def _close_in_child() -> None:
    """No handle of LMDB may pass through a fork."""
    for environment in list(_open):
        environment.close()


forks.in_child(_close_in_child)
