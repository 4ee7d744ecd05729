"""Padding of any axes, in one pass over the result."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ag.core.definition import ALIKE
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.linalg import copy_run, fill
from ag.kernels.rows import add_row
from ag.kernels.summation import SHORT, carry, finish, sum_of
from ag.native.jit.intrinsics import Pointer
from ag.native.structs import Struct
from ag.ops.adjoints import adjoint_rule
from ag.ops.shapes import integers
from ag.runtime.plan import Result
from ag.runtime.spec import LARGEST_BYTES, STRING, Spec

Edges = tuple[tuple[int, int], ...]  # What is added before and after each axis.

_MODES = ("constant", "reflect", "replicate", "circular")
_CONSTANT, _REFLECT, _REPLICATE, _CIRCULAR = range(4)


class _Sizes(Struct):
    """The result is `planes` planes of `height` rows. Each row is `left` elements, n of the input's, and `right`."""

    mode: int
    size: int  # Of the input.
    axes: int  # Those before the planes' own two.
    planes: int
    height: int
    top: int
    lines: int  # The rows in a plane of the input.
    left: int
    n: int
    right: int
    repeated: int  # Whether an element may be copied so often that its gradient needs `carry`.


def _source(i: int, n: int, mode: int) -> int:
    """The place among n that place i copies, or -1 for the constant."""
    if (i >= 0) & (i < n):
        return i
    if mode == _REFLECT:
        return -i if i < 0 else 2 * n - 2 - i
    if mode == _REPLICATE:
        return 0 if i < 0 else n - 1
    return -1 if mode == _CONSTANT else i + n if i < 0 else i - n


def _source_plane(plane: int, outer: Pointer, sizes: _Sizes) -> int:
    """`outer` has each axis' size and what is added before and after it, from the innermost on."""
    found, stride = 0, 1
    for axis in range(sizes.axes):
        n, before = outer[3 * axis], outer[3 * axis + 1]
        grown = before + n + outer[3 * axis + 2]
        place = _source(plane % grown - before, n, sizes.mode)
        if place < 0:
            return -1
        found, stride, plane = found + place * stride, stride * n, plane // grown
    return found


def _forward(out: Pointer, x: Pointer, value: Pointer, outer: Pointer, sizes: _Sizes) -> None:
    mode, left, n, right, constant = sizes.mode, sizes.left, sizes.n, sizes.right, value[0]
    width, area = left + n + right, sizes.height * (left + n + right)
    for plane in range(sizes.planes):
        image = _source_plane(plane, outer, sizes)
        if mode == _CONSTANT:
            fill(out + plane * area, constant, area)
        for row in range(sizes.height if image >= 0 else 0):
            line = _source(row - sizes.top, sizes.lines, mode)
            if line < 0:
                continue
            run, source = out + (plane * area + row * width + left), x + (image * sizes.lines + line) * n
            copy_run(run, source, n)
            for k in range(0 if mode == _CONSTANT else left + right):
                j = k - left if k < left else k - left + n
                run[j] = source[_source(j, n, mode)]


def _backward(d_out: Pointer, d_x: Pointer, unset_x: int, outer: Pointer, sizes: _Sizes) -> None:
    mode, left, n, right, totals = sizes.mode, sizes.left, sizes.n, sizes.right, 0
    only_copies = unset_x != 0 and mode == _CONSTANT
    fill(d_x, 0.0, sizes.size if unset_x != 0 and not only_copies else 0)
    for plane in range(sizes.planes):
        image = _source_plane(plane, outer, sizes)
        for row in range(sizes.height if image >= 0 else 0):
            line, number = _source(row - sizes.top, sizes.lines, mode), plane * sizes.height + row
            if line < 0:
                continue
            g, target = d_out + (number * (left + n + right) + left), d_x + (image * sizes.lines + line) * n
            if only_copies:
                copy_run(target, g, n)
                continue
            add_row(target, 1.0, g, n)
            if mode == _REPLICATE:
                _add_sum(target, g + -left, left)
                _add_sum(target + (n - 1), g + n, right)
            elif mode != _CONSTANT:
                for k in range(left + right):
                    j = k - left if k < left else k - left + n
                    target[_source(j, n, mode)] += g[j]
            if sizes.repeated:
                totals = carry(totals, number, target, n)
    finish(totals)


