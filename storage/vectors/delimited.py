"""Reads text with columns: CSV, TSV, and a matrix without keys.

The csv module splits the cells. Lines of just a key and numbers take the faster way of `text.read_text`.
"""

import csv
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from storage.vectors.columns import INDEX_NAME, KEY_NAME, Column, Kind, choose_columns
from storage.vectors.formats import (
    MAX_DIM,
    MAX_LINE_BYTES,
    Contents,
    MalformedError,
    Options,
    check_dim,
    decode_key,
    encode_key,
)
from storage.vectors.streams import Stream
from storage.vectors.text import MAX_QUOTED_LINES, Dialect, OpenQuoteError, fill, read_text

_DELIMITERS = "\t;|, "  # Of two that fit equally, the earlier is less likely to be part of a key.
_SAMPLE_ROWS, _SAMPLE_BYTES = 50, 1 << 17
_TITLE_ROWS = 10
_INTEGER = re.compile(r"\s*[-+\u2212]?\d+\s*")
_FLOAT = r"[-+\u2212]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+\u2212]?\d+)?|(?i:nan|inf|infinity))"
_DECIMAL_COMMA = re.compile(r"\s*[-+\u2212]?\d+,\d+(?:[eE][-+\u2212]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2},\d{3}\s*")
_NUMBER = re.compile(rf"\s*{_FLOAT}\s*|{_DECIMAL_COMMA.pattern}")
_BARE_LIST = re.compile(rf"\s*(?:{_FLOAT}(?:,\s*|\s+))++{_FLOAT}")
# Parentheses make a list only with a comma, since in accounts "(0.5)" is -0.5.
_BRACKETED_LIST = re.compile(rf"\s*(?:[\[{{]\s*{_FLOAT}[\s,\]}}]|\({_FLOAT}, )")
_SWAP_POINT_AND_COMMA = str.maketrans(",.", ".,")


class _Row(NamedTuple):
    cells: list[str]
    kinds: list[Kind]
    start: int  # So many lines of the file come before it.

    def count_values(self) -> int:
        lists = (cell for cell, kind in zip(self.cells, self.kinds, strict=True) if kind == "list")
        return self.kinds.count("int") + self.kinds.count("float") + sum(len(_list_fields(c)) for c in lists)


def _split(line: str, delimiter: str, spaced: bool) -> list[str]:
    if delimiter == " " and '"' not in line:
        return [cell for cell in line.rstrip("\r").split(" ") if cell]
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced, strict=True), [])
    except csv.Error as error:
        if delimiter in "\t ":  # Such files often quote nothing, and a key may be a quotation mark.
            return line.rstrip("\r").split(delimiter)
        if "end of data" in str(error):
            raise OpenQuoteError("a quotation mark is never closed") from None
        raise MalformedError(f"a quotation mark is unmatched, or a cell too long ({error})") from None


def _list_fields(cell: str) -> list[str]:
    return cell.strip().strip("[](){}").replace(",", " ").split()


def _kind(cell: str, delimiter: str) -> Kind:
    if _NUMBER.fullmatch(cell):
        return "int" if _INTEGER.fullmatch(cell) else "float"
    if _BRACKETED_LIST.match(cell):
        return "list"
    # In "user|17 0.5 0.25" and in "user 17,0.5,0.25" the 17 belongs to the key.
    if (delimiter != " " or "," in cell) and _BARE_LIST.fullmatch(cell.rstrip()):
        is_clear = delimiter == "\t" or (delimiter != " " and "," in cell) or "." in _list_fields(cell)[0]
        return "list" if is_clear else "text"
    return "text" if cell.strip() else "other"


class _Sample:
    """The first rows of a file, as one delimiter would split them."""

    def __init__(self, lines: list[str], delimiter: str) -> None:
        self.delimiter = delimiter
        after = [b for line in lines[:_SAMPLE_ROWS] for b in re.findall(f"[{delimiter}](.)", line[-200:])]
        self.spaced = delimiter == " " or 2 * after.count(" ") > len(after)
        self.rows = list(islice(self._rows(lines), _SAMPLE_ROWS))
        counts = [row.count_values() for row in self.rows]
        self.first_numbers = next((place for place, count in enumerate(counts) if count), len(counts))
        data = counts[self.first_numbers :]
        is_table = 2 * data.count(0) < len(data) and self.first_numbers <= max(len(data), _TITLE_ROWS)
        self.score = sum(counts) if is_table else 0  # The delimiter that gives the most values is chosen.

    def _rows(self, lines: list[str]) -> Iterator[_Row]:
        start = tries = 0
        for stop in range(1, len(lines) + 1):
            if stop > start + 1 and '"' not in lines[stop - 1]:
                continue
            try:
                cells = _split("\n".join(lines[start:stop]), self.delimiter, self.spaced)
            except OpenQuoteError:
                if (tries := tries + 1) > MAX_QUOTED_LINES:
                    return
                continue
            except MalformedError:
                cells = []
            if len(cells) > 2 * MAX_DIM:  # Such a line is refused before each of its cells is examined.
                check_dim(len(cells) - 1)
            if any(cell.strip() for cell in cells):
                yield _Row(cells, [_kind(cell, self.delimiter) for cell in cells], start)
            start, tries = stop, 0

    def column_kind(self, place: int, first: int) -> Kind:
        """Lenient, so that faulty cells are reported, and do not turn a column of values into one of text."""
        rows = self.rows[first:]
        kinds = [row.kinds[place] for row in rows if place < len(row.kinds) and row.kinds[place] != "other"]
        numbers = kinds.count("int") + kinds.count("float")
        if not kinds:
            return "other" if rows else "float"
        if 2 * kinds.count("list") > len(kinds):
            return "list"
        # Many keys are numbers, and the first column is where keys are expected.
        floats = kinds.count("float")
        mostly = 2 * floats > len(kinds) if place == 0 else max(2 * numbers, 5 * floats) >= len(kinds)
        if numbers == len(kinds) or mostly:
            return "float" if "float" in kinds else "int"
        return "text"


