"""A keyspace: rows by key, in caches and in segments. A table has one for its rows and one for its sightings."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ag.native.jit.builtin import Integers, Native
from ag.native.memory import address
from ag.native.threads.spin_rwlock import SpinRWLock
from ag.sparse.requests import ABSENT, Request, RequestHeader
from storage.errors import CorruptStoreError
from storage.format import layout, segments
from storage.format.account import Blobs, Writer
from storage.format.blobs import View
from storage.format.directory import Directory, earlier_chunk_rows, live_rows
from storage.format.index import Index
from storage.format.keys import HashedKeys
from storage.format.layout import (
    BLOB_PAGES,
    CHECKED,
    CHECKSUMS,
    DEAD,
    DELETED,
    ID,
    LIVE,
    REFERENCE_WORDS,
    REQUESTED,
    SEAL,
    STRIDE,
)
from storage.format.segments import KeyedRows, RowFormat
from storage.format.types import Column, Record
from storage.rows import slots as slot_kernels
from storage.rows import tail
from storage.rows.cache import Cache, Contents
from storage.rows.descriptors import (
    BLOCK_FAULT,
    COLD,
    DAMAGED,
    NEEDS_ROOM,
    NO_SEARCH,
    UNTRIED,
    NativeKeyspace,
    new_request,
)
from storage.rows.finding import find_stored
from storage.rows.keylog import KeyLog, first_usage_after
from storage.rows.lookups import claim, fetch_state

# A long change lets go of the lock after so many bytes of rows, so that lookups go on.
_BYTES_PER_TURN = 2 << 20

_epochs = itertools.count(1)


@Native
def _claim(keyspace: NativeKeyspace, request: Integers, create: bool) -> int:
    return claim(keyspace, Request.of(request), create)


class Saved(NamedTuple):
    """What a new root has of a keyspace: the directory's chunks, and the cache as its tail."""

    chunks: list[int]
    tail: Contents


