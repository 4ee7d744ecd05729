"""Reads a matrix and its keys from a file of named arrays: NumPy's `.npz`, or safetensors."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from storage.vectors.binary import read_npy, read_npy_header, row_major
from storage.vectors.columns import KEY_NAME
from storage.vectors.formats import (
    MAX_LINE_BYTES,
    MAX_MEMBERS,
    Contents,
    MalformedError,
    Options,
    check_dim,
    decode_key,
    listing,
)
from storage.vectors.keys import key_lines, with_keys
from storage.vectors.streams import Stream
from storage.vectors.unpacking import open_zip, zip_errors

KEY_LINES = "key_lines"  # safetensors has no strings, so this tensor holds the bytes of a key file.
_SAFETENSORS_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "BF16": "<u2",
}


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Stream]  # The stream starts at the first value.


def _choose_matrix(arrays: dict[str, _Array], member: str | None) -> str:
    matrices = [name for name, array in arrays.items() if len(array.shape) == 2]
    chosen = [name for name in matrices if member in (None, name)]
    if len(chosen) != 1:
        advice = f"the matrices are {listing(matrices)}: choose one with `member`"
        raise MalformedError(advice if matrices else f"there is no 2-D array among {listing(list(arrays))}")
    return chosen[0]


def _add_keys(contents: Contents, arrays: dict[str, _Array], options: Options) -> Contents:
    """Takes the keys from the array that has one for each row, if there is one."""
    if options.has_key_file:
        return contents
    fitting = [name for name, array in arrays.items() if array.shape == (contents.declared,)]
    named = [name for name in arrays if KEY_NAME.fullmatch(name) and len(arrays[name].shape) == 1]
    texts = [name for name in fitting if arrays[name].dtype.kind in "USO"]
    chosen = [name for name in named if name in texts] or texts or named
    if options.key_column is not None:
        chosen = [name for name in arrays if name == options.key_column]
    elif not chosen:
        if whole := [name for name in fitting if arrays[name].dtype.kind in "iu"]:
            options.warn(f"the keys are row numbers; `key_column` can choose {listing(whole)}")
        return contents
    if len(chosen) != 1:
        raise MalformedError(f"choose the keys with `key_column`, from {listing(fitting)}")
    name, array = chosen[0], arrays[chosen[0]]
    if name not in fitting:
        raise MalformedError(
            f"there are {contents.declared:,} rows, but {name!r} has the shape {array.shape}"
        )
    if array.dtype.kind not in "USiu":
        raise MalformedError(
            f"the keys in {name!r} have the type {array.dtype}; save them with astype(str), or give `key_file`"
        )
    if not 0 < array.dtype.itemsize <= MAX_LINE_BYTES:
        raise MalformedError(f"the keys in {name!r} are empty or over the limit of {MAX_LINE_BYTES:,} bytes")
    contents.batches = with_keys(contents.batches, _keys(array))
    contents.key_type = "int" if array.dtype.kind in "iu" else "str"
    return contents


def _keys(array: _Array) -> Iterator[str | int]:
    for block in row_major(array.open(), array.shape[0], 1, array.dtype):
        keys = block[:, 0].tolist()
        yield from map(decode_key, keys) if array.dtype.kind == "S" else keys


def _check_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise MalformedError(f"the file has {count:,} arrays; the limit is {MAX_MEMBERS:,}")


def read_npz(file: IO[bytes], options: Options) -> Contents | None:
    """None for any other zip archive, and where `member` or the archive itself leaves just one `.npy` file."""
    archive = open_zip(file)
    names = archive.namelist()
    is_one_file = options.member in names or (len(names) == 1 and options.member is None)
    if not all(name.endswith(".npy") for name in names) or (is_one_file and options.format != "npz"):
        return None
    _check_count(len(names))
    arrays = {}
    for name in names:
        shape, _, dtype = read_npy_header(_open_member(archive, name))
        arrays[name.removesuffix(".npy")] = _Array(shape, dtype, partial(_open_values, archive, name))
    matrix = _choose_matrix(arrays, options.member and options.member.removesuffix(".npy"))
    contents = read_npy(_open_member(archive, f"{matrix}.npy"))
    contents.format = "npz"
    return _add_keys(contents, arrays, options)


def _open_member(archive: zipfile.ZipFile, name: str) -> Stream:
    with zip_errors():
        return Stream(archive.open(name).read)


def _open_values(archive: zipfile.ZipFile, name: str) -> Stream:
    read_npy_header(stream := _open_member(archive, name))
    return stream


def is_safetensors(head: bytes) -> bool:
    return head[5:9] == b"\0\0\0{"  # The high bytes of the header's length are 0, and its JSON follows.


def read_safetensors(file: IO[bytes], options: Options) -> Contents:
    """The safetensors package is not used: it maps the whole file, and its NumPy side has no bfloat16."""
    size = int.from_bytes(file.read(8), "little")
    if size > MAX_LINE_BYTES:
        raise MalformedError(f"the safetensors header is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    try:
        header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        arrays = {name: _tensor(file, 8 + size, entry) for name, entry in header.items()}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise MalformedError(f"the safetensors header is damaged or cut short ({error!r})") from error
    _check_count(len(arrays))
    name = _choose_matrix(arrays, options.member)
    (count, dim), dtype, open_matrix = arrays[name]
    check_dim(dim)
    if dtype.kind != "f" and header[name]["dtype"] != "BF16":
        raise MalformedError(
            f"{name!r} is stored as {header[name]['dtype']}, so it is probably quantised; save it as floats"
        )
    blocks = row_major(open_matrix(), count, dim, dtype)
    if header[name]["dtype"] == "BF16":  # A bfloat16 is the upper half of a float32.
        blocks = ((block.astype(np.uint32) << 16).view(np.float32) for block in blocks)
    contents = Contents("safetensors", dim, count, ((None, rows) for rows in blocks), key_type=None)
    if KEY_LINES in arrays and options.key_column is None and not options.has_key_file:
        contents.batches = with_keys(contents.batches, key_lines(arrays[KEY_LINES].open()))
        contents.key_type = "str"
        return contents
    return _add_keys(contents, arrays, options)


def _tensor(file: IO[bytes], data_start: int, entry: Any) -> _Array:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    dtype = np.dtype(_SAFETENSORS_TYPES.get(entry["dtype"], "V1"))
    if not all(type(n) is int and n >= 0 for n in (*shape, start, end, end - start)) or len(shape) > 32:
        raise ValueError("a shape or an offset is not a size")
    if data_start + end > os.fstat(file.fileno()).st_size:
        raise ValueError("a tensor ends after the file does")
    if dtype.kind != "V" and np.prod(shape, dtype=object) * dtype.itemsize != end - start:
        raise ValueError("a shape does not fit its offsets")
    return _Array(shape, dtype, partial(_open_range, file, data_start + start, data_start + end))


def _open_range(file: IO[bytes], start: int, end: int) -> Stream:
    def read(size: int) -> bytes:
        nonlocal start
        file.seek(start)  # The keys and the values are read by turns.
        data = file.read(min(size, end - start))
        start += len(data)
        return data

    return Stream(read)
