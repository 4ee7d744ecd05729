"""Which rank owns a key, and the form in which keys travel."""

import itertools
import zlib

import numpy as np

from storage.backend import KeyList

_NO_TEXT = np.empty(0, np.uint8)


def encode(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)


def decode(data: np.ndarray) -> str:
    return data.tobytes().decode("utf-8", "surrogatepass")


def owners(keys: KeyList, ranks: int) -> np.ndarray:
    """Shards on disk depend on this, so it must never change.

    It mixes as MurmurHash3 does. With the hash that a store uses inside, a shard's keys would crowd together.
    """
    if isinstance(keys, list):
        keys = np.array([zlib.crc32(key.encode("utf-8", "surrogatepass")) for key in keys], np.int64)
    x = keys.view(np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ x >> np.uint64(33)) * np.uint64(factor)
    return ((x >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)).view(np.int64)


def route(keys: KeyList, ranks: int) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """For each rank: where its keys are among `keys`, and those keys as two arrays for `arrived`."""
    owner = owners(keys, ranks)
    order = owner.astype(np.min_scalar_type(ranks)).argsort(kind="stable")  # Short integers get a radix sort.
    bounds = itertools.pairwise([0, *np.bincount(owner, minlength=ranks).cumsum().tolist()])
    return [(order[start:end], _packed(keys, order[start:end])) for start, end in bounds]


def _packed(keys: KeyList, places: np.ndarray) -> list[np.ndarray]:
    """The chosen keys as an array of numbers and an array of text.

    Integer keys are the numbers, and have no text. For strings the numbers are their lengths, and the text has them
    one after another. A dot is added to it, so that empty strings are not taken for integers.
    """
    if not isinstance(keys, list):
        return [keys[places], _NO_TEXT]
    chosen = [keys[k] for k in places.tolist()]
    return [np.fromiter(map(len, chosen), np.int64, len(chosen)), encode("".join(chosen) + ".")]


def arrived(numbers: np.ndarray, data: np.ndarray) -> KeyList:
    numbers = numbers.view(np.int64)
    if not len(data):
        return numbers
    text = decode(data)
    return [text[start:end] for start, end in itertools.pairwise([0, *numbers.cumsum().tolist()])]
