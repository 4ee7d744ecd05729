"""What graphs know of a Param, and the argument `params=`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ag.runtime import cell, layout
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import Shape
from ag.runtime.trainable import Trainable

if TYPE_CHECKING:
    from ag.ops.methods import Operators
else:
    Operators = object  # `ag.ops.methods` binds them.

NO_GRAPH = "a Param belongs to no graph, so use x.graph.wrap(param), where x is any node, or g.wrap(param)"


class Parameter(Trainable, Operators):
    """A dense value that any number of graphs can wrap."""

    def __init__(self, value: np.ndarray) -> None:
        super().__init__()
        self._cell = cell.Cell(value)
        self._plan = Plan("param", layout.PARAM, Result(value.shape, value.dtype))
        self._plan.native.cell = self._cell.address

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._cell.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self._cell.dtype

    def _version(self) -> int:
        return self._cell.native.changes


def is_several(params: Any) -> bool:
    """Whether `params=` lists Params. A module or a Param may be iterable too."""
    return isinstance(params, Iterable) and not (
        isinstance(params, Trainable) or hasattr(params, "parameters")
    )


def chosen(params: Any) -> frozenset[Trainable] | None:
    """The argument `params=` as a set. It can be a module, one Param or several."""
    if params is None:
        return None
    if hasattr(params, "parameters"):
        params = params.parameters()
    members = list(params) if is_several(params) else [params]
    if strangers := [type(member).__name__ for member in members if not isinstance(member, Trainable)]:
        raise TypeError(f"params must be a module or Params, got {strangers[0]}")
    return frozenset(members)
