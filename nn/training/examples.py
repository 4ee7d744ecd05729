"""How many examples a batch has, which is its weight in a mean over batches."""

import functools
import operator
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

import ag
from ag.backend import is_symbolic, nested

Path = tuple[Any, ...]  # The subscripts that lead from a batch to one of its arrays.


class ExampleCounter:
    """Counts the examples that one loss averages over.

    The arrays of a batch may differ in length, as keys and labels do. The loss's graph shows which one it follows.
    """

    def __init__(self, static: Set[int | str]) -> None:
        self._static = static
        # The arrays that have had the averaged length in every recording.
        self._paths: frozenset[Path] | None = None
        self._lock = threading.Lock()

    def learn(self, batch: Sequence[Any], loss: ag.Node) -> None:
        """Called while the loss is recorded."""
        tape = loss._recorder.tape
        plans, operands = tape.plans, tape.all_operands()
        lengths = _averaged_lengths(plans, operands, loss.id)
        # The keys of bags are as many as the examples only by chance.
        flat = {
            i
            for row, lookup in tape.lookups.items()
            for k, i in enumerate(operands[row])
            if k in lookup.flat_operands
        }
        matching, fixed = set(), set()
        for path, x in _parts_of({k: x for k, x in enumerate(batch) if k not in self._static}):
            is_node = isinstance(x, ag.Node)
            if (shape := plans[x.id].spec.shape if is_node else (len(x),)) and shape[0] in lengths:
                matching.add(path)
                if not (is_node and x.id in flat):
                    fixed.add(path)
        paths = frozenset(fixed or matching)
        if not paths and any(map(is_symbolic, (plan.spec.size for plan in plans))):
            return  # Symbolic lengths may be equal without being the same, and the plain recording has told.
        with self._lock:
            if self._paths is None or not self._paths <= paths:
                self._paths = paths if self._paths is None else self._paths & paths

    def count(self, arguments: Sequence[Any]) -> int:
        usual = _usual_length(arguments, self._static)
        lengths = []
        for path in self._paths or ():
            if (length := len(functools.reduce(operator.getitem, path, arguments))) == usual:
                return usual
            lengths.append(length)
        return min(lengths, default=usual)


def divisor_of(mean: ag.Node) -> list[ag.Node]:
    """What a mean over only some examples, or over weighted ones, divides by. It is empty for any other figure."""
    plan = mean._tape.plans[mean.id]
    if mean.ndim or not hasattr(plan, "operator"):
        return []
    inputs: Any = mean.inputs
    if plan.operator.name == "div" and all(map(_is_sum, inputs)):
        return [inputs[1]]
    if plan.operator.name not in ("cross_entropy", "nll_loss") or plan.settings["reduction"] != "mean":
        return []
    _, labels, weights = inputs
    counts = labels != plan.settings["ignore_index"]
    return [(counts if weights is None else weights[ag.where(counts, labels, 0)] * counts).sum()]


def _is_sum(x: Any) -> bool:
    """A count is converted to floats before it divides."""
    return _is_sum(x.inputs[0]) if x.operator == "cast" else x.operator == "sum"


def is_empty(arguments: Sequence[Any], static: Set[int | str]) -> bool:
    """Whether it has arrays, and none of them has a row."""
    leaves = nested.leaves_of([x for k, x in enumerate(arguments) if k not in static], nested.holds_arrays)
    return not _usual_length(arguments, static) and not any(len(x) for x in leaves if _has_rows(x))


def _averaged_lengths(plans: Sequence[Any], operands: Sequence[Sequence[int]], loss: int) -> set[int]:
    """The first axes of the arrays that the terms of a loss reduce to a number.

    A sum says nothing of what it is later divided by, so it counts only where it is itself the divisor.
    """
    lengths, seen, waiting = set(), set(), [(loss, False)]
    while waiting:
        row, is_divisor = visit = waiting.pop()
        if visit in seen or not (inputs := [i for i in operands[row] if i >= 0]):
            continue
        seen.add(visit)
        name = plans[row].name
        if shape := plans[inputs[0]].spec.shape:
            if name != "sum" or is_divisor:
                lengths.add(shape[0])
        else:
            waiting += [(i, is_divisor or (name == "div" and k == 1)) for k, i in enumerate(inputs)]
    return lengths


def _parts_of(x: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The nodes, and the lists and tuples, which may have an item for each example."""
    if isinstance(x, ag.Node | list | tuple):
        yield path, x
    if nested.is_container(x):
        for key, item in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from _parts_of(item, (*path, key))


def _usual_length(arguments: Sequence[Any], static: Set[int | str]) -> int:
    """The length of a batch's last array, which usually holds the labels.

    Arrays in containers come second. Nobody orders a dict with this in mind, so there it is the length that most
    arrays have.
    """
    if type(last := arguments[-1]) is np.ndarray and last.ndim and not static:
        return len(last)
    backwards = [x for k, x in enumerate(arguments) if k not in static][::-1]
    for x in backwards:
        if _has_rows(x) and not nested.holds_arrays(x):
            return len(x)
    for x in backwards:
        leaves = nested.leaves_of(x, nested.holds_arrays)
        if lengths := [len(leaf) for leaf in reversed(leaves) if _has_rows(leaf)]:
            return statistics.mode(lengths) if isinstance(x, Mapping) else lengths[0]
    return 1


def _has_rows(x: Any) -> bool:
    return isinstance(x, Sized) and not isinstance(x, str) and getattr(x, "ndim", None) != 0
