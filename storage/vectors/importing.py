"""Streams a word-vector file into a new table."""

from __future__ import annotations

import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from storage.backend import PackedKeys, importing
from storage.vectors.binary import NPY_MAGIC
from storage.vectors.formats import (
    MAX_DIM,
    MalformedError,
    check_format,
    decode_key,
    key_file_of,
    progress_bar,
)
from storage.vectors.recognising import recognise
from storage.vectors.streams import as_utf8, unpacked

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from storage import Store, Table


@dataclass(frozen=True)
class ImportReport:
    """What `import_vectors` found. Printing it gives one line."""

    table: Table
    format: str
    rows: int
    """Rows in the table."""
    dim: int
    duplicates: int
    """Rows left out because their key had come before."""
    not_finite: int
    """Rows of the file that hold a NaN or an infinity. They are imported as they are."""
    declared: int | None
    """The count in the file's header, if it has one."""
    seconds: float

    def __str__(self) -> str:
        parts = [f"{self.rows:,} rows of {self.dim} values from a {self.format} file in {self.seconds:.2f} s"]
        if self.duplicates:
            parts.append(f"duplicates left out: {self.duplicates:,}")
        if self.not_finite:
            parts.append(f"rows with NaN or infinity: {self.not_finite:,}")
        if self.declared not in (None, self.rows + self.duplicates):
            parts.append(f"the header declares {self.declared:,}")
        return "; ".join(parts)


def import_vectors(
    store: Store,
    name: str,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    dim: int | None = None,
    dtype: DTypeLike = "float32",
    key_type: str | None = None,
    key_file: str | os.PathLike[str] | None = None,
    member: str | None = None,
    replace: bool = False,
    progress: bool | None = None,
) -> ImportReport:
    """Reads a word-vector file into the new table `name`, in bounded memory, and commits.

    The table appears whole or not at all. Of rows with the same key, the first is kept.

    Args:
        format: "word2vec" (also fastText's `.vec`), "word2vec-binary", "glove" or "npy". By default it
            is told from the content, as gzip, bz2, xz and zip always are.
        dim: The number of values in a row, for text whose keys end in numbers.
        dtype: The table's type.
        key_type: "str", or "int" for keys that are whole numbers. The default is "int" only for an array
            without a key file, whose keys are its row numbers.
        key_file: The keys of a `.npy` array, one on each line. For `x.npy` the default is `x.keys.txt`,
            if that exists.
        member: Which file of a zip archive to read, if it holds several.
        replace: Allows `name` to exist already.
        progress: Whether to show a bar. By default, only on a terminal.
    """
    check_format(format)
    if key_type not in (None, "str", "int"):
        raise ValueError(f'key_type must be "str" or "int", not {key_type!r}')
    if dim is not None and not 1 <= dim <= MAX_DIM:
        raise ValueError(f"dim must be from 1 to {MAX_DIM:,}, not {dim}")
    path, dtype, started = Path(path), np.dtype(dtype), time.perf_counter()
    count = not_finite = 0
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            stream = stack.enter_context(unpacked(file, member))
            if key_file is None and stream.peek(len(NPY_MAGIC)) == NPY_MAGIC and key_file_of(path).exists():
                key_file = key_file_of(path)
            key_stream = None
            if key_file is not None:
                key_stream = as_utf8(stack.enter_context(unpacked(stack.enter_context(open(key_file, "rb")))))
            precision = np.dtype(np.float64 if dtype == np.float64 else np.float32)
            contents = recognise(stream, format=format, dim=dim, dtype=precision, key_stream=key_stream)
            key_type = key_type or ("int" if contents.format == "npy" and key_file is None else "str")

            size = os.fstat(file.fileno()).st_size if file.seekable() else None
            bar = stack.enter_context(progress_bar(progress, path.name, size, "B" if size else " rows"))
            with importing(
                store, name, contents.dim, key_type=key_type, dtype=dtype, replace=replace
            ) as load:
                for batch_keys, rows in contents.batches:
                    rows, faulty = _cast(rows, dtype, count)
                    load.add(_as_integers(batch_keys) if key_type == "int" else _as_strings(batch_keys), rows)
                    count, not_finite = count + len(rows), not_finite + faulty
                    bar.update((file.tell() if size else count) - bar.n)
                if contents.declared and not count:
                    raise MalformedError(f"the header declares {contents.declared:,} rows, but none follow")
                # Before the commit, so that a program that makes warnings errors gets no table.
                if contents.declared not in (None, count):
                    message = f"{path} holds {count:,} rows, but its header declares {contents.declared:,}"
                    warnings.warn(message, stacklevel=2)
    except MalformedError as error:
        raise ValueError(f"{path}: {error}") from None
    return ImportReport(
        table=load.table,
        format=contents.format,
        rows=count - load.duplicates,
        dim=contents.dim,
        duplicates=load.duplicates,
        not_finite=not_finite,
        declared=contents.declared,
        seconds=time.perf_counter() - started,
    )


def _cast(rows: np.ndarray, dtype: np.dtype, rows_before: int) -> tuple[np.ndarray, int]:
    """The rows in the table's type, and how many are not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = rows.astype(dtype, copy=False)
    finite = np.isfinite(cast)
    if finite.all():
        return cast, 0
    for row, column in np.argwhere(np.isfinite(rows) & ~finite)[:1]:
        raise MalformedError(f"row {rows_before + row + 1:,}: {rows[row, column]} is too large for {dtype}")
    return cast, int((~finite.all(axis=1)).sum())


def _as_strings(keys: Any) -> Any:
    return list(map(str, keys.tolist())) if isinstance(keys, np.ndarray) else keys


def _as_integers(keys: Any) -> np.ndarray:
    if isinstance(keys, np.ndarray):
        return keys
    if isinstance(keys, PackedKeys):
        data = keys.data.tobytes()
        keys = [decode_key(data[start:end]) for start, end in pairwise(keys.offsets.tolist())]
    for key in keys:
        if not (len(key) <= 21 and key.removeprefix("-").isdecimal() and -(2**63) <= int(key) < 2**64):
            raise MalformedError(f"the key {key[:60]!r} is not a 64-bit integer")
    return np.array([int(key) % 2**64 for key in keys], np.uint64).view(np.int64)
