"""Streams a word-vector file into a new table."""

import os
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from storage.backend import importing
from storage.store import Store
from storage.table import Table
from storage.vectors.formats import MAX_DIM, MalformedError, Options, check_format, key_file_of, progress_bar
from storage.vectors.keys import read_key_file, typed_keys, with_keys
from storage.vectors.recognising import recognise
from storage.vectors.unpacking import unpacked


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
    header: bool | None = None,
    key_column: str | int | None = None,
    value_columns: str | Sequence[str | int] = (),
    encoding: str | None = None,
    replace: bool = False,
    progress: bool | None = None,
) -> ImportReport:
    """Reads a word-vector file into the new table `name`, in bounded memory, and commits.

    The table appears whole or not at all. Of rows with the same key, the first is kept.

    Args:
        format: "word2vec" (also fastText's `.vec`), "word2vec-binary", "glove", "npy", "csv", "tsv",
            "parquet", "npz" or "safetensors". By default it is told from the content, as gzip, bz2, xz,
            zip and tar always are.
        dim: The number of values in a row, for text whose keys are numbers or end in them.
        dtype: The table's type.
        key_type: "str", or "int" for keys that are whole numbers. The default is "int" for row numbers,
            for keys that the file stores as integers, and for a CSV column `id` of integers.
        key_file: The keys of a matrix that has none, one on each line. Without it they are the row
            numbers. For `x.npy` the default is `x.keys.txt`, if that exists.
        member: Which file of an archive to read, or which matrix of an `.npz` or safetensors file.
        header: Whether text starts with a row of column names. By default it is told from the content.
        key_column: The name of the column or array that holds the keys, or the column's number from 1.
        value_columns: The columns that hold the values: names, globs such as "dim_*", or numbers from 1.
        encoding: Of text and of the key file. The default is UTF-8, or UTF-16 after its byte-order mark.
        replace: Allows `name` to exist already.
        progress: Whether to show a bar. By default, only on a terminal.
    """
    check_format(format)
    if key_type not in (None, "str", "int"):
        raise ValueError(f'key_type must be "str" or "int", not {key_type!r}')
    if dim is not None and not 1 <= dim <= MAX_DIM:
        raise ValueError(f"dim must be from 1 to {MAX_DIM:,}, not {dim}")
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except LookupError:
        raise ValueError(f"the encoding {encoding!r} is unknown") from None
    path, dtype, started = Path(path), np.dtype(dtype), time.perf_counter()
    options = Options(
        format=format,
        dim=dim,
        precision=np.dtype(np.float64 if dtype == np.float64 else np.float32),
        key_type=key_type,
        has_key_file=key_file is not None,
        member=member,
        header=header,
        key_column=key_column,
        value_columns=[value_columns] if isinstance(value_columns, str) else value_columns,
        encoding=encoding,
    )
    count = not_finite = 0
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            contents = stack.enter_context(recognise(file, options))
            batches, own_type = contents.batches, contents.key_type
            if key_file is None and contents.format == "npy" and key_file_of(path).exists():
                key_file = key_file_of(path)
            if key_file is not None:
                if own_type is not None:
                    raise MalformedError("`key_file` goes with a .npy array or another matrix without keys")
                key_stream = stack.enter_context(unpacked(stack.enter_context(open(key_file, "rb"))))
                batches, own_type = with_keys(batches, read_key_file(key_stream, options)), "str"
            key_type = key_type or own_type or "int"
            batches = typed_keys(batches, key_type, options, numbered=own_type is None)

            size = os.fstat(file.fileno()).st_size if file.seekable() else None
            bar = stack.enter_context(progress_bar(progress, path.name, size, "B" if size else " rows"))
            with importing(
                store, name, contents.dim, key_type=key_type, dtype=dtype, replace=replace
            ) as load:
                for batch_keys, rows in batches:
                    rows, faulty = _cast(rows, options.precision if dtype == np.int8 else dtype, count)
                    load.add(batch_keys, rows)
                    count, not_finite = count + len(rows), not_finite + faulty
                    bar.update((file.tell() if size else count) - bar.n)
                if contents.declared and not count:
                    raise MalformedError(f"the header declares {contents.declared:,} rows, but none follow")
                if load.duplicates > count // 2:
                    options.warn("most keys repeat, so most rows are left out; see `key_column` and `dim`")
                # Warnings come before the commit, so that a program that makes them errors gets no table.
                for message in options.warnings:
                    warnings.warn(f"{path}: {message}", stacklevel=2)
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
