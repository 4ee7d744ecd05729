"""Constraints that an optimizer restores after each update, before any other thread can see the value.

A row is one index of the first axis: an embedding, or the weights of one output. A vector is one row.
"""

import math
from dataclasses import dataclass

from nn.optim import rule_kernel as rule


class Constraint:
    @property
    def _settings(self) -> tuple[float, float, float]:
        raise NotImplementedError


@dataclass(frozen=True)
class Clamp(Constraint):
    """Keeps every value from `min` to `max`."""

    min: float = -math.inf
    max: float = math.inf

    def __post_init__(self) -> None:
        if not self.min <= self.max:
            raise ValueError(f"Clamp needs min <= max, got {self.min} and {self.max}")

    @property
    def _settings(self) -> tuple[float, float, float]:
        return rule.CLAMP, self.min, self.max


@dataclass(frozen=True)
class MaxNorm(Constraint):
    """Scales down each updated row whose Euclidean norm is above `max_norm`."""

    max_norm: float

    def __post_init__(self) -> None:
        if not self.max_norm > 0:
            raise ValueError(f"max_norm must be above 0, got {self.max_norm}")

    @property
    def _settings(self) -> tuple[float, float, float]:
        return rule.MAX_NORM, 0, self.max_norm


@dataclass(frozen=True)
class UnitNorm(Constraint):
    """Scales each updated row to a Euclidean norm of 1. A row of zeros stays."""

    @property
    def _settings(self) -> tuple[float, float, float]:
        return rule.UNIT_NORM, 0, 1
