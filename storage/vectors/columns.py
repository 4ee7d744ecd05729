"""Chooses the key and the values among the columns of a CSV or Parquet file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from storage.vectors.formats import MalformedError, Options, listing

KEY_NAME = re.compile(r"(.*[ _])?(key|id|word|token|term|name|item|entity|node|label|vocab)s?", re.IGNORECASE)
# pandas and R give these names to the row labels that they write beside the data.
INDEX_NAME = re.compile(r"|index|Unnamed: \d+|__index_level_\d+__|row\.names")
_NUMBERED = re.compile(r"(\D*)(\d{1,9})(\D*)")

Kind = Literal["text", "int", "float", "list", "other"]  # A "list" holds a whole vector in each cell.


class Column(NamedTuple):
    name: str | None  # It is None in a file without a header.
    kind: Kind


def choose_columns(columns: Sequence[Column], options: Options) -> tuple[int | None, list[int]]:
    """The place of the key, if there is one, and those of the values. Warns of whatever is left out."""
    names = [f"column {place + 1}" if c.name is None else c.name for place, c in enumerate(columns)]
    values = [place for wanted in options.value_columns for place in _find(wanted, names)]
    if options.key_column is not None:
        key: int | None = _find(options.key_column, names)[0]
    else:
        key = _find_key(columns, values, options)
    if not values:
        values = _find_values(columns, names, key, options)
        used = {key, *values}
        unused = [name for p, name in enumerate(names) if p not in used and not INDEX_NAME.fullmatch(name)]
        if unused and options.key_column is None and not options.has_key_file:
            keys = "row numbers" if key is None else repr(names[key])
            options.warn(
                f"the keys are {keys}, and {listing(unused)} is left out; see `key_column` and `value_columns`"
            )
    kinds = {columns[place].kind for place in values}
    if not (kinds <= {"int", "float"} or (kinds == {"list"} and len(values) == 1)) or key in values:
        raise MalformedError(
            f"`value_columns` must be columns of numbers, or one of vectors, not {listing([names[p] for p in values])}"
        )
    return key, values


def _find(wanted: str | int, names: list[str]) -> list[int]:
    """A name comes before a number, since pandas names its columns 0, 1, 2 and so on."""
    if isinstance(wanted, str):
        if wanted in names:
            return [names.index(wanted)]
        if found := [place for place, name in enumerate(names) if fnmatchcase(name, wanted)]:
            return found
    if str(wanted).isdecimal() and 1 <= int(wanted) <= len(names):
        return [int(wanted) - 1]
    raise MalformedError(f"there is no column {wanted!r}, only {listing(names)}")


def _find_key(columns: Sequence[Column], values: list[int], options: Options) -> int | None:
    free = [(place, column) for place, column in enumerate(columns) if place not in values]
    texts = [place for place, column in free if column.kind == "text"]
    named = [place for place, column in free if KEY_NAME.fullmatch(column.name or "")]
    index = [place for place, column in free if column.name is not None and INDEX_NAME.fullmatch(column.name)]
    index = [place for place in index if columns[place].kind != "other"]
    if options.has_key_file:
        return texts[0] if texts and columns[0].name is None else None
    # Text in the row labels was put there as the key. Numbers there are mostly row numbers.
    if ranked := [*(place for place in (*index, *named) if place in texts), *named, *texts, *index]:
        return ranked[0]
    if not free or free[0][0] != 0 or options.dim == len(columns):
        return None
    first = columns[0]
    if options.dim == len(columns) - 1:
        return 0
    return 0 if first.kind == "int" and not _NUMBERED.fullmatch(first.name or "") else None


def _find_values(columns: Sequence[Column], names: list[str], key: int | None, options: Options) -> list[int]:
    free = [p for p, name in enumerate(names) if p != key and not INDEX_NAME.fullmatch(name)]
    if lists := [place for place in free if columns[place].kind == "list"]:
        if len(lists) > 1:
            found = listing([names[place] for place in lists])
            raise MalformedError(f"the columns {found} all hold vectors; choose one with `value_columns`")
        return lists
    values = [place for place in free if columns[place].kind in ("int", "float")]
    if not values:
        raise MalformedError(f"none of the columns {listing(names)} holds numbers or vectors")

    # Names such as V1, V2, V3 tell the values from other numbers, such as a count, and give their order.
    series = defaultdict(list)
    for place in values:
        if match := _NUMBERED.fullmatch(columns[place].name or ""):
            series[match[1], match[3]].append((int(match[2]), place))
    longest = max(series.values(), key=len, default=[])
    whole = [place for place in values if columns[place].kind == "int"]
    if len(longest) > 1 and 2 * len(longest) >= len(values) and len(dict(longest)) == len(longest):
        values = [place for _, place in sorted(longest)]
        whole = [place for place in whole if place == values[0] and key is None]  # The first may hold ids.
    if 0 < len(whole) < min(len(values), 4) and options.dim is None:
        found = listing([names[place] for place in whole])
        options.warn(f"the whole numbers in {found} are taken for values; see `value_columns`")
    return values
