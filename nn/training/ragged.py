"""Turns examples that differ in length into flat items, and the offset at which each example starts."""

import itertools
import sys
from collections.abc import Mapping, Set, Sized
from typing import Any

import numpy as np


def flatten_bags(bags: Any, weights: Any) -> tuple[Any, np.ndarray, Any]:
    """The keys, the offsets, and the weights if there are any."""
    bags = _examples(bags)
    if weights is None and isinstance(bags, list) and any(isinstance(bag, Mapping) for bag in bags):
        bags, weights = _split_dicts(bags)
    keys, lengths = _flatten(bags, is_paired=weights is not None)
    if weights is not None:
        weights, counts = _flatten(_examples(weights), is_paired=True)
        if len(counts) != len(lengths):
            raise ValueError(f"there are keys for {len(lengths)} examples, and weights for {len(counts)}")
        if len(wrong := np.flatnonzero(counts != lengths)):
            k = wrong[0]
            raise ValueError(f"example {k} (from 0) has {lengths[k]} keys and {counts[k]} weights")
    return keys, lengths.cumsum() - lengths, weights


def _split_dicts(bags: list[Any]) -> tuple[list[Any], list[Any]]:
    for number, bag in enumerate(bags):
        if not isinstance(bag, Mapping):
            raise _refusal(number, bag, "others are dicts of weights, and an empty one is {}")
    return [list(bag) for bag in bags], [list(bag.values()) for bag in bags]


def _flatten(bags: Any, is_paired: bool) -> tuple[Any, np.ndarray]:
    """The items, and each example's length. Items that pair up with others need an order."""
    if not isinstance(bags, list):
        return _flatten_arrow(bags)
    bags = [_sequence(number, bag, is_paired) for number, bag in enumerate(bags)]
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    are_arrays = bags and all(isinstance(bag, np.ndarray) and bag.dtype == bags[0].dtype for bag in bags)
    return np.concatenate(bags) if are_arrays else list(itertools.chain.from_iterable(bags)), lengths


def _sequence(number: int, bag: Any, is_paired: bool) -> Any:
    if isinstance(bag, str | bytes):
        raise _refusal(number, bag, "split it into words")
    if is_paired and isinstance(bag, Mapping | Set):
        raise _refusal(number, bag, "with weights=, it must be a list, not a set or a dict")
    if not isinstance(bag, Sized):
        raise _refusal(number, bag, "an empty bag is []")
    return sorted(bag) if isinstance(bag, Set) else bag  # A set's order differs from process to process.


def _refusal(number: int, bag: Any, advice: str) -> TypeError:
    return TypeError(
        f"Bags takes a sequence of keys for each example, but example {number} (from 0) is {bag!r:.80}; {advice}"
    )


def _examples(column: Any) -> Any:
    """A list, or a chunked array for a column of Arrow, or of pandas on Arrow."""
    if (arrow := sys.modules.get("pyarrow")) is None:
        return list(column)
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = arrow.array(column)
    if isinstance(column, arrow.Array):
        column = arrow.chunked_array([column])
    if not isinstance(column, arrow.ChunkedArray):
        return list(column)
    if not isinstance(column.type, _list_types(arrow)) or isinstance(column.type, arrow.MapType):
        raise TypeError(f"Bags takes a column of lists, got one of {column.type}")
    return column


def _list_types(arrow: Any) -> tuple[type, ...]:
    return (
        arrow.ListType,
        arrow.LargeListType,
        arrow.FixedSizeListType,
        arrow.ListViewType,
        arrow.LargeListViewType,
    )


def _flatten_arrow(column: Any) -> tuple[Any, np.ndarray]:
    """It makes no Python object for an example."""
    import pyarrow as arrow
    from pyarrow import compute

    if column.null_count:
        raise _refusal(int(column.is_null().to_numpy().argmax()), None, "an empty bag is []")
    lengths = compute.list_value_length(column).to_numpy().astype(np.int64)
    items = compute.list_flatten(column)
    if items.null_count:  # NumPy would turn integers into floats, and round them.
        number = lengths.cumsum().searchsorted(items.is_null().to_numpy().argmax(), "right")
        raise _refusal(number, column[number].as_py(), "fill in the missing value, or drop it")
    is_plain = items.type != arrow.null() and not isinstance(items.type, _list_types(arrow))
    return items.to_numpy() if is_plain else items.to_pylist(), lengths
