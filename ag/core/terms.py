"""Scalar functions as terms: traced from Python, differentiated, and written as Python again."""

import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ag.kernels import scalar
from ag.native.jit.fingerprint import closure_of, globals_of, is_helper

_MOST_PATHS = 256
_decided: contextvars.ContextVar[Mapping["Term", bool]] = contextvars.ContextVar("decided")


class _Undecided(BaseException):
    """A traced function branches on a new condition. It is no `Exception`, so that the function cannot catch it."""


class Untraceable(BaseException):
    """A function does what a term cannot stand for."""


def _method(sign: str, reflected: bool = False) -> Any:
    return lambda x, y: term(sign, y, x) if reflected else term(sign, x, y)


class Term:
    """A variable, a number, or an operation on terms. `term` shares equal ones, so `is` compares them."""

    def __init__(self, operation: str, operands: tuple["Term", ...]) -> None:
        self.operation, self.operands = operation, operands

    __add__, __radd__ = _method("+"), _method("+", True)
    __sub__, __rsub__ = _method("-"), _method("-", True)
    __mul__, __rmul__ = _method("*"), _method("*", True)
    __truediv__, __rtruediv__ = _method("/"), _method("/", True)
    __floordiv__, __rfloordiv__ = _method("//"), _method("//", True)
    __mod__, __rmod__, __rpow__ = _method("%"), _method("%", True), _method("power", True)
    __lt__, __le__, __gt__, __ge__ = _method("<"), _method("<="), _method(">"), _method(">=")
    __eq__, __ne__ = _method("=="), _method("!=")
    __and__, __rand__, __or__, __ror__ = _method("&"), _method("&"), _method("|"), _method("|")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self not in _decided.get():
            raise _Undecided(self)
        return _decided.get()[self]

    def __float__(self) -> float:
        raise Untraceable("it calls a function whose derivative is not known")

    def __index__(self) -> int:
        raise Untraceable("it turns an operand into an integer")

    def __neg__(self) -> "Term":
        return term("neg", self)

    def __pos__(self) -> "Term":
        return self

    def __abs__(self) -> "Term":
        return term("abs", self)

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, Term) and exponent in (1, 2, 3, 4):
            return math.prod([self] * (int(exponent) - 1), start=self)
        return term("power", self, exponent)


_terms: dict[tuple[str, tuple[Term, ...]], Term] = {}


def _shared(operation: str, operands: tuple[Term, ...]) -> Term:
    """Unlike `functools.cache`, `setdefault` gives two threads the same object."""
    return _terms.setdefault((operation, operands), Term(operation, operands))


def term(operation: str, *operands: Any) -> Term:
    """Without operands it is a variable or a number, and `operation` is its text."""
    return _shared(operation, tuple(map(_as_term, operands)))


def _as_term(x: Any) -> Term:
    return x if isinstance(x, Term) else _shared(repr(x if isinstance(x, bool) else float(x)), ())


ZERO = _as_term(0.0)


def _choose(condition: Any, x: Any, y: Any) -> Term:
    x, y = _as_term(x), _as_term(y)
    return x if x is y else term("if", condition, x, y)


def _power_slopes(out: Term, x: Term, y: Term) -> tuple[Term, Term]:
    by_x = _choose(y == 0.0, 0.0, y * term("power", x, y - 1.0))
    return by_x, _choose((x == 0.0) & (y >= 0.0), 0.0, out * term("log", x))


