"""A Param's next value, which no thread can read until the ranges of all ranks have arrived."""

import numpy as np

from ag.backend import (
    CURRENT,
    MUTEX,
    Native,
    acquire,
    cell,
    copy_bytes,
    end_write,
    release,
    reserve,
    view_of,
    words,
)
from nn.core.param_impl import ParamImpl

_SPARE, _unpin = cell.SPARE, cell.unpin


@Native
def _take_spare(at: int, start: int, end: int) -> int:
    """A version that the cell no longer knows of, with these bytes of the current one. 0 if there is no memory."""
    memory = words(at)
    acquire(memory + MUTEX)
    if reserve(memory):
        copy_bytes(memory[_SPARE] + start, memory[CURRENT] + start, end - start)
    version, memory[_SPARE] = memory[_SPARE], 0
    release(memory + MUTEX)
    return version


@Native
def _return_spare(at: int, version: int, publish: int) -> None:
    memory = words(at)
    acquire(memory + MUTEX)
    _unpin(memory[_SPARE])
    memory[_SPARE] = version
    if publish:
        end_write(memory, version)
    release(memory + MUTEX)


class Draft:
    """It starts with the current values in the range `own`, and must be closed."""

    def __init__(self, param: ParamImpl, own: slice) -> None:
        self._cell, self._return, size = param.cell, _return_spare.call, param.dtype.itemsize
        self.address: int = _take_spare.call(param.cell.address, own.start * size, own.stop * size)
        if not self.address:
            raise MemoryError(f"no memory for a new value of {param.label}")

    def values(self) -> np.ndarray:
        return view_of(self.address, self._cell.nbytes).view(self._cell.dtype)

    def close(self, publish: bool) -> None:
        self._return(self._cell.address, self.address, publish)
