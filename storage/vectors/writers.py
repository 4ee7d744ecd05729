"""One writer for each format. Each takes batches of keys as bytes with their rows, and holds one at a time."""

import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from storage.file.drafts import drafting
from storage.inputs.text import BLOCK_BYTES
from storage.inputs.unpacking import pyarrow
from storage.vectors.decimals import MAX_NUMBER_BYTES, format_rows
from storage.vectors.formats import (
    FORMULA,
    KEY_LINES,
    Batches,
    decode_key,
    encode_key,
    exported_names,
    key_file_of,
)

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_SAFETENSORS_HEADER_BYTES = 504  # Two entries always fit, and the data after it starts at a multiple of 8.


class Header(NamedTuple):
    format: str
    rows: int
    dim: int
    dtype: np.dtype
    has_integer_keys: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.dim


def _write_words(path: Path, header: Header, batches: Batches) -> None:
    with replacing(path) as file:
        if header.format != "glove":
            file.write(b"%d %d\n" % header.shape)
        for keys, rows in batches:
            vectors = _packed(rows) if header.format == "word2vec-binary" else _spelled(rows)
            file.write(b"".join(chain.from_iterable(zip(keys, vectors, strict=True))))


def _write_delimited(path: Path, header: Header, batches: Batches) -> None:
    delimiter = "\t" if header.format == "tsv" else ","
    names = exported_names(header.dim, header.has_integer_keys)
    with replacing(path) as file:
        file.write(delimiter.join(names).encode() + b"\n")
        for keys, rows in batches:
            # The csv module quotes the keys. Numbers need no quotes, and our own spelling of them is faster.
            writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
            texts = map(decode_key, keys)
            if not header.has_integer_keys:
                texts = map(_as_text, texts)
            writer.writerows(zip(texts))
            cells = encode_key(text.getvalue()).split(b"\n")[:-1]
            vectors = [vector.replace(b" ", delimiter.encode()) for vector in _spelled(rows)]
            file.write(b"".join(chain.from_iterable(zip(cells, vectors, strict=True))))


def _as_text(key: str) -> str:
    return f"'{key}" if FORMULA.match(key) else key


def _write_npy(path: Path, header: Header, batches: Batches) -> None:
    with replacing(key_file_of(path)) as key_file, replacing(path) as file:
        _write_npy_header(file, header.shape, header.dtype)
        for keys, rows in batches:
            key_file.write(_lines(keys))
            file.write(rows.astype(header.dtype, copy=False).tobytes())


