"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from ag.backend import Spec, margins
from nn.onnx.exporter.builder import Tensor, op, steps
from nn.onnx.exporter.registry import rule

Sizes = tuple[int, ...]


def _batched(kind: str, x: Tensor, ndim: int, count: int, *others: Any, **attributes: Any) -> Tensor:
    """ONNX needs the axis of the batch, which we do not. There are `count` spatial axes."""
    if ndim == count + 2:
        return op.add(kind, x, *others, **attributes)
    return op.Squeeze(op.add(kind, x.unsqueeze(0), *others, **attributes), [0])


@rule("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    *, stride: Sizes, padding: Any, extra: Sizes | None, dilation: Sizes, groups: int,
) -> Tensor:  # fmt: skip
    pads = [edge[side] for side in (0, 1) for edge in margins(padding, weight.shape[2:], dilation)]
    attributes = {
        "strides": stride,
        "pads": pads,
        "dilations": dilation,
        "group": groups,
        "output_padding": extra,
    }
    return _batched(
        "Conv" if extra is None else "ConvTranspose", x, x.ndim, len(stride), weight, bias, **attributes
    )


def _padded(
    x: Tensor, out: Spec, spans: Sequence[int], stride: Sizes, padding: Sizes, value: float
) -> Tensor:
    """Pads as far as the last window reaches. That avoids `ceil_mode`, on which runtimes differ."""
    axes = list(range(-len(spans), 0))
    reaches = [(out.shape[k] - 1) * stride[k] + spans[k] - x.shape[k] - padding[k] for k in axes]
    return op.Pad(x, op.Max(op.tensor([*padding, *reaches]), 0), value, axes)


@rule("max_pool1d", "max_pool2d")
def max_pool(
    x: Tensor, *, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool, out: Spec
) -> Tensor:
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    y, pads = (_padded(x, out, spans, stride, padding, -math.inf), None) if ceil else (x, [*padding] * 2)
    return _batched(
        "MaxPool", y, x.ndim, len(kernel), kernel_shape=kernel, strides=stride, dilations=dilation, pads=pads
    )


@rule("avg_pool1d", "avg_pool2d")
def average_pool(
    x: Tensor, *, kernel: Sizes, stride: Sizes, padding: Sizes, ceil: bool, count_padding: bool, divisor: int | None,
    out: Spec,
) -> Tensor:  # fmt: skip
    count, windows = len(kernel), {"kernel_shape": kernel, "strides": stride}
    if not ceil and not divisor:
        return _batched(
            "AveragePool", x, x.ndim, count, pads=[*padding] * 2, count_include_pad=count_padding, **windows
        )
    y = _batched("AveragePool", _padded(x, out, kernel, stride, padding, 0), x.ndim, count, **windows)
    if divisor:
        return y * (math.prod(kernel) / divisor)
    for axis, k, s, p in zip(range(-count, 0), kernel, stride, padding, strict=True):
        starts, counted = steps(out.shape[axis]) * s - p, p * count_padding
        sizes = op.Min(starts + k, x.shape[axis] + counted) - op.Max(starts, -counted)
        y = y * (k / sizes.to(x.dtype)).unsqueeze(*range(1, -axis))
    return y


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def adaptive_pool(x: Tensor, *, output: Sequence[int | None]) -> Tensor:
    if set(output) == {1}:
        return op.ReduceMean(x, list(range(-len(output), 0)))
    y = x
    for axis, m in enumerate(output, -len(output)):
        if m is not None:
            n, later = x.shape[axis], range(2, 1 - axis)
            starts, stops = steps(m) * n / m, ((steps(m) + 1) * n + (m - 1)) / m
            places = starts + steps(op.ReduceMax(stops - starts, keepdims=0)).unsqueeze(1)  # (taps, windows)
            taps = op.Where(
                (places < stops).unsqueeze(*later), op.Gather(y, op.Min(places, n - 1), axis=axis), 0
            )
            y = taps.sum(axis - 1) / (stops - starts).to(x.dtype).unsqueeze(*range(1, -axis))
    return y
