"""What batches measure beside the loss, and how that adds up to the figures of a report."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import ag
from ag.backend import as_nodes, interruptible, nested
from nn.core.param import Param
from nn.training.history import BOOKKEEPING, PROGRESSIVE

Sums = dict[str, list[float]]  # For each mean, the sum of its terms and their number.
Outputs = dict[str, list[np.ndarray]]  # For each metric that is no mean, the arrays that its score takes.


class Measured(NamedTuple):
    """What one batch gave."""

    sums: Sums
    outputs: Outputs


def entries_of(result: Any) -> dict[str, ag.Node]:
    """The other numbers in a dict that a loss has returned, under their names in the history."""
    entries = {}
    if isinstance(result, Mapping) and isinstance(loss := nested.loss_of(result), ag.Node):
        for name, x in result.items():
            if name != "loss" and isinstance(x, ag.Node | Param) and not x.dtype.hasobject:
                is_taken = name in (*BOOKKEEPING, "skipped") or str(name).startswith(("val_", PROGRESSIVE))
                entries[f"loss_{name}" if is_taken else str(name)] = as_nodes("loss", loss, x)[1]
    return entries


def add_sums(sums: Sums, more: Sums) -> None:
    for name, (total, count) in more.items():
        before = sums.get(name, (0.0, 0))
        sums[name] = [before[0] + total, before[1] + count]


def means_of(sums: Sums) -> dict[str, float]:
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


def joined(batches: list[list[np.ndarray]]) -> tuple[np.ndarray, ...]:
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def score_of(score: Callable[..., float], name: str, batches: list[Outputs]) -> float:
    """It is NaN if there are no batches."""
    return float(interruptible(score, *joined([each[name] for each in batches]))) if batches else math.nan
