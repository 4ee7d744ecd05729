"""Makes an operator of a scalar function and its gradients, with broadcasting."""

import dis
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import broadcast_shapes, is_repeated, locate, strides_within, walk
from ag.core.definition import FLOAT, Kind
from ag.core.operator import Operator
from ag.kernels.summation import carry, finish
from ag.native.jit.intrinsics import plus
from ag.native.jit.specialize import real
from ag.runtime.plan import Kernel, Result
from ag.runtime.spec import Spec

Scalar = Callable[..., Any]


class Elementwise(Operator):
    """An operator that applies `function(*operands)` to each element.

    `gradients` are `gradient(g, out, *operands)` for the first operands, or None where there is none: the
    operand's share of the output's gradient `g`. Operands take their names from the parameters of `function`, and
    are floats unless `kind` or a keyword says otherwise. The result has their common type, or `dtype`.

    `ag.grad` traces the gradient functions, and differentiates them symbolically: see `ag.autodiff.terms`.
    """

    def __init__(
        self,
        name: str,
        function: Scalar,
        *gradients: Scalar | None,
        kind: Kind = FLOAT,
        dtype: Any = None,
        registered: bool = True,
        **kinds: Kind,
    ) -> None:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        operands = {name: kinds.get(name, kind) for name in names}
        shared = next(k for k, name in enumerate(names) if name not in kinds)
        self.scalar_gradients = {x: each for x, each in zip(names, gradients, strict=False) if each}

        def plan(*specs: Spec) -> Result:
            shape = broadcast_shapes(*(x.shape for x in specs))
            strides = [strides_within(x.shape, shape) for x in specs]
            rows, n, steps, outer = walk(shape, strides)
            repeated = sum(is_repeated(shape, own) << k for k, own in enumerate(strides))
            accesses = tuple(
                _Access(operand, bool(step), x.size == math.prod(shape))
                for operand, step, x in zip(names, steps, specs, strict=True)
            )
            kernels = _kernels(name, function, gradients, accesses, rows == 1)
            sizes: dict[str, Any] = {"rows_": rows, "n_": n, "outer_": outer, "repeated_": repeated}
            return Result(shape, dtype or specs[shared].dtype, kernels=kernels, **sizes)

        super().__init__(
            name, plan, explain=None, reads=None, gradients=None, decomposition=None, batch=None,
            registered=registered, **operands,
        )  # fmt: skip

    def read_for_gradient(self, operand: str) -> frozenset[str] | None:
        return _parameters_used(self.scalar_gradients[operand], ("g", "out", *self.operands))


@functools.cache
def _parameters_used(function: Scalar, roles: tuple[str, ...]) -> frozenset[str]:
    """The `roles` of those parameters that the function's code names."""
    code = function.__code__
    if code.co_flags & inspect.CO_VARARGS:
        return frozenset(roles)
    arguments = (each.argval for each in dis.get_instructions(code))
    named = {name for each in arguments for name in (each if isinstance(each, tuple) else [each])}
    return frozenset(role for role, name in zip(roles, code.co_varnames, strict=False) if name in named)


class _Access(NamedTuple):
    name: str
    moves: bool  # Whether it advances along a run.
    is_whole: bool  # Whether it has an element for each of the result's, and is not broadcast.


@functools.cache
def _kernels(
    name: str,
    function: Scalar,
    gradients: tuple[Scalar | None, ...],
    operands: tuple[_Access, ...],
    flat: bool,
) -> tuple[Kernel, Kernel | None]:
    """Writes the loops for one pattern of broadcasting, so that the compiler can vectorise the inner one.

    With `flat` there is one run. For `x * y` with a y that is fixed in each run:

        at_, stop_ = strip; row_ = at_ // n_
        while at_ < stop_:
            skip_ = at_ - row_ * n_; count_ = min(n_ - skip_, stop_ - at_); at_y = locate_(outer_, 1, row_)
            for i_ in range(count_):
                out[at_ + i_] = function_(x[at_ + i_], y[at_y])
            at_ += count_; row_ += 1
    """
    names = ", ".join(x.name for x in operands)
    places = {x.name: "at_ + i_" if x.is_whole else f"at_{x.name}{' + i_' * x.moves}" for x in operands}
    elements = ", ".join(f"{x}[{place}]" for x, place in places.items())
    starts = "".join(
        f"; at_{x.name} = {0 if flat else f'locate_(outer_, {k}, row_)'}{' + skip_' * x.moves}"
        for k, x in enumerate(operands)
        if not x.is_whole
    )
    each = "for i_ in range(count_):"

    def over(bounds: str, body: str) -> str:
        if flat:
            return f"  at_, stop_ = {bounds}; count_ = stop_ - at_{starts}\n  if count_:\n{body}"
        return (
            f"  at_, stop_ = {bounds}; row_ = at_ // max(n_, 1)\n  while at_ < stop_:\n"
            f"    skip_ = at_ - row_ * n_; count_ = min(n_ - skip_, stop_ - at_){starts}\n"
            f"{body}    at_ += count_; row_ += 1\n"
        )

    scope = {"__name__": __name__, "function_": function, **_HELPERS}
    source = f"def forward({names}, out, strip, n_, outer_):\n"
    source += over("strip", f"    {each} out[at_ + i_] = function_({elements})\n")

    whole = broadcast = parameters = wanted = ""
    for k, ((x, moves, is_whole), gradient) in enumerate(zip(operands, gradients, strict=False)):
        if gradient is None:
            continue
        scope[f"gradient_{x}"] = gradient
        share, target = f"gradient_{x}(d_out[at_ + i_], out[at_ + i_], {elements})", f"d_{x}[{places[x]}]"
        parameters += f"d_{x}, " + f"unset_{x}, " * is_whole
        if is_whole:
            whole += f"    if d_{x}:\n      {each} share_ = real_({share}); "
            whole += f"{target} = share_ if unset_{x} else {target} + share_\n"
            continue
        wanted += f" | bool(d_{x})"
        if moves:
            broadcast += f"    if d_{x}:\n      {each} {target} += real_({share})\n"
        else:
            broadcast += f"    if d_{x}:\n      sum_ = double_(0)\n"
            broadcast += f"      {each} sum_ = plus_(sum_, double_({share}))\n      {target} += sum_\n"
        if not flat:
            broadcast += f"      if repeated_ & {1 << k}:\n"
            broadcast += f"        totals_ = carry_(totals_, row_, d_{x} + at_{x}, {'n_' if moves else 1})\n"
    source += f"def backward({names}, {parameters}out, d_out, strip, rows_, n_, outer_, repeated_):\n  totals_ = 0\n"
    source += over("strip", whole) if whole else ""
    if broadcast:  # These are sums, which the first strip makes for all.
        source += f"  if strip[0] or not (False{wanted}): return\n{over('0, rows_ * n_', broadcast)}"
        source += "" if flat else "  finish_(totals_)\n"
    exec(compile(source, f"<kernels of {name}>", "exec"), scope)
    return scope["forward"], scope["backward"] if parameters else None


_HELPERS = {
    "locate_": locate,
    "plus_": plus,
    "carry_": carry,
    "finish_": finish,
    "double_": np.float64,
    "real_": real,
}
