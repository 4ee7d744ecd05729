"""What `compile` learns from the code that it records, besides the operators.

That code can reach a Param or a module without touching the graph, so they report here instead.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

REPLAYED = "compile: the function is recorded once and replayed, so it cannot read"


class Watch:
    """Calling it says whether some modules still hold the same Params and submodules. `nn` makes real ones."""

    covered: frozenset[int] = frozenset()  # The ids of what it looks at.

    def __call__(self) -> bool:
        return True


class _State(threading.local):
    watches: list[Watch] | None = (
        None  # While this thread records: one for each outermost module that it calls.
    )


state = _State()

# `nn` sets this: a watch on the modules that hold any of some Params and tables.
watch_holders: Callable[[frozenset], Watch] = lambda trainables: Watch()  # noqa: E731


@contextlib.contextmanager
def collecting(watches: list[Watch] | None) -> Iterator[None]:
    before, state.watches = state.watches, watches
    try:
        yield
    finally:
        state.watches = before
