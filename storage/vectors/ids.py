"""Ids that pandas or a spreadsheet took for numbers. No lookup would find them as they were then written."""

import re
from collections.abc import Callable, Iterable

from storage.inputs.errors import FileError

WHOLE_FLOAT = re.compile(r"-?\d+\.0")  # pandas writes whole numbers so, once their column has had a gap.
_ROUNDED = re.compile(r"-?\d(\.\d+)?[eE]\+\d+|-?9\d{15}\.0")  # Past 9e15 a float has lost digits.
_FORMATTED = re.compile(rf"{_ROUNDED.pattern}|{WHOLE_FLOAT.pattern}|[1-9]\d{{0,2}}([.,\s]\d{{3}})+")


def id_reader(
    sample: Iterable[str], column: str, key_type: str | None, *, are_integers: bool = False
) -> Callable[[str], str] | None:
    """What restores or refuses each key of a column. It is None if the first keys show that none needs it.

    `column` is the column's name, and is empty for the lines of a key file. `are_integers` says that the table
    will hold the keys as integers.
    """
    keys = [key for key in sample if key.lower() not in ("", "nan")]
    are_floats = bool(keys) and (are_integers or all(map(WHOLE_FLOAT.fullmatch, keys)))
    are_numbers = bool(keys) and all(key.isdecimal() or _FORMATTED.fullmatch(key) for key in keys)
    # A spreadsheet also takes a code such as 12E45 for a number, and leaves the codes round it alone.
    are_ids = are_numbers or (column and any(map(_ROUNDED.fullmatch, keys)))
    is_checked = are_ids and not key_type and column.lower() not in ("word", "token", "term")

    def read(key: str) -> str:
        if not _FORMATTED.fullmatch(key):
            return key
        if is_checked and _ROUNDED.fullmatch(key):
            cause = "is a rounded number"
        elif are_floats and key.endswith(".0"):
            return key[:-2]
        elif is_checked:
            cause = "may have a mark for thousands or decimals"
        else:
            return key
        raise FileError(f"the key {key!r} {cause}; save the keys as text, or give str as `key_type`")

    return read if are_floats or is_checked else None
