"""Opens a text file, which may be compressed, and evens out spellings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO, TextIO

import chardet

MAX_UNPACKED_BYTES = 256 << 20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SPREADSHEET = "a spreadsheet or an Office document; save it as CSV or plain text"
# Each is a regular expression for the start of the file.
_NOT_TEXT = {
    rb"\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"PAR1\x15|ARROW1\0": "a Parquet or Arrow file; convert it to CSV, as with pandas",
    rb"SQLite format 3\0": "an SQLite database; export its table as CSV",
    rb"\x80[\x02-\x05]": "a pickle; load it in Python, and write it as CSV",
    rb"%PDF-": "a PDF file; extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "compressed with Zstandard, 7-Zip or RAR; unpack it first",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive; unpack it first",
}


@contextmanager
def open_text(path: str, encoding: str | None = None) -> Iterator[TextIO]:
    """Without `encoding`, reads UTF-8, UTF-16, UTF-32 or Windows-1252, and holds the file's bytes in memory."""
    with open(path, "rb") as file:
        unpacked = _unpack(path, file)
        head = (file.peek(512) if unpacked is None else unpacked)[:512]
        if what := next((what for start, what in _NOT_TEXT.items() if re.match(start, head)), None):
            raise ValueError(f"{path} is {what}")
        data, found = unpacked, None
        if encoding is None:
            data = file.read() if unpacked is None else unpacked
            found = _detect(path, data)
        source = file if data is None else io.BytesIO(data)
        try:
            yield io.TextIOWrapper(source, encoding or found or "utf-8", "replace" if found else "strict")
        except UnicodeError as error:
            raise ValueError(f"{path} is not a text file, or needs another --encoding ({error})") from None


def _detect(path: str, data: bytes) -> str | None:
    # In lower case, since chardet takes a header such as "BMI" or "MZ" for the mark of a binary format.
    found = chardet.detect(data.lower(), max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if found and codecs.lookup(found).name == "cp1252" and not data.isascii():
        warnings.warn(f"{path} is not UTF-8, and is read as Windows-1252; see --encoding", stacklevel=1)
    return found


def _unpack(path: str, file: io.BufferedReader) -> bytes | None:
    """The content of a compressed file, or None for any other."""
    openers = {
        rb"\x1f\x8b\x08": gzip.open,
        rb"BZh\d1AY": bz2.open,
        rb"\xfd7zXZ": lzma.open,
        rb"PK\x03\x04": _open_zip,
    }
    for start, opener in openers.items():
        if re.match(start, file.peek(8)):
            try:
                with opener(file) as content:
                    data = io.BytesIO()
                    while data.tell() <= MAX_UNPACKED_BYTES and data.write(content.read(1 << 20)):
                        pass
            except (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                raise ValueError(f"{path} is compressed, and damaged or cut short ({error})") from None
            if data.tell() > MAX_UNPACKED_BYTES:
                raise ValueError(
                    f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes; unpack it first"
                )
            return data.getvalue()
    return None


def _open_zip(file: BinaryIO) -> BinaryIO:
    archive = zipfile.ZipFile(file)
    names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    if {"[Content_Types].xml", "content.xml"} & {*names}:
        raise ValueError(f"{file.name} is {_SPREADSHEET}")
    names = [
        name for name in names if not PurePosixPath(name).name.upper().startswith((".", "README", "LICEN"))
    ]
    if len(names) != 1:
        raise ValueError(f"{file.name} holds the files {names[:20]}; unpack the one that you want")
    return archive.open(names[0])


def fold(text: str) -> str:
    """Removes differences of case, width, composition and apostrophe."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
