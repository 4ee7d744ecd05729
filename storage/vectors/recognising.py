"""Tells a file's format, dimension and layout from its first bytes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from storage.vectors import delimited, named_arrays, parquet
from storage.vectors.binary import NPY_MAGIC, read_npy, read_records
from storage.vectors.formats import (
    MAX_LINE_BYTES,
    Batches,
    Contents,
    MalformedError,
    Options,
    check_dim,
    excerpt,
)
from storage.vectors.streams import Stream, as_utf8
from storage.vectors.text import (
    Dialect,
    count_values,
    has_tabbed_keys,
    is_padded,
    parse_words,
    read_text,
    usual_count,
)
from storage.vectors.totals import without_total
from storage.vectors.unpacking import unpacked

_HEADER = re.compile(rb"\s*(\d{1,19})[ \t]+(\d{1,19})[ \t\r]*(?:\n|\Z)")
_LINE = re.compile(rb"[^\n]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SAMPLE_LINES, _SAMPLE_BYTES = 25, 1 << 18
_SPARSE = re.compile(rb"[ \t]\d+:[-+.\deE]+\s*\Z")
_JSON = re.compile(rb'\s*(\[\s*)?(\{\s*"|\[\s*[-\d"])')
# These keep their index at the end or their keys apart from the values, so they cannot be streamed.
_SEEKING = {
    "parquet": (parquet.recognises, parquet.read),
    "safetensors": (named_arrays.is_safetensors, named_arrays.read_safetensors),
}


@contextmanager
def recognise(file: IO[bytes], options: Options) -> Iterator[Contents]:
    """Reads as far as the first row."""
    if file.seekable() and (contents := _recognise_seekable(file, options)):
        yield _checked(contents, options)
        return
    with unpacked(file, options.member) as stream:
        for format, (recognises, _) in _SEEKING.items():
            if recognises(stream.peek(16)):
                raise MalformedError(
                    f"a {format} file cannot be read from a pipe or archive; unpack it first"
                )
        if options.format == "npy" or stream.peek(len(NPY_MAGIC)) == NPY_MAGIC:
            yield _checked(read_npy(stream), options)
        elif options.format in (*_SEEKING, "npz"):
            raise MalformedError(f"this is not a {options.format} file: it starts {excerpt(stream.peek(16))}")
        else:
            yield _checked(_recognise_text(as_utf8(stream, options.encoding), options), options)


def _recognise_seekable(file: IO[bytes], options: Options) -> Contents | None:
    head = file.read(16)
    file.seek(0)
    for recognises, read in _SEEKING.values():
        if recognises(head):
            return read(file, options)
    contents = named_arrays.read_npz(file, options) if head.startswith(b"PK\x03\x04") else None
    if contents is None:
        file.seek(0)
    return contents


def _checked(contents: Contents, options: Options) -> Contents:
    """Refuses an option that the file contradicts, rather than ignore it."""
    if options.dim not in (None, contents.dim):
        raise MalformedError(f"the file says that the dimension is {contents.dim}, not {options.dim}")
    if options.format not in (None, contents.format) and (options.format, contents.format) != ("csv", "tsv"):
        raise MalformedError(f"the format is {contents.format}, not {options.format}")
    has_columns = contents.format in ("csv", "tsv", "parquet")
    if options.value_columns and not has_columns:
        raise MalformedError(f"a {contents.format} file has no columns for `value_columns` to choose")
    if options.key_column is not None and not (has_columns or contents.format in ("npz", "safetensors")):
        raise MalformedError(f"a {contents.format} file has no columns for `key_column` to choose")
    return contents


def _recognise_text(stream: Stream, options: Options) -> Contents:
    format = options.format
    head = stream.peek(MAX_LINE_BYTES + 64)
    header = None if format in ("glove", "csv", "tsv") or options.header is False else _HEADER.match(head)
    lines = _sample(head, header.end() if header else 0)
    tabbed = has_tabbed_keys(lines)
    if tabbed and (said := options.dim or (header and int(header[2]))):
        tabbed = usual_count(lines, tabbed) >= said
    found = usual_count(lines, tabbed)
    if not found and any(map(_SPARSE.search, lines)) and _is_text(lines):
        raise MalformedError("the rows are sparse, as index:value; write out every value, zeros included")
    if header and format is None and found == 1 and int(header[2]) != 1 and _is_text(lines):
        header = None  # "7 3" is a row when the other rows have one value too.

    def read_words(dim: int, first_line: int) -> Batches:
        dialect = Dialect(
            ord("\t" if tabbed else " "), keyed=True, padded=is_padded(lines, dim), quoted=False
        )
        parse = partial(parse_words, dialect=dialect, options=options)
        return read_text(stream, dim, options.precision, first_line=first_line, dialect=dialect, parse=parse)

    if header:
        stream.read(header.end())
        declared, dim = int(header[1]), int(header[2])
        check_dim(dim)
        is_packed = len(head) > header.end() and not _is_text(lines)
        if format == "word2vec-binary" or (format is None and found < dim and is_packed):
            return Contents("word2vec-binary", dim, declared, read_records(stream, dim))
        if options.dim is None and lines and min(count_values(line, tabbed) for line in lines) > dim:
            raise MalformedError(
                f"the header says that the dimension is {dim}, but the lines have {found} values; "
                "if the extra ones are part of the keys, give `dim`"
            )
        return Contents("word2vec", dim, declared, read_words(dim, 1 + header[0].count(b"\n")))

    if format in ("word2vec", "word2vec-binary"):
        raise MalformedError(f'a {format} file starts with a line "count dimension", not {excerpt(head)}')
    if not lines:
        too_long = f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
        raise MalformedError(too_long if head.strip() else "the file is empty")
    if not found and _JSON.match(head):
        raise MalformedError("this is JSON; convert it to CSV or Parquet, as with pandas.read_json")
    if format != "glove" and (contents := delimited.read(stream, options, glove_dim=found)):
        contents.batches = without_total(contents.batches, options)
        return contents
    if not (dim := options.dim or found):
        raise MalformedError(
            f"expected a key and then numbers, apart by spaces, tabs or commas, but found {excerpt(lines[0])}"
        )
    check_dim(dim)
    batches = read_words(dim, 1)
    return Contents("glove", dim, None, batches if format else without_total(batches, options))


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
