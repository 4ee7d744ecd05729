"""The symbolic numbers, which act as ints and floats do, and note what the code has asked of them.

Each has the `value` that it takes in the call that is being recorded. Arithmetic gives new symbolic numbers. A
comparison gives a plain bool, and adds a guard to the `Scope`. Whatever needs the plain number, as `range` and NumPy
do, *fixes* it: the recording then serves only calls in which that number is the same.

They are no subclasses of int and float, since code in C would read those without a trace.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ag.symbolic import polynomials
from ag.symbolic.polynomials import Polynomial

if TYPE_CHECKING:
    from ag.symbolic.scope import Scope

_OUR_PACKAGES = ("ag.", "nn.", "storage.")


class Symbolic:
    __slots__ = ("scope", "terms", "value")

    def __init__(self, scope: "Scope", terms: Polynomial, value: Any) -> None:
        self.scope, self.terms, self.value = scope, terms, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this, so that code takes the branch that it takes for a plain number."""
        return type(self.value)

    def at(self, variables: Sequence[Any]) -> Any:
        """Its value in a call in which the scope's variables have these."""
        return polynomials.evaluate(self.terms, variables)

    def fixed(self) -> Any:
        self.scope.fix(self)
        return self.value

    def __hash__(self) -> int:
        """Our own code hashes sizes only for its caches, in which a symbolic one must never meet a plain one."""
        return object.__hash__(self) if _is_called_by_us() else hash(self.fixed())

    def __repr__(self) -> str:
        """Our own code prints sizes only in messages."""
        return repr(self.value if _is_called_by_us() else self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.value if _is_called_by_us() else self.fixed(), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what a plain number lacks fixes nothing.
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return self != 0

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return _apply("mul", self, -1)

    def __abs__(self) -> Any:
        return _apply("mul", self, -1) if _apply("lt", self, 0) else self

    def __divmod__(self, other: Any) -> Any:
        return _apply("floordiv", self, other), _apply("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _apply("floordiv", other, self), _apply("mod", other, self)


class Size(Symbolic):
    """An int, as a polynomial in the scope's variables. Equal polynomials are one object."""

    __slots__ = ()

    def __index__(self) -> int:
        return self.fixed()


class Real(Symbolic):
    """A float that was computed from sizes, such as `1 / n`. It is one of the scope's variables."""

    __slots__ = ()

    def at(self, variables: Sequence[Any]) -> Any:
        ((k,),) = self.terms
        return variables[k]


def _is_called_by_us() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith(_OUR_PACKAGES)


def _apply(name: str, a: Any, b: Any) -> Any:
    """The function of this name in `operator`, on two operands of which at least one is symbolic."""
    a, b = current(a), current(b)
    if type(a) not in _OPERANDS or type(b) not in _OPERANDS:
        if any(isinstance(x, np.generic | np.ndarray) for x in (a, b)):
            return getattr(operator, name)(plain(a), plain(b))
        return NotImplemented
    if is_symbolic(a) or is_symbolic(b):
        return (a if is_symbolic(a) else b).scope.apply(name, a, b)
    return getattr(operator, name)(a, b)


def current(x: Any) -> Any:
    """A number that the user's code has kept from a finished recording is a plain one."""
    return x.value if is_symbolic(x) and not x.scope.is_open else x


def _define_operators() -> None:
    def binary(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        return (lambda a, b: _apply(name, b, a)) if is_reflected else (lambda a, b: _apply(name, a, b))

    def conversion(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *more: function(x.fixed(), *more)

    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
    ):
        setattr(Symbolic, f"__{name.rstrip('_')}__", binary(name, False))
        setattr(Symbolic, f"__r{name.rstrip('_')}__", binary(name, True))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Symbolic, f"__{name}__", binary(name, False))
    for function in (int, float, complex, round, math.trunc, math.floor, math.ceil, operator.invert):
        setattr(Symbolic, f"__{function.__name__}__", conversion(function))


_OPERANDS = frozenset((int, bool, float, Size, Real))
_define_operators()


def is_symbolic(x: Any) -> bool:
    return type(x) is Size or type(x) is Real


def plain(x: Any) -> Any:
    """The value of a symbolic number, which fixes it. Anything else stays as it is."""
    return x.fixed() if is_symbolic(x) else x


def example(x: Any) -> Any:
    """The value in the call that is being recorded, with no guard. Use it only where any choice is right."""
    return x.value if is_symbolic(x) else x


def integer(x: Any) -> int:
    """`operator.index`, except that a size stays symbolic."""
    if type(x) is int:
        return x
    return current(x) if type(x) is Size else int(operator.index(x))


def surely_equal(a: int, b: int) -> bool:
    """Whether they are equal in every call. It adds no guard."""
    return a is b if type(a) is Size or type(b) is Size else a == b


def surely_at_least(a: int, b: int) -> bool:
    """Whether `a >= b` follows from the guards that there are. It adds none."""
    difference: Any = a - b
    return (difference.scope.range_of(difference)[0] if type(difference) is Size else difference) >= 0


def substituted(x: Any, variables: Sequence[Any]) -> Any:
    """With each symbolic number in it replaced by its value `at` these variables, also within tuples and dicts."""
    if is_symbolic(x):
        return x.at(variables)
    if isinstance(x, dict):
        return {key: substituted(each, variables) for key, each in x.items()}
    if isinstance(x, tuple | list):
        items = [substituted(each, variables) for each in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return x
