"""Opens compressed files and archives, and names the formats that are known but not read."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from storage.vectors.formats import CHUNK_BYTES, MAX_MEMBERS, MalformedError, listing
from storage.vectors.streams import Stream

_PYTORCH = "a PyTorch checkpoint; read the matrix with nn.read_checkpoint, and save it with numpy.save"
_SPREADSHEET = "a spreadsheet; save it as CSV"
# The keys of these two are regular expressions for the start of a file.
_DECOMPRESSORS = {rb"\x1f\x8b\x08": gzip.open, rb"BZh[1-9]1AY&SY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_UNSUPPORTED = {
    rb"\x28\xb5\x2f\xfd": "a Zstandard file; unpack it first",
    rb"\x04\x22\x4d\x18": "an LZ4 file; unpack it first",
    rb"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; unpack it first",
    rb"Rar!\x1a\x07": "a RAR archive; unpack it first",
    rb"PK\x03\x04": "a zip archive inside another file; unpack it first",
    rb"\xba\x16\x4f\x2f": "a fastText model, not a word2vec .bin; import its .vec file instead",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"\x80\x02\x8a\x0a": _PYTORCH,
    rb"\x80[\x02-\x05]": "a pickle; in gensim, write it with save_word2vec_format, and in pandas with to_csv",
    rb"\x89HDF": "an HDF5 file; read the matrix with h5py, and save it with numpy.save",
    rb"MATLAB \d\.\d MAT": "a MATLAB file; read the matrix with scipy.io.loadmat, and save it with numpy.save",
    rb"%%MatrixMarket": "a Matrix Market file; read it with scipy.io.mmread, and save it with numpy.save",
    rb"ARROW1\0|FEA1\0": "an Arrow or Feather file; write it as Parquet",
    rb"SQLite format 3\0": "an SQLite database, perhaps Magnitude's; export its table as CSV",
    rb"GGUF[\x01-\x03]\0": "a GGUF model; import the safetensors file that it was made from",
    rb"(RDX[23]\n)?X\n\0\0\0[\x02\x03]": "an R data file; write it with write.csv",
    rb"\xd0\xcf\x11\xe0": _SPREADSHEET,
}
# These formats are zip archives, and each is known by a file that it always holds.
_UNSUPPORTED_ZIPS = {
    "data.pkl": _PYTORCH,
    "workbook.xml": _SPREADSHEET,
    "content.xml": _SPREADSHEET,
    "format.npy": "a SciPy sparse matrix; save its toarray() with numpy.save",
}
_MAX_LAYERS = 4
_MAX_TAR_HEADER_BYTES = 1 << 20


@contextmanager
def unpacked(file: IO[bytes], member: str | None = None) -> Iterator[Stream]:
    """The content of a file that may be compressed or archived, told by its first bytes."""
    with ExitStack() as stack:
        stream = Stream(file.read)
        if stream.peek(4) in (b"PK\x03\x04", b"PK\x05\x06"):
            stream, member = Stream(stack.enter_context(_zip_member(file, member)).read), None
        for _ in range(_MAX_LAYERS):
            head = stream.peek(263)
            if decompressor := _by_start(_DECOMPRESSORS, head):
                stream = Stream(stack.enter_context(decompressor(stream, "rb")).read)
            elif head[257:] in (b"ustar\0", b"ustar ") and b"\0" in head[:157]:
                stream, member = stack.enter_context(_tar_member(stream, member)), None
        if member is not None:
            raise MalformedError(f"this is not a zip or tar archive, so it has no member {member!r}")
        if what := _by_start(_UNSUPPORTED, stream.peek(32)):
            raise MalformedError(f"this is {what}")
        yield stream


def _by_start(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for start, value in table.items() if re.match(start, head)), None)


def _is_wanted(name: str, member: str | None) -> bool:
    if member is not None:
        return name.removeprefix("./") == member.removeprefix("./")
    base = PurePosixPath(name).name.upper()
    return not name.endswith("/") and not base.startswith((".", "README", "LICEN", "COPYING"))


def _no_single_member(names: list[str], member: str | None) -> MalformedError:
    absent = "" if member is None else f" has no {member!r}; it"
    return MalformedError(f"the archive{absent} holds {listing(names)}: choose one file with `member`")


@contextmanager
def zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, OSError, RuntimeError, UnicodeError) as error:
        raise MalformedError(f"the zip archive is damaged, cut short or locked ({error})") from error


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    if not file.seekable():
        raise MalformedError("a zip archive cannot be read from a pipe")
    with zip_errors():
        archive = zipfile.ZipFile(file)
    for name in archive.namelist():
        if what := _UNSUPPORTED_ZIPS.get(name.rpartition("/")[2]):
            raise MalformedError(f"this is {what}")
    return archive


def _zip_member(file: IO[bytes], member: str | None) -> IO[bytes]:
    archive = open_zip(file)
    chosen = [name for name in archive.namelist() if _is_wanted(name, member)]
    if len(chosen) != 1:
        raise _no_single_member(archive.namelist(), member)
    with zip_errors():
        return archive.open(chosen[0])


def _tar_files(stream: Stream) -> Iterator[tuple[str, IO[bytes] | None]]:
    """The name and content of each regular file."""
    allowed = _MAX_TAR_HEADER_BYTES

    # tarfile holds a long name or an extended header in memory, whatever size it declares.
    def read(size: int) -> bytes:
        nonlocal allowed
        if (allowed := allowed - size) < 0:
            raise MalformedError(f"a tar header is longer than the limit of {_MAX_TAR_HEADER_BYTES:,} bytes")
        return stream.read(size)

    source: Any = Stream(read)
    try:
        with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 16) as archive:
            for count, entry in enumerate(archive):
                if count == MAX_MEMBERS:
                    raise MalformedError(f"the archive has more than the limit of {MAX_MEMBERS:,} members")
                allowed = entry.size + _MAX_TAR_HEADER_BYTES
                if entry.isfile():
                    yield entry.name, archive.extractfile(entry)
    except (tarfile.TarError, RecursionError) as error:
        raise MalformedError(f"the tar archive is damaged or cut short ({error})") from error
    while stream.read(CHUNK_BYTES):  # A compressed file has its checksum at the very end.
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
    except MalformedError as error:
        if member is not None or "`member`" in str(error):
            raise
        raise MalformedError(f"{error} (in {name!r}; `member` chooses another file of the archive)") from None
