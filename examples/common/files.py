"""Reads text and CSV files as people and spreadsheets save them."""

import codecs
import csv
import functools
import io
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TextIO

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 30
MAX_CELL = 1 << 20
_NOT_TEXT = {
    (
        b"PK\x03\x04",
        b"\xd0\xcf\x11\xe0",
    ): "a spreadsheet or an archive; save or unpack it as plain text or CSV",
    (b"\x1f\x8b\x08", b"BZh91AY", b"\xfd7zXZ"): "compressed; unpack it first",
}


def _as_windows_1252(error: UnicodeDecodeError) -> tuple[str, int]:
    warnings.warn("a file is not UTF-8; its other bytes are read as Windows-1252", stacklevel=1)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


def open_text(path: str) -> TextIO:
    """Opens UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""
    file = open(path, "rb")  # noqa: SIM115
    head = file.peek(4096)
    fault = next((fault for starts, fault in _NOT_TEXT.items() if head.startswith(starts)), None)
    encoding = None if fault else _encoding(head)
    if encoding is None:
        file.close()
        raise ValueError(f"{path} is {fault or 'not a text file'}")
    return io.TextIOWrapper(file, encoding, "windows-1252" if encoding == "utf-8-sig" else "replace")


def _encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"([^\0]\0){4}", head):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){4}", head):
        return "utf-16-be"
    return None if head[:256].count(0) > 2 else "utf-8-sig"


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
    """The names that a column may have, the preferred one first, and how to read its cells."""

    names: Sequence[str]
    parse: Callable[[str], Any] = str


def read_csv(path: str, *columns: Column) -> list[list[Any]]:
    """The values of each column. The delimiter is found, and so is the header, below any title."""
    with open_text(path) as file:
        lines = file.readlines()
    csv.field_size_limit(MAX_CELL)
    start, delimiter, places = _find_header(path, lines, columns)
    try:
        return _read_rows(lines, start, delimiter, places, columns, csv.QUOTE_MINIMAL)
    except ValueError as error:
        if delimiter == "\t" and isinstance(error.__cause__, csv.Error):
            # Many tab-separated files do not quote, so a text may start with a quotation mark.
            try:
                return _read_rows(lines, start, delimiter, places, columns, csv.QUOTE_NONE)
            except ValueError:
                pass
        raise ValueError(f"{path}: {error}") from None


def _plain(title: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", unicodedata.normalize("NFKC", title)).casefold()


def _find_header(path: str, lines: list[str], columns: Sequence[Column]) -> tuple[int, str, list[int]]:
    """The header's line, the delimiter, and the place of each column."""
    closest: tuple[int, list[str], Column] | None = None
    filled = ((start, line) for start, line in enumerate(lines) if line.strip())
    for start, line in islice(filled, MAX_TITLE_LINES):
        for delimiter in DELIMITERS:
            titles = next(csv.reader([line[:MAX_CELL]], delimiter=delimiter, skipinitialspace=True))
            plain = [_plain(title) for title in titles]
            found = [next((n for n in map(_plain, c.names) if n in plain), None) for c in columns]
            if None not in found:
                if twice := [title for title in found if plain.count(title) > 1]:
                    raise ValueError(f"{path}: line {start + 1}: two columns are named {twice[0]!r}")
                if len(set(found)) < len(found):
                    raise ValueError(f"{path}: one column cannot serve two purposes: {', '.join(found)}")
                return start, delimiter, [plain.index(title) for title in found]
            score = 2 * (len(found) - found.count(None)) + (len(titles) > 1)
            if closest is None or score > closest[0]:
                closest = score, titles, columns[found.index(None)]
    if closest is None:
        raise ValueError(f"{path} is empty")
    _, titles, missing = closest
    raise ValueError(
        f"{path} has no column named {' or '.join(map(repr, missing.names))}; its header seems to be "
        f"{', '.join(repr(title[:40]) for title in titles[:20])} (see --help for how to name other columns)"
    )


def _read_rows(
    lines: list[str], start: int, delimiter: str, places: list[int], columns: Sequence[Column], quoting: int
) -> list[list[Any]]:
    reader = csv.reader(
        lines[start:], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    values: list[list[Any]] = [[] for _ in columns]
    wanted = list(zip(columns, places, values, strict=True))
    line, last = start + 1, max(places)
    try:
        header = [cell.strip() for cell in next(reader)]
        width = max(place for place, title in enumerate(header) if title) + 1
        line = start + reader.line_num + 1
        for row in reader:
            cells = list(map(str.strip, row))
            # Files that were joined repeat the header, and DOS ends a file with Ctrl-Z.
            if any(cells) and cells != ["\x1a"] and [cells[0].lstrip("\ufeff"), *cells[1:]] != header:
                if len(cells) <= last or any(cells[width:]):
                    advice = f"; put quotes round a value that holds {delimiter!r}" * (len(cells) > width)
                    raise ValueError(f"line {line}: expected {width} cells, found {len(cells)}{advice}")
                for column, place, found in wanted:
                    try:
                        found.append(column.parse(cells[place]))
                    except ValueError as error:
                        raise ValueError(f"line {line}: {header[place]!r} {error}") from None
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: a quotation mark is unmatched, or a cell too long ({error})"
        ) from error
    if not values[0]:
        raise ValueError("there are no rows below the header")
    return values
