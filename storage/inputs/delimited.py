"""Reads delimited text, such as CSV, as people and spreadsheets save it. The csv module splits the cells."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from statistics import mode
from typing import TextIO

from storage.inputs import limits, magic
from storage.inputs.dialects import Row, find_dialect, is_empty, usual_width
from storage.inputs.errors import FileError, OtherFormatError, excerpt, some
from storage.inputs.numbers import Numbers, is_number
from storage.inputs.text import Lines

_TITLE_ROWS = 30
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # It tells Excel the delimiter.


def find_columns(names: Sequence[str], *wanted: str | int) -> list[int]:
    """The places, from 0, of the columns that match the first of `wanted` to match any.

    Each is a name, a glob such as "dim_*", or a number from 1. Case, spaces, hyphens and underscores matter
    only among names that differ in nothing else. A name comes before a number, since pandas names its
    columns 0, 1, 2 and so on. If none matches, `ValueError` lists the names.
    """
    for each in wanted:
        if isinstance(each, str) and (found := _named(names, each)):
            return found
        if str(each).isdecimal() and 1 <= int(each) <= len(names):
            return [int(each) - 1]
    raise FileError(f"there is no column {' or '.join(map(repr, wanted))}, only {some(names, 50)}")


def _named(names: Sequence[str], wanted: str) -> list[int]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_\-\ufeff\u200b]", "", unicodedata.normalize("NFKC", name)).casefold()

    return (
        [place for place, name in enumerate(names) if name == wanted]
        or [place for place, name in enumerate(names) if plain(name) == plain(wanted)]
        or [place for place, name in enumerate(names) if fnmatchcase(name.lower(), wanted.strip().lower())]
    )


def _extent(cells: list[str]) -> int:
    """How many cells there are, without empty ones at the end."""
    return next((place + 1 for place in reversed(range(len(cells))) if cells[place].strip()), 0)


class CsvReader:
    """The rows of delimited text, each as a list with one string for each column, in bounded memory.

    Empty rows, a `sep=` line, titles above the header and repeats of the header are passed over. Whatever is
    ambiguous or damaged raises `ValueError`, with the line and the option that settles it.

    Args:
        text: A file from `open_text`, or any other in text mode.
        names: For each column that must be there, the names that it may have. The header is the first row
            with all those columns.
        header: Whether a row names the columns. By default, whether a row has `names`.
        delimiter: By default, the one of tab, `;`, `|`, `::` and `,` that splits the first rows alike, or
            else runs of spaces.
        quote: The quotation mark, or "" for none. The default is `"`, but none for a file with tabs or
            spaces that has one where no quoted cell could.
        decimal: The decimal mark for `number`, "." or ",". By default the file's numbers show it.
        skip_lines: How many lines to pass over first.
    """

    names: list[str]
    """The columns' names. Without a header they are "1", "2" and so on."""
    has_header: bool
    sample: list[list[str]]
    """The first few rows, as they are in the file. Iterating gives them too."""
    line: int
    """The number of the line in which the last row began."""

    def __init__(
        self,
        text: TextIO | Lines,
        *,
        names: Sequence[Sequence[str]] = (),
        header: bool | None = None,
        delimiter: str | None = None,
        quote: str | None = None,
        decimal: str | None = None,
        skip_lines: int = 0,
    ) -> None:
        check_marks(delimiter, quote, decimal)
        lines = self._lines = text if isinstance(text, Lines) else Lines.of_text(text)
        if declared := _SEP_LINE.fullmatch(next(lines.ahead(), "")):
            delimiter, skip_lines = delimiter or declared[1], max(skip_lines, lines.number + 1)
        lines.skip_to(skip_lines)
        format = magic.format_of(lines.data[lines.start : lines.start + magic.HEAD_BYTES])
        if delimiter is None and format in magic.MARKUP:
            raise OtherFormatError(f"this is {magic.describe(str(format))}")
        self._dialect, rows = find_dialect(
            lines, delimiter, quote, lambda rows: _named_row(rows, names) is not None
        )
        self._is_quote_given, self._header, self.line = quote is not None, [""], 0
        self._spanned: list[str] = []
        self._reader = self._dialect.split(self._feed())
        if not rows:
            self._width = self._needed = limits.LINE_BYTES
            list(self)  # If every row is faulty, this reports the first.
            raise FileError("the file is empty")
        place = None if header is False else _named_row(rows, names)
        if header and place is None:
            place = _first_full_row(rows)
        self.has_header = place is not None
        skipped = _count_titles(rows) if place is None else place + 1
        lines.skip_to(rows[skipped - 1].last_line - self.has_header if skipped else 0)
        self._header_line = "" if place is None else next(lines)
        self.sample = [row.cells for row in rows[skipped:]]
        if place is None:
            self._width = usual_width(rows[skipped:])
            self._needed = max(_extent(cells) for cells in self.sample if len(cells) == self._width)
            self.names = [str(number + 1) for number in range(self._width)]
        else:
            self._take_header(rows[place].cells)
        self._numbers = Numbers(
            decimal, [cell for cells in self.sample for cell in cells], self._dialect.delimiter
        )
        self._first_line = lines.number + 1

    def _take_header(self, cells: list[str]) -> None:
        self._header = cells
        self.sample = [row for row in self.sample if not self._is_header(row)]
        self.names = [cell.strip() for cell in cells[: _extent(cells)]]
        self.names[0] = self.names[0].removeprefix("# ")  # numpy.savetxt writes its header as a comment.
        if (
            self.sample
            and all(_extent(row) == len(cells) + 1 for row in self.sample)
            and self._has_row_names()
        ):
            self.names.insert(0, "")
        self._needed = len(self.names)
        self.names += [""] * (len(cells) - len(self.names))
        self._width = len(self.names)

    def _has_row_names(self) -> bool:
        """Whether rows with one cell more than the header start with row names, as R writes them."""
        is_like_r = self._dialect.delimiter in " \t" or self._lines.sample()[0].startswith('"')
        return is_like_r and len({row[0] for row in self.sample}) == len(self.sample)

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined repeat the header, and may repeat the byte-order mark."""
        return cells[-1] == self._header[-1] and [cells[0].lstrip("\ufeff"), *cells[1:]] == self._header

    def __iter__(self) -> Iterator[list[str]]:
        while self._lines.fill():
            if (cells := self._read_row()) is not None:
                yield cells

    def number(self, cell: str) -> float:
        """A cell's value. It may have a decimal comma, marks for thousands, or the minus sign U+2212."""
        return self._numbers.one(cell)

    def _feed(self) -> Iterator[str]:
        size = 0
        for line in self._lines:
            size = size + len(line) + 1 if self._spanned else len(line)
            if size > limits.LINE_BYTES:
                raise csv.Error(f"a row is longer than the limit of {limits.LINE_BYTES:,} characters")
            self._spanned.append(line)
            yield line

    def _read_row(self) -> list[str] | None:
        """None for a row that is passed over."""
        self.line = self._lines.number + 1
        self._spanned.clear()
        try:
            cells = next(self._reader)
        except csv.Error as error:
            raise self._fault(
                f"a quotation mark is unmatched, or a cell too long ({error}); see `quote`"
            ) from None
        if len(self._spanned) > 1 and not self._is_quote_given:
            self._check_joined_lines()
        if is_empty(cells) or self._is_header(cells):
            return None
        if self._dialect.spaced and self._dialect.delimiter != " ":
            cells = [cell.strip(" ") for cell in cells]
        if len(cells) == self._width:
            return cells
        if len(cells) < self._needed or _extent(cells) > self._width:
            delimiter = self._dialect.delimiter
            advice = (
                f"put quotes round a cell that holds {delimiter!r}, or " if len(cells) > self._width else ""
            )
            options = "`skip_lines` for a title, " if self.line <= self._first_line + 1 else ""
            raise self._fault(
                f"expected {self._width} cells apart by {delimiter!r}, found {len(cells)}; "
                f"{advice}see {options}`quote` and `delimiter`"
            )
        return cells[: self._width] + [""] * (self._width - len(cells))

    def _check_joined_lines(self) -> None:
        """Two stray quotation marks would make one cell of all the rows between them."""
        delimiter = self._dialect.delimiter
        widths = {line.count(delimiter) + 1 for line in self._spanned if line}
        end_in_numbers = all(is_number(line.rpartition(delimiter)[2]) for line in self._spanned if line)
        if widths == {self._width} and (delimiter == "\t" or end_in_numbers):
            raise self._fault(
                f"quotation marks join the lines to {self._lines.number}, though each is a whole row; "
                "give `quote` as '\"' if they are one row, or as '' if nothing is quoted"
            )

    def _fault(self, message: str) -> FileError:
        return FileError(
            f"line {self.line} ({excerpt(self._spanned[0] if self._spanned else '')}): {message}"
        )


