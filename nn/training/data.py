"""The forms in which a Trainer takes batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ag.backend import interruptible

Data = Iterable[Any] | Callable[[int], Iterable[Any]]


def of_epoch(data: Any, epoch: int) -> Iterable[Any]:
    return interruptible(data, epoch) if callable(data) else data


def check_data(name: str, data: Any, each: str | None = None) -> None:
    """`each` names what the data is read again for, if it is."""
    if not callable(data) and not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of tuples of arrays, or a function of the epoch; got {type(data).__name__}"
        )
    if isinstance(data, Iterator) and each:
        raise ValueError(
            f"{name} is an iterator, which would be empty after the first {each}. "
            "Pass a list, nn.Batches, or a function of the epoch that makes a new iterator"
        )
