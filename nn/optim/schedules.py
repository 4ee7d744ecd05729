"""Schedules. A schedule is any function from the number of steps taken so far, 0 at first, to a setting's value."""

import math
from collections.abc import Callable
from dataclasses import dataclass

__all__ = ["by_epoch", "cosine", "exponential", "hyperbolic", "linear", "step", "switch", "warm_up"]

Schedule = Callable[[int], float]
Setting = float | Schedule


@dataclass(frozen=True)
class ByEpoch:
    schedule: Schedule

    def __call__(self, epoch: int) -> float:
        return self.schedule(epoch)


def by_epoch(schedule: Schedule) -> Schedule:
    """Makes a schedule count `optimizer.epoch`, which a Trainer sets, instead of steps. Wrap the whole schedule."""
    return ByEpoch(schedule)


def _as_schedule(setting: Setting) -> Schedule:
    if isinstance(setting, ByEpoch):
        raise TypeError("by_epoch must wrap the whole schedule, not a part of it")
    return setting if callable(setting) else lambda t: setting


def _check_length(name: str, length: int) -> None:
    if not length >= 1:
        raise ValueError(f"{name} must be at least 1, got {length}")


def step(start: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`start * gamma ** (t // step_size)`."""
    _check_length("step_size", step_size)
    return lambda t: start * gamma ** (t // step_size)


def exponential(start: float, gamma: float, end: float = 0.0) -> Schedule:
    """`start * gamma ** t`, but not below `end`."""
    return lambda t: max(start * gamma**t, end)


def hyperbolic(start: float, rate: float, end: float = 0.0) -> Schedule:
    """`start / (1 + rate * t)`, but not below `end`."""
    return lambda t: max(start / (1 + rate * t), end)


def cosine(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end`, where it stays (Loshchilov and Hutter, 2017)."""
    _check_length("steps", steps)
    return lambda t: end + (start - end) * (1 + math.cos(math.pi * min(t / steps, 1))) / 2


def linear(start: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `start` to `end`, where it stays: a decay, or a ramp for momentum."""
    _check_length("steps", steps)
    return lambda t: end if t >= steps else start + (end - start) * t / steps


def switch(first: Setting, steps: int, then: Setting) -> Schedule:
    """`first` for some steps, such as a rate for pre-training, and after them `then`, which counts from 0."""
    before, after = _as_schedule(first), _as_schedule(then)
    return lambda t: before(t) if t < steps else after(t - steps)


def warm_up(steps: int, then: Setting) -> Schedule:
    """Rises in a line to the first value of `then`, and follows it from there."""
    _check_length("steps", steps)
    peak = _as_schedule(then)(0)
    return switch(lambda t: peak * (t + 1) / steps, steps, then)
