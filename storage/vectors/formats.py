"""What the readers and the writers agree on: format names, limits, and the shape of a batch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

FORMATS = ("word2vec", "word2vec-binary", "glove", "npy", "csv", "tsv", "parquet", "npz", "safetensors")
MAX_DIM = 65_536
MAX_LINE_BYTES = 4 << 20
CHUNK_BYTES = 2 << 20
MAX_MEMBERS = 10_000  # This limits the files in a tar archive, and the arrays in an .npz or safetensors file.

# A key may hold spaces and numbers ("windows 95", "web 2.0"). One with a field like 0.418 is far
# more likely a line with too many values.
STRAY_VALUE = re.compile(rb"[ \t][-+]?\d*\.\d{3}")


class MalformedError(ValueError):
    """A fault in a file's content. `import_vectors` adds the file's name."""


Batches = Iterator[tuple[Any, np.ndarray]]


@dataclass
class Options:
    """What the caller of `import_vectors` has settled, and the warnings that the readers have for them."""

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
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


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
        raise MalformedError(f"the dimension is {dim:,}; it must be from 1 to {MAX_DIM:,}")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def encode_key(key: str | int) -> bytes:
    return str(key).encode("utf-8", "surrogateescape")


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:20]) or "nothing"
    return shown + f" and {len(names) - 20:,} more" * (len(names) > 20)


def excerpt(text: bytes) -> str:
    return repr(text[:60].decode("utf-8", "replace")) + ("..." if len(text) > 60 else "")


def key_file_of(path: Path) -> Path:
    """Where the keys of an array lie: `words.keys.txt` for `words.npy` or `words.npy.gz`."""
    stem, found, _ = path.name.rpartition(".npy")
    return path.with_name(f"{stem if found else path.name}.keys.txt")


def progress_bar(wanted: bool | None, title: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm  # It is slow to import, and `import storage` should not be.

    hidden = None if wanted is None else not wanted
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=hidden, leave=False)
