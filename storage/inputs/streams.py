"""Bytes that are read once, from front to back."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable

from storage.inputs.errors import FileError

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


class Stream(io.BufferedIOBase):
    """Reads forwards only, so that pipes work, and can look ahead by any amount."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._ahead = b""

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        while len(self._ahead) < size and (more := self._more(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def read(self, size: int | None = -1) -> bytes:
        """Exactly `size` bytes, or fewer at the end."""
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(1 << 20), b""))
        data = self.peek(size)
        self._ahead = self._ahead[size:]
        return data

    read1 = read  # `io.TextIOWrapper` calls it by this name.

    def _more(self, size: int) -> bytes:
        try:
            return self._read(size)
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # The disk failed; gzip and bz2 set no number.
                raise
            raise FileError(f"the file is damaged or cut short ({error})") from error
