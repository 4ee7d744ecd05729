"""Reads Parquet with pyarrow: a column of vectors, or a column for each value."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from storage.vectors.columns import Column, Kind, choose_columns
from storage.vectors.formats import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    Batches,
    Contents,
    MalformedError,
    Options,
    check_dim,
    decode_key,
)

_MAX_BATCH_ROWS = 4096
# A part of a column may unpack to this many times its size, plus the allowance.
_MAX_RATIO, _ALLOWANCE_BYTES = 100, 64 << 20


def pyarrow() -> Any:
    """The library is an extra, and slow to import."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError('Parquet files need pyarrow: pip install "threadgrad[parquet]"') from None
    return pyarrow


def recognises(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")  # The fifth byte starts a Thrift record. PAR1 alone is also a gene.


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):  # The disk failed.
            raise
        cause = " ".join(str(error).split())
        raise MalformedError(f"the Parquet file is damaged or cut short ({cause})") from error


def _kind(type: Any) -> Kind:
    types = pyarrow().types
    if types.is_dictionary(type):
        return _kind(type.value_type)
    if types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type):
        return "list" if _kind(type.value_type) in ("int", "float") else "other"
    if types.is_integer(type) or types.is_floating(type):
        return "int" if types.is_integer(type) else "float"
    return "text" if str(type).removeprefix("large_").startswith(("string", "binary")) else "other"


def read(file: IO[bytes], options: Options) -> Contents:
    with _errors():
        # With a buffer, pages are read one by one, and not a whole row group at once.
        source = pyarrow().parquet.ParquetFile(
            file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )
        schema = source.schema_arrow
        columns = [Column(field.name, _kind(field.type)) for field in schema]
        key, values = choose_columns(columns, options)
        if key is not None and columns[key].kind not in ("text", "int"):
            raise MalformedError(
                f"the keys in {schema.names[key]!r} are {schema.types[key]}; see `key_column`"
            )
        key_name = None if key is None else schema.names[key]
        names = [schema.names[place] for place in values]
        is_list = columns[values[0]].kind == "list"
        dim = _list_length(source, names[0]) if is_list else len(names)
        check_dim(dim)
        _check_sizes(source, {key_name, *names})
    batches = _batches(source, key_name, names, dim, is_list)
    key_type = None if key is None else "int" if columns[key].kind == "int" else "str"
    if key is None and not options.has_key_file and (index := _range_index(schema)):
        batches, key_type = _numbered(batches, *index), "int"
    return Contents("parquet", dim, source.metadata.num_rows, batches, key_type)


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


def _ragged(name: str) -> MalformedError:
    return MalformedError(f"the vectors in the column {name!r} differ in length, or some are missing")


def _check_sizes(source: Any, names: set[str | None]) -> None:
    for _, chunk in _chunks(source, names):
        allowed = _MAX_RATIO * chunk.total_compressed_size + _ALLOWANCE_BYTES
        if chunk.total_uncompressed_size > allowed:
            raise MalformedError(
                f"the column {chunk.path_in_schema!r} unpacks to {chunk.total_uncompressed_size:,} bytes; "
                f"the limit for its size is {allowed:,}"
            )


def _batches(source: Any, key: str | None, names: list[str], dim: int, is_list: bool) -> Batches:
    wanted = names if key is None else [key, *names]
    with _errors():
        # A first batch of one row finds an overlong key before thousands of them are unpacked.
        for batch in source.iter_batches(1, columns=[key], use_threads=False) if key else ():
            _keys(batch.column(0))
            break
        size = min(CHUNK_BYTES // (4 * dim), _MAX_BATCH_ROWS)
        for batch in source.iter_batches(size, columns=wanted, use_threads=False):
            if is_list:
                lists = batch.column(names[0])
                if lists.null_count or (lists.value_lengths().to_numpy() != dim).any():
                    raise _ragged(names[0])
                rows = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, dim)
            else:
                rows = np.stack([batch.column(name).to_numpy(zero_copy_only=False) for name in names], 1)
            if len(rows):
                yield None if key is None else _keys(batch.column(key)), rows


def _keys(column: Any) -> list[Any]:
    if column.null_count:
        raise MalformedError("a key is missing (null); drop such rows, or see `key_column`")
    keys = column.to_pylist()
    if keys and not isinstance(keys[0], int) and max(map(len, keys)) > MAX_LINE_BYTES:
        raise MalformedError(f"a key is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    return [decode_key(key) if isinstance(key, bytes) else key for key in keys]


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
