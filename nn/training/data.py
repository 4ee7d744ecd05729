"""The forms in which a Trainer takes batches."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ag.backend import as_array, interruptible, nested, packed
from nn.core.module import Module

Data = Iterable[Any] | Callable[[int], Iterable[Any]]


def of_epoch(data: Any, epoch: int) -> Iterable[Any]:
    return interruptible(data, epoch) if callable(data) else data


def check_data(name: str, data: Any, each: str | None = None) -> None:
    """If the data will be read more than once, `each` names the occasion for the error, as "report" does."""
    if not callable(data) and not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of tuples of arrays, or a function of the epoch; got {type(data).__name__}"
        )
    if isinstance(data, Mapping) or (not callable(data) and hasattr(data, "iloc") and data.ndim > 1):
        raise TypeError(
            f"{name} must hold batches, got a {type(data).__name__}. "
            "To cut columns into batches, pass nn.Batches(dict(columns), batch_size=...)"
        )
    if callable(data) and not takes(data, 1):
        raise TypeError(f"{name} is a function, so it must take one argument: the epoch")
    if isinstance(data, Iterator) and each:
        raise ValueError(
            f"{name} is an iterator, which would be empty after the first {each}. "
            "Pass a list, nn.Batches, or a function of the epoch that makes a new iterator"
        )


def check_batch(loss: Callable[..., Any], batch: Sequence[Any], of_stream: bool = False) -> None:
    if not takes(loss, len(batch)):
        cause = (
            ". If the source yields (x, labels), it has left out the cursor, and the labels were taken for that. "
            "It must yield (batch, cursor), as in ((x, labels), 7)"
        )
        given = "1 argument" if len(batch) == 1 else f"{len(batch)} arguments"
        raise TypeError(
            f"the loss takes {_signature(loss)}, but the batch gives {given}: "
            f"one for each item of a tuple, or one for a dict{cause if of_stream else ''}"
        )


def arguments_of(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, (tuple, list)) and batch:
        return tuple(batch)
    if isinstance(batch, np.ndarray | Mapping):
        return (batch,)
    raise TypeError(
        f"a batch must be a tuple of arrays, one per argument of the loss, or a dict; got {batch!r:.80}"
    )


def copied(batch: Any, static: Set[int | str]) -> tuple[Any, ...]:
    """A batch's arguments, in arrays of their own."""
    arguments = list(arguments_of(batch))
    for k, x in enumerate(arguments):
        if k in static:
            continue
        if type(x) is np.ndarray:
            arguments[k] = x.copy()
        else:
            structure = nested.flatten(x, leaves := list[Any](), nested.holds_arrays)
            arguments[k] = nested.rebuild(structure, list(map(_copy, leaves)))
    return tuple(arguments)


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, float | None):
        with contextlib.suppress(TypeError, ValueError):  # The call raises it again, and names the argument.
            return copy.copy(leaf) if packed(leaf) else as_array(leaf).copy()
    return leaf


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments, so far as its signature tells."""
    try:
        _signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    # A decorator may supply some of the arguments of the function that it wraps.
    return inspect.signature(
        function.forward if isinstance(function, Module) else function, follow_wrapped=False
    )
