"""Tells a file's format by its content, and lists its tensors without reading them."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from nn.checkpoint.contents import Contents
from nn.checkpoint.errors import CheckpointError, prefixed, some
from nn.checkpoint.formats import torch_legacy, torch_zip
from storage.backend import (
    Archive,
    File,
    FileError,
    is_npz,
    looks_like_json,
    magic,
    read_json,
    read_npy,
    read_npz,
    read_safetensors,
)

# The earliest match wins, since Hugging Face folders often hold the same weights in several formats.
_IN_A_FOLDER = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "*.index.json",
    "*.safetensors",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.bin",
    "*.npz",
)


def find_in_folder(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise CheckpointError(
                f"the folder has several checkpoints; name one of {some(p.name for p in found)}"
            )
        if found:
            return found[0]
    raise CheckpointError(f"the folder has no checkpoint: no file matches {', '.join(_IN_A_FOLDER[4:])}")


def read_contents(path: Path, open_file: Callable[[Path], File], *, shard: bool = False) -> Contents:
    file = open_file(path)
    head = file.read(0, min(file.size, magic.HEAD_BYTES))
    match format := magic.format_of(head):
        case "zip":
            archive = Archive(file)
            return Contents("NumPy npz", read_npz(archive)) if is_npz(archive) else torch_zip.read(archive)
        case "torch":
            return torch_legacy.read(file)
        case "safetensors":
            tensors, metadata = read_safetensors(file)
            return Contents("safetensors", tensors, metadata=metadata)
        case "npy":
            return Contents("NumPy npy", {"": read_npy(file)})
    if looks_like_json(head) and not shard:
        return _read_shards(file, path.parent, open_file)
    if not head:
        raise CheckpointError("the file is empty")
    what = f"is {magic.describe(format)}" if format else f"begins with {head[:16]!r}"
    raise CheckpointError(
        f"this is not a safetensors or PyTorch checkpoint: it {what}. nn.load also takes a dict of arrays"
    )


def _read_shards(index: File, folder: Path, open_file: Callable[[Path], File]) -> Contents:
    places = read_json(index, 0, index.size, "the shard index").get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(s, str) for s in places.values()):
        raise CheckpointError('this JSON file is not a shard index: it has no "weight_map" of names to files')
    shards: dict[str, Contents] = {}
    for name in dict.fromkeys(places.values()):
        # Only the name is checked, since in the Hugging Face cache every shard is a link to another folder.
        relative = PureWindowsPath(name)  # It splits at both kinds of slash.
        if relative.anchor or ".." in relative.parts or name != "/".join(relative.parts):
            raise CheckpointError(f"the shard {name!r} is not a plain name inside the index's folder")
        with prefixed(f"shard {name!r}"):
            try:
                shards[name] = read_contents(folder / name, open_file, shard=True)
            except FileError:
                raise
            except (OSError, ValueError) as error:
                raise CheckpointError(f"it cannot be opened ({error})") from error
    whole = Contents(f"{len(shards)} shards of {next(iter(shards.values())).format}", {})
    for name, place in places.items():
        if name not in shards[place].tensors:
            raise CheckpointError(f"the index puts {name!r} in {place!r}, which does not have it")
        whole.tensors[name] = shards[place].tensors[name]
    for contents in shards.values():
        # Tensors that the index leaves out are listed too, so that a load reports them.
        whole.tensors |= {name: tensor for name, tensor in contents.tensors.items() if name not in places}
        whole.metadata |= contents.metadata
        whole.stand_ins += contents.stand_ins
    return whole