# The functions that a term can call. Each has its code for kernels, and its derivative from `(out, x)`.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "abs": (abs, lambda out, x: _choose(x > 0.0, 1.0, _choose(x < 0.0, -1.0, 0.0))),
    "exp": (scalar.exp, lambda out, x: out),
    "expm1": (scalar.expm1, lambda out, x: term("exp", x)),
    "log": (scalar.log, lambda out, x: 1.0 / x),
    "log2": (np.log2, lambda out, x: 1.0 / (x * math.log(2))),
    "log10": (math.log10, lambda out, x: 1.0 / (x * math.log(10))),
    "log1p": (scalar.log1p, lambda out, x: 1.0 / (1.0 + x)),
    "sqrt": (math.sqrt, lambda out, x: 0.5 / out),
    "power": (scalar.power, _power_slopes),
    "sin": (scalar.sin, lambda out, x: term("cos", x)),
    "cos": (scalar.cos, lambda out, x: -term("sin", x)),
    "tan": (math.tan, lambda out, x: 1.0 + out * out),
    "asin": (math.asin, lambda out, x: 1.0 / term("sqrt", 1.0 - x * x)),
    "acos": (math.acos, lambda out, x: -1.0 / term("sqrt", 1.0 - x * x)),
    "atan": (math.atan, lambda out, x: 1.0 / (1.0 + x * x)),
    "sinh": (math.sinh, lambda out, x: term("cosh", x)),
    "cosh": (math.cosh, lambda out, x: term("sinh", x)),
    "asinh": (math.asinh, lambda out, x: 1.0 / term("sqrt", x * x + 1.0)),
    "acosh": (math.acosh, lambda out, x: 1.0 / term("sqrt", x * x - 1.0)),
    "atanh": (math.atanh, lambda out, x: 1.0 / (1.0 - x * x)),
    "tanh": (scalar.tanh, lambda out, x: 1.0 - out * out),
    "sigmoid": (scalar.sigmoid, lambda out, x: out * (1.0 - out)),
    # The pieces of this one have kinks at 0, though it has none.
    "soft_relu": (scalar.soft_relu, lambda out, x: term("sigmoid", x)),
    "erf": (scalar.erf, lambda out, x: 2 / math.sqrt(math.pi) * term("exp", -(x * x))),
    "normal_cdf": (scalar.normal_cdf, lambda out, x: term("normal_density", x)),
    "normal_density": (scalar.normal_density, lambda out, x: -x * out),
    "floor": (np.floor, lambda out, x: ZERO),
    "ceil": (np.ceil, lambda out, x: ZERO),
    "sign": (np.sign, lambda out, x: ZERO),
}
_SYNONYMS = {"absolute": "abs", "fabs": "abs", "pow": "power"}
_SYNONYMS |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}

# What a traced function calls in the place of each of those, and of its namesakes in `math` and NumPy.
_STAND_INS: dict[Any, Callable[..., Any]] = {
    function: functools.partial(term, _SYNONYMS.get(name, name))
    for name in (*_FUNCTIONS, *_SYNONYMS)
    for function in (getattr(math, name, None), getattr(np, name, None), _FUNCTIONS.get(name, [None])[0])
    if function is not None
}
_STAND_INS |= dict.fromkeys((float, np.float32, np.float64), _as_term) | {np.maximum: max, np.minimum: min}


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _for_terms(getattr(self._module, name))


def _for_terms(value: Any) -> Any:
    """A global or a free variable of a traced function, as that is to see it."""
    if isinstance(value, ModuleType):
        return _Module(value)
    if callable(value) and value in _STAND_INS:
        return _STAND_INS[value]
    if not is_helper(value):
        return value
    function = inspect.unwrap(value)
    scope = {name: _for_terms(each) for name, each in {"float": float, **globals_of(function)}.items()}
    closure = tuple(CellType(_for_terms(each)) for each in closure_of(function))
    return FunctionType(function.__code__, scope, None, function.__defaults__, closure)


def trace(function: Callable[..., Any], names: Sequence[str]) -> Term:
    """The function of variables with these names. It runs once for each path through its branches."""
    paths = 0

    def follow(decided: dict[Term, bool]) -> Term:
        nonlocal paths
        if (paths := paths + 1) > 2 * _MOST_PATHS:
            raise Untraceable(
                f"it has more than {_MOST_PATHS} paths, as a loop has that ends by an operand's value"
            )
        token = _decided.set(decided)
        try:
            return _as_term(runnable(*map(term, names)))
        except _Undecided as undecided:
            (condition,) = undecided.args
        finally:
            _decided.reset(token)
        return _choose(condition, follow(decided | {condition: True}), follow(decided | {condition: False}))

    try:
        runnable = _for_terms(function)
        return follow({})
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}") from error


