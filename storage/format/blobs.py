"""Blobs: the immutable, numbered and checksummed LMDB values of which everything is made."""

import hashlib
import json
import reprlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from storage.errors import RESTORE, CorruptStoreError, StoreError
from storage.file.data_file import DataFile
from storage.file.pages import Meta
from storage.file.pins import Pin
from storage.format import layout
from storage.format.checksums import damaged_pages
from storage.format.layout import ALL_PAGES, ID, OFFSET, REFERENCE_WORDS, SEAL

MANIFEST, PREVIOUS = b"threadgrad.manifest", b"threadgrad.previous"
STAMP = struct.Struct("<qq")  # A blob's id and seal precede its payload.
_AHEAD = 16  # The disk reads so many blobs ahead of the one that is being checked.

Manifest = dict[str, Any]


def blob_key(blob: int) -> bytes:
    return b"\xff" + int(blob).to_bytes(8, "big")


def tag_key(name: str) -> bytes:
    """A name may be longer than LMDB allows a key to be."""
    return b"threadgrad.tag." + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32].encode()


def tags_of(manifest: Manifest) -> dict[str, dict[str, int]]:
    """For each name, the `commit` and `next_blob` of the manifest that it keeps."""
    return manifest.get("tags", {})


def _manifest_checksum(version: int, text: bytes) -> int:
    """From format 3 on it covers the format's number too."""
    return crc32(text, version if version >= 3 else 0)


def encode_manifest(manifest: Manifest) -> bytes:
    text = json.dumps({**manifest, "format": layout.FORMAT}, separators=(",", ":")).encode()
    return struct.pack("<II", layout.FORMAT, _manifest_checksum(layout.FORMAT, text)) + text


class View:
    """Reads blobs. The writer's own view needs no pin: a live blob never moves, and nobody else deletes one."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._pin: Pin | None = None
        self._commit: Manifest | None = None

    @classmethod
    def of_commit(cls, file: DataFile, tag: str | None = None) -> "View":
        """Keeps the newest commit readable, or a tagged one, for as long as the view lasts."""
        view = cls(file)

        # The writer looks for pins in a later transaction than the one that replaces a commit. So it finds this one.
        def pin(meta: Meta) -> tuple[Manifest, Pin]:
            manifest = view.commit() if tag is None else view._commit_at(tag)
            pin = file.pin(manifest["next_blob"], meta)
            if manifest["format"] < 3:
                file.keep_earlier_writers_out()
            return manifest, pin

        view._commit, view._pin = file.on_newest(pin)
        return view

    @classmethod
    def of_blobs(cls, file: DataFile, next_blob: int) -> "View":
        """For the writer. It keeps the blobs that are in use now readable, committed or not."""
        view = cls(file)
        view._pin = file.pin(next_blob, file.newest())
        return view

    def check(self) -> None:
        """Call this after reading through the map: it raises unless the pages were safe all along."""
        if self._pin is not None:
            self.file.check_open()

    def commit(self) -> Manifest:
        """The manifest of the pinned commit, or else of the newest."""
        if (manifest := self._commit or self.manifest()) is None:
            raise self.damaged("its manifest is missing")
        return manifest

    def _commit_at(self, tag: str) -> Manifest:
        if tag not in (tags := tags_of(newest := self.commit())):
            raise StoreError(
                f"the store {self.file.path} has no tag {tag!r}, only {reprlib.repr(sorted(tags))}"
            )
        return {**self.tagged(newest, tag), "tags": tags}

    def damaged(self, what: str) -> CorruptStoreError:
        self.check()
        return CorruptStoreError(f"the store {self.file.path} is damaged: {what}; {RESTORE}")

    def manifest(self, key: bytes = MANIFEST) -> Manifest | None:
        """What the newest transaction has under a key."""
        value = self.file.get(key)
        if value is None:
            return None
        version, checksum = struct.unpack_from("<II", value.ljust(8))
        text = value[8:]
        # A higher number with the checksum of a known format is a damaged one.
        if version > layout.FORMAT and checksum not in (_manifest_checksum(known, text) for known in (2, 3)):
            raise StoreError(
                f"the store {self.file.path} has format {version}, and this release reads up to "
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

    def read(self, blobs: Iterable[int], what: str, transaction: Any = None) -> bytearray:
        """The checked payloads of the blobs, joined. A writer's open `transaction` finds them sooner."""
        joined = bytearray()
        for blob in blobs:
            value = (self.file.get_lasting if transaction is None else transaction.get)(blob_key(blob))
            if value is None or len(value) < STAMP.size:
                raise self.damaged(f"blob {blob} of {what} is missing")
            stamped, seal = STAMP.unpack_from(value)
            payload = memoryview(value)[STAMP.size : STAMP.size + (seal >> 32)]
            if stamped != blob or seal != seal_of(payload):
                raise self.damaged(f"blob {blob} of {what} does not match its checksum")
            joined += payload
        return joined

    def offsets(self, blobs: Sequence[int], what: str) -> list[int]:
        starts = self.file.locate(list(map(blob_key, blobs)))
        if len(starts) < len(blobs):
            raise self.damaged(f"blob {blobs[len(starts)]} of {what} is missing")
        return [(start + STAMP.size) // 8 for start in starts]

    def payload(self, reference: np.ndarray, what: str, *, verify: bool = True) -> np.ndarray:
        """A blob's bytes, in the map. Corrects the reference's offset if a copying tool has moved it."""
        file = self.file.mapped()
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
            self.file.will_read(start, size)
            if seal_of(payload.data) != seal:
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
                self.file.will_read(start, size)
            yield self.payload(reference, what)


def full_bytes() -> int:
    """The size of a full segment. It fills the last page that a blob of `BLOCK_BYTES` begins."""
    return layout.BLOCK_BYTES + max(layout.BLOCK_BYTES // layout.BLOB_PAGES - layout.BYTES_BEFORE_PAYLOAD, 0)


def seal_of(payload: memoryview) -> int:
    return len(payload) << 32 | crc32(payload)
