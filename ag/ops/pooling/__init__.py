"""Max, average and adaptive average pooling over one or two axes."""

import math
from math import inf
from typing import Any

import numpy as np

from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.vjp import decomposed
from ag.kernels.summation import SHORT
from ag.native.structs import Values
from ag.native.threads.parallel import rows_per_part
from ag.ops.adjoints import linear_in
from ag.ops.padding import pad
from ag.ops.pooling.kernels import (
    Axis,
    Window,
    average_backward,
    average_forward,
    global_average,
    global_average_backward,
    global_max,
    line_pitch,
    max_backward,
    max_forward,
)
from ag.ops.windows import Sizes, per_axis, spatial_shape
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import Shape, Spec

OutputSizes = int | tuple[int | None, ...] | list[int | None] | None
_MOST_PARTS = 64  # Each part of an average has a line of scratch space.


def _axis(
    size: int = 1, windows: int = 1, kernel: int = 0, stride: int = 1, padding: int = 0, dilation: int = 1,
    count_padding: bool = False,
) -> Values:  # fmt: skip
    return Axis.values(
        size=size, windows=windows, kernel=kernel, stride=stride, padding=padding, dilation=dilation,
        count_padding=count_padding,
    )  # fmt: skip


def _slide(
    sizes: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil: bool,
    count_padding: bool,
) -> list[Values]:
    axes = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        if p > k // 2:
            raise ValueError(f"padding {padding} can be at most half of kernel_size {kernel}")
        count = (size + 2 * p - (k - 1) * d - 1 + (s - 1) * ceil) // s + 1
        count -= ceil and (count - 1) * s >= size + p  # No window starts in the padding at the end.
        if count < 1:
            raise ValueError(f"an input of size {sizes} leaves no output with kernel_size {kernel}")
        axes.append(_axis(size, count, k, s, p, d, count_padding))
    return axes


