"""Pooling. Inputs are ([batch,] channels, length) or ([batch,] channels, h, w)."""

import ag
from ag import Node, Operand
from ag.backend import OutputSizes, Sizes
from nn.core.module import Module


class _MaxPool(Module):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
        *, ceil_mode: bool = False,
    ) -> None:  # fmt: skip
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode


class MaxPool1d(_MaxPool):
    """The largest element of each window: (N, C, L) gives (N, C, L'). See `ag.max_pool2d`."""

    def forward(self, x: Operand) -> Node:
        return ag.max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class MaxPool2d(_MaxPool):
    """The largest element of each window: (N, C, H, W) gives (N, C, H', W'). See `ag.max_pool2d`."""

    def forward(self, x: Operand) -> Node:
        return ag.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class _AvgPool(Module):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:  # fmt: skip
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad


class AvgPool1d(_AvgPool):
    """The mean of each window: (N, C, L) gives (N, C, L'). See `ag.avg_pool2d`."""

    def forward(self, x: Operand) -> Node:
        return ag.avg_pool1d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class AvgPool2d(_AvgPool):
    """The mean of each window: (N, C, H, W) gives (N, C, H', W'). See `ag.avg_pool2d`."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        self.divisor_override = divisor_override

    def forward(self, x: Operand) -> Node:
        modes = self.ceil_mode, self.count_include_pad, self.divisor_override
        return ag.avg_pool2d(x, self.kernel_size, self.stride, self.padding, *modes)


class AdaptiveAvgPool1d(Module):
    """Means that bring (N, C, L) to (N, C, output_size), whatever L is."""

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = output_size

    def forward(self, x: Operand) -> Node:
        return ag.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(Module):
    """Means that bring (N, C, H, W) to (N, C, *output_size), whatever H and W are. None keeps a size."""

    def __init__(self, output_size: OutputSizes) -> None:
        self.output_size = output_size

    def forward(self, x: Operand) -> Node:
        return ag.adaptive_avg_pool2d(x, self.output_size)
