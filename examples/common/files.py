"""Reads CSV files as people and spreadsheets save them."""

import csv
import functools
import math
import re
import statistics
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from common.text import open_text

DELIMITERS = ("\t", "::", ";", "|", ",")  # Of two that fit equally, the earlier is rarer inside a cell.
MAX_TITLE_LINES = 30
MAX_CELL = 1 << 20
_SAMPLE_ROWS = 100
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n"}
_OTHER_FORMATS = {
    r'\s*\[?\s*\{\s*"': "JSON; convert it to CSV, as with pandas.read_json",
    r"(?i)\s*<(\?xml|!doctype|html)": "XML or a web page; download or save the data as CSV",
    r"(?i)(\s*%.*\n)*\s*@relation ": "ARFF; convert it to CSV, as with scipy.io.arff",
}


@functools.lru_cache(4096)
def name(cell: str) -> str:
    """A label or an id, which must not be empty. Spellings that look the same become the same."""
    if not cell:
        raise ValueError("is empty")
    if cell.endswith(".0") and cell[:-2].removeprefix("-").isdecimal():
        return cell[:-2]  # pandas writes whole numbers so, once a column has had a gap.
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def number(cell: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"is {cell!r}, where the comma may mark decimals or thousands; write it without")
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"is {cell[:40]!r}, not a number")
    return value


class Column(NamedTuple):
    """The names that a column may have, the preferred one first, and how to read its cells.

    A name that is not in the header may be the column's number, from 1.
    """

    names: Sequence[str]
    parse: Callable[[str], Any] = str
    may_be_missing: bool = False  # Whether a few rows without this value are left out. For one column only.


class _Layout(NamedTuple):
    start: int  # The number of lines above the header, or above the first row if there is none.
    delimiter: str
    places: list[int]


_Row = tuple[int, int, list[str]]  # The numbers of its first and last line, and its cells.


def read_lines(path: str, encoding: str | None = None) -> list[str]:
    with open_text(path, encoding) as file:
        return file.readlines()


def read_csv(
    path: str, *columns: Column, header: bool = True, encoding: str | None = None
) -> list[list[Any]]:
    """The values of each column. The delimiter is found, and so is the header, below any title."""
    return parse_csv(path, read_lines(path, encoding), *columns, header=header)


def parse_csv(path: str, lines: list[str], *columns: Column, header: bool = True) -> list[list[Any]]:
    """`read_csv`, for a file that has been read."""
    if not any(map(str.strip, lines)):
        raise ValueError(f"{path} is empty")
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, "".join(lines[:_SAMPLE_ROWS])):
            raise ValueError(f"{path} is {what}")
    csv.field_size_limit(MAX_CELL)
    layout = (_find_header(path, lines, columns) if header else None) or _find_delimiter(path, lines, columns)
    if len(set(layout.places)) < len(columns):
        raise ValueError(f"{path}: one column cannot serve two purposes")
    notes: list[str] = []
    try:
        values = _read_rows(lines, layout, columns, header, notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=1)
    return values


