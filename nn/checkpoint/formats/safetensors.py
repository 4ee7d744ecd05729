"""Reads safetensors: the length of a JSON header, the header, then the tensors end to end.

The safetensors package writes our files but does not read them: its NumPy side has no bfloat16, and it
maps the file.
"""

from typing import Any

from nn.checkpoint.contents import Contents
from nn.checkpoint.elements import BY_CODE
from nn.checkpoint.errors import CheckpointError, prefixed, printable
from nn.checkpoint.files import File, Region
from nn.checkpoint.formats.jsontext import read_json
from nn.checkpoint.tensors import Strided, Tensor, Unreadable, row_major, sizes


def recognises(head: bytes) -> bool:
    # No text has three zero bytes here, and every header under a terabyte does.
    return head[5:8] == bytes(3) and head[8:].lstrip().startswith(b"{")


def read(file: File) -> Contents:
    header_size = int.from_bytes(file.read(0, 8), "little")
    header = read_json(file, 8, header_size, "the safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError("the header's __metadata__ is not a map of strings")
    tensors, ranges = {}, []
    for name, entry in header.items():
        with prefixed(f"tensor {name!r}"):
            region = _region(file, 8 + header_size, entry)
            tensors[name] = _tensor(region, entry)
        ranges.append((region.start, region.size, name))
    end = 8 + header_size
    for start, size, name in sorted(ranges):
        if start != end:
            raise CheckpointError(f"tensor {name!r} starts at byte {start:,}; the one before ends at {end:,}")
        end += size
    if end != file.size:
        raise CheckpointError(f"the tensors end at byte {end:,}, but the file has {file.size:,} bytes")
    return Contents("safetensors", tensors, metadata=metadata)


def _region(file: File, data_start: int, entry: Any) -> Region:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise CheckpointError("its entry in the header has no dtype")
    offsets = sizes(entry.get("data_offsets"), "data_offsets entry")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise CheckpointError(f"its data_offsets {offsets} are not a start and an end")
    return Region(file, data_start + offsets[0], offsets[1] - offsets[0])


def _tensor(region: Region, entry: dict[str, Any]) -> Tensor:
    shape = sizes(entry.get("shape"), "shape")
    if entry["dtype"] not in BY_CODE:
        return Unreadable(printable(entry["dtype"][:40]), "save them as a wider type")
    tensor = Strided(region, BY_CODE[entry["dtype"]], shape, row_major(shape))
    if tensor.nbytes != region.size:
        raise CheckpointError(
            f"{tensor.stored_as} {shape} takes {tensor.nbytes:,} bytes, but {region.size:,} are stored"
        )
    return tensor
