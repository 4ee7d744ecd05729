"""Running text as an array of word numbers."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import count

import numpy as np

from common.text import fold

# Letters and digits, with the marks that Indic scripts, Arabic and Hebrew put inside a word.
_LETTER = r"[^\W_]|[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0eff]"
_WORD = re.compile(rf"(?:{_LETTER})+(?:'(?:{_LETTER})+)?")


def read_words(pieces: Iterable[str], min_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct words, commonest first, and the text as indices into them. Rare words are left out.

    A piece may end in mid-word. The result takes four bytes a word, and one piece is held at a time.
    """
    numbers: dict[str, int] = defaultdict(count().__next__)
    text, rest = array("i"), ""
    for piece in pieces:
        piece = rest + piece
        cut = max(piece.rfind(" "), piece.rfind("\n")) + 1 or len(piece)
        text.extend(map(numbers.__getitem__, _WORD.findall(fold(piece[:cut]))))
        rest = piece[cut:]
    text.extend(map(numbers.__getitem__, _WORD.findall(fold(rest))))

    counts = np.bincount(np.asarray(text), minlength=len(numbers))
    common = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
    ranks = np.full(len(counts), -1, np.int32)
    ranks[common] = np.arange(len(common))
    ranked = ranks[np.asarray(text)]
    return np.array(list(numbers), object)[common], ranked[ranked >= 0]
