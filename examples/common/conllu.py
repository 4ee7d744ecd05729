"""Reads words and their universal part-of-speech tags from CoNLL-U and CoNLL-U Plus.

See universaldependencies.org/format.html and universaldependencies.org/ext-format.html.
"""

import re
import unicodedata
from typing import NamedTuple

from common.text import open_text

_COLUMNS = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # A range of words that are written as one, or an elided word.


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


def read_conllu(path: str, encoding: str | None = None) -> list[Sentence]:
    """A sentence starts at each word 1, so blank lines that were lost or added do no harm.

    Only in a file without the column ID does a blank line end a sentence.
    """
    sentences: list[Sentence] = []
    columns, after_blank = _COLUMNS, True
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            line = line.strip(" \t\r\n\xa0\ufeff\x1a")  # Files that were joined have marks in the middle.
            try:
                if declared := _DECLARATION.match(line):
                    columns = declared[1].upper().split()
                    if absent := [name for name in ("FORM", "UPOS") if name not in columns]:
                        raise ValueError(f"global.columns has no {absent[0]}, which the tagger needs")
                elif not line:
                    after_blank = True
                elif not _is_comment(line, columns):
                    _add_word(sentences, line, columns, after_blank)
                    after_blank = False
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    if not sentences:
        raise ValueError(f"{path} has no sentences")
    return sentences


def _is_comment(line: str, columns: list[str]) -> bool:
    """Where the word comes before its id, a line that starts with "#" may also be a word's."""
    return line.startswith("#") and (columns[0] == "ID" or line.count("\t") != len(columns) - 1)


def _add_word(sentences: list[Sentence], line: str, columns: list[str], after_blank: bool) -> None:
    cells = line.split("\t") if "\t" in line else re.split(" +", line)  # Editors turn tabs into spaces.
    if len(cells) != len(columns):
        advice = "; a first line such as '# global.columns = FORM UPOS' names others" * (not sentences)
        raise ValueError(
            f"expected the {len(columns)} tab-separated columns of CoNLL-U, found {len(cells)}{advice}"
        )
    word_at, tag_at = columns.index("FORM"), columns.index("UPOS")
    word, tag = (unicodedata.normalize("NFC", cells[at].strip() or cells[at]) for at in (word_at, tag_at))
    expected = len(sentences[-1].words) + 1 if sentences else 1
    place = cells[columns.index("ID")].strip() if "ID" in columns else str(1 if after_blank else expected)
    if _NOT_A_WORD.fullmatch(place):
        return
    if place == "1":
        sentences.append(Sentence([], []))
    elif place != str(expected):
        raise ValueError(f"expected the id {expected}, found {place[:40]!r}")
    if not word:
        raise ValueError(f"the word, in column {word_at + 1}, is empty")
    if tag.strip() in ("", "_", "*"):
        raise ValueError(f"the word {word[:40]!r} has no UPOS tag in column {tag_at + 1}")
    sentences[-1].words.append(word)
    sentences[-1].tags.append(tag)
