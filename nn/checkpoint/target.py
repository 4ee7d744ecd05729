"""The model's side of a load: its tensors by name, and the layers that own them."""

from collections.abc import Iterator

from nn.core.module import Module
from nn.core.param import Param
from nn.core.table_param import TableParam
from nn.core.tree import named_state, walk


def ancestors(name: str) -> Iterator[str]:
    """For "a.b.c": "a.b", "a" and ""."""
    while name:
        name = name.rpartition(".")[0]
        yield name


class Target:
    def __init__(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"the first argument must be an nn.Module, got {type(model).__name__}")
        self.name = type(model).__name__
        self.slots: dict[str, Param | TableParam] = dict(named_state(model))
        self.layers = {path: value for path, value in walk(model) if isinstance(value, Module)}
        self.paths = {path for name in self.slots for path in ancestors(name)}

    def layer_of(self, name: str) -> Module:
        return next(self.layers[path] for path in ancestors(name) if path in self.layers)

    def describe(self, name: str) -> str:
        return f"{name} ({type(self.layer_of(name)).__name__})"

    def shape_of(self, name: str) -> str:
        slot = self.slots[name]
        return f"(any, {slot.table.dim})" if isinstance(slot, TableParam) else str(slot.shape)
