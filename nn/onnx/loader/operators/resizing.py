"""Resize. Along each axis, an element of the result is a weighted sum of a few of the input."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ag import Node
from ag.backend import cubic_filter
from nn.onnx.loader.registry import Known, operator

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _centres(n: int, m: int, scale: float, coordinates: str) -> np.ndarray:
    """Where each of the m elements lies among the n."""
    targets = np.arange(m)
    if coordinates == "asymmetric":
        return targets / scale
    if m == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
        return np.zeros(1)
    if coordinates == "align_corners":
        return targets * (n - 1) / (m - 1)
    shift = (n - m / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (targets + 0.5) / scale - 0.5 + shift


def _blend(
    x: Node, axis: int, centres: np.ndarray, slope: float | None, stretch: float, exclude_outside: int
) -> Node:
    """With a `slope` the filter is cubic, and otherwise linear."""
    n, reach = int(x.shape[axis]), math.ceil((1 if slope is None else 2) * stretch)
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(sources - centres) / stretch
    weights = np.maximum(1 - distances, 0) if slope is None else cubic_filter(distances, slope)
    if exclude_outside:
        weights *= (sources >= 0) & (sources < n)
    weights = (weights / weights.sum(0)).astype(x.dtype).reshape(*sources.shape, *[1] * (x.ndim - 1 - axis))
    terms = [
        x.index_select(axis, taps.clip(0, n - 1)) * shares
        for taps, shares in zip(sources, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _targets(old: list[int], scales: Known, sizes: Known, policy: str) -> list[tuple[int, float]]:
    """The new size and the scale of each axis."""
    if not sizes:
        return [(n if k == 1 else math.floor(np.float32(n * k)), k) for n, k in zip(old, scales, strict=True)]
    scales = [1.0 if m == n else m / n for n, m in zip(old, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, scales, strict=True))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(math.floor(n * scale + 0.5), scale) for n in old]


@operator("Resize")
def resize(
    x: Node, roi: Known = None, scales: Known = None, sizes: Known = None,
    *, mode: Literal["nearest", "linear", "cubic"], coordinate_transformation_mode: Coordinates,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float, exclude_outside: int, antialias: int = 0, axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Node:  # fmt: skip
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    for axis, (m, scale) in zip(axes, targets, strict=True):
        if scale == 1:
            continue
        n = int(x.shape[axis])
        centres = _centres(n, int(m), float(scale), coordinate_transformation_mode)
        if mode == "nearest":
            # Rounding to float32, as runtimes compute, makes a centre exact that should be whole or half.
            sources = _ROUNDINGS[nearest_mode](centres.astype(np.float32))
            x = x.index_select(axis, sources.clip(0, n - 1).astype(np.int64))
        else:
            slope, stretch = (
                cubic_coeff_a if mode == "cubic" else None,
                max(1 / float(scale), 1) if antialias else 1,
            )
            x = _blend(x, axis, centres, slope, stretch, exclude_outside)
    return x
