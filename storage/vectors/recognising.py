"""Tells a file's format from its first bytes, and gives it to that format's reader."""

import re

import numpy as np

from storage.inputs import magic
from storage.inputs.errors import FileError, OtherFormatError, excerpt
from storage.inputs.files import Sequential
from storage.inputs.npy import is_npz, read_npy, read_npz
from storage.inputs.numbers import is_number
from storage.inputs.safetensors import read_safetensors
from storage.inputs.text import Lines, lines_of
from storage.inputs.unpacking import Input
from storage.vectors import delimited, words
from storage.vectors.formats import MAX_DIM, Batches, Contents, Options, unpacked
from storage.vectors.named_arrays import read_arrays
from storage.vectors.parquet import read_parquet

# What is left before the last numbers of "the, 0.5, 0.25", of "the,0.5 0.25" and of "the 0,5 3" is no key.
_ENDS_IN_A_CELL = re.compile(r".[,;|](\s*|-?\d*\.\d+(e[-+]?\d+)?)$|\s[-\u2212]?\d+,\d+$|\t\S*\d\S*$")
_OPENS_A_VECTOR = re.compile(r'[,;|\t]"[\w.(]*\[')  # NumPy wraps the rest of such a cell over more lines.
_SPARSE = re.compile(r"(\s\d+:[-+.\deE]+){2}\s*$")
_QUOTED = re.compile(r'".*(""|\s).*"')  # A writer of CSV would have had to quote this key.
_TOTAL = re.compile(r"\W*((grand |sub)?tota(l|ls|le|al)|sum(me|a)?|gesamt\w*)\W*|", re.IGNORECASE)


def recognise(source: Input, options: Options) -> Contents:
    """Reads as far as the first row. Refuses an option that the file contradicts, rather than ignore it."""
    contents = _read(source, options)
    if options.dim not in (None, contents.dim):
        raise FileError(f"the file says that the dimension is {contents.dim}, not {options.dim}")
    if options.format not in (None, contents.format) and (options.format, contents.format) != ("csv", "tsv"):
        raise FileError(f"the format is {contents.format}, not {options.format}")
    has_columns = contents.format in ("csv", "tsv", "parquet")
    if options.value_columns and not has_columns:
        raise FileError(f"a {contents.format} file has no columns for `value_columns` to choose")
    if options.key_column is not None and not (has_columns or contents.format in ("npz", "safetensors")):
        raise FileError(f"a {contents.format} file has no columns for `key_column` to choose")
    return contents


def _read(source: Input, options: Options) -> Contents:
    file, archive = source.file, source.archive
    if source.format == "parquet":
        return read_parquet(source.raw, options)
    if file and source.format == "safetensors":
        return read_arrays("safetensors", read_safetensors(file)[0], options)
    if file and source.format == "npy":
        return read_arrays("npy", {"": read_npy(file)}, options)
    if archive and is_npz(archive):
        return read_arrays("npy" if options.format == "npy" else "npz", read_npz(archive), options)
    stream = source.unpacked(options.member)
    match format := magic.format_of(stream.peek(magic.HEAD_BYTES)):
        case "npy":
            return read_arrays("npy", {"": read_npy(Sequential(stream))}, options)
        case "parquet" | "safetensors":  # These keep their index at the end, or their keys apart.
            raise FileError(f"a {format} file cannot be read from a pipe or archive; unpack it first")
    if options.format in (None, "word2vec-binary") and (contents := words.read_binary(stream, options)):
        return contents
    return _read_text(lines_of(stream, options.encoding, options.unicode_errors), options)


