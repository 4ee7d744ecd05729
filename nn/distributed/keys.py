"""Which rank owns a key, and the form in which keys travel."""

import numpy as np

from nn.sparse.gradient import Keys
from storage.keys import Keys as Packed
from storage.keys import join_text, pack, spans_of, unpack

_NO_TEXT = np.empty(0, np.uint8)


def owners(keys: Keys, ranks: int) -> np.ndarray:
    return _owners(pack(keys).tags, ranks)


def _owners(tags: np.ndarray, ranks: int) -> np.ndarray:
    """Shards on disk depend on this, so it must never change.

    It is MurmurHash3's finalizer. With the hash that a store uses inside, a shard's keys would crowd together.
    """
    x = tags.view(np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ x >> np.uint64(33)) * np.uint64(factor)
    return ((x >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)).view(np.int64)


def route(keys: Keys, ranks: int) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """For each rank: where its keys are among `keys`, and those keys as two arrays for `arrived`.

    Integers are themselves and nothing. Strings are their lengths and their bytes, with one more byte, so that
    there always is one.
    """
    packed = pack(keys)
    owner = _owners(packed.tags, ranks)
    order = owner.astype(np.min_scalar_type(ranks)).argsort(kind="stable")  # Short integers get a radix sort.
    routes, start = [], 0
    for count in np.bincount(owner, minlength=ranks).tolist():
        places = order[start : start + count]
        start += count
        if len(packed.spans):
            spans = packed.spans[places]
            routes.append((places, [spans[:, 1], np.append(join_text(packed.data, spans), np.uint8(0))]))
        else:
            routes.append((places, [packed.tags[places], _NO_TEXT]))
    return routes


def arrived(numbers: np.ndarray, text: np.ndarray) -> Keys:
    numbers = numbers.view(np.int64)
    if not len(text):
        return numbers
    if (numbers < 0).any() or numbers.sum() != len(text) - 1:
        raise ValueError("string keys arrived with lengths that do not fit their bytes")
    return unpack(Packed(numbers, spans_of(numbers), text), True)
