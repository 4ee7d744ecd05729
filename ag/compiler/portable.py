"""Traces a function once for all sizes of some axes, so that it can be written for another runtime."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ag.compiler.comparison import changed_constants, pair_constants
from ag.compiler.trace import Symbols, Trace, Tracer, trace
from ag.core import callers
from ag.core.nested import Structure
from ag.core.node import Node
from ag.runtime.spec import spec
from ag.symbolic.portable import PortableScope

Traced = Callable[[Tracer, list[Any]], tuple[list[Node], Structure]]
Axis = tuple[int, int]  # The position of an argument, and one of its axes.


class Portable(NamedTuple):
    trace: Trace
    scope: PortableScope  # It is still open.
    axes: list[Axis]  # Of the scope's symbols.
    pinning_line: str  # The first that needed a size as a plain number.


def trace_plainly(name: str, function: Traced, arrays: Sequence[np.ndarray]) -> Trace:
    return trace(name, function, arrays, arrays.__getitem__, False, "float32")


def trace_portably(name: str, function: Traced, arrays: Sequence[np.ndarray], axes: list[Axis]) -> Portable:
    """For inference. The function has no host calls, so only the arrays' shapes and types count."""
    sizes = [arrays[k].shape[axis] for k, axis in axes]
    if min(sizes, default=2) < 2:
        # A size of 1 broadcasts, and so cannot show what it is tied to. Another stands in for it, if that works.
        other = next(n for n in itertools.count(3) if all(n not in x.shape for x in arrays))
        try:
            found = _trace(name, function, arrays, axes, [n if n > 1 else other for n in sizes])
            if found.scope.fixed or found.scope.guards()(*sizes) is not None:
                return found
        except (ValueError, IndexError):
            pass
        axes = [axis for axis, n in zip(axes, sizes, strict=True) if n > 1]
    return _trace(name, function, arrays, axes, [n for n in sizes if n > 1])


def _trace(
    name: str, function: Traced, arrays: Sequence[np.ndarray], axes: list[Axis], sizes: list[int]
) -> Portable:
    def shapes_with(numbers: Sequence[int]) -> list[tuple[int, ...]]:
        chosen = dict(zip(axes, numbers, strict=True))
        return [
            tuple(chosen.get((k, axis), n) for axis, n in enumerate(x.shape)) for k, x in enumerate(arrays)
        ]

    lines: list[str] = []
    scope = PortableScope(sizes, lambda: lines.append(callers.user_line()))
    specs: Any = [spec(shape, x.dtype) for shape, x in zip(shapes_with(sizes), arrays, strict=True)]
    plain = trace_plainly(name, function, specs)
    symbols = Symbols(scope, shapes_with(scope.symbols), plain)
    traced = trace(name, function, specs, specs.__getitem__, False, "float32", symbols)
    pairs = pair_constants(traced, plain, tuple(scope.values))
    if pairs is None or changed_constants(traced, plain, pairs):
        raise ValueError(
            f"{name}: two calls of the function recorded different things. It must not draw random numbers or count "
            "its calls in Python, nor ask for the exact type of a size"
        )
    return Portable(traced, scope, axes, lines[0] if lines else "")
