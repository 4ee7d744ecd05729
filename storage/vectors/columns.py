"""Chooses the key and the values among the columns of a CSV or Parquet file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal

from storage.inputs.delimited import find_columns
from storage.inputs.errors import FileError, some
from storage.vectors.formats import Options
from storage.vectors.ids import WHOLE_FLOAT

KEY_NAME = re.compile(
    r"(.*[ _])?(key|id|word|token|term|name|user|item|entity|node|label|vocab)s?", re.IGNORECASE
)
# pandas and R give these names to the row labels that they write beside the data.
INDEX_NAME = re.compile(r"|index|Unnamed: \d+|__index_level_\d+__|row\.names", re.IGNORECASE)
_STATISTIC_NAME = re.compile(
    r"(.*[ _])?(count|freq\w*|weight|score|rank|norm|cluster|class|idf)s?", re.IGNORECASE
)
_NUMBERED = re.compile(r"(\D*)(\d{1,9})(\D*)")

Kind = Literal["text", "int", "float", "list", "other"]  # A "list" holds a whole vector in each cell.


def choose_columns(
    names: Sequence[str], kinds: Sequence[Kind], options: Options, sample: Iterable[Sequence[str]] = ()
) -> tuple[int | None, list[int]]:
    """The place of the key, if the file has one, and those of the values. `sample` has the first rows."""
    values = [place for wanted in options.value_columns for place in find_columns(names, wanted)]
    key = None if options.has_key_file else find_key(names, kinds, options.key_column, values)
    if key is None and not options.has_key_file and kinds[0] == "int" and 0 not in values:
        key = None if options.dim == len(names) or _NUMBERED.fullmatch(names[0]) else 0
    values = values or _find_values(names, kinds, key, options)
    lists = sum(kinds[place] == "list" for place in values)
    if key in values or (lists and len(values) > 1):
        raise FileError(
            f"`value_columns` must be columns of numbers, or one of vectors, not {some(names[p] for p in values)}"
        )
    is_settled = lists or options.has_key_file or options.value_columns or options.dim
    if key is None and not is_settled and not names[values[0]][-1:].isdecimal():
        _refuse_ids_as_values(names[values[0]], [[row[p] for p in values if p < len(row)] for row in sample])
    return key, values


def _refuse_ids_as_values(name: str, rows: list[list[str]]) -> None:
    """pandas stores whole numbers as floats, once their column has had a gap."""
    firsts = {cell for row in rows for cell in row[:1]}
    are_whole = len(firsts) > 1 and all(map(WHOLE_FLOAT.fullmatch, firsts))
    if are_whole and not all(map(WHOLE_FLOAT.fullmatch, chain(*rows))):
        raise FileError(f"{name!r} may hold keys or values; give the `key_column` or the `value_columns`")


def find_key(
    names: Sequence[str], kinds: Sequence[Kind], wanted: str | int | None, values: Sequence[int] = ()
) -> int | None:
    taken = set(values)
    free = [
        place for place, kind in enumerate(kinds) if place not in taken and (kind != "other" or not place)
    ]
    texts = [place for place in free if kinds[place] == "text"]
    index = [place for place in free if INDEX_NAME.fullmatch(names[place])]
    named = [place for place, name in enumerate(names) if place not in taken and KEY_NAME.fullmatch(name)]
    # Text in the row labels was put there as the key. Numbers there are mostly row numbers.
    found = [place for place in index if place in texts] or named or texts or index
    if wanted is not None:
        found = find_columns(names, "0" if wanted == 0 else wanted)
    if len(found) > 1:
        raise FileError(f"any of {some(names[p] for p in found)} may hold the keys; give the `key_column`")
    return found[0] if found else None


def _find_values(names: Sequence[str], kinds: Sequence[Kind], key: int | None, options: Options) -> list[int]:
    free = [place for place, name in enumerate(names) if place != key and not INDEX_NAME.fullmatch(name)]
    if lists := [place for place in free if kinds[place] == "list"]:
        if len(lists) > 1:
            found = some(names[place] for place in lists)
            raise FileError(f"the columns {found} all hold vectors; choose one with `value_columns`")
        return lists
    numbers = [place for place in free if kinds[place] in ("int", "float")]
    if not numbers:
        raise FileError(
            f"none of the columns {some(names, 20)} holds numbers or vectors; see `value_columns`"
        )

    # Names such as V1, V2, V3 tell the values from other numbers, such as a count, and give their order.
    series = defaultdict(list)
    for place in free:
        if match := _NUMBERED.fullmatch(names[place].lower()):
            series[match[1], match[3]].append((int(match[2]), place))
    longest = max(series.values(), key=len, default=[])
    numbered = [place for _, place in sorted(longest)]
    whole = {place for place in numbers if kinds[place] == "int"}
    others = {p for p in numbers if _STATISTIC_NAME.fullmatch(names[p]) or KEY_NAME.fullmatch(names[p])}
    if len(numbered) > 1 and not set(numbered).isdisjoint(numbers):
        counts = {place for place in whole if not _NUMBERED.fullmatch(names[place])}
        values, doubtful = numbered, set(numbers) - set(numbered) - counts - others
    else:
        values, doubtful = numbers, others | (whole if len(whole) < len(numbers) else set())
    if doubtful and options.dim != len(values):
        found = some(names[place] for place in sorted(doubtful))
        raise FileError(
            f"the numbers in {found} may or may not be part of the vectors; give the `value_columns`"
        )
    return values
