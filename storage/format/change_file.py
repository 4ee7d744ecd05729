"""A file of changes: a signature, and then records in checksummed frames. docs/storage-format.md lists them."""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from storage.errors import CorruptStoreError, StoreError
from storage.format import codec
from storage.format.types import Record

SIGNATURE = b"\x89threadgrad changes\r\n"
FORMAT = 2  # Format 1 lacks one kind of record.

_NUMBER = struct.Struct("<I")
# It has a record's size and checksum. A running checksum of all frames follows.
_FRAME = struct.Struct("<QI")


def write(file: BinaryIO, records: Iterable[Record]) -> None:
    file.write(SIGNATURE + _NUMBER.pack(FORMAT))
    running = 0

    def write_frame(data: bytes | bytearray) -> int:
        frame = _FRAME.pack(len(data), crc32(data))
        file.writelines([frame, _NUMBER.pack(checksum := crc32(frame, running)), data])
        return checksum

    for record in records:
        running = write_frame(codec.encode(record))
    write_frame(b"")


def damaged(path: Path, what: str) -> CorruptStoreError:
    return CorruptStoreError(f"the file of changes {path} is damaged: {what}; copy or export it again")


def read(file: BinaryIO, path: Path) -> Iterator[bytearray]:
    """Each encoded record once it has passed its checks. Only the end shows that the file is whole."""

    def take(size: int) -> bytearray:
        fits = not file.seekable() or size <= os.fstat(file.fileno()).st_size
        if not fits or len(data := file.read(size)) < size:
            raise damaged(path, "it is cut short")
        return bytearray(data)

    if file.read(len(SIGNATURE)) != SIGNATURE:
        raise StoreError(f"{path} is not a file that export_changes wrote, or it was changed since")
    if not 1 <= (version := _NUMBER.unpack(take(_NUMBER.size))[0]) <= FORMAT:
        raise StoreError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}; upgrade threadgrad"
        )
    running = 0
    while True:
        running = crc32(frame := take(_FRAME.size), running)
        size, checksum = _FRAME.unpack(frame)
        if take(_NUMBER.size) != _NUMBER.pack(running) or crc32(data := take(size)) != checksum:
            raise damaged(path, "it does not match its checksums")
        if not size:
            break
        yield data
    if file.read(1):
        raise damaged(path, "there is more after its end")
