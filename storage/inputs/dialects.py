"""How delimited text separates and quotes its cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from storage.inputs.errors import FileError
from storage.inputs.text import BLANKS, Lines

_DELIMITERS = ("\t", ";", "|", "::", ",")
_UNIT_SEPARATOR = "\x1f"  # It stands for a delimiter of several characters, which the csv module lacks.
_OWNS_ITS_COMMAS = re.compile(r"[^,]*|\s*[-+\u2212]?[\d.\s]*\d,\d+([eE][-+]?\d+)?\s*|\s*\[.*\]\s*", re.DOTALL)


class Row(NamedTuple):
    cells: list[str]
    last_line: int


class Dialect(NamedTuple):
    delimiter: str  # A space stands for any run of spaces.
    quote: str  # It is empty if nothing is quoted.
    spaced: bool = True  # Spaces follow the delimiters, and are no part of the cells.

    def split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        delimiter = self.delimiter
        if delimiter == " ":
            lines = (line.strip(" ") for line in lines)
        elif len(delimiter) > 1:
            delimiter, lines = _UNIT_SEPARATOR, (x.replace(self.delimiter, _UNIT_SEPARATOR) for x in lines)
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced or delimiter == " ",
            strict=True,
        )

    def sample(self, lines: Lines) -> list[Row]:
        """The first rows that are not empty. A faulty one is reported when it is read."""
        ahead, rows = lines.ahead(), list[Row]()
        reader = self.split(ahead)
        while ahead.fill() and not ahead.is_sample(len(rows), lines.start):
            with suppress(csv.Error):
                if not is_empty(cells := next(reader)):
                    rows.append(Row(cells, ahead.number))
        return rows


def is_empty(cells: list[str]) -> bool:
    return not (cells and cells[0].strip(BLANKS)) and not "".join(cells).strip(BLANKS)


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells, above one if any row has more. Of equals, the first."""
    return max(
        (widths := Counter(len(row.cells) for row in rows)), key=lambda n: (n > 1, widths[n]), default=0
    )


def find_dialect(
    lines: Lines, delimiter: str | None, quote: str | None, has_header: Callable[[list[Row]], bool]
) -> tuple[Dialect, list[Row]]:
    """The delimiter shows the header, or else splits the first rows alike. If two do, that is an error."""
    first = "\n".join(lines.sample())
    present = [delimiter] if delimiter else [*(each for each in _DELIMITERS if each in first), " "]
    dialects = {each: Dialect(each, _quote_of(lines, each) if quote is None else quote) for each in present}
    samples = {each: dialect.sample(lines) for each, dialect in dialects.items()}
    with_header = [each for each, rows in samples.items() if has_header(rows)]
    chosen = delimiter or (with_header[0] if len(with_header) == 1 else _choose(samples))
    bare = re.sub(r'"[^"]*"', '""', first)
    if chosen == " " or 2 * bare.count(chosen + " ") > bare.count(chosen) or chosen + ' "' in bare:
        return dialects[chosen], samples[chosen]
    dialect = dialects[chosen]._replace(spaced=False)
    return dialect, dialect.sample(lines)


def _quote_of(lines: Lines, delimiter: str) -> str:
    """Many files with tabs or spaces quote nothing. A quotation mark where none may stand shows that."""
    if delimiter not in ("\t", " ", "::") or lines.data.find(b'"', lines.start) < 0:
        return '"'
    ahead = lines.ahead()
    reader = Dialect(delimiter, '"').split(ahead)
    try:
        # Spaces are tried for every file, and there the first lines must do.
        for count, _ in enumerate(reader):
            if delimiter == " " and ahead.is_sample(count, lines.start):
                break
    except csv.Error:
        # A cell that is open at the end may have been cut: by the block, or in a file that doubles its quotes.
        is_cut = not ahead.fill() and (lines.end < len(lines.data) or b'""' in lines.data)
        return '"' if is_cut else ""
    return '"'


def _rows_alike(rows: list[Row]) -> int:
    """How many rows have the usual width, if below any title most have."""
    widths, width = [len(row.cells) for row in rows], usual_width(rows)
    return (
        widths.count(width)
        if width > 1 and 2 * widths.count(width) > len(widths) - widths.index(width)
        else 0
    )


def _choose(samples: dict[str, list[Row]]) -> str:
    counts = {delimiter: _rows_alike(rows) for delimiter, rows in samples.items()}
    spaces = counts.pop(" ")
    if any("\n" in cell for each in counts if counts[each] for row in samples[each] for cell in row.cells):
        spaces = 0  # The lines inside a quoted cell, as of a vector that NumPy has wrapped, are no rows.
    most = max(counts.values(), default=0)
    if most == 0 or most == 1 < spaces:
        return " "
    best = [delimiter for delimiter, count in counts.items() if count == most]
    if "," in best:  # The commas of "a;0,5;1,5" are decimal.
        for other in best[:-1] + ([" "] if spaces >= most else []):
            if all(map(_OWNS_ITS_COMMAS.fullmatch, samples[other][-1].cells)):
                return other
    if best[0] == "\t":  # A tab is not part of a text, though it may follow another delimiter.
        *padded, _ = samples["\t"][-1].cells
        return next((d for d in best[1:] if padded and all(cell.endswith(d) for cell in padded)), "\t")
    if len(best) > 1:
        raise FileError(f"both {best[0]!r} and {best[1]!r} split every row alike; give the `delimiter`")
    return best[0]
