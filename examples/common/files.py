"""Ids and missing values in the cells of delimited text."""

import functools
import re
from collections.abc import Sequence

import storage

MISSING = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n"}
_IN_THOUSANDS = re.compile(r"0|[1-9]\d{0,2}([., \xa0\u202f]\d{3})*")


@functools.lru_cache(4096)
def name(cell: str) -> str:
    """A label or an id, which must not be empty. Spellings that look the same become the same."""
    if not cell:
        raise ValueError("a label or an id is empty")
    return " ".join(storage.parse_id(cell).split())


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