def check_marks(delimiter: str | None, quote: str | None, decimal: str | None) -> None:
    if delimiter is not None and (not delimiter or {"\r", "\n", quote or '"'} & {*delimiter}):
        raise ValueError(f"`delimiter` cannot be {delimiter!r}")
    if quote and (len(quote) > 1 or quote.isspace() or quote in ";|:,"):
        raise ValueError(f"`quote` must be one quotation mark, or empty, not {quote!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}")


def _named_row(rows: list[Row], names: Sequence[Sequence[str]]) -> int | None:
    for place, (cells, _) in enumerate(rows[:_TITLE_ROWS] if names else ()):
        if len(cells) > 1 and all(any(_named(cells, name) for name in column) for column in names):
            return place
    return None


def _first_full_row(rows: list[Row]) -> int:
    """pandas leaves the first column's name empty, and R leaves it out."""
    width = usual_width(rows)
    extent = mode(_extent(cells) for cells, _ in rows if len(cells) == width)
    for place, (cells, _) in enumerate(rows[:_TITLE_ROWS]):
        is_comment = cells[0].startswith("#") and len(cells) != width
        needed = max(extent - (len(cells) == width - 1), min(2, width))
        if not is_comment and needed <= _extent(cells) <= width and all(cells[1:needed]):
            return place
    return 0


def _count_titles(rows: list[Row]) -> int:
    """Without a header, only a row that cannot be data is a title: a comment, or text with empty cells beside it."""
    width = usual_width(rows)
    for place, (cells, _) in enumerate(rows):
        is_comment = cells[0].startswith("# ") and len(cells) != width
        if not is_comment and (len(cells) < 3 or _extent(cells) > 1 or is_number(cells[0])):
            return place
    return 0
