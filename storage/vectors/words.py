"""Reads word2vec and GloVe: rows of a key and then its values. A key may hold anything, and nothing is quoted."""

import re
from collections import Counter

import numpy as np

from storage.inputs import limits
from storage.inputs.errors import FileError, excerpt
from storage.inputs.numbers import Numbers, is_number
from storage.inputs.streams import Stream
from storage.inputs.text import BLANKS, BLOCK_BYTES, CONTROL, Lines
from storage.vectors.formats import MAX_DIM, Batches, Contents, Options, check_dim, decode_key
from storage.vectors.text import Plain, read_text

HEADER = re.compile(r"[ \r\n]*(\d{1,19})[ \t]+(\d{1,19})[ \t\r]*")
_BINARY_HEADER = re.compile(HEADER.pattern.encode() + rb"\n")
_BLANK = re.compile(r"[ \t]+")
_VALUE = re.compile(r"[-+\u2212]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+\u2212]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


def has_values_inside(key: str) -> bool:
    """Whether "windows 95 0.5 0.25" might as well be the key "windows" with one value too many."""
    return any(map(is_number, _BLANK.split(key.strip(" \t"))[1:]))


def _split(line: str, dim: int) -> tuple[str, list[str]]:
    """The key and the last `dim` fields. With too few fields, the first is taken for the key."""
    line = line.rstrip(BLANKS)
    # The guard in front keeps a key of white space, or an empty one, from vanishing in the split.
    head, *fields = ("." + line).rsplit(None, dim)
    return line[: line.index(fields[0], len(head) - 1) - 1] if fields else line, fields


def _count_values(line: str) -> int:
    """How many numbers end the line. A number at its very start is the key."""
    fields = _split(line, MAX_DIM + 1)[1][::-1]
    return next((count for count, field in enumerate(fields) if not _VALUE.fullmatch(field)), len(fields))


class Sample:
    """The first lines of a file, as keys and values."""

    def __init__(self, lines: list[str], dim: int | None) -> None:
        self.lines = lines[:25]
        parts = [line.rstrip(BLANKS).partition("\t") for line in self.lines]
        after_tabs = [
            0 if re.search(r" -?\d*\.\d{3}", key) else _count_values(tab + rest) for key, tab, rest in parts
        ]
        # Where a tab ends the keys, a number after a space is still a part of its key.
        self.tabbed = 2 * sum(count >= (dim or 1) for count in after_tabs) > len(parts)
        counts = Counter(after_tabs if self.tabbed else map(_count_values, self.lines))
        # Of equally common counts it is the least, since a key may end in a number.
        self.found = min(counts, key=lambda count: (-counts[count], count == 0, count), default=0)
        self.rows = [_split(line, min(dim or self.found, MAX_DIM)) for line in self.lines]

    def is_padded(self) -> bool:
        """Whether runs of blanks align the columns. If not, a key keeps the blanks that it ends with."""
        vectors = (
            line[len(key) :].rstrip(BLANKS) for line, (key, _) in zip(self.lines, self.rows, strict=True)
        )
        keys_end_blank = all(key.endswith((" ", "\t")) for key, _ in self.rows)
        return keys_end_blank or any(re.search(r"[ \t]{2}", vector) for vector in vectors)


def read_words(lines: Lines, dim: int, sample: Sample, options: Options) -> Batches:
    check_dim(dim)
    plain = Plain(ord("\t" if sample.tabbed else " "), keyed=True, padded=sample.is_padded(), quoted=False)

    def read_row() -> tuple[str, list[str]] | None:
        if not (line := next(lines)).strip(BLANKS):
            return None
        key, fields = _split(line, dim)
        if sample.tabbed and (tab := line.rstrip(BLANKS).find("\t")) > len(key):
            fields = line[tab:].split()
        has_more = "\t" in key.strip() if sample.tabbed and "\t" in line else has_values_inside(key)
        if has_more and options.dim is None:
            raise FileError(
                f"line {lines.number} ({excerpt(line)}): there are more than {dim} values; "
                "if the extra ones are part of the key, give `dim`"
            )
        return (key.rstrip(" \t") or key) if plain.padded else key, fields

    numbers = Numbers(options.decimal, [field for _, fields in sample.rows for field in fields[:20]])
    kernel = None if numbers.settle() == "," else plain
    return read_text(lines, dim, options.precision, plain=kernel, read_row=read_row, numbers=numbers)


def read_binary(stream: Stream, options: Options) -> Contents | None:
    """None for anything but word2vec's binary format."""
    head = stream.peek(1 << 19)
    if not (header := _BINARY_HEADER.match(head)):
        return None
    count, dim = int(header[1]), int(header[2])
    lines = [line for line in head[header.end() :].split(b"\n", 25)[:25] if line.strip()]
    # Packed floats soon hold a control or a non-ASCII byte, where text has its last value.
    is_packed = any(CONTROL.search(line) or not line.split()[-1].isascii() for line in lines)
    is_spelled = 2 * sum(_count_values(decode_key(line)) >= dim for line in lines) > len(lines)
    if options.format is None and (is_spelled or not is_packed):
        return None
    check_dim(dim)
    stream.read(header.end())
    return Contents("word2vec-binary", dim, count, _read_records(stream, dim, options))


def _read_records(stream: Stream, dim: int, options: Options) -> Batches:
    """A record is a key, a space, `dim` little-endian float32 values, and perhaps a newline."""
    size, rest, count = 4 * dim, b"", 0
    encoding, errors = options.encoding or "utf-8", options.unicode_errors
    while chunk := stream.read(BLOCK_BYTES):
        data, start = rest + chunk, 0
        keys, spaces, last = [], [], len(data) - size
        while 0 <= (space := data.find(b" ", start)) < last:
            keys.append(data[start:space].lstrip(b"\n").decode(encoding, errors))
            start = space + 1 + size
            spaces.append(space)
        rest, count = data[start:], count + len(keys)
        if len(rest) > limits.LINE_BYTES:
            raise FileError(f"record {count + 1:,} is longer than the limit of {limits.LINE_BYTES:,} bytes")
        if keys:
            after = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8, offset=1), size)
            yield keys, after[spaces].view("<f4")
    if rest.strip(b"\r\n"):
        raise FileError(
            f"binary record {count + 1:,} is incomplete: the file is cut short, or its dimension is not {dim}"
        )
