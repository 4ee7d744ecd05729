"""Reads safetensors: the length of a JSON header, the header, then the tensors end to end.

The safetensors package writes our checkpoints but does not read them: its NumPy side has no bfloat16, and it
maps the file.
"""

from typing import Any

from storage.inputs.elements import BY_CODE
from storage.inputs.errors import FileError, prefixed, printable
from storage.inputs.files import File, Region
from storage.inputs.jsontext import read_json
from storage.inputs.tensors import Strided, Tensor, Unreadable, row_major, sizes


def read_safetensors(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata."""
    header_size = int.from_bytes(file.read(0, 8), "little")
    header = read_json(file, 8, header_size, "the safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FileError("the header's __metadata__ is not a map of strings")
    tensors, ranges = {}, []
    for name, entry in header.items():
        with prefixed(f"tensor {name!r}"):
            region = _region(file, 8 + header_size, entry)
            tensors[name] = _tensor(region, entry)
        ranges.append((region.start, region.size, name))
    end = 8 + header_size
    for start, size, name in sorted(ranges):
        if start != end:
            raise FileError(f"tensor {name!r} starts at byte {start:,}; the one before ends at {end:,}")
        end += size
    if end != file.size:
        raise FileError(f"the tensors end at byte {end:,}, but the file has {file.size:,} bytes")
    return tensors, metadata


def _region(file: File, data_start: int, entry: Any) -> Region:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise FileError("its entry in the header has no dtype")
    offsets = sizes(entry.get("data_offsets"), "data_offsets entry")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise FileError(f"its data_offsets {offsets} are not a start and an end")
    return Region(file, data_start + offsets[0], offsets[1] - offsets[0])


def _tensor(region: Region, entry: dict[str, Any]) -> Tensor:
    shape = sizes(entry.get("shape"), "shape")
    if entry["dtype"] not in BY_CODE:
        return Unreadable(printable(entry["dtype"][:40]), "save them as a wider type")
    tensor = Strided(region, BY_CODE[entry["dtype"]], shape, row_major(shape))
    if tensor.nbytes != region.size:
        raise FileError(
            f"{tensor.stored_as} {shape} takes {tensor.nbytes:,} bytes, but {region.size:,} are stored"
        )
    return tensor
