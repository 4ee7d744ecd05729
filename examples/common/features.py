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
_ALONE = r"!-/:-@\[-`{-\xbf\u2010-\u2bff\u2e80-\u9fff\U0001f000-\U0003ffff"
_TOKEN = re.compile(rf"[^\s{_ALONE}]+|\S")
_RUN = 4
_SPACE = ord(" ")
_WORD, _PAIR, _CHARACTERS = np.arange(1, 4, dtype=np.uint64) << np.uint64(32)


def fold(text: str) -> str:
    """Removes differences of case, width, composition and apostrophe."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


class NGrams:
    """Holds the texts, and hashes a batch when asked: the keys would take several times the memory."""

    def __init__(self, texts: Sequence[str]) -> None:
        spaced = [" ".join(["", *_TOKEN.findall(fold(text)), ""]) for text in texts]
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
    count, noise = 0, _mix(_WORD, seed)
    for text in range(len(starts)):
        offsets[text] = end = count
        previous = word = _WORD
        last_space = starts[text]
        for at in range(starts[text] + 1, starts[text] + lengths[text]):
            if at - last_space >= _RUN - 1:  # A run may start or end with a space, but not cross one.
                run = _CHARACTERS
                for back in range(_RUN):
                    run = _mix(run, characters[at - back])
                keys[end] = run
                end += 1
            if characters[at] == _SPACE:
                keys[end], keys[end + 1] = word, _mix(_mix(_PAIR, previous), word)
                end += 2
                previous, word, last_space = word, _WORD, at
            else:
                word = _mix(word, characters[at])
        keys[end] = _mix(_mix(_PAIR, previous), _WORD)  # The last word, paired with the end.
        for at in range(count, end + 1):
            noise = _mix(noise, at + 1)
            keys[count] = keys[at]
            count += (noise >> np.uint64(40)) < keep * 2**24
    return count
