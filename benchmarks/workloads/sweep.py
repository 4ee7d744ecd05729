"""Every operator. `python -m benchmarks.sweep` times chosen cases, and prints every ratio."""

from collections.abc import Iterator

from benchmarks.harness import Result, workload


@workload
def sweep() -> Iterator[Result]:
    from benchmarks.sweep.cases import all_cases
    from benchmarks.sweep.report import line, summary
    from benchmarks.sweep.timing import modes, timed

    timings = [timed(name, *mode) for name, build in all_cases() for mode in modes(build())]
    yield from summary(timings)
    for timing in sorted(timings, key=lambda timing: timing.ratio)[:10]:
        yield Result("", line(timing))
