"""Finds the word of the text that each token belongs to. From version 1 on, `tokenizers` does not tell."""

import bisect
import functools
import itertools
import re
import unicodedata
from typing import NamedTuple

from nn.pretrained.tokenizer import Tokenizer

# As BERT has it, each mark of punctuation and each Chinese character is a word.
_WORD = re.compile(r"!|a+")
_CHINESE = (
    (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF), (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)  # fmt: skip
_BEFORE_SPACE = re.compile(r"(?= \S)")  # No token reaches over such a place.


class Word(NamedTuple):
    start: int  # In characters.
    end: int
    first: int  # The place of its first token.
    last: int


@functools.lru_cache(1 << 14)
def _kind(character: str) -> str:
    """A space, "!" for a word of one character, or "a" for a part of a word."""
    category = unicodedata.category(character)
    if character in "\t\n\r" or category[0] == "Z":
        return " "
    is_symbol = character.isascii() and category[0] == "S"
    is_chinese = any(low <= ord(character) <= high for low, high in _CHINESE)
    return "!" if category[0] == "P" or is_symbol or is_chinese else "a"


def _spans(text: str) -> list[tuple[int, int]]:
    return [word.span() for word in _WORD.finditer("".join(map(_kind, text)))]


def split_words(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[Word]]:
    """The ids of a text's tokens, and its words. A token that covers several words makes them one."""
    ids: list[int] = []
    words: list[Word] = []
    if tokenizer.kind == "WordPiece":
        spans = _spans(text)
        for (start, end), pieces in zip(spans, tokenizer.split([text[a:b] for a, b in spans]), strict=True):
            if pieces:
                words.append(Word(start, end, len(ids), len(ids) + len(pieces) - 1))
            ids += pieces
        return ids, words
    chunks, start = [chunk for chunk in _BEFORE_SPACE.split(text) if chunk], 0
    for chunk, pieces in zip(chunks, tokenizer.split(chunks), strict=True):
        for a, b, first, last in _words_in(tokenizer, chunk, pieces):
            words.append(Word(start + a, start + b, len(ids) + first, len(ids) + last))
        ids += pieces
        start += len(chunk)
    return ids, words


def _words_in(tokenizer: Tokenizer, chunk: str, pieces: list[int]) -> list[Word]:
    """Lays the tokens along the chunk by their lengths, which count bytes in BPE and characters otherwise."""
    spans, names = _spans(chunk), [tokenizer.name_of(piece) for piece in pieces]
    if not spans or not pieces:
        return []
    in_bytes = tokenizer.kind == "BPE"
    covered = chunk if in_bytes else chunk[: spans[-1][1]]
    while not in_bytes and len(names) > 1 and names[-1] == "▁":  # White space at the end.
        names.pop()
    bounds = [0, *itertools.accumulate(len(c.encode(errors="replace")) if in_bytes else 1 for c in covered)]
    place = bounds[-1] - sum(map(len, names))  # It is -1 if the tokenizer has put a space in front.
    if place not in (0, -1):  # The tokenizer has changed the text, so the chunk stays whole.
        return [Word(spans[0][0], spans[-1][1], 0, len(names) - 1)]
    starts, ends = ([bounds[k] for k in side] for side in zip(*spans, strict=True))
    words: list[Word] = []
    for k, name in enumerate(names):
        stop = place + len(name)
        reach = stop + (name in ("▁", "Ġ"))  # A lone space is the first token of the word after it.
        first, last = bisect.bisect_right(ends, place), bisect.bisect_left(starts, reach) - 1
        if first <= last and words and spans[first][0] < words[-1].end:
            words[-1] = words[-1]._replace(end=spans[last][1], last=k)
        elif first <= last:
            words.append(Word(spans[first][0], spans[last][1], k, k))
        place = stop
    return words


def windows(count: int, room: int) -> list[tuple[range, range]]:
    """Overlapping runs of at most `room` tokens that cover `count`.

    Each comes with its middle part, in which tokens have context on both sides. Those parts cover each token once.
    """
    if count <= room:
        return [(range(count), range(count))]
    starts = [*range(0, count - room, room - room // 4), count - room]
    cuts = [0, *((a + room + b) // 2 for a, b in itertools.pairwise(starts)), count]
    return [
        (range(a, a + room), range(*cut)) for a, cut in zip(starts, itertools.pairwise(cuts), strict=True)
    ]
