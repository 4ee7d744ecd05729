"""A keyspace: rows by key, in a cache and in segments. A table has one for its rows and one for its sightings."""

import mmap
import resource
import struct
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ag.native.builtin import Native
from ag.native.memory import address
from ag.native.mutex import Mutex
from ag.native.signals import check_interrupt
from storage.errors import CorruptStoreError
from storage.format import segments
from storage.format.blobs import Blobs, View, Writer
from storage.format.directory import Directory, live_rows
from storage.format.index import Index, index_entries
from storage.format.keys import NO_BYTES, HashedKeys
from storage.format.layout import DELETED, ID, LIVE, MAX_PART_BYTES
from storage.format.segments import Batch, RowFormat
from storage.format.types import Column, Record
from storage.rows import lookups
from storage.rows.cache import MAX_ROWS, Budget, Cache
from storage.rows.finding import (
    DISK_SIZE,
    FAULT,
    KEY_DATA,
    KEY_SPANS,
    KEY_TAGS,
    PAGE,
    SEGMENT_FAULT,
    TOTAL,
    USED,
    WORK_SIZE,
)

NO_SEGMENTS = np.empty(0, np.int64)

# Compaction starts when segments take this many times the room of their live rows, and stops at the second.
CROWDED, ROOMY = 1.6, 1.5
SPARE_SEGMENTS = 4
FEW_KEYS = 16


