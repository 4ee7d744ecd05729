"""Writes blobs, and deletes each when no commit, tag or reader needs it any longer."""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from storage.errors import StoreError
from storage.file.environment import Environment
from storage.format import layout
from storage.format.blobs import (
    MANIFEST,
    PREVIOUS,
    STAMP,
    Manifest,
    View,
    blob_key,
    encode_manifest,
    seal_of,
    tags_of,
)
from storage.format.layout import OFFSET

TRANSACTION_BYTES = 32 << 20  # LMDB holds a transaction's pages in memory.
_RETIRED = b"threadgrad.retired."

# For an id, the sorted blobs that went out of use while it was the next one.
Retired = dict[int, list[int]]


def _retired_key(until: int) -> bytes:
    return _RETIRED + until.to_bytes(8, "big")


class Blobs:
    """The writer's account of blobs: which ids are taken, and when one that is out of use may go.

    Ids from `committed` on were written since the last commit. Such a blob is `trash` once it is released, and an
    older one is `replaced` until the next commit. Then it is retired: a pin with an id that is higher than the blob's,
    and no higher than the next one at that moment, keeps it. A tag is such a pin, and so is a shard's previous commit.
    """

    def __init__(self, view: View, manifest: Manifest, environment: Environment | None) -> None:
        self.view, self._environment = view, environment
        self.next_id: int = manifest["next_blob"]
        self._first_own = self.next_id
        self.trash: list[int] = list(manifest["orphans"])
        self.bytes_written = 0
        self._retired: Retired | None = None  # It is read before the first write.
        self.committed_as(manifest)

    def committed_as(self, manifest: Manifest, retired: Retired | None = None) -> None:
        """Takes note of a commit, with what `retire` gave for it."""
        self.committed: int = manifest["next_blob"]
        # An earlier release lists what only a shard's previous commit needs.
        self.replaced: list[int] = list(manifest.get("retained", ()))
        self.keep_for(manifest)
        self._note(retired or {})

    def keep_for(self, manifest: Manifest) -> None:
        tagged = (tag["next_blob"] for tag in tags_of(manifest).values())
        self._lasting_pins = {0, manifest.get("previous", 0), *tagged}

    def stored(self) -> list[int]:
        """The ids of all blobs in the file."""
        self.view.file.check_pages(values=False)
        return self._stored_from(0)

    def _stored_from(self, first: int) -> list[int]:
        return [int.from_bytes(key[1:]) for key in self.view.file.keys(blob_key(first))]

    def release(self, blobs: Iterable[int]) -> None:
        for blob in map(int, blobs):
            (self.trash if blob >= self.committed else self.replaced).append(blob)

    @contextmanager
    def undone_unless_committed(self) -> Iterator[None]:
        """For a block whose tables are dropped at its end: what it has written goes, and what it has released stays."""
        first, committed, replaced = self.next_id, self.committed, list(self.replaced)
        try:
            yield
        finally:
            if self.committed == committed:
                self.trash += range(first, self.next_id)
                self.replaced = replaced

    def retired(self) -> Retired:
        if self._retired is None:
            self._retired = self._read_retired()
        return self._retired

    def _read_retired(self) -> Retired:
        """It also takes up what a writer left behind that was killed, or discarded its changes."""
        assert self._environment is not None
        file, retired = self.view.file, Retired()
        # LMDB trusts its pages, so a damaged one could make it overwrite rows.
        file.check_pages(values=False)
        keys, left = file.keys(_RETIRED, _RETIRED + b"\xff"), self._stored_from(self.committed)
        file.check_before_deleting([MANIFEST, PREVIOUS, *keys, *map(blob_key, left)])
        for key in keys:
            with suppress(StoreError):  # Damage to such a list costs only the space of its blobs.
                if (listed := self.view.manifest(key)) and key == _retired_key(listed["until"]):
                    retired[listed["until"]] = listed["blobs"]
        self.trash += left
        self.next_id = max(self.next_id, *self._environment.pinned_ids(), max(retired, default=0) + 1)
        return retired

    def retire(self, blobs: Iterable[int]) -> Retired:
        """For a commit, which takes its `next_blob` afterwards and must `list_retired`."""
        until, self.next_id = self.next_id, self.next_id + 1
        return {until: sorted({*blobs, *self.retired().get(until, ())})}

    def retire_all_but(self, used: set[int]) -> Retired:
        """As `retire`, for a commit that returns to an earlier one."""
        listed = self.retired()
        changed = {
            until: [blob for blob in blobs if blob not in used]
            for until, blobs in listed.items()
            if not used.isdisjoint(blobs)
        }
        return changed | self.retire(set(self.stored()).difference(used, *listed.values()))

    def list_retired(self, transaction: Any, changed: Retired) -> None:
        for until, blobs in changed.items():
            if blobs:
                transaction.put(_retired_key(until), encode_manifest({"until": until, "blobs": blobs}))
            else:
                transaction.delete(_retired_key(until))

    def _note(self, changed: Retired) -> None:
        for until, blobs in changed.items():
            if blobs:
                self.retired()[until] = blobs
            else:
                self.retired().pop(until, None)

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Writes blobs in bounded transactions. If the block fails, they are given up."""
        self.retired()
        writer = Writer(self)
        try:
            with writer.stack:
                yield writer
        except BaseException:
            self.trash += [blob for blob, _ in writer.written]
            raise

    @contextmanager
    def transaction(self, size: int) -> Iterator[Any]:
        """A write transaction that first deletes what is no longer needed."""
        assert self._environment is not None
        retired, trash = self.retired(), list(self.trash)
        changed = {self.next_id: sorted({*trash, *retired.get(self.next_id, ())})} if trash else {}
        pins, unused = sorted(self._lasting_pins | self._environment.pinned_ids()), list[int]()
        for until, blobs in (retired | changed).items():
            if blobs[-1] >= (pin := pins[bisect.bisect_right(pins, until) - 1]):
                kept = bisect.bisect_left(blobs, pin)
                changed[until] = blobs[:kept]
                unused += blobs[kept:]
        self.view.file.check_before_deleting([blob_key(blob) for blob in unused if blob < self._first_own])
        with self._environment.writing(size + 64 * (len(unused) + len(trash))) as transaction:
            for blob in unused:
                transaction.delete(blob_key(blob))
            self.list_retired(transaction, changed)
            yield transaction
        del self.trash[: len(trash)]
        self._note(changed)


class Writer:
    """Fill what `buffer` returns, then `add` it."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self.stack = ExitStack()
        self.written: list[tuple[int, int]] = []
        self._transaction: Any = None
        self._room = 0
        self._scratch = np.empty(0, np.uint8)
        self._size = self._stored = 0

    @property
    def next_id(self) -> int:
        return self._blobs.next_id

    def buffer(self, size: int) -> np.ndarray:
        # At least half a page makes LMDB give the value pages of its own, and so an aligned address.
        # Nearly full blobs all take the same room, so that any of them fits where another was.
        block = layout.BLOCK_BYTES
        padded = block if block - block // 8 < size < block else size
        self._size = size
        self._stored = STAMP.size + max(padded, self._blobs.view.file.page_size // 2)
        if self._stored > len(self._scratch):
            self._scratch = np.empty(self._stored, np.uint8)
        self._scratch[STAMP.size + size : self._stored] = 0
        return self._scratch[STAMP.size : STAMP.size + size]

    def add(self) -> int:
        transaction = self.transaction(self._stored)
        blob, seal = self._blobs.next_id, seal_of(self._scratch[STAMP.size : STAMP.size + self._size].data)
        self._blobs.next_id += 1
        self.written.append((blob, seal))
        STAMP.pack_into(self._scratch.data, 0, blob, seal)
        transaction.put(blob_key(blob), self._scratch[: self._stored].data)
        self._blobs.bytes_written += self._stored
        return blob

    def add_bytes(self, data: bytes | bytearray | np.ndarray) -> list[int]:
        """Writes any amount, in blobs of the usual size."""
        source, blobs = np.frombuffer(data, np.uint8), []
        for start in range(0, len(source), layout.BLOCK_BYTES):
            piece = source[start : start + layout.BLOCK_BYTES]
            self.buffer(len(piece))[:] = piece
            blobs.append(self.add())
        return blobs

    def transaction(self, size: int) -> Any:
        """The open transaction, or a new one if `size` more bytes would make it too large."""
        size += self._blobs.view.file.page_size
        if size > self._room:
            self.flush()
            self._room = max(size, TRANSACTION_BYTES)
            self._transaction = self.stack.enter_context(self._blobs.transaction(self._room))
        self._room -= size
        return self._transaction

    def flush(self) -> None:
        self._transaction, self._room = None, 0
        self.stack.close()

    def keep(self, count: int) -> None:
        """The first `count` blobs are in use, so a later failure must not give them up."""
        del self.written[:count]

    def references(self) -> np.ndarray:
        """Makes the blobs durable, which settles their places, and gives a row for each."""
        self.flush()
        references = np.array([(blob, 0, seal) for blob, seal in self.written], np.int64).reshape(-1, 3)
        references[:, OFFSET] = self._blobs.view.offsets([blob for blob, _ in self.written], "a new segment")
        return references
