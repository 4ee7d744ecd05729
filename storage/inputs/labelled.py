"""Labelled texts from delimited text, or from fastText's lines."""

import functools
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from storage.inputs.columns import CsvColumns, parse_id
from storage.inputs.text import Lines, open_text

Row = tuple[Any, ...]

_FASTTEXT_LABEL = re.compile(r"(?<![^ \t\v\f])__label__([^ \t\v\f\n]+)")  # Only these blanks end a word.
_CHECKED_ROWS = 10_000  # So many show whether the right columns were chosen.


def read_labelled(
    path: str | os.PathLike[str],
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    *,
    weight_column: str | int | None = None,
    label_separator: str | None = None,
    label_case: str | None = None,
    encoding: str | None = None,
    max_unpacked: int | None = None,
    **options: Any,
) -> Iterator[Row]:
    """Streams `(text, label)` from delimited text, or from fastText's lines: `__label__a __label__b the text`.

    A label is a `str`. Several labels are a tuple.

    Args:
        text_column: A name, or a number from 1. By default "text".
        label_column: By default "label" or "category".
        weight_column: With it, the rows are `(text, label, weight)`.
        label_separator: What stands between several labels in a cell. An empty cell then means none.
        label_case: "keep" or "fold" labels that differ only in case or a final period. By default they are an error.
        encoding: As for `open_text`, and so is `max_unpacked`.
        options: Those of `CsvReader`.
    """
    if label_case not in (None, "keep", "fold"):
        raise ValueError(f"`label_case` must be 'keep' or 'fold', got {label_case!r}")
    if label_separator == "":
        raise ValueError("`label_separator` cannot be empty")
    with open_text(path, encoding, max_unpacked=max_unpacked) as file:
        lines, label_of = Lines.of_text(file), _label_reader(label_case)
        if any(_FASTTEXT_LABEL.search(line.lstrip()) for line in lines.sample()[:1]):
            if weight_column is not None:
                raise ValueError("fastText's lines have no `weight_column`")
            rows = _fasttext_rows(lines, label_of)
        else:
            chosen = [text_column, label_column] + [weight_column] * (weight_column is not None)
            rows = _delimited_rows(lines, chosen, label_separator, label_of, options)
        first = list(itertools.islice(rows, _CHECKED_ROWS))
        texts = {row[0] for row in first}
        if not any(texts):
            raise ValueError("every text is empty; `text_column` chooses another column")
        if len({row[1] for row in first}) > 2 * len(texts):
            raise ValueError("there are far more labels than texts; check `text_column` and `label_column`")
        yield from first
        yield from rows


def _delimited_rows(
    lines: Lines,
    chosen: list[Any],
    separator: str | None,
    label_of: Callable[[str], str],
    options: dict[str, Any],
) -> Iterator[Row]:
    if options.get("header") is False and None in chosen:
        raise ValueError("without a header, give `text_column` and `label_column` as numbers from 1")
    usual = [["text"], ["label", "category"], ["weight"]][: len(chosen)]
    columns = CsvColumns(lines, chosen, usual, **options)

    def labels_of(cell: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(label_of(part.strip()) for part in cell.split(separator) if part.strip()))

    def row_of(text: str, label: str, weight: str | None = None) -> Row:
        row = text, labels_of(label) if separator else label_of(label)
        if weight is None:
            return row
        if not 0 <= (number := columns.reader.number(weight)) < math.inf:
            raise ValueError(f"a weight must be a finite number from 0 up, not {weight!r}")
        return *row, number

    rows = columns.read(row_of)
    for first in itertools.islice(rows, 1):
        if not columns.reader.has_header and not first[0]:
            raise ValueError(f"the first row has only {first[1]!r}; if that is a title, see `skip_lines`")
        yield first
    yield from rows


def _fasttext_rows(lines: Lines, label_of: Callable[[str], str]) -> Iterator[Row]:
    for line in lines:
        if line := line.strip(" \t\xa0\ufeff\x1a"):
            parts = _FASTTEXT_LABEL.split(line)
            text, found = "".join(parts[::2]).strip(), tuple(dict.fromkeys(map(label_of, parts[1::2])))
            if not found:
                raise ValueError(f"line {lines.number} has no __label__, as fastText's lines must")
            if not text and " " in found[-1]:
                raise ValueError(
                    f"line {lines.number} is all label; only a plain space or a tab ends a __label__"
                )
            yield text, found if len(found) > 1 else found[0]


def _label_reader(label_case: str | None) -> Callable[[str], str]:
    """Gives a function from a cell to its label, which remembers the spellings of one file."""
    spellings: dict[str, str] = {}

    @functools.cache
    def label_of(cell: str) -> str:
        if not (label := " ".join(parse_id(cell).split())):
            raise ValueError("a label is empty")
        folded = unicodedata.normalize("NFKC", label).casefold().replace("’", "'").rstrip(".") or label
        if label_case is None and (other := spellings.setdefault(folded, label)) != label:
            first, second = sorted([other, label])
            raise ValueError(
                f"the labels {first!r} and {second!r} may be one; give `label_case` keep or fold"
            )
        return folded if label_case == "fold" else label

    return label_of
