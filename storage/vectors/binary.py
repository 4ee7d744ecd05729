"""Reads the two binary formats: word2vec's records, and NumPy's `.npy`."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from storage.vectors.formats import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    Batches,
    Contents,
    MalformedError,
    check_dim,
    decode_key,
    excerpt,
)
from storage.vectors.streams import Stream

NPY_MAGIC = b"\x93NUMPY"


def read_records(stream: Stream, dim: int) -> Batches:
    """A record is a key, a space, `dim` little-endian float32 values, and perhaps a newline."""
    size, rest, count = 4 * dim, b"", 0
    while chunk := stream.read(CHUNK_BYTES):
        data, start = rest + chunk, 0
        keys, vectors = [], []
        while 0 <= (space := data.find(b" ", start)) < len(data) - size:
            keys.append(decode_key(data[start:space].lstrip(b"\n")))
            start = space + 1 + size
            vectors.append(data[space + 1 : start])
        rest, count = data[start:], count + len(keys)
        if len(rest) > MAX_LINE_BYTES:
            raise MalformedError(f"record {count + 1:,} is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        if keys:
            yield keys, np.frombuffer(b"".join(vectors), "<f4").reshape(-1, dim)
    if rest.strip(b"\r\n"):
        key = excerpt(rest.lstrip(b"\n").partition(b" ")[0])
        raise MalformedError(
            f"binary record {count + 1:,} ({key}) is incomplete: "
            f"the file is cut short, or its dimension is not {dim}"
        )


def read_npy_header(stream: Stream) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the array is in Fortran order, and the type."""
    headers = np.lib.format
    file: Any = stream
    try:
        major, _ = headers.read_magic(file)
        if major > 1 and int.from_bytes(stream.peek(4), "little") > MAX_LINE_BYTES:
            raise ValueError("it is too long")
        read_header = headers.read_array_header_1_0 if major == 1 else headers.read_array_header_2_0
        return read_header(file)
    except Exception as error:  # NumPy lets several kinds through from Python's parser.
        raise MalformedError(f"the .npy header cannot be read: {error}") from error


def read_npy(stream: Stream) -> Contents:
    shape, by_columns, dtype = read_npy_header(stream)
    if len(shape) != 2 or shape[0] < 0 or dtype.kind not in "fiu":
        raise MalformedError(f"expected a 2-D array of numbers, found shape {shape} and type {dtype}")
    count, dim = shape
    check_dim(dim)
    blocks = (_column_major if by_columns and count else row_major)(stream, count, dim, dtype)
    return Contents("npy", dim, count, ((None, rows) for rows in blocks), key_type=None)


def _cut_short(count: int) -> MalformedError:
    return MalformedError(f"the file is cut short: it does not hold the {count:,} rows that it declares")


def row_major(stream: Stream, count: int, dim: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    row_bytes = dim * dtype.itemsize
    step = CHUNK_BYTES // row_bytes or 1
    for start in range(0, count, step):
        size = min(step, count - start) * row_bytes
        if len(data := stream.read(size)) < size:
            raise _cut_short(count)
        yield np.frombuffer(data, dtype).reshape(-1, dim)


def _column_major(stream: Stream, count: int, dim: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    # The first row ends where the file does, so the stream has to be laid on disk first.
    with tempfile.TemporaryFile() as file:
        file.writelines(iter(lambda: stream.read(CHUNK_BYTES), b""))
        file.flush()
        if file.tell() < count * dim * dtype.itemsize:
            raise _cut_short(count)
        array = np.memmap(file, dtype, "r", shape=(count, dim), order="F")
        step = CHUNK_BYTES // (dim * dtype.itemsize)
        for start in range(0, count, step):
            yield np.array(array[start : start + step], order="C")
