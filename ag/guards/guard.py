"""Decides when a recording of a function may be replayed, and until then has the function recorded at each call.

A recording is trusted only if it was made within one snapshot: all that it read was the same before it and after it.
That rules out code that changes what it reads, such as a counter. The first recordings in a snapshot must also be
equal, which catches what no snapshot sees. The function runs once for each call throughout, as it would eagerly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ag.core import callers
from ag.guards.checks import Unguardable
from ag.guards.observer import Observation, Unobserved
from ag.guards.snapshot import Snapshot
from ag.native import reads

_LONGEST_PAUSE = 256  # In calls.
_MOST_ROOTS = 64  # Static arguments stay in a snapshot, and there is no end to them.
_MOST_WASTED = 100

T = TypeVar("T")


def _never() -> bool:
    return False


# Each call reads it, and slots are quicker than a tuple.
@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Validity:
    """For how long one recording serves."""

    holds: Callable[[], bool] = _never
    within: Snapshot | None = None  # The snapshot within which it was made.


class Guard:
    """Serves all the recordings of one function. Threads may share it: a race costs only a further recording."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._snapshot: Snapshot | None = None
        self._confirmed: Snapshot | None = None  # The last snapshot within which two recordings were equal.
        # Observing costs more than recording, so it pauses for longer each time that it has led to nothing.
        self._pause = self._next_pause = 0.0
        self._reason, self._wasted = "", 0

    def pauses(self) -> bool:
        """Whether this call is one of those that go unobserved."""
        if self._pause <= 0:
            return False
        self._pause -= 1
        return True

    def record(
        self, trace: Callable[[], T], roots: Iterable[Any], insists: bool = False
    ) -> tuple[T, Snapshot | None]:
        """Calls `trace`, which runs the function. Gives its result, and the snapshot within which it ran, if any.

        A caller that `insists` gets a snapshot even if values change between calls, so long as none does in this one.
        """
        if reads.state.listener is not None:  # What it reads belongs to the recording of its caller.
            return trace(), None
        if not (insists and self._pause < math.inf) and self.pauses():
            with reads.listening(Unobserved()):
                return trace(), None
        before = self._snapshot
        if before and not before.holds():
            if before is not self._confirmed:
                self._give_up(f"`{before.what_changed()}` keeps changing")
            before = self._snapshot = self._snapshot_of(before.observation) if insists else None
        observation = Observation()
        observation.add_roots(*roots)
        with observation.watching():
            result = trace()
        if not observation.is_complete:
            return result, None
        if before and not before.holds():
            self._give_up(f"it changes `{before.what_changed()}`, which it also reads")
        elif before and before.observation.covers(observation):
            return result, before
        elif before and len(before.observation.roots) < _MOST_ROOTS:
            observation.include(before.observation)
        self._snapshot = self._snapshot_of(observation) or self._snapshot
        return result, None

    def _snapshot_of(self, observation: Observation) -> Snapshot | None:
        try:
            return Snapshot(observation)
        except Unguardable as error:
            self._give_up(str(error))
            return None

    def judge(self, within: Snapshot | None, earlier: Validity | None, is_equal: bool) -> Validity:
        """For a new recording. `earlier` is of the last one for the same arguments, to which it may be equal."""
        if within is None:
            return Validity()
        if earlier and earlier.within is within and not is_equal:
            self._pause, self._reason = math.inf, "it gives different recordings for no visible reason"
            return Validity()
        if is_equal:
            self._confirmed, self._next_pause = within, 0
        if within is not self._confirmed:
            return Validity(within=within)
        self._wasted = 0
        return Validity(within.holds, within)

    def count_call(self, is_wasted: bool) -> None:
        """For a call that had to record. That is wasted unless it only brought new constants."""
        self._wasted = self._wasted + 1 if is_wasted else 0
        if self._wasted == _MOST_WASTED and self._reason:
            callers.warn(
                f"{self._name}: the function is recorded again at every call, which is slow, because {self._reason}. "
                "Pass what it needs of that as an argument"
            )

    def _give_up(self, reason: str) -> None:
        self._reason = reason
        self._pause = max(self._pause, self._next_pause)
        self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
