"""Convolution over one or two axes, and its transpose. As everywhere in deep learning, filters are not flipped."""

import math
import operator

from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.stacking import Stacked
from ag.ops.adjoints import linear_in
from ag.ops.convolution import bfloat16, depthwise, kernels, layout, thin
from ag.ops.convolution.layout import Axis
from ag.ops.windows import Sizes, per_axis, spatial_shape
from ag.runtime.plan import Kernel, Result
from ag.runtime.spec import Shape, Spec


def check_padding(name: str, padding: Sizes | str, stride: Shape) -> Shape | str:
    if not isinstance(padding, str):
        return per_axis(f"{name}: padding", padding, len(stride), 0)
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or integers, got {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"{name}: padding='same' needs a stride of 1, got {stride}")
    return padding


def margins(padding: Shape | str, kernel: Shape, dilation: Shape) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(p, p) for p in padding]
    totals = [(k - 1) * d if padding == "same" else 0 for k, d in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _plan(
    x: Spec, weight: Spec, bias: Spec | None, *,
    stride: Shape, padding: Shape | str, extra: Shape | None, dilation: Shape, groups: int,
    precision: str = "float32",
) -> Result:  # fmt: skip
    """`extra` is the output padding of a transposed convolution, and None for a plain one."""
    count, transposed = len(stride), extra is not None
    sizes = spatial_shape(x, count)
    if weight.ndim != count + 2 or not weight.size:
        expected = (
            "in_channels, out_channels / groups" if transposed else "out_channels, in_channels / groups"
        )
        raise ValueError(
            f"the weight must have shape ({expected}{', kernel size' * count}) and not be empty, got {weight.shape}"
        )
    narrow, wide, kernel = weight.shape[0], weight.shape[1] * groups, weight.shape[2:]
    if groups < 1 or narrow % groups:
        raise ValueError(f"a weight of shape {weight.shape} cannot be split into {groups} groups")
    takes, gives = (narrow, wide) if transposed else (wide, narrow)
    if x.shape[-count - 1] != takes:
        raise ValueError(
            f"the input of shape {x.shape} has {x.shape[-count - 1]} channels, but a weight of shape "
            f"{weight.shape} with groups={groups} takes {takes}"
        )
    if bias and bias.shape != (gives,):
        raise ValueError(f"{gives} output channels need a bias of shape {(gives,)}, got {bias.shape}")

    axes = []
    for k, (before, after) in enumerate(margins(padding, kernel, dilation)):
        overhang = (kernel[k] - 1) * dilation[k] + 1 - before - after
        if extra is None:
            ends = sizes[k], (sizes[k] - overhang) // stride[k] + 1
        elif extra[k] < max(stride[k], dilation[k]):
            ends = (sizes[k] - 1) * stride[k] + overhang + extra[k], sizes[k]
        else:
            raise ValueError(
                f"output_padding {extra} must be below the stride {stride} or dilation {dilation}"
            )
        if min(ends) < 1:
            raise ValueError(
                f"an input of size {sizes} leaves no output with a kernel of size {kernel}, padding {padding!r} "
                f"and dilation {dilation}"
            )
        axes.append(Axis(*ends, kernel[k], stride[k], before, dilation[k]))

    batch = x.shape[: -count - 1]
    shape = (*batch, gives, *(axis.wide if transposed else axis.narrow for axis in axes))
    h, w = [Axis(), *axes][-2:]
    counts = math.prod(batch), groups, narrow // groups, wide // groups
    chosen: tuple[Kernel, Kernel]
    if depthwise.suits(*counts[1:], h, w):
        given = depthwise.arguments(*counts[:2], h, w, x.dtype)
        chosen = depthwise.forward, depthwise.backward
    elif thin.suits(narrow // groups, wide // groups, w, x.dtype):
        given = thin.arguments(*counts, h, w, x.dtype)
        chosen = thin.forward, thin.backward
    elif precision == "bfloat16":
        given = bfloat16.arguments(*counts, h, w, x.dtype)
        chosen = bfloat16.forward, bfloat16.backward
    else:
        given = layout.arguments(*counts, h, w, x.dtype)
        chosen = kernels.forward, kernels.backward
    return Result(shape, x.dtype, kernels=chosen, transposed=transposed, **given)


def _stack(n: int, x: Spec, weight: Spec, bias: Spec | None, **settings: object) -> Stacked:
    return Stacked(x=(n * x.shape[0], *x.shape[1:]) if x.ndim == weight.ndim else (n, *x.shape))


def _bias_gradient(g: Node, out: Node, x: Node, weight: Node, bias: Node, **settings: object) -> Node:
    return g.sum([axis for axis in range(g.ndim) if axis != g.ndim - weight.ndim + 1])


_VJP = linear_in("x", "weight", bias=_bias_gradient)
_CONVOLUTIONS = {
    name: Operator(name, _plan, batch=_stack, vjp=_VJP, rounds=True, x=FLOAT, weight=FLOAT, bias=FLOAT)
    for name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
}


def _record(
    name: str, count: int, operands: tuple[Operand | None, ...],
    stride: Sizes, padding: Sizes | str, extra: Sizes | None, dilation: Sizes, groups: int,
) -> Node:  # fmt: skip
    stride = per_axis(f"{name}: stride", stride, count)
    if extra is not None:
        padding = per_axis(f"{name}: padding", padding, count, 0)  # type: ignore[arg-type]
        extra = per_axis(f"{name}: output_padding", extra, count, 0)
    return _CONVOLUTIONS[name](
        *operands,
        stride=stride,
        padding=check_padding(name, padding, stride),
        extra=extra,
        dilation=per_axis(f"{name}: dilation", dilation, count),
        groups=operator.index(groups),
    )


def conv1d(
    x: Operand, weight: Operand, bias: Operand | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Node:  # fmt: skip
    """`conv2d` over one axis: ([batch,] in, length) and (out, in / groups, k) give ([batch,] out, length')."""
    return _record("conv1d", 1, (x, weight, bias), stride, padding, None, dilation, groups)


def conv2d(
    x: Operand, weight: Operand, bias: Operand | None = None,
    stride: Sizes = 1, padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Node:  # fmt: skip
    """Slides filters (out, in / groups, kh, kw) over images ([batch,] in, h, w), giving ([batch,] out, h', w').

    `h' = (h + 2 padding - dilation (kh - 1) - 1) // stride + 1`. Each setting is one integer or one per axis.
    `padding` adds zeros, and can also be "valid" for none or "same" to keep the size.
    """
    return _record("conv2d", 2, (x, weight, bias), stride, padding, None, dilation, groups)


def conv_transpose1d(
    x: Operand, weight: Operand, bias: Operand | None = None,
    stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Node:  # fmt: skip
    """`conv_transpose2d` over one axis, with a weight of shape (in, out / groups, k)."""
    return _record(
        "conv_transpose1d", 1, (x, weight, bias), stride, padding, output_padding, dilation, groups
    )


def conv_transpose2d(
    x: Operand, weight: Operand, bias: Operand | None = None,
    stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Node:  # fmt: skip
    """The adjoint of `conv2d`: ([batch,] in, h, w) and (in, out / groups, kh, kw) give ([batch,] out, h', w').

    `h' = (h - 1) stride - 2 padding + dilation (kh - 1) + output_padding + 1`.
    """
    return _record(
        "conv_transpose2d", 2, (x, weight, bias), stride, padding, output_padding, dilation, groups
    )
