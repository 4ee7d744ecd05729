"""How code tells a function that is being compiled what it has read. The listener is `ag.compiler.guards`'s."""

import contextlib
from collections.abc import Callable, Iterator

from ag.native import reads
from ag.runtime.trainable import Trainable

REPLAYED = "compile: the function is recorded once and replayed, so it cannot read"


@contextlib.contextmanager
def repeated_by_replay() -> Iterator[None]:
    """For NumPy operators. Their code runs again at each replay, so it may read Params and draw numbers."""
    dependencies = reads.state.listener
    with reads.listening(None), dependencies.draws.ignored() if dependencies else contextlib.nullcontext():
        yield


def watch_draws(function: Callable[..., object]) -> None:
    """Before library code calls a user's function. The search for generators does not look through the library."""
    if (dependencies := reads.state.listener) is not None:
        dependencies.draws.search(function)


def depend_on(trainable: Trainable) -> None:
    """Another graph or compiled function uses its value, and the result may become a constant of the recording."""
    if (dependencies := reads.state.listener) is not None:
        dependencies.trainables.add(trainable)
        dependencies.read(trainable.version)


def require(holds: Callable[[], bool]) -> None:
    """Adds another recording's guard to this one."""
    reads.report(_version_while, holds)


def _version_while(holds: Callable[[], bool]) -> object:
    return holds() or object()


def never_replay() -> None:
    """Another graph or compiled function does what must happen in every call, such as dropout or backward."""
    reads.report(object)  # Each new object differs from the last.
