"""Streams a log of clicks from a CSV or Parquet file, in bounded memory."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

import storage
from common import files

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
WINDOW = 1 << 16  # The rows that are in memory at a time.
_BLOCK_ROWS = 1024  # So many are Python's strings at a time.
_LABELS = ["0", "1", "0.0", "1.0", "false", "true"]  # The clicks are at the odd places.
_LABEL_NAMES = ["label", "click", "clicked"]


class Clicks(NamedTuple):
    """Some rows. The ids stay in Arrow's form until a batch needs them, since Python's strings are far larger."""

    ids: pa.Table
    counts: np.ndarray  # NaN where a cell is empty.
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids as (rows, fields) strings, the counts and the labels."""
        ids = np.stack([column.to_numpy() for column in self.ids.take(rows).columns], axis=1)
        return ids, self.counts[rows], self.labels[rows]


class ClickLog:
    """Each iteration reads the file again, and gives `Clicks` of `WINDOW` rows.

    `label`, `counts` and `ids` choose columns: by name in any case, by a pattern such as "C*", or by number from 1.
    `options` are `CsvReader`'s.
    """

    def __init__(
        self,
        path: str,
        label: str | None = None,
        counts: Sequence[str] | None = None,
        ids: Sequence[str] | None = None,
        *,
        encoding: str | None = None,
        **options: Any,
    ) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} must be a file, since it is read more than once")
        with open(path, "rb") as file:
            start = file.read(1 << 20)
        self.path, self._is_parquet, self._encoding = path, start.startswith(b"PAR1"), encoding
        named = [[name] for name in (label, *(counts or ()), *(ids or ())) if name and not name.isdecimal()]
        self._options: dict[str, Any] = options | {"header": False}
        if not self._is_parquet:
            with self._open() as (_, reader):
                starts_with_label = reader.sample[0][0].strip().lower() in _LABELS
            if options.get("header") or (options.get("header") is None and not starts_with_label):
                self._options |= {"header": True, "names": named if label else [_LABEL_NAMES, *named]}
        with self._open() as (self._titles, reader):
            has_header = self._is_parquet or reader.has_header
            if not has_header and (
                len(self._titles) == 40 or (len(self._titles) == 41 and not reader.sample[0][40])
            ):
                self._titles = CRITEO  # Lines may end in a delimiter.
            self._choose_columns([label] if label else _LABEL_NAMES if has_header else ["1"], counts, ids)
        # Hashing all of a very large file would take too long.
        self.fingerprint = [hashlib.sha256(start).hexdigest(), str(os.path.getsize(path))]
        self.fingerprint += map(str, (self._label, self._counts, self._ids))

    @property
    def count_names(self) -> list[str]:
        return [self._titles[place] for place in self._counts]

    @property
    def id_names(self) -> list[str]:
        return [self._titles[place] for place in self._ids]

    def __iter__(self) -> Iterator[Clicks]:
        with self._open() as (_, reader):
            pending, first_row = None, 1
            number = float if self._is_parquet else reader.number
            for block in self._blocks(reader):
                pending = block if pending is None else pa.concat_tables([pending, block])
                while len(pending) >= WINDOW:
                    yield self._parse(pending[:WINDOW], first_row, number)
                    pending, first_row = pending[WINDOW:], first_row + WINDOW
            if pending:
                yield self._parse(pending, first_row, number)
            elif first_row == 1:
                raise ValueError("there are no rows")

    @contextmanager
    def _open(self) -> Iterator[tuple[list[str], Any]]:
        """The columns' names and a reader. Errors get the file's name."""
        if not self._is_parquet:
            with storage.open_text(self.path, self._encoding) as file:
                reader = storage.CsvReader(file, **self._options)
                yield reader.names, reader
            return
        try:
            # By default Arrow would read a whole row group at once, which may be the whole file.
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
                yield file.schema_arrow.names, file
        except (ValueError, OSError, pa.ArrowException) as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _find(self, patterns: Sequence[str]) -> list[int]:
        places = {place for pattern in patterns for place in storage.find_columns(self._titles, pattern)}
        # In the order of their names, so that a stored model suits a file with the columns in any order.
        return sorted(places, key=lambda place: self._titles[place].lower())

    def _choose_columns(
        self, label: list[str], counts: Sequence[str] | None, ids: Sequence[str] | None
    ) -> None:
        titles = [title.lower() for title in self._titles]
        try:
            self._label = storage.find_column(self._titles, *label)
        except ValueError as error:
            raise ValueError(f"{error}; see --label-column and --no-header") from None
        self._ids = self._find(ids or ())
        free = [n for n in self._find(["*"]) if n != self._label and n not in self._ids]
        self._counts = (
            [n for n in free if re.fullmatch(r"i\d+", titles[n])] if counts is None else self._find(counts)
        )
        if ids is None:  # pandas saves its index without a name, or under this one.
            self._ids = [
                n for n in free if n not in self._counts and titles[n] not in ("", "__index_level_0__")
            ]
        chosen = [titles[place] for place in (self._label, *self._counts, *self._ids)]
        if twice := [title for title in chosen if chosen.count(title) > 1]:
            raise ValueError(f"the column {twice[0]!r} is there twice, or is chosen for two purposes")
        if not self._ids:
            raise ValueError("there is no column of ids")

    def _blocks(self, reader: Any) -> Iterator[pa.Table]:
        """The label, the counts and the ids, in that order."""
        places = [self._label, *self._counts, *self._ids]
        names = [self._titles[place] for place in places]
        if self._is_parquet:
            for block in reader.iter_batches(WINDOW // 4, columns=names, use_threads=False):
                yield pa.table(block).select(names)
            return
        rows, width = iter(reader), len(reader.names)
        while cells := pa.array(list(chain.from_iterable(islice(rows, _BLOCK_ROWS))), pa.string()):
            yield pa.table([cells.take(np.arange(place, len(cells), width)) for place in places], names)

    def _parse(self, table: pa.Table, first_row: int, number: Callable[[str], float]) -> Clicks:
        """Every cell goes through text, so that all formats and column types give the same rows."""

        def label(cell: str) -> int:
            if cell.lower() not in _LABELS:
                raise ValueError(f"{cell[:40]!r} is not 0 or 1")
            return _LABELS.index(cell.lower()) % 2

        def count(cell: str) -> float:
            if abs(value := np.nan if cell.lower() in files.MISSING else number(cell)) > 3e38:
                raise ValueError(f"{cell[:40]!r} is too large")
            return value

        def parsed(place: int, parse: Callable[[str], Any], cells: pa.Array) -> np.ndarray:
            """Parses each distinct cell once."""
            encoded, values = cells.dictionary_encode(), []
            try:
                for cell in encoded.dictionary.to_pylist():
                    values.append(parse(cell))
            except ValueError as error:
                row = first_row + pc.index(cells, cell).as_py()
                raise ValueError(f"row {row:,}, column {self._titles[place]!r}: {error}") from None
            return np.array(values, object if parse is storage.parse_id else np.float32)[
                encoded.indices.to_numpy()
            ]

        texts = map(_as_text, table.columns)
        labels = parsed(self._label, label, next(texts))
        counts = np.empty((len(table), len(self._counts)), np.float32)
        for k, place in enumerate(self._counts):
            counts[:, k] = parsed(place, count, next(texts))
        ids = list(texts)
        for k, (place, cells) in enumerate(zip(self._ids, ids, strict=True)):
            data = cells.buffers()[2].to_pybytes()  # Most columns have nothing that could be a number's mark.
            if not data.isascii() or any(mark in data for mark in b".+, "):
                ids[k] = pa.array(parsed(place, storage.parse_id, cells), pa.string())
                if mark := files.thousands_mark(ids[k].unique().to_pylist(), self._options.get("decimal")):
                    ids[k] = pc.replace_substring(ids[k], mark, "")
        return Clicks(pa.table(ids, names=self.id_names), counts, labels)


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    """Whole numbers that are stored as floats are spelled as integers, as long as they are exact."""
    cells = column.combine_chunks()
    text = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        is_whole = (values == np.round(values)) & (np.abs(values) < 2 ** (np.finfo(values.dtype).nmant + 1))
        whole = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
        text = pc.if_else(is_whole, whole, pc.if_else(np.isnan(values), "", text))
    return pc.utf8_trim_whitespace(text.fill_null(""))
