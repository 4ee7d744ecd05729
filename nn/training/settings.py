"""What callbacks change in a model or its optimizer, such as a rate, so that a resumed run has it too."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nn.core.module import Module
from nn.optim import Combined, Optimizer

Changes = dict[str, list[Any]]  # By a setting's name, the value that the program gave it and the latest one.

_Place = tuple[str, object, str]  # A setting's name, its owner, and the attribute.
_PLAIN = bool | int | float | str | None
_PROGRESS = "epoch", "grad_norm", "optimizers"  # An optimizer's attributes that are no settings.


class Settings:
    """Follows the optimizer's settings, the plain attributes of modules, and which Params are frozen."""

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._first = self._values()
        self._lost: list[str] = []

    def restore(self, changes: Changes, is_new_program: bool) -> None:
        """Makes a run's changes again. A setting that the program now starts at another value keeps that."""
        for name, owner, attribute in self._places():
            if name in changes:
                first, latest = changes[name]
                if self._first[name] == latest:
                    self._first[name] = first
                elif self._first[name] == first and is_new_program:
                    if isinstance(latest, _PLAIN):
                        setattr(owner, attribute, latest)
                    else:
                        self._lost.append(f"{name} to {latest['object']}")

    def check(self) -> None:
        if self._lost:
            raise ValueError(
                f"the run has set {self._lost[0]}, which a store cannot keep. To resume, assign it before training"
            )

    def changes(self) -> Changes:
        first = self._first
        return {name: [first[name], x] for name, x in self._values().items() if first.get(name, x) != x}

    def _places(self) -> Iterator[_Place]:
        yield from _optimizer_places(self._optimizer, "optimizer")
        for path, module in self._model.named_modules():
            for attribute, value in list(vars(module).items()):
                if attribute[0] != "_" and isinstance(value, _PLAIN | np.number | np.bool_):
                    yield ".".join(filter(None, ["model", path, attribute])), module, attribute
        for path, param in self._model.named_parameters():
            yield f"model.{path}.requires_grad", param, "requires_grad"

    def _values(self) -> dict[str, Any]:
        return {name: _stored(getattr(owner, attribute)) for name, owner, attribute in self._places()}


def settings_of(optimizer: Optimizer) -> Mapping[str, Any]:
    places = _optimizer_places(optimizer, "optimizer")
    return {name: _stored(getattr(owner, attribute)) for name, owner, attribute in places}


def _optimizer_places(optimizer: Optimizer, path: str) -> Iterator[_Place]:
    for attribute in list(vars(optimizer)):
        if attribute[0] != "_" and attribute not in _PROGRESS:
            yield f"{path}.{attribute}", optimizer, attribute
    for k, part in enumerate(optimizer.optimizers if isinstance(optimizer, Combined) else ()):
        yield from _optimizer_places(part, f"{path}.optimizers[{k}]")


def _stored(value: Any) -> Any:
    """As JSON can hold it. Of a schedule or another object, that is only its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return value
    return {"object": getattr(value, "__qualname__", type(value).__qualname__)}
