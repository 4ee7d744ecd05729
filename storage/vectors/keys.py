"""Gives rows their keys: from a second file or array, or their numbers, and as the table's type of key."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from storage.backend import PackedKeys
from storage.vectors.formats import Batches, MalformedError, Options, decode_key
from storage.vectors.streams import Stream, as_utf8, whole_lines


def read_key_file(stream: Stream, options: Options) -> Iterator[str]:
    stream = as_utf8(stream, options.encoding)
    lines = stream.peek(4096).splitlines()[:-1]
    if lines and all(line.endswith((b" ", b"\t")) for line in lines):
        options.warn("the lines of the key file end in blanks, which are kept as part of the keys")
    return key_lines(stream)


def key_lines(stream: Stream) -> Iterator[str]:
    for data, end in whole_lines(stream):
        for line in data[: end - 1].split(b"\n"):
            yield decode_key(line.removesuffix(b"\r"))


def with_keys(batches: Batches, keys: Iterator[Any]) -> Batches:
    """Pairs each row with the next key. There must be as many keys as rows."""
    rows_seen = keys_seen = 0
    for _, rows in batches:
        taken = list(islice(keys, len(rows)))
        rows_seen, keys_seen = rows_seen + len(rows), keys_seen + len(taken)
        if keys_seen == rows_seen:
            yield taken, rows
    keys_seen += sum(bool(str(key).strip()) for key in keys)
    if keys_seen != rows_seen:
        hint = "; remove its header line or blank line, if it has one" * (keys_seen == rows_seen + 1)
        raise MalformedError(
            f"the array has {rows_seen:,} rows, but the key file has {keys_seen:,} lines{hint}"
        )


def typed_keys(batches: Batches, key_type: str, options: Options, *, numbered: bool) -> Batches:
    count = 0
    for keys, rows in batches:
        if numbered:
            keys = np.arange(count, count + len(rows))
        count += len(rows)
        if key_type == "int":
            keys = _as_integers(keys, exactly=options.key_type is None)
        elif not isinstance(keys, PackedKeys) and not isinstance(keys[0], str):
            keys = list(map(str, keys))
        elif not _is_utf8(keys):
            options.warn("some keys are not UTF-8, and are kept as bytes; give the text's `encoding`")
        yield keys, rows


def _is_utf8(keys: PackedKeys | list[str]) -> bool:
    try:
        keys.data.tobytes().decode() if isinstance(keys, PackedKeys) else "".join(keys).encode()
    except UnicodeError:
        return False
    return True


def _as_integers(keys: Any, *, exactly: bool) -> np.ndarray:
    """With `exactly`, nobody asked for integers, so "007" must not become 7."""
    if isinstance(keys, np.ndarray):
        return keys
    if isinstance(keys, PackedKeys):
        data = keys.data.tobytes()
        keys = [decode_key(data[start:end]) for start, end in pairwise(keys.offsets.tolist())]
    for key in keys if isinstance(keys[0], str) else ():
        fits = len(key) <= 21 and key.removeprefix("-").isdecimal() and -(2**63) <= int(key) < 2**64
        if not fits or (exactly and str(int(key)) != key):
            raise MalformedError(f"the key {key[:60]!r} is not a 64-bit integer; give str as `key_type`")
    return np.array([int(key) % 2**64 for key in keys], np.uint64).view(np.int64)
