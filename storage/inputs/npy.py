"""Reads NumPy's `.npy`, and `.npz`, which is a zip archive with one `.npy` member for each array."""

import io

import numpy as np

from storage.inputs import limits
from storage.inputs.elements import BY_NAME, Element
from storage.inputs.errors import FileError, parsing, prefixed
from storage.inputs.files import Blob, Region, Sequential, bytes_of
from storage.inputs.tensors import Strided, Tensor, Unreadable, row_major, sizes
from storage.inputs.zip_archive import Archive


def is_npz(archive: Archive) -> bool:
    return all(name.endswith(".npy") for name in archive.members)


def read_npz(archive: Archive) -> dict[str, Tensor]:
    tensors = {}
    for member in archive.members:
        name = member.removesuffix(".npy")
        with prefixed(f"array {name!r}"):
            tensors[name] = read_npy(archive.blob(member), is_member=True)
    return tensors


def read_npy(blob: Blob, *, is_member: bool = False) -> Tensor:
    npy = np.lib.format
    with parsing("the .npy header"):
        major, _ = npy.read_magic(io.BytesIO(bytes_of(blob, 0, npy.MAGIC_LEN)))
        length = bytes_of(blob, npy.MAGIC_LEN, 2 if major == 1 else 4)
        start, size = npy.MAGIC_LEN + len(length), int.from_bytes(length, "little")
        if size > limits.NPY_HEADER_BYTES:
            raise FileError(
                f"the .npy header declares {size:,} bytes; the limit is {limits.NPY_HEADER_BYTES:,}"
            )
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(io.BytesIO(length + bytes_of(blob, start, size)))
    if dtype.kind in "US" and 0 < dtype.itemsize <= limits.LINE_BYTES:
        element = Element(dtype.name, "", "", dtype, dtype.newbyteorder("="))
    elif dtype.name in BY_NAME:
        element = BY_NAME[dtype.name]
    else:
        return Unreadable(dtype.name, "save each as its own array of numbers, or of text with astype(str)")
    shape = sizes(shape, "shape")
    strides = row_major(shape[::-1])[::-1] if by_columns else row_major(shape)
    if by_columns and isinstance(blob, Sequential):
        blob.keep_on_disk()  # The first row ends where the file does.
    values = Region(blob, start + size, blob.size - start - size)
    tensor = Strided(values, element, shape, strides, 0, ">" if dtype.str[0] == ">" else "<")
    if is_member and tensor.nbytes != values.size:  # A member's checksum is compared at its last byte.
        raise FileError(
            f"the file is damaged: {values.size - tensor.nbytes:,} bytes follow the shape {shape}"
        )
    return tensor
