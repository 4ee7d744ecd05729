"""A store's data file, as anybody reads it: without LMDB, with system calls and through a map."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from storage.errors import RESTORE, CorruptStoreError, StoreError
from storage.file import pages, pins
from storage.file.locks import Locks
from storage.file.permissions import Audience
from storage.file.system import is_at, map_file

T = TypeVar("T")

DATA_FILE = "data.mdb"
_FOLDER_SECONDS = 0.2  # A writer has the folder's lock to itself for a moment, as it opens the store.


def damaged(path: Path, error: Exception) -> CorruptStoreError:
    return CorruptStoreError(
        f"the store {path} is truncated, damaged or not LMDB: in {DATA_FILE}, {error}; {RESTORE}"
    )


class DataFile:
    """Whoever opens or shares it calls `release`. The last of them ends its pins.

    A file without the key `signature` is refused.
    """

    descriptor = -1

    def __init__(self, path: Path, signature: bytes) -> None:
        self.path, self._users = path, [None]
        self._mapping = np.empty(0, np.uint8)
        self._folder: Locks | None = None
        while True:  # The folder may be replaced between the two openings.
            self.pins = pins.Pins(path / DATA_FILE)
            if self._open(self.pins.locks.descriptor):
                break
        self.page_size = self.on_newest(lambda meta: self._check(signature, meta))

    def _open(self, same_as: int) -> bool:
        """The map would keep a description's locks alive in a forked child, so it is made from another."""
        descriptor = os.open(self.path / DATA_FILE, os.O_RDONLY)
        if not os.path.sameopenfile(descriptor, same_as):
            os.close(descriptor)
            return False
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        if self.descriptor < 0:
            self.descriptor = descriptor
        else:  # Another thread may be reading through the old number.
            os.dup2(descriptor, self.descriptor, inheritable=False)
            os.close(descriptor)
        self._mapping = np.empty(0, np.uint8)
        return True

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def _check(self, signature: bytes, meta: pages.Meta) -> int:
        """Gives the size of a page."""
        self.check_length()
        if pages.find(self.descriptor, meta, signature) is None:
            last = pages.last_key(self.descriptor, meta)
            if len(last) == 9 and last[0] == 0xFF:  # This is the form of a blob's key.
                raise pages.PageError("the manifest is missing")
            raise StoreError(f"{self.path} is an LMDB database of another program, not a store")
        pages.check_path(self.descriptor, meta, signature)
        return meta.page_size

    def share(self) -> "DataFile":
        self._users.append(None)
        return self

    def release(self) -> None:
        self._users.pop()
        if not self._users:
            self.pins.locks.release()
            self._folder, self._mapping = None, np.empty(0, np.uint8)

    def check_open(self) -> None:
        if not self._users or self.pins.locks.descriptor < 0:  # A fork closes the locks.
            raise StoreError(f"the store {self.path} is closed")

    def pin(self, next_blob: int, meta: pages.Meta) -> pins.Pin:
        self.check_open()
        # In overlayfs the first writer gets a copy of the file, which older descriptors read but do not map.
        start = meta.transaction % 2 * meta.page_size
        if pages.META.unpack_from(self.mapped().data, start)[-1] < meta.transaction and self.is_at(self.path):
            self._open(self.descriptor)
        return self.pins.pin(next_blob, meta.transaction)

    def keep_earlier_writers_out(self) -> None:
        """The writer of an earlier release sees no pins, and needs the folder's lock to itself."""
        if self._folder is None and self.is_at(self.path):
            folder, deadline = Locks(self.path), time.monotonic() + _FOLDER_SECONDS
            while not folder.lock_whole(shared=True):
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"an earlier threadgrad is writing to the store {self.path}, and would reuse what this "
                        "reader still reads; upgrade the writer first, or read a snapshot"
                    )
                time.sleep(0.002)
            self._folder = folder

    def readers(self) -> list[tuple[int, int]]:
        """For each pin in any process, how many transactions it is behind, and the id of its process."""
        return pins.readers(self.descriptor, self.newest().transaction)

    def is_at(self, path: Path) -> bool:
        """False once the store was moved or removed, or another has taken its place."""
        return is_at(self.descriptor, path / DATA_FILE)

    def is_removed(self) -> bool:
        return os.fstat(self.descriptor).st_nlink == 0

    def audience(self) -> Audience:
        """Who may read the store. If its folder is gone, only its owner is sure to have been able to."""
        file = os.fstat(self.descriptor)
        return Audience.of(file, self.path.stat() if self.is_at(self.path) else file)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def mapped(self) -> np.ndarray:
        """The bytes that the file has now. The array must not be written to."""
        size, mapping = self.size() & ~7, self._mapping
        if size > len(mapping):
            mapping = self._mapping = map_file(self.descriptor, 1 << max(26, size.bit_length()))
        return mapping[:size]

    def will_read(self, start: int, size: int) -> None:
        """Asks for a range in one piece, since the map reads no page ahead."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, start, size, os.POSIX_FADV_WILLNEED)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except pages.PageError as error:
            raise damaged(self.path, error) from error

    def newest(self) -> pages.Meta:
        try:
            return pages.metas(self.descriptor)[1]
        except pages.PageError as error:
            raise damaged(self.path, error) from error

    def on_newest(self, read: Callable[[pages.Meta], T]) -> T:
        """Reads until no transaction falls into the reading. A tree's pages are reused only once it is replaced."""
        meta = self.newest()
        while True:
            try:
                with self._naming_damage():
                    found = read(meta)
            except StoreError:
                if meta == (meta := self.newest()):
                    raise
            else:
                if meta == (meta := self.newest()):
                    return found

    def get(self, key: bytes) -> bytes | None:
        return self.on_newest(lambda meta: pages.read(self.descriptor, meta, key))

    def get_lasting(self, key: bytes) -> bytes | None:
        """For a value with pages of its own that cannot be deleted meanwhile. A busy writer does not delay it."""
        place = self.on_newest(lambda meta: pages.find(self.descriptor, meta, key))
        return None if place is None else os.pread(self.descriptor, place[1], place[0])

    def locate(self, keys: list[bytes]) -> list[int]:
        """Where in the file the values start, up to the first key that is missing."""
        return self.on_newest(
            lambda meta: [start for start, _ in pages.find_all(self.descriptor, meta, keys)]
        )

    def keys(self, first: bytes, last: bytes | None = None) -> list[bytes]:
        """Those from `first` on and before `last`, in order. Only the writer may call it."""
        with self._naming_damage():
            found = pages.keys_from(self.descriptor, self.newest(), first)
            return list(itertools.takewhile(lambda key: last is None or key < last, found))

    def check_length(self) -> None:
        """Reading past the end of a mapped file would be a bus error."""
        meta = self.newest()
        needed, size = meta.file_size, self.size()
        if size < needed and not (needed - size <= 16 * meta.page_size and self._lacks_only_free_pages()):
            raise CorruptStoreError(
                f"the store {self.path} is truncated: {DATA_FILE} has {size:,} bytes of {needed:,}; {RESTORE}"
            )

    def _lacks_only_free_pages(self) -> bool:
        """True after a kill between a commit and the padding that the writer adds."""
        try:
            self.check_pages()
        except CorruptStoreError:
            return False
        return True

    def check_pages(self, *, values: bool = True) -> None:
        """Checks LMDB's own pages, which no checksum covers. See `pages.check`."""
        kept = self.pins.keep_tree()
        try:
            with self._naming_damage():
                pages.check(self.descriptor, values=values)
        finally:
            del kept  # A traceback would hold on to it.

    def check_before_deleting(self, keys: list[bytes]) -> None:
        with self._naming_damage():
            pages.check_values(self.descriptor, self.newest(), keys)
