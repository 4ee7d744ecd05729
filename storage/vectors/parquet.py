"""Reads Parquet with pyarrow: a column of vectors, or a column for each value."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

import numpy as np

from storage.inputs import limits
from storage.inputs.errors import FileError
from storage.inputs.text import BLOCK_BYTES
from storage.inputs.unpacking import pyarrow
from storage.vectors.columns import Kind, choose_columns
from storage.vectors.formats import Batches, Contents, Options, check_dim

_MAX_BATCH_ROWS, _SAMPLE_ROWS = 4096, 100
# A part of a column may unpack to this many times its size, plus the allowance.
_MAX_RATIO, _ALLOWANCE_BYTES = 100, 64 << 20


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The disk failed.
            raise
        cause = " ".join(str(error).split())
        raise FileError(f"the Parquet file is damaged or cut short ({cause})") from error


def _kind(type: Any) -> Kind:
    types = pyarrow().types
    if types.is_dictionary(type):
        return _kind(type.value_type)
    if types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type):
        return "list" if _kind(type.value_type) in ("int", "float") else "other"
    if types.is_integer(type) or types.is_floating(type):
        return "int" if types.is_integer(type) else "float"
    return "text" if str(type).removeprefix("large_").startswith(("string", "binary")) else "other"


def read_parquet(file: IO[bytes], options: Options) -> Contents:
    with _errors():
        # With a buffer, pages are read one by one, and not a whole row group at once.
        source = pyarrow().parquet.ParquetFile(
            file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )
        for group in range(source.num_row_groups):
            # Reading no rows raises on a damaged footer, for which `row_group().column()` would abort Python.
            list(source.reader.iter_batches(0, [group], use_threads=False))
        schema = source.schema_arrow
        kinds = [_kind(field.type) for field in schema]
        key, values = choose_columns(schema.names, kinds, options, _sample(source, kinds))
        for place in values if key is None else [key, *values]:
            if kinds[place] in ("other", "list" if place == key else "text"):
                option = "`key_column`" if place == key else "`value_columns`"
                raise FileError(
                    f"the column {schema.names[place]!r} holds {schema.types[place]}; see {option}"
                )
        key_name = None if key is None else schema.names[key]
        names = [schema.names[place] for place in values]
        is_list = kinds[values[0]] == "list"
        dim = _list_length(source, names[0]) if is_list else len(names)
        check_dim(dim)
        _check_sizes(source, {key_name, *names})
    batches = _batches(source, key_name, names, dim, is_list, options)
    key_type = None if key is None else "str" if kinds[key] == "text" else "int"
    if key is None and not options.has_key_file and (index := _range_index(schema)):
        batches, key_type = _numbered(batches, *index), "int"
    return Contents("parquet", dim, source.metadata.num_rows, batches, key_type)


def _sample(source: Any, kinds: list[Kind]) -> Iterator[list[str]]:
    """The floats of the first rows, as text. They are read only if they are asked for."""
    names = source.schema_arrow.names
    floats = [name for name, kind in zip(names, kinds, strict=True) if kind == "float"]
    check_dim(len(floats) or 1)
    _check_sizes(source, {*floats})
    for batch in islice(source.iter_batches(_SAMPLE_ROWS, columns=floats, use_threads=False), 1):
        yield from ([str(row.get(name)) for name in names] for row in batch.to_pylist())


def _chunks(source: Any, names: set[str | None]) -> Iterator[tuple[int, Any]]:
    """The rows of each row group, with the description of each of its columns that is among `names`."""
    for group in map(source.metadata.row_group, range(source.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if group.num_rows and {chunk.path_in_schema, chunk.path_in_schema.rsplit(".", 2)[0]} & names:
                yield group.num_rows, chunk


def _list_length(source: Any, name: str) -> int:
    """From the footer, so that a vector past the limit is never unpacked."""
    lengths = {divmod(chunk.num_values, rows) for rows, chunk in _chunks(source, {name})}
    if not lengths:
        return getattr(source.schema_arrow.field(name).type, "list_size", 0)
    dim, remainder = lengths.pop()
    if lengths or remainder:
        raise _ragged(name)
    return dim


def _ragged(name: str) -> FileError:
    return FileError(f"the vectors in the column {name!r} differ in length, or some are missing")


def _check_sizes(source: Any, names: set[str | None]) -> None:
    for _, chunk in _chunks(source, names):
        allowed = _MAX_RATIO * chunk.total_compressed_size + _ALLOWANCE_BYTES
        if chunk.total_uncompressed_size > allowed:
            raise FileError(
                f"the column {chunk.path_in_schema!r} unpacks to {chunk.total_uncompressed_size:,} bytes; "
                f"the limit for its size is {allowed:,}"
            )


def _batches(
    source: Any, key: str | None, names: list[str], dim: int, is_list: bool, options: Options
) -> Batches:
    wanted = names if key is None else [key, *names]
    with _errors():
        # A first batch of one row finds an overlong key before thousands of them are unpacked.
        if key:
            for batch in source.iter_batches(1, columns=[key], use_threads=False):
                _keys(batch.column(0), options)
                break
        size = min(BLOCK_BYTES // (4 * dim), _MAX_BATCH_ROWS)
        for batch in source.iter_batches(size, columns=wanted, use_threads=False):
            if is_list:
                lists = batch.column(names[0])
                if lists.null_count or (lists.value_lengths().to_numpy() != dim).any():
                    raise _ragged(names[0])
                rows = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, dim)
            else:
                rows = np.stack([batch.column(name).to_numpy(zero_copy_only=False) for name in names], 1)
            if len(rows):
                yield None if key is None else _keys(batch.column(key), options), rows


def _keys(column: Any, options: Options) -> list[Any]:
    if column.null_count:
        raise FileError("a key is missing (null); drop such rows, or see `key_column`")
    keys = column.to_pylist()
    if keys and isinstance(keys[0], str | bytes) and max(map(len, keys)) > limits.LINE_BYTES:
        raise FileError(f"a key is longer than the limit of {limits.LINE_BYTES:,} bytes")
    encoding = options.encoding or "utf-8"
    return [key.decode(encoding, options.unicode_errors) if isinstance(key, bytes) else key for key in keys]


def _range_index(schema: Any) -> tuple[int, int] | None:
    """pandas stores evenly spaced row labels as a start and a step, and not as a column."""
    match schema.pandas_metadata:
        case {"index_columns": [{"kind": "range", "start": int(start), "step": int(step)}]}:
            return start, step
    return None


def _numbered(batches: Batches, start: int, step: int) -> Batches:
    for _, rows in batches:
        yield start + step * np.arange(len(rows)), rows
        start += step * len(rows)
