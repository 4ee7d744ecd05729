"""Learns which axes of a function's arguments vary, and decides when a symbolic recording is worth its cost."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

Sizes = tuple[int, ...]  # The axes of all the arrays of one call, one after another.

_FIRST_SHAPES = 3  # Two are common and cheap to record singly: a batch, and a shorter last one.
_MOST_STRIKES = 2
# A symbolic recording costs a few plain ones, and may serve no other call. Credit keeps that waste small.
_MOST_CREDIT = 24.0


class Pattern(NamedTuple):
    """Which axes a symbolic recording takes for symbols."""

    axes: tuple[int, ...]  # For each symbol, the first axis that has it.
    constants: Sizes
    # For each axis, its place among the symbols and then the constants.
    places: tuple[int, ...]

    def symbols_of(self, sizes: Sizes) -> list[int] | None:
        """None if the sizes do not have this pattern."""
        symbols = [sizes[axis] for axis in self.axes]
        return symbols if self.sizes_of(symbols) == sizes else None

    def sizes_of(self, symbols: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map([*symbols, *self.constants].__getitem__, self.places))


class Family:
    """The calls of a function that differ only in their sizes. Threads may share it: a race costs only a recording."""

    def __init__(self, first: Sizes) -> None:
        self._first, self._met = first, {first}
        self._varies = [False] * len(first)
        self._groups: list[Any] = [0] * len(first)  # Axes are in one group if they were equal in every call.
        self._strikes = Counter[int]()  # For each axis, how many symbolic recordings have fixed it.
        self._credit = _MOST_CREDIT
        self.fixing_line = ""  # The last line that needed a size as a plain number.
        self.recorded_singly = 0

    def meet(self, sizes: Sizes) -> None:
        """For a shape that has to be recorded."""
        if len(self._met) < _FIRST_SHAPES:
            self._met.add(sizes)
        self._varies = [known or a != b for known, a, b in zip(self._varies, self._first, sizes, strict=True)]
        numbers: dict[tuple[int, int], int] = {}
        self._groups = [
            numbers.setdefault(key, len(numbers)) for key in zip(self._groups, sizes, strict=True)
        ]

    def pattern(self, sizes: Sizes) -> Pattern | None:
        """For a symbolic recording of a call that it has met, or None if that is not worth it."""
        if len(self._met) < _FIRST_SHAPES or self._credit < 1:
            return None
        keys = list(zip(self._groups, sizes, strict=True))
        fixed = {keys[axis] for axis, strikes in list(self._strikes.items()) if strikes >= _MOST_STRIKES}
        first: dict[Any, int] = {}
        for axis, (key, varies) in enumerate(zip(keys, self._varies, strict=True)):
            if varies and key not in fixed:
                first.setdefault(key, axis)
        if not first:
            return None
        numbers = {key: k for k, key in enumerate(first)}
        places = [numbers.get(key, len(first) + axis) for axis, key in enumerate(keys)]
        return Pattern(tuple(first.values()), sizes, tuple(places))

    def earn(self, credit: float) -> None:
        self._credit = min(self._credit + credit, _MOST_CREDIT)

    def spend(self, credit: float) -> None:
        self._credit -= credit

    def strike(self, axes: Sequence[int]) -> None:
        self._strikes.update(axes)
