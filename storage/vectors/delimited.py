"""Reads vectors from text with columns: a column for each value, or one whose cells hold whole vectors."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import mode

from storage.inputs.delimited import CsvReader
from storage.inputs.errors import FileError, excerpt
from storage.inputs.numbers import Numbers, is_number, parse
from storage.inputs.text import Lines
from storage.vectors.columns import INDEX_NAME, KEY_NAME, Kind, choose_columns
from storage.vectors.formats import (
    FORMULA,
    MAX_DIM,
    Batches,
    Contents,
    Options,
    check_dim,
    exported_names,
    unpacked,
)
from storage.vectors.ids import id_reader
from storage.vectors.text import Plain, read_text

_GAP = re.compile(r"\s*(#?N/?A|NULL|None)?\s*")  # It says nothing of its column.
_INTEGER = re.compile(r"\s*[-+\u2212]?\d+\s*")
_FRACTION = re.compile(r"\W*\d[\d\s.,]*[.,]\d+\W*")  # It may be one that cannot be read, such as "(0.5)".
# NumPy, PyTorch and TensorFlow print a type round each value, or round the vector with its settings.
_WRAPPING = re.compile(
    r"""\b(?:dtype|device|grad_fn|requires_grad|shape)=(?:\([^)]*\)|[^,)]*)|[a-zA-Z][\w.]*+\("""
)
_PUNCTUATION = str.maketrans("[](){},", " " * 7)
_BRACKETED = re.compile(r"\s*(?:[\w.]*+\()?[\[{]|\s*\(.*, ")  # In accounts "(0.5)" is -0.5, and no tuple.


def _list_fields(cell: str) -> list[str]:
    return (_WRAPPING.sub(" ", cell) if "(" in cell else cell).translate(_PUNCTUATION).split()


def _kind(cell: str) -> Kind:
    if is_number(cell):
        return "int" if _INTEGER.fullmatch(cell) else "float"
    fields = _list_fields(cell)[:3]
    if (
        fields
        and all(map(is_number, fields))
        and (_BRACKETED.match(cell) or (len(fields) > 1 and "." in cell))
    ):
        return "list"
    return "text" if cell.strip() else "other"


def column_kinds(rows: list[list[str]], width: int) -> list[Kind]:
    """Lenient, so that faulty cells are reported, and do not turn a column of values into one of text."""

    def column_kind(place: int) -> Kind:
        cells = [row[place] for row in rows if place < len(row) and not _GAP.fullmatch(row[place])]
        kinds = list(map(_kind, cells))
        if not kinds:
            return "other" if rows else "float"
        if 2 * kinds.count("list") > len(kinds):
            return "list"
        fractions = sum(
            k == "float" or bool(_FRACTION.fullmatch(c[:40])) for k, c in zip(kinds, cells, strict=True)
        )
        whole = kinds.count("int")
        # Many keys are numbers, and the first column is where keys are expected.
        mostly = 2 * fractions > len(kinds) if place == 0 else 2 * (fractions + whole) >= len(kinds)
        if mostly or fractions + whole == len(kinds):
            return "float" if fractions else "int"
        return "text"

    return [column_kind(place) for place in range(width)]


def _counts_from_zero(cells: Sequence[str]) -> bool:
    """pandas names columns 0, 1, 2, and a spreadsheet may have formatted those names like the values."""
    return all(number in (parse(cell), parse(cell, ",")) for number, cell in enumerate(cells))


def _has_names_of_pandas(row: Sequence[str]) -> bool:
    is_named = not row[0] or (len(row) > 3 and KEY_NAME.fullmatch(row[0].strip()))
    return bool(is_named) and _counts_from_zero(row[1:])


def _maybe_header(first: Sequence[str]) -> FileError:
    return FileError(
        f"the first row, {excerpt(' '.join(first))}, may name the columns or be a vector; "
        "give `header=True` or `header=False`"
    )


def is_header(first: Sequence[str], below: list[list[str]], *, has_commas: bool = False) -> bool:
    """Whether the first row names the columns. pandas names them with numbers: `word,0,1,2`."""
    if _has_names_of_pandas(first):
        return True
    kinds = list(map(_kind, first))
    values = first[kinds[0] == "text" :]
    is_like_names = (len(values) > 2 and has_commas) or (len(values) > 1 and KEY_NAME.fullmatch(first[0]))
    if is_like_names and "float" in kinds and _counts_from_zero(values):
        cells = (cell for row in below for cell in row)
        if any((parse(cell) or parse(cell, ",") or 0) % 1 for cell in cells):
            raise _maybe_header(first)
    if {"float", "list"} & {*kinds} or "int" not in kinds:
        return not {"float", "list"} & {*kinds}
    numbers = [
        int(cell.replace("\u2212", "-")[:20]) for cell, k in zip(first, kinds, strict=True) if k == "int"
    ]
    names = [cell.strip() for cell, kind in zip(first, kinds, strict=True) if kind != "int"]
    numbers = numbers[::-1] if numbers[-1] == 0 else numbers
    counts_up = numbers[0] in (0, 1) and all(b == a + 1 for a, b in pairwise(numbers))
    from_zero = counts_up and numbers[0] == 0
    is_named = any(KEY_NAME.fullmatch(name) or INDEX_NAME.fullmatch(name) for name in names)
    if is_named and (from_zero or (counts_up and len(numbers) > 2)):
        return True
    fractions = 2 * sum(any(_kind(cell) == "float" for cell in row[1:]) for row in below) > len(below)
    if from_zero and fractions and len(numbers) > 1 and (has_commas or not names):
        return True
    rises = len(numbers) > 2 and all(a < b for a, b in pairwise(numbers))
    if below and (from_zero or (rises and (counts_up or fractions))):
        raise _maybe_header(first)
    return False


def has_key_column(kinds: Sequence[Kind], firsts: list[str], options: Options) -> bool:
    """Whether the first column of a file without a header holds keys. Numbers there may also be values."""
    if kinds[0] not in ("int", "float") or len(kinds) == 1 or "list" in kinds:
        return kinds[0] in ("text", "other") or len(kinds) > 1
    if options.has_key_file or options.dim:
        return not options.has_key_file and options.dim != len(kinds)
    if kinds[0] == "float" and any(re.match(r"\s*[-\u2212]|.*[eE]", cell) for cell in firsts):
        return False  # No code or version number has a sign or an exponent.
    are_ids = ("float" in kinds or len(kinds) == 2) and 2 * len(set(firsts)) > len(firsts)
    if options.key_type or (kinds[0] == "int" and are_ids):
        return kinds[0] == "int" or options.key_type == "str" or all(cell.endswith(".0") for cell in firsts)
    raise FileError(
        f"the first column may hold keys or values; give `dim` as {len(kinds) - 1} if they are keys, "
        f"and if not, `dim` as {len(kinds)} or a `key_file`"
    )


def _open(lines: Lines, options: Options) -> CsvReader:
    delimiter = options.delimiter or ("\t" if options.format == "tsv" else None)
    first = CsvReader(lines.ahead(), header=True, delimiter=delimiter, quote=options.quote)
    if len(first.names) > 2 * MAX_DIM:  # Such a file is refused before each of its cells is examined.
        check_dim(len(first.names) - 1)
    header = options.header
    if header is None:
        names = first.names[-len(first._header) :]  # R has no name above its row names.
        header = is_header(names, first.sample, has_commas=first._dialect.delimiter != " ")
    reader = CsvReader(lines, header=header, delimiter=delimiter, quote=options.quote)
    for start in (0, 1):
        if header and _counts_from_zero(reader.names[start:]):
            reader.names[start:] = map(str, range(len(reader.names) - start))
    return reader


def _choose(reader: CsvReader, kinds: list[Kind], options: Options) -> tuple[int | None, list[int]]:
    """Without a header or options, a row is a key and its values, in either order, or the values alone."""
    if reader.has_header or options.value_columns:
        return choose_columns(reader.names, kinds, options, reader.sample)
    texts = [place for place, kind in enumerate(kinds) if kind == "text"]
    if options.key_column is not None or len(texts) == 1:
        key, values = choose_columns(reader.names, kinds, options)
        return key, [place for place in values if place not in texts[:1]]
    if texts:
        raise FileError(f"column {texts[-1] + 1} holds text; give the `key_column` and the `value_columns`")
    key = 0 if has_key_column(kinds, [row[0] for row in reader.sample], options) else None
    return key, list(range(key is not None, len(kinds)))


def _with_ids(batches: Batches, read_id: Callable[[str], str]) -> Batches:
    for keys, rows in batches:
        yield keys if keys.data.tobytes().isalnum() else list(map(read_id, unpacked(keys))), rows


def read_delimited(lines: Lines, options: Options) -> tuple[Contents, bool]:
    """Also whether the file is one of our own exports."""
    reader = _open(lines, options)
    width = len(reader.names)
    kinds = column_kinds(reader.sample, width)
    while not reader.has_header and kinds[-1] == "other":  # Each line may end in a delimiter.
        del kinds[-1], reader.names[-1]
    key, values = _choose(reader, kinds, options)
    sample = [row for row in reader.sample if len(row) > max(key or 0, *values)]
    cells = [row[place] for row in sample for place in values]
    is_list = kinds[values[0]] == "list"
    dim = mode(len(_list_fields(cell)) for cell in cells or [""]) if is_list else len(values)
    check_dim(dim)

    is_export = reader.has_header and reader.names == exported_names(dim)
    keys = [] if key is None or is_export else [row[key] for row in sample if row[key]]
    # Text cannot say that "7" is a number. So the name `id`, which an export gives to integers, does.
    is_id = key is not None and reader.names[key].lower() == "id"
    are_integers = is_id and all(re.fullmatch(r"(0|-?[1-9][0-9]{0,18})(\.0)?", each) for each in keys)

    def read_row() -> tuple[str, list[str]] | None:
        if (row := reader._read_row()) is None:
            return None
        if any(map(str.strip, row[len(kinds) :])):
            raise FileError(f"line {reader.line}: expected {len(kinds)} cells, found {len(row)}")
        text = "" if key is None else row[key]
        if is_export and text.startswith("'") and FORMULA.match(text):
            text = text[1:]
        return text, _list_fields(row[values[0]]) if is_list else [row[place] for place in values]

    dialect = reader._dialect
    numbers = Numbers("." if is_list else options.decimal, cells, dialect.delimiter)
    decimal = numbers.settle() or numbers.usual
    is_plain = key in (0, None) and values == list(range(key is not None, width)) and not is_list
    is_plain &= len(dialect.delimiter.encode()) == 1 and dialect.quote in ('"', "") and decimal == "."
    plain = Plain(ord(dialect.delimiter[0]), keyed=key == 0, padded=True, quoted=bool(dialect.quote))
    batches = read_text(
        lines,
        dim,
        options.precision,
        plain=plain if is_plain else None,
        read_row=read_row,
        numbers=numbers,
        header=reader._header_line,
    )
    column = "" if key is None else reader.names[key] or "index"
    if read_id := id_reader(keys, column, options.key_type, are_integers=are_integers):
        batches = _with_ids(batches, read_id)
    key_type = None if key is None else "int" if are_integers else "str"
    return Contents("tsv" if dialect.delimiter == "\t" else "csv", dim, None, batches, key_type), is_export
