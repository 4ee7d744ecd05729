"""The variables of one symbolic recording, and the guards under which it holds."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ag.symbolic import polynomials
from ag.symbolic.numbers import Real, Size, Symbolic, example, is_symbolic, plain, surely_at_least
from ag.symbolic.polynomials import Monomial, Polynomial, Range

Variables: TypeAlias = tuple[Any, ...]  # The values that the variables of a scope have in one call.

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_FLOATS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ANY: Range = (-math.inf, math.inf)


class Scope:
    """The first variables are the `symbols`, which are sizes of arguments. Each later one is a quotient or a float.

    A guard bounds a polynomial, or excludes one of its values. So any number of comparisons of one size with
    constants comes down to one range.
    """

    def __init__(self, sizes: Sequence[int], on_pin: Callable[[], None] = lambda: None) -> None:
        """`on_pin` is called where code needs a plain number."""
        self.is_open, self._on_pin = True, on_pin
        self.values: list[Any] = list(sizes)  # Of the variables, in the call that is being recorded.
        self.fixed: set[int] = set()  # The numbers of the symbols that code has needed as plain numbers.
        self._made_of = [{k} for k in range(len(sizes))]  # For each variable, its symbols.
        self._variable_ranges: list[Range] = [(0, math.inf)] * len(sizes)
        self._derived: dict[str, Any] = {}  # The variables that are no symbols, by their source.
        self._sizes: dict[frozenset[Any], Size] = {}
        self._ranges: dict[Size, Range] = {}
        self._conditions: dict[str, None] = {}  # The source of the guards that are no ranges.
        self.symbols: list[Any] = [self._size({(k,): 1}) for k in range(len(sizes))]

    def fix(self, number: Symbolic) -> None:
        """Adds the guard that the number keeps its present value."""
        if not self.is_open:
            return
        if type(number) is Real:
            for k in self._symbols_in(number):
                self.fix(self.symbols[k])
        elif len(set(self.range_of(number))) > 1:
            self._guard("eq", number - number.value)
            # A quotient, such as a count of chunks, leaves its symbols some freedom.
            self.fixed.update(k for monomial in number.terms for k in monomial if k < len(self.symbols))
            self._on_pin()

    def _symbols_in(self, x: Any) -> set[int]:
        return {each for monomial in _terms(x) for k in monomial for each in self._made_of[k]}

    # Arithmetic

    def apply(self, name: str, a: Any, b: Any) -> Any:
        """The function of this name in `operator`."""
        try:
            value = getattr(operator, name)(example(a), example(b))
        except (ArithmeticError, ValueError):
            # The code may catch it, so other sizes must not take that path.
            plain(a), plain(b)
            raise
        if type(value) is bool:
            has_floats = isinstance(a, float) or isinstance(b, float)
            self._guard_floats(name, a, b, value) if has_floats else self._guard(name, a - b)
            return value
        if type(value) is float and name in _ON_FLOATS:
            return self._variable(f"{source_of(a)} {_ON_FLOATS[name]} {source_of(b)}", value, a, b)
        if type(value) is int and (result := self._on_integers(name, a, b)) is not None:
            return result
        return getattr(operator, name)(plain(a), plain(b))

    def _on_integers(self, name: str, a: Any, b: Any) -> Any:
        match name:
            case "add" | "sub":
                return self._size(polynomials.add(_terms(a), _terms(b), 1 if name == "add" else -1))
            case "mul":
                return self._size(polynomials.multiply(_terms(a), _terms(b)))
            case "floordiv":
                return self._quotient(a, b)
            case "mod":
                return a - b * self._quotient(a, b)
            case "pow" if type(b) is int and b <= 4:
                return math.prod([a] * b)
            case "lshift" | "rshift" if type(b) is int:
                return a * (1 << b) if name == "lshift" else a // (1 << b)
            case "and_" if type(b) is int and b < 0 and (-b).bit_count() == 1:
                # Rounding down to a power of two.
                return a // -b * -b
        return None

    def _quotient(self, a: Any, b: Any) -> Any:
        """`a // b`. What does not divide evenly becomes a variable, which must not be negative."""
        if b < 0:
            a, b = -a, -b
        self._guard("ne", b)  # The division below may cancel `b`, but plain numbers would raise at 0.
        if (exact := polynomials.exact_quotient(_terms(a), _terms(b))) is not None:
            return self._size(exact)
        if not is_symbolic(b):
            if whole := {monomial: each // b for monomial, each in a.terms.items() if each % b == 0}:
                return self._size(whole) + (a - b * self._size(whole)) // b
            if (common := math.gcd(b, polynomials.split(a.terms)[0])) > 1:
                return self._size(
                    {key: each // common for key, each in a.terms.items() if each // common}
                ) // (b // common)
        if surely_at_least(0, a) or a < 0:
            return -((b - 1 - a) // b)
        return self._variable(f"{source_of(a)} // {source_of(b)}", example(a) // example(b), a, b)

    def _variable(self, source: str, value: Any, *operands: Any) -> Any:
        if source not in self._derived:
            terms: Polynomial = {(len(self.values),): 1}
            self.values.append(value)
            self._made_of.append({each for x in operands if is_symbolic(x) for each in self._symbols_in(x)})
            self._variable_ranges.append((0, math.inf))
            self._derived[source] = Real(self, terms, value) if type(value) is float else self._size(terms)
        return self._derived[source]

    def _size(self, terms: Polynomial) -> Any:
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._sizes:
            self._sizes[key] = Size(self, terms, polynomials.evaluate(terms, self.values))
        return self._sizes[key]

    # Guards

    def range_of(self, size: Symbolic) -> Range:
        factor, terms, offset = polynomials.split(size.terms)
        ends = [factor * end + offset for end in self._range_of_core(self._size(terms))]
        return min(ends), max(ends)

    def _range_of_core(self, core: Size) -> Range:
        return _common(polynomials.range_of(core.terms, self._variable_ranges), self._ranges.get(core, _ANY))

    def _guard(self, name: str, difference: Any) -> None:
        """Makes sure that `difference` compares with 0 in every call as it does now."""
        if not is_symbolic(difference):
            return
        if name in ("lt", "ge"):
            self._keep_sign(difference)
        elif name in ("gt", "le"):
            self._keep_sign(difference - 1)
        elif difference.value == 0:
            self._keep_sign(difference)
            self._keep_sign(difference - 1)
        else:
            self._exclude_zero(difference)

    def _keep_sign(self, size: Any) -> None:
        """It stays negative, or stays at 0 or above."""
        factor, terms, offset = polynomials.split((size if size.value >= 0 else -1 - size).terms)
        bound = (-(offset // factor), math.inf) if factor > 0 else (-math.inf, offset // -factor)
        self._narrow(self._size(terms), bound)

    def _exclude_zero(self, size: Size) -> None:
        factor, terms, offset = polynomials.split(size.terms)
        core, (excluded, remainder) = self._size(terms), divmod(-offset, factor)
        lowest, highest = self._range_of_core(core)
        if remainder or not lowest <= excluded <= highest:
            return
        if lowest >= 0 and excluded <= 1 and excluded < core.value:
            # Sizes 0 and 1 are special to most code, and the range lets later comparisons do without a guard.
            self._narrow(core, (excluded + 1, math.inf))
        else:
            self._conditions[f"{source_of(core)} != {excluded}"] = None

    def _narrow(self, core: Size, bound: Range) -> None:
        known = self._range_of_core(core)
        if _common(known, bound) != known:
            self._ranges[core] = _common(self._ranges.get(core, _ANY), bound)
            match list(core.terms):
                case [(variable,)]:
                    self._variable_ranges[variable] = _common(known, bound)

    def _guard_floats(self, name: str, a: Any, b: Any, outcome: bool) -> None:
        self._conditions[f"({source_of(a)} {_COMPARISONS[name]} {source_of(b)}) is {outcome}"] = None

    # Replaying

    def guards(self) -> Callable[..., Variables | None]:
        """A function of the symbols. It gives the values of all variables, or None if a guard fails."""
        conditions = [f"{low} <= {source_of(core)} <= {high}" for core, (low, high) in self._ranges.items()]
        lines = [
            "try:",
            *(f" {source_of(variable)} = {text}" for text, variable in self._derived.items()),
            f" if {' and '.join([*conditions, *self._conditions, 'True'])}: return {_names(len(self.values))}",
            "except ArithmeticError: pass",
        ]
        return _define(len(self.symbols), lines, {})

    def function(self, wanted: Any) -> Callable[..., Any]:
        """A function of all variables that computes the numbers in `wanted`, also within tuples and lists."""
        names: dict[str, Any] = {}

        def source(x: Any) -> str:
            if type(x) in (tuple, list):
                items = "".join(f"{source(each)}, " for each in x)
                return f"({items})" if type(x) is tuple else f"[{items}]"
            if is_symbolic(x) or type(x) is int:
                return source_of(x)
            names[name := f"c{len(names)}"] = x
            return name

        return _define(len(self.values), [f"return {source(wanted)}"], names)

    def monomials(self, monomials: Sequence[Monomial]) -> Callable[..., list[int]]:
        """A function of all variables that computes these."""
        return self.function([self._size({monomial: 1}) for monomial in monomials])

    def close(self) -> None:
        """From now on its numbers act as the plain values that they had."""
        self.is_open = False
        # Caches keep a scope alive through its sizes.
        for table in (self._sizes, self._ranges, self._derived, self._conditions):
            table.clear()


def _names(count: int) -> str:
    return "".join(f"v{k}, " for k in range(count))


def _define(count: int, lines: list[str], names: dict[str, Any]) -> Callable[..., Any]:
    """Generated code, since it runs for each new shape, where interpreting polynomials would take too long."""
    names |= {"inf": math.inf, "nan": math.nan}
    exec("\n ".join([f"def function({_names(count)}):", *lines]), names)
    return names.pop("function")


def _terms(x: Any) -> Polynomial:
    return x.terms if is_symbolic(x) else polynomials.constant(int(x))


def source_of(x: Any) -> str:
    return polynomials.source(x.terms) if is_symbolic(x) else f"({x!r})"


def _common(first: Range, second: Range) -> Range:
    return max(first[0], second[0]), min(first[1], second[1])
