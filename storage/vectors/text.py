"""Reads lines of "key number number ...". The last `dim` fields are the vector, and the rest is the key."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from storage.backend import PackedKeys
from storage.vectors.decimals import parse_lines
from storage.vectors.formats import MAX_LINE_BYTES, STRAY_VALUE, Batches, MalformedError, Options, excerpt
from storage.vectors.streams import Stream, whole_lines

# A row may have no more, since it is parsed anew at each line that might close its quote.
MAX_QUOTED_LINES = 200
_BLANKS = b" \t\r"
_MINUS_SIGN = "\N{MINUS SIGN}".encode()


class Dialect(NamedTuple):
    """How the usual line of a file looks. The kernel reads those, and leaves the others to Python."""

    separator: int
    keyed: bool
    padded: bool  # Blanks may come before a value.
    quoted: bool  # Quotation marks round a key are dropped.


class OpenQuoteError(MalformedError):
    """A quoted cell goes on in the next line."""


def number(field: bytes) -> float | None:
    try:
        return None if b"_" in field else float(field)
    except ValueError:
        return number(field.replace(_MINUS_SIGN, b"-")) if _MINUS_SIGN in field else None


def fill(row: np.ndarray, fields: list[bytes]) -> None:
    """Parses one field for each value of `row`."""
    values: list[float | None]
    try:
        values = list(map(number if b"_" in b"".join(fields) else float, fields))
    except ValueError:
        values = list(map(number, fields))
    if None in values:
        field = fields[values.index(None)]
        raise MalformedError(f"expected {len(row)} values, but {excerpt(field)} is not a number")
    with np.errstate(over="ignore"):
        row[:] = values
    for column in np.flatnonzero(np.isinf(row)):
        if b"inf" not in fields[column].lower():
            raise MalformedError(f"{excerpt(fields[column])} is too large for {row.dtype}")


def has_tabbed_keys(lines: list[bytes]) -> bool:
    """Whether a tab ends the keys, so that a number after a space is still a part of its key."""
    parts = [line.rstrip(_BLANKS).partition(b"\t") for line in lines]
    tabbed = [key for key, _, rest in parts if count_values(b"\t" + rest) and not STRAY_VALUE.search(key)]
    return 2 * len(tabbed) > len(lines)


def count_values(line: bytes, tabbed: bool = False) -> int:
    """How many numbers end the line. A number at its very start, or with `tabbed` before a tab, is the key."""
    if tabbed:
        line = line[max(line.find(b"\t"), 0) :]
    count = 0
    for field in reversed(re.split(rb"[ \t]+", line.rstrip(_BLANKS))[1:]):
        if number(field) is None:
            break
        count += 1
    return count


def usual_count(lines: list[bytes], tabbed: bool) -> int:
    """The commonest number of values on a line; of equals the least, since a key may end in a number."""
    counts = Counter(count_values(line, tabbed) for line in lines)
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


def parse_words(line: bytes, row: np.ndarray, *, dialect: Dialect, options: Options) -> bytes:
    """Fills `row` from a line that the kernel declined, and returns the key."""
    dim = len(row)
    key, fields = _split(line, dim)
    tabbed = dialect.separator == ord("\t")
    if tabbed and (tab := line.rstrip(_BLANKS).find(b"\t")) > len(key):
        fields = line[tab:].split()
    if len(fields) < dim:
        raise MalformedError(f"expected a key and {dim} values, found {len(fields)}")
    fill(row, fields)
    if options.dim is None and STRAY_VALUE.search(key):
        raise MalformedError(f"more than {dim} values; if the extra ones are part of the key, give `dim`")
    if tabbed and options.dim is None and b"\t" in key.strip():
        options.warn("some lines have extra cells, taken as part of the key; give `dim` if that is right")
    return (key.rstrip(b" \t") or key) if dialect.padded else key


def read_text(
    stream: Stream,
    dim: int,
    dtype: np.dtype,
    *,
    first_line: int,
    dialect: Dialect | None,
    parse: Callable[[bytes, np.ndarray], bytes | None],
    header: bytes = b"",
) -> Batches:
    """Yields keys with rows of shape (n, dim). Values are rounded as `dtype(float(field))` rounds them.

    `parse` takes the lines that do not follow `dialect`, and returns None for one that holds no row.
    A line equal to `header` is skipped, since files that were joined repeat it.
    """
    line_number, rest = first_line, b""
    for data, end in whole_lines(stream):
        if rest or header:
            data = b"\n" + rest + data[:end]
            for ending in (b"\n", b"\r\n") if header else ():
                data = data.replace(b"\n" + header + ending, b"\n\n")
            data, end, rest = data[1:], len(data) - 1, b""
        text = np.frombuffer(data, np.uint8, end)
        rows = np.empty((end // (2 * dim) + 1, dim), dtype)  # A value takes two bytes or more.
        keys, offsets = np.empty(end, np.uint8), np.zeros(len(rows) + 1, np.int64)
        start = stop = count = tries = 0
        while start < end:
            if dialect is not None and stop <= start:
                start, count = parse_lines[rows.dtype](text, start, *dialect, rows, keys, offsets, count)
                if start == end:
                    break
            stop = data.index(b"\n", max(start, stop))
            line = data[start:stop]
            try:
                key = parse(line, rows[count]) if line.strip(b" \t\r\v\f\x1a") else None
            except MalformedError as error:
                tries += 1
                is_too_long = tries > MAX_QUOTED_LINES or end - start > 2 * MAX_LINE_BYTES
                if is_too_long or not isinstance(error, OpenQuoteError):
                    raise MalformedError(f"line {line_number + count}: {error}: {excerpt(line)}") from None
                if (stop := data.find(b'"', stop, end)) < 0:
                    rest = data[start:end]
                    break
                continue
            start, line_number = stop + 1, line_number + line.count(b"\n") + (key is None)
            tries = 0
            if key is not None:
                offsets[count + 1] = offsets[count] + len(key)
                keys[offsets[count] : offsets[count + 1]] = np.frombuffer(key, np.uint8)
                count += 1
        line_number += count
        if count:
            yield PackedKeys(keys[: offsets[count]], offsets[: count + 1]), rows[:count]
    if rest:
        raise MalformedError(f"line {line_number}: a quotation mark is never closed: {excerpt(rest)}")
