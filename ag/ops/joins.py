"""Operators that join values or take one apart, and `roll`, which does both."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ag.core.definition import ALIKE, ITEMS
from ag.core.keywords import takes_axis
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.kernels.linalg import copy, copy_run, pass_on
from ag.native.jit.intrinsics import Pointer
from ag.ops.adjoints import linear_in
from ag.ops.indexing import SLICE, axis_of
from ag.ops.padding import pad  # noqa: F401 (pickles of earlier releases look for it here)
from ag.ops.shapes import Sizes, integers
from ag.runtime.binding import grad_of, value_of
from ag.runtime.layout import LAST_BIT
from ag.runtime.plan import Plan, Result
from ag.runtime.spec import Shape, Spec


def _join(out: Pointer, inputs: Any, count: int, rows: int, widths: Pointer, width: int) -> None:
    for k in range(count):
        x, n = value_of(inputs, k), widths[k]
        if n == 1:
            for row in range(rows):
                out[row * width] = x[row]
        else:
            for row in range(rows):
                copy_run(out + row * width, x + row * n, n)
        out = out + n


def _hand_back(
    d_out: Pointer, inputs: Any, unset_inputs: int, count: int, rows: int, widths: Pointer, width: int
) -> None:
    for k in range(count):
        d_x, n, unset = grad_of(inputs, k), widths[k], unset_inputs >> min(k, LAST_BIT) & 1
        if d_x and n == 1:
            for row in range(rows):
                d_x[row] = d_out[row * width] if unset else d_x[row] + d_out[row * width]
        elif d_x:
            for row in range(rows):
                pass_on(d_x + row * n, d_out + row * width, n, unset)
        d_out = d_out + n


def _joined(inputs: Sequence[Spec], axis: int, shape: Shape) -> Result:
    widths = [math.prod(x.shape[axis:]) for x in inputs]
    rows = math.prod(shape[:axis]) if any(widths) else 0
    return Result(shape, inputs[0].dtype, count=len(inputs), rows=rows, widths=widths, width=sum(widths))


def _plan_cat(*inputs: Spec, dim: int) -> Result:
    first = inputs[0].shape
    if not all(x.ndim for x in inputs):
        raise ValueError("0-d values have no axis to be joined along; use stack")
    axis = inputs[0].axis(dim)
    for k, x in enumerate(inputs):
        if (x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != (len(first), first[:axis], first[axis + 1 :]):
            raise ValueError(
                f"shapes may differ only in dim {dim}, but input 0 has {first} and input {k} {x.shape}"
            )
    return _joined(inputs, axis, (*first[:axis], sum(x.shape[axis] for x in inputs), *first[axis + 1 :]))


def _plan_stack(*inputs: Spec, dim: int) -> Result:
    first, axis = inputs[0].shape, inputs[0].axis(dim, extra=1)
    for k, x in enumerate(inputs):
        if x.shape != first:
            raise ValueError(f"shapes must be equal, but input 0 has {first} and input {k} {x.shape}")
    return _joined(inputs, axis, (*first[:axis], len(inputs), *first[axis:]))


def _listed(name: str, inputs: Iterable[Operand]) -> list[Operand]:
    if type(inputs) is not list and (isinstance(inputs, Node) or not isinstance(inputs, Iterable)):
        raise TypeError(
            f"{name}: expected a list of nodes, as in {name}([x, y]); got {type(inputs).__name__}"
        )
    listed = list(inputs)
    if not listed:
        raise ValueError(f"{name}: the list is empty")
    for x in listed:
        if x is None:
            raise TypeError(f"{name}: the list holds None")
    return listed


def _along(x: Node, axis: int, item: Any) -> Node:
    return x[(slice(None),) * axis + (item,)]


def _cat_vjp(wanted: Sequence[int], g: Node, out: Node, *inputs: Node, dim: int) -> list[Node]:
    bounds = [0, *itertools.accumulate(x.shape[dim] for x in inputs)]
    return [_along(g, dim % g.ndim, slice(bounds[k], bounds[k + 1])) for k in wanted]


def _stack_vjp(wanted: Sequence[int], g: Node, out: Node, *inputs: Node, dim: int) -> list[Node]:
    return [_along(g, dim % g.ndim, k) for k in wanted]


_CAT = Operator("cat", _plan_cat, _join, _hand_back, vjp=_cat_vjp, inputs=ALIKE)


@takes_axis
def cat(inputs: Iterable[Operand], dim: int = 0) -> Node:
    """Joins values along an axis that they have. Their other sizes must be equal."""
    return _CAT(*_listed("cat", inputs), dim=dim)


_STACK = Operator("stack", _plan_stack, _join, _hand_back, vjp=_stack_vjp, inputs=ALIKE)


@takes_axis
def stack(inputs: Iterable[Operand], dim: int = 0) -> Node:
    """Joins values of one shape along a new axis."""
    return _STACK(*_listed("stack", inputs), dim=dim)


@functools.lru_cache(1024)
def _pieces(x: Spec, axis: int, lengths: Shape) -> list[Plan]:
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [SLICE.plan(x, key=((None, None, None),) * axis + ((*pair, None),)) for pair in ends]


def _cut(x: Node, axis: int, lengths: Shape) -> tuple[Node, ...]:
    record, operands = x._recorder.record, [x]
    return tuple([record(plan, operands) for plan in _pieces(x._spec, axis, lengths)])


def _even(n: int, size: int) -> Shape:
    return (size,) * (n // size) + (n % size,) * (n % size > 0 or n == 0)


@takes_axis
def split(x: Operand, sizes: Sizes, dim: int = 0) -> tuple[Node, ...]:
    """Cuts `x` along `dim` into pieces of the listed sizes, or of one size with a shorter last piece."""
    (x,) = as_nodes("split", x)
    axis, lengths = axis_of("split", x, dim), integers("split", sizes)
    n = x.shape[axis]
    if not isinstance(sizes, Sequence) and sizes > 0:
        lengths = _even(n, lengths[0])
    if sum(lengths) != n or min(lengths, default=0) < 0:
        raise ValueError(f"split: dim {dim} of shape {x.shape} cannot be cut into pieces of {sizes}")
    return _cut(x, axis, lengths)


@takes_axis
def chunk(x: Operand, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    """Cuts `x` along `dim` into pieces of size `ceil(n / chunks)`. There may be fewer than `chunks`."""
    (x,) = as_nodes("chunk", x)
    axis = axis_of("chunk", x, dim)
    n, chunks = x.shape[axis], chunks if type(chunks) is int else integers("chunk", [chunks])[0]
    if chunks < 1:
        raise ValueError(f"chunk: chunks must be at least 1, got {chunks}")
    return _cut(x, axis, _even(n, -(-n // chunks)) if n else (0,) * chunks)


@takes_axis
def unbind(x: Operand, dim: int = 0) -> tuple[Node, ...]:
    """All slices along `dim`, each without that axis."""
    (x,) = as_nodes("unbind", x)
    axis = axis_of("unbind", x, dim)
    return tuple(_along(x, axis, i) for i in range(x.shape[axis]))


def _roll(out: Pointer, x: Pointer, rows: int, n: int, cut: int) -> None:
    for row in range(rows):
        copy(out + row * n, x + (row * n + cut), n - cut)
        copy(out + (row * n + n - cut), x + row * n, cut)


def _roll_back(d_out: Pointer, d_x: Pointer, unset_x: int, rows: int, n: int, cut: int) -> None:
    for row in range(rows):
        pass_on(d_x + row * n, d_out + (row * n + n - cut), cut, unset_x)
        pass_on(d_x + (row * n + cut), d_out + row * n, n - cut, unset_x)


def _plan_roll(x: Spec, *, axis: int, cut: int) -> Result:
    rows, n, inner = x.around(axis)
    return Result(x.shape, x.dtype, rows=rows if x.size else 0, n=n * inner, cut=cut * inner)


_ROLL = Operator("roll", _plan_roll, _roll, _roll_back, vjp=linear_in("x"), x=ITEMS)


def roll(x: Operand, shifts: Sizes, dims: Sizes | None = None) -> Node:
    """Shifts elements along `dims`, around the ends. Without `dims`, it shifts as if `x` were flat."""
    (x,) = as_nodes("roll", x)
    if dims is None:
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    shifts, dims = integers("roll", shifts), integers("roll", dims)
    if len(shifts) != len(dims):
        raise ValueError(f"roll: shifts {shifts} and dims {dims} must be as many")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of("roll", x, dim)
        if cut := -shift % max(x.shape[axis], 1):
            x = _ROLL(x, axis=axis, cut=cut)
    return x
