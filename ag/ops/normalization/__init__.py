"""Normalisation over the last axes (layer, RMS), and by channel (batch, group)."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from ag.core.definition import FLOAT
from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.core.operator import Operator
from ag.core.vjp import decomposed
from ag.native.structs import Values
from ag.native.threads.parallel import rows_per_part
from ag.ops.normalization import channel_kernels, row_kernels
from ag.ops.windows import Sizes
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import FLOAT64, Shape, Spec
from ag.symbolic.numbers import integer

# Each part of the backward pass has its own sums for the weight and the bias, so the parts are few and long.
_MOST_PARTS, _LEAST_ROWS = 64, 16


def _check_affine(shape: Shape, eps: float, **operands: Spec | None) -> None:
    for name, given in operands.items():
        if given and given.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {given.shape}")
    if not eps >= 0:
        raise ValueError(f"eps cannot be negative, got {eps}")


# Over the last axes


def _plan_rows(
    x: Spec, weight: Spec | None, bias: Spec | None, *, shape: Shape, eps: float | None, centre: bool
) -> Result:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input's shape {x.shape} does not end in normalized_shape {shape}")
    eps = float(np.finfo(x.dtype).eps if eps is None else eps)
    _check_affine(shape, eps, weight=weight, bias=bias)
    rows, n = math.prod(x.shape[: -len(shape)]), math.prod(shape)
    grain = max(rows_per_part(2 * n), _LEAST_ROWS, -(-rows // _MOST_PARTS))
    later_parts = max(rows - 1, 0) // grain if weight or bias else 0
    return Result(
        x.shape,
        x.dtype,
        rows=rows,
        n=n,
        eps=eps,
        centre=centre,
        grain=grain,
        saved=Scratch(2 * rows, x.dtype),  # Each row's mean, and the inverse of its deviation.
        partial=Scratch(2 * n * later_parts, x.dtype),
    )


def _standardized(x: Node, axes: Sequence[int], eps: float, centre: bool = True) -> Node:
    x = x - x.mean(axes, True) if centre else x
    return x * (x.square().mean(axes, True) + eps).rsqrt()


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Shape) -> Node:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _decompose_rows(
    x: Node, weight: Node | None, bias: Node | None, *, shape: Shape, eps: float | None, centre: bool
) -> Node:
    eps = float(np.finfo(x.dtype).eps if eps is None else eps)
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps, centre), weight, bias, shape)


_LAYER_NORM, _RMS_NORM = (
    Operator(
        name,
        _plan_rows,
        row_kernels.forward,
        row_kernels.backward,
        vjp=decomposed(_decompose_rows),
        x=FLOAT,
        weight=FLOAT,
        bias=FLOAT,
    )
    for name in ("layer_norm", "rms_norm")
)


def as_shape(sizes: Sizes) -> Shape:
    return tuple(map(integer, sizes if isinstance(sizes, Sequence) else [sizes]))


def layer_norm(
    x: Operand, normalized_shape: Sizes, weight: Operand | None = None, bias: Operand | None = None,
    eps: float = 1e-5,
) -> Node:  # fmt: skip
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    return _LAYER_NORM(x, weight, bias, shape=as_shape(normalized_shape), eps=eps, centre=True)


def rms_norm(
    x: Operand, normalized_shape: Sizes, weight: Operand | None = None, eps: float | None = None
) -> Node:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes. `eps` defaults to that of the float type."""
    return _RMS_NORM(x, weight, None, shape=as_shape(normalized_shape), eps=eps, centre=False)


# By channel. The input is seen as (samples, rows, channels, n). Statistics are taken in each sample, over the
# rows, the last axis and `width` channels: batch norm has one sample, and group norm one row.


