"""What a graph knows of the things that it trains. `nn` builds Params and tables on these."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ag.habits import explain_in_class
from ag.methods import Methods, Operators
from ag.native import cell, layout
from ag.plan import Plan, Result
from ag.spec import Shape

NO_GRAPH = "a Param belongs to no graph, so use x.graph.wrap(param), where x is any node, or g.wrap(param)"


class StructureGuard(Protocol):
    """Holds while some modules have the same Params and submodules. `nn` makes these."""

    @property
    def modules(self) -> Mapping[int, Any]:
        """All that it covers, by id."""

    def add(self, module: Any) -> None: ...

    def holds(self) -> bool: ...


class Keeper(Protocol):
    """The store that keeps a Param or a table. If it is read-only, another thread may move it to a new commit."""

    @property
    def readonly(self) -> bool: ...

    def hold(self, for_rows: bool) -> AbstractContextManager[None]:
        """Keeps it on its commit during a block."""


class Trainable:
    """Something that receives gradients."""

    # Changes when any of them is frozen, unfrozen or attached, so that caches need one comparison.
    _generation = 0
    _generations = itertools.count(1)
    _new_id = staticmethod(itertools.count().__next__)

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    @staticmethod
    def _changed() -> None:
        Trainable._generation = next(Trainable._generations)

    def _keeper(self) -> Keeper | None:
        raise NotImplementedError

    def _version(self) -> Hashable:
        raise NotImplementedError

    @staticmethod
    def _guard_holders(trainables: Iterable["Trainable"]) -> StructureGuard:
        raise NotImplementedError


def version_of(trainable: Trainable) -> Hashable:
    """Differs whenever its value has changed."""
    return trainable._version()


def guard_holders(trainables: Collection[Trainable]) -> StructureGuard | None:
    """A guard on the modules that hold any of these."""
    return next(iter(trainables))._guard_holders(trainables) if trainables else None


class Parameter(Trainable, Operators):
    """A dense value that any number of graphs can wrap."""

    @property
    def name(self) -> str:
        return ""

    def __init__(self, value: np.ndarray) -> None:
        self._cell = cell.Cell(value)
        result = Result(value.shape, value.dtype, cell=self._cell.address, size=value.size)
        self._plan = Plan("param", layout.PARAM, result)

    @property
    def shape(self) -> Shape:
        return self._cell.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._cell.dtype

    @property
    def grad(self) -> np.ndarray | None:
        raise NotImplementedError

    def _version(self) -> int:
        return self._cell.words[cell.CHANGES]

    def _gradient_bytes(self) -> bytes | None:
        """Stands in for a version of the gradient, since nothing counts its changes."""
        return None if (gradient := self.grad) is None else gradient.tobytes()


explain_in_class(Parameter, {" ".join(name for name in vars(Methods) if name[0] != "_"): NO_GRAPH})


def chosen(params: Any) -> frozenset[Trainable] | None:
    """The argument `params=` as a set. It can be a module, one Param or several."""
    if params is None:
        return None
    if hasattr(params, "parameters"):
        params = params.parameters()
    members = list(params) if isinstance(params, Iterable) and not isinstance(params, Trainable) else [params]
    if strangers := [type(member).__name__ for member in members if not isinstance(member, Trainable)]:
        raise TypeError(f"params must be a module or Params, got {strangers[0]}")
    return frozenset(members)
