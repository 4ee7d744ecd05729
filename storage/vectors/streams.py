"""Bytes in and out: streams, text encodings, lines, and files that appear whole or not at all."""

import bz2
import codecs
import errno
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from storage.file.drafts import drafting
from storage.vectors.formats import CHUNK_BYTES, MAX_LINE_BYTES, MalformedError

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


class Stream:
    """Reads forwards only, so that pipes work, and can look ahead by any amount."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._ahead = b""

    def peek(self, size: int) -> bytes:
        while len(self._ahead) < size and (more := self._more(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes, or fewer at the end."""
        data = self.peek(size)
        self._ahead = self._ahead[size:]
        return data

    def _more(self, size: int) -> bytes:
        try:
            return self._read(size)
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # The disk failed; gzip and bz2 set no number.
                raise
            raise MalformedError(f"the file is damaged or cut short ({error})") from error


def as_utf8(stream: Stream, encoding: str | None) -> Stream:
    """Recodes text, drops a byte-order mark, and turns old Mac line ends into newlines."""
    if encoding is None and stream.peek(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    if encoding is not None:
        source = stream
        pieces = codecs.iterdecode(iter(lambda: source.read(CHUNK_BYTES), b""), encoding)

        def recode(size: int) -> bytes:
            try:
                return next(pieces, "").encode()
            except UnicodeError as error:
                raise MalformedError(f"the text is damaged, or its `encoding` is another ({error})") from None

        stream = Stream(recode)
    if stream.peek(3) == codecs.BOM_UTF8:
        stream.read(3)
    head = stream.peek(MAX_LINE_BYTES)
    if b"\n" not in head and b"\r" in head:
        return Stream(lambda size: stream.read(size).replace(b"\r", b"\n"))
    return stream


def whole_lines(stream: Stream) -> Iterator[tuple[bytes, int]]:
    """Yields (data, end), where `data[:end]` is some lines and ends with a newline."""
    rest = b""
    while chunk := stream.read(CHUNK_BYTES):
        data = rest + chunk
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise MalformedError(f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        end = data.rfind(b"\n") + 1
        rest = data[end:]
        if end:
            yield data, end
    if rest:
        yield rest + b"\n", len(rest) + 1


@contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A binary file, compressed as its suffix says, that takes the place of `path` at a clean exit."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write to {path}: it is not a regular file")
    with drafting(target) as draft, open(draft, "xb") as file, ExitStack() as stack:
        yield _compressing(file, path, stack)


COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")


def _compressing(file: IO[bytes], path: Path, stack: ExitStack) -> Any:
    match path.suffix.lower():
        case ".gz":
            return stack.enter_context(gzip.GzipFile(path.stem, "wb", 6, file))
        case ".bz2":
            return stack.enter_context(bz2.open(file, "wb"))
        case ".xz":
            return stack.enter_context(lzma.open(file, "wb", preset=1))
        case ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            return stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
    return file
