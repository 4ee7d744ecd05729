"""Opens what is compressed or archived, as one stream."""

import bz2
import gzip
import lzma
import tarfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from storage.inputs import limits, magic
from storage.inputs.errors import FileError, OtherFormatError, some
from storage.inputs.files import File
from storage.inputs.streams import Stream
from storage.inputs.zip_archive import Archive

_MAX_LAYERS = 4


def pyarrow(needed_by: str = "Parquet") -> Any:
    """The library is an extra, and slow to import."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError(f'{needed_by} files need pyarrow: pip install "threadgrad[parquet]"') from None
    return pyarrow


_DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda stream: pyarrow("Zstandard").CompressedInputStream(stream, "zstd"),
}


class Input:
    """A user's file. `file` allows any part to be read, and is None for a pipe."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.file = File(path) if path.is_file() else None
        self.raw = self.file.stream if self.file else path.open("rb")
        stack.callback(lambda: self.raw.close())  # It also keeps the `File` alive, which would close `raw`.
        self.format = self.file and magic.format_of(self.file.read(0, min(self.file.size, magic.HEAD_BYTES)))
        self.archive = Archive(self.file, streamed=True) if self.file and self.format == "zip" else None
        if self.archive and (what := magic.describe_zip(self.archive.members)):
            raise OtherFormatError(f"this is {what}")
        if self.archive:
            _check_count(len(self.archive.members))
        self._stack, self.is_packed = stack, False

    def unpacked(self, member: str | None = None) -> Stream:
        """The content. Of an archive that is its one file, or `member`."""
        stream = plain = Stream(self.raw.read)
        if self.archive:
            chosen = [name for name in self.archive.members if _is_wanted(name, member)]
            if len(chosen) != 1:
                raise _no_single_member(list(self.archive.members), member)
            stream, member = self.archive.stream(chosen[0]), None
        for _ in range(_MAX_LAYERS):
            format = magic.format_of(stream.peek(magic.HEAD_BYTES))
            if format == "tar":
                stream, member = self._stack.enter_context(_tar_member(stream, member)), None
            elif format in _DECOMPRESSORS:
                stream = Stream(self._stack.enter_context(_DECOMPRESSORS[format](stream)).read)
        if member is not None:
            raise FileError(f"this is not a zip or tar archive, so it has no member {member!r}")
        self.is_packed = stream is not plain
        return stream


def _check_count(members: int) -> None:
    if members > limits.MEMBERS:
        raise FileError(f"the archive has more than the limit of {limits.MEMBERS:,} members")


def _is_wanted(name: str, member: str | None) -> bool:
    if member is not None:
        return name.removeprefix("./") == member.removeprefix("./")
    base = PurePosixPath(name).name.upper()
    return not name.endswith("/") and not base.startswith((".", "README", "LICEN", "COPYING"))


def _no_single_member(names: list[str], member: str | None) -> FileError:
    absent = "" if member is None else f" has no {member!r}; it"
    held = some(names, 20) or "nothing"
    return FileError(f"the archive{absent} holds {held}: choose one file with `member`, or unpack it")


def _tar_files(stream: Stream) -> Iterator[tuple[str, IO[bytes] | None]]:
    """The name and content of each regular file."""
    allowed = limits.TAR_HEADER_BYTES

    # tarfile holds a long name or an extended header in memory, whatever size it declares.
    def read(size: int) -> bytes:
        nonlocal allowed
        if (allowed := allowed - size) < 0:
            raise FileError(f"a tar header is longer than the limit of {limits.TAR_HEADER_BYTES:,} bytes")
        return stream.read(size)

    source: Any = Stream(read)
    try:
        with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 16) as archive:
            for count, entry in enumerate(archive):
                _check_count(count + 1)
                allowed = entry.size + limits.TAR_HEADER_BYTES
                if entry.isfile():
                    yield entry.name, archive.extractfile(entry)
    except (tarfile.TarError, RecursionError) as error:
        raise FileError(f"the tar archive is damaged or cut short ({error})") from error
    while stream.read(limits.MIB):  # A compressed file has its checksum at the very end.
        pass


@contextmanager
def _tar_member(stream: Stream, member: str | None) -> Iterator[Stream]:
    """A tar archive has no index. So the first file that fits is read, and a second is an error after it."""
    names: list[str] = []

    def candidates() -> Iterator[IO[bytes]]:
        for name, content in _tar_files(stream):
            names.append(name)
            if content is not None and _is_wanted(name, member):
                yield content

    def read(size: int) -> bytes:
        data = first.read(size)
        others = 0 if data else sum(1 for _ in files)  # Reading them all completes `names`.
        if others:
            raise _no_single_member(names, member)
        return data

    files = candidates()
    if (found := next(files, None)) is None:
        raise _no_single_member(names, member)
    first, name = found, names[-1]
    try:
        yield Stream(read)
    except FileError as error:
        if member is not None or "`member`" in str(error):
            raise
        raise FileError(f"{error} (in {name!r}; `member` chooses another file of the archive)") from None
