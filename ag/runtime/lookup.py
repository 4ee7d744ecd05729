"""Lookups as the tape sees them: kernels that read rows from outside the graph, and that may need Python's help."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from ag.runtime.binding import ArgumentSource, bind
from ag.runtime.trainable import Trainable


class Lookup:
    """What belongs to one lookup in one tape. Its kernels get the words at `address` as their argument `lookup`.

    A kernel that returns a status is run again after `slow_path`. The forward kernel keeps what the backward one needs
    until `release`, and that keeps the rows' gradient until the delivery. Its planning function takes a setting
    `stride`, the distance between the rows of its result.
    """

    address: int
    trainable: Trainable
    signature: Hashable  # Lookups that have the same one, and the same plan, can be made as one.
    flat_operands: Sequence[int] = ()  # They have an item for each key of all bags, and not for each example.
    # If its rows come from other processes, what fetches them. Its kernel then always stops before it writes anything.
    router: Callable[..., Any] | None = None
    # Later lookups whose rows can be fetched with its own. Each has a function that runs its kernel, for the status.
    companions: Sequence[tuple["Lookup", Callable[[], int]]] = ()

    def copy(self) -> Self:
        """Another lookup of the same kind, which has not run."""
        raise NotImplementedError

    def select(self, positions: np.ndarray) -> Self:
        """A copy for a backward pass, as if it had run on only the keys at these positions of this one's."""
        raise NotImplementedError

    def create_no_rows(self) -> None:
        """For a table that gets no gradient from this lookup. Unknown keys then read as zeros."""

    def load(self) -> None:
        """Compiles or loads what its kernels call. It comes before the first run, and not while tracing."""
        raise NotImplementedError

    def slow_path(self, status: int, operand: Callable[[int], Any]) -> None:
        """Removes the cause of a status, or raises it. `operand(k)` gives the value of an operand."""
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError

    def release_kernel(self) -> int:
        """An instruction that does what `release` does."""
        raise NotImplementedError

    def delivery_kernel(self) -> int:
        """An instruction that adds the gradient to those that wait for a step. It cannot fail."""
        raise NotImplementedError


def state_instruction(body: Callable[..., None], dtype: np.dtype) -> int:
    """The address of an instruction that calls `body(state)`."""
    return bind(body, (ArgumentSource("lookup", 0),), dtype)
