"""Labelled texts from a CSV file, or from fastText's lines."""

import io
import re
from typing import Any

from common import files
from common.text import fold, open_text

Label = str | tuple[str, ...]  # A tuple only for a text with several labels.
Labelled = tuple[list[str], list[Label]]  # Texts, and the label of each.

_FASTTEXT_LABEL = re.compile(r"(?<![^ \t\v\f])__label__([^ \t\v\f\n]+)")  # Only these blanks end a word.


def each(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def one_label_each(data: Labelled) -> tuple[list[str], list[str]]:
    """Repeats a text for each of its labels."""
    pairs = [(text, one) for text, label in zip(*data, strict=True) for one in each(label)]
    return [text for text, _ in pairs], [label for _, label in pairs]


def read_labelled(
    path: str,
    text_column: str | None = None,
    label_column: str | None = None,
    *,
    label_case: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Labelled:
    """`label_case` is "keep" or "fold", for labels that differ in case or a final period.

    `options` are `CsvReader`'s.
    """
    with open_text(path, encoding) as file:
        content = file.read()
        if _FASTTEXT_LABEL.search(re.match(r"\s*(.*)", content)[1]):
            texts, labels = _read_fasttext(content)
        elif options.get("header") is False and not (text_column and label_column):
            raise ValueError("without a header, give --text-column and --label-column as numbers from 1")
        else:
            usual = ["text"], ["label", "category"]
            columns = files.Columns(io.StringIO(content), [text_column, label_column], usual, **options)
            rows = list(columns.read(lambda text, label: (text, files.name(label))))
            texts, labels = [text for text, _ in rows], [label for _, label in rows]
            if not columns.reader.has_header and not texts[0]:
                raise ValueError(
                    f"the first row has only {labels[0]!r}; if that is a title, see --skip-lines"
                )
        if not any(texts):
            raise ValueError("every text is empty; --text-column chooses another column")
        if len(set(labels)) > 2 * len(set(texts)):
            raise ValueError("there are far more labels than texts; check --text-column and --label-column")
        return texts, labels if label_case == "keep" else _in_one_case(labels, label_case)


def _read_fasttext(content: str) -> Labelled:
    texts, labels = [], []
    for number, line in enumerate(content.split("\n"), 1):
        if line := line.strip(" \t\xa0\ufeff\x1a"):
            found = tuple(dict.fromkeys(map(files.name, _FASTTEXT_LABEL.findall(line))))
            if not found:
                raise ValueError(f"line {number} has no __label__, as fastText's lines must")
            texts.append(_FASTTEXT_LABEL.sub("", line).strip())
            if not texts[-1] and " " in found[-1]:
                raise ValueError(f"line {number} is all label; only a plain space or a tab ends a __label__")
            labels.append(found if len(found) > 1 else found[0])
    return texts, labels


def _folded(label: str) -> str:
    return fold(label).rstrip(".") or label


def _in_one_case(labels: list[Label], label_case: str | None) -> list[Label]:
    if label_case == "fold":
        return [_folded(label) if isinstance(label, str) else tuple(map(_folded, label)) for label in labels]
    spellings: dict[str, str] = {}
    for label in sorted({one for several in set(labels) for one in each(several)}):
        if (other := spellings.setdefault(_folded(label), label)) != label:
            raise ValueError(f"the labels {other!r} and {label!r} may be one; give --label-case keep or fold")
    return labels
