"""Turns lines of text into batches. A kernel reads the plain lines, and Python the others."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from storage.format.types import PackedKeys
from storage.inputs import limits
from storage.inputs.errors import FileError, excerpt
from storage.inputs.numbers import Numbers
from storage.inputs.text import Lines
from storage.vectors.decimals import parse_lines
from storage.vectors.formats import Batches, encode_key


class Plain(NamedTuple):
    """How a plain line of a file looks."""

    separator: int
    keyed: bool
    padded: bool  # Blanks may come before a value.
    quoted: bool  # Quotation marks round a key are dropped.


def read_text(
    lines: Lines,
    dim: int,
    dtype: np.dtype,
    *,
    plain: Plain | None,
    read_row: Callable[[], tuple[str, list[str]] | None],
    numbers: Numbers,
    header: str = "",
) -> Batches:
    """Yields keys with rows of shape (n, dim). Values are rounded as `dtype(float(field))` rounds them.

    `read_row` takes the next row from `lines`, and gives its key and values, or None if it is passed over.
    The kernel stops before each repeat of the `header`, which may look like a row.
    """
    while lines.fill():
        data, end = lines.data, lines.end
        text = np.frombuffer(data, np.uint8, end)
        # A value takes two bytes or more. The last row may go on in later blocks.
        rows = np.empty((end // (2 * dim) + 2, dim), dtype)
        keys, offsets = np.empty(end + 4 * limits.LINE_BYTES, np.uint8), np.zeros(len(rows) + 1, np.int64)
        count, stop = 0, -1
        while lines.data is data and lines.start < end:
            if plain is not None:
                if stop < lines.start:
                    repeat = data.find(encode_key(header), lines.start, end) if header else -1
                    stop = end if repeat < 0 else data.rfind(b"\n", 0, repeat) + 1
                lines.start, total = parse_lines[dtype](
                    text[:stop], lines.start, *plain, rows, keys, offsets, count
                )
                lines.number, count = lines.number + total - count, total
            if lines.start < end and (row := read_row()):
                _fill(rows[count], row[1], numbers, lines.number)
                key = encode_key(row[0])
                offsets[count + 1] = offsets[count] + len(key)
                keys[offsets[count] : offsets[count + 1]] = np.frombuffer(key, np.uint8)
                count += 1
        if count:
            keys[: offsets[count]].tobytes().decode("utf-8", lines.errors)  # The kernel takes any bytes.
            yield PackedKeys(keys[: offsets[count]], offsets[: count + 1]), rows[:count]


def _fill(row: np.ndarray, fields: list[str], numbers: Numbers, line: int) -> None:
    try:
        if len(fields) != len(row):
            raise FileError(f"expected {len(row)} values, found {len(fields)}")
        with np.errstate(over="ignore"):
            row[:] = numbers.many(fields)
        for column in np.flatnonzero(np.isinf(row)):
            if "inf" not in fields[column].lower():
                raise FileError(f"{excerpt(fields[column])} is too large for {row.dtype}")
    except FileError as error:
        raise FileError(f"line {line}: {error}") from None