def _in_order(root: Term) -> Iterator[Term]:
    """Each part of a term once, after its operands."""
    seen, stack = set[Term](), [root]
    while stack:
        if waiting := [x for x in stack[-1].operands if x not in seen]:
            stack += reversed(waiting)
        elif (part := stack.pop()) not in seen:
            seen.add(part)
            yield part


def variables(root: Term, names: Sequence[str]) -> list[str]:
    """Those of the names that occur in a term."""
    leaves = {part.operation for part in _in_order(root) if not part.operands}
    return [name for name in names if name in leaves]


def derivative(root: Term, name: str, factor: Term) -> Term:
    """`factor` times the derivative by a variable.

    A choice stays a choice. So neither a NaN in the branch that is not taken, nor an infinite factor where the function
    is flat, reaches the result.
    """
    changes = {term(name): factor}
    for part in _in_order(root):
        if part not in changes:
            given = [changes[x] for x in part.operands]
            changes[part] = ZERO if all(x is ZERO for x in given) else _change(part, given)
    return changes[root]


def _change(out: Term, changes: list[Term]) -> Term:
    """The chain rule for one operation, from the changes of its operands."""
    operation, operands = out.operation, out.operands
    if operation == "if":
        return _choose(operands[0], *changes[1:])
    if operation in _FUNCTIONS:
        slopes = _FUNCTIONS[operation][1](out, *operands)
        return _sum(*map(_product, changes, slopes if isinstance(slopes, tuple) else [slopes]))
    if operation == "neg":
        return -changes[0]
    (x, y), (d_x, d_y) = operands, changes
    if operation == "+":
        return _sum(d_x, d_y)
    if operation == "-":
        return _difference(d_x, d_y)
    if operation == "*":
        return _sum(_product(d_x, y), _product(d_y, x))
    if operation == "/":
        return _difference(d_x, _product(d_y, out)) / y
    if operation == "%":
        return _difference(d_x, _product(d_y, x // y))
    return ZERO  # Comparisons, logic and `//` are flat.


def _sum(x: Term, y: Term = ZERO) -> Term:
    return y if x is ZERO else x if y is ZERO else term("+", x, y)


def _difference(x: Term, y: Term) -> Term:
    return x if y is ZERO else -y if x is ZERO else term("-", x, y)


def _product(x: Term, y: Term) -> Term:
    return ZERO if x is ZERO or y is ZERO else term("*", x, y)


def as_function(root: Term, parameters: Mapping[str, str]) -> Callable[..., Any]:
    """A function for kernels. `parameters` gives its own name for each variable, in order. It has no branches."""
    texts, lines = dict[Term, str](), list[str]()
    for part in _in_order(root):
        operation, operands = part.operation, [texts[x] for x in part.operands]
        if not operands:
            texts[part] = parameters.get(operation, operation)
            continue
        if operation in _FUNCTIONS:
            text = f"{operation}({', '.join(operands)})"
        elif operation == "if":
            text = "{1} if {0} else {2}".format(*operands)
        else:
            text = f"-{operands[0]}" if operation == "neg" else f" {operation} ".join(operands)
        texts[part] = f"t{len(lines)}"
        lines.append(f"  {texts[part]} = {text}\n")
    scope: dict[str, Any] = {name: function for name, (function, _) in _FUNCTIONS.items()}
    scope |= {"__name__": __name__, "inf": math.inf, "nan": math.nan}
    exec(f"def derived({', '.join(parameters.values())}):\n{''.join(lines)}  return {texts[root]}", scope)
    return scope["derived"]
