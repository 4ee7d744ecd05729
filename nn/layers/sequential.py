"""Layers in a row."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from ag import Node, Operand
from nn.core.module import Module

Layer = Callable[..., Any]


class Sequential(Module):
    """Calls its layers in turn. The first gets all the arguments. A layer may be a function, such as `ag.relu`.

    Layers are named "0", "1" and so on, or by the keys of one dict. `model[i]` reads and replaces them.
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        self._names: list[str] = []
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self._add(name, layer)
        else:
            for number, unnamed in enumerate(layers):
                self._add(str(number), unnamed)

    def _add(self, name: str, layer: Any) -> None:
        if hasattr(self, name):
            raise ValueError(f"Sequential: the name {name!r} is taken")
        setattr(self, name, _checked(layer))
        self._names.append(name)

    def append(self, layer: Layer) -> Self:
        # A slice keeps its layers' names, so the next number may be taken.
        """Adds a layer at the end."""
        self._add(next(str(n) for n in itertools.count(len(self)) if str(n) not in self._names), layer)
        return self

    def forward(self, x: Operand, *others: Operand | None) -> Node:
        result: Any = x
        for layer in self:
            result, others = layer(result, *others), ()
        return result

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])

    def __setitem__(self, index: int, layer: Layer) -> None:
        setattr(self, self._names[index], _checked(layer))


def _checked(layer: Any) -> Layer:
    if isinstance(layer, type):
        raise TypeError(
            f"Sequential: got the class {layer.__name__}; pass an instance, {layer.__name__}(...)"
        )
    if not callable(layer):
        raise TypeError(
            f"Sequential: a layer must be callable, got {type(layer).__name__}; unpack a list with *"
        )
    return layer
