"""Texts as bags of hashed n-grams. The hashes are the keys of stored tables, so they must never change."""

import operator
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.backend import Integers, Native, address, pointer

# Punctuation, symbols, emoji, and the scripts that are written without spaces: one token a character.
_ALONE = re.compile(r"([!-/:-@\[-`{-\xbf\u2010-\u2bff\u2e80-\u9fff\U0001f000-\U0003ffff])")
_SPACE = ord(" ")
_WORD, _PAIR, _RUN = np.arange(1, 4, dtype=np.uint64) << np.uint64(56)  # Each kind hashes apart.


def as_texts(texts: Any) -> list[str]:
    if isinstance(texts, str | bytes):
        raise TypeError("expected a list of texts, got one text; put it in a list")
    if getattr(texts, "ndim", 1) != 1:  # Iterating over a data frame would give the names of its columns.
        raise TypeError(f"expected one column of texts, got the shape {texts.shape}")
    texts = list(texts)
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"text {number} (from 0) is {text!r:.80}, not a str")
    return texts


def _spaced(text: str) -> str:
    """Its tokens, each between spaces."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return " ".join(["", *" ".join(_ALONE.split(folded)).split(), ""])


class NGrams:
    """Texts as bags of keys: a 64-bit hash for each word, pair of words, and run of four characters within a word.

    A table makes a row for each key that it meets, so there is no vocabulary to build and no bucket count to choose.
    Case, width and Unicode composition are ignored. A punctuation mark, emoji or Chinese character is a word.
    It holds the texts and hashes a batch when asked, since the keys would take several times the memory.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        spaced = list(map(_spaced, as_texts(texts)))
        self._characters = np.frombuffer("".join(spaced).encode("utf-32-le", "surrogatepass"), np.uint32)
        self._lengths = np.array([len(text) for text in spaced], np.int64)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def take(
        self, which: npt.ArrayLike | slice = slice(None), *, keep: float = 1.0, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the chosen texts, and where each text's keys start, as a `StoredEmbeddingBag` takes them.

        `which` is a slice, or indexes as NumPy does. Each key is kept with probability `keep`, drawn from `seed`.
        In training that is a dropout which also saves work.
        """
        if not 0 <= keep <= 1:
            raise ValueError(f"keep must be a probability from 0 to 1, got {keep}")
        starts, lengths = (np.ravel(x[which]) for x in (self._starts, self._lengths))  # type: ignore[index]
        # A token of n characters and its space give n + 1 keys. The last pair takes the room of the first space.
        keys, offsets = np.empty(lengths.sum(), np.int64), np.empty(len(lengths), np.int64)
        noise, threshold = operator.index(seed) % 2**63, int(keep * 2**32)
        count = _hash_texts.call(address(self._characters), starts, lengths, threshold, noise, keys, offsets)
        return keys[:count], offsets


def _mix(state: np.uint64, value: Any) -> np.uint64:
    state = (state ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(29))


@Native
def _hash_texts(
    first: int,
    starts: Integers,
    lengths: Integers,
    threshold: int,
    seed: int,
    keys: Integers,
    offsets: Integers,
) -> int:
    """`first` is the address of the characters. A key is kept if 32 random bits are below `threshold`."""
    characters, count, noise = pointer(first, np.uint32), 0, _mix(_WORD, seed)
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
            count += int(noise >> np.uint64(32) < np.uint64(threshold))
    return count
