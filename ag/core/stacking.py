"""How an operator says that one call on stacked operands can do the work of several."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from ag.runtime.spec import Shape


class Stacked:
    """What an operator's `batch` rule returns: the shapes of the operands that are stacked. The calls share the others.

    Each has either a new first axis, or one axis that has grown. The operator's result on those shapes must hold the
    calls' results in one of these two ways. `settings` replace the calls' own, and `swapped` reverses the operands.
    """

    def __init__(
        self,
        *,
        settings: Mapping[str, Any] = MappingProxyType({}),
        swapped: bool = False,
        **shapes: Shape | None,
    ) -> None:
        self.settings, self.swapped, self.shapes = settings, swapped, shapes


BatchRule = Callable[..., Stacked | None]
