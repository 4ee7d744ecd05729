"""Tells a file's format, dimension and layout from its first bytes."""

import re

import numpy as np

from storage.vectors.binary import NPY_MAGIC, read_npy, read_records
from storage.vectors.formats import MAX_LINE_BYTES, Contents, MalformedError, check_dim, excerpt
from storage.vectors.streams import Stream, as_utf8
from storage.vectors.text import count_values, is_padded, read_text, usual_count

_HEADER = re.compile(rb"\s*(\d{1,19})[ \t]+(\d{1,19})[ \t\r]*(?:\n|\Z)")
_LINE = re.compile(rb"[^\n]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SAMPLE_LINES, _SAMPLE_BYTES = 25, 1 << 18


def recognise(
    stream: Stream, *, format: str | None, dim: int | None, dtype: np.dtype, key_stream: Stream | None
) -> Contents:
    """Reads the header, if there is one. `dtype` is the precision that text is parsed to."""
    if format == "npy" or (format is None and stream.peek(len(NPY_MAGIC)) == NPY_MAGIC):
        contents = read_npy(stream, key_stream)
    elif key_stream is not None:
        raise MalformedError("`key_file` goes with a .npy array, and this is not one")
    else:
        contents = _recognise_words(as_utf8(stream), format, dim, dtype)
    if dim not in (None, contents.dim):
        raise MalformedError(f"the header says that the dimension is {contents.dim}, not {dim}")
    return contents


def _recognise_words(stream: Stream, format: str | None, given_dim: int | None, dtype: np.dtype) -> Contents:
    head = stream.peek(MAX_LINE_BYTES + 64)
    header = None if format == "glove" else _HEADER.match(head)
    lines = _sample(head, header.end() if header else 0)
    found = usual_count(lines)
    if header and format is None and found == 1 and int(header[2]) != 1 and _is_text(lines):
        header = None  # "7 3" is a row when the other rows have one value too.

    if header:
        stream.read(header.end())
        declared, dim = int(header[1]), int(header[2])
        check_dim(dim)
        is_packed = len(head) > header.end() and not _is_text(lines)
        if format == "word2vec-binary" or (format is None and found < dim and is_packed):
            return Contents("word2vec-binary", dim, declared, read_records(stream, dim))
        if given_dim is None and lines and min(map(count_values, lines)) > dim:
            raise MalformedError(
                f"the header says that the dimension is {dim}, but the lines have {found} values; "
                "if the extra ones are part of the keys, give `dim`"
            )
    elif format not in (None, "glove"):
        raise MalformedError(f'a {format} file starts with a line "count dimension", not {excerpt(head)}')
    elif not lines and head.strip():
        raise MalformedError(f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    elif not lines:
        raise MalformedError("the file is empty")
    elif not (dim := given_dim or found):
        raise MalformedError(
            f"expected a key and then numbers, apart by spaces or tabs, but found {excerpt(lines[0])}"
        )
    else:
        check_dim(dim)
        declared = None

    batches = read_text(
        stream,
        dim,
        dtype,
        first_line=1 + (header[0].count(b"\n") if header else 0),
        padded=is_padded(lines, dim),
        trust_dim=given_dim is not None,
    )
    return Contents("word2vec" if header else "glove", dim, declared, batches)


def _sample(head: bytes, start: int) -> list[bytes]:
    """The first few whole lines that are not blank."""
    lines: list[bytes] = []
    for line in _LINE.finditer(head, start):
        enough = len(lines) == _SAMPLE_LINES or (lines and line.end() > _SAMPLE_BYTES)
        if enough or line.end() - line.start() > MAX_LINE_BYTES:
            break
        if line[0].strip():
            lines.append(line[0])
    return lines


def _is_text(lines: list[bytes]) -> bool:
    """Whether what follows the keys could be text. Packed floats soon hold a control or a non-ASCII byte."""
    ends = [line.rstrip(b" \t\r").rpartition(b" ")[2].rpartition(b"\t")[2] for line in lines]
    return bool(lines) and not _CONTROL.search(b"".join(lines)) and all(map(bytes.isascii, ends))