def _write_npz(path: Path, header: Header, batches: Batches) -> None:
    # A zip archive is written one member at a time, so the keys wait on disk.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive, spool_beside(path) as spool:
        longest = 1
        with archive.open("vectors.npy", "w", force_zip64=True) as member:
            _write_npy_header(member, header.shape, header.dtype)
            for keys, rows in batches:
                member.write(rows.astype(header.dtype, copy=False).tobytes())
                longest = max(longest, *map(len, keys))
                spool.write(b"".join(key.hex().encode() + b"\n" for key in keys))
        spool.seek(0)
        dtype = np.dtype("<i8" if header.has_integer_keys else f"<U{longest}")
        archive.compression = zipfile.ZIP_DEFLATED  # Text is padded to the longest key.
        with archive.open("keys.npy", "w", force_zip64=True) as member:
            _write_npy_header(member, (header.rows,), dtype)
            while lines := list(islice(spool, BLOCK_BYTES // (4 * longest))):
                texts = [decode_key(bytes.fromhex(line.decode())) for line in lines]
                member.write(np.array(texts, dtype).tobytes())


def _write_safetensors(path: Path, header: Header, batches: Batches) -> None:
    """The safetensors package would need the whole matrix in memory."""
    data_start, size = 8 + _SAFETENSORS_HEADER_BYTES, header.rows * header.dim * header.dtype.itemsize
    # Each tensor must be aligned to its type: integer keys go before the values, and text after them.
    vectors_at, keys_at = (8 * header.rows, 0) if header.has_integer_keys else (0, size)
    with replacing(path) as file, spool_beside(path) as spool:
        file.seek(data_start + vectors_at)
        for keys, rows in batches:
            file.write(rows.astype(header.dtype.newbyteorder("<"), copy=False).tobytes())
            spool.write(_integers(keys).tobytes() if header.has_integer_keys else _lines(keys))
        key_bytes = spool.tell()
        spool.seek(0)
        file.seek(data_start + keys_at)
        shutil.copyfileobj(spool, file)
        entries = {"vectors": _tensor(f"F{8 * header.dtype.itemsize}", header.shape, vectors_at, size)}
        if header.has_integer_keys:
            entries["keys"] = _tensor("I64", (header.rows,), keys_at, key_bytes)
        else:
            entries[KEY_LINES] = _tensor("U8", (key_bytes,), keys_at, key_bytes)
        file.seek(0)
        file.write(_SAFETENSORS_HEADER_BYTES.to_bytes(8, "little"))
        file.write(json.dumps(entries).ljust(_SAFETENSORS_HEADER_BYTES).encode())


def _tensor(dtype: str, shape: tuple[int, ...], start: int, size: int) -> dict[str, object]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}


def _write_parquet(path: Path, header: Header, batches: Batches) -> None:
    pa = pyarrow()
    dtype = np.promote_types(header.dtype, np.float32)  # Few readers know Parquet's float16.
    key_type = pa.int64() if header.has_integer_keys else pa.string()
    schema = pa.schema({"key": key_type, "vector": pa.list_(pa.from_numpy_dtype(dtype), header.dim)})
    with (
        replacing(path) as file,
        pa.parquet.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for keys, rows in batches:
            key_column = pa.array(_integers(keys) if header.has_integer_keys else keys, key_type)
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), header.dim)
            writer.write_batch(pa.record_batch([key_column, vectors], schema=schema))


WRITERS: dict[str, Callable[[Path, Header, Batches], None]] = {
    **dict.fromkeys(("word2vec", "word2vec-binary", "glove"), _write_words),
    **dict.fromkeys(("csv", "tsv"), _write_delimited),
    "npy": _write_npy,
    "npz": _write_npz,
    "safetensors": _write_safetensors,
    "parquet": _write_parquet,
}


@contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A binary file, compressed as its suffix says, that takes the place of `path` at a clean exit."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write to {path}: it is not a regular file")
    with drafting(target) as draft, open(draft, "xb") as file, ExitStack() as stack:
        yield _compressing(file, path, stack)


def _compressing(file: IO[bytes], path: Path, stack: ExitStack) -> Any:
    match path.suffix.lower():
        case ".gz":
            return stack.enter_context(gzip.GzipFile(path.stem, "wb", 6, file))
        case ".bz2":
            return stack.enter_context(bz2.open(file, "wb"))
        case ".xz":
            return stack.enter_context(lzma.open(file, "wb", preset=1))
        case ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            return stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
    return file


def spool_beside(path: Path) -> IO[bytes]:
    """A scratch file beside `path`. The system's temporary folder may be in memory."""
    return tempfile.TemporaryFile(dir=path.resolve().parent)


def _write_npy_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


def _lines(keys: list[bytes]) -> bytes:
    return b"".join(key + b"\n" for key in keys)


def _integers(keys: list[bytes]) -> np.ndarray:
    return np.array(list(map(int, keys)), "<i8")


def _packed(rows: np.ndarray) -> list[bytes]:
    return [b" %b\n" % row.tobytes() for row in rows.astype("<f4", copy=False)]


def _spelled(rows: np.ndarray) -> list[bytes]:
    def slowly(row: np.ndarray) -> bytes:
        return f" {' '.join(map(str, row))}\n".encode()

    if rows.dtype == np.float64:
        return [slowly(row.tolist()) for row in rows]
    rows = np.array(rows, np.float32, order="C")
    text, ends = np.empty(rows.size * MAX_NUMBER_BYTES + len(rows), np.uint8), np.empty(len(rows), np.int64)
    format_rows[rows.dtype](rows, text, ends)
    spans = pairwise([0, *ends.tolist()])
    return [text[start:end].tobytes() or slowly(row) for row, (start, end) in zip(rows, spans, strict=True)]
