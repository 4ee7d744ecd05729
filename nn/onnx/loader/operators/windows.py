"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import ag
from ag import Node
from nn.onnx.loader.operators.indexing import along
from nn.onnx.loader.operators.shapes import padded
from nn.onnx.loader.registry import Limit, operator, operators

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[int] | None

_THREE_AXES: dict[str, Limit] = {
    "three or more spatial axes": lambda given, ranks: max(rank or 0 for rank in ranks) > 4
}

operators(
    GlobalAveragePool=lambda x: x.mean(list(range(2, x.ndim)), True),
    GlobalMaxPool=lambda x: x.amax(list(range(2, x.ndim)), True),
)


class _Windows(NamedTuple):
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    edges: list[tuple[int, int]]  # The padding before and after each axis.

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def even_padding(self) -> list[int] | None:
        """The padding, if each axis has as much before it as after it."""
        return [before for before, _ in self.edges] if all(a == b >= 0 for a, b in self.edges) else None


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _windows(
    x: Node, kernel: Sequence[int], auto_pad: str, pads: Sizes, strides: Sizes, dilations: Sizes
) -> _Windows:
    count = len(kernel)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    edges = list(zip(pads[:count], pads[count:], strict=True))
    windows = _Windows(kernel, strides or [1] * count, dilations or [1] * count, edges)
    if not auto_pad.startswith("SAME"):
        return windows
    axes = zip(x.shape[2:], windows.spans, windows.strides, strict=True)
    # A convolution takes its padding as plain numbers.
    totals = [int(max(span - 1 - (n - 1) % stride, 0)) for n, span, stride in axes]
    return windows._replace(edges=[_halves(total, auto_pad) for total in totals])


@operator("Conv", without=_THREE_AXES)
def convolve(
    x: Node, w: Node, b: Node | None = None, *, auto_pad: AutoPad, group: int, kernel_shape: Sizes = None,
    pads: Sizes = None, strides: Sizes = None, dilations: Sizes = None,
) -> Node:  # fmt: skip
    windows = _windows(x, w.shape[2:], auto_pad, pads, strides, dilations)
    if (padding := windows.even_padding) is None:
        x = padded(x, windows.edges)
    function = ag.conv1d if w.ndim == 3 else ag.conv2d
    return function(x, w, b, windows.strides, padding or 0, windows.dilations, group)


@operator("ConvTranspose", without=_THREE_AXES)
def convolve_transposed(
    x: Node, w: Node, b: Node | None = None, *, auto_pad: AutoPad, group: int, kernel_shape: Sizes = None,
    pads: Sizes = None, strides: Sizes = None, dilations: Sizes = None, output_padding: Sizes = None,
    output_shape: Sizes = None,
) -> Node:  # fmt: skip
    windows = _windows(x, w.shape[2:], "NOTSET", pads, strides, dilations)
    extra, sizes = output_padding or [0] * (w.ndim - 2), x.shape[2:]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (
            output_shape[-len(sizes) :]
            if output_shape
            else [n * s for n, s in zip(sizes, windows.strides, strict=True)]
        )
        axes = zip(sizes, windows.strides, windows.spans, extra, wanted, strict=True)
        totals = [(n - 1) * stride + span + more - m for n, stride, span, more, m in axes]
        windows = windows._replace(edges=[_halves(n, auto_pad) if n >= 0 else (0, n) for n in totals])
    function = ag.conv_transpose1d if w.ndim == 3 else ag.conv_transpose2d
    if (padding := windows.even_padding) is not None:
        return function(x, w, b, windows.strides, padding, extra, group, windows.dilations)
    y = function(x, w, None, windows.strides, 0, extra, group, windows.dilations)
    y = padded(y, [(-before, -after) for before, after in windows.edges])
    return y if b is None else y + b.reshape(-1, *[1] * len(sizes))


def _is_ours(windows: _Windows) -> bool:
    """Whether the pooling operators of `ag` take these windows."""
    padding = windows.even_padding
    return (
        padding is not None
        and len(padding) < 3
        and all(2 * p <= k for p, k in zip(padding, windows.kernel, strict=True))
    )


def _taps(x: Node, windows: _Windows, k: int, ceil: int, edge: float, beyond: float) -> Node:
    """The elements of any windows along spatial axis k, on a new first axis.

    The padding holds `edge`, and a last window that reaches past the padding finds `beyond`.
    """
    kernel, stride, dilation = windows.kernel[k], windows.strides[k], windows.dilations[k]
    span, (before, after) = windows.spans[k], windows.edges[k]
    n, later = x.shape[2 + k], [(0, 0)] * (x.ndim - 3 - k)
    count = (n + before + after - span + (stride - 1) * ceil) // stride + 1
    count -= ceil and (count - 1) * stride >= n + before
    reach = (count - 1) * stride + 1
    x = padded(x, [(before, after), *later], edge)
    x = padded(x, [(0, reach + span - 1 - x.shape[2 + k]), *later], beyond)
    return ag.stack(
        [along(x, 2 + k, slice(j * dilation, j * dilation + reach, stride)) for j in range(kernel)]
    )


@operator("MaxPool")
def max_pool(
    x: Node, *, auto_pad: AutoPad, kernel_shape: Sequence[int], ceil_mode: Literal[0, 1], storage_order: int,
    pads: Sizes = None, strides: Sizes = None, dilations: Sizes = None,
) -> Node:  # fmt: skip
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    if not _is_ours(windows):
        for k in range(len(kernel_shape)):
            x = _taps(x, windows, k, ceil_mode, -math.inf, -math.inf).amax(0)
        return x
    function: Any = ag.max_pool1d if len(kernel_shape) == 1 else ag.max_pool2d
    return function(x, kernel_shape, windows.strides, windows.even_padding, windows.dilations, ceil_mode)


# ONNX's own cases and ONNX Runtime divide the last window by different counts then.
_DISPUTED: dict[str, Limit] = {
    "dilations, ceil_mode and count_include_pad at once": lambda given, ranks: (
        max(given.get("dilations") or [1]) > 1 and given["ceil_mode"] and given["count_include_pad"]
    )
}


@operator("AveragePool", without=_DISPUTED)
def average_pool(
    x: Node, *, auto_pad: AutoPad, kernel_shape: Sequence[int], ceil_mode: Literal[0, 1], count_include_pad: int,
    pads: Sizes = None, strides: Sizes = None, dilations: Sizes = None,
) -> Node:  # fmt: skip
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    if not _is_ours(windows) or max(windows.dilations) > 1:
        for k in range(len(kernel_shape)):
            ones = x.new_ones([n if axis == 2 + k else 1 for axis, n in enumerate(x.shape)])
            counts = _taps(ones, windows, k, ceil_mode, count_include_pad, 0).sum(0)
            x = _taps(x, windows, k, ceil_mode, 0, 0).sum(0) / counts
        return x
    function: Any = ag.avg_pool1d if len(kernel_shape) == 1 else ag.avg_pool2d
    return function(x, kernel_shape, windows.strides, windows.even_padding, ceil_mode, count_include_pad)