def _blocks_read() -> int:
    """How many blocks of 512 bytes this thread has read from disks."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


class Keyspace:
    """Reading needs the store's lock shared, and everything else needs it exclusively.

    A row has exactly one live copy: in the cache, or else in a segment. A method changes nothing in memory
    until it has made its last write and its last allocation, so after a failure it can be tried again.
    """

    def __init__(self, view: View, blobs: Blobs, budget: Budget, shape: RowFormat, what: str) -> None:
        self.view, self._blobs, self.what = view, blobs, what
        self.cache = Cache(shape)
        self.directory = Directory(shape.row_bits, [], what)
        self.index = Index.empty(what)
        self._loading = Mutex()
        self._budget, self._cold = budget, True
        budget.members.add(self)
        self._changed()

    @classmethod
    def open(cls, view: View, blobs: Blobs, budget: Budget, root: Record, name: str, what: str) -> "Keyspace":
        meta = root.meta[name]
        columns = tuple(Column(*column) for column in meta["columns"])
        keyspace = cls(
            view, blobs, budget, RowFormat(meta["text"], columns, meta["row_bits"], meta["state_since"]), what
        )
        keyspace.cache.words[TOTAL] = meta["rows"]
        keyspace.directory = Directory(meta["row_bits"], root.arrays[f"{name}.chunks"].tolist(), what)
        keyspace.index = Index(
            root.arrays[f"{name}.runs"], root.arrays[f"{name}.blocks"], meta["block_bits"], what
        )
        keyspace._changed()
        return keyspace

    def save(self, writer: Writer, root: Record, name: str) -> list[int]:
        """Describes a keyspace whose cache is empty in `root`. Gives the directory's new chunks."""
        chunks = self.directory.save(writer)
        root.meta[name] = {
            **self.row_format._asdict(),
            "rows": len(self),
            "block_bits": self.index.block_bits,
        }
        root.arrays[f"{name}.chunks"] = np.array(chunks, np.int64)
        root.arrays[f"{name}.runs"] = self.index.runs
        root.arrays[f"{name}.blocks"] = self.index.blocks[:, :3]
        return chunks

    @property
    def row_format(self) -> RowFormat:
        return self.cache.row_format

    def __len__(self) -> int:
        return int(self.cache.words[TOTAL])

    def leave(self) -> None:
        self._budget.members.discard(self)

    def blob_ids(self) -> list[int]:
        entries = self.loaded_directory().entries
        return [
            *self.directory.chunks,
            *entries[entries[:, ID] > 0, ID].tolist(),
            *self.index.blocks[:, ID].tolist(),
        ]

    def loaded_directory(self) -> Directory:
        with self._loading:
            self.directory.load_all(self.view)
        return self.directory

    def _changed(self) -> None:
        self._describe(np.empty(DISK_SIZE, np.int64), self.view.environment.file())

    def _describe(self, disk: np.ndarray, file: np.ndarray) -> None:
        """Tells the kernels where the rows in the file are, as `finding` describes. It allocates no array."""
        directory, index = self.directory, self.index
        words = [address(file), len(file) // 8, address(directory.entries), *directory.entries.shape[::-1]]
        words += [*map(address, (directory.status, directory.dirty, index.runs)), len(index.runs)]
        words += [address(index.blocks), directory.row_bits, index.block_bits, self.row_format.stride]
        struct.pack_into(f"{len(words) + 1}q", disk.data, 0, *words, self.row_format.state_since)
        self._disk = disk, file

    def _run(self, kernel: Native, keys: HashedKeys, *arguments: Any) -> None:
        work, count, done, last_fault = np.empty(WORK_SIZE, np.int64), len(keys.tags), 0, None
        work[KEY_TAGS], work[KEY_DATA] = address(keys.tags), address(keys.data)
        work[KEY_SPANS] = address(keys.spans) if len(keys.spans) else 0
        work[PAGE] = mmap.PAGESIZE if self._cold and count >= FEW_KEYS else 0
        blocks_read = _blocks_read() if count >= FEW_KEYS else None
        while done < count:
            disk = self._disk  # This keeps the file mapped, even if another reader maps more of it meanwhile.
            if (done := kernel.call(disk[0], self.cache.words, work, done, *arguments)) < count:
                last_fault = self._repair(work[FAULT : FAULT + 2].tolist(), last_fault)
        if blocks_read is not None:
            # Announcing reads costs a system call each, which pays once a page in 64 comes from the disk.
            self._cold = _blocks_read() - blocks_read > count // 8
        self.view.check()

    def _repair(self, fault: list[int], last: list[int] | None) -> list[int] | None:
        """Loads or corrects what a kernel could not use. Gives the fault, if it must not come again."""
        kind, number = fault
        with self._loading:
            # An entry without an id is not loaded, or is free and was loaded by another thread just now.
            if kind == SEGMENT_FAULT and not self.directory.entries[number, ID]:
                self.directory.load(self.view, number)
                return last
            if fault == last:
                raise self.view.damaged(f"the directory of {self.what} contradicts its blobs")
            references = self.directory.entries if kind == SEGMENT_FAULT else self.index.blocks
            self.view.payload(references[number], self.what)
            self._changed()
            return fault

    def read(self, keys: HashedKeys, column: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """One column of the keys' rows, with its fill for absent ones, and which are present."""
        blank = self.cache.blanks[column]
        out, present = np.empty((len(keys.tags), len(blank)), blank.dtype), np.empty(len(keys.tags), np.bool_)
        self._run(lookups.read, keys, column, out.reshape(-1).view(np.uint8), present)
        return out, present

    def contains(self, keys: HashedKeys) -> np.ndarray:
        present = np.empty(len(keys.tags), np.bool_)
        self._run(lookups.read, keys, 0, NO_BYTES, present)
        return present

    def room_for(self, keys: HashedKeys) -> tuple[int, int]:
        """The rows and the bytes of text that claiming these keys may add to the cache."""
        text = keys.text_bytes()
        if text > MAX_PART_BYTES and keys.spans[:, 1].max() > MAX_PART_BYTES:
            raise ValueError(f"a key for {self.what} is longer than {MAX_PART_BYTES:,} bytes")
        return len(keys.tags), text

    def claim(self, keys: HashedKeys, *, create: bool = False) -> np.ndarray:
        """Brings rows into the cache, where room was reserved, and gives their slots. They hold until a spill.

        An unknown key gets the slot -1, or with `create` an empty one.
        """
        if not self.directory.complete:
            self.loaded_directory()
        slots = np.empty(len(keys.tags), np.int64)
        self._run(lookups.claim, keys, create, slots)
        return slots

    def claim_in_pieces(
        self, keys: HashedKeys, *, create: bool = False
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Claims as many keys at a time as fit the cache. Yields which keys, and their slots."""
        for span, piece in self.pieces(keys):
            self._budget.reserve([(self, *self.room_for(piece))])
            yield span, self.claim(piece, create=create)

    def pieces(self, keys: HashedKeys) -> Iterator[tuple[slice, HashedKeys]]:
        """Cuts keys into pieces that fit the cache."""
        half, total, start = self._budget.limit // 2, len(keys.tags), 0
        most = min(max(1, half // self.cache.row_bytes), MAX_ROWS)
        while start < total:
            span = slice(start, min(start + most, total))
            piece = keys if most >= total and not start else keys.take(span)
            if piece.text_bytes() > half:
                fitting = np.searchsorted(np.cumsum(piece.spans[:, 1]), half, "right")
                span = slice(start, start + max(1, int(fitting)))
                piece = keys.take(span)
            yield span, piece
            start = span.stop

    def set_columns(self, columns: tuple[Column, ...]) -> None:
        """Adds state columns at the end, or with only the values left, drops all state."""
        before, after = (sum(map(segments.row_bytes, each)) for each in (self.row_format.columns, columns))
        if after > MAX_PART_BYTES:
            raise ValueError(f"a row of {self.what} and its state would exceed {MAX_PART_BYTES:,} bytes")
        if self._budget.touched() + (after - before) * self.cache.touched_rows > self._budget.limit:
            self.spill()
            self.cache.release()
        since = self.row_format.state_since if len(columns) > 1 else self._blobs.next_id
        disk = np.empty(DISK_SIZE, np.int64)
        self.cache.reshape(self.row_format._replace(columns=columns, state_since=since))
        self._describe(disk, self._disk[1])

    def spill(self) -> None:
        """Writes out the cache, and compacts what was written since the last commit."""
        if self.cache.words[USED]:
            self._flush()
            # Moving a committed row would free nothing before the next commit.
            self.compact(self._blobs.committed)

    def _flush(self) -> None:
        batch = self.cache.batch()
        kept = batch.usage != DELETED
        self._append(batch, None if kept.all() else np.flatnonzero(kept))
        self.cache.clear()

    def prepare_commit(self) -> None:
        """Gets ready for a commit."""
        if self.cache.words[USED]:
            self._flush()
        if self.directory.dirty.any():
            self.compact()
            self.merge_index(everything=False)

    def _append(
        self,
        batch: Batch | None,
        rows: np.ndarray | None = None,
        replacing: np.ndarray = NO_SEGMENTS,
        keep: int | None = None,
    ) -> None:
        """Writes segments, and a run that takes in the younger runs that are due."""
        directory, index = self.loaded_directory(), self.index
        live, disk, file = index.live_counts(directory), np.empty(DISK_SIZE, np.int64), self._disk[1]
        try:
            with self._blobs.writing() as writer:
                sizes = [] if batch is None else segments.write(writer, self.row_format, batch, rows)
                numbers = directory.free_numbers(len(sizes))
                sources, new = [], sum(sizes)
                if batch is not None and new:
                    entries = np.arange(new)
                    entries += np.repeat((numbers << directory.row_bits) - (np.cumsum(sizes) - sizes), sizes)
                    index_entries.call(batch.keys.tags if rows is None else batch.keys.tags[rows], entries)
                    entries.sort()
                    sources.append(iter([entries]))
                keep = index.runs_to_keep(live, new) if keep is None else keep
                sources += [
                    index.live_entries(self.view, directory, run)
                    for run in range(keep, len(live))
                    if live[run]
                ]
                count = new + int(live[keep:].sum())
                capacity, length = index.write_run(writer, sources, count)
                references = writer.references()
                run = (capacity, length, self._blobs.next_id - 1, count)
                index, freed = index.replaced(keep, references[len(sizes) :], run)
                added = directory.new_entries(
                    references[: len(sizes)], sizes, len(self.row_format.columns) - 1
                )
                dead = np.flatnonzero((directory.entries[:, LIVE] == 0) & (directory.entries[:, ID] > 0))
                removed = [*replacing.tolist(), *dead.tolist()]
                freed += directory.entries[removed, ID].tolist()
                file = self.view.environment.file()
            directory.replace(removed, numbers.tolist(), added)
            self.index = index
            self._blobs.release(freed)
        finally:
            self._describe(disk, file)

    def merge_index(self, *, everything: bool) -> None:
        live = self.index.live_counts(self.loaded_directory())
        keep = 0 if everything and len(live) > 1 else self.index.runs_to_keep(live, 0)
        if keep < len(live):
            self._append(None, keep=keep)

    def compact(self, first_id: int = 1) -> None:
        """Rewrites the emptiest of the segments from `first_id` on, if together they are too empty."""
        directory = self.loaded_directory()
        numbers = np.flatnonzero(directory.entries[:, ID] >= first_id)
        fullness = directory.fullness(numbers)
        if len(numbers) > CROWDED * fullness.sum() + SPARE_SEGMENTS:
            order = np.argsort(fullness, kind="stable")
            left = len(numbers) - np.cumsum(1 - fullness[order])
            count = np.searchsorted(-left, -(ROOMY * fullness.sum() + SPARE_SEGMENTS / 2)) + 1
            try:
                self.rewrite(numbers[order[:count]])
            except CorruptStoreError as error:  # saving the work in hand matters more than space
                warnings.warn(f"space is not being reclaimed, since {error}", RuntimeWarning, stacklevel=1)

    def rewrite(self, numbers: np.ndarray, *, interruptible: bool = False) -> None:
        """Moves the live rows of segments into new ones, in their order."""
        numbers = numbers[np.argsort(self.directory.entries[numbers, ID])]
        numbers = numbers[self.directory.entries[numbers, LIVE] > 0]  # each append drops the others
        for group in segments.grouped(self.directory.entries[numbers], self.row_format):
            parts = [
                self._segment(number, len(self.row_format.columns), verify=True) for number in numbers[group]
            ]
            self._append(segments.concatenate(parts), replacing=numbers[group])
            if interruptible:
                check_interrupt()
        if not len(numbers):
            self._append(None)

    def _segment(self, number: int, columns: int, *, verify: bool) -> Batch:
        entry = self.directory.entries[number]
        return segments.read(self.view, self.row_format, entry, self.what, columns=columns, verify=verify)

    def prune(self, doomed: Callable[[np.ndarray], np.ndarray]) -> int:
        """Deletes the rows whose usage `doomed` picks, and gives their number."""
        before, directory = len(self), self.loaded_directory()
        usage = self.cache.batch().usage
        self.cache.discarding(np.flatnonzero((usage != DELETED) & doomed(usage)))()
        for number in np.flatnonzero(directory.entries[:, LIVE]).tolist():
            rows = live_rows(directory.entries[number])[doomed(self._segment(number, 0, verify=False).usage)]
            if len(rows):
                directory.kill(number, rows)
                self.cache.words[TOTAL] -= len(rows)
        return before - len(self)