def _add_sum(target: Pointer, terms: Pointer, n: int) -> None:
    if n:
        target[0] += sum_of(n, terms)


def _plan(x: Spec, value: Spec, *, edges: Edges, mode: str) -> Result:
    axes = [(n, *edge) for n, edge in zip(x.shape, edges, strict=True)]
    shape = tuple(map(sum, axes))
    *outer, (lines, top, bottom), (n, left, right) = [(1, 0, 0)] * (2 - x.ndim) + axes
    sizes = _Sizes.values(
        mode=_MODES.index(mode), size=x.size, axes=len(outer),
        planes=math.prod(shape[:-2]) if all(shape) else 0,
        height=top + lines + bottom, top=top, lines=lines, left=left, n=n, right=right,
        repeated=mode == "replicate" and math.prod(1 + sum(edge) for edge in edges[:-1]) > SHORT,
    )  # fmt: skip
    return Result(shape, x.dtype, outer=[number for axis in outer[::-1] for number in axis], sizes=sizes)


def _gradient(g: Node, out: Node, x: Node, value: Node, *, edges: Edges, mode: str) -> Node:
    if mode == "constant":
        return g[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, edges, strict=True))]
    return adjoint_rule("x")(g, out, x, value)


_PAD = Operator("pad", _plan, _forward, _backward, vjp=by_operand(x=_gradient), x=ALIKE, value=ALIKE)


def pad(
    x: Operand,
    pad: Sequence[int],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float = 0,
) -> Node:
    """Pads by `(before, after)` for the last axis, then the one before it, and so on.

    A negative size crops.
    """
    (x,), pad = as_nodes("pad", x), integers("pad", pad)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad: expected a pair of sizes for each of the last axes of {x.shape}, got {pad}")
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"pad: mode {mode!r} takes no value, got {value}")
    if mode == "constant" and (x.dtype == STRING) != isinstance(value, str):
        raise TypeError(
            f"pad: the value {value!r} does not suit {'strings' if x.dtype == STRING else x.dtype}"
        )
    edges, kept = _edges_and_crop(x._spec, pad, mode)
    if edges:
        filler = np.array(str(value) if x.dtype == STRING else value, x.dtype)
        x = _PAD(x, x.graph.constant(filler), edges=edges, mode=mode)
    return x[kept] if kept else x


@functools.lru_cache(1024)
def _edges_and_crop(x: Spec, pad: tuple[int, ...], mode: str) -> tuple[Edges, tuple[slice, ...]]:
    """What is added to each axis, and what is then kept of it. Either is empty if it would change nothing."""
    shape, edges, kept = list(x.shape), [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        n = x.shape[axis]
        most = {"reflect": n - 1, "circular": n, "replicate": math.inf if n else 0}.get(mode, math.inf)
        if n + min(before, 0) + min(after, 0) < 0 or max(before, after) > max(most, 0):
            raise ValueError(
                f"pad: {mode} padding of {(before, after)} is too much for dim {axis}, of size {n}"
            )
        if (
            math.prod(size or 1 for size in shape) // (n or 1) * (n + max(before, after))
            > LARGEST_BYTES // 16
        ):
            raise ValueError(f"pad: padding of {(before, after)} makes the shape {x.shape} too large")
        edges[axis] = max(before, 0), max(after, 0)
        shape[axis] += sum(edges[axis])
        kept[axis] = slice(max(-before, 0), shape[axis] + min(after, 0))
    grows, crops = any(before or after for before, after in edges), any(size < 0 for size in pad)
    return tuple(edges) if grows else (), tuple(kept) if crops else ()
