"""Checks the queries of a search, hands them to the kernels in groups, and collects the answers."""

import ctypes
import functools
import reprlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ag.native.jit import part_kernel
from ag.native.memory import address
from ag.native.threads import pool
from storage.engine.open_table import OpenTable
from storage.format.blobs import View
from storage.format.keys import KeyList, decode_keys, pack
from storage.format.settings import one_of, whole_number
from storage.search import heaps, job, kernels, preparing, ties
from storage.search.rows import Rows, Selection

_HEAP_ENTRIES = 1 << 20  # The heaps of one group of queries have at most so many entries, of 24 bytes each.
_GROUP_VALUES = 1 << 17  # A group's queries stay in the second cache.
# A part does between so many multiplications. The upper bound keeps Ctrl-C from waiting long.
_LEAST_WORK, _MOST_WORK = 1 << 22, 1 << 32
_MEMORY_BOUND = 16  # Reading a row takes as long as multiplying it with so many queries.


@functools.cache
def _kernels(dtype: np.dtype) -> tuple[Callable[..., int], Callable[..., int], int]:
    return preparing.words_needed[dtype], preparing.begin[dtype], part_kernel(kernels.search_part, dtype)


def search(
    selection: Selection, queries: ArrayLike, k: int, metric: str, exclude: Iterable[Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    table = selection.table
    queries, k = _checked(table, queries), k if type(k) is int and k >= 0 else whole_number("k", k, 0)
    kind = job.METRICS.index(one_of("metric", metric, job.METRICS))
    excluded = None if exclude is None else _exclusions(table, exclude, len(queries))
    rows, view = selection.rows()
    keys, scores, is_cut = _best(table, rows, view, queries, k, kind, excluded)
    if is_cut is not None:
        ties.remember(scores, is_cut, _repeater(selection, rows.version, queries, kind, excluded))
    return keys, scores


def _repeater(
    selection: Selection, version: str, queries: np.ndarray, kind: int, excluded: list[KeyList] | None
) -> ties.Search:
    """It has copies of the arguments, which the caller may change, and does not keep the table alive."""
    table, keys = weakref.ref(selection.table), selection.keys
    queries, excluded = queries.copy(), excluded and [each.copy() for each in excluded]

    def search_again(number: int, k: int) -> ties.Answers:
        if (open_table := table()) is not None:
            own, (rows, view) = slice(number, number + 1), Selection(open_table, keys).rows()
            if rows.version == version:
                return _best(open_table, rows, view, queries[own], k, kind, excluded and excluded[own])[:2]
        raise ValueError(
            "its answer ends inside a tie, and the rest of that cannot be found any more. "
            "Measure the answers before the table changes or is closed"
        )

    return search_again


def _best(
    table: OpenTable, rows: Rows, view: View | None,
    queries: np.ndarray, k: int, kind: int, excluded: list[KeyList] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:  # fmt: skip
    """The keys and the scores; and if any answer ends in a tie, which of them are cut off within it."""
    count, dim = queries.shape
    words_needed, begin, kernel = _kernels(rows.dtype)
    parts, size = 1 + rows.count * dim * max(count, _MEMORY_BOUND) // _LEAST_WORK, 1
    if parts > 1 and (parts := min(parts, pool.get_num_threads(), len(rows.spans))) > 1:
        pool.enable()
    if count > 1:
        fitting = _HEAP_ENTRIES // ((min(k, rows.count) + 1) * parts)
        size = max(1, min(fitting, max(_GROUP_VALUES // dim & -64, 64), 1024, count))
    step = (_MOST_WORK // (rows.longest_span * dim * max(size, _MEMORY_BOUND)) or 1) * parts
    keys, scores, is_cut = np.empty((count, k), np.int64), np.empty((count, k)), np.empty(count, np.bool_)
    lengths, has_tie = np.empty_like(keys) if rows.has_text else None, False
    room = np.empty(words_needed(rows.address, size, k, parts), np.int64)
    for first in range(0, count, size):  # Each group of queries shares one pass over the rows.
        group = queries[first : first + size].astype(np.float64, "C")
        left_out = (
            _Excluded(excluded[first : first + size], rows.has_text) if excluded and rows.count else None
        )
        at = begin(room, rows.address, group, k, kind, parts, left_out.address if left_out else 0)
        for span in range(0, len(rows.spans), step):
            is_damaged = kernels.run_parts.call(kernel, at, span, step)
            if view is not None:
                table.session.check_open()
                if is_damaged:
                    raise view.damaged(f"a key of {table.what} lies outside its blob")
        has_tie |= heaps.write_answers.call(
            at, first, keys, scores, is_cut, 0 if lengths is None else address(lengths)
        )
    if lengths is not None:
        keys = _texts(table, keys, lengths)
    if view is not None:
        table.session.check_open()
        view.check()
    return keys, scores, is_cut if has_tie else None


def _texts(table: OpenTable, addresses: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    keys, found = np.full(addresses.shape, None, object), lengths != job.VACANT
    keys[found] = decode_keys(
        map(ctypes.string_at, addresses[found].tolist(), lengths[found].tolist()), table.where
    )
    return keys


def _checked(table: OpenTable, queries: ArrayLike) -> np.ndarray:
    array, dim = np.asarray(queries), table.settings.dim
    if array.dtype.kind not in "biuf":
        raise TypeError(f"queries must be real numbers, got {array.dtype}; `get` gives the rows of keys")
    if array.shape == (0,):
        array = array.reshape(0, dim)
    if array.shape[1:] != (dim,):
        hint = "; for one query pass [query]" if array.shape == (dim,) else ""
        raise ValueError(f"{table.what} takes queries of shape (n, {dim}), got {array.shape}{hint}")
    if np.count_nonzero(finite := np.isfinite(array)) < array.size:
        raise ValueError(f"query {finite.all(axis=1).argmin()} is not finite")
    return array


def _exclusions(table: OpenTable, exclude: Iterable[Any], count: int) -> list[KeyList]:
    if isinstance(exclude, str | bytes | Mapping | Set) or not isinstance(exclude, Iterable):
        raise TypeError(f"exclude must have a list of keys for each query, got {reprlib.repr(exclude)}")
    lists = [table.as_keys(_without_padding(keys)) for keys in exclude]
    if len(lists) != count:
        raise ValueError(
            f"exclude must have a list of keys for each of the {count} queries, got {len(lists)}"
        )
    return lists


def _without_padding(keys: Any) -> Any:
    """An earlier answer can be excluded as it is, although a short one of strings is padded with None."""
    if isinstance(keys, np.ndarray) and keys.dtype == object:
        keys = keys.tolist()
    return [key for key in keys if key is not None] if isinstance(keys, list) else keys


class _Excluded:
    """A `job.Exclusions`, with the arrays that it points into."""

    def __init__(self, lists: list[KeyList], has_text: bool) -> None:
        lengths = list(map(len, lists))
        if has_text:
            keys = pack([key for each in lists for key in each])
        else:
            keys = pack(np.concatenate([np.empty(0, np.int64), *filter(len, lists)]))
        keys = keys.take(np.lexsort((keys.tags, np.repeat(np.arange(len(lists)), lengths))))
        self._arrays = np.cumsum([0, *lengths]), *keys
        starts, tags, spans, text = map(address, self._arrays)
        self._native = job.Exclusions.new(starts=starts, tags=tags, spans=spans, text=text)
        self.address = self._native.address
