"""What the engine knows of the things that it trains. `nn` builds Params and tables on these."""

import itertools
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from ag.runtime.cell import Cell

_ids, _generations = itertools.count(), itertools.count(1)


class Store(Protocol):
    """The store that keeps a Param or a table. If it `can_move`, another thread may bring it to a new commit."""

    moves: int  # It changes whenever that happens, and is odd meanwhile.

    @property
    def can_move(self) -> bool: ...

    def hold(self, for_rows: bool) -> AbstractContextManager[None]:
        """Keeps it on its commit during a block."""


class Trainable:
    """A Param or a stored table. Users hold it too, so what only the library needs starts with an underscore."""

    # It changes when any of them is frozen, unfrozen or attached, so that caches need one comparison.
    _generation = 0
    _is_on_disk = False
    _cell: Cell

    def __init__(self) -> None:
        self._id = next(_ids)

    @property
    def id(self) -> int:
        """A number that no other Param of this process has. Nothing changes it; a copy gets its own."""
        return self._id

    @property
    def name(self) -> str:
        raise NotImplementedError

    @staticmethod
    def _start_generation() -> None:
        Trainable._generation = next(_generations)

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def _kept_in(self) -> Store | None:
        raise NotImplementedError

    def _version(self) -> Hashable:
        """It differs whenever the value has changed."""
        raise NotImplementedError

    def _prefetch(self, keys: np.ndarray) -> None:
        """If it `_is_on_disk`: starts to read the rows of flat keys, which it may keep."""
        raise NotImplementedError

    def _gradient(self) -> np.ndarray | None:
        """If it is dense: a copy of its gradient, or None."""
        raise NotImplementedError
