"""The keys of one text. They are the keys of stored tables, so the hashes must never change."""

import dataclasses
import functools
import numbers
from typing import Any

import numpy as np

from ag.backend import Linked, Ref, Struct, Words, address, free, malloc, pointer, words, zero_bytes
from nn.text import characters
from nn.text.characters import ALONE, LAST_KIND, LATEST, LONGEST_RUN, SPACE

_MOST_WORDS = 8
_BLANK = ord(" ")
_WORD, _PAIR, _RUN = np.arange(1, 4, dtype=np.uint64) << np.uint64(56)  # Each kind hashes apart.


def is_whole(value: Any, least: int, most: float = np.inf) -> bool:
    return isinstance(value, numbers.Integral) and least <= int(value) <= most


class NativeFeatures(Struct):
    kinds: Ref[np.uint8]
    word_ngrams: int
    max_repeats: int  # 0 for no limit.
    most_keys: int  # A character, or the end of a text, adds at most so many.


@dataclasses.dataclass(frozen=True)
class Features:
    """Which keys a text gets. `NGrams` explains the fields."""

    version: int = LATEST
    word_ngrams: int = 2
    char_ngrams: tuple[int, int] | None = None
    max_repeats: int | None = None

    @classmethod
    def checked(cls, version: Any, word_ngrams: Any, char_ngrams: Any, max_repeats: Any) -> "Features":
        if not is_whole(version, 1, LATEST):
            raise ValueError(f"this release has the features of versions 1 to {LATEST}, not {version!r}")
        if not is_whole(word_ngrams, 1, _MOST_WORDS):
            raise ValueError(
                f"word_ngrams must be a whole number from 1 to {_MOST_WORDS}, got {word_ngrams!r}"
            )
        if not (max_repeats is None or is_whole(max_repeats, 1, 2**62)):
            raise ValueError(f"max_repeats must be None or a whole number of at least 1, got {max_repeats!r}")
        match char_ngrams:
            case None:
                pass
            case (0, 0):
                char_ngrams = 0, 0
            case (shortest, longest) if is_whole(shortest, 1) and is_whole(longest, shortest, LONGEST_RUN):
                char_ngrams = int(shortest), int(longest)
            case _:
                raise ValueError(
                    f"char_ngrams must be (shortest, longest) from 1 to {LONGEST_RUN}, or (0, 0) for none; "
                    f"got {char_ngrams!r}"
                )
        return cls(int(version), int(word_ngrams), char_ngrams, max_repeats and int(max_repeats))


@functools.cache
def native(features: Features) -> NativeFeatures:
    return NativeFeatures.new(
        kinds=address(characters.kinds(features.version, features.char_ngrams)),
        word_ngrams=features.word_ngrams,
        max_repeats=features.max_repeats or 0,
        most_keys=LONGEST_RUN + features.word_ngrams,
    )


def check_memory(count: int) -> None:
    """Raises if the count that `hash_text` gave means that it had no memory."""
    if count < 0:
        raise MemoryError("there is no memory to count the keys of a text")


def _mix(state: Any, value: Any) -> np.uint64:
    state = (np.uint64(state) ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(29))


def first_noise(seed: int) -> np.uint64:
    return _mix(_WORD, seed)


def _kind(features: NativeFeatures, character: int) -> int:
    return np.int64(features.kinds[min(np.int64(character), LAST_KIND)])  # type: ignore[return-value]


def _last(packed: np.uint64, count: int) -> np.uint64:
    """The last 1 to 4 of four characters, which have 16 bits each."""
    return packed & (np.uint64(0xFFFFFFFFFFFFFFFF) >> np.uint64(64 - 16 * count))


def _add_runs(features: NativeFeatures, word: Any, length: int, keys: Words, count: int) -> int:
    """A run lies within a word, and may take in the blank before it and the one after it."""
    earlier, recent, kind = np.uint64(0), np.uint64(_BLANK), 0
    for at in range(length + 1):
        character, least = np.uint64(_BLANK), 2  # A blank alone is no run.
        if at < length:
            character, least, kind = np.uint64(word[at]), 1, _kind(features, word[at])
        earlier = earlier << np.uint64(16) | recent >> np.uint64(48)
        recent = recent << np.uint64(16) | character & np.uint64(0xFFFF)
        size, longest = max(kind >> 4, least), min(kind & 15, at + 2)
        while size <= longest:
            if size <= 4:
                keys[count] = _mix(_RUN, _last(recent, size))
            else:
                keys[count] = _mix(_mix(_RUN, _last(earlier, size - 4)), recent)
            size, count = size + 1, count + 1
    return count


@Linked
def hash_text(features: NativeFeatures, first: int, length: int, keys: Words) -> int:
    """Writes the keys of a folded text in UTF-32 at the address `first`. Gives their number, or -1 without memory."""
    text, at, count = pointer(first, np.uint32), 0, 0
    # The n-grams of 1 to `order` words that end with the previous word are in `keys`, from `place` on.
    previous, place, order = _WORD, 0, 1
    while at < length:
        kind, end = _kind(features, text[at]), at + 1
        if kind != SPACE:
            word = _mix(_WORD, text[at])
            if kind != ALONE:
                while end < length and _kind(features, text[end]) > ALONE:
                    word, end = _mix(word, text[end]), end + 1
                count = _add_runs(features, text + at, end - at, keys, count)
            order = min(order + 1, features.word_ngrams)
            keys[count], keys[count + 1] = word, _mix(_mix(_PAIR, previous), word)
            for longer in range(2, order):
                keys[count + longer] = _mix(keys[place + longer - 1], word)
            previous, place, count = word, count, count + order
        at = end
    keys[count] = _mix(_mix(_PAIR, previous), _WORD)  # The last word, paired with the end.
    count += features.word_ngrams > 1
    return _limit_repeats(keys, count, features.max_repeats) if features.max_repeats else count


def _limit_repeats(keys: Words, count: int, most: int) -> int:
    """Keeps the first `most` of equal keys. It counts them in a hash table, whose slots hold a key and its count."""
    slots = 64
    while slots < 4 * count:
        slots *= 2
    memory = malloc(16 * slots)
    if not memory:
        return -1
    zero_bytes(memory, 16 * slots)
    table, kept = words(memory), 0
    for at in range(count):
        key = keys[at]
        slot = key >> 20 & slots - 1
        while (table[2 * slot + 1] != 0) & (table[2 * slot] != key):
            slot = slot + 1 & slots - 1
        seen = table[2 * slot + 1]
        table[2 * slot], table[2 * slot + 1], keys[kept] = key, seen + 1, key
        kept += seen < most
    free(memory)
    return kept
