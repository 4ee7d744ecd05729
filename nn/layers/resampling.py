"""Layers that change the resolution of signals and images."""

import ag
from ag import Node, Operand
from ag.backend import Factors, Mode, Sizes
from nn.core.module import Module


class Upsample(Module):
    """`ag.interpolate` as a module: resamples (batch, channels, ...) to `size`, or by `scale_factor`."""

    def __init__(
        self, size: Sizes | None = None, scale_factor: Factors | None = None, mode: Mode = "nearest",
        align_corners: bool | None = None, recompute_scale_factor: bool | None = None,
    ) -> None:  # fmt: skip
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Operand) -> Node:
        return ag.interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class PixelShuffle(Module):
    """Rearranges (..., channels * r * r, h, w) into (..., channels, h * r, w * r), where r is `upscale_factor`.

    Shi et al., "Real-time single image and video super-resolution using an efficient sub-pixel convolutional neural
    network", 2016.
    """

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: Operand) -> Node:
        return ag.pixel_shuffle(x, self.upscale_factor)
