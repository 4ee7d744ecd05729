"""Bytes read on demand. Nothing is mapped: a map counts as memory, and crashes if its file shrinks."""

import os
import stat
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Protocol

from storage.inputs.errors import FileError
from storage.inputs.limits import MIB
from storage.inputs.streams import Stream


class File:
    """An open file, as a `Blob` that threads may share. It stays readable when another is renamed over it."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FileError("this is not a regular file")
        self.stream = path.open("rb")
        self.close = weakref.finalize(self, self.stream.close)
        self.lock = threading.Lock()  # It guards the position of `stream`.
        self._state = self._current_state()
        self.size = self._state[0]

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def verify(self) -> None:
        if self.stream.closed:
            raise FileError("the checkpoint is closed")
        if self._current_state() != self._state:
            raise FileError("the file was overwritten after it was opened")

    def read_into(self, start: int, out: memoryview) -> None:
        _check_range(self, start, len(out))
        self.verify()
        while out and (count := self._read_some(start, out)):
            start, out = start + count, out[count:]
        self.verify()

    def _read_some(self, start: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):  # Unlike seeking, it is safe after a fork.
            return os.preadv(self.stream.fileno(), [out], start)
        with self.lock:
            self.stream.seek(start)
            return self.stream.readinto(out)

    def read(self, start: int, size: int) -> bytes:
        return bytes_of(Region(self, start, size), 0, size)


class Blob(Protocol):
    """The bytes behind one or more tensors."""

    size: int

    def verify(self) -> None:
        """Raises now what a later read would raise."""

    def read_into(self, start: int, out: memoryview) -> None: ...


def bytes_of(blob: Blob, start: int, size: int) -> bytes:
    out = bytearray(size)
    blob.read_into(start, memoryview(out))
    return bytes(out)


def _check_range(blob: Blob, start: int, size: int) -> None:
    if start < 0 or start + size > blob.size:
        raise FileError(
            f"the file is damaged or cut short: it has {blob.size:,} bytes, and declares {size:,} from byte {start:,}"
        )


class Region:
    """A range of a file or of another blob."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        _check_range(whole, start, size)
        self._whole, self.start, self.size = whole, start, size

    def verify(self) -> None:
        self._whole.verify()

    def read_into(self, start: int, out: memoryview) -> None:
        self._whole.read_into(self.start + start, out)


class Sequential:
    """A stream whose parts are asked for in order, so that it is unpacked once. Damage shows as it is met."""

    def __init__(self, stream: Stream, size: int = sys.maxsize) -> None:
        self.size, self._stream, self._position = size, stream, 0
        self._kept: IO[bytes] | None = None

    def verify(self) -> None:
        pass

    def keep_on_disk(self) -> None:
        """Allows what has not yet been read to be asked for in any order."""
        self._kept = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._kept.close)

    def read_into(self, start: int, out: memoryview) -> None:
        if self._kept is None:
            assert start == self._position
            out[:] = self._next(len(out))
            return
        self._kept.seek(self._position)
        while (missing := start + len(out) - self._position) > 0:
            self._kept.write(self._next(min(missing, MIB)))
        self._kept.seek(start)
        out[:] = self._kept.read(len(out))

    def _next(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        if len(data) < size:
            raise FileError(f"the file is cut short: it ends after {self._position:,} bytes")
        if self.size == sys.maxsize:  # This may be the end, where a compressed file has its checksum.
            self._stream.peek(1)
        return data
