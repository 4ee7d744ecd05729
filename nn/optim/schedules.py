"""Schedules. A schedule is any function from the number of steps taken so far, 0 at first, to a setting's value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ag.backend import exports

__all__ = ["by_epoch", "cosine", "exponential", "hyperbolic", "linear", "step", "switch", "warm_up"]
exports.offer(__name__)

Schedule = Callable[[int], float]
Setting = float | Schedule


class _Formula:
    """A schedule that, unlike a bare lambda, can be pickled and printed: as the call that made it."""

    def __init__(self, maker: Callable[..., Schedule], arguments: tuple[Any, ...], formula: Schedule) -> None:
        self._maker, self._arguments, self._formula = maker, arguments, formula

    def __call__(self, t: int) -> float:
        return self._formula(t)

    def __reduce__(self) -> Any:
        return self._maker, self._arguments

    def __repr__(self) -> str:
        return f"{self._maker.__name__}({', '.join(map(repr, self._arguments))})"


@dataclass(frozen=True)
class _ByEpoch:
    schedule: Schedule

    def __call__(self, epoch: int) -> float:
        return self.schedule(epoch)

    def __repr__(self) -> str:
        return f"by_epoch({self.schedule!r})"


def value_of(setting: Any, steps: int, epoch: int) -> Any:
    """What a number or a schedule comes to now."""
    return setting(epoch if type(setting) is _ByEpoch else steps) if callable(setting) else setting


def by_epoch(schedule: Schedule) -> Schedule:
    """Makes a schedule count `optimizer.epoch`, which a Trainer sets, instead of steps. Wrap the whole schedule."""
    return _ByEpoch(_as_schedule(schedule))


def _as_schedule(setting: Setting) -> Schedule:
    if isinstance(setting, _ByEpoch):
        raise TypeError("by_epoch must wrap the whole schedule, not a part of it")
    return setting if callable(setting) else lambda t: setting


def _check_length(name: str, length: int) -> None:
    if not length >= 1:
        raise ValueError(f"{name} must be at least 1, got {length}")


def step(start: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`start * gamma ** (t // step_size)`."""
    _check_length("step_size", step_size)
    return _Formula(step, (start, step_size, gamma), lambda t: start * gamma ** (t // step_size))


def exponential(start: float, gamma: float, end: float = 0.0) -> Schedule:
    """`start * gamma ** t`, but not below `end`."""
    return _Formula(exponential, (start, gamma, end), lambda t: max(start * gamma**t, end))


def hyperbolic(start: float, rate: float, end: float = 0.0) -> Schedule:
    """`start / (1 + rate * t)`, but not below `end`."""
    return _Formula(hyperbolic, (start, rate, end), lambda t: max(start / (1 + rate * t), end))


def cosine(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end`, where it stays (Loshchilov and Hutter, 2017)."""
    _check_length("steps", steps)

    def formula(t: int) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * min(t / steps, 1))) / 2

    return _Formula(cosine, (start, steps, end), formula)


def linear(start: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `start` to `end`, where it stays: a decay, or a ramp for momentum."""
    _check_length("steps", steps)
    return _Formula(
        linear, (start, steps, end), lambda t: end if t >= steps else start + (end - start) * t / steps
    )


def switch(first: Setting, steps: int, then: Setting) -> Schedule:
    """`first` for some steps, such as a rate for pre-training, and after them `then`, which counts from 0."""
    before, after = _as_schedule(first), _as_schedule(then)
    return _Formula(switch, (first, steps, then), lambda t: before(t) if t < steps else after(t - steps))


def warm_up(steps: int, then: Setting) -> Schedule:
    """Rises in a line to the first value of `then`, and follows it from there."""
    _check_length("steps", steps)
    peak = _as_schedule(then)(0)
    return _Formula(warm_up, (steps, then), switch(lambda t: peak * (t + 1) / steps, steps, then))