class Keyspace:
    """A row has exactly one live copy: in `cache`, in `frozen` while that is being written, or in a segment.

    Kernels read all this with the table's `lock` shared, so it changes only with that held exclusively. A method that
    changes rows also needs the store's lock, and the table closed for changes by kernels. It changes nothing in
    memory until it has made its last allocation, so after a failure it can be tried again.
    """

    def __init__(self, blobs: Blobs, lock: SpinRWLock, shape: RowFormat, what: str) -> None:
        self.blobs, self.lock, self.what = blobs, lock, what
        self.cache, self.frozen = Cache(shape), Cache(shape)
        self.directory, self.index = Directory(shape.row_bits, [], what), Index.empty(what)
        self.log: KeyLog | None = None  # Without one, every row counts as changed since the last commit.
        # Its cache has at most the last commit's tail. That must not be written out, since the next commit may
        # pass the table by, and its root would then name blobs that are gone.
        self.is_committed = False
        self.is_pruned = False  # Since the last commit.
        self.file = self.view.file.mapped()  # This keeps it mapped.
        self.native = native = NativeKeyspace.blank()
        native.cold_lookups = native.cold_claims = native.cold_prefetches = UNTRIED
        self.address = native.address
        self.describe(new_slots=True)

    @classmethod
    def open(cls, blobs: Blobs, lock: SpinRWLock, root: Record, name: str, what: str) -> "Keyspace":
        meta = root.meta[name]
        columns = tuple(Column(*column) for column in meta["columns"])
        keyspace = cls(
            blobs, lock, RowFormat(meta["text"], columns, meta["row_bits"], meta["state_since"]), what
        )
        keyspace.native.live_rows = meta["rows"]
        chunk_rows = meta.get("chunk_rows") or earlier_chunk_rows(meta["row_bits"])
        keyspace.directory = Directory(
            meta["row_bits"], root.arrays[f"{name}.chunks"].tolist(), what, chunk_rows
        )
        keyspace.index = Index(
            root.arrays[f"{name}.runs"], root.arrays[f"{name}.blocks"], meta["block_bits"], what
        )
        if (rows := tail.read(root, name)) is not None:
            keyspace.cache = Cache.of_commit(keyspace.row_format, rows)
        keyspace.is_committed = True
        keyspace.describe()
        return keyspace

    def inherit_checks(self, earlier: "Keyspace") -> None:
        """For the same keyspace in a later commit of the same file."""
        self.directory.inherit_checks(earlier.directory)
        self.index.inherit_checks(earlier.index)

    def save(self, writer: Writer, root: Record, name: str) -> Saved:
        """Describes it in `root`. The frozen cache must be empty, and the other one empty or fit to be a tail."""
        index, chunks = self.index, self.directory.save(writer)
        root.meta[name] = {
            **self.row_format._asdict(),
            "rows": len(self),
            "block_bits": index.block_bits,
            "chunk_rows": self.directory.chunk_rows,
        }
        root.arrays[f"{name}.chunks"] = np.array(chunks, np.int64)
        root.arrays[f"{name}.runs"] = index.runs
        root.arrays[f"{name}.blocks"] = index.blocks[:, :REFERENCE_WORDS]
        if len(self.cache):
            tail.write(root, name, self.cache.live_rows())
        return Saved(chunks, self.cache.contents())

    def committed_as(self, saved: Saved) -> None:
        """It cannot fail."""
        self.directory.saved(saved.chunks)
        self.cache.committed, self.is_committed, self.is_pruned = saved.tail, True, False

    @property
    def fits_in_tail(self) -> bool:
        """Writing a full tail reclaims the rows that it has replaced. Deletions would never fill it."""
        cache, count = self.cache, len(self.cache)
        size = count * self.row_format.stored_bytes + cache.native.text_used
        return 0 < size <= layout.TAIL_BYTES and not self.is_pruned and DELETED not in cache.usage[:count]

    def log_changes(self, cache: Cache) -> None:
        """Lists the keys of the rows that have changed without a new date. A deleted row's usage is negative."""
        if (log := self.log) is not None:
            keys, usage, _ = cache.batch()
            log.add(keys.take(((usage < first_usage_after(log.updates)) & cache.are_changed()).nonzero()[0]))

    @property
    def view(self) -> View:
        return self.blobs.view

    @property
    def row_format(self) -> RowFormat:
        return self.cache.row_format

    @property
    def is_cold(self) -> bool:
        """Whether its rows have lately come from the disk."""
        return COLD in (self.native.cold_lookups, self.native.cold_claims, self.native.cold_prefetches)

    def __len__(self) -> int:
        return self.native.live_rows

    def blob_ids(self) -> list[int]:
        entries = self.loaded_directory().entries
        return [
            *self.directory.chunks,
            *entries[entries[:, ID] > 0, ID].tolist(),
            *self.index.blocks[:, ID].tolist(),
        ]

    def loaded_directory(self) -> Directory:
        if not self.directory.complete:
            with self.lock:
                self.directory.load_all(self.view)
        return self.directory

    def describe(self, *, new_slots: bool = False) -> None:
        """Tells the kernels where everything is now, with the lock held. It allocates no array."""
        native, directory, index, shape = self.native, self.directory, self.index, self.row_format
        native.cache, native.frozen = self.cache.native.address, self.frozen.native.address
        native.file, native.file_words = address(self.file), len(self.file) // 8
        native.directory, native.segments = address(directory.entries), len(directory.entries)
        native.entry_bytes, native.row_bits = 8 * directory.entries.shape[1], directory.row_bits
        native.loaded, native.dirty = address(directory.loaded), address(directory.dirty)
        native.runs, native.run_count = address(index.runs), len(index.runs)
        native.blocks, native.block_bits = address(index.blocks), index.block_bits
        native.earlier_stride, native.state_since = shape.earlier_stride, shape.state_since
        if new_slots:
            native.epoch = next(_epochs)

    def load_search(self) -> None:
        """It may have to be compiled, so no lock of the table is held."""
        self.native.fetch_state = fetch_state.address()
        self.native.find_stored = find_stored.address()

    def slow_path(self, fault: int, request: RequestHeader) -> None:
        """Loads or corrects what a kernel could not use, with the lock held. Another thread may have come first."""
        if fault == DAMAGED:
            raise self.view.damaged(f"the directory of {self.what} contradicts its blobs")
        self.file = self.view.file.mapped()  # What passes its check here, kernels must be able to read.
        self.describe()
        directory, (number, page) = self.directory, divmod(request.fault_number, BLOB_PAGES)
        if fault == BLOCK_FAULT:
            if number < len(self.index.blocks):
                self.index.check(self.view, number, page)
        elif number >= len(directory.entries):
            pass
        elif directory.loaded[number]:
            self._check_segment(number, page)
        elif 8 * request.key_count < len(directory.chunks):
            directory.load(self.view, number)
        else:  # A lookup starts again after each fault, which for many keys would cost more than this.
            directory.load(self.view, number)
            with suppress(CorruptStoreError):  # The keys may need none of what is damaged.
                directory.load_all(self.view)

    def _check_segment(self, number: int, page: int) -> None:
        entry = self.directory.entries[number]
        if entry[STRIDE]:
            self.view.check_page(entry, page, int(entry[SEAL] >> 32), entry[CHECKSUMS:DEAD], self.what)
        elif entry[ID]:
            entries = self.directory.entries
            requested = np.flatnonzero((entries[:, CHECKED] == REQUESTED) & (entries[:, STRIDE] == 0))
            entries[requested, CHECKED] = 0
            with suppress(CorruptStoreError):  # The keys may need none of what is damaged.
                self.view.check_whole(entries, requested, CHECKED, self.what)
            self.view.check_whole(entries, np.array([number]), CHECKED, self.what)

    def _turns(self, count: int) -> Iterator[slice]:
        most = max(_BYTES_PER_TURN // self.cache.row_bytes, 1)
        return (slice(start, start + most) for start in range(0, count, most))

    def claim(self, keys: HashedKeys, *, create: bool = False, are_new: bool = False) -> np.ndarray:
        """Brings rows into the cache, where room was reserved, and gives their slots. They hold until a flush.

        An unknown key gets the slot ABSENT, or with `create` an empty one. `are_new` says that none has a row.
        """
        self.loaded_directory()
        # The order of these tests matters, since frozen rows may just be becoming a run.
        if len(self.frozen) or len(self.index.runs):
            self.load_search()
        slots, kernel = np.full(len(keys.tags), ABSENT, np.int64), _claim.call
        for turn in self._turns(len(slots)):
            request = new_request(keys.take(turn), slots[turn])
            header = RequestHeader.of(request)
            header.are_new = bool(are_new)
            with self.lock:
                while fault := kernel(self.address, request, create):
                    assert fault not in (NEEDS_ROOM, NO_SEARCH)
                    self.slow_path(fault, header)
        return slots

    def fill(self, slots: np.ndarray, values: np.ndarray, stamp: int = 0, *, overwrite: bool = False) -> None:
        """`values` is a C array of the rows' type. See `slots.fill`."""
        kernel = slot_kernels.fill.call
        if overwrite:
            self.cache.count_as_changed(slots)
        for turn in self._turns(len(slots)):
            with self.lock:
                kernel(self.address, slots[turn], address(values[turn]), stamp, overwrite)

    def discard(self, slots: np.ndarray) -> None:
        kernel = slot_kernels.discard.call
        with self.lock:
            kernel(self.address, slots)
            self.describe(new_slots=True)  # A lookup may have noted one of these slots.

    def use_caches(self, cache: Cache, frozen: Cache, *, new_slots: bool = False) -> None:
        """Needs the lock."""
        self.cache, self.frozen = cache, frozen
        self.describe(new_slots=new_slots)

    def prune(self, doomed: Callable[[KeyedRows], np.ndarray]) -> None:
        """Deletes the rows that `doomed` picks, by keys and usage. The frozen cache must be empty."""
        directory, self.is_pruned = self.loaded_directory(), True
        cached = self.cache.batch()
        self.discard(np.flatnonzero((cached.usage != DELETED) & doomed(cached)))
        numbers = np.flatnonzero(directory.entries[:, LIVE])
        found = segments.read(self.view, self.row_format, directory.entries[numbers], self.what, columns=0)
        for number, segment in zip(numbers.tolist(), found, strict=True):
            if len(rows := live_rows(directory.entries[number])[picked := doomed(segment)]):
                if self.log is not None:
                    self.log.add(segment.keys.take(picked))
                with self.lock:
                    directory.kill(number, rows)
                    self.native.live_rows -= len(rows)
