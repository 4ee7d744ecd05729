"""Low-rank adapters (Hu et al., 2021): a frozen weight W acts as W + scale * up @ down, and only those two train."""

import fnmatch
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

import ag
import nn
from ag import Node, Operand
from nn.pretrained.weights import origin_of

Layer = nn.Linear | nn.MultiheadAttention


class Design(NamedTuple):
    """All that an adapter is made from, but for its values."""

    rank: int
    alpha: float
    dropout: float


class LowRank(nn.Module):
    """What an adapter adds to a layer's result. That is zero at first."""

    hook: Any = None

    def __init__(self, inputs: int, outputs: int, design: Design, dtype: np.dtype) -> None:
        bound = 1 / math.sqrt(inputs)
        self.down = nn.Param(
            nn.init.uniform((design.rank, inputs), -bound, bound, dtype=dtype), kind="weight"
        )
        self.up = nn.Param(np.zeros((outputs, design.rank), dtype), kind="weight")
        self.dropout, self.design, self.scale = nn.Dropout(design.dropout), design, design.alpha / design.rank

    def forward(self, x: Operand) -> Node:
        return ag.linear(ag.linear(self.dropout(x), self.down) * self.scale, self.up)

    def as_weight(self) -> np.ndarray:
        return self.scale * (self.up.value @ self.down.value)


def adapter_of(layer: nn.Module) -> LowRank | None:
    adapter = vars(layer).get("low_rank")
    return adapter if isinstance(adapter, LowRank) else None


def as_floats(weight: nn.Param | nn.QuantizedWeight) -> np.ndarray:
    return weight.dequantize() if isinstance(weight, nn.QuantizedWeight) else weight.value


def _add_to_result(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Node) -> Node:
    return result + layer.low_rank(*arguments, **keywords)


def adapters_in(module: nn.Module) -> dict[str, LowRank]:
    """By the paths of their layers."""
    return {path: adapter for path, layer in module.named_modules() if (adapter := adapter_of(layer))}


def _weight_name(layer: nn.Module) -> str:
    return "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"


def add_lora(
    module: nn.Module, targets: str | Iterable[str] | None = None, *, rank: int = 8, alpha: float = 16.0,
    dropout: float = 0.0,
) -> None:  # fmt: skip
    """Adds adapters to `Linear` and `MultiheadAttention` layers, also quantised ones, and freezes all else.

    The head of a pretrained model's task goes on training.

    Args:
        targets: Globs for the ends of the layers' paths, here or in transformers, such as ["query", "value"].
            By default every such layer outside the head gets an adapter.
        alpha: The adapters' results are multiplied by `alpha / rank`.
        dropout: Of their inputs.
    """
    if operator.index(rank) < 1 or not alpha > 0 or not 0 <= dropout < 1:
        raise ValueError(
            f"add_lora needs rank >= 1, alpha > 0 and 0 <= dropout < 1; got {rank}, {alpha} and {dropout}"
        )
    names: dict[str, list[str]] = {}
    for path, layer in module.named_modules():
        origin = origin_of(layer)
        if isinstance(layer, Layer) and not (origin and (origin.is_head or origin.is_output)):
            names[path] = [path, *([origin.name] if origin else [])]
    chosen: set[str] = set()
    for target in ["*"] if targets is None else [targets] if isinstance(targets, str) else targets:
        found = {
            path
            for path, own in names.items()
            if any(fnmatch.fnmatchcase(f".{x}", f"*.{target}") for x in own)
        }
        if not found:
            raise ValueError(f"add_lora: {target!r} matches no Linear or MultiheadAttention layer")
        chosen |= found
    if not chosen:
        raise ValueError("add_lora: targets is empty")
    add_adapters(module, {path: Design(rank, alpha, dropout) for path in names if path in chosen})


def shape_of(layer: Any) -> tuple[int, int]:
    """The inputs and outputs of the layer's adapter."""
    if isinstance(layer, nn.MultiheadAttention):
        return layer.embed_dim, 3 * layer.embed_dim
    return layer.in_features, layer.out_features


def add_adapters(module: nn.Module, designs: Mapping[str, Design]) -> None:
    if present := adapters_in(module):
        if designs == {path: adapter.design for path, adapter in present.items()}:
            return  # A program that is started again finds its adapters restored from the store.
        raise ValueError("the module already has other adapters; merge_lora folds them into its weights")
    layers: dict[str, Any] = {path: module.get_submodule(path) for path in designs}
    for path, layer in layers.items():
        if getattr(layer, _weight_name(layer)) is None:
            raise ValueError(
                f"{path}: attention with its own kdim or vdim takes no adapter; choose its out_proj"
            )
    heads = [layer for layer in module.modules() if (origin := origin_of(layer)) and origin.is_head]
    module.freeze(exclude=heads)
    for path, layer in layers.items():
        weight = getattr(layer, _weight_name(layer))
        dtype = weight.dtype if isinstance(weight, nn.Param) else np.dtype(np.float32)
        layer.low_rank = adapter = LowRank(*shape_of(layer), designs[path], dtype)
        if isinstance(layer, nn.Linear):  # MultiheadAttention calls its adapter itself.
            adapter.hook = layer.register_forward_hook(_add_to_result, with_kwargs=True)
    _announce(module)


def _announce(module: nn.Module) -> None:
    """A pretrained model that a store keeps notes its adapters there."""
    for each in module.modules():
        if note := getattr(each, "_note_adapters", None):
            note()


def merge_lora(module: nn.Module) -> None:
    """Adds each adapter to its layer's weight, and removes it. What `add_lora` froze stays frozen.

    A quantised weight is rounded again.
    """
    for path, adapter in adapters_in(module).items():
        layer: Any = module.get_submodule(path)
        weight = getattr(layer, _weight_name(layer))
        merged = as_floats(weight) + adapter.as_weight()
        if isinstance(weight, nn.Param):
            weight.replace_value(merged)
        else:
            setattr(layer, _weight_name(layer), nn.QuantizedWeight(merged))
        if adapter.hook:
            adapter.hook.remove()
        del layer.low_rank
    _announce(module)
