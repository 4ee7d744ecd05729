"""Finds a model's files, on the hub or in a folder. None of them is ever run."""

import importlib
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from zlib_ng import zlib_ng

_SMALL_FILES = ["*config*.json", "modules.json", "tokenizer.json", "vocab.*", "merges.txt", "*_tokens*.json"]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*"]
# As in transformers, the first that a folder has is used.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def optional_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note('nn.pretrained needs it: pip install "threadgrad[pretrained]"')
        raise


def find(name: str | os.PathLike[str], revision: str | None, progress: bool) -> Path:
    """A folder as it is, or else the folder into which the hub's model of that name is downloaded."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise TypeError(f"name must be a folder or a model on the hub, got {name!r:.80}")
    if Path(name).is_dir():
        return Path(name).absolute()
    if (
        not isinstance(name, str)
        or name.startswith((".", "/", "~"))
        or name.count("/") > 1
        or Path(name).exists()
    ):
        raise FileNotFoundError(f"{name} is not a folder")
    hub, utils = optional_package("huggingface_hub"), optional_package("huggingface_hub.utils")

    class Bar(utils.tqdm):  # type: ignore[name-defined]
        """It stays hidden if all files are in the cache already."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"delay": 2} | ({} if progress else {"disable": True}))

    for weights in _WEIGHTS:
        shards = weights.replace(".", "-*-of-*.")
        wanted = [*_SMALL_FILES, weights, shards, f"{weights}.index.json", f"*_Dense/{weights}"]
        folder = Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=_EXPORTS, tqdm_class=Bar
            )
        )
        if (folder / weights).exists() or (folder / f"{weights}.index.json").exists():
            break
    return folder


def weights_in(folder: Path) -> Path:
    """The file of the weights, or the index of their shards."""
    for name in _WEIGHTS:
        for path in (folder / name, folder / f"{name}.index.json"):
            if path.exists():
                return path
    raise FileNotFoundError(f"{folder} has no weights for transformers: neither {' nor '.join(_WEIGHTS)}")


def checksum(folder: Path) -> str:
    """Tells the weights of one model from those of another, wherever the folder lies."""
    total, first = 0, weights_in(folder)
    names = read_json(first)["weight_map"].values() if first.suffix == ".json" else [first.name]
    for path in (inside(folder, name) for name in sorted(set(names))):
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                total = zlib_ng.crc32(piece, total)
    return f"{total:08x}"


def inside(folder: Path, path: str) -> Path:
    """A file or subfolder that one of the model's files names."""
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{folder} names the path {path!r}, which is outside it")
    return folder / path


def read_json(path: Path, kind: type = dict) -> Any:
    """A file that does not exist counts as empty."""
    if not path.exists():
        return kind()
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
