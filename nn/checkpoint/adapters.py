"""Other ways to store a layer's tensors. Each adapter is chosen by the model's layer, never by the file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nn.checkpoint.contents import join
from nn.checkpoint.errors import CheckpointError, prefixed, some
from nn.checkpoint.names import matching
from nn.checkpoint.source import Entries, Entry, as_array, under
from nn.checkpoint.target import Target
from nn.core.module import Module
from nn.layers.normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from storage.backend import Computed, Tensor

Adapter = Callable[[Any, dict[str, np.ndarray]], Mapping[str, Any]]
Layers = type[Module] | str | Iterable[type[Module] | str]

_NORMS = (BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm)
_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}


def adapt_norm_names(entries: Entries, target: Target) -> None:
    """Fills a norm layer's `weight` and `bias` from their old names."""
    for name in target.slots:
        path, _, last = name.rpartition(".")
        if name not in entries and last in _OLD_NORM_NAMES and isinstance(target.layer_of(name), _NORMS):
            old = join(path, _OLD_NORM_NAMES[last])
            if old in entries and old not in target.slots and isinstance(entries[old].value, Tensor):
                entries[name] = entries.pop(old)


def adapt_transposed(entries: Entries, target: Target, layers: Layers) -> None:
    """Transposes the `weight` matrix of the layers of the given types or paths."""
    choices = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    if strangers := [choice for choice in choices if not isinstance(choice, (type, str))]:
        raise TypeError(f"transpose takes layer types such as nn.Linear, or paths, got {strangers[0]!r}")
    types = tuple(choice for choice in choices if isinstance(choice, type))
    named = matching("transpose", [choice for choice in choices if isinstance(choice, str)], target.slots)
    for name, entry in entries.items():
        is_weight = name in target.slots and name.rpartition(".")[2] == "weight"
        is_chosen = is_weight and (isinstance(target.layer_of(name), types) or name in named)
        if is_chosen and isinstance(entry.value, Tensor) and len(entry.value.shape) == 2:
            entries[name] = replace(entry, value=entry.value.transposed(), payload=None)


def adapt_custom(entries: Entries, target: Target, adapters: Mapping[type[Module], Adapter]) -> list[str]:
    """Replaces the tensors below each layer of a given type by what its function makes of them.

    Returns the file's names for those that were dropped with nothing in their place.
    """
    if strangers := [cls for cls in adapters if not isinstance(cls, type)]:
        raise TypeError(f"the keys of adapters must be layer types such as nn.Linear, got {strangers[0]!r}")
    dropped: list[str] = []
    calls: dict[str, tuple[Adapter, dict[str, Tensor]]] = {}

    # Only one layer's results are held at a time, so they are made again when they are needed.
    @lru_cache(maxsize=1)
    def results(path: str) -> dict[str, np.ndarray]:
        adapter, tensors = calls[path]
        with prefixed(f"the adapter of {path or target.name}"):
            arrays = {name: tensor.read() for name, tensor in tensors.items()}
            try:
                made = adapter(target.layers[path], arrays)
            except Exception as error:
                error.add_note(f"The adapter of {path or target.name} was given {some(tensors, 20)}.")
                raise
            if not isinstance(made, Mapping):
                raise CheckpointError(f"it returned {type(made).__name__}, not a dict of arrays")
            return {name: as_array(name, value) for name, value in made.items()}

    def result(path: str, name: str) -> np.ndarray:
        return results(path)[name].copy()

    for path, layer in target.layers.items():
        adapter = next((adapters[cls] for cls in type(layer).__mro__ if cls in adapters), None)
        if adapter is None:
            continue
        tensors = {name: e.value for name, e in under(entries, path).items() if isinstance(e.value, Tensor)}
        if not tensors:
            continue
        calls[path] = adapter, tensors
        before = {name: entries.pop(join(path, name)) for name in tensors}
        consumed = [entry.origin for name, entry in before.items() if name not in results(path)]
        if results(path).keys() <= before.keys():
            dropped += consumed
        for name, array in results(path).items():
            origin = before[name].origin if name in before else " and ".join(consumed) or "an adapter"
            entries[join(path, name)] = Entry(
                origin, Computed(array.shape, array.dtype, partial(result, path, name))
            )
    return dropped
