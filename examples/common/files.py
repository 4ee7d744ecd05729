"""Takes some columns from delimited text, which `storage.CsvReader` reads."""

import csv
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

import storage

csv.field_size_limit(1 << 20)  # A text may be a whole article.
MISSING = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n"}
_IN_THOUSANDS = re.compile(r"0|[1-9]\d{0,2}([., \xa0\u202f]\d{3})*")


@functools.lru_cache(4096)
def name(cell: str) -> str:
    """A label or an id, which must not be empty. Spellings that look the same become the same."""
    if not cell:
        raise ValueError("a label or an id is empty")
    return " ".join(whole_id(cell).split())


def whole_id(cell: str) -> str:
    """Undoes what spreadsheets and pandas do to an id that they take for a number. Lost digits are an error."""
    if cell.isascii() and cell.isalnum():
        return cell
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d+|-?9\d{15}\.0", cell):  # Past 9e15 a float has lost digits.
        raise ValueError(f"the id {cell!r} has been rounded; save its column as text")
    if cell.endswith(".0") and cell[:-2].removeprefix("-").isdecimal():
        return cell[:-2]  # pandas writes whole numbers so, once a column has had a gap.
    return unicodedata.normalize("NFC", cell)


def thousands_mark(ids: Sequence[str], decimal: str | None) -> str:
    """The mark that sets off thousands, in a column of ids that a spreadsheet took for numbers. Else it is empty."""
    if not all(_IN_THOUSANDS.fullmatch(cell) for cell in ids if cell):
        return ""
    if (cell := next((cell for cell in ids if len(cell) > 3), None)) is None:
        return ""
    if cell[-4] in ".," and decimal is None:
        raise ValueError(
            f"in the id {cell!r} the {cell[-4]!r} may set off thousands; "
            f"give `decimal` as {cell[-4]!r} to keep it, or as the other mark to drop it"
        )
    return "" if cell[-4] == decimal else cell[-4]


def place_of(names: Sequence[str], *wanted: str) -> int:
    place, *others = storage.find_columns(names, *wanted)
    if others:
        raise ValueError(f"more than one column is named {names[place]!r}")
    return place


class Columns:
    """Some columns of a file, each chosen by a name or a number from 1, or else by one of its `usual` names.

    The header is the row with those names. If there is none, `header` must say whether the file has one.
    With `in_order`, a file without those names has the columns at its start, and by default no header.
    """

    def __init__(
        self,
        file: TextIO,
        chosen: Sequence[str | None],
        usual: Sequence[Sequence[str]],
        *,
        in_order: bool = False,
        **options: Any,
    ) -> None:
        wanted = [[one] if one else names for one, names in zip(chosen, usual, strict=True)]
        named = [names for names in wanted if not names[0].isdecimal()]
        self.reader = storage.CsvReader(file, names=named or usual, **options)
        if in_order:
            wanted = [[*names, str(number)] for number, names in enumerate(wanted, 1)]
        elif not self.reader.has_header and options.get("header") is None:
            first = ", ".join(repr(cell[:40]) for cell in self.reader.sample[0][:20])
            missing = " and ".join(" or ".join(map(repr, names)) for names in named or usual)
            raise ValueError(
                f"no row names the columns {missing}; the first has {first}. "
                "See --help for how to choose columns, and with numbers give --header or --no-header"
            )
        self.places = [place_of(self.reader.names, *names) for names in wanted]
        if len(set(self.places)) < len(wanted):
            raise ValueError("one column cannot serve two purposes")
        if not self.reader.sample:
            raise ValueError("there are no rows below the header")

    def read(self, parse: Callable[..., Any]) -> Iterator[Any]:
        """What `parse` makes of each row's cells. Its errors get the line."""
        for row in self.reader:
            try:
                yield parse(*[row[place].strip() for place in self.places])
            except ValueError as error:
                raise ValueError(f"line {self.reader.line}: {error}") from None
