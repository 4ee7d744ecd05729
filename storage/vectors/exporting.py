"""Streams a table into a word-vector file."""

import os
import re
import warnings
from pathlib import Path

import numpy as np

from storage.table import Table
from storage.vectors.decimals import MAX_NUMBER_BYTES
from storage.vectors.formats import (
    MAX_DIM,
    MAX_LINE_BYTES,
    STRAY_VALUE,
    Batches,
    check_format,
    encode_key,
    excerpt,
    progress_bar,
)
from storage.vectors.streams import COMPRESSED_SUFFIXES
from storage.vectors.writers import WRITERS, Header

_BATCH_VALUES = 1 << 18
_MAX_KEY_BYTES = MAX_LINE_BYTES - MAX_DIM * MAX_NUMBER_BYTES
# The csv module reads no longer cell, and in an .npz file every key takes the room of the longest.
_LOWER_KEY_LIMITS = {"csv": 131_072, "tsv": 131_072, "npz": 4096}
# Each format's readers would take these for the end of the key.
_FORBIDDEN = {
    "word2vec": re.compile(rb"[ \n]|" + STRAY_VALUE.pattern),
    "word2vec-binary": re.compile(rb"[ \n]"),
    "glove": re.compile(rb"\n|" + STRAY_VALUE.pattern),
    **dict.fromkeys(("npy", "csv", "tsv", "safetensors"), re.compile(rb"[\r\n]")),
    "npz": re.compile(rb"\0\Z"),
}
_BY_SUFFIX = {
    ".bin": "word2vec-binary",
    **{f".{format}": format for format in ("npy", "csv", "tsv", "parquet", "npz", "safetensors")},
}
_OTHER_SUFFIXES = re.compile(r"\.(7z|arrow|feather|h5|hdf5|jsonl?|kv|pickle|pkl|pth?|tar|tgz|xlsx?|zst)")


def export_vectors(
    table: Table, path: str | os.PathLike[str], *, format: str | None = None, progress: bool | None = None
) -> int:
    """Writes a table to a word-vector file, in bounded memory, and returns the number of rows.

    The file appears whole or not at all, and every value reads back to the same bits. A key or a type that
    the format cannot hold is an error. A final `.gz`, `.bz2`, `.xz` or `.zip` compresses the file.

    Args:
        format: "word2vec", "word2vec-binary", "glove", "npy", "csv", "tsv", "parquet", "npz" or
            "safetensors". The default is the one that the suffix names, "word2vec-binary" for `.bin`, and
            otherwise "word2vec". The keys of `x.npy` go to `x.keys.txt`.
        progress: Whether to show a bar. By default, only on a terminal.
    """
    check_format(format)
    path = Path(path)
    format = format or _format_of(path)
    count, dim, dtype = len(table), table.dim, np.dtype(np.float32 if table.dtype == np.int8 else table.dtype)
    if dim > MAX_DIM:
        raise ValueError(f"cannot export rows of {dim:,} values: the limit is {MAX_DIM:,}")
    if format == "word2vec-binary" and dtype == np.float64:
        raise ValueError("the word2vec-binary format holds float32; export float64 rows as text or .npy")
    if format == "glove" and not count:
        raise ValueError("the glove format has no header, so it cannot hold an empty table")
    if format in ("parquet", "npz", "safetensors") and path.suffix.lower() in COMPRESSED_SUFFIXES:
        raise ValueError(f"a {format} file cannot be read once compressed; leave {path.suffix} off its name")
    header = Header(format, count, dim, dtype, has_integer_keys=table.key_type == "int")

    def batches() -> Batches:
        written = 0
        for keys, rows in table.batches(min(_BATCH_VALUES // dim, 1 << 14)):
            encoded = [encode_key(key) for key in keys]
            _check_keys(encoded, format, starts_file=written == 0 and format in ("glove", "npy"))
            yield encoded, rows
            written += len(keys)
            bar.update(len(keys))
        if written != count:
            raise RuntimeError(
                f"the table went from {count:,} to {written:,} rows during the export; "
                "export from a read-only Store or a snapshot while training goes on"
            )

    with progress_bar(progress, path.name, count, " rows") as bar:
        WRITERS[format](path, header, batches())
    return count


def _format_of(path: Path) -> str:
    inner = Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    suffix = inner.suffix.lower()
    if _OTHER_SUFFIXES.fullmatch(suffix):
        warnings.warn(
            f"{suffix} files cannot be written, so {path} is word2vec text; see `format`", stacklevel=3
        )
    return _BY_SUFFIX.get(suffix, "word2vec")


def _check_keys(keys: list[bytes], format: str, *, starts_file: bool) -> None:
    def refuse(key: bytes, reason: str) -> ValueError:
        return ValueError(f"the {format} format cannot hold the key {excerpt(key)}: {reason}")

    limit, forbidden = _LOWER_KEY_LIMITS.get(format, _MAX_KEY_BYTES), _FORBIDDEN.get(format)
    for key in keys:
        if len(key) > limit:
            raise refuse(key, f"it is longer than {limit:,} bytes")
        if format == "parquet" and key.decode(errors="ignore").encode() != key:
            raise refuse(key, "it is not UTF-8")
        if forbidden and (found := forbidden.search(key)):
            able = [other for other, pattern in _FORBIDDEN.items() if not pattern.search(key)]
            advice = f"; {' or '.join(able)} can" if able else ""
            raise refuse(key, f"it contains {excerpt(found[0])}{advice}")
    if starts_file and keys and keys[0].startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise refuse(keys[0], "at the start of a file it would be read as a byte-order mark")
