"""Brings the ranks' gradients together before a step."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ag.backend import cell
from nn.core import row_gradients
from nn.core.param_impl import ParamImpl
from nn.core.row_gradients import RowGradient
from nn.core.state import ROW_STEPS
from nn.core.table_param import TableImpl
from nn.core.tree import Impl
from nn.distributed import keys as wire
from nn.distributed.communicator import Communicator
from nn.distributed.divided_step import gather_state
from nn.optim import Optimizer
from nn.optim.rule import Rule
from nn.optim.step_kernel import add_power_sum

# Smaller gradients are copied into one buffer. For larger ones the copying costs more than a message of their own.
_LARGE_BYTES = 64 << 10
_FIELDS = 5

# What a rank says of a Param after a round.
_HAS_GRADIENT, _NEEDS_WHOLE = 1, 2


def dense_flags(params: Sequence[ParamImpl], rules: Mapping[Impl, Rule]) -> bytes:
    return bytes(
        [
            _HAS_GRADIENT * bool(param.cell.words[cell.HAS_GRADIENT])
            | _NEEDS_WHOLE * (not _can_divide(param, rules.get(param)))
            for param in params
        ]
    )


def _can_divide(param: ParamImpl, rule: Rule | None) -> bool:
    if param.cell.nbytes < _LARGE_BYTES or param.by_rows or (param.state and ROW_STEPS in param.state.data):
        return False
    return rule is not None and rule.is_elementwise()


def add_dense(
    communicator: Communicator, params: Sequence[ParamImpl], flags: Sequence[bytes]
) -> list[ParamImpl]:
    """Sums the gradient of each Param that has one on some rank. `flags` has each rank's.

    Returns the Params whose step is divided. Of their sums, a rank gets only its own range.
    """
    if communicator.size == 1:
        return []
    said = [functools.reduce(operator.or_, given) for given in zip(*flags, strict=True)]
    divided, whole = list[ParamImpl](), list[ParamImpl]()
    for param, flag in zip(params, said, strict=True):
        if flag & _HAS_GRADIENT:
            (whole if flag & _NEEDS_WHOLE else divided).append(param)
            if not param.cell.words[cell.HAS_GRADIENT]:
                param.cell.gradient.fill(0)
    gather_state(
        communicator, [param for param, flag in zip(params, said, strict=True) if flag & _NEEDS_WHOLE]
    )
    if not divided and not whole:
        return []
    large, small = list[np.ndarray](), defaultdict[np.dtype, list[np.ndarray]](list)
    for flat in map(flat_gradient, whole):
        (large if flat.nbytes >= _LARGE_BYTES else small[flat.dtype]).append(flat)
    buffers = [np.concatenate(group) for group in small.values()]
    communicator.add_up("adding up gradients", large + buffers, list(map(flat_gradient, divided)))
    for buffer, group in zip(buffers, small.values(), strict=True):
        start = 0
        for flat in group:
            flat[:] = buffer[start : start + len(flat)]
            start += len(flat)
    all_finite = all(map(_is_finite, large + buffers))
    for param in whole:
        finite = all_finite or _is_finite(param.cell.gradient)
        param.cell.words[cell.HAS_GRADIENT] = cell.FINITE if finite else cell.NOT_FINITE
    for param in divided:
        param.cell.words[cell.HAS_GRADIENT] = cell.FINITE  # `check_parts` decides that for all ranks.
    return divided


def flat_gradient(param: ParamImpl) -> np.ndarray:
    return param.cell.gradient.reshape(-1)


def _is_finite(array: np.ndarray) -> bool:
    return row_gradients.all_finite[array.dtype](array.reshape(1, -1))


def send_rows(communicator: Communicator, entries: Sequence[Impl]) -> list[tuple[Impl, np.ndarray]]:
    """Moves row gradients to their owners: one rank for a table's, all for those of a matrix in memory.

    Returns what this rank's tables now have.
    """
    parcels: list[list[np.ndarray]] = [[] for _ in range(communicator.size)]
    for number, entry in enumerate(entries):
        if (taken := _rows_of(entry)) is None:
            continue
        head, (keys, counts, rows) = np.array([number], np.int64), taken
        if isinstance(entry, ParamImpl):
            rows = rows.copy()
            for parcel in parcels:
                parcel += head, np.asarray(keys), head[:0], counts, rows
        else:
            for parcel, (places, packed) in zip(parcels, wire.route(keys, communicator.size), strict=True):
                parcel += head, *packed, counts[places], rows.take(places, 0)
        entry.cell.locked(entry.cell.discard_rows)
    owners: dict[TableImpl, None] = {}
    for parcel in communicator.exchange("sending row gradients", parcels):
        for start in range(0, len(parcel), _FIELDS):
            head, numbers, text, counts, rows = parcel[start : start + _FIELDS]
            if len(numbers):
                entry, keys = entries[head.view(np.int64)[0]], wire.arrived(numbers, text)
                width = entry.shape[1] if isinstance(entry, ParamImpl) else entry.table.dim
                rows = rows.view(entry.dtype).reshape(len(keys), width)
                row_gradients.add(entry.cell, RowGradient(keys, counts.view(np.int64), rows), entry.label)
                if isinstance(entry, TableImpl):
                    owners[entry] = None
    return [(entry, total.rows) for entry in owners if (total := _rows_of(entry))]


def _rows_of(entry: Impl) -> RowGradient | None:
    """Between rounds no thread delivers, so the rows stay where they are."""
    if not entry.cell.words[cell.ROW_GRADIENTS]:
        return None
    return entry.cell.locked(lambda: row_gradients.read(entry.cell, entry.label))


def check_parts(
    communicator: Communicator, optimizer: Optimizer, parts: Sequence[tuple[Impl, np.ndarray]]
) -> float:
    """For the gradients that only this rank has. Raises on all ranks if any is not finite.

    Gives what those of all ranks add to the sum under the norm's root.
    """
    non_finite = [entry.label for entry, gradient in parts if not _is_finite(gradient)]
    share, p = 0.0, float(optimizer.norm_type)
    if optimizer.clip_grad_norm is not None:
        for _, gradient in parts:
            share = add_power_sum(share, gradient, p)
    labels, shares = zip(*communicator.gather("checking gradients", (non_finite, share)), strict=True)
    if any(labels):
        raise FloatingPointError(
            f"the gradient of {max(labels)[0]} is not finite, so no rank has taken this step"
        )
    return max(shares) if p == math.inf else sum(shares)