def _is_numbered_header(sample: _Sample, place: int, options: Options) -> bool:
    """Whether a row such as "word,0,1,2" names the columns, as pandas writes it, or is a vector."""
    row, below = sample.rows[place], sample.rows[place + 1 :]
    cells = [cell.strip() for cell in row.cells]
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9]
    names = [cell for cell in cells if not cell.isdecimal()]
    counts_up = numbers and numbers[0] in (0, 1) and all(b == a + 1 for a, b in pairwise(numbers))
    if not counts_up or {"float", "list"} & {*row.kinds}:
        return False
    if KEY_NAME.fullmatch(cells[0]) or INDEX_NAME.fullmatch(cells[0]):
        return numbers[0] == 0 or len(numbers) > 2
    if not below or len(numbers) < (2 if numbers[0] == 0 else 4):
        return False
    fractions = 2 * sum("float" in other.kinds for other in below) > len(below)
    if fractions and numbers[0] == 0 and (not names or sample.delimiter not in "\t "):
        return True
    doubt = f"line {row.start + 1} counts up like column numbers, and is taken for"
    if fractions and len(numbers) > 2:
        options.warn(f"{doubt} a header; if it is a vector, give `header=False`")
        return True
    if fractions or len(numbers) > 2:
        options.warn(f"{doubt} a vector; see `header=True`")
    return False


def _find_header(sample: _Sample, options: Options) -> int | None:
    """The place of the header among the rows. It lies below any title."""
    first = sample.first_numbers
    if options.header is False or first == len(sample.rows):
        return None
    if options.header is None and _is_numbered_header(sample, first, options):
        return first
    kinds = sample.rows[first].kinds
    fewest_names = max(len(kinds) - kinds.count("other") - 1, 2)
    most_cells = len(kinds) + (sample.delimiter != " ")
    for place in reversed(range(first)):
        cells = sample.rows[place].cells
        if len({cell.strip() for cell in cells} - {""}) >= fewest_names and len(cells) <= most_cells:
            return place
    return max(first - 1, 0) if options.header else None


def _find_columns(sample: _Sample, header: int | None, first: int) -> tuple[list[Column], int]:
    """The columns, and the number of cells in a row, which counts empty ones at its end too."""
    width = statistics.mode(len(row.cells) for row in sample.rows[first:] or sample.rows[-1:])
    if header is None:
        columns = [Column(None, sample.column_kind(place, first)) for place in range(width)]
        while columns[-1].kind == "other":
            columns.pop()
        return columns, width
    names = [cell.strip().removeprefix("# ") for cell in sample.rows[header].cells]
    if len(names) == width - 1 and sample.column_kind(width - 1, first) != "other":
        names.insert(0, "")  # R leaves out the name of the first column.
    return [Column(name, sample.column_kind(place, first)) for place, name in enumerate(names)], len(names)


def _is_glove(sample: _Sample, columns: list[Column], glove_dim: int, options: Options) -> bool:
    """Whether text without a header is better read as a key, which may hold anything, and then numbers."""
    if not glove_dim or sample.delimiter not in "\t " or options.format is not None:
        return False
    decimal_commas = sum(any(map(_DECIMAL_COMMA.fullmatch, row.cells[1:])) for row in sample.rows)
    inner_numbers = sum(column.kind == "float" for column in columns[1:])
    has_faulty_cells = sample.delimiter == "\t" and inner_numbers > glove_dim and options.dim is None
    says_keyless = options.has_key_file or options.dim == len(columns)
    looks_keyless = columns[0].kind == "float" and options.dim is None
    is_keyless = (says_keyless or looks_keyless) and all(c.kind in ("int", "float") for c in columns)
    return not (2 * decimal_commas > len(sample.rows) or has_faulty_cells or is_keyless)


