"""Divides the optimizer's work on large replicated Params, as ZeRO does (Rajbhandari et al., 2020).

Each rank gets the summed gradient of one range of a Param, updates that range, and sends the new values to the
others. The optimizer's state travels only when somebody may look at it: before a pause, and before a commit.
"""

from collections.abc import Sequence

from ag.backend import Native, acquire, cell, end_write, release, reserve, view_of, words
from nn.core.param_impl import ParamImpl
from nn.distributed.communicator import Communicator

_MUTEX, _SPARE, _unpin = cell.MUTEX, cell.SPARE, cell.unpin


@Native
def _take_spare(at: int) -> int:
    """A version that the cell no longer knows of, or 0 if there is no memory."""
    memory = words(at)
    acquire(memory + _MUTEX)
    reserve(memory)
    version, memory[_SPARE] = memory[_SPARE], 0
    release(memory + _MUTEX)
    return version


@Native
def _return_spare(at: int, version: int, publish: int) -> None:
    memory = words(at)
    acquire(memory + _MUTEX)
    _unpin(memory[_SPARE])
    memory[_SPARE] = version
    if publish:
        end_write(memory, version)
    release(memory + _MUTEX)


class Draft:
    """A Param's next value, which no thread can read until all ranges have arrived. It must be closed."""

    def __init__(self, param: ParamImpl, own: slice) -> None:
        self._cell, current = param.cell, param.cell.read().reshape(-1)
        self._return = _return_spare.call
        self._version = _take_spare.call(param.cell.address)
        if not self._version:
            raise MemoryError(f"no memory for a new value of {param.label}")
        self.values = view_of(self._version, current.nbytes).view(param.dtype)
        self.values[own] = current[own]

    def close(self, publish: bool) -> None:
        self._return(self._cell.address, self._version, publish)


def gather_state(communicator: Communicator, params: Sequence[ParamImpl] | None = None) -> None:
    """Gives every rank the whole optimizer state of these Params, or of all that were stepped in ranges."""
    due = [param for param in communicator.divided if params is None or param in params]
    if not due:
        return
    communicator.divided = {param: None for param in communicator.divided if param not in due}
    arrays = [
        array.reshape(-1)
        for param in due
        for array in (param.state.data.values() if param.state else ())
        if array.shape == param.shape
    ]
    try:
        communicator.gather_ranges("gathering the optimizer's state", arrays)
    except BaseException:
        communicator.tear_shards()
        raise
