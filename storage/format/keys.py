"""Users' keys: checking them, and the form in which kernels take them."""

import itertools
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ag.native.hashes import text_tag
from ag.native.jit.builtin import Bytes, IntegerMatrix, Integers, Native
from ag.native.memory import address
from ag.native.text import TextSpan, encode_all, spans_of
from ag.sparse.requests import KeyList
from storage.errors import RESTORE, CorruptStoreError
from storage.format.types import PackedKeys

NO_SPANS = np.empty((0, 2), np.int64)
NO_BYTES = np.empty(0, np.uint8)
# A record keeps keys under these names. Integers take the first, and strings the other two.
ARRAYS = ("keys", "lengths", "text")


class HashedKeys(NamedTuple):
    """Keys for kernels. An integer key is its tag. A string key is the `spans[i, 1]` bytes of `data`
    from `spans[i, 0]`, and its tag is their hash. Integer keys have no spans."""

    tags: np.ndarray
    spans: np.ndarray
    data: np.ndarray

    def take(self, which: slice | np.ndarray) -> "HashedKeys":
        return HashedKeys(self.tags[which], self.spans[which] if len(self.spans) else NO_SPANS, self.data)

    def text_bytes(self) -> int:
        return int(self.spans[:, 1].sum()) if len(self.spans) else 0


@Native
def _hash_text(data: int, spans: IntegerMatrix, tags: Integers) -> None:
    for i in range(len(tags)):
        span = TextSpan.of(spans)[i]
        tags[i] = text_tag(data + span.start, span.length)


@Native
def _join_text(data: Bytes, spans: IntegerMatrix, out: Bytes) -> None:
    at = 0
    for i in range(len(spans)):
        span = TextSpan.of(spans)[i]
        for j in range(span.length):
            out[at + j] = data[span.start + j]
        at += span.length


