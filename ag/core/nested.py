"""Takes nested tuples, lists and dicts apart into their leaves, and puts them together again."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Branch(NamedTuple):
    kind: type  # `dict`, `list`, `tuple`, or a class that takes the items one by one, as that of a named tuple does.
    keys: tuple[Any, ...]  # Those of a dict.
    children: tuple["Structure", ...]


Structure: TypeAlias = Branch | int  # A leaf is its index among the leaves. Structures can be hashed.


def is_container(x: Any) -> bool:
    return isinstance(x, tuple | list | Mapping)


def holds_arrays(x: Any) -> bool:
    """Whether `x` is a container of values. A list of numbers or strings, however deep, is one value instead.

    So is such a list with a None in it: that is a column with a missing value, which must be reported as one.
    """
    if not isinstance(x, tuple | list):
        return isinstance(x, Mapping)
    every = set(map(type, x))
    if every == {list} and set(map(type, itertools.chain.from_iterable(x))) <= {int, float, str}:
        return False  # This spares a call for each row.
    kinds = {kind for kind in every if not issubclass(kind, int | float | str | np.generic)}
    if kinds == {type(None)} != every and isinstance(x, list):
        return False
    if any(kind is type(None) or issubclass(kind, Mapping) or hasattr(kind, "__array__") for kind in kinds):
        return True
    return bool(kinds) and any(map(holds_arrays, x))


def flatten(x: Any, leaves: list[Any], is_branch: Callable[[Any], bool] = is_container) -> Structure:
    """Appends the leaves of `x` to `leaves`."""
    if type(x) is np.ndarray or not is_branch(x):
        leaves.append(x)
        return len(leaves) - 1
    if isinstance(x, Mapping):
        return Branch(dict, tuple(x), tuple([flatten(each, leaves, is_branch) for each in x.values()]))
    is_plain_tuple = isinstance(x, tuple) and not hasattr(x, "_fields")
    kind = list if isinstance(x, list) else tuple if is_plain_tuple else type(x)
    return Branch(kind, (), tuple([flatten(each, leaves, is_branch) for each in x]))


def rebuild(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    kind, keys, children = structure
    items = [leaves[child] if isinstance(child, int) else rebuild(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (tuple, list) else kind(*items)


def paths(structure: Structure) -> Iterator[tuple[int, str]]:
    """Each leaf with the subscripts that lead to it, such as "['user'][0]"."""
    if isinstance(structure, int):
        yield structure, ""
        return
    for key, child in zip(structure.keys or itertools.count(), structure.children, strict=False):
        yield from ((leaf, f"[{key!r}]{rest}") for leaf, rest in paths(child))


def leaves_of(x: Any, is_branch: Callable[[Any], bool] = is_container) -> list[Any]:
    flatten(x, leaves := list[Any](), is_branch)
    return leaves


def loss_of(results: Any) -> Any:
    """The first leaf, except that a dict's "loss" comes before its other items."""
    while is_container(results) and len(results):
        if isinstance(results, Mapping):
            results = results["loss" if "loss" in results else next(iter(results))]
        else:
            results = results[0]
    return results