def _read_text(lines: Lines, options: Options) -> Contents:
    format = options.format
    lines.skip_to(options.skip_lines)
    if not (first := lines.sample()):
        raise FileError("the file is empty")
    if format is None and any(_SPARSE.search(line[-80:]) for line in first):
        raise OtherFormatError("the rows are sparse, as index:value")
    header = (
        None
        if format in ("glove", "csv", "tsv") or options.header is False
        else words.HEADER.fullmatch(first[0])
    )
    if header:
        declared, dim = int(header[1]), int(header[2])
        sample = words.Sample(first[1:], dim)
        # "7 3" is a row when the other rows have one value too, and pandas names two columns "0 1".
        if format or ((sample.found != 1 or dim == 1) and (declared or len(first) == 1)):
            while next(lines) != first[0]:
                pass
            return Contents("word2vec", dim, declared, words.read_words(lines, dim, sample, options))
        if (
            declared
            and options.dim is None
            and not all(is_number(key) for key, _ in words.Sample(first[1:], 1).rows)
        ):
            raise FileError(
                f"the first line declares {dim:,} values, but the rows have 1, so the file may be cut short; "
                "give `header=False` if that line is a row"
            )
    if format in ("word2vec", "word2vec-binary"):
        raise FileError(f'a {format} file starts with a line "count dimension", not {excerpt(first[0])}')

    sample = words.Sample(first, options.dim)
    is_export = False
    if format == "glove" or (format is None and _is_glove(sample, options)):
        dim = options.dim or sample.found
        contents = Contents("glove", dim, None, words.read_words(lines, dim, sample, options))
    else:
        contents, is_export = delimited.read_delimited(lines, options)
    if format is None and contents.key_type and not is_export:
        contents.batches = _refusing_a_total(contents.batches)
    return contents


def _is_glove(sample: words.Sample, options: Options) -> bool:
    """Whether text is rows of a key and then numbers, with no header, and no sign of any other delimiter."""
    has_columns = options.header or options.key_column or options.value_columns or options.has_key_file
    if has_columns or options.delimiter or options.quote or not sample.found:
        return False
    if _OPENS_A_VECTOR.search(sample.lines[0][:4096]):
        return False
    if sample.found > MAX_DIM:  # The count stops there.
        raise FileError(f"the dimension is over the limit of {MAX_DIM:,}")
    keys = [key for key, _ in sample.rows]
    if options.dim is None and 2 * sum(bool(_ENDS_IN_A_CELL.search(key[-60:])) for key in keys) > len(keys):
        return False
    are_quoted = all(re.fullmatch(r'".+"', key) for key in keys) or any(
        _QUOTED.fullmatch(k[:200]) for k in keys
    )
    if (options.dim or 0) > sample.found or (are_quoted and options.quote is None):
        return False
    rows = [line.split() for line in sample.lines]
    if options.header is None and delimited.is_header(
        [""] * sample.lines[0].startswith("\t") + rows[0], rows[1:]
    ):
        return False
    # A column of fractions with one faulty cell is no column of words.
    are_fractions = delimited.column_kinds([[key] for key in keys], 1) == ["float"]
    if not are_fractions and not all(map(is_number, keys)):
        return True
    kinds = delimited.column_kinds(rows, max(map(len, rows)))
    return not (are_fractions and sample.tabbed) and delimited.has_key_column(kinds, keys, options)


def _refusing_a_total(batches: Batches) -> Batches:
    """A spreadsheet may have a row of sums at its end, but "total" is also a word."""
    sums, count = 0.0, 0
    for keys, rows in batches:
        yield keys, rows
        with np.errstate(all="ignore"):
            sums, count = sums + rows.sum(axis=0), count + len(rows)
            # A spreadsheet saves rounded numbers, and may have added in the names 0, 1, 2 that pandas gives.
            gaps = (np.abs(sums + names - 2 * rows[-1]).max() for names in (0, np.arange(rows.shape[1])))
            is_sum = min(gaps) < 0.01 * np.abs(rows[-1]).max()
    if count > 2 and is_sum and _TOTAL.fullmatch(key := unpacked(keys)[-1]):
        raise FileError(
            f"the last row, {key!r}, is the sum of the others; delete it, or give the `format` if it is a vector"
        )
