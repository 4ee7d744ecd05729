"""Reads what numpy.savez writes: a zip archive with one `.npy` member for each array."""

import io

import numpy as np

from nn.checkpoint import limits
from nn.checkpoint.contents import Contents
from nn.checkpoint.elements import BY_NAME
from nn.checkpoint.errors import CheckpointError, parsing, prefixed
from nn.checkpoint.files import Blob
from nn.checkpoint.formats.zip_archive import Archive
from nn.checkpoint.tensors import Strided, Tensor, Unreadable, row_major, sizes


def recognises(archive: Archive) -> bool:
    return all(name.endswith(".npy") for name in archive.members)


def read(archive: Archive) -> Contents:
    tensors = {}
    for member in archive.members:
        name = member.removesuffix(".npy")
        with prefixed(f"array {name!r}"):
            tensors[name] = _tensor(archive.blob(member))
    return Contents("NumPy npz", tensors)


def _tensor(blob: Blob) -> Tensor:
    head = bytearray(min(blob.size, limits.NPY_HEADER_BYTES))
    blob.read_into(0, memoryview(head))
    stream, npy = io.BytesIO(head), np.lib.format
    with parsing(f"its header, which may have up to {limits.NPY_HEADER_BYTES:,} bytes,"):
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    if dtype.name not in BY_NAME:
        return Unreadable(dtype.name, "save each weight as its own array of numbers: savez(path, **weights)")
    offset, misaligned = divmod(stream.tell(), dtype.itemsize)
    if misaligned:
        raise CheckpointError("its header is not padded as NumPy pads it")
    shape = sizes(shape, "shape")
    strides = row_major(shape[::-1])[::-1] if by_columns else row_major(shape)
    return Strided(blob, BY_NAME[dtype.name], shape, strides, offset, ">" if dtype.str[0] == ">" else "<")
