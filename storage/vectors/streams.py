"""Bytes in and out: compression, archives, text encodings, and files that appear whole or not at all."""

import bz2
import codecs
import errno
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from storage.drafts import drafting
from storage.vectors.formats import CHUNK_BYTES, MAX_LINE_BYTES, MalformedError

_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x1f\x8b\x08",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "this is a Zstandard file; unpack it first",
    b"7z\xbc\xaf\x27\x1c": "this is a 7-Zip archive; unpack it first",
    b"\xba\x16\x4f\x2f": "this is a fastText model, not a word2vec .bin; import its .vec file instead",
    b"version https://git-lfs": "this is a Git LFS pointer; `git lfs pull` fetches the file itself",
    **{
        bytes([0x80, protocol, opcode]): "this is a pickle; in gensim, write it with save_word2vec_format"
        for protocol, opcode in ((2, ord("c")), (3, ord("c")), (4, 0x95), (5, 0x95))
    },
}
_MAX_LAYERS = 3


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
        except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # The disk failed; gzip and bz2 set no number.
                raise
            raise MalformedError(f"the file is damaged or cut short ({error})") from error


@contextmanager
def unpacked(file: IO[bytes], member: str | None = None) -> Iterator[Stream]:
    """The content of a file that may be compressed or archived, told by its first bytes."""
    with ExitStack() as stack:
        stream = Stream(file.read)
        if stream.peek(4) in (b"PK\x03\x04", b"PK\x05\x06"):
            stream = Stream(stack.enter_context(_zip_member(file, member)).read)
        elif member is not None:
            raise MalformedError(f"this is not a zip archive, so it has no member {member!r}")
        for _ in range(_MAX_LAYERS):
            for magic, decompressor in _DECOMPRESSORS.items():
                if stream.peek(10).startswith(magic):
                    stream = Stream(stack.enter_context(decompressor(stream, "rb")).read)
                    break
        head = stream.peek(263)
        if head[257:] in (b"ustar\0", b"ustar ") and b"\0" in head[:100]:
            raise MalformedError("this is a tar archive; unpack it first")
        for start, complaint in _UNSUPPORTED.items():
            if head.startswith(start):
                raise MalformedError(complaint)
        yield stream


def _zip_member(file: IO[bytes], member: str | None) -> IO[bytes]:
    def is_data(name: str) -> bool:
        base = PurePosixPath(name).name.upper()
        return not name.endswith("/") and not base.startswith((".", "README", "LICEN", "COPYING"))

    if not file.seekable():
        raise MalformedError("a zip archive cannot be read from a pipe")
    try:
        archive = zipfile.ZipFile(file)
        names = archive.namelist()
        chosen = [name for name in names if (is_data(name) if member is None else name == member)]
        if len(chosen) != 1:
            listing = ", ".join(map(repr, names[:20])) or "nothing"
            absent = "" if member is None else f" has no {member!r}; it"
            raise MalformedError(f"the archive{absent} holds {listing}: choose one file with `member`")
        return archive.open(chosen[0])
    except (zipfile.BadZipFile, OSError, RuntimeError, UnicodeError) as error:
        raise MalformedError(f"the zip archive is damaged, cut short or locked ({error})") from error


def as_utf8(stream: Stream) -> Stream:
    """Drops a byte-order mark, recodes UTF-16, and turns old Mac line ends into newlines."""
    if stream.peek(3) == codecs.BOM_UTF8:
        stream.read(3)
    elif stream.peek(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        wide, decoder = stream, codecs.getincrementaldecoder("utf-16")()

        def recode(size: int) -> bytes:
            data = wide.read(CHUNK_BYTES)
            return decoder.decode(data, final=len(data) < CHUNK_BYTES).encode()

        stream = Stream(recode)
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
