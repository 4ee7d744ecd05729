"""A line search for the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright, 2006.

Its safeguards and constants are those of PyTorch and minFunc, so that it tries the same points.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DECREASE, _CURVATURE = 1e-4, 0.9


class Point(NamedTuple):
    """A step's length, and what was found there. `slope` is along the line. A loss that is not finite is +inf."""

    length: float
    loss: float
    slope: float
    gradient: np.ndarray


def _cubic_minimum(a: Point, b: Point, lowest: float, highest: float) -> float:
    """Within bounds, of the cubic that has both points' losses and slopes. Their middle if there is none."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    try:
        mixed = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        root = math.sqrt(mixed * mixed - a.slope * b.slope)
        best = b.length - (b.length - a.length) * ((b.slope + root - mixed) / (b.slope - a.slope + 2 * root))
    except (ValueError, ZeroDivisionError):
        best = math.nan
    return (lowest + highest) / 2 if math.isnan(best) else min(max(best, lowest), highest)


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, length: float, retries: int, resolution: float
) -> Point:
    """Tries `length`, and up to `retries` others. It stops at an interval that is narrower than `resolution`."""

    def is_too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.length * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Longer and longer steps, until a good one lies between the last two.
    before, point = start, evaluate(length)
    for tried in range(retries):
        if is_too_high(point) or (tried > 1 and point.loss >= before.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        bounds = point.length + 0.01 * (point.length - before.length), 10 * point.length
        before, point = point, evaluate(_cubic_minimum(before, point, *bounds))
    else:
        return start if start.loss <= point.loss else point

    low, high = (before, point) if before.loss <= point.loss else (point, before)
    was_near_an_end = False
    for _ in range(tried, retries):
        left, right = sorted((low.length, high.length))
        if right - left < resolution:
            break
        length, margin = _cubic_minimum(low, high, left, right), 0.1 * (right - left)
        is_near_an_end = min(right - length, length - left) < margin
        if is_near_an_end and (was_near_an_end or not left < length < right):  # It would shrink too slowly.
            length, is_near_an_end = min(max(length, left + margin), right - margin), False
        point, was_near_an_end = evaluate(length), is_near_an_end
        if is_too_high(point) or point.loss >= low.loss:
            low, high = (low, point) if low.loss <= point.loss else (point, low)
        elif is_flat(point):
            return point
        else:
            low, high = point, low if point.slope * (high.length - low.length) >= 0 else high
    return low
