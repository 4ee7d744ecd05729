"""Makes an operator of a scalar function and its gradients, with broadcasting."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ag.core.broadcast import broadcast_shapes, is_repeated, locate, strides_within, walk
from ag.core.definition import FLOAT, Kind
from ag.core.operator import Operator
from ag.kernels.summation import carry, finish
from ag.native.intrinsics import plus
from ag.native.specialize import real
from ag.runtime.plan import Kernel, Result
from ag.runtime.spec import Spec

Scalar = Callable[..., Any]


class Elementwise(Operator):
    """An operator that applies `function(*operands)` to each element.

    `gradients` are `gradient(g, out, *operands)` for the first operands, or None where there is none: the
    operand's share of the output's gradient `g`. Operands take their names from the parameters of `function`, and
    are floats unless `kind` or a keyword says otherwise. The result has their common type, or `dtype`.
    """

    def __init__(
        self,
        name: str,
        function: Scalar,
        *gradients: Scalar | None,
        kind: Kind = FLOAT,
        dtype: Any = None,
        **kinds: Kind,
    ) -> None:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        operands = {name: kinds.get(name, kind) for name in names}
        shared = next(k for k, name in enumerate(names) if name not in kinds)

        def plan(*specs: Spec) -> Result:
            shape = broadcast_shapes(*(x.shape for x in specs))
            strides = [strides_within(x.shape, shape) for x in specs]
            rows, n, steps, outer = walk(shape, strides)
            repeated = sum(is_repeated(shape, own) << k for k, own in enumerate(strides))
            kernels = _kernels(name, names, function, gradients, tuple(map(bool, steps)), rows == 1)
            sizes: dict[str, Any] = {"rows_": rows, "n_": n, "outer_": outer, "repeated_": repeated}
            return Result(shape, dtype or specs[shared].dtype, kernels=kernels, **sizes)

        super().__init__(name, plan, explain=None, **operands)


@functools.cache
def _kernels(
    name: str,
    names: tuple[str, ...],
    function: Scalar,
    gradients: tuple[Scalar | None, ...],
    moving: tuple[bool, ...],
    flat: bool,
) -> tuple[Kernel, Kernel | None]:
    """Writes the loops for one pattern of broadcasting, so that the compiler can vectorise the inner one.

    `moving` says which operands advance along a run. With `flat` there is one run. For `x * y` with y fixed:

        for row_ in range(rows_):
            at_x = locate_(outer_, 0, row_); at_y = locate_(outer_, 1, row_); at_out = row_ * n_
            for i_ in range(n_):
                out[at_out + i_] = function_(x[at_x + i_], y[at_y])
    """
    elements = ", ".join(f"{x}[at_{x}{' + i_' * moves}]" for x, moves in zip(names, moving, strict=True))
    starts = [f"at_{x} = {0 if flat else f'locate_(outer_, {k}, row_)'}" for k, x in enumerate(names)]
    each_run = (
        f"  for row_ in range({1 if flat else 'rows_'}):\n    {'; '.join(starts)}; at_out = row_ * n_\n"
    )
    each = "for i_ in range(n_):"

    source = f"def forward({', '.join(names)}, out, rows_, n_, outer_):\n{each_run}"
    source += f"    {each} out[at_out + i_] = function_({elements})\n"
    scope = {
        "__name__": __name__,
        "locate_": locate,
        "plus_": plus,
        "carry_": carry,
        "finish_": finish,
        "double_": np.float64,
        "real_": real,
        "function_": function,
    }

    given = [
        (x, moves, gradient) for x, moves, gradient in zip(names, moving, gradients, strict=False) if gradient
    ]
    parameters = ", ".join([*names, *(f"d_{x}" for x, _, _ in given)])
    source += (
        f"def backward({parameters}, out, d_out, rows_, n_, outer_, repeated_):\n  totals_ = 0\n{each_run}"
    )
    for x, moves, gradient in given:
        scope[f"gradient_{x}"] = gradient
        share = f"gradient_{x}(d_out[at_out + i_], out[at_out + i_], {elements})"
        if moves:
            source += f"    if d_{x}:\n      {each} d_{x}[at_{x} + i_] += real_({share})\n"
        else:
            source += (
                f"    if d_{x}:\n      sum_ = double_(0)\n      {each} sum_ = plus_(sum_, double_({share}))\n"
            )
            source += f"      d_{x}[at_{x}] += sum_\n"
        if not flat:
            source += f"      if repeated_ & {1 << names.index(x)}:\n"
            source += f"        totals_ = carry_(totals_, row_, d_{x} + at_{x}, {'n_' if moves else 1})\n"
    source += "" if flat else "  finish_(totals_)\n"
    exec(compile(source, f"<kernels of {name}>", "exec"), scope)
    return scope["forward"], scope["backward"] if given else None
