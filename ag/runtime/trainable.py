"""What the engine knows of the things that it trains. `nn` builds Params and tables on these."""

import itertools
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from ag.runtime import cell, layout
from ag.runtime.plan import Plan, Result

_ids, _generations = itertools.count(), itertools.count(1)


class Keeper(Protocol):
    """The store that keeps a Param or a table. If it `can_move`, another thread may bring it to a new commit."""

    moves: int  # It changes whenever that happens, and is odd meanwhile.

    @property
    def can_move(self) -> bool: ...

    def hold(self, for_rows: bool) -> AbstractContextManager[None]:
        """Keeps it on its commit during a block."""


class Trainable:
    """Something that receives gradients. Users hold it through a `Handle`."""

    # It changes when any of them is frozen, unfrozen or attached, so that caches need one comparison.
    generation = 0
    is_on_disk = False
    cell: cell.Cell

    def __init__(self) -> None:
        self.id = next(_ids)

    @staticmethod
    def start_generation() -> None:
        Trainable.generation = next(_generations)

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def keeper(self) -> Keeper | None:
        raise NotImplementedError

    def version(self) -> Hashable:
        """It differs whenever the value has changed."""
        raise NotImplementedError

    def prefetch(self, keys: np.ndarray) -> None:
        """If it `is_on_disk`: starts to read the rows of flat keys, which it may keep."""
        raise NotImplementedError


class Dense(Trainable):
    """An array that any number of graphs can wrap."""

    name = ""

    def __init__(self, value: np.ndarray) -> None:
        super().__init__()
        self.cell = cell.Cell(value)
        result = Result(value.shape, value.dtype, cell=self.cell.address, size=value.size)
        self.plan = Plan("param", layout.PARAM, result)

    def version(self) -> int:
        return self.cell.words[cell.CHANGES]

    def gradient(self) -> np.ndarray | None:
        raise NotImplementedError
