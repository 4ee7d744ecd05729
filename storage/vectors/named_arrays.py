"""Takes a matrix and its keys from named arrays: those of a NumPy or a safetensors file."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from storage.inputs.errors import FileError, some
from storage.inputs.streams import Stream
from storage.inputs.tensors import Tensor, Unreadable
from storage.inputs.text import BLOCK_BYTES, Lines
from storage.vectors.columns import KEY_NAME
from storage.vectors.formats import KEY_LINES, Contents, Options, check_dim
from storage.vectors.keys import with_keys

# The keys of a block take far more as Python's objects, which should stay in the processor's cache.
_KEY_BLOCK_BYTES = 1 << 17


def read_arrays(format: str, arrays: dict[str, Tensor], options: Options) -> Contents:
    matrix = _choose_matrix(arrays, None if "" in arrays else options.member)
    count, dim = matrix.shape
    check_dim(dim)
    if matrix.dtype.kind != "f" and (format == "safetensors" or matrix.dtype.kind not in "iu"):
        raise FileError(
            f"the matrix is stored as {matrix.stored_as}, and may be quantised; save it as floats"
        )
    blocks = ((None, rows) for rows in matrix.blocks(matrix.dtype, BLOCK_BYTES) if len(rows))
    if options.has_key_file or (name := _choose_keys(arrays, count, options.key_column)) is None:
        return Contents(format, dim, count, blocks, key_type=None)
    keys = arrays[name]
    key_type = "str" if keys.dtype.kind in "US" or name == KEY_LINES else "int"
    return Contents(format, dim, count, with_keys(blocks, _keys(name, keys, options)), key_type)


def _choose_matrix(arrays: dict[str, Tensor], member: str | None) -> Tensor:
    matrices = [name for name, array in arrays.items() if len(array.shape) == 2]
    chosen = [name for name in matrices if member in (None, name, f"{name}.npy")]
    if not matrices:
        found = some(f"{name} {array.stored_as} {array.shape}".strip() for name, array in arrays.items())
        raise FileError(f"expected a 2-D array of numbers, found {found}")
    if len(chosen) != 1:
        raise FileError(f"the matrices are {some(matrices, 20)}: choose one with `member`")
    return arrays[chosen[0]]


def _choose_keys(arrays: dict[str, Tensor], count: int, wanted: str | int | None) -> str | None:
    """The array with a key for each row, if there is one."""
    if wanted is None and KEY_LINES in arrays:
        return KEY_LINES
    fitting = [name for name, array in arrays.items() if array.shape == (count,)]
    named = [name for name, array in arrays.items() if KEY_NAME.fullmatch(name) and len(array.shape) < 2]
    texts = [
        n for n, a in arrays.items() if (n in fitting and a.dtype.kind in "US") or a.stored_as == "object"
    ]
    whole = [name for name in fitting if arrays[name].dtype.kind in "iu"]
    chosen = [name for name in named if name in texts] or texts or named
    if wanted == 0 or (wanted is None and not chosen and not whole):
        return None
    if len(chosen := chosen if wanted is None else [name for name in arrays if name == wanted]) != 1:
        raise FileError(f"choose the keys with `key_column`, from {some(fitting, 20)}, or 0 for row numbers")
    name, array = chosen[0], arrays[chosen[0]]
    if isinstance(array, Unreadable) or array.dtype.kind not in "USiuf":
        raise FileError(
            f"the keys in {name!r} have the type {array.stored_as}; save them with astype(str), or give `key_file`"
        )
    if name not in fitting:
        raise FileError(f"there are {count:,} rows, but {name!r} has the shape {array.shape}")
    return name


def _keys(name: str, array: Tensor, options: Options) -> Iterator[str | int | float]:
    if name == KEY_LINES:
        blocks = array.blocks(np.dtype(np.uint8))
        return Lines(Stream(lambda size: bytes(next(blocks, b""))).read, options.unicode_errors).rest()
    blocks = array.blocks(array.dtype, _KEY_BLOCK_BYTES)
    if array.dtype.kind == "S":
        blocks = (
            np.char.decode(block, options.encoding or "utf-8", options.unicode_errors) for block in blocks
        )
    return chain.from_iterable(block.tolist() for block in blocks)
