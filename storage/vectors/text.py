"""Reads lines of "key number number ...". The last `dim` fields are the vector, and the rest is the key."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from storage.backend import PackedKeys
from storage.vectors.decimals import parse_lines
from storage.vectors.formats import STRAY_VALUE, MalformedError, excerpt
from storage.vectors.streams import Stream, whole_lines

_BLANKS = b" \t\r"


def _number(field: bytes) -> float | None:
    try:
        return None if b"_" in field else float(field)
    except ValueError:
        return None


def count_values(line: bytes) -> int:
    """How many numbers end the line. A number at its very start is the key."""
    count = 0
    for field in reversed(re.split(rb"[ \t]+", line.rstrip(_BLANKS))[1:]):
        if _number(field) is None:
            break
        count += 1
    return count


def usual_count(lines: list[bytes]) -> int:
    """The commonest number of values on a line; of equals the least, since a key may end in a number."""
    counts = Counter(map(count_values, lines))
    return min(counts, key=lambda count: (-counts[count], count == 0, count), default=0)


def is_padded(lines: list[bytes], dim: int) -> bool:
    """Whether runs of blanks align the columns. If not, a key keeps the blanks that it ends with."""
    parts = [_split(line, dim) for line in lines]
    vectors = [line[len(key) :].rstrip(_BLANKS) for line, (key, _) in zip(lines, parts, strict=True)]
    keys_end_blank = all(key.endswith((b" ", b"\t")) for key, _ in parts)
    return keys_end_blank or any(re.search(rb"[ \t]{2}", vector) for vector in vectors)


def _split(line: bytes, dim: int) -> tuple[bytes, list[bytes]]:
    """The key and the last `dim` fields. With too few fields, the first is taken for the key."""
    line = line.rstrip(_BLANKS)
    # The guard in front keeps a key of white space, or an empty one, from vanishing in the split.
    head, *fields = (b"." + line).rsplit(None, dim)
    if not fields:
        return line, fields
    return line[: line.index(fields[0], len(head) - 1) - 1], fields


def _parse_unusual(line: bytes, row: np.ndarray, *, padded: bool, trust_dim: bool) -> bytes:
    """Fills `row` from a line that the kernel declined, and returns the key."""
    dim = len(row)
    key, fields = _split(line, dim)
    if len(fields) < dim:
        raise MalformedError(f"expected a key and {dim} values, found {len(fields)}")
    values = [_number(field) for field in fields]
    if None in values:
        field = fields[values.index(None)]
        raise MalformedError(f"expected a key and {dim} values, but {excerpt(field)} is not a number")
    if not trust_dim and STRAY_VALUE.search(key):
        raise MalformedError(f"more than {dim} values; if the extra ones are part of the key, give `dim`")
    with np.errstate(over="ignore"):
        row[:] = values
    for column in np.flatnonzero(np.isinf(row)):
        if b"inf" not in fields[column].lower():
            raise MalformedError(f"{excerpt(fields[column])} is too large for {row.dtype}")
    return (key.rstrip(b" \t") or key) if padded else key


def read_text(
    stream: Stream, dim: int, dtype: np.dtype, *, first_line: int, padded: bool, trust_dim: bool
) -> Iterator[tuple[PackedKeys, np.ndarray]]:
    """Yields keys with rows of shape (n, dim). Values are rounded as `dtype(float(field))` rounds them."""
    line_number = first_line
    for data, end in whole_lines(stream):
        text = np.frombuffer(data, np.uint8, end)
        rows = np.empty((end // (2 * dim) + 1, dim), dtype)  # A value takes two bytes or more.
        keys, offsets = np.empty(end, np.uint8), np.zeros(len(rows) + 1, np.int64)
        start = count = 0
        while True:
            start, count = parse_lines(text, start, padded, rows, keys, offsets, count)
            if start == end:
                break
            line = data[start : data.index(b"\n", start)]
            start += len(line) + 1
            if not line.strip():
                line_number += 1
                continue
            try:
                key = _parse_unusual(line, rows[count], padded=padded, trust_dim=trust_dim)
            except MalformedError as error:
                raise MalformedError(f"line {line_number + count}: {error}: {excerpt(line)}") from None
            offsets[count + 1] = offsets[count] + len(key)
            keys[offsets[count] : offsets[count + 1]] = np.frombuffer(key, np.uint8)
            count += 1
        line_number += count
        if count:
            yield PackedKeys(keys[: offsets[count]], offsets[: count + 1]), rows[:count]
