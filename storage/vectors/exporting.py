"""Streams a table into a word-vector file."""

import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from storage.inputs import limits
from storage.inputs.errors import excerpt
from storage.table import Table
from storage.vectors.decimals import MAX_NUMBER_BYTES
from storage.vectors.formats import MAX_DIM, Batches, check_format, decode_key, encode_key, progress_bar
from storage.vectors.words import has_values_inside
from storage.vectors.writers import COMPRESSED_SUFFIXES, WRITERS, Header, spool_beside

_BATCH_VALUES = 1 << 18
_CHANGED = "the table's keys changed during the export; export from a read-only Store while training goes on"
_MAX_KEY_BYTES = limits.LINE_BYTES - MAX_DIM * MAX_NUMBER_BYTES
# The csv module reads no longer cell, and in an .npz file every key takes the room of the longest.
_LOWER_KEY_LIMITS = {"csv": 131_071, "tsv": 131_071, "npz": 4096}
# Each format's readers would take these for the end of the key.
_FORBIDDEN = {
    "word2vec": re.compile(rb"[ \n]"),
    "word2vec-binary": re.compile(rb"[ \n]"),
    "glove": re.compile(rb"\n"),
    **dict.fromkeys(("npy", "csv", "tsv", "safetensors"), re.compile(rb"[\r\n]")),
    "npz": re.compile(rb"\0\Z"),
}
_BY_SUFFIX = {
    **dict.fromkeys(("", ".vec", ".txt", ".w2v", ".emb"), "word2vec"),
    ".bin": "word2vec-binary",
    **{f".{format}": format for format in ("glove", "npy", "csv", "tsv", "parquet", "npz", "safetensors")},
}


def export_vectors(
    table: Table, path: str | os.PathLike[str], *, format: str | None = None, progress: bool | None = None
) -> int:
    """Writes a table to a word-vector file, in bounded memory, and returns the number of rows.

    The file appears whole or not at all, and every value reads back to the same bits. A key or a type that
    the format cannot hold is an error. A final `.gz`, `.bz2`, `.xz` or `.zip` compresses the file. A matrix
    with integer keys, in `.npy`, `.npz` or safetensors, has its rows in the order of the keys.

    Args:
        format: "word2vec", "word2vec-binary", "glove", "npy", "csv", "tsv", "parquet", "npz" or
            "safetensors". The default is the one that the suffix names, "word2vec-binary" for `.bin`, and
            "word2vec" for `.vec`, `.txt`, `.w2v`, `.emb` or none. The keys of `x.npy` go to `x.keys.txt`.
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
        written, size = 0, min(_BATCH_VALUES // dim, 1 << 14)
        is_sorted = header.has_integer_keys and format in ("npy", "npz", "safetensors")
        for keys, rows in _by_key(table, size, path, dtype) if is_sorted else table.batches(size):
            encoded = [encode_key(key) for key in keys]
            _check_keys(encoded, format, starts_file=written == 0 and format in ("glove", "npy"))
            yield encoded, rows
            written += len(keys)
            bar.update(len(keys))
        if written != count:
            raise RuntimeError(_CHANGED)

    with progress_bar(progress, path.name, count, " rows") as bar:
        WRITERS[format](path, header, batches())
    return count


def _by_key(table: Table, size: int, path: Path, dtype: np.dtype) -> Batches:
    """Sorts on disk what one scan gives, so that all rows are of one moment. Only the keys are held in memory."""
    keys, row_bytes, seen = np.asarray(table.keys()), table.dim * dtype.itemsize, 0
    keys.sort()
    with spool_beside(path) as spool:
        for batch_keys, rows in table.batches(size):
            places, seen = np.searchsorted(keys, batch_keys), seen + len(rows)
            if places.max() == len(keys) or (keys[places] != batch_keys).any():
                raise RuntimeError(_CHANGED)
            rows = rows.astype(dtype, copy=False)
            for start, end in pairwise([0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(rows)]):
                spool.seek(int(places[start]) * row_bytes)
                spool.write(rows[start:end].tobytes())
        if seen != len(keys):
            raise RuntimeError(_CHANGED)
        spool.seek(0)
        for start in range(0, len(keys), size):
            yield (
                keys[start : start + size],
                np.frombuffer(spool.read(size * row_bytes), dtype).reshape(-1, table.dim),
            )


def _format_of(path: Path) -> str:
    suffix = (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()
    if suffix not in _BY_SUFFIX:
        known = ", ".join(filter(None, _BY_SUFFIX))
        raise ValueError(
            f"{path}: {suffix} files cannot be written; use one of {known}, or give the `format`"
        )
    return _BY_SUFFIX[suffix]


def _check_keys(keys: list[bytes], format: str, *, starts_file: bool) -> None:
    def refuse(key: bytes, reason: str) -> ValueError:
        return ValueError(f"the {format} format cannot hold the key {excerpt(decode_key(key))}: {reason}")

    limit, forbidden = _LOWER_KEY_LIMITS.get(format, _MAX_KEY_BYTES), _FORBIDDEN.get(format)
    for key in keys:
        if len(key) > limit:
            raise refuse(key, f"it is longer than {limit:,} bytes")
        if format == "parquet" and key.decode(errors="ignore").encode() != key:
            raise refuse(key, "it is not UTF-8")
        if (
            format in ("glove", "word2vec")
            and (b" " in key or b"\t" in key)
            and has_values_inside(decode_key(key))
        ):
            raise refuse(key, "a part of it would be read as a value; csv can")
        if forbidden and (found := forbidden.search(key)):
            able = [other for other, pattern in _FORBIDDEN.items() if not pattern.search(key)]
            advice = f"; {' or '.join(able)} can" if able else ""
            raise refuse(key, f"it contains {decode_key(found[0])!r}{advice}")
    if starts_file and keys and keys[0].startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise refuse(keys[0], "at the start of a file it would be read as a byte-order mark")
