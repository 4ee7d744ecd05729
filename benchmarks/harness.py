"""How a workload is declared, timed and reported."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

DATA = Path(os.environ.get("THREADGRAD_DATA", Path(__file__).parents[2] / "shared" / "data"))


@dataclass
class Result:
    """One line of the report. `passed` is None for a figure that has no target."""

    name: str
    text: str
    passed: bool | None = None
    ratio: float | None = None


Workload = Callable[[], Iterator[Result]]
WORKLOADS: dict[str, Workload] = {}
BY_NAME_ONLY: set[Workload] = set()


def workload(function: Workload) -> Workload:
    """Registers a generator of results under its name, with dashes for underscores."""
    WORKLOADS[function.__name__.replace("_", "-")] = function
    return function


def workload_by_name(function: Workload) -> Workload:
    """Registers a workload that runs only when it is named."""
    BY_NAME_ONLY.add(function)
    return workload(function)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def seconds_per_call(function: Callable[[], object], at_least: float) -> float:
    calls, start = 0, time.perf_counter()
    while True:
        function()
        calls += 1
        elapsed = time.perf_counter() - start
        if elapsed >= at_least:
            return elapsed / calls


def judge(
    name: str, ratios: list[float], text: str, required: float | None = None, goal: float | None = None
) -> Result:
    """Reports the median and the range of the rounds' ratios, against the target."""
    ratio = statistics.median(ratios)
    text = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  {text}"
    if required is not None:
        text += f"  [required {required:g}x" + (f", goal {goal:g}x]" if goal else "]")
    return Result(name, text, None if required is None else ratio >= required, ratio)


def compare(
    name: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    *,
    peer: str,
    required: float | None = None,
    goal: float | None = None,
    rounds: int = 7,
    seconds: float = 0.25,
    note: Callable[[float], str] | None = None,
) -> Result:
    """Times both sides in turn, after a warm-up round, and reports the median of the ratios.

    A round calls one side for at least `seconds`. `note` turns our time into a remark.
    """
    for side in (ours, theirs):
        side()
        seconds_per_call(side, seconds)
    times = [(seconds_per_call(ours, seconds), seconds_per_call(theirs, seconds)) for _ in range(rounds)]
    ratios = [their / our for our, their in times]
    our, their = (statistics.median(side) for side in zip(*times, strict=True))
    result = judge(name, ratios, f"{duration(our)}; {peer} {duration(their)}", required, goal)
    if note is not None:
        result.text += f"  {note(our)}"
    return result


def limit(name: str, value: float, *, at_most: float, unit: str) -> Result:
    return Result(name, f"{value:,.5g} {unit}  [at most {at_most:,.5g}]", value <= at_most)
