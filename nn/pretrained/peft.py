"""LoRA's adapters in the files of the PEFT library."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

import nn
from nn.pretrained import folder as folders
from nn.pretrained import lora
from nn.pretrained.saving import float_weight, write_folder
from nn.pretrained.settings import Settings
from nn.pretrained.weights import origin_of

_CONFIG, _TENSORS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# The tensors show which layers have adapters, and their ranks. The other settings here act only in PEFT's training.
_NOT_NEEDED = """
    auto_mapping base_model_name_or_path revision task_type inference_mode target_modules exclude_modules
    modules_to_save layers_to_transform layers_pattern rank_pattern r fan_in_fan_out megatron_core qalora_group_size
    ensure_weight_tying
"""


def _names(module: nn.Module) -> dict[str, str]:
    """PEFT's name of each layer, by its path here."""
    return {
        path: origin.name if (origin := origin_of(layer)) else path
        for path, layer in module.named_modules()
        if origin_of(layer) or isinstance(layer, lora.Layer)
    }


def _wrapped(module: nn.Module, path: str, name: str) -> str:
    """PEFT wraps attention, so its `out_proj` lies one level deeper."""
    parent, _, last = path.rpartition(".")
    if last == "out_proj" and isinstance(module.get_submodule(parent), nn.MultiheadAttention):
        return f"{name.removesuffix(last)}base_layer.{last}"
    return name


def save_adapter(module: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the module's adapters and its task's head as a folder that `peft.PeftModel.from_pretrained` loads."""
    adapters, names = lora.adapters_in(module), _names(module)
    if len(designs := {adapter.design for adapter in adapters.values()}) == 0:
        raise ValueError("save_adapter: the module has no adapters; add_lora adds them")
    design, tensors, targets, heads = max(designs), {}, [], []
    for path, name in names.items():
        layer: Any = module.get_submodule(path)
        inner = _wrapped(module, path, name)
        if (path in adapters) != (path.rpartition(".")[0] in adapters) and inner != name:
            raise ValueError(
                f"save_adapter: PEFT needs adapters on both a MultiheadAttention and its {path}, or on neither"
            )
        if adapter := adapters.get(path):
            # One scale serves the whole file, so the others go into their tensors.
            tensors[f"{_PREFIX}{inner}.lora_A.weight"] = adapter.down.value
            tensors[f"{_PREFIX}{inner}.lora_B.weight"] = adapter.up.value * (
                adapter.design.alpha / design.alpha
            )
            targets += [name] * (inner == name)
        elif (origin := origin_of(layer)) and origin.is_head:
            tensors[f"{_PREFIX}{name}.weight"] = float_weight(layer)
            if layer.bias is not None:
                tensors[f"{_PREFIX}{name}.bias"] = layer.bias.value
            heads.append(name)
    origins = [origin_of(module.get_submodule(path)) for path in adapters]
    config = {
        "peft_type": "LORA", "peft_version": "0.22.0",
        "r": design.rank, "lora_alpha": design.alpha, "lora_dropout": design.dropout,
        "rank_pattern": {names[path]: x.design.rank for path, x in adapters.items() if x.design.rank != design.rank},
        "target_modules": targets, "modules_to_save": heads or None,
        "fan_in_fan_out": any(origin and origin.transposed for origin in origins),
    }  # fmt: skip
    write_folder(Path(folder), {_CONFIG: folders.as_json(config), _TENSORS: tensors})


def load_adapter(module: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Adds the LoRA adapters in a folder of PEFT's, and loads the head saved with them. On an error nothing changes."""
    folder = Path(folder)
    if not (folder / _CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {_CONFIG}")
    settings = Settings(folder / _CONFIG)
    path = folder / _TENSORS
    with nn.read_checkpoint(path if path.exists() else path.with_suffix(".bin")) as checkpoint:
        tensors = {key.removeprefix(_PREFIX): array for key, array in checkpoint.items()}
    settings.require(peft_type="LORA", bias="none", use_dora=False, use_qalora=False, lora_bias=False)
    settings.require(loftq_config={}, layer_replication=[])
    # The other ways to start an adapter change the base's weights.
    settings.one_of("init_lora_weights", [True, False, "gaussian"], True)
    settings.allow(_NOT_NEEDED)
    alphas, usual_alpha = settings.get("alpha_pattern", {}), settings.get("lora_alpha", 8)
    dropout, is_stabilized = settings.get("lora_dropout", 0.0), settings.get("use_rslora", False)
    doubles = _doubles_out_proj(settings.get("peft_version", "0.0.0"))
    settings.check_all_known()

    designs, values = {}, dict[str, np.ndarray]()
    for place, name in _names(module).items():
        layer, inner, at = (
            module.get_submodule(place),
            _wrapped(module, place, name),
            f"{place}." * bool(place),
        )
        if isinstance(layer, lora.Layer) and {f"{inner}.lora_{x}.weight" for x in "AB"} <= tensors.keys():
            down, up = (tensors.pop(f"{inner}.lora_{x}.weight") for x in "AB")
            (inputs, outputs), rank = lora.shape_of(layer), len(down)
            _check_shapes(folder, name, [down.shape, up.shape], [(rank, inputs), (outputs, rank)])
            alpha = next(
                (x for pattern, x in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", name)),
                usual_alpha,
            )
            alpha *= 2 if doubles and inner != name else 1
            designs[place] = lora.Design(rank, alpha * rank**0.5 if is_stabilized else alpha, dropout)
            values |= {f"{at}low_rank.down": down, f"{at}low_rank.up": up}
        for kind in ("weight", "bias"):
            if f"{name}.{kind}" in tensors:
                origin, array = origin_of(layer), tensors.pop(f"{name}.{kind}")
                values[at + kind] = array = array.T if origin and origin.transposed else array
                _check_shapes(folder, name, [array.shape], [module.get_parameter(at + kind).shape])
    if tensors or not designs:
        problem = f"no layer takes its {min(tensors)}" if tensors else "it has no adapter"
        raise nn.CheckpointError(f"{folder} does not fit this {type(module).__name__}: {problem}")
    lora.add_adapters(module, designs)
    for place, array in values.items():
        module.get_parameter(place).replace_value(np.asarray(array))


def _doubles_out_proj(version: str) -> bool:
    """Whether that version of PEFT added the adapter of attention's `out_proj` twice."""
    release = [int(number) for number in re.findall(r"\d+", version)[:3]]
    return release < ([0, 21, 1] if "dev" in version else [0, 22])


def _check_shapes(
    folder: Path, name: str, found: list[tuple[int, ...]], needed: list[tuple[int, ...]]
) -> None:
    if found != needed:
        raise nn.CheckpointError(f"{folder} has the shapes {found} for {name}, which needs {needed}")
