"""Reads what torch.save wrote before 1.6: five pickles in a row, then each storage after its length."""

from nn.checkpoint.contents import Contents
from nn.checkpoint.errors import CheckpointError, some
from nn.checkpoint.formats.torch_objects import Storages
from nn.checkpoint.formats.torch_tree import contents_of
from nn.checkpoint.formats.unpickle import unpickle
from storage.backend import File, Region

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def read(file: File) -> Contents:
    storages = Storages()
    pickles = (unpickle(file.stream, storages.persistent_load) for _ in range(5))
    file.stream.seek(0)
    if next(pickles)[0] != _MAGIC or next(pickles)[0] != _VERSION:
        raise CheckpointError(f"this is not version {_VERSION} of PyTorch's legacy format")
    # The third pickle describes the machine that wrote the file. The data is little-endian whatever it says.
    _, (root, names), (keys, _) = pickles
    declared = {storage.key: storage for storage in reversed(storages.all)}
    if type(keys) is not list or not all(type(key) is str and key in declared for key in keys):
        raise CheckpointError("the list of storages does not match those that the tensors use")
    regions, position = {}, file.stream.tell()
    for key in keys:
        storage, count = declared[key], int.from_bytes(file.read(position, 8), "little")
        if count != storage.count:
            raise CheckpointError(
                f"the storage {key!r} declares {storage.count:,} elements, but has {count:,}"
            )
        regions[key] = Region(file, position + 8, count * storage.element.raw.itemsize)
        position += 8 + regions[key].size
    if absent := [key for key in declared if key not in regions]:
        raise CheckpointError(f"the file has no data for the storages {some(absent)}")
    for storage in storages.all:
        storage.blob = regions[storage.key]
    return contents_of(root, names, "PyTorch legacy")
