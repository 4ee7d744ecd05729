"""Sums up a sweep's timings."""

import statistics
from collections.abc import Iterator

from benchmarks.harness import Result, duration, limit
from benchmarks.sweep.timing import Timing


def line(timing: Timing) -> str:
    case, mode, ours, theirs, ratio = timing
    return f"{ratio:6.2f}x {duration(ours):>9} {duration(theirs):>9}  {case}, {mode}"


def summary(timings: list[Timing]) -> Iterator[Result]:
    for mode, required, goal in ("compiled", 2.0, 3), ("eager", 1.1, 1.5):
        if ratios := [timing.ratio for timing in timings if timing.mode.startswith(mode)]:
            mean = statistics.geometric_mean(ratios)
            text = (
                f"{mean:.2f}x, the geometric mean of {len(ratios)}  [required {required:g}x, goal {goal:g}x]"
            )
            yield Result(f"sweep {mode}", text, mean >= required, mean)
            if mode == "compiled":
                share = 100 * statistics.mean(ratio < 0.5 for ratio in ratios)
                yield limit("sweep under 0.5x", round(share, 1), at_most=2, unit="%")
                yield Result(
                    "sweep under 0.8x", f"{statistics.mean(x < 0.8 for x in ratios):.1%}  [goal none]"
                )
