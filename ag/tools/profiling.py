"""Where a graph or a compiled function spends its time."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ag.compiler.compiled import Compiled
from ag.core.graph import Graph
from ag.native.threads.mutex import Mutex
from ag.runtime.tape import Timer


class Timing(NamedTuple):
    """How often an operator ran forward, and its seconds in each direction."""

    calls: int
    forward: float
    backward: float


class Profile:
    """`print` it for a table, slowest first. `operators` has the same figures by name."""

    def __init__(self) -> None:
        self.operators: dict[str, Timing] = {}

    def __repr__(self) -> str:
        rows = sorted(self.operators.items(), key=lambda item: -item[1].forward - item[1].backward)
        whole = Timing(
            *(sum(column) for column in zip(Timing(0, 0, 0), *self.operators.values(), strict=True))
        )
        width = max(map(len, ["operator", *self.operators]))
        lines = [
            f"{'operator':<{width}}  {'calls':>9}  {'forward ms':>11}  {'backward ms':>11}  {'share':>6}"
        ]
        for name, (calls, forward, backward) in [*rows, ("total", whole)]:
            share = (forward + backward) / (whole.forward + whole.backward or 1)
            lines.append(
                f"{name:<{width}}  {calls:>9,}  {forward * 1e3:>11.3f}  {backward * 1e3:>11.3f}  {share:>6.1%}"
            )
        return "\n".join(lines)


@contextlib.contextmanager
def profile(target: Graph | Compiled) -> Iterator[Profile]:
    """Times each operator that a graph or a compiled function runs inside the `with` block.

        with ag.profile(step) as report:
            step(*batch)
        print(report)

    Instructions then run one at a time, which adds a few tenths of a microsecond to each. The line "param" is
    the reading of Params and the delivery of their gradients. Warm up first: compiling a kernel is not counted,
    but a table's first lookup is slow.
    """
    if not isinstance(target, Graph | Compiled):
        raise TypeError(f"profile: expected a Graph or the result of ag.compile, got {type(target).__name__}")
    report, lock = Profile(), Mutex()

    def add(name: str, forward: bool, seconds: float, calls: int) -> None:
        with lock:
            before = report.operators.get(name, Timing(0, 0.0, 0.0))
            report.operators[name] = Timing(
                before.calls + calls,
                before.forward + seconds * forward,
                before.backward + seconds * (not forward),
            )

    def set_timer(timer: Timer | None) -> None:
        if isinstance(target, Graph):
            target._recorder.set_timer(timer)
        else:
            target._timer = timer

    set_timer(add)
    try:
        yield report
    finally:
        set_timer(None)
