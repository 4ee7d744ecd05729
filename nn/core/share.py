"""Which rows of a larger Param a process holds."""

from typing import NamedTuple

import numpy as np


class Share(NamedTuple):
    """Stored shards depend on how the rows are dealt out, so that must never change."""

    rank: int
    ranks: int
    rows: int  # Of the whole Param.

    @property
    def own(self) -> slice:
        return slice(self.rows * self.rank // self.ranks, self.rows * (self.rank + 1) // self.ranks)

    @property
    def own_rows(self) -> int:
        return self.own.stop - self.own.start

    def of_all_ranks(self) -> list["Share"]:
        return [self._replace(rank=rank) for rank in range(self.ranks)]

    def cut(self, arrays: dict[str, np.ndarray], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Its part of a whole Param of this shape, and of the optimizer's arrays that are as large."""
        return {name: array[self.own] if array.shape == shape else array for name, array in arrays.items()}
