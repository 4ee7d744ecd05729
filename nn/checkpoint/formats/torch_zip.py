"""Reads what torch.save writes since 1.6: a zip archive of one pickle and one member for each storage."""

import io

from nn.checkpoint.contents import Contents
from nn.checkpoint.errors import CheckpointError, some
from nn.checkpoint.formats.torch_objects import Storages
from nn.checkpoint.formats.torch_tree import contents_of
from nn.checkpoint.formats.unpickle import unpickle
from storage.backend import Archive, magic


def read(archive: Archive) -> Contents:
    pickles = [name for name in archive.members if name.rpartition("/")[2] == "data.pkl"]
    if not pickles and (what := magic.describe_zip(archive.members)):
        raise CheckpointError(f"this is {what}")
    if not pickles:
        raise CheckpointError(
            f"torch.save did not write this zip archive: it has no data.pkl among {some(archive.members)}; "
            "if one of these is the checkpoint, unpack it first"
        )
    folder = min(pickles, key=len).removesuffix("data.pkl")
    order = archive.read(folder + "byteorder") if folder + "byteorder" in archive.members else b"little"
    if order not in (b"little", b"big"):
        raise CheckpointError(f"the byte order {order[:20]!r} is unknown")
    storages = Storages()
    root, names = unpickle(io.BytesIO(archive.read(folder + "data.pkl")), storages.persistent_load)
    for storage in storages.all:
        storage.blob = archive.blob(f"{folder}data/{storage.key}")
        storage.order = "<" if order == b"little" else ">"
    return contents_of(root, names, "PyTorch zip")
