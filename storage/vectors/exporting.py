"""Streams a table into a word-vector file."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from storage.vectors.decimals import MAX_NUMBER_BYTES, format_rows
from storage.vectors.formats import (
    MAX_DIM,
    MAX_LINE_BYTES,
    STRAY_VALUE,
    check_format,
    encode_key,
    excerpt,
    key_file_of,
    progress_bar,
)
from storage.vectors.streams import COMPRESSED_SUFFIXES, replacing

if TYPE_CHECKING:
    from storage import Table

_BATCH_VALUES = 1 << 18
_MAX_KEY_BYTES = MAX_LINE_BYTES - MAX_DIM * MAX_NUMBER_BYTES
# What each format's readers would take for the end of the key.
_FORBIDDEN = {
    "word2vec": re.compile(rb"[ \n]|" + STRAY_VALUE.pattern),
    "word2vec-binary": re.compile(rb"[ \n]"),
    "glove": re.compile(rb"\n|" + STRAY_VALUE.pattern),
    "npy": re.compile(rb"[\r\n]"),
}


def export_vectors(
    table: Table, path: str | os.PathLike[str], *, format: str | None = None, progress: bool | None = None
) -> int:
    """Writes a table to a word-vector file, in bounded memory, and returns the number of rows.

    The file appears whole or not at all, and every value reads back to the same bits. A key or a type that
    the format cannot hold is an error. A final `.gz`, `.bz2`, `.xz` or `.zip` compresses the file.

    Args:
        format: "word2vec", "word2vec-binary", "glove" or "npy". The default is "word2vec-binary" for
            `.bin`, "npy" for `.npy`, and otherwise "word2vec". The keys of `x.npy` go to `x.keys.txt`.
        progress: Whether to show a bar. By default, only on a terminal.
    """
    check_format(format)
    path = Path(path)
    format = format or _format_of(path)
    count, dim, dtype = len(table), table.dim, np.dtype(table.dtype)
    if dim > MAX_DIM:
        raise ValueError(f"cannot export rows of {dim:,} values: the limit is {MAX_DIM:,}")
    if format == "word2vec-binary" and dtype == np.float64:
        raise ValueError("the word2vec-binary format holds float32; export float64 rows as text or .npy")
    if format == "glove" and not count:
        raise ValueError("the glove format has no header, so it cannot hold an empty table")

    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(progress, path.name, count, " rows"))
        key_file = stack.enter_context(replacing(key_file_of(path))) if format == "npy" else None
        file = stack.enter_context(replacing(path))
        if format == "npy":
            header = {"descr": dtype.str, "fortran_order": False, "shape": (count, dim)}
            np.lib.format.write_array_header_1_0(file, header)
        elif format != "glove":
            file.write(b"%d %d\n" % (count, dim))

        written = 0
        for batch_keys, rows in table.batches(min(_BATCH_VALUES // dim, 1 << 14)):
            keys = [encode_key(key) for key in batch_keys]
            _check_keys(keys, format, starts_file=written == 0 and format in ("glove", "npy"))
            if key_file is not None:
                key_file.write(b"".join(key + b"\n" for key in keys))
                file.write(rows.astype(dtype, copy=False).tobytes())
            else:
                vectors = _packed(rows) if format == "word2vec-binary" else _spelled(rows)
                file.write(b"".join(chain.from_iterable(zip(keys, vectors, strict=True))))
            written += len(keys)
            bar.update(len(keys))
        if written != count:
            raise RuntimeError(
                f"the table went from {count:,} to {written:,} rows during the export; "
                "export from a read-only Store or a snapshot while training goes on"
            )
    return count


def _format_of(path: Path) -> str:
    inner = Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return {".bin": "word2vec-binary", ".npy": "npy"}.get(inner.suffix.lower(), "word2vec")


def _check_keys(keys: list[bytes], format: str, *, starts_file: bool) -> None:
    def refuse(key: bytes, reason: str) -> ValueError:
        return ValueError(f"the {format} format cannot hold the key {excerpt(key)}: {reason}")

    for key in keys:
        if len(key) > _MAX_KEY_BYTES:
            raise refuse(key, f"it is longer than {_MAX_KEY_BYTES:,} bytes")
        if found := _FORBIDDEN[format].search(key):
            able = [other for other, pattern in _FORBIDDEN.items() if not pattern.search(key)]
            advice = f"; {' or '.join(able)} can" if able else ""
            raise refuse(key, f"it contains {excerpt(found[0])}{advice}")
    if starts_file and keys and keys[0].startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise refuse(keys[0], "at the start of a file it would be read as a byte-order mark")


def _packed(rows: np.ndarray) -> list[bytes]:
    return [b" %b\n" % row.tobytes() for row in rows.astype("<f4", copy=False)]


def _spelled(rows: np.ndarray) -> list[bytes]:
    def slowly(row: np.ndarray) -> bytes:
        return f" {' '.join(map(str, row))}\n".encode()

    if rows.dtype == np.float64:
        return [slowly(row.tolist()) for row in rows]
    rows = np.array(rows, np.float32, order="C")
    text, ends = np.empty(rows.size * MAX_NUMBER_BYTES + len(rows), np.uint8), np.empty(len(rows), np.int64)
    format_rows(rows, text, ends)
    spans = pairwise([0, *ends.tolist()])
    return [text[start:end].tobytes() or slowly(row) for row, (start, end) in zip(rows, spans, strict=True)]
