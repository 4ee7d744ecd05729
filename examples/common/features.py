"""Texts as bags of hashed n-grams: words, pairs of words, and runs of four characters within a word.

A key is a 64-bit hash, and a table makes a row for each key that it meets. So there is no vocabulary to
build, and no bucket count to choose.
"""

import re
import unicodedata
from collections.abc import Sequence

import numba
import numpy as np

# Punctuation, symbols, emoji, and the scripts that are written without spaces: one token a character.
_ALONE = re.compile(r"([!-/:-@\[-`{-\xbf\u2010-\u2bff\u2e80-\u9fff\U0001f000-\U0003ffff])")
_SPACE = ord(" ")
_WORD, _PAIR, _RUN = np.arange(1, 4, dtype=np.uint64) << np.uint64(56)  # Each kind hashes apart.


def fold(text: str) -> str:
    """Removes differences of case, width, composition and apostrophe."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


class NGrams:
    """Holds the texts, and hashes a batch when asked: the keys would take several times the memory."""

    def __init__(self, texts: Sequence[str]) -> None:
        spaced = [" ".join(["", *" ".join(_ALONE.split(fold(text))).split(), ""]) for text in texts]
        self._characters = np.frombuffer("".join(spaced).encode("utf-32-le", "surrogatepass"), np.uint32)
        self._lengths = np.array([len(text) for text in spaced], np.int64)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def take(self, which: np.ndarray, *, keep: float = 1.0, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the chosen texts, and where each text's keys start, as an EmbeddingBag takes them.

        Each key is kept with probability `keep`. In training that is a dropout which also saves work.
        """
        lengths = self._lengths[which]
        # A token of n characters and its space give n + 1 keys; the first space pays for the last pair.
        keys, offsets = np.empty(lengths.sum(), np.int64), np.empty(len(lengths), np.int64)
        count = _hash_texts(self._characters, self._starts[which], lengths, float(keep), seed, keys, offsets)
        return keys[:count], offsets


@numba.njit(inline="always")
def _mix(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(29))


@numba.njit(nogil=True, cache=True)
def _hash_texts(
    characters: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    keep: float,
    seed: int,
    keys: np.ndarray,
    offsets: np.ndarray,
) -> int:
    count, noise, threshold = 0, _mix(_WORD, seed), np.uint64(keep * 2**32)
    for text in range(len(starts)):
        offsets[text] = end = count
        previous = word = _WORD
        run, length = np.uint64(_SPACE), 1
        for at in range(starts[text] + 1, starts[text] + lengths[text]):
            # The last four characters, at 16 bits each. They may start or end with a space, not cross one.
            character = np.uint64(characters[at])
            run, length = run << np.uint64(16) | character & np.uint64(0xFFFF), length + 1
            keys[end] = _mix(_RUN, run)
            end += length >= 4
            if character == _SPACE:
                keys[end], keys[end + 1] = word, _mix(_mix(_PAIR, previous), word)
                end += 2
                previous, word, length = word, _WORD, 1
            else:
                word = _mix(word, character)
        keys[end] = _mix(_mix(_PAIR, previous), _WORD)  # The last word, paired with the end.
        for at in range(count, end + 1):
            noise = noise * np.uint64(6364136223846793005) + np.uint64(1)
            keys[count] = keys[at]
            count += noise >> np.uint64(32) < threshold
    return count
