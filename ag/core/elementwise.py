"""Makes an operator of a scalar function and its gradients, with broadcasting."""

import dis
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from operator import mul, neg, truediv
from textwrap import indent
from typing import Any, NamedTuple

import numpy as np

from ag.core.broadcast import broadcast_shapes, inlined_if_narrow, is_repeated, locate, strides_within, walk
from ag.core.definition import FLOAT, MASK, Kind
from ag.core.node import Node
from ag.core.operator import Operator
from ag.core.terms import ZERO, Term, Untraceable, as_function, derivative, term, trace, variables
from ag.core.vjp import Rule, no_rule
from ag.kernels.summation import carry, finish, set_aside
from ag.native.jit.intrinsics import plus
from ag.native.jit.specialize import real
from ag.runtime.plan import Inlined, Kernel, Result
from ag.runtime.spec import Spec

Scalar = Callable[..., Any]

_EXISTING: dict[str, Callable[..., Node]] = {"*": mul, "/": truediv, "neg": neg}  # These need no new kernels.


class Elementwise(Operator):
    """An operator that applies `function(*operands)` to each element.

    `gradients` are `gradient(g, out, *operands)` for the first operands, or None where there is none: the
    operand's share of the output's gradient `g`. Operands take their names from the parameters of `function`, and
    are floats unless `kind` or a keyword says otherwise. The result has their common type, or `dtype`.

    A `shortcut` is a condition, and a faster function that gives the same bits where that holds. It serves each run of
    elements that all meet the condition. Faster `gradients` may follow.

    `ag.grad` traces the gradient functions, and differentiates them symbolically: see `ag.core.terms`.
    """

    def __init__(
        self,
        name: str,
        function: Scalar,
        *gradients: Scalar | None,
        kind: Kind = FLOAT,
        dtype: Any = None,
        registered: bool = True,
        shortcut: tuple[Scalar, ...] = (),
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
            n = inlined_if_narrow(rows, n) if outer.axis_count == 1 else n
            narrow = tuple(x.size > 1 for x in specs) if type(n) is Inlined else ()
            kernels = _kernels(name, function, shortcut, gradients, accesses, rows == 1, narrow)
            sizes: dict[str, Any] = {"rows_": rows, "n_": n, "outer_": outer, "repeated_": repeated}
            return Result(shape, dtype or specs[shared].dtype, kernels=kernels, **sizes)

        super().__init__(
            name,
            plan,
            explain=None,
            reads=None,
            vjp=None,
            batch=None,
            rounds=False,
            registered=registered,
            **operands,
        )

    def vjp(
        self, wanted: Sequence[int], g: Node, out: Node, /, *operands: Node, **settings: Any
    ) -> list[Node | None]:
        names = list(self.operands)
        try:
            rules = [_rule(self, names[k]) for k in wanted]
        except Untraceable as error:
            cure = f"Its derivative cannot be traced, since {error}. ag.numpy_operator takes a rule as grad="
            raise no_rule(out.operator, cure) from None
        return [rule(g, out, *operands) for rule in rules]

    def read_for_gradient(self, operand: str) -> frozenset[str] | None:
        return _parameters_used(self.scalar_gradients[operand], ("g", "out", *self.operands))


class _Derived(Elementwise):
    """A gradient as an operator. It computes a term from the variables `used`, of which `masks` are booleans."""

    def __init__(self, name: str, function: Term, used: list[str], masks: list[str]) -> None:
        g = f"{used[0]}_"  # `used[0]` is the last order's gradient and has the most underscores, so this is new.
        # With these names, equal functions share their kernels.
        own = {x: f"x{k}" for k, x in enumerate(used)}
        self.variables = [g, "unused", *used]
        self.shares = {own[x]: ZERO if x in masks else derivative(function, x, term(g)) for x in used}
        parameters = {g: "g", "unused": "out", **own}
        gradients = [None if x is ZERO else as_function(x, parameters) for x in self.shares.values()]
        kinds: dict[str, Any] = {own[x]: MASK for x in masks}
        super().__init__(name, as_function(function, own), *gradients, registered=False, **kinds)


@functools.cache
def _rule(operator: Elementwise, operand: str) -> Rule:
    """The rule for one operand. It records one node, which reads only what the scalar gradient function reads."""
    roles = ["g", "out", *operator.operands]
    if isinstance(operator, _Derived):
        names, share = operator.variables, operator.shares[operand]
    else:
        names = [f"x{k}" for k in range(len(roles))]
        share = trace(operator.scalar_gradients[operand], names)
    if share is ZERO:
        return lambda *nodes: None
    if share is term(names[0]):
        return lambda g, *others: g
    used = [x.operation for x in share.operands]
    if share.operation in _EXISTING and names[0] in used and set(used) <= set(names):
        apply = _EXISTING[share.operation]
    else:
        used = [names[0], *variables(share, names[1:])]  # With g, it has the result's shape.
        kinds = dict(zip(names[2:], operator.operands.values(), strict=True))
        apply = _Derived(f"{operator.name} gradient", share, used, [x for x in used if kinds.get(x) is MASK])
    places = [names.index(name) for name in used]
    # An operand that has no gradient is a constant at every order.
    fixed = {k for k in places if k > 1 and roles[k] not in operator.scalar_gradients}
    return lambda *nodes: apply(*(_without_gradient(nodes[k]) if k in fixed else nodes[k] for k in places))


def _without_gradient(x: Node) -> Node:
    return x.detach() if x.dtype.kind == "f" else x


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
    shortcut: tuple[Scalar, ...],
    gradients: tuple[Scalar | None, ...],
    operands: tuple[_Access, ...],
    flat: bool,
    narrow: tuple[bool, ...],
) -> tuple[Kernel, Kernel | None]:
    """Writes the loops for one pattern of broadcasting, so that the compiler can vectorise the inner one.

    With `flat` there is one run. With `narrow`, which says for each operand whether it has several elements, the runs
    are the short rows of a matrix, and whole ones get a loop of their own. For `x * y` with a y that is fixed in each
    run, and neither of those:

        at_, stop_ = strip; row_ = at_ // n_
        while at_ < stop_:
            skip_ = at_ - row_ * n_; count_ = min(n_ - skip_, stop_ - at_); at_y = locate_(outer_, 1, row_)
            fixed_y = y[at_y]
            for i_ in range(count_):
                out[at_ + i_] = function_(x[at_ + i_], fixed_y)
            at_ += count_; row_ += 1
    """
    names = ", ".join(x.name for x in operands)
    places = {x.name: "at_ + i_" if x.is_whole else f"at_{x.name}{' + i_' * x.moves}" for x in operands}
    # A fixed operand is read before the loop. Read within a branch, it would keep the loop from being vectorised.
    fixed = [x.name for x in operands if not x.is_whole and not x.moves]
    elements = ", ".join(f"fixed_{x}" if x in fixed else f"{x}[{place}]" for x, place in places.items())
    # Of a narrow matrix, these have an element for each row. The others that are broadcast serve every row.
    by_row = [x.name for x, several in zip(operands, narrow, strict=False) if several and not x.moves]
    starts = ""
    for k, (x, moves, is_whole) in enumerate(operands):
        start = "row_" if x in by_row else "0" if flat or narrow else f"locate_(outer_, {k}, row_)"
        starts += "" if is_whole else f"; at_{x} = {start}{' + skip_' * moves}"
    each = "for i_ in range(count_):"

    def over(bounds: str, body: str, after_block: str = "") -> str:
        body = "".join(f"    fixed_{x} = {x}[at_{x}]\n" for x in fixed) + body
        if flat:
            return f"  at_, stop_ = {bounds}; count_ = stop_ - at_{starts}\n  if count_:\n{body}"
        if narrow:
            body = (
                "    if count_ == n_:\n      for row_ in range(row_, min(stop_ // n_, row_ + 256)):\n"
                f"        at_ = row_ * n_; skip_ = 0; count_ = n_{starts}\n{indent(body, '    ')}{after_block}"
                f"    else:\n{indent(body, '  ')}"
            )
        return (
            f"  at_, stop_ = {bounds}; row_ = at_ // max(n_, 1)\n  while at_ < stop_:\n"
            f"    skip_ = at_ - row_ * n_; count_ = min(n_ - skip_, stop_ - at_){starts}\n"
            f"{body}    at_ += count_; row_ += 1\n"
        )

    scope = {"__name__": __name__, **_HELPERS}

    def loop(statement: str, name: str, usual: Scalar, faster: tuple[Scalar, ...]) -> str:
        """Over a run. The `statement` calls `{}`, which is the `faster` function if there is one and it may serve."""
        scope[name], plain = usual, f"    {each} {statement.format(name)}\n"
        if not faster:
            return plain
        scope["holds_"], scope[f"fast_{name}"] = shortcut[0], faster[0]
        return (
            f"    all_ = True\n    {each} all_ &= holds_({elements})\n"
            f"    if all_:\n      {each} {statement.format(f'fast_{name}')}\n    else:\n  {plain}"
        )

    source = f"def forward({names}, out, strip, n_, outer_):\n"
    source += over("strip", loop(f"out[at_ + i_] = {{}}({elements})", "function_", function, shortcut[1:]))

    whole = broadcast = after_block = parameters = wanted = ""
    for k, ((x, moves, is_whole), gradient) in enumerate(zip(operands, gradients, strict=False)):
        if gradient is None:
            continue
        share, target = f"{{}}(d_out[at_ + i_], out[at_ + i_], {elements})", f"d_{x}[{places[x]}]"
        parameters += f"d_{x}, " + f"unset_{x}, " * is_whole
        if is_whole:
            statement = f"share_ = real_({share}); {target} = share_ if unset_{x} else {target} + share_"
            whole += f"    if d_{x}:\n" + indent(
                loop(statement, f"gradient_{x}", gradient, shortcut[2 + k :]), "  "
            )
            continue
        scope[f"gradient_{x}"], share = gradient, share.format(f"gradient_{x}")
        wanted += f" | bool(d_{x})"
        if moves:
            broadcast += f"    if d_{x}:\n      {each} {target} += real_({share})\n"
        else:
            broadcast += f"    if d_{x}:\n      sum_ = double_(0)\n"
            broadcast += f"      {each} sum_ = plus_(sum_, double_({share}))\n      {target} += sum_\n"
        if narrow and x not in by_row:
            after_block += f"      if d_{x}: totals_ = set_aside_(totals_, d_{x}, {'n_' if moves else 1})\n"
        elif not (flat or narrow):
            broadcast += f"      if repeated_ & {1 << k}:\n"
            broadcast += f"        totals_ = carry_(totals_, row_, d_{x} + at_{x}, {'n_' if moves else 1})\n"
    source += f"def backward({names}, {parameters}out, d_out, strip, rows_, n_, outer_, repeated_):\n  totals_ = 0\n"
    source += over("strip", whole) if whole else ""
    if broadcast:  # These are sums, which the first strip makes for all.
        source += (
            f"  if strip[0] or not (False{wanted}): return\n{over('0, rows_ * n_', broadcast, after_block)}"
        )
        source += "" if flat else "  finish_(totals_)\n"
    exec(compile(source, f"<kernels of {name}>", "exec"), scope)
    return scope["forward"], scope["backward"] if parameters else None


_HELPERS = {
    "locate_": locate,
    "plus_": plus,
    "carry_": carry,
    "set_aside_": set_aside,
    "finish_": finish,
    "double_": np.float64,
    "real_": real,
}
