"""Reads the members of a zip archive on demand, with their checksums."""

import struct
import zipfile
from typing import IO

from zlib_ng.zlib_ng import crc32

from storage.inputs import limits
from storage.inputs.errors import FileError, parsing
from storage.inputs.files import Blob, File, Region, Sequential, bytes_of
from storage.inputs.streams import Stream

_SIGNATURE = b"PK\x03\x04"
# It reads the signature, and the lengths of the name and the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PIECE = limits.MIB


class _Stored(Region):
    """A member as PyTorch and NumPy write it, without compression, read in place."""

    def __init__(self, file: File, info: zipfile.ZipInfo, streamed: bool) -> None:
        signature, *lengths = _LOCAL_HEADER.unpack(file.read(info.header_offset, _LOCAL_HEADER.size))
        if signature != _SIGNATURE or info.compress_size != info.file_size:
            raise FileError(f"the zip archive is damaged at {info.filename!r}")
        super().__init__(file, info.header_offset + _LOCAL_HEADER.size + sum(lengths), info.file_size)
        self._info, self._streamed, self._summed, self._checksum = info, streamed, 0, 0
        self._verified = info.CRC == 0  # PyTorch writes 0 when it is told to skip checksums.

    def verify(self) -> None:
        super().verify()
        if not self._streamed:
            self._check_all()

    def read_into(self, start: int, out: memoryview) -> None:
        super().read_into(start, out)
        if self._streamed and start != self._summed:
            self._check_all()
        elif self._streamed and not self._verified:
            self._summed, self._checksum = start + len(out), crc32(out, self._checksum)
            if self._summed == self.size:
                self._compare(self._checksum)

    def _check_all(self) -> None:
        if self._verified:
            return
        checksum, buffer = 0, memoryview(bytearray(min(self.size, _PIECE)))
        for start in range(0, self.size, _PIECE):
            piece = buffer[: self.size - start]
            super().read_into(start, piece)
            checksum = crc32(piece, checksum)
        self._compare(checksum)

    def _compare(self, checksum: int) -> None:
        if checksum != self._info.CRC:
            raise FileError(f"the file is damaged: {self._info.filename!r} fails its checksum")
        self._verified = True


class Archive:
    """With `streamed`, a member is read once and in order, so it may have any size. Damage shows at its end."""

    def __init__(self, file: File, *, streamed: bool = False) -> None:
        self.file, self._streamed = file, streamed
        with parsing("the zip archive"):
            self._zip = zipfile.ZipFile(file.stream)
        self.members = {info.filename: info for info in self._zip.infolist()}
        self._blobs: dict[str, Blob] = {}
        self._unpacking: tuple[zipfile.ZipInfo, IO[bytes]] | None = None
        unpacked = sum(info.file_size for info in self.members.values())
        allowed = limits.COMPRESSION_RATIO * file.size + limits.EXPANSION_BYTES
        if unpacked > allowed and not streamed:
            raise FileError(
                f"the zip archive declares {unpacked:,} bytes; the limit for its size is {allowed:,}"
            )

    def stream(self, name: str) -> Stream:
        with parsing(f"the member {name!r}"):
            return Stream(self._zip.open(name).read)

    def blob(self, name: str) -> Blob:
        if name not in self.members:
            raise FileError(f"the zip archive has no member {name!r}")
        if self._streamed and self.members[name].compress_type:
            return Sequential(self.stream(name), self.members[name].file_size)
        if name not in self._blobs:
            info = self.members[name]
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise FileError(f"{name!r} is encrypted, or compressed with something other than deflate")
            self._blobs[name] = (
                _Deflated(self, info) if info.compress_type else _Stored(self.file, info, self._streamed)
            )
        return self._blobs[name]

    def read(self, name: str) -> bytes:
        blob = self.blob(name)
        if blob.size > limits.DESCRIPTION_BYTES:
            raise FileError(
                f"{name!r} declares {blob.size:,} bytes; the limit is {limits.DESCRIPTION_BYTES:,}"
            )
        blob.verify()
        return bytes_of(blob, 0, blob.size)

    def unpack_into(self, info: zipfile.ZipInfo, start: int, out: memoryview) -> None:
        """Keeps the last member open, so that reading one from front to back unpacks it once."""
        self.file.verify()
        with self.file.lock, parsing(f"the member {info.filename!r}"):
            # A stream whose read has failed must not be used again.
            last, self._unpacking = self._unpacking, None
            stream = last[1] if last and last[0] is info else self._zip.open(info)
            stream.seek(start)
            for at in range(0, len(out), _PIECE):
                piece = out[at : at + _PIECE]
                data = stream.read(len(piece))
                if len(data) < len(piece):
                    raise EOFError("it ends too early")
                piece[:] = data
            self._unpacking = info, stream


class _Deflated:
    """A member of a TorchScript archive, a compressed .npz, or a file that was packed again."""

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        self.size, self._archive, self._info = info.file_size, archive, info
        self._verified = info.file_size == 0

    def verify(self) -> None:
        self._archive.file.verify()
        if not self._verified:
            # zipfile compares the checksum when it reaches the end.
            self.read_into(self.size - 1, memoryview(bytearray(1)))
            self._verified = True

    def read_into(self, start: int, out: memoryview) -> None:
        self._archive.unpack_into(self._info, start, out)
