"""The base classes of what users hold as a Param or a table."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from ag.runtime.spec import Shape
from ag.runtime.trainable import Dense, Trainable

if TYPE_CHECKING:
    from ag.ops.methods import Operators
else:
    Operators = object  # `ag.ops.methods` binds them.

NO_GRAPH = "a Param belongs to no graph, so use x.graph.wrap(param), where x is any node, or g.wrap(param)"

T = TypeVar("T", bound=Trainable, covariant=True)
D = TypeVar("D", bound=Dense, covariant=True)


class Handle(Generic[T]):
    """It has only the public interface. The library works with the `Trainable` that `impl_of` gives."""

    _impl: T


def impl_of(handle: Handle[T]) -> T:
    return handle._impl


class Parameter(Handle[D], Operators):
    """A dense value that any number of graphs can wrap."""

    @property
    def shape(self) -> Shape:
        return self._impl.cell.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._impl.cell.dtype


def is_several(params: Any) -> bool:
    """Whether `params=` lists Params. A module or a Param may be iterable too."""
    return isinstance(params, Iterable) and not (isinstance(params, Handle) or hasattr(params, "parameters"))


def chosen(params: Any) -> frozenset[Trainable] | None:
    """The argument `params=` as a set. It can be a module, one Param or several."""
    if params is None:
        return None
    if hasattr(params, "parameters"):
        params = params.parameters()
    members = list(params) if is_several(params) else [params]
    if strangers := [type(member).__name__ for member in members if not isinstance(member, Handle)]:
        raise TypeError(f"params must be a module or Params, got {strangers[0]}")
    return frozenset(map(impl_of, members))
