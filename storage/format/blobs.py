"""Blobs: the immutable, numbered and checksummed LMDB values of which everything is made."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from storage.errors import RESTORE, CorruptStoreError, StoreError
from storage.file.environment import Environment, Listener
from storage.format import layout
from storage.format.checksums import damaged_pages
from storage.format.layout import ALL_PAGES, ID, OFFSET, REFERENCE_WORDS, SEAL

MANIFEST, PREVIOUS = b"threadgrad.manifest", b"threadgrad.previous"
STAMP = struct.Struct("<qq")  # A blob's id and seal precede its payload.
TRANSACTION_BYTES = 32 << 20  # LMDB holds a transaction's pages in memory.
_AHEAD = 16  # The disk reads so many blobs ahead of the one that is being checked.

Manifest = dict[str, Any]


def _key(blob: int) -> bytes:
    return b"\xff" + int(blob).to_bytes(8, "big")


def tag_key(name: str) -> bytes:
    """A name may be longer than LMDB allows a key to be."""
    return b"threadgrad.tag." + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32].encode()


def tags_of(manifest: Manifest) -> dict[str, dict[str, int]]:
    """For each name, the `commit` and `next_blob` of the manifest that it keeps."""
    return manifest.get("tags", {})


def first_untagged(manifest: Manifest) -> int:
    """No tag needs a blob from this id on."""
    return max((tag["next_blob"] for tag in tags_of(manifest).values()), default=0)


def _manifest_checksum(version: int, text: bytes) -> int:
    """From format 3 on it covers the format's number too."""
    return crc32(text, version if version >= 3 else 0)


def encode_manifest(manifest: Manifest) -> bytes:
    text = json.dumps({**manifest, "format": layout.FORMAT}, separators=(",", ":")).encode()
    return struct.pack("<II", layout.FORMAT, _manifest_checksum(layout.FORMAT, text)) + text


