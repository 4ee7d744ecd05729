"""Gives rows their keys: from a second file or array, or their numbers, and as the table's type of key."""

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from storage.format.types import PackedKeys
from storage.inputs.delimited import CsvReader
from storage.inputs.errors import FileError, excerpt
from storage.inputs.numbers import is_number
from storage.inputs.text import Lines, lines_of, naming
from storage.inputs.unpacking import Input
from storage.vectors.columns import KEY_NAME, find_key
from storage.vectors.delimited import column_kinds
from storage.vectors.formats import Batches, Options, unpacked
from storage.vectors.ids import id_reader

# It finds a second cell after a tab or a bare comma, a count at the end, or a row number at the start.
_COLUMNS = re.compile(r"\S.*\t.*\S|\S.*[,;](?! )|\S.*[,;| ]\s*[-\d.]+\s*$|\d+[,;|]")
_ONE_CELL = re.compile(r'"(?:[^"]|"")*+"[,;]*|[^,;\t"]+[,;]+')  # It is quoted, or has empty cells after it.
# A writer of CSV quotes a gap, or a key with a comma, even if there is only one column.
_QUOTED_CELL = re.compile(r'""|"[^"]+,[^"]+"')


def read_key_file(path: Path, column: str | int | None, options: Options) -> Generator[str, None, None]:
    """A key on each line, or in one column of delimited text. Column 0 is the whole line."""
    with naming(path), ExitStack() as stack:
        lines = lines_of(Input(path, stack).unpacked(), options.encoding, options.unicode_errors)
        sample = [] if column == 0 else lines.sample()
        titles = [re.split(r'"?[,;|\t]\s*"?', line.strip(' "')) for line in sample[:10]]
        has_names = any(len(cells) > 1 and any(map(KEY_NAME.fullmatch, cells)) for cells in titles)
        has_names &= 2 * sum(len(cells) > 1 for cells in titles) > len(titles)
        has_cells = len(sample) > 1 and all(_COLUMNS.match(line[-200:]) for line in sample[1:])
        has_cells |= any(map(_QUOTED_CELL.fullmatch, sample))
        if column is None and len(sample) > 1 and all(map(_ONE_CELL.fullmatch, sample)):
            column = 1
        if sample and (column is not None or has_names or has_cells):
            yield from _column_of(lines, column, options)
            return
        keys = lines.rest()
        if len(sample) > 1 and all(line.endswith((" ", "\t")) for line in sample):
            sample, keys = [line.rstrip(" \t") for line in sample], (line.rstrip(" \t") for line in keys)
        read_id = id_reader(sample, "", options.key_type)
        yield from map(read_id, keys) if read_id else keys


def _column_of(lines: Lines, column: str | int | None, options: Options) -> Iterator[str]:
    # Below a header that is only the column's name, spaces and commas are part of the keys.
    delimiter = "\t" if lines.sample()[0].strip(' "').lower() == str(column).lower() else None
    first = CsvReader(lines.ahead(), header=True, delimiter=delimiter, quote=options.quote)
    kinds = column_kinds(first.sample, len(first.names))
    is_above_numbers = any(
        k != "text" and n and not is_number(n) for n, k in zip(first.names, kinds, strict=True)
    )
    has_header = is_above_numbers or column in first.names or any(map(KEY_NAME.fullmatch, first.names))
    key = find_key(first.names, kinds, column) if has_header or column is not None else None
    if key is None:
        raise FileError(
            "its lines may have columns or quotes; give the `key_column` from 1, or 0 for whole lines"
        )
    reader = CsvReader(lines, header=has_header, delimiter=delimiter, quote=options.quote)
    sample = (row[key] for row in reader.sample if key < len(row))
    read_id = id_reader(sample, first.names[key] if has_header else "index", options.key_type) or str
    yield from (read_id(row[key]) for row in reader)


def with_keys(batches: Batches, keys: Iterator[Any]) -> Batches:
    """Pairs each row with the next key. There must be as many keys as rows."""
    rows_seen = keys_seen = 0
    for _, rows in batches:
        taken = list(islice(keys, len(rows)))
        rows_seen, keys_seen = rows_seen + len(rows), keys_seen + len(taken)
        if keys_seen == rows_seen:
            yield taken, rows
    keys_seen += sum(bool(str(key).strip()) for key in keys)
    if keys_seen != rows_seen:
        hint = (
            "; remove a blank line, or give a header's name as `key_column`"
            if keys_seen == rows_seen + 1
            else ""
        )
        raise FileError(f"the array has {rows_seen:,} rows, but the key file has {keys_seen:,} lines{hint}")


def typed_keys(batches: Batches, key_type: str, options: Options, *, numbered: bool) -> Batches:
    count = 0
    for keys, rows in batches:
        if numbered:
            keys = np.arange(count, count + len(rows))
        count += len(rows)
        if isinstance(keys, list) and isinstance(keys[0], float):
            keys = list(map(_whole, keys))
        if key_type == "int":
            keys = _as_integers(keys, exactly=options.key_type is None)
        elif not isinstance(keys, PackedKeys) and not isinstance(keys[0], str):
            keys = list(map(str, keys))
        yield keys, rows


def _whole(key: float) -> int:
    """pandas stores whole numbers as floats, once their column has had a gap. From 2**53 they have lost digits."""
    if not (key.is_integer() and abs(key) < 2**53):
        raise FileError(
            f"the key {key} is not an exact whole number; save the keys as integers, or see `key_column`"
        )
    return int(key)


def _as_integers(keys: Any, *, exactly: bool) -> np.ndarray:
    """With `exactly`, nobody asked for integers, so "007" must not become 7."""
    if isinstance(keys, np.ndarray):
        return keys
    keys = unpacked(keys)
    if isinstance(keys[0], str):
        keys = [key.removesuffix(".0") for key in keys]
        for key in keys:
            fits = len(key) <= 21 and key.removeprefix("-").isdecimal() and -(2**63) <= int(key) < 2**64
            if not fits or (exactly and str(int(key)) != key):
                raise FileError(f"the key {excerpt(key)} is not a 64-bit integer; give str as `key_type`")
    return np.array([int(key) % 2**64 for key in keys], np.uint64).view(np.int64)