def join_text(data: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The bytes of the spans, one after another."""
    out = np.empty(int(spans[:, 1].sum()), np.uint8)
    _join_text.call(data, spans, out)
    return out


def text_keys(data: np.ndarray, spans: np.ndarray) -> HashedKeys:
    tags = np.empty(len(spans), np.int64)
    _hash_text.call(address(data), spans, tags)
    return HashedKeys(tags, spans, data)


def pack(keys: KeyList) -> HashedKeys:
    """The kernels' form of what `flatten` returned."""
    if isinstance(keys, np.ndarray):
        return HashedKeys(
            np.require(keys, np.int64, ["C", "A", "W", "E"]) if _unusual(keys) else keys, NO_SPANS, NO_BYTES
        )
    if not keys:
        return HashedKeys(np.empty(0, np.int64), NO_SPANS, NO_BYTES)
    return text_keys(*encode_all(keys))


def _unusual(keys: np.ndarray) -> bool:
    if keys.ndim != 1 or keys.dtype.kind not in "iu":
        raise TypeError(f"expected a flat array of integer keys, got {keys.dtype} of shape {keys.shape}")
    return keys.dtype != np.int64 or not keys.flags.carray


def pack_bytes(keys: PackedKeys) -> HashedKeys:
    """Bytes that are not UTF-8 become the keys that `surrogateescape` makes of them."""
    data, offsets = np.asarray(keys.data), np.asarray(keys.offsets)
    if data.dtype != np.uint8 or data.ndim != 1 or offsets.dtype.kind not in "iu" or offsets.ndim != 1:
        raise TypeError(
            f"packed keys need flat uint8 data and integer offsets, got {data.dtype}, {offsets.dtype}"
        )
    offsets = offsets.astype(np.int64)
    lengths = np.diff(offsets)
    if not len(offsets) or offsets.min() < 0 or offsets.max() > len(data) or (lengths < 0).any():
        raise ValueError(f"the offsets of packed keys must rise within 0 to {len(data)}, got {offsets}")
    data, spans = data[offsets[0] : offsets[-1]].copy(), spans_of(lengths)
    raw = data.tobytes()
    cuts_a_character = (data[spans[lengths > 0, 0]] & 0xC0 == 0x80).any()
    if cuts_a_character or not _is_utf8(raw):
        return pack(
            [raw[start : start + n].decode("utf-8", "surrogateescape") for start, n in spans.tolist()]
        )
    return text_keys(data, spans)


def _is_utf8(raw: bytes) -> bool:
    try:
        raw.decode()
    except UnicodeDecodeError:
        return False
    return True


def unpack(keys: HashedKeys, text: bool, where: str) -> KeyList:
    """Stored keys as users see them. `where` names their table and store."""
    if not text:
        return keys.tags.copy()
    raw = join_text(keys.data, keys.spans).tobytes()
    bounds = itertools.pairwise([0, *np.cumsum(keys.spans[:, 1]).tolist()])
    return decode_keys([raw[start:stop] for start, stop in bounds], where)


def decode_keys(texts: Iterable[bytes], where: str) -> list[str]:
    try:
        return [text.decode("utf-8", "surrogatepass") for text in texts]
    except UnicodeDecodeError as error:
        key = reprlib.repr(error.object)
        raise CorruptStoreError(f"{where} is damaged: the key {key} is not UTF-8; {RESTORE}") from None


def concatenate(parts: list[HashedKeys]) -> HashedKeys:
    """A copy that holds only the bytes in use."""
    tags = np.concatenate([part.tags for part in parts])
    if not any(len(part.spans) for part in parts):
        return HashedKeys(tags, NO_SPANS, NO_BYTES)
    lengths = np.concatenate([part.spans[:, 1] for part in parts])
    return HashedKeys(
        tags, spans_of(lengths), np.concatenate([join_text(part.data, part.spans) for part in parts])
    )


def to_arrays(keys: HashedKeys) -> dict[str, np.ndarray]:
    if not len(keys.spans):
        return {"keys": keys.tags}
    return {"lengths": keys.spans[:, 1].astype(np.uint32), "text": join_text(keys.data, keys.spans)}


def from_arrays(arrays: dict[str, np.ndarray]) -> HashedKeys:
    if "keys" in arrays:
        return pack(arrays["keys"])
    lengths, text = arrays["lengths"], arrays["text"]
    if (lengths.dtype, text.dtype, lengths.ndim, text.shape) != (np.uint32, np.uint8, 1, (lengths.sum(),)):
        raise ValueError("the lengths of some keys do not match their text")
    return text_keys(text, spans_of(lengths.astype(np.int64)))


def flatten(keys: Any, *, new: bool = False) -> tuple[KeyList, tuple[int, ...]]:
    """One key, or keys in any rectangular form, as a flat int64 array or list of str, and their shape.

    An integer from 2**63 on finds the row of the int64 with its bits. As a `new` key it is refused.
    """
    if isinstance(keys, np.ndarray):
        if keys.dtype.kind in "iu":
            if new and keys.dtype.kind == "u":
                _check_signed(int(keys.max(initial=0)))
            return keys.astype(np.int64, copy=False).reshape(-1), keys.shape
        if keys.dtype.kind not in "UOT" and keys.size:
            raise TypeError(f"keys must be integers or str, got an array of {keys.dtype}")
        return _from_items(keys.reshape(-1).tolist(), new), keys.shape
    if isinstance(keys, str | bytes | bytearray) or not hasattr(keys, "__iter__"):
        return _from_items([keys], new), ()
    if hasattr(keys, "__array__"):
        return flatten(np.asarray(keys), new=new)
    items = keys if type(keys) is list else list(keys)
    if not items or not isinstance(items[0], list | tuple | range | np.ndarray):
        return _from_items(items, new), (len(items),)
    if set(map(type, items)) <= {list, tuple} and len(set(map(len, items))) == 1:  # All rows go at once.
        flat, shape = flatten(list(itertools.chain.from_iterable(items)), new=new)
        return flat, (len(items), len(items[0]), *shape[1:])
    parts = [flatten(item, new=new) for item in items]
    shapes = {shape for _, shape in parts}
    if len(shapes) > 1:
        raise ValueError(
            f"nested keys must be rectangular, got parts of shapes {reprlib.repr(sorted(shapes))}"
        )
    return _from_items([key for part, _ in parts for key in part], new), (len(items), *shapes.pop())


def _from_items(items: list[Any], new: bool) -> KeyList:
    if items and isinstance(items[0], str):
        try:
            "".join(items)  # This is the quickest check that all are str.
        except TypeError:
            odd = next(item for item in items if not isinstance(item, str))
            raise TypeError(f"keys must be all integers or all str, got {_describe(odd)} among str") from None
        return items
    if not set(map(type, items)) <= {int}:
        for item in items:
            if isinstance(item, bool) or not isinstance(item, int | np.integer):
                raise TypeError(f"keys must be all integers or all str, got {_describe(item)}")
        items = list(map(operator.index, items))
    try:
        return np.array(items, np.int64)
    except OverflowError:
        for item in items:
            if not -(2**63) <= item < 2**64:
                raise ValueError(f"the key {reprlib.repr(item)} does not fit in 64 bits") from None
        if new:
            _check_signed(max(items))
        return np.array([item % 2**64 for item in items], np.uint64).view(np.int64)


def _check_signed(largest: int) -> None:
    if largest >= 2**63:
        raise ValueError(
            f"keys are int64, so {largest} would come back as {largest - 2**64}. Pass unsigned ids as "
            "ids.view(np.int64), and turn the keys that come back into ids with keys.view(np.uint64)"
        ) from None


def _describe(item: object) -> str:
    return f"{reprlib.repr(item)} ({type(item).__name__})"
