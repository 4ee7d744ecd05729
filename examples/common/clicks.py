"""Streams a log of clicks from a CSV or Parquet file, in bounded memory."""

import csv
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
WINDOW = 1 << 16  # The rows that are in memory at a time.
_BLOCK_BYTES = 1 << 20  # No line may be longer.
_NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"])
_LABELS = pa.array(["0", "1", "0.0", "1.0", "false", "true"])  # The clicks are at the odd places.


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
    """

    def __init__(
        self,
        path: str,
        label: str | None = None,
        counts: Sequence[str] | None = None,
        ids: Sequence[str] | None = None,
        *,
        no_header: bool = False,
        encoding: str | None = None,
    ) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} must be a file, since it is read more than once")
        with open(path, "rb") as file:
            start = file.read(_BLOCK_BYTES)
        self.path, self._is_parquet = path, start.startswith(b"PAR1")
        # Arrow reads UTF-8 itself, with or without a byte-order mark, and other encodings through Python.
        self._encoding = "utf8" if encoding in (None, "utf-8-sig") else encoding
        with self._naming_the_file():
            if self._is_parquet:
                self._titles, self._has_header = pyarrow.parquet.read_schema(path).names, True
            else:
                self._read_first_line(no_header)
            self._choose_columns(label, counts, ids)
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
        with self._naming_the_file():
            pending, first_row = None, 1
            for block in self._blocks():
                pending = block if pending is None else pa.concat_tables([pending, block])
                while len(pending) >= WINDOW:
                    yield self._parse(pending[:WINDOW], first_row)
                    pending, first_row = pending[WINDOW:], first_row + WINDOW
            if pending:
                yield self._parse(pending, first_row)
            elif first_row == 1:
                raise ValueError("there are no rows")

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, pa.ArrowException, csv.Error) as error:
            advice = "; see --encoding" if isinstance(error, UnicodeError) or "UTF8" in str(error) else ""
            raise ValueError(f"{self.path}: {error}{advice}") from None

    def _read_first_line(self, no_header: bool) -> None:
        with pa.input_stream(self.path) as stream:
            text = stream.read(_BLOCK_BYTES).decode(self._encoding, "replace").removeprefix("\ufeff")
        if "\0" in text:
            raise ValueError("this is neither Parquet nor UTF-8 text; unpack it, or see --encoding")
        lines = re.split(r"\r\n?|\n", text)
        blank = next((number for number, line in enumerate(lines) if line.strip()), None)
        if blank is None:
            raise ValueError("there are no rows")
        self._delimiter = max("\t,;|", key=lines[blank].count)
        reader = csv.reader(lines[blank:], delimiter=self._delimiter)
        cells = [cell.strip() for cell in next(reader)]
        self._has_header = not no_header and cells[0].lower() not in _LABELS.to_pylist()
        self._skipped_lines = blank + self._has_header * reader.line_num
        if self._has_header:
            self._titles = cells
        elif len(cells) >= len(CRITEO) and cells[len(CRITEO) :] in (
            [],
            [""],
        ):  # Lines may end in a delimiter.
            self._titles = CRITEO + cells[len(CRITEO) :]
        else:
            self._titles = [str(n) for n in range(1, len(cells) + 1)]

    def _find(self, patterns: Sequence[str]) -> list[int]:
        places = set()
        for pattern in patterns:
            wanted = pattern.strip().lower()
            titles = list(enumerate(title.lower() for title in self._titles))
            found = [n for n, title in titles if title == wanted or fnmatchcase(title, wanted)]
            if not found and wanted.isdecimal() and 1 <= int(wanted) <= len(titles):
                found = [int(wanted) - 1]
            if not found:
                raise ValueError(
                    f"there is no column {pattern!r} among {', '.join(repr(t[:40]) for t in self._titles[:50])}; "
                    "a header must be the first line. See --help for --no-header, and for how to choose columns"
                )
            places.update(found)
        # In the order of their names, so that a stored model suits a file with the columns in any order.
        return sorted(places, key=lambda place: self._titles[place].lower())

    def _choose_columns(
        self, label: str | None, counts: Sequence[str] | None, ids: Sequence[str] | None
    ) -> None:
        titles = [title.lower() for title in self._titles]
        usual = next((name for name in ("label", "click", "clicked") if name in titles), "label")
        label = label or (usual if self._has_header else "1")
        self._label, *others = self._find([label])
        if others:
            raise ValueError(f"more than one column is named {label!r}")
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

    def _blocks(self) -> Iterator[pa.Table]:
        """The label, the counts and the ids, in that order."""
        places = [self._label, *self._counts, *self._ids]
        if self._is_parquet:
            names = [self._titles[place] for place in places]
            # By default Arrow would read a whole row group at once, which may be the whole file.
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
                for block in file.iter_batches(WINDOW // 4, columns=names, use_threads=False):
                    yield pa.table(block).select(names)
            return
        names = list(map(str, range(len(self._titles))))
        with pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=self._skipped_lines,
                column_names=names,
                encoding=self._encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=[names[n] for n in places]
            ),
        ) as reader:
            yield from map(pa.table, reader)

    def _parse(self, table: pa.Table, first_row: int) -> Clicks:
        """Every cell goes through text, so that all formats and column types give the same rows."""
        label, *cells = (
            pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")).combine_chunks()
            for column in table.columns
        )

        def check(place: int, column: pa.Array, is_good: np.ndarray, expected: str) -> None:
            if not is_good.all():
                row = int(is_good.argmin())
                cell = column[row].as_py()[:40]
                raise ValueError(
                    f"row {first_row + row:,}: {self._titles[place]!r} is {cell!r}, not {expected}"
                )

        # Spreadsheets save rows in which every cell is empty.
        filled = np.any([pc.binary_length(column).to_numpy() > 0 for column in (label, *cells)], axis=0)
        codes = pc.index_in(pc.utf8_lower(label), _LABELS).fill_null(-1).to_numpy()
        check(self._label, label, (codes >= 0) | ~filled, "0 or 1")
        counts = np.empty((len(table), len(self._counts)), np.float32)
        for k, (place, column) in enumerate(zip(self._counts, cells, strict=False)):
            is_number = pc.match_substring_regex(column, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
            is_good = pc.or_(is_number, pc.is_in(pc.utf8_lower(column), _NO_NUMBER))
            counts[:, k] = pc.if_else(is_number, column, "nan").cast(pa.float32())
            check(place, column, np.asarray(is_good) & ~np.isinf(counts[:, k]), "a number such as 1234.5")
        ids = pa.table(cells[len(self._counts) :], names=self.id_names)
        return Clicks(ids.filter(filled), counts[filled], (codes[filled] % 2).astype(np.float32))
