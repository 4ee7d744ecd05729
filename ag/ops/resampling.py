"""Operators that change the resolution of signals and images. Interpolation works on one axis after another."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.ops.shapes import integers
from ag.ops.sparse_products import Entries, multiply_along
from ag.ops.windows import Sizes, per_axis
from ag.runtime.spec import FLOAT32, INT64, spec

Mode = Literal["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"]
Factors = float | Sequence[float]

_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # The other modes take any of the three.
_SHORT = 2048  # Up to these sizes, weights are kept for the next call.


def cubic_filter(distance: np.ndarray, a: float) -> np.ndarray:
    """The cubic convolution kernel (Keys, 1981), whose slope at 1 is `a`."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _nearest(n: int, m: int, step: float, exact: bool, real: Any) -> np.ndarray:
    # PyTorch rounds the position to float32, which decides the element where it is close to a whole number.
    positions = ((np.arange(m, dtype=real) + real(exact / 2)) * real(step)).astype(FLOAT32)
    return np.minimum(positions.astype(INT64), n - 1)


def _weights(n: int, m: int, step: float, mode: str, align_corners: bool, antialias: bool) -> Entries:
    """The matrix that makes m elements of n. `step` is the distance between two of the m, in units of the n."""
    targets, cubic = np.arange(m)[:, None], mode == "bicubic"
    weights: np.ndarray
    if mode == "area":
        first, stop = targets * n // m, -(-(targets + 1) * n // m)
        sources = first + np.arange((stop - first).max())
        weights = (sources < stop) / (stop - first)
    else:
        centres: np.ndarray = (
            targets * step if align_corners and not antialias else (targets + 0.5) * step - 0.5
        )
        stretch = max(step, 1) if antialias else 1
        reach = math.ceil((1 + cubic) * stretch)
        sources = np.floor(centres).astype(INT64) + np.arange(1 - reach, reach + 1)
        distances = np.abs(sources - centres) / stretch
        weights = (
            cubic_filter(distances, -0.5 if antialias else -0.75) if cubic else np.maximum(1 - distances, 0)
        )
        if antialias:  # The filter is cut off at the border, where otherwise the last element repeats.
            weights *= (sources >= 0) & (sources < n)
            weights /= weights.sum(1, keepdims=True)
    # Consecutive entries go to different rows, so that no addition waits for the one before it.
    taps, rows = np.nonzero(weights.T)
    return Entries(rows, sources[rows, taps].clip(0, n - 1), weights[rows, taps], (m, n))


_short_weights = functools.lru_cache(64)(_weights)


def _output_sizes(
    old: tuple[int, ...], size: Sizes | None, scale_factor: Factors | None
) -> tuple[tuple[int, ...], list[float]]:
    """With the factor for each axis, if any were given."""
    if size is not None and scale_factor is None:
        return per_axis("interpolate: size", size, len(old)), []
    if size is not None or scale_factor is None:
        raise ValueError("interpolate: give either size or scale_factor")
    factors = [*map(float, scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(old))]
    if len(factors) != len(old) or not all(1 <= n * k < 2**31 for n, k in zip(old, factors, strict=True)):
        raise ValueError(
            f"interpolate: scale_factor must be one number or one for each of the sizes {old}, and leave each "
            f"from 1 to 2**31; got {scale_factor}"
        )
    return tuple(math.floor(n * k) for n, k in zip(old, factors, strict=True)), factors


def interpolate(
    x: Operand, size: Sizes | None = None, scale_factor: Factors | None = None, mode: Mode = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Node:  # fmt: skip
    """Resamples the one to three last axes of (batch, channels, ...) to `size`, or by `scale_factor`.

    Args:
        mode: "nearest", "nearest-exact" or "area"; or "linear" for one axis, "bilinear" or "bicubic" for two, and
            "trilinear" for three.
        align_corners: For the last four modes: the centres of the corner elements stay, and not their outer edges.
        recompute_scale_factor: Uses the ratio of the sizes, after rounding, in place of `scale_factor`.
        antialias: For "bilinear" and "bicubic": widens the filter when shrinking, as Pillow does.
    """
    (x,) = as_nodes("interpolate", x)
    old = x.shape[2:]
    if mode not in (*_AXES, "nearest", "nearest-exact", "area"):
        raise ValueError(
            f"interpolate: mode must be nearest, nearest-exact, area, {', '.join(_AXES)}; got {mode!r}"
        )
    if len(old) not in ([_AXES[mode]] if mode in _AXES else [1, 2, 3]) or 0 in old:
        raise ValueError(
            f"interpolate: mode {mode!r} takes (batch, channels) and {_AXES.get(mode, '1 to 3')} more axes, none of "
            f"them empty; got shape {x.shape}"
        )
    if (align_corners is not None and mode not in _AXES) or (antialias and _AXES.get(mode) != 2):
        raise ValueError(
            f"interpolate: mode {mode!r} takes no {'antialias' if antialias else 'align_corners'}"
        )
    new, factors = _output_sizes(old, size, scale_factor)
    spec(x.shape[:2] + new, x.dtype)  # A result that is too large is refused before its weights are made.
    real = np.float64 if x.dtype == np.float64 else np.float32
    # The last axis costs the most for each element, so it is resampled while there are the fewest.
    for k in sorted(range(len(old)), reverse=new[-1] > old[-1]):
        n, m = old[k], new[k]
        step = 1 / factors[k] if factors and not recompute_scale_factor else n / m
        if align_corners:
            step = (n - 1) / (m - 1) if m > 1 else 0
        # As in PyTorch, a factor that leaves the size as it is still moves the elements in some modes.
        if n == m and (step == 1 or antialias or "linear" in mode or mode == "area"):
            continue
        if mode.startswith("nearest"):
            sources = _nearest(n, m, step, mode != "nearest", real)
            if np.array_equal(sources, np.arange(n).repeat(m // n)):
                x = x.repeat_interleave(m // n, 2 + k)
            else:
                x = x.index_select(2 + k, sources)
        else:
            weights = _short_weights if n + m <= _SHORT else _weights
            x = multiply_along(weights(n, m, step, mode, bool(align_corners), bool(antialias)), x, 2 + k)
    return x


def pixel_shuffle(x: Operand, upscale_factor: int) -> Node:
    """Rearranges (..., channels * r * r, h, w) into (..., channels, h * r, w * r). (Shi et al., 2016)"""
    (x,), (r,) = as_nodes("pixel_shuffle", x), integers("pixel_shuffle", [upscale_factor])
    if r < 1 or x.ndim < 3 or x.shape[-3] % (r * r):
        raise ValueError(
            f"pixel_shuffle: expected a factor r from 1, and shape (..., channels * r * r, h, w); got {r} and {x.shape}"
        )
    *batch, channels, h, w = x.shape
    blocks = x.reshape(math.prod(batch) * channels // (r * r), r, r, h, w)
    return blocks.permute(0, 3, 1, 4, 2).reshape(*batch, channels // (r * r), h * r, w * r)