class View:
    """Reads blobs. A pinned view sees the file as it was when the view was made.

    The writer's own view needs no pin: a live blob never moves, and nobody else deletes one. `on_loss` leads to a
    function that is called before the pin is taken away. With a `tag`, it stands for that commit and not the newest.
    """

    def __init__(
        self,
        environment: Environment,
        *,
        pinned: bool,
        on_loss: Listener = lambda: None,
        tag: str | None = None,
    ) -> None:
        self.environment, self.tag = environment, tag
        self._pin: int | None = None
        if pinned:
            self._pin = environment.pin(on_loss)

    def __del__(self) -> None:
        if self._pin is not None:
            self.environment.unpin(self._pin)

    def check(self) -> None:
        """Call this after reading through the map: it raises unless the pages were safe all along."""
        if self._pin is not None:
            self.environment.check_pin(self._pin)

    def damaged(self, what: str) -> CorruptStoreError:
        self.check()
        return CorruptStoreError(f"the store {self.environment.path} is damaged: {what}; {RESTORE}")

    def manifest(self, key: bytes = MANIFEST) -> Manifest | None:
        value = self.environment.get(key, self._pin)
        if value is None:
            return None
        version, checksum = struct.unpack_from("<II", value.ljust(8))
        text = value[8:]
        # A higher number with the checksum of a known format is a damaged one.
        if version > layout.FORMAT and checksum not in (_manifest_checksum(known, text) for known in (2, 3)):
            raise StoreError(
                f"the store {self.environment.path} has format {version}, and this release reads up to "
                f"format {layout.FORMAT}; upgrade threadgrad"
            )
        if version > layout.FORMAT or checksum != _manifest_checksum(version, text):
            raise self.damaged("its manifest does not match its checksum")
        return {"format": version, **json.loads(text)}

    def tagged(self, newest: Manifest, name: str) -> Manifest:
        """The manifest that a tag of the newest one keeps."""
        manifest, tag = self.manifest(tag_key(name)), tags_of(newest)[name]
        if manifest is None or any(manifest[field] != value for field, value in tag.items()):
            raise self.damaged(f"the manifest of the tag {name!r} is missing")
        return manifest

    def read(self, blobs: Iterable[int], what: str) -> bytearray:
        """The checked payloads of the blobs, joined."""
        joined = bytearray()
        for blob in blobs:
            value = self.environment.get(_key(blob), self._pin)
            if value is None or len(value) < STAMP.size:
                raise self.damaged(f"blob {blob} of {what} is missing")
            stamped, seal = STAMP.unpack_from(value)
            payload = memoryview(value)[STAMP.size : STAMP.size + (seal >> 32)]
            if stamped != blob or seal != _seal(payload):
                raise self.damaged(f"blob {blob} of {what} does not match its checksum")
            joined += payload
        return joined

    def offsets(self, blobs: Sequence[int], what: str) -> list[int]:
        starts = self.environment.locate(list(map(_key, blobs)), self._pin)
        if len(starts) < len(blobs):
            raise self.damaged(f"blob {blobs[len(starts)]} of {what} is missing")
        return [(start + STAMP.size) // 8 for start in starts]

    def payload(self, reference: np.ndarray, what: str, *, verify: bool = True) -> np.ndarray:
        """A blob's bytes, in the map. Corrects the reference's offset if a copying tool has moved it."""
        file = self.environment.file()
        blob, seal = int(reference[ID]), int(reference[SEAL])
        size = seal >> 32

        def is_at(start: int) -> bool:
            inside = STAMP.size <= start <= len(file) - size
            return inside and STAMP.unpack_from(file.data, start - STAMP.size) == (blob, seal)

        start = 8 * int(reference[OFFSET])
        if not is_at(start):
            start = 8 * self.offsets([blob], what)[0]
            if not is_at(start):
                raise self.damaged(f"blob {blob} of {what} has a wrong stamp")
            reference[OFFSET] = start // 8
        payload = file[start : start + size]
        if verify:
            self.environment.will_read(start, size)
            if _seal(payload.data) != seal:
                raise self.damaged(f"blob {blob} of {what} does not match its checksum")
        return payload

    def check_whole(self, blobs: np.ndarray, numbers: np.ndarray, checked: int, what: str) -> None:
        """Checks some rows of a matrix of references, and notes that in their column `checked`."""
        numbers = numbers[blobs[numbers, checked] != ALL_PAGES]
        references = blobs[numbers, :REFERENCE_WORDS]
        for number, reference, _ in zip(numbers, references, self.payloads(references, what), strict=True):
            blobs[number, :REFERENCE_WORDS], blobs[number, checked] = reference, ALL_PAGES

    def check_page(
        self, reference: np.ndarray, page: int, size: int, checksums: np.ndarray | None, what: str
    ) -> None:
        """Raises if a kernel was right to reject a page. Without `checksums`, they follow the first `size` bytes."""
        payload = self.payload(reference, what, verify=False)
        checksums = payload[size:] if checksums is None else checksums
        if damaged_pages(int(reference[ID]), payload[:size], checksums)[page]:
            raise self.damaged(f"page {page} of blob {reference[ID]} of {what} does not match its checksum")

    def payloads(self, references: np.ndarray, what: str) -> Iterator[np.ndarray]:
        """Each `payload`, checked, while the disk reads the following ones."""
        extents = np.stack([8 * references[:, OFFSET], references[:, SEAL] >> 32], axis=1).tolist()
        for number, reference in enumerate(references):
            for start, size in extents[number + _AHEAD if number else 1 : number + _AHEAD + 1]:
                self.environment.will_read(start, size)
            yield self.payload(reference, what)


def full_bytes() -> int:
    """The size of a full segment. It fills the last page that a blob of `BLOCK_BYTES` begins."""
    return layout.BLOCK_BYTES + max(layout.BLOCK_BYTES // layout.BLOB_PAGES - layout.BYTES_BEFORE_PAYLOAD, 0)


def _seal(payload: memoryview) -> int:
    return len(payload) << 32 | crc32(payload)


class Blobs:
    """The writer's account of blobs: which ids are taken, and when one that is out of use may go.

    Ids from `committed` on were written since the last commit. Such a blob can be deleted at any time.
    An older one is `retired`, and stays until no manifest names it.
    """

    def __init__(self, view: View, manifest: Manifest) -> None:
        self.view = view
        self.next_id: int = manifest["next_blob"]
        self.committed = self._first_own = self.next_id
        self.retired: list[int] = []
        self.trash: list[int] = list(manifest["orphans"])
        self.bytes_written = 0
        self._sweep = True  # A writer that was killed, or discarded its changes, may have left blobs behind.

    def stored(self) -> list[int]:
        """The ids of all blobs in the file."""
        environment = self.view.environment
        environment.check_before_writing()
        return [int.from_bytes(key[1:]) for key in environment.keys(_key(0))]

    def release(self, blobs: Iterable[int]) -> None:
        for blob in map(int, blobs):
            (self.trash if blob >= self.committed else self.retired).append(blob)

    @contextmanager
    def undone_unless_committed(self) -> Iterator[None]:
        """For a block whose tables are dropped at its end: what it has written goes, and what it has released stays."""
        first, committed, retired = self.next_id, self.committed, list(self.retired)
        try:
            yield
        finally:
            if self.committed == committed:
                self.trash += range(first, self.next_id)
                self.retired = retired

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Writes blobs in bounded transactions. If the block fails, they are given up."""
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
        environment = self.view.environment
        if self._sweep:
            environment.check_before_writing()
            environment.check_before_deleting([MANIFEST, PREVIOUS, *environment.keys(_key(self.committed))])
        trash = list(self.trash)
        with environment.writing(size + 64 * len(trash)) as transaction:
            self.delete(transaction, trash)
            if self._sweep:
                delete_from(transaction, self.committed)
            yield transaction
        del self.trash[: len(trash)]
        self._sweep = False

    def delete(self, transaction: Any, blobs: list[int]) -> None:
        self.view.environment.check_before_deleting([_key(blob) for blob in blobs if blob < self._first_own])
        for blob in blobs:
            transaction.delete(_key(blob))


def delete_from(transaction: Any, first: int) -> None:
    cursor = transaction.cursor()
    while cursor.set_range(_key(first)):
        cursor.delete()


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
        self._stored = STAMP.size + max(padded, self._blobs.view.environment.page_size // 2)
        if self._stored > len(self._scratch):
            self._scratch = np.empty(self._stored, np.uint8)
        self._scratch[STAMP.size + size : self._stored] = 0
        return self._scratch[STAMP.size : STAMP.size + size]

    def add(self) -> int:
        transaction = self.transaction(self._stored)
        blob, seal = self._blobs.next_id, _seal(self._scratch[STAMP.size : STAMP.size + self._size].data)
        self._blobs.next_id += 1
        self.written.append((blob, seal))
        STAMP.pack_into(self._scratch.data, 0, blob, seal)
        transaction.put(_key(blob), self._scratch[: self._stored].data)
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
        size += self._blobs.view.environment.page_size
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
        references = np.zeros((len(self.written), 3), np.int64)
        references[:, [ID, SEAL]] = np.array(self.written, np.int64).reshape(-1, 2)
        references[:, OFFSET] = self._blobs.view.offsets([blob for blob, _ in self.written], "a new segment")
        return references
