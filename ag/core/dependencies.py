"""How the engine tells a function that is being recorded what it depends on. See `ag.guards`."""

from collections.abc import Iterable

from ag.native import reads
from ag.runtime.trainable import Trainable

REPLAYED = "the function is recorded once and replayed, so it cannot read"


def uses(trainables: Iterable[Trainable]) -> None:
    """The recording has these Params and tables, and depends on which of them are frozen."""
    if reads.state.listener is not None:
        reads.state.listener.trainables.update(trainables)


def depend_on(trainable: Trainable) -> None:
    """Another graph or compiled function uses its value, and the result may become a constant of the recording."""
    reads.report(trainable._version)


def never_replay() -> None:
    """Another graph or compiled function does what must happen in every call, such as dropout or backward."""
    reads.report(object)  # Each new object differs from the last.