def _by_channel(x: Spec, groups: int | None) -> Values:
    if x.ndim < 2:
        raise ValueError(f"the input must have shape (batch, channels, ...), got {x.shape}")
    batch, channels = x.shape[:2]
    if groups is not None and (groups < 1 or channels % groups):
        raise ValueError(f"the {channels} channels of shape {x.shape} cannot be split into {groups} groups")
    samples, rows, width = (1, batch, 1) if groups is None else (batch, 1, max(channels // groups, 1))
    return channel_kernels.layout(samples, rows, channels, math.prod(x.shape[2:]), width)


def _plan_moments(x: Spec, *, groups: int | None) -> Result:
    sizes = _by_channel(x, groups)
    if groups is None and sizes.rows * sizes.n == 1:
        raise ValueError(
            f"batch statistics need more than one value per channel, got shape {x.shape}. "
            "To use running statistics, make the graph with training=False"
        )
    sums = Scratch(2 * sizes.channels * sizes.slices, FLOAT64)
    return Result((sizes.samples, 2, sizes.channels), x.dtype, sizes=sizes, sums=sums)


def _plan_channels(
    x: Spec, mean: Spec, var: Spec | None, weight: Spec | None, bias: Spec | None, *, groups: int | None, eps: float
) -> Result:  # fmt: skip
    """Without `var`, `mean` holds both moments of x itself, and the gradient goes through them too."""
    sizes = _by_channel(x, groups)
    channels, slices = sizes.channels, sizes.slices
    _check_affine((channels,), eps, running_mean=var and mean, running_var=var, weight=weight, bias=bias)
    factors, sums = Scratch(3 * channels * slices, x.dtype), Scratch(2 * channels * slices, FLOAT64)
    return Result(x.shape, x.dtype, eps=float(eps), sizes=sizes, factors=factors, sums=sums, totals=sums)


def _decompose_channels(
    x: Node, mean: Node, var: Node | None, weight: Node | None, bias: Node | None, *, groups: int | None, eps: float
) -> Node:  # fmt: skip
    shape = (-1, *[1] * (x.ndim - 2))
    if var is not None:
        x = (x - mean.reshape(shape)) * (var.reshape(shape) + eps).rsqrt()
    elif groups is None:
        x = _standardized(x, [0, *range(2, x.ndim)], eps)
    else:
        x = _standardized(x.reshape(x.shape[0], groups, -1), [2], eps).reshape(x.shape)
    return _affine(x, weight, bias, shape)


_BATCH_MOMENTS, _GROUP_MOMENTS = (
    Operator(f"{name} statistics", _plan_moments, channel_kernels.moments, x=FLOAT)
    for name in ("batch_norm", "group_norm")
)
_BATCH_NORM, _GROUP_NORM = (
    Operator(
        name,
        _plan_channels,
        channel_kernels.forward,
        channel_kernels.backward,
        vjp=decomposed(_decompose_channels),
        x=FLOAT,
        mean=FLOAT,
        var=FLOAT,
        weight=FLOAT,
        bias=FLOAT,
    )
    for name in ("batch_norm", "group_norm")
)


def normalize_batch(x: Node, weight: Operand | None, bias: Operand | None, eps: float) -> tuple[Node, Node]:
    """Batch norm by the batch's own statistics, and those: (1, 2, channels), the mean and the biased variance."""
    moments = _BATCH_MOMENTS(x, groups=None)
    return _BATCH_NORM(x, moments, None, weight, bias, groups=None, eps=eps), moments


def batch_norm(
    x: Operand, running_mean: Operand | None = None, running_var: Operand | None = None,
    weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5,
) -> Node:  # fmt: skip
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel of x (batch, channels, ...).

    It uses the given statistics, which it never changes, or else the batch's own.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm: give both running_mean and running_var, or neither")
    if running_mean is not None:
        return _BATCH_NORM(x, running_mean, running_var, weight, bias, groups=None, eps=eps)
    return normalize_batch(_input("batch_norm", x, weight, bias), weight, bias, eps)[0]


def group_norm(
    x: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Node:
    """Normalises each group of channels in each sample of x (batch, channels, ...), then scales by channel."""
    x, groups = _input("group_norm", x, weight, bias), operator.index(num_groups)
    return _GROUP_NORM(x, _GROUP_MOMENTS(x, groups=groups), None, weight, bias, groups=groups, eps=eps)


def _input(name: str, x: Operand, *others: Operand | None) -> Node:
    return x if isinstance(x, Node) else as_nodes(name, x, *(y for y in others if y is not None))[0]
