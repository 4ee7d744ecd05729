"""Streams a word-vector file into a new table."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from storage.backend import importing
from storage.inputs.delimited import check_marks
from storage.inputs.errors import FileError, OtherFormatError
from storage.inputs.text import check_encoding, naming
from storage.inputs.unpacking import Input
from storage.store import Store
from storage.table import Table
from storage.vectors.formats import MAX_DIM, Contents, Options, check_format, key_file_of, progress_bar
from storage.vectors.keys import read_key_file, typed_keys, with_keys
from storage.vectors.recognising import recognise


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
    unicode_errors: str = "strict",
    delimiter: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    skip_lines: int = 0,
    ignore_count: bool = False,
) -> ImportReport:
    """Reads a word-vector file into the new table `name`, in bounded memory, and commits.

    The table appears whole or not at all. Of rows with the same key, the first is kept. A file that is
    damaged or ambiguous raises `ValueError`, which names the option that settles it.

    Args:
        format: "word2vec" (also fastText's `.vec`), "word2vec-binary", "glove", "npy", "csv", "tsv",
            "parquet", "npz" or "safetensors". By default it is told from the content, as gzip, bz2, xz,
            Zstandard, zip and tar always are.
        dim: The number of values in a row, for text whose keys are numbers or end in them.
        dtype: The table's type.
        key_type: "str", or "int" for keys that are whole numbers. The default is "int" for row numbers,
            for keys that the file stores as integers, and for a CSV column `id` of integers.
        key_file: The keys of a matrix that has none, one on each line or in a column. Without it they are
            the row numbers. For `x.npy` the default is `x.keys.txt`, if that exists.
        member: Which file of an archive to read, or which matrix of an `.npz` or safetensors file.
        header: Whether text starts with a row of column names. By default it is told from the content.
        key_column: The name of the column or array that holds the keys, or the column's number from 1.
            With `key_file` it is a column of that file, and 0 takes its whole lines.
        value_columns: The columns that hold the values: names, globs such as "dim_*", or numbers from 1.
        encoding: Of text and of the key file. The default is UTF-8, or what a byte-order mark says.
        replace: Allows `name` to exist already.
        progress: Whether to show a bar. By default, only on a terminal.
        unicode_errors: "surrogateescape" keeps keys that are not UTF-8, such as words cut in mid-character.
        delimiter: Between the cells of text. By default, the one that splits the first rows alike.
        quote: The quotation mark of text with columns, or "" for none. The default is `"`.
        decimal: The decimal mark, "." or ",". By default the file's numbers show it.
        skip_lines: How many lines of text to pass over first.
        ignore_count: Allows another number of rows than a word2vec header declares, as after `head`.
    """
    check_format(format)
    if key_type not in (None, "str", "int"):
        raise ValueError(f'key_type must be "str" or "int", not {key_type!r}')
    if dim is not None and not 1 <= dim <= MAX_DIM:
        raise ValueError(f"dim must be from 1 to {MAX_DIM:,}, not {dim}")
    if unicode_errors not in ("strict", "surrogateescape"):
        raise ValueError(f'unicode_errors must be "strict" or "surrogateescape", not {unicode_errors!r}')
    check_encoding(encoding)
    check_marks(delimiter, quote, decimal)
    path, dtype, started = Path(path), np.dtype(dtype), time.perf_counter()
    options = Options(
        format=format,
        dim=dim,
        precision=np.dtype(np.float64 if dtype == np.float64 else np.float32),
        key_type=key_type,
        has_key_file=key_file is not None,
        member=member,
        header=header,
        key_column=key_column if key_file is None else None,
        value_columns=[value_columns] if isinstance(value_columns, str) else value_columns,
        encoding=encoding,
        unicode_errors=unicode_errors,
        delimiter=delimiter,
        quote=quote,
        decimal=decimal,
        skip_lines=skip_lines,
    )
    count = not_finite = 0
    with naming(path), ExitStack() as stack:
        source, contents = _open(path, options, stack)
        batches, own_type = contents.batches, contents.key_type
        if key_file is None and contents.format == "npy" and key_file_of(path).exists():
            key_file, key_column = key_file_of(path), 0
        if key_file is not None:
            if own_type is not None:
                raise FileError("`key_file` goes with a .npy array or another matrix without keys")
            keys = stack.enter_context(closing(read_key_file(Path(key_file), key_column, options)))
            batches, own_type = with_keys(batches, keys), "str"
        key_type = key_type or own_type or "int"
        batches = typed_keys(batches, key_type, options, numbered=own_type is None)

        size = source.file.size if source.file and not contents.declared else None
        bar = progress_bar(progress, path.name, size or contents.declared, "B" if size else " rows")
        with (
            bar,
            importing(store, name, contents.dim, key_type=key_type, dtype=dtype, replace=replace) as load,
        ):
            for batch_keys, rows in batches:
                rows, faulty = _cast(rows, options.precision if dtype == np.int8 else dtype, count)
                load.add(batch_keys, rows)
                count, not_finite = count + len(rows), not_finite + faulty
                bar.update((source.raw.tell() if size else count) - bar.n)
            if contents.declared not in (None, count) and not (ignore_count and count):
                raise FileError(
                    f"it holds {count:,} rows, but its header declares {contents.declared:,}, so it may be "
                    "cut short; `ignore_count=True` imports the rows that are there"
                )
            if load.duplicates > count // 2 and key_column is None and dim is None:
                raise FileError("most keys repeat; give the `key_column` or `dim` if they are the right ones")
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


def _open(path: Path, options: Options, stack: ExitStack) -> tuple[Input, Contents]:
    try:
        source = Input(path, stack)
        return source, recognise(source, options)
    except OtherFormatError as error:
        raise FileError(
            f"{error}. store.import_rows(name, batches) takes keys and rows from any reader"
        ) from None


def _cast(rows: np.ndarray, dtype: np.dtype, rows_before: int) -> tuple[np.ndarray, int]:
    """The rows in the table's type, and how many are not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = rows.astype(dtype, copy=False)
    finite = np.isfinite(cast)
    if finite.all():
        return cast, 0
    for row, column in np.argwhere(np.isfinite(rows) & ~finite)[:1]:
        raise FileError(f"row {rows_before + row + 1:,}: {rows[row, column]} is too large for {dtype}")
    return cast, int((~finite.all(axis=1)).sum())
