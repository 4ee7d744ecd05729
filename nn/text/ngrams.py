"""Texts as bags of hashed n-grams."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ag.backend import Integers, Native, address, data_of
from nn.text import hashing
from nn.text.characters import LATEST, fold
from nn.text.hashing import Features, NativeFeatures, first_noise, hash_text

_NO_ROOM = -2
_MOST_KEPT_CHARACTERS = 1 << 21  # The keys of more would take much memory.
_Bags = tuple[np.ndarray, np.ndarray, np.ndarray]  # Keys, with where each text's start and how many it has.


def each_text(texts: Any) -> Iterator[Any]:
    if isinstance(texts, (str, bytes)):
        raise TypeError("expected a list of texts, got one text; put it in a list")
    if getattr(texts, "ndim", 1) != 1:  # Iterating over a data frame would give the names of its columns.
        raise TypeError(f"expected one column of texts, got the shape {texts.shape}")
    return iter(texts)


def as_texts(texts: Any, first: int = 0) -> list[str]:
    """An error numbers the texts from `first`."""
    texts = list(each_text(texts))
    for number, text in enumerate(texts, first):
        if not isinstance(text, str):
            raise TypeError(f"text {number} (from 0) is {text!r:.80}, not a str")
    return texts


class NGrams:
    """Texts as bags of keys: a 64-bit hash for each word, pair of words, and run of characters within a word.

    A table makes a row for each key that it meets, so there is no vocabulary to build and no bucket count to choose.
    Case, width, Unicode composition and invisible characters are ignored. A punctuation mark, emoji or Chinese
    character is a word. Of many texts it hashes a batch when asked, since all their keys would take several times
    their memory.

    Args:
        version: A version's keys are the same in every release, so name it for a table that you keep.
        word_ngrams: The most words in an n-gram.
        char_ngrams: The shortest and the longest run, up to 8, or (0, 0) for none. By default they suit the script.
        max_repeats: How often a text may have the same key. By default there is no limit.
    """

    _features = Features(version=1)  # Pickles of earlier releases have none.
    _kept: _Bags | None = None

    def __init__(
        self,
        texts: Iterable[str],
        *,
        version: int = LATEST,
        word_ngrams: int = 2,
        char_ngrams: tuple[int, int] | None = None,
        max_repeats: int | None = None,
    ) -> None:
        self._features = Features.checked(version, word_ngrams, char_ngrams, max_repeats)
        folded = [fold(text, version) for text in as_texts(texts)]
        self._characters = np.frombuffer("".join(folded).encode("utf-32-le", "surrogatepass"), np.uint32)
        self._lengths = np.fromiter(map(len, folded), np.int64, len(folded))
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
        # Training with dropout takes each text again and again, and hashing would hold up all its threads.
        if keep < 1 and len(self._characters) <= _MOST_KEPT_CHARACTERS:
            keys, starts, counts = self._kept = self._kept or self._hashed(slice(None))
            starts, counts = starts[which].ravel(), counts[which].ravel()  # type: ignore[index]
        else:
            keys, starts, counts = self._hashed(which)
        if keep == 1:
            return keys, starts
        kept, offsets = np.empty(counts.sum(), np.int64), np.empty_like(starts)
        count = _drop_keys.call(
            keys, starts, counts, int(keep * 2**32), operator.index(seed) % 2**63, kept, offsets
        )
        return kept[:count], offsets

    def _hashed(self, which: Any) -> _Bags:
        starts, lengths = self._starts[which].ravel(), self._lengths[which].ravel()
        features, text = hashing.native(self._features).address, address(self._characters)
        offsets, counts = np.empty_like(starts), np.empty_like(starts)
        # Most texts have about one key for each character, though they may have many more.
        count, room = _NO_ROOM, 2 * int(lengths.sum()) + 4096
        while count == _NO_ROOM:
            keys, room = np.empty(room, np.int64), 3 * room
            count = _hash_texts.call(features, text, starts, lengths, keys, offsets, counts)
        hashing.check_memory(count)
        return keys[:count], offsets, counts


@Native
def _hash_texts(
    features: NativeFeatures, first: int, starts: Integers, lengths: Integers,
    keys: Integers, offsets: Integers, counts: Integers,
) -> int:  # fmt: skip
    """`first` is the address of the characters."""
    count = 0
    for text in range(len(starts)):
        if count + (lengths[text] + 1) * features.most_keys > len(keys):
            return _NO_ROOM
        added = hash_text(features, first + 4 * starts[text], lengths[text], data_of(keys) + count)
        if added < 0:
            return added
        offsets[text], counts[text], count = count, added, count + added
    return count


@functools.partial(Native, nogil=False)  # Giving up the GIL would cost more than a batch takes.
def _drop_keys(
    keys: Integers,
    starts: Integers,
    counts: Integers,
    threshold: int,
    seed: int,
    kept: Integers,
    offsets: Integers,
) -> int:
    """A key is kept if 32 random bits are below `threshold`."""
    count, noise = 0, first_noise(seed)
    for text in range(len(starts)):
        offsets[text] = count
        for at in range(starts[text], starts[text] + counts[text]):
            noise = noise * np.uint64(6364136223846793005) + np.uint64(1)
            kept[count] = keys[at]
            count += int(noise >> np.uint64(32) < np.uint64(threshold))
    return count
