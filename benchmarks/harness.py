"""How a workload is declared, timed and reported."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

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
ON_TWO_CORES: set[Workload] = set()


def workload(function: Workload) -> Workload:
    """Registers a generator of results under its name, with dashes for underscores."""
    WORKLOADS[function.__name__.replace("_", "-")] = function
    return function


def workload_by_name(function: Workload) -> Workload:
    """Registers a workload that runs only when it is named."""
    BY_NAME_ONLY.add(function)
    return workload(function)


def on_one_and_two_cores(function: Callable[[int], Iterator[Result]]) -> None:
    """Registers `function(1)`, and `function(2)` as NAME-2-cores, where both sides keep their default settings."""

    def on_two_cores() -> Iterator[Result]:
        for result in function(2):
            yield replace(result, name=result.name + "-2-cores" * (not result.name.startswith(" ")))

    name = function.__name__.replace("_", "-")
    WORKLOADS[name], WORKLOADS[f"{name}-2-cores"] = functools.partial(function, 1), on_two_cores
    ON_TWO_CORES.add(on_two_cores)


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


@functools.cache
def _sgemm_rate() -> float:
    """Operations per second of BLAS on a large square product."""
    a = np.ones((1536, 1536), np.float32)
    return 2 * 1536**3 / min(seconds_per_call(lambda: a @ a, 0.1) for _ in range(3))


def share_of_sgemm(operations: float) -> Callable[[float], str]:
    """A `note` for work whose products have so many multiplications and additions."""
    return lambda s: (
        f"{operations / s / _sgemm_rate():.0%} of the sgemm rate, {_sgemm_rate() / 1e9:.0f} GFLOP/s"
    )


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

    def timed(side: Callable[[], object]) -> float:
        time.sleep(0.05)  # The other side's threads may still be spinning.
        return seconds_per_call(side, seconds)

    times = [(timed(ours), timed(theirs)) for _ in range(rounds)]
    ratios = [their / our for our, their in times]
    our, their = (statistics.median(side) for side in zip(*times, strict=True))
    result = judge(name, ratios, f"{duration(our)}; {peer} {duration(their)}", required, goal)
    if note is not None:
        result.text += f"  {note(our)}"
    return result


def limit(name: str, value: float, *, at_most: float, unit: str) -> Result:
    return Result(name, f"{value:,.5g} {unit}  [at most {at_most:,.5g}]", value <= at_most)