def _plain(title: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", unicodedata.normalize("NFKC", title)).casefold()


def _rows(lines: list[str], layout: _Layout, *, quoted: bool, most: int = 0) -> Iterator[_Row]:
    """The rows that are not blank. Without quoting there are `most` cells at most, the last taking the rest."""
    start, delimiter, _ = layout
    reader: Any = (text.split(delimiter.strip(" ") or None, most - 1) for text in lines[start:])
    if quoted:
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            cells, last_line = list(map(str.strip, row)), start + reader.line_num if quoted else line
            if any(cells) and cells != ["\x1a"]:  # DOS ends a file with Ctrl-Z.
                yield line, last_line, cells
            line = last_line + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: a quotation mark is unmatched, or a cell too long ({error})"
        ) from None


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    """A first look at some lines, which stray quotation marks do not stop."""
    lines = [line[: MAX_CELL // _SAMPLE_ROWS] for line in lines]
    if delimiter == "::" or (delimiter == "\t" and len(lines) > 1):
        return [line.rstrip("\n").split(delimiter) for line in lines if line.strip()]
    return [
        row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if "".join(row).strip()
    ]


def _find_header(path: str, lines: list[str], columns: Sequence[Column]) -> _Layout | None:
    """None if the columns are only numbered, so that no name tells the header."""
    closest: tuple[int, list[str], Column] | None = None
    filled = ((start, line) for start, line in enumerate(lines) if line.strip())
    named = [column for column in columns if not column.names[0].isdecimal()]
    for start, line in islice(filled, MAX_TITLE_LINES if named else 1):
        for delimiter in reversed(DELIMITERS):
            titles = next(iter(_cells([line], delimiter)), [])
            plain = [_plain(title) for title in titles]
            found = [next((n for n in map(_plain, c.names) if n in plain), None) for c in columns]
            places = [
                plain.index(title) if title is not None else _place(column, len(titles) if named else 0)
                for column, title in zip(columns, found, strict=True)
            ]
            if None not in places:
                if twice := [title for title in found if plain.count(title) > 1]:
                    raise ValueError(f"{path}: line {start + 1}: two columns are named {twice[0]!r}")
                return _Layout(start, delimiter, places)
            score = 2 * (len(places) - places.count(None)) + (len(titles) > 1)
            if closest is None or score > closest[0]:
                closest = score, titles, columns[places.index(None)]
    if not named:
        return None
    _, titles, missing = closest
    raise ValueError(
        f"{path} has no column named {' or '.join(map(repr, missing.names))}; its header seems to be "
        f"{', '.join(repr(title[:40]) for title in titles[:20])} (see --help for how to name other columns; "
        "if the file has no header, give --no-header and the columns' numbers)"
    )


def _place(column: Column, width: float) -> int | None:
    wanted = column.names[0]
    return int(wanted) - 1 if wanted.isdecimal() and 1 <= int(wanted) <= width else None


def _find_delimiter(path: str, lines: list[str], columns: Sequence[Column]) -> _Layout:
    """For numbered columns: the delimiter that gives most rows enough cells, and the same number."""
    places = [_place(column, math.inf) for column in columns]
    if None in places:
        wanted = columns[places.index(None)].names[0]
        raise ValueError(f"{path}: without a header, a column is a number from 1, not {wanted!r}")
    regularity, widest = {}, 1
    for delimiter in DELIMITERS:
        widths = list(map(len, _cells(lines[:_SAMPLE_ROWS], delimiter))) or [1]
        if statistics.median_low(widths) > 1 and widths.count(1) <= max(2, len(widths) // 10):
            usual = statistics.mode(widths)
            regularity[delimiter] = usual > max(places), round(widths.count(usual) / len(widths), 1)
            widest = max(widest, usual)
    if 1 < widest <= max(places):
        raise ValueError(f"{path} has {widest} columns, so there is no column {max(places) + 1}")
    return _Layout(0, max(regularity, key=regularity.get, default=" "), places)


def _is_quoted(lines: list[str], layout: _Layout, notes: list[str]) -> bool:
    """Many tab-separated files do not quote, so that a text may start or end with a quotation mark."""
    delimiter = layout.delimiter
    if delimiter in ("::", " ") or not any('"' in line for line in lines):
        return False
    try:
        for line, last_line, cells in _rows(lines, layout, quoted=True):
            spanned = [text for text in lines[line - 1 : last_line] if text.strip()]
            if len(spanned) > 1 and all(_is_full_row(text, delimiter, len(cells)) for text in spanned):
                if delimiter == "\t":
                    notes.append(
                        f"the quotation mark in line {line} would join whole rows, so quotes are read as text"
                    )
                    return False
                if len(spanned) > 2:
                    notes.append(
                        f"lines {line} to {last_line} look like rows, but quotation marks join them into one"
                    )
                    break
    except ValueError:
        return delimiter != "\t"
    return True


def _is_full_row(line: str, delimiter: str, width: int) -> bool:
    cells = [cell.strip('" \n') for cell in line.split(delimiter)]
    return len(cells) == width and sum(map(bool, cells)) > 1


def _fit_header(header: list[str], places: list[int], sample: list[list[str]]) -> tuple[list[str], list[int]]:
    """The header and the columns' places, made to fit rows that all have more cells than the header."""
    if len(header) <= max(places):
        raise ValueError(
            f"the header has no column {max(places) + 1}; if the first line is a title, remove it"
        )
    extra = len(sample[0]) - len(header)
    if len(sample) < 2 or extra <= 0 or len(set(map(len, sample))) > 1:
        return header, places
    if extra == 1 and all(cells[0] == str(n) for n, cells in enumerate(sample, 1)):
        # R numbers the rows in a first column that has no name.
        return ["row", *header], [place + 1 for place in places]
    return header + [""] * extra, places


def _read_rows(
    lines: list[str], layout: _Layout, columns: Sequence[Column], has_header: bool, notes: list[str]
) -> list[list[Any]]:
    """The values of each column. Warnings go to `notes`."""
    places, last = layout.places, max(layout.places)
    ends_in_text = layout.delimiter == " " and columns[places.index(last)].parse is str
    rows = _rows(lines, layout, quoted=_is_quoted(lines, layout, notes), most=last + 1 if ends_in_text else 0)
    header = next(rows, (0, 0, []))[2] if has_header else []
    # Files that were joined repeat the header.
    first, rest = header[:1], header[1:]
    rows = (row for row in rows if row[2][1:] != rest or [row[2][0].lstrip("\ufeff")] != first)
    first_rows = list(islice(rows, _SAMPLE_ROWS))
    sample = [cells for _, _, cells in first_rows]
    if not sample:
        raise ValueError("there are no rows below the header")
    if has_header:
        header, places = _fit_header(header, places, sample)
        by_number = all(column.names[0].isdecimal() for column in columns)
        if by_number and any(cells[p : p + 1] == [header[p]] for cells in sample for p in places):
            notes.append("the first line looks like a row, but is taken for the header; see --no-header")
    else:
        header = [f"column {place + 1}" for place in range(max(statistics.mode(map(len, sample)), last + 1))]
    return _parse_rows(chain(first_rows, rows), header, columns, layout._replace(places=places), notes)


def _parse_rows(
    rows: Iterator[_Row], header: list[str], columns: Sequence[Column], layout: _Layout, notes: list[str]
) -> list[list[Any]]:
    last = max(layout.places)
    width = max(last, *(place for place, title in enumerate(header) if title)) + 1
    values: list[list[Any]] = [[] for _ in columns]
    wanted = list(zip(columns, layout.places, values, strict=True))
    optional = next((place for column, place, _ in wanted if column.may_be_missing), None)
    left_out: list[int] = []
    has_unnamed = False
    for line, _, cells in rows:
        if len(cells) == last == optional:
            cells.append("")
        if len(cells) <= last or any(cells[len(header) :]):
            advice = f"; put quotes round a value that holds {layout.delimiter!r}" * (len(cells) > width)
            raise ValueError(f"line {line}: expected {width} cells, found {len(cells)}{advice}")
        if not has_unnamed and any(cells[width:]):
            has_unnamed = True
            notes.append(f"cells in columns without a name are left out, as in line {line}")
        if optional is not None and cells[optional].lower() in _MISSING:
            left_out.append(line)
            continue
        for column, place, found in wanted:
            try:
                found.append(column.parse(cells[place]))
            except ValueError as error:
                raise ValueError(f"line {line}: {header[place]!r} {error}") from None
    if left_out:
        count = len(left_out) + len(values[0])
        title, line = header[optional], left_out[0]
        message = f"{len(left_out):,} of {count:,} rows have no value for {title!r}, as in line {line}"
        if 2 * len(left_out) >= count:
            raise ValueError(f"{message}; remove them, or choose another column")
        notes.append(f"{message}, and are left out")
    return values
