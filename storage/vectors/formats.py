"""What the readers and the writers agree on: format names, limits, and the shape of a batch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from storage.format.types import PackedKeys
from storage.inputs.errors import FileError

FORMATS = ("word2vec", "word2vec-binary", "glove", "npy", "csv", "tsv", "parquet", "npz", "safetensors")
MAX_DIM = 65_536
KEY_LINES = "key_lines"  # safetensors has no strings, so this tensor holds the bytes of a key file.
# A spreadsheet would run a cell that starts so. An export puts an apostrophe before it, and an import removes one.
FORMULA = re.compile(r"['\s]*[-+=@]")

Batches = Iterator[tuple[Any, np.ndarray]]


@dataclass
class Options:
    """What the caller of `import_vectors` has settled."""

    format: str | None
    dim: int | None
    precision: np.dtype  # Text is parsed to this type.
    key_type: str | None
    has_key_file: bool
    member: str | None
    header: bool | None
    key_column: str | int | None
    value_columns: Sequence[str | int]
    encoding: str | None
    unicode_errors: str
    delimiter: str | None
    quote: str | None
    decimal: str | None
    skip_lines: int


@dataclass
class Contents:
    """A recognised file. `batches` yields (keys, rows), the keys in any form that a bulk load takes."""

    format: str
    dim: int
    declared: int | None
    batches: Batches
    # It is None if the file has no keys, and those in `batches` then mean nothing.
    key_type: str | None = "str"


def check_format(format: str | None) -> None:
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")


def check_dim(dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise FileError(f"the dimension is {dim:,}; it must be from 1 to {MAX_DIM:,}")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def unpacked(keys: Any) -> Any:
    """A batch's keys in a form that can be indexed."""
    if not isinstance(keys, PackedKeys):
        return keys
    data = keys.data.tobytes()
    return [decode_key(data[start:end]) for start, end in pairwise(keys.offsets.tolist())]


def encode_key(key: str | int) -> bytes:
    return str(key).encode("utf-8", "surrogateescape")


def exported_names(dim: int, has_integer_keys: bool = False) -> list[str]:
    """The header of an export as CSV."""
    return ["id" if has_integer_keys else "key", *map(str, range(dim))]


def key_file_of(path: Path) -> Path:
    """Where the keys of an array lie: `words.keys.txt` for `words.npy` or `words.npy.gz`."""
    stem, found, _ = path.name.rpartition(".npy")
    return path.with_name(f"{stem if found else path.name}.keys.txt")


def progress_bar(wanted: bool | None, title: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm  # It is slow to import, and `import storage` should not be.

    hidden = None if wanted is None else not wanted
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=hidden, leave=False)
