"""Takes chosen columns from delimited text."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from storage.inputs.delimited import CsvReader, find_columns
from storage.inputs.text import Lines


def parse_id(cell: str) -> str:
    """Undoes what spreadsheets and pandas do to an id that they take for a number. Lost digits are an error."""
    if cell.isascii() and cell.isalnum():
        return cell
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d+|-?9\d{15}\.0", cell):  # Past 9e15 a float has lost digits.
        raise ValueError(f"the id {cell!r} has been rounded; save its column as text")
    if cell.endswith(".0") and cell[:-2].removeprefix("-").isdecimal():
        return cell[:-2]  # pandas writes whole numbers so, once a column has had a gap.
    return unicodedata.normalize("NFC", cell)


def find_column(names: Sequence[str], *wanted: str | int) -> int:
    """As `find_columns`, where only one column may match."""
    place, *others = find_columns(names, *wanted)
    if others:
        raise ValueError(f"more than one column is named {names[place]!r}")
    return place


class CsvColumns:
    """Some columns of a file, each chosen by a name or a number from 1, or else by one of its `usual` names.

    The header is the row with those names. If there is none, `header` must say whether the file has one.
    With `in_order`, a file without those names has the columns at its start, and by default no header.
    `options` are those of `CsvReader`, and `reader` is that reader.
    """

    def __init__(
        self,
        file: TextIO | Lines,
        chosen: Sequence[str | int | None],
        usual: Sequence[Sequence[str]],
        *,
        in_order: bool = False,
        **options: Any,
    ) -> None:
        wanted = [
            names if one in (None, "") else [str(one)] for one, names in zip(chosen, usual, strict=True)
        ]
        named = [names for names in wanted if not names[0].isdecimal()]
        self.reader = CsvReader(file, names=named or usual, **options)
        if in_order:
            wanted = [[*names, str(number)] for number, names in enumerate(wanted, 1)]
        elif not self.reader.has_header and options.get("header") is None:
            first = ", ".join(repr(cell[:40]) for cell in self.reader.sample[0][:20])
            missing = " and ".join(" or ".join(map(repr, names)) for names in named or usual)
            raise ValueError(
                f"no row names the columns {missing}; the first has {first}. "
                "Choose the columns by their names, or by numbers and give `header`"
            )
        self.places = [find_column(self.reader.names, *names) for names in wanted]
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
