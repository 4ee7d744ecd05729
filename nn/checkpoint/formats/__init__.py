"""Tells a file's format by its content, and lists its tensors without reading them."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from nn.checkpoint.contents import Contents
from nn.checkpoint.errors import CheckpointError, prefixed, some
from nn.checkpoint.files import File
from nn.checkpoint.formats import npz, safetensors, torch_legacy, torch_zip, zip_archive
from nn.checkpoint.formats.jsontext import looks_like_json, read_json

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
# A file with these bytes at this offset is a common mistake, which the error can name.
_MISTAKES = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (0, b"<!doctype html", "a web page; download the raw file"),
    (0, b"<html", "a web page; download the raw file"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (0, b"\xfd7zxz", "compressed with xz; unpack it first"),
    (0, b"bzh", "compressed with bzip2; unpack it first"),
    (0, b"(\xb5/\xfd", "compressed with Zstandard; unpack it first"),
    (0, b"7z\xbc\xaf", "a 7-Zip archive; unpack it first"),
    (0, b"\x89hdf", "an HDF5 file; read its arrays with h5py, and pass them as a dict"),
    (0, b"gguf", "a GGUF file, which is usually quantised; use the checkpoint that it was made from"),
    (4, b"tfl3", "a TensorFlow Lite model; use the checkpoint that it was made from"),
    (2, b"\x12\x07pytorch", "an ONNX model; read its initializers with onnx, and pass them as a dict"),
    (0, b"\x93numpy", "a NumPy file of one array; read it with numpy.load, and pass it in a dict"),
    (257, b"ustar", "a tar archive; unpack it or, if PyTorch 0.1 wrote it, save it again with a later one"),
    (0, b"\x80", "a plain pickle, not torch.save's; if you trust it, unpickle it and pass the dict"),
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
    head = file.read(0, min(file.size, 512))
    if zip_archive.recognises(head):
        archive = zip_archive.Archive(file)
        return npz.read(archive) if npz.recognises(archive) else torch_zip.read(archive)
    if torch_legacy.recognises(head):
        return torch_legacy.read(file)
    if safetensors.recognises(head):
        return safetensors.read(file)
    if looks_like_json(head) and not shard:
        return _read_shards(file, path.parent, open_file)
    if not head:
        raise CheckpointError("the file is empty")
    guesses = (f"it is {what}" for at, mark, what in _MISTAKES if head[at:].lstrip().lower().startswith(mark))
    guess = next(guesses, f"it begins with {head[:16]!r}")
    raise CheckpointError(f"this is not a safetensors or PyTorch checkpoint: {guess}")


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
            except CheckpointError:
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
