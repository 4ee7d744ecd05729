"""Python's operators, and the operators that are also methods. Each one forwards to a function of `ag`."""

from typing import TYPE_CHECKING, Any

import ag

if TYPE_CHECKING:
    from ag.node import Node, Operand
    from ag.spec import Dims


class Methods:
    """Shared by nodes and Params. A Param has no graph, so it needs a node as its partner."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array * node` come here.

    def __add__(self: Any, other: "Operand") -> "Node":
        return ag.add(self, other)

    def __radd__(self: Any, other: "Operand") -> "Node":
        return ag.add(other, self)

    def __sub__(self: Any, other: "Operand") -> "Node":
        return ag.sub(self, other)

    def __rsub__(self: Any, other: "Operand") -> "Node":
        return ag.sub(other, self)

    def __mul__(self: Any, other: "Operand") -> "Node":
        return ag.mul(self, other)

    def __rmul__(self: Any, other: "Operand") -> "Node":
        return ag.mul(other, self)

    def __truediv__(self: Any, other: "Operand") -> "Node":
        return ag.div(self, other)

    def __rtruediv__(self: Any, other: "Operand") -> "Node":
        return ag.div(other, self)

    def __matmul__(self: Any, other: "Operand") -> "Node":
        return ag.matmul(self, other)

    def __rmatmul__(self: Any, other: "Operand") -> "Node":
        return ag.matmul(other, self)

    def __neg__(self: Any) -> "Node":
        return ag.neg(self)

    def to(self: Any, dtype: Any) -> "Node":
        return ag.cast(self, dtype)

    def detach(self: Any) -> "Node":
        return ag.detach(self)

    def sum(self: Any, dim: "Dims" = None, keepdim: bool = False) -> "Node":
        return ag.sum(self, dim, keepdim)

    def mean(self: Any, dim: "Dims" = None, keepdim: bool = False) -> "Node":
        return ag.mean(self, dim, keepdim)
