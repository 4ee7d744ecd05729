"""Numbers as people write them in cells."""

import re
from collections.abc import Sequence
from contextlib import suppress

from storage.inputs.errors import FileError, excerpt

_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\s])\d{{3}}(\1\d{{3}})*(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # Its marks may set off thousands.
_USUAL = re.compile(r"-?\d+(\.\d+)?")  # Most cells are so, and need no parsing to tell.
_NAMES = {".": "points", ",": "commas"}


def _plain(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def parse(cell: str, decimal: str = ".") -> float | None:
    """None for anything but a number with this decimal mark."""
    text = _plain(cell)
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = text.replace(grouped[1], "")
    if "_" in text or ("," if decimal == "." else ".") in text:
        return None
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return bool(_USUAL.fullmatch(cell)) or parse(cell) is not None or parse(cell, ",") is not None


class Numbers:
    """The numbers of one file, which have one decimal mark. The first that shows it settles it."""

    def __init__(self, decimal: str | None, sample: Sequence[str], delimiter: str = " ") -> None:
        self.decimal, self._is_given, self._sample = decimal, decimal is not None, sample
        # Where decimals have commas, spreadsheets put semicolons between cells. There "1.234" may be 1234.
        self.usual = None if delimiter == ";" else "."

    def settle(self) -> str | None:
        """Takes the mark that most of the sample has, if any of it shows one, and returns it."""
        if self.decimal is None:
            commas = sum(map(_has_decimal_comma, self._sample))
            points = sum(
                "." in cell and not _EITHER.fullmatch(cell) and is_number(cell) for cell in self._sample
            )
            self.decimal = "," if commas > points else "." if points else None
        return self.decimal

    def one(self, cell: str) -> float:
        if not self._is_given and (either := _EITHER.fullmatch(_plain(cell))):
            self.decimal = self.settle() or self.usual
            if either[1] != self.decimal:
                raise FileError(
                    f"in {excerpt(cell)} the {either[1]!r} may mark decimals or thousands; give the `decimal` mark"
                )
        elif self.decimal is None and _has_decimal_comma(cell):
            self.decimal = ","
        if (value := parse(cell, self.decimal or ".")) is None:
            mark = f" with decimal {_NAMES[self.decimal or '.']}; see `decimal`" if is_number(cell) else ""
            raise FileError(f"{excerpt(cell)} is not a number{mark}")
        if self.decimal is None and "." in cell:
            self.decimal = "."
        return value

    def many(self, cells: list[str]) -> list[float]:
        joined = "".join(cells)
        if self.decimal and "_" not in joined and ("," if self.decimal == "." else ".") not in joined:
            with suppress(ValueError):
                return list(
                    map(float, cells if self.decimal == "." else [c.replace(",", ".") for c in cells])
                )
        return list(map(self.one, cells))


def _has_decimal_comma(cell: str) -> bool:
    return "," in cell and parse(cell) is None and parse(cell, ",") is not None