def _overlap(axis: Values) -> int:
    """About how many windows hold one element."""
    return (
        min(-(-axis.kernel // axis.stride), axis.windows)
        if axis.kernel
        else -(-axis.windows // max(axis.size, 1))
    )


def _is_global(axes: list[Values]) -> bool:
    """Whether the only window is the whole plane."""
    return all(a.windows == a.dilation == 1 and a.kernel in (0, a.size) and not a.padding for a in axes)


def _arguments(x: Spec, axes: list[Values]) -> tuple[Shape, dict[str, Any]]:
    leading = x.shape[: -len(axes)]
    h, w = [_axis(), *axes][-2:]
    planes = math.prod(leading)
    cost = h.size * w.size + h.windows * w.windows * max(h.kernel * w.kernel, 1) // 4
    return (*leading, *(axis.windows for axis in axes)), {
        "planes": planes,
        "grain": max(rows_per_part(cost), -(-planes // _MOST_PARTS)),
        "area": h.size * w.size,
        "width": w.size,
        "rows": h.windows,
        "columns": w.windows,
        "repeated": _overlap(h) * _overlap(w) > SHORT,
        "h": h,
        "w": w,
        "down": Scratch(h.windows, Window),
        "across": Scratch(w.windows, Window),
    }


# Maxima


def _plan_max(
    x: Spec, *, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> Result:
    sizes = spatial_shape(x, len(kernel))
    if math.prod(n + 2 * k * d for n, k, d in zip(sizes, kernel, dilation, strict=True)) >= 2**30:
        raise ValueError(f"size {sizes} with kernel_size {kernel} and dilation {dilation} is too large")
    axes = _slide(sizes, kernel, stride, padding, dilation, ceil, False)
    shape, given = _arguments(x, axes)
    vector_stride = stride[-1] if shape[-1] > 2 and stride[-1] <= 4 else 0
    forward = global_max if _is_global(axes) else max_forward(vector_stride)
    return Result(
        shape,
        x.dtype,
        kernels=(forward, max_backward),
        places=Scratch(math.prod(shape), np.int32),  # Of each maximum in its plane, or -1.
        gap_down=dilation[0] * x.shape[-1],
        gap=dilation[-1],
        taps=kernel[-1],
        before=padding[-1],
        **given,
    )


def _decompose_max(
    x: Node, *, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> Node:
    """Picks each window's elements. The taps outside of the plane come last, and pick a -inf that follows it."""
    axes = _slide(x.shape[-len(kernel) :], kernel, stride, padding, dilation, ceil, False)
    h, w = [_axis(kernel=1), *axes][-2:]
    down, across = (
        np.arange(a.windows)[:, None] * a.stride - a.padding + np.arange(a.kernel) * a.dilation
        for a in (h, w)
    )
    i, j = down[:, None, :, None], across[:, None, :]
    places = np.where((i >= 0) & (i < h.size) & (j >= 0) & (j < w.size), i * w.size + j, h.size * w.size)
    places = np.sort(places.reshape(*(a.windows for a in axes), -1))
    return pad(x.flatten(-len(axes)), (0, 1), value=-inf)[..., places].max(-1).values


# Averages


def _averaging(x: Spec, axes: list[Values], divisor: int) -> Result:
    shape, given = _arguments(x, axes)
    if _is_global(axes):
        planes, area = given["planes"], given["area"]
        kernels = global_average, global_average_backward
        return Result(shape, x.dtype, kernels=kernels, planes=planes, area=area, divisor=divisor or area)
    lines = Scratch(-(-given["planes"] // given["grain"]) * line_pitch(given["width"]), x.dtype)
    return Result(
        shape, x.dtype, kernels=(average_forward, average_backward), divisor=divisor, lines=lines, **given
    )


def _plan_average(
    x: Spec, *, kernel: Shape, stride: Shape, padding: Shape, ceil: bool, count_padding: bool, divisor: int | None
) -> Result:  # fmt: skip
    if divisor == 0:
        raise ValueError("divisor_override cannot be 0")
    sizes = spatial_shape(x, len(kernel))
    axes = _slide(sizes, kernel, stride, padding, (1,) * len(kernel), ceil, count_padding)
    return _averaging(x, axes, divisor or 0)


def _plan_adaptive(x: Spec, *, output: tuple[int | None, ...]) -> Result:
    axes = [_axis(size, n or size) for size, n in zip(spatial_shape(x, len(output)), output, strict=True)]
    if max(axis.size * axis.windows for axis in axes) >= 2**62:
        raise ValueError(f"output_size {output} is too large for an input of shape {x.shape}")
    return _averaging(x, axes, 0)


_POOLS = {
    name: Operator(name, plan, vjp=linear_in("x"), x=FLOAT)
    for kind, plan in (("avg", _plan_average), ("adaptive_avg", _plan_adaptive))
    for name in (f"{kind}_pool1d", f"{kind}_pool2d")
} | {
    name: Operator(name, _plan_max, vjp=decomposed(_decompose_max), x=FLOAT)
    for name in ("max_pool1d", "max_pool2d")
}


def _pool(
    name: str, count: int, x: Operand, kernel: Sizes, stride: Sizes | None, padding: Sizes, **others: Any
) -> Node:
    return _POOLS[name](
        x,
        kernel=per_axis(f"{name}: kernel_size", kernel, count),
        stride=per_axis(f"{name}: stride", kernel if stride is None else stride, count),
        padding=per_axis(f"{name}: padding", padding, count, 0),
        **others,
    )


def max_pool1d(
    x: Operand, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Node:  # fmt: skip
    """`max_pool2d` over the last axis of ([batch,] channels, length)."""
    dilation = per_axis("max_pool1d: dilation", dilation, 1)
    return _pool("max_pool1d", 1, x, kernel_size, stride, padding, dilation=dilation, ceil=bool(ceil_mode))


def max_pool2d(
    x: Operand, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Node:  # fmt: skip
    """The largest element of each window of ([batch,] channels, h, w). The first of equals gets the gradient.

    `stride` defaults to `kernel_size`. Sizes follow `conv2d`; `ceil_mode` rounds them up instead of down.
    """
    dilation = per_axis("max_pool2d: dilation", dilation, 2)
    return _pool("max_pool2d", 2, x, kernel_size, stride, padding, dilation=dilation, ceil=bool(ceil_mode))


def avg_pool1d(
    x: Operand, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Node:  # fmt: skip
    """`avg_pool2d` over the last axis of ([batch,] channels, length)."""
    modes = {"ceil": bool(ceil_mode), "count_padding": bool(count_include_pad), "divisor": None}
    return _pool("avg_pool1d", 1, x, kernel_size, stride, padding, **modes)


def avg_pool2d(
    x: Operand, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Node:  # fmt: skip
    """The mean of each window of ([batch,] channels, h, w), with sizes as in `max_pool2d`.

    The zeros of the padding count in the mean unless `count_include_pad` is False.
    """
    modes = {"ceil": bool(ceil_mode), "count_padding": bool(count_include_pad), "divisor": divisor_override}
    return _pool("avg_pool2d", 2, x, kernel_size, stride, padding, **modes)


def adaptive_avg_pool1d(x: Operand, output_size: Sizes) -> Node:
    """Means that take ([batch,] channels, length) to ([batch,] channels, output_size)."""
    return _POOLS["adaptive_avg_pool1d"](
        x, output=per_axis("adaptive_avg_pool1d: output_size", output_size, 1)
    )


def adaptive_avg_pool2d(x: Operand, output_size: OutputSizes) -> Node:
    """Means that take ([batch,] channels, h, w) to ([batch,] channels, *output_size). None keeps a size.

    Element i of m covers the inputs from `floor(i h / m)` up to but without `ceil((i + 1) h / m)`.
    """
    given = list(output_size) if isinstance(output_size, tuple | list) else [output_size]
    sizes = per_axis("adaptive_avg_pool2d: output_size", [1 if n is None else n for n in given], 2)
    output = tuple(None if given[k % len(given)] is None else n for k, n in enumerate(sizes))
    return _POOLS["adaptive_avg_pool2d"](x, output=output)
