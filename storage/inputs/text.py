"""Bytes as text, and text as numbered lines. The encoding is the byte-order mark's, the caller's, or UTF-8."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from storage.inputs import limits, magic
from storage.inputs.errors import FileError, OtherFormatError, printable
from storage.inputs.streams import Stream
from storage.inputs.unpacking import Input

BLOCK_BYTES = 2 * limits.MIB
BLANKS = " \t\r\v\f\x1a"  # DOS ends a file with Ctrl-Z.
CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


@contextmanager
def open_text(
    path: str | os.PathLike[str], encoding: str | None = None, *, max_unpacked: int | None = None
) -> Iterator[TextIO]:
    """Opens a text file for a `with` block, as a stream. Every kind of line end reads as a newline.

    It may be compressed with gzip, bzip2, xz or Zstandard, and be the one file of a zip or tar archive. A file
    that is damaged, is not text, or is in another encoding raises `ValueError`. Any `ValueError` out of the
    block gets the file's name.

    Args:
        encoding: Of a file without a byte-order mark. The default is UTF-8.
        max_unpacked: The most bytes that a compressed file may unpack to. They are then held in memory.
    """
    check_encoding(encoding)
    with naming(path), ExitStack() as stack:
        source = Input(Path(path), stack)
        stream: Any = source.unpacked()
        encoding = _encoding_of(stream, encoding)
        if max_unpacked is not None and source.is_packed:
            packed, stream = stream, io.BytesIO()
            while stream.write(packed.read(BLOCK_BYTES)):
                if stream.tell() > max_unpacked:
                    raise FileError(
                        f"it unpacks to over the limit of {max_unpacked:,} bytes; unpack it first"
                    )
            stream.seek(0)
        yield io.TextIOWrapper(stream, encoding)


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the file's name before an error, and says what to do about one from a decoder."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].rpartition(b"\n")[2][-30:].decode("utf-8", "ignore")
            message = (
                f"the byte {error.object[error.start]:#04x} after {before!r} is not {error.encoding} text; "
                "give the file's `encoding`, such as cp1252 or gb18030, or save it as UTF-8"
            )
        raise ValueError(f"{printable(os.fspath(path))}: {message}") from error.__cause__


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except LookupError:
        raise ValueError(f"the encoding {encoding!r} is unknown") from None


def _encoding_of(stream: Stream, encoding: str | None) -> str:
    head = stream.peek(magic.HEAD_BYTES)
    format = magic.format_of(head)
    if format in magic.BYTE_ORDER_MARKS:
        return str(format)
    if format and format not in magic.MARKUP:
        raise OtherFormatError(f"this is {magic.describe(format)}")
    # Text may have a stray control byte. In packed numbers about one byte in twelve is one.
    if encoding is None and len(CONTROL.findall(head)) > 1 + len(head) // 32:
        raise OtherFormatError("this is binary data of an unknown format, or text that needs its `encoding`")
    return encoding or "utf-8"


def lines_of(stream: Any, encoding: str | None, errors: str = "strict") -> "Lines":
    """UTF-8 stays bytes until a line is asked for, so that a kernel can take most lines as they are."""
    encoding = _encoding_of(stream, encoding)
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        return Lines.of_text(io.TextIOWrapper(stream, encoding))
    if stream.peek(3) == codecs.BOM_UTF8:
        stream.read(3)
    head = stream.peek(BLOCK_BYTES)
    if b"\n" not in head and b"\r" in head:  # Excel on a Mac may end its lines so.
        return Lines(lambda size: stream.read(size).replace(b"\r", b"\n"), errors)
    return Lines(stream.read, errors)


class Lines:
    """Lines of UTF-8, without their ends, from a block at a time.

    `data[start:end]` is whole lines that have not been read, and `number` counts those that have.
    """

    def __init__(self, read: Callable[[int], bytes], errors: str = "strict") -> None:
        self._read, self.errors = read, errors
        self.data, self.start, self.end, self.number = b"", 0, 0, 0

    @classmethod
    def of_text(cls, text: TextIO) -> "Lines":
        return cls(lambda size: text.read(size).encode())

    def fill(self) -> bool:
        """Whether there is another line. If so, it is in the block."""
        while self.start == self.end:
            size = BLOCK_BYTES if self.data else 2 * BLOCK_BYTES  # The first block must show the layout.
            rest, more = self.data[self.end :], self._read(size)
            if not rest and not more:
                return False
            data = rest + more
            if len(more) < size and not data.endswith(b"\n"):  # The file ends here.
                data += b"\n"
            if len(data) > limits.LINE_BYTES and data.find(b"\n", 0, limits.LINE_BYTES + 1) < 0:
                raise FileError(
                    f"line {self.number + 1} is longer than the limit of {limits.LINE_BYTES:,} bytes"
                )
            self.data, self.start, self.end = data, 0, data.rfind(b"\n") + 1
        return True

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if self.start == self.end and not self.fill():
            raise StopIteration
        start, self.start = self.start, self.data.index(b"\n", self.start) + 1
        self.number += 1
        return self.data[start : self.start - 1].decode("utf-8", self.errors).removesuffix("\r")

    def rest(self) -> Iterator[str]:
        """All the unread lines. This is faster than iterating, but leaves `number` behind."""
        while self.fill():
            text, self.start = self.data[self.start : self.end].decode("utf-8", self.errors), self.end
            yield from text.replace("\r\n", "\n").split("\n")[:-1]

    def ahead(self) -> "Lines":
        """The rest of the block. Reading it leaves these lines unread."""
        self.fill()
        copy = Lines(lambda size: b"", self.errors)
        copy.data, copy.start, copy.end = self.data[: self.end], self.start, self.end
        copy.number = self.number
        return copy

    def sample(self) -> list[str]:
        """The next few lines that are not blank. They stay unread."""
        ahead, found = self.ahead(), list[str]()
        while ahead.fill() and not ahead.is_sample(len(found), self.start):
            if (line := next(ahead)).strip(BLANKS):
                found.append(line)
        return found

    def is_sample(self, count: int, start: int) -> bool:
        """Whether `count` rows, read from `start` to here, are enough to show a file's layout."""
        return count >= 100 or (count >= 5 and self.start - start > 1 << 14)

    def skip_to(self, number: int) -> None:
        """Passes over lines, which need not be UTF-8, until `number` have been read."""
        while self.number < number and self.fill():
            self.start, self.number = self.data.index(b"\n", self.start) + 1, self.number + 1
