"""Sums the gradients of replicated Params, and divides the optimizer's work on the large ones.

As in ZeRO (Rajbhandari et al., 2020), each rank gets the sum for one range of such a Param, updates that range, and
sends the new values to the others. The optimizer's state travels only when somebody may look at it.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ag.backend import FINITE, GRADIENT, HAS_GRADIENT, NOT_FINITE
from nn.core.param_impl import ParamImpl
from nn.core.state import ROW_STEPS
from nn.core.tree import Impl
from nn.distributed.communicator import Communicator
from nn.distributed.draft import Draft
from nn.distributed.gradients import is_finite
from nn.optim.rule import Rule

# Smaller gradients are copied into one buffer. For larger ones the copying costs more than a message of their own.
_LARGE_BYTES = 64 << 10
# With less than this to update, dividing the step saves less time than its two more collectives take.
_WORTH_DIVIDING_BYTES = 4 << 20
_MOST_PLANS = 8  # A gradient and a value each alternate between two buffers, so few plans are ever needed.

# What a rank says of a Param after a round.
_IS_DUE, _NEEDS_WHOLE = 1, 2

Parts = list[tuple[Impl, np.ndarray]]


def flags_of(params: Sequence[ParamImpl], rules: Mapping[Impl, tuple[Rule, int]]) -> bytes:
    flags = bytearray(len(params))
    for k, param in enumerate(params):
        if param.cell.words[HAS_GRADIENT]:
            flags[k] = _IS_DUE
        if param.cell.nbytes >= _LARGE_BYTES:
            by_rows = param.by_rows or (param.state and ROW_STEPS in param.state.data)
            if by_rows or param not in rules or not rules[param][0].is_elementwise():
                flags[k] |= _NEEDS_WHOLE
    return bytes(flags)


class DenseStep:
    """Serves every step for which the ranks give the same `flags`, since planning takes as long as the messages."""

    def __init__(self, communicator: Communicator, params: Sequence[ParamImpl], flags: list[bytes]) -> None:
        self._communicator, self.flags = communicator, flags
        self.ranges: dict[ParamImpl, slice] = {}  # Of the Params whose step is divided: this rank's.
        self._large, small = list[ParamImpl](), defaultdict[np.dtype, list[ParamImpl]](list)
        said = {p: functools.reduce(operator.or_, given) for p, *given in zip(params, *flags, strict=True)}
        divisible = {
            p for p, flag in said.items() if p.cell.nbytes >= _LARGE_BYTES and not flag & _NEEDS_WHOLE
        }
        if sum(param.cell.nbytes for param in divisible) < _WORTH_DIVIDING_BYTES:
            divisible.clear()
        self._undivided, self._due = said.keys() - divisible, list[ParamImpl]()
        for param, flag in said.items():
            if flag & _IS_DUE and communicator.size > 1:
                self._due.append(param)
                if param.cell.nbytes < _LARGE_BYTES:
                    small[param.dtype].append(param)
                elif param not in divisible:
                    self._large.append(param)
                else:
                    self.ranges[param] = communicator.own_range(param.cell.size)
        self._buffers, self._packed = list[np.ndarray](), list[tuple[ParamImpl, np.ndarray]]()
        for dtype, group in small.items():
            ends = np.cumsum([param.cell.size for param in group])
            self._buffers.append(buffer := np.empty(ends[-1], dtype))
            self._packed += [
                (p, x.reshape(p.shape)) for p, x in zip(group, np.split(buffer, ends), strict=False)
            ]
        self._sums: dict[tuple[int, ...], tuple[Callable[[], None], list[np.ndarray], Parts]] = {}
        self._gathers: dict[tuple[int, ...], Callable[[], None]] = {}

    def add_up(self) -> Parts:
        """Gives this rank's range of each divided gradient. The caller must check that those are finite."""
        if self._communicator.divided:
            gather_state(self._communicator, self._undivided)
        if not self._due:
            return []
        for param in self._due:
            if not param.cell.words[HAS_GRADIENT]:
                param.cell.gradient.fill(0)
            param.cell.words[HAS_GRADIENT] = FINITE
        for param, place in self._packed:
            place[...] = param.cell.gradient
        add, whole, parts = self._planned_sum()
        add()
        for param, place in self._packed:
            param.cell.gradient[...] = place
        if not all(map(is_finite, whole)):
            for param in self._due:
                if param not in self.ranges and not is_finite(param.cell.gradient):
                    param.cell.words[HAS_GRADIENT] = NOT_FINITE
        return parts

    def _planned_sum(self) -> tuple[Callable[[], None], list[np.ndarray], Parts]:
        key = tuple([param.cell.words[GRADIENT] for param in (*self._large, *self.ranges)])
        if key not in self._sums:
            if len(self._sums) == _MOST_PLANS:
                self._sums.clear()
            whole = [param.cell.gradient.reshape(-1) for param in self._large] + self._buffers
            divided = {param: param.cell.gradient.reshape(-1) for param in self.ranges}
            add = self._communicator.plan_sum("adding up gradients", whole, list(divided.values()))
            self._sums[key] = (
                add,
                whole,
                [(param, flat[self.ranges[param]]) for param, flat in divided.items()],
            )
        return self._sums[key]

    def share(self, drafts: Collection[Draft]) -> None:
        """Completes each draft with the ranges that the other ranks have updated."""
        key = tuple([draft.address for draft in drafts])
        if key not in self._gathers:
            if len(self._gathers) == _MOST_PLANS:
                self._gathers.clear()
            self._gathers[key] = self._communicator.plan_gather(
                "sharing new weights", [x.values() for x in drafts]
            )
        self._gathers[key]()


def gather_state(communicator: Communicator, params: Collection[ParamImpl] | None = None) -> None:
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
        communicator.plan_gather("gathering the optimizer's state", arrays)()
    except BaseException:
        communicator.tear_shards()
        raise
