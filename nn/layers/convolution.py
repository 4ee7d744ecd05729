"""Convolutions and their transposes."""

import math
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import Sizes, check_padding, margins, per_axis
from nn import init
from nn.core.module import Module
from nn.core.param import Param

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
_PADDING_MODES = get_args(PaddingMode)


class _Filters(Module):
    _axes: int

    def _build(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes,
        groups: int, bias: bool, transposed: bool, dtype: DTypeLike,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: in_channels={in_channels} and out_channels={out_channels} must be positive "
                f"multiples of groups={groups}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(f"{name}: kernel_size", kernel_size, self._axes)
        self.stride = per_axis(f"{name}: stride", stride, self._axes)
        self.dilation = per_axis(f"{name}: dilation", dilation, self._axes)
        self.groups = groups
        rows, columns = (in_channels, out_channels) if transposed else (out_channels, in_channels)
        shape = (rows, columns // groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = Param(init.uniform(shape, -bound, bound, dtype=dtype), kind="weight")
        self.bias = (
            Param(init.uniform(out_channels, -bound, bound, dtype=dtype), kind="bias") if bias else None
        )


class _Conv(_Filters):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
        padding_mode: PaddingMode = "zeros", *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"{name}: padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        self._build(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, False, dtype)
        self.padding, self.padding_mode = check_padding(name, padding, self.stride), padding_mode

    def forward(self, x: Operand) -> Node:
        padding = self.padding
        if self.padding_mode != "zeros":
            pairs = reversed(margins(padding, self.kernel_size, self.dilation))
            x, padding = ag.pad(x, [n for pair in pairs for n in pair], self.padding_mode), "valid"
        convolve = ag.conv1d if self._axes == 1 else ag.conv2d
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`Conv2d` over one axis: ([batch,] in_channels, length) gives ([batch,] out_channels, length')."""

    _axes = 1


class Conv2d(_Conv):
    """`y[o, i, j] = b[o] + sum(W[o, c, u, v] x[c, i stride + u dilation, j stride + v dilation])`, x padded.

    ([batch,] in_channels, h, w) gives ([batch,] out_channels, h', w'), with the sizes of `ag.conv2d`. `weight` is
    (out_channels, in_channels / groups, kh, kw). It and `bias` start uniform within 1 / sqrt(its fan-in).
    LeCun et al., "Gradient-based learning applied to document recognition", 1998.
    """

    _axes = 2


class _ConvTranspose(_Filters):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0,
        output_padding: Sizes = 0, groups: int = 1, bias: bool = True, dilation: Sizes = 1,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        self._build(in_channels, out_channels, kernel_size, stride, dilation, groups, bias, True, dtype)
        self.padding = per_axis(f"{name}: padding", padding, self._axes, 0)
        self.output_padding = per_axis(f"{name}: output_padding", output_padding, self._axes, 0)

    def forward(self, x: Node, output_size: tuple[int, ...] | None = None) -> Node:
        """`output_size` chooses the output padding. Only its last axes count, so it can be a whole shape."""
        extra = self.output_padding if output_size is None else self._padding_for(x, tuple(output_size))
        convolve = ag.conv_transpose1d if self._axes == 1 else ag.conv_transpose2d
        return convolve(
            x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _padding_for(self, x: Node, output_size: tuple[int, ...]) -> list[int]:
        sizes, wanted = x.shape[-self._axes :], output_size[-self._axes :]
        axes = zip(sizes, self.stride, self.padding, self.dilation, self.kernel_size, strict=False)
        least = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, s, p, d, k in axes]
        extra = [n - low for n, low in zip(wanted, least, strict=False)]
        if len(extra) != self._axes or not all(0 <= n < s for n, s in zip(extra, self.stride, strict=True)):
            most = [low + s - 1 for low, s in zip(least, self.stride, strict=False)]
            raise ValueError(
                f"{type(self).__name__}: an input of shape {x.shape} can give sizes from {least} to {most}, "
                f"not {output_size}"
            )
        return extra


class ConvTranspose1d(_ConvTranspose):
    """`ConvTranspose2d` over one axis: ([batch,] in_channels, length) gives ([batch,] out_channels, length')."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`, which enlarges: each input element adds a scaled filter to the output.

    ([batch,] in_channels, h, w) gives ([batch,] out_channels, h', w'), with the sizes of `ag.conv_transpose2d`.
    `weight` is (in_channels, out_channels / groups, kh, kw).
    Dumoulin and Visin, "A guide to convolution arithmetic for deep learning", 2016.
    """

    _axes = 2
