"""`save`: a model as one safetensors file, replaced atomically."""

import stat
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from nn.checkpoint.extras import METADATA_KEY, Extras, PayloadReference, TableReference
from nn.checkpoint.reader import PathLike
from nn.checkpoint.target import Target
from nn.core.module import Module
from nn.core.param import Buffer
from nn.core.table_param import TableParam
from storage.backend import drafting

_PAYLOADS = "__payloads__"
# Whoever gets a file with one of these names would open it as something else.
_OTHER_FORMATS = {
    *(".pt", ".pth", ".bin", ".ckpt", ".onnx", ".npz", ".npy", ".pkl", ".pickle", ".joblib", ".h5", ".hdf5"),
    *(".keras", ".pb", ".tflite", ".gguf", ".msgpack", ".json", ".csv", ".txt", ".parquet"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz"),
}
_FLOAT16 = np.finfo(np.float16)


def save(
    model: Module,
    path: PathLike,
    *,
    half: bool = False,
    payloads: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the model's Params and buffers as safetensors, with PyTorch's names and a tied one once.

    After a crash, `path` is either the old file or the whole new one. A stored table is not copied: the file
    records its version, which `load` checks.

    half: writes Params as float16. Buffers such as a running variance keep their type, as do payloads and
        any Param whose values are too large or too small for float16.
    payloads: also writes the optimizer's state for each Param, so that training can resume.
    metadata: strings to keep in the header, which `read_checkpoint(path).metadata` returns.
    """
    check_name(Path(path))
    slots, header = Target(model).slots, dict(metadata or {})
    for name, text in header.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise TypeError(f"metadata maps str to str, got {name!r}: {text!r}")
    arrays, extras = {}, Extras()
    first_names: dict[int, str] = {}
    for name, slot in slots.items():
        if (first := first_names.setdefault(id(slot), name)) != name:
            extras.tied[name] = first
        elif isinstance(slot, TableParam):
            extras.tables[name] = TableReference(slot.table.name, slot.table.version)
        else:
            value, payload = slot._snapshot() if payloads else (slot.value, None)
            arrays[name] = _halved(value) if half and not isinstance(slot, Buffer) else value
            if payload is not None:
                names = {key: f"{_PAYLOADS}.{name}.{key}" for key in payload.data}
                extras.payloads[name] = PayloadReference(payload.label, int(payload.step), names)
                arrays |= {names[key]: array for key, array in payload.data.items()}
    # Hugging Face's loaders ask for the format, by which they mean the layout of the weights.
    _write(arrays, {"format": "pt", **header, METADATA_KEY: extras.to_json()}, Path(path))


def check_name(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"cannot save {path}: a model is written as safetensors, and not as {path.suffix}; "
            f"give a name such as {path.name.partition('.')[0]}.safetensors"
        )


def _halved(value: np.ndarray) -> np.ndarray:
    if value.dtype.kind != "f" or not value.size:
        return value
    largest = max(value.max(), -value.min())
    if largest != 0 and not _FLOAT16.smallest_normal <= largest <= _FLOAT16.max:
        return value
    with np.errstate(under="ignore"):
        return value.astype(np.float16)


def _write(arrays: dict[str, np.ndarray], header: dict[str, str], path: Path) -> None:
    path = path.resolve()  # A link must keep pointing at the file, and not be replaced by it.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save {path}: it is not a regular file; give a name such as model.safetensors")
    with drafting(path) as draft:
        draft.touch()  # This shows the usual permissions, which safetensors does not give its files.
        mode = stat.S_IMODE(draft.stat().st_mode)
        try:
            save_file(
                {name: np.require(array, requirements="C") for name, array in arrays.items()}, draft, header
            )
        except SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from error
        draft.chmod(mode)
