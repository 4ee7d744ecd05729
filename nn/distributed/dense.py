"""Sums the gradients of replicated Params, and divides the optimizer's work on the large ones.

As in ZeRO (Rajbhandari et al., 2020), each rank gets the sum for one range of such a Param, updates that range, and
sends the new values to the others. The optimizer's state travels only when somebody may look at it.
"""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from nn.core.param import Param
from nn.core.state import ROW_STEPS
from nn.core.tree import Entry
from nn.distributed.bucket import LARGE_BYTES, Bucket
from nn.distributed.communicator import Communicator
from nn.distributed.drafts import Drafts
from nn.optim.rule import Rule

# With less than this to update, dividing the step saves less time than its two more collectives take.
_WORTH_DIVIDING_BYTES = 1 << 20
_MOST_PLANS = 8  # A gradient and a value each alternate between two buffers, so few plans are ever needed.

# What a rank says of a Param after a round.
_IS_DUE, _NEEDS_WHOLE = 1, 2

T = TypeVar("T")
Parts = list[tuple[Entry, np.ndarray]]


def flags_of(params: Sequence[Param], rules: Mapping[Entry, tuple[Rule, int]]) -> bytes:
    flags = bytearray(len(params))
    for k, param in enumerate(params):
        if param._cell.native.has_gradient:
            flags[k] = _IS_DUE
        if param._cell.nbytes >= LARGE_BYTES:
            by_rows = param._by_rows or (param._state and ROW_STEPS in param._state.data)
            if by_rows or param not in rules or not rules[param][0].is_elementwise():
                flags[k] |= _NEEDS_WHOLE
    return bytes(flags)


class DenseStep:
    """The plan of a step on dense Params. It is reused while `flags` stay the same, since planning is slow."""

    def __init__(self, communicator: Communicator, params: Sequence[Param], flags: list[bytes]) -> None:
        self._communicator, self.flags = communicator, flags
        said = {p: functools.reduce(operator.or_, given) for p, *given in zip(params, *flags, strict=True)}
        divisible = {
            p for p, flag in said.items() if p._cell.nbytes >= LARGE_BYTES and not flag & _NEEDS_WHOLE
        }
        if sum(param._cell.nbytes for param in divisible) < _WORTH_DIVIDING_BYTES:
            divisible.clear()
        self._undivided = said.keys() - divisible
        due = [param for param, flag in said.items() if flag & _IS_DUE and communicator.size > 1]
        # For each Param whose step is divided among the ranks, the range that this rank updates.
        self.ranges = {param: communicator.own_range(param._cell.size) for param in due if param in divisible}
        self.drafts = Drafts(self.ranges)
        self._large = [param for param in due if param._cell.nbytes >= LARGE_BYTES]
        dtypes = dict.fromkeys(param.dtype for param in due)
        self._buckets = [
            Bucket([param for param in due if param.dtype == dtype], divisible) for dtype in dtypes
        ]
        self._sums: dict[tuple[int, ...], tuple[Callable[[], None], Parts]] = {}
        self._gathers: dict[tuple[int, ...], Callable[[], None]] = {}

    def add_up(self) -> Parts:
        """Gives this rank's range of each divided gradient. The caller must check that those are finite."""
        if not self._undivided.isdisjoint(self._communicator.divided):
            gather_state(self._communicator, self._undivided)
        if not self._buckets:
            return []
        key = tuple([param._cell.native.gradient for param in self._large])
        add, parts = self._sums.get(key) or _remember(self._sums, key, self._plan_sum())
        for bucket in self._buckets:
            bucket.pack()
        add()
        for bucket in self._buckets:
            bucket.unpack()
        return parts

    def _plan_sum(self) -> tuple[Callable[[], None], Parts]:
        whole = {param: param._cell.gradient.reshape(-1) for param in self._large}
        divided = [whole.pop(param) for param in self.ranges]
        buffers = [bucket.buffer for bucket in self._buckets]
        add = self._communicator.plan_sum("adding up gradients", [*whole.values(), *buffers], divided)
        return add, [
            (param, flat[own]) for (param, own), flat in zip(self.ranges.items(), divided, strict=True)
        ]

    def share(self, addresses: tuple[int, ...]) -> None:
        """Completes the drafts, which are open at these addresses, with the ranges that other ranks have updated."""
        if (gather := self._gathers.get(addresses)) is None:
            gather = self._communicator.plan_gather("sharing new weights", self.drafts.values())
            _remember(self._gathers, addresses, gather)
        gather()


def _remember(plans: dict[tuple[int, ...], T], addresses: tuple[int, ...], plan: T) -> T:
    if len(plans) == _MOST_PLANS:
        plans.clear()
    plans[addresses] = plan
    return plan


def gather_state(communicator: Communicator, params: Collection[Param] | None = None) -> None:
    """Gives every rank the whole optimizer state of these Params, or of all that were stepped in ranges."""
    due = [param for param in communicator.divided if params is None or param in params]
    if not due:
        return
    communicator.divided = {param: None for param in communicator.divided if param not in due}
    arrays = [
        array.reshape(-1)
        for param in due
        for array in (param._state.data.values() if param._state else ())
        if array.shape == param.shape
    ]
    try:
        communicator.plan_gather("gathering the optimizer's state", arrays)()
    except BaseException:
        communicator.tear_shards()
        raise
