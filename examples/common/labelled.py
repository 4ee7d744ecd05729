"""Labelled texts from a CSV file, or from fastText's lines."""

import re
import warnings
from collections import defaultdict

from common import files
from common.text import fold

Label = str | tuple[str, ...]  # A tuple only for a text with several labels.
Labelled = tuple[list[str], list[Label]]  # Texts, and the label of each.

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+),?")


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
    header: bool = True,
    encoding: str | None = None,
) -> Labelled:
    lines = files.read_lines(path, encoding)
    if _FASTTEXT_LABEL.search(next((line for line in lines if line.strip()), "")):
        texts, labels = _read_fasttext(path, lines)
    elif not header and not (text_column and label_column):
        raise ValueError(f"{path} has no header, so give --text-column and --label-column as numbers from 1")
    else:
        text = files.Column([text_column or "text"])
        label = files.Column([label_column] if label_column else ["label", "category"], files.name)
        texts, labels = files.parse_csv(path, lines, text, label, header=header)
    if not any(texts):
        raise ValueError(f"{path}: every text is empty; --text-column chooses another column")
    if empty := texts.count(""):
        label = labels[texts.index("")]
        warnings.warn(f"{path}: empty texts: {empty:,}, such as one with the label {label!r}", stacklevel=1)
    if len(set(labels)) > len(set(texts)):
        message = f"{path} has more labels than different texts; check --text-column and --label-column"
        warnings.warn(message, stacklevel=1)
    _warn_of_like_labels(path, {one for label in set(labels) for one in each(label)})
    return texts, labels


def _read_fasttext(path: str, lines: list[str]) -> Labelled:
    texts, labels = [], []
    for number, line in enumerate(lines, 1):
        if line := line.strip(" \t\n\xa0\ufeff\x1a"):
            found = tuple(dict.fromkeys(map(files.name, _FASTTEXT_LABEL.findall(line))))
            if not found:
                raise ValueError(f"{path}: line {number} has no __label__, as fastText's lines must")
            texts.append(_FASTTEXT_LABEL.sub("", line).strip())
            labels.append(found if len(found) > 1 else found[0])
    return texts, labels


def _warn_of_like_labels(path: str, labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[fold(label).rstrip(".") or label].append(label)
    if alike := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        warnings.warn(
            f"{path}: labels that differ only in case, width or a final period are separate classes: "
            + "; ".join(alike[:5]),
            stacklevel=1,
        )
