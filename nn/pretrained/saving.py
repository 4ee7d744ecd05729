"""Writes a model's layers under the names that they have in transformers."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import nn
import storage
from nn.pretrained.lora import adapter_of, as_floats
from nn.pretrained.weights import origin_of

Tensors = dict[str, np.ndarray | storage.Table]
Files = Mapping[str, bytes | Mapping[str, np.ndarray | storage.Table]]  # By their paths in a folder.


def float_weight(layer: Any) -> np.ndarray:
    """With its adapter merged."""
    adapter, weight = adapter_of(layer), as_floats(layer.weight)
    return weight if adapter is None else weight + adapter.as_weight()


def tensors_of(*modules: nn.Module) -> Tensors:
    tensors: Tensors = {}
    for layer in (each for module in modules for each in module.modules()):
        if (origin := origin_of(layer)) is None:
            continue
        if isinstance(layer, nn.StoredEmbedding):
            tensors[f"{origin.name}.weight"] = layer.table
        elif not origin.is_tied:
            tensors[f"{origin.name}.weight"] = (
                float_weight(layer).T if origin.transposed else float_weight(layer)
            )
        if (bias := vars(layer).get("bias")) is not None:
            name = origin.bias_name or f"{origin.name}.bias"
            tensors[name] = bias.value[None] if name == "final_logits_bias" else bias.value
    return tensors


def write_folder(folder: Path, files: Files) -> None:
    """All files are written in full before any of them replaces one in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        drafts = {name: Path(scratch, str(k)) for k, name in enumerate(files)}
        for name, content in files.items():
            if isinstance(content, bytes):
                drafts[name].write_bytes(content)
            else:
                arrays = {key: _as_array(x, Path(scratch, "rows")) for key, x in content.items()}
                safetensors.numpy.save_file(arrays, drafts[name], metadata={"format": "pt"})
                drafts[name].chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private.
            with drafts[name].open("rb") as file:
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder / name)


def _as_array(x: np.ndarray | storage.Table, scratch: Path) -> np.ndarray:
    """A table's rows go in the order of their ids into a file, and so need not fit in memory."""
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x)
    with x.store.hold(), scratch.open("wb") as file:
        for start in range(0, len(x), 4096):
            file.write(x.get(np.arange(start, min(start + 4096, len(x)))).astype(np.float32).data)
    return np.memmap(scratch, np.float32, "r").reshape(-1, x.dim)