@dataclass
class _Layout:
    delimiter: str
    spaced: bool
    width: int
    key: int | None
    values: list[int]
    is_list: bool
    decimal_comma: bool

    def fields(self, cells: list[str]) -> list[str]:
        if self.is_list:
            return _list_fields(cells[self.values[0]])
        if self.decimal_comma:  # A point then marks thousands or is a slip, and as a comma it is refused.
            return [cells[place].translate(_SWAP_POINT_AND_COMMA) for place in self.values]
        return [cells[place] for place in self.values]

    def parse(self, line: bytes, row: np.ndarray) -> bytes | None:
        cells = _split(decode_key(line), self.delimiter, self.spaced)
        if not any(map(str.strip, cells)):
            return None
        if len(cells) <= max(self.key or 0, *self.values) or any(map(str.strip, cells[self.width :])):
            advice = f"; put quotes round a key that holds {self.delimiter!r}" * (len(cells) > self.width)
            raise MalformedError(f"expected {self.width} cells, found {len(cells)}{advice}")
        fields = self.fields(cells)
        if len(fields) != len(row):
            raise MalformedError(f"expected {len(row)} values, found {len(fields)}")
        fill(row, [field.encode("utf-8", "surrogateescape") for field in fields])
        key = "" if self.key is None else cells[self.key]
        if "\n" in key and re.match(rf".*(?:[{self.delimiter}]{_FLOAT}){{{len(row)}}}\r?\n", key):
            raise MalformedError("a quotation mark is unmatched, so that a key would hold whole rows")
        return encode_key(key)


def read(stream: Stream, options: Options, *, glove_dim: int) -> Contents | None:
    """None for text without columns. `glove_dim` is the count of numbers that end the usual line."""
    head = stream.peek(MAX_LINE_BYTES)
    end = head.find(b"\n", _SAMPLE_BYTES)
    raw_lines = (head if end < 0 else head[:end]).split(b"\n")
    lines = list(map(decode_key, raw_lines))
    delimiters = [d for d in ("\t" if options.format == "tsv" else _DELIMITERS) if d.encode() in head[:end]]
    sample = max((_Sample(lines, d) for d in delimiters), key=lambda sample: sample.score, default=None)
    if sample is None or not sample.score:
        return None

    header = _find_header(sample, options)
    first = sample.first_numbers if header is None else header + 1
    rows = sample.rows[first:]
    columns, width = _find_columns(sample, header, first)
    is_plain = header is None and not (options.key_column or options.value_columns)
    if is_plain:
        _warn_of_integer_keys(rows, columns, options)
        if _is_glove(sample, columns, glove_dim, options):
            if all(re.match(r'".+"\s', lines[row.start]) for row in sample.rows):
                options.warn("the keys keep their quotation marks; give csv as `format` to drop them")
            return None

    key, values = choose_columns(columns, options)
    cells = [row.cells[place] for row in rows for place in values if place < len(row.cells)]
    layout = _Layout(
        sample.delimiter,
        sample.spaced,
        width,
        key,
        values,
        is_list=columns[values[0]].kind == "list",
        decimal_comma=any(_DECIMAL_COMMA.fullmatch(c) and not _THOUSANDS.fullmatch(c) for c in cells),
    )
    dim = statistics.mode(len(_list_fields(cell)) for cell in cells) if layout.is_list else len(values)
    check_dim(dim)
    if key is None and is_plain and not options.has_key_file and options.dim is None:
        options.warn(
            "the file has no keys, so the rows are numbered from 0; give `key_file`, "
            f"or if the first column holds the keys, `dim` {dim - 1}"
        )
    if header is None and first:
        options.warn(f"the text above line {rows[0].start + 1} is skipped as a title")

    skipped = rows[0].start if header is None else sample.rows[header].start + 1
    stream.read(sum(len(line) + 1 for line in raw_lines[:skipped]))
    is_usual = key in (0, None) and values == list(range(key is not None, width))
    dialect = Dialect(ord(sample.delimiter), keyed=key == 0, padded=True, quoted=True)
    batches = read_text(
        stream,
        dim,
        options.precision,
        first_line=skipped + 1,
        dialect=dialect if is_usual and not (layout.is_list or layout.decimal_comma) else None,
        parse=layout.parse,
        header=b"" if header is None else raw_lines[skipped - 1].removesuffix(b"\r"),
    )
    format = "tsv" if sample.delimiter == "\t" else "csv"
    return Contents(format, dim, None, batches, _key_type(columns, key, rows))


def _warn_of_integer_keys(rows: list[_Row], columns: list[Column], options: Options) -> None:
    """Whole numbers in the first column are mostly ids, but a matrix of counts or pixels has them too."""
    if options.dim or options.key_type or options.has_key_file or len(columns) < 3:
        return
    kinds = {column.kind for column in columns}
    keys_repeat = 2 * len({row.cells[0] for row in rows}) <= len(rows)
    if kinds == {"int"} or (kinds == {"int", "float"} and columns[0].kind == "int" and keys_repeat):
        options.warn(
            f"the first column is taken for the keys; if it holds values, give `dim` {len(columns)}, "
            f"and if it holds keys, `dim` {len(columns) - 1}"
        )


def _key_type(columns: list[Column], key: int | None, rows: list[_Row]) -> str | None:
    """Text cannot say that "7" is a number. So the name `id`, which `export_vectors` gives integers, does."""
    if key is None:
        return None
    keys = [row.cells[key] for row in rows if key < len(row.cells)]
    is_id = columns[key].name == "id" and all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", key) for key in keys)
    return "int" if is_id else "str"
