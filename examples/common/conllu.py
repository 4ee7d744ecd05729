"""Reads words and their universal part-of-speech tags from CoNLL-U (universaldependencies.org/format.html)."""

import re
import unicodedata
from typing import NamedTuple

from common.files import open_text

_COLUMNS = 10
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # A range of words that are written as one, or an elided word.


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def read_conllu(path: str) -> list[Sentence]:
    """A sentence starts at each word 1, so blank lines that were lost or added do no harm."""
    sentences: list[Sentence] = []
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            line = line.strip(" \t\r\n\xa0\ufeff\x1a")  # Files that were joined have marks in the middle.
            if line and not line.startswith("#"):
                try:
                    _add_word(sentences, line)
                except ValueError as error:
                    raise ValueError(f"{path}: line {number}: {error}") from None
    if not sentences:
        raise ValueError(f"{path} has no sentences")
    return sentences


def _add_word(sentences: list[Sentence], line: str) -> None:
    cells = line.split("\t") if "\t" in line else re.split(" +", line)  # Editors turn tabs into spaces.
    if len(cells) != _COLUMNS:
        raise ValueError(f"expected the {_COLUMNS} tab-separated columns of CoNLL-U, found {len(cells)}")
    place, word, _, tag = (unicodedata.normalize("NFC", cell.strip() or cell) for cell in cells[:4])
    if _NOT_A_WORD.fullmatch(place):
        return
    expected = len(sentences[-1].words) + 1 if sentences else 1
    if place == "1":
        sentences.append(Sentence([], []))
    elif place != str(expected):
        raise ValueError(f"expected the id {expected}, found {place[:40]!r}")
    if not word:
        raise ValueError("the word, in column 2, is empty")
    if tag.strip() in ("", "_"):
        raise ValueError(f"the word {word[:40]!r} has no UPOS tag in column 4")
    sentences[-1].words.append(word)
    sentences[-1].tags.append(tag)
