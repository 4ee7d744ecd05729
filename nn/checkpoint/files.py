"""Bytes read on demand. Nothing is mapped: a map counts as memory, and crashes if its file shrinks."""

import os
import stat
import threading
import weakref
from pathlib import Path
from typing import Protocol

from nn.checkpoint.errors import CheckpointError


class File:
    """An open file that threads may share. It stays readable when another is renamed over it."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError("this is not a regular file")
        self.stream = path.open("rb")
        self.close = weakref.finalize(self, self.stream.close)
        self.lock = threading.Lock()  # It guards the position of `stream`.
        self._state = self._current_state()
        self.size = self._state[0]

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self.stream.closed:
            raise CheckpointError("the checkpoint is closed")
        if self._current_state() != self._state:
            raise CheckpointError("the file was overwritten after it was opened")

    def check_range(self, start: int, size: int) -> None:
        if start < 0 or start + size > self.size:
            raise CheckpointError(
                f"the file is damaged or cut short: it has {self.size:,} bytes, "
                f"and declares {size:,} from byte {start:,}"
            )

    def read_into(self, start: int, out: memoryview) -> None:
        self.check_range(start, len(out))
        self.check_unchanged()
        while out and (count := self._read_some(start, out)):
            start, out = start + count, out[count:]
        self.check_unchanged()

    def _read_some(self, start: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):  # Unlike seeking, it is safe after a fork.
            return os.preadv(self.stream.fileno(), [out], start)
        with self.lock:
            self.stream.seek(start)
            return self.stream.readinto(out)

    def read(self, start: int, size: int) -> bytes:
        self.check_range(start, size)
        out = bytearray(size)
        self.read_into(start, memoryview(out))
        return bytes(out)


class Blob(Protocol):
    """The bytes behind one or more tensors."""

    size: int

    def verify(self) -> None:
        """Raises now what a later read would raise."""

    def read_into(self, start: int, out: memoryview) -> None: ...


class Region:
    """A range of a file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        file.check_range(start, size)
        self.file, self.start, self.size = file, start, size

    def verify(self) -> None:
        self.file.check_unchanged()

    def read_into(self, start: int, out: memoryview) -> None:
        self.file.read_into(self.start + start, out)
