"""Checks the queries of a search, hands them to the kernels in groups, and collects the answers."""

import ctypes
import functools
import reprlib
import weakref
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ag.kernels import vectors
from ag.native.jit import part_kernel
from ag.native.memory import address, aligned_bytes
from ag.native.threads import pool
from storage.engine.open_table import OpenTable
from storage.format.keys import KeyList, decode_keys, pack
from storage.format.settings import Settings, one_of, whole_number
from storage.format.values import read_type
from storage.rows.scan import RowSpan, Scan
from storage.search import heaps, job, kernels, ties, tiles

_HEAP_ENTRIES = 1 << 20  # The heaps of one group of queries have at most so many entries, of 24 bytes each.
_GROUP_VALUES = 1 << 17  # A group's queries stay in the second cache.
# A part does between so many multiplications. The upper bound keeps Ctrl-C from waiting long.
_LEAST_WORK, _MOST_WORK = 1 << 22, 1 << 32
_MEMORY_BOUND = 16  # Reading a row takes as long as multiplying it with so many queries.
_MOST_PANEL_DIM = 1 << 16
_BELOW_ANY_COSINE = -4  # Every row passes this threshold, except one of zeros.

_part_kernel = functools.cache(lambda dtype: part_kernel(kernels.search_part, dtype))


def search(
    table: OpenTable, queries: ArrayLike, k: int, metric: str, exclude: Iterable[Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    queries, k = _checked(table, queries), whole_number("k", k, 0)
    kind = job.METRICS.index(one_of("metric", metric, job.METRICS))
    excluded = None if exclude is None else _exclusions(table, exclude, len(queries))
    if k == 0:
        return _best(table, queries, 0, kind, excluded)
    version = table.quick_version()
    keys, scores = _best(table, queries, k + 1, kind, excluded)
    return ties.without_last_place(keys, scores, lambda: _repeater(table, version, queries, kind, excluded))


def _repeater(
    open_table: OpenTable, version: str, queries: np.ndarray, kind: int, excluded: list[KeyList] | None
) -> ties.Search:
    """It has copies of the arguments, which the caller may change, and does not keep the table alive."""
    table, queries, excluded = (
        weakref.ref(open_table),
        queries.copy(),
        excluded and [keys.copy() for keys in excluded],
    )

    def search_again(number: int, k: int) -> ties.Answers:
        if (open_table := table()) is not None:
            own = slice(number, number + 1)
            answers = _best(open_table, queries[own], k, kind, excluded and excluded[own])
            if open_table.quick_version() == version:
                return answers
        raise ValueError(
            "its answer ends inside a tie, and the rest of that cannot be found any more. "
            "Measure the answers before the table changes or is closed"
        )

    return search_again


def _best(
    table: OpenTable, queries: np.ndarray, k: int, kind: int, excluded: list[KeyList] | None
) -> ties.Answers:
    with table.session.lock().exclusive:  # Neither `close` nor `refresh` may come between these.
        scan, settings = table.open_scan(), table.settings
        spans = None if scan is None else scan.spans()
    has_text = settings.key_type == "str"
    keys = np.full((len(queries), k), None if has_text else -1, object if has_text else np.int64)
    scores = np.full((len(queries), k), -np.inf)
    if scan is not None and spans is not None and (k := min(k, scan.count)):
        work = scan.count * settings.dim * max(len(queries), _MEMORY_BOUND)
        parts = min(pool.get_num_threads(), len(spans), 1 + work // _LEAST_WORK)
        if parts > 1:
            pool.enable()
        size = max(1, min(_HEAP_ENTRIES // (k * parts), max(_GROUP_VALUES // settings.dim & -64, 64), 1024))
        # A query of zeros has no cosine with any row.
        asking = np.flatnonzero(queries.any(axis=1)) if kind == job.COSINE else np.arange(len(queries))
        for start in range(0, len(asking), size):
            which = asking[start : start + size]
            group = _Group(table, settings, queries[which].astype(np.float64, order="C"), k, kind, parts)
            group.exclude([[]] * len(which) if excluded is None else [excluded[i] for i in which])
            keys[which, :k], scores[which, :k] = group.run(scan, spans)
    return keys, -scores if kind == job.L2 else scores


def _checked(table: OpenTable, queries: ArrayLike) -> np.ndarray:
    array, dim = np.asarray(queries), table.settings.dim
    if array.dtype.kind not in "biuf":
        raise TypeError(f"queries must be real numbers, got {array.dtype}; `get` gives the rows of keys")
    if array.shape == (0,):
        array = array.reshape(0, dim)
    if array.shape[1:] != (dim,):
        hint = "; for one query pass [query]" if array.shape == (dim,) else ""
        raise ValueError(f"{table.what} takes queries of shape (n, {dim}), got {array.shape}{hint}")
    if not (finite := np.isfinite(array).all(axis=1)).all():
        raise ValueError(f"query {finite.argmin()} is not finite")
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


def _directions(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors, and the reciprocals of the lengths. A query of zeros stays as it is."""
    largest = np.abs(queries).max(axis=1, keepdims=True)
    largest[largest == 0] = 1
    scaled = queries / largest
    lengths = np.maximum(np.sqrt((scaled * scaled).sum(axis=1, keepdims=True)), 1)
    return scaled / lengths, (1 / largest / lengths)[:, 0]


def _aligned(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Group:
    """Queries that share one pass over the table. It keeps alive the arrays whose addresses the job holds."""

    def __init__(
        self, table: OpenTable, settings: Settings, queries: np.ndarray, k: int, metric: int, parts: int
    ) -> None:
        (count, dim), dtype = queries.shape, read_type(settings.dtype)
        self._open_table, self._dtype, self._arrays = table, dtype, dict[str, np.ndarray]()
        self._work_per_row = dim * max(count, _MEMORY_BOUND)
        native = self._native = job.SearchJob.blank()
        native.dim, native.metric, native.k, native.query_count, native.parts = dim, metric, k, count, parts
        native.stored = {"float16": tiles.HALVES, "int8": tiles.BYTES}.get(settings.dtype, tiles.FLOATS)
        native.has_text = settings.key_type == "str"
        self._give("scores", np.full((parts, count, k + 1), -np.inf))
        keys = np.empty((parts, count, k + 1), job.HeapKey.dtype)
        keys["key"] = keys["length"] = job.VACANT
        self._give("keys", keys)

        lanes = vectors.BYTES // dtype.itemsize
        width = (
            0 if count <= 2 or dim > _MOST_PANEL_DIM else lanes if count <= 2 * lanes else tiles.WIDE * lanes
        )
        padded = count + -count % max(width, lanes)
        with np.errstate(all="ignore"):
            rough = np.zeros((padded if width else count, dim), dtype)
            rough[:count] = self._scale(queries, metric)
        self._give(
            "rough_queries", _aligned(rough.reshape(-1, width, dim).swapaxes(1, 2) if width else rough)
        )
        block = tiles.TILE_ROWS if width and dim > 4096 else job.MOST_BLOCK_ROWS
        items = job.THRESHOLDS + padded + dim * (1 + block * (width > 0)) * (native.stored != tiles.FLOATS)
        scratch = np.full((parts, items + -items % lanes + 2 * lanes), np.inf, dtype)
        scratch[:, job.THRESHOLDS : job.THRESHOLDS + count] = (
            _BELOW_ANY_COSINE if metric == job.COSINE else -np.inf
        )
        self._give("scratch", _aligned(scratch))
        native.panel_width, native.block_rows, native.threshold_items = width, block, padded
        native.scratch_items = scratch.shape[1]

    def _give(self, field: str, array: np.ndarray) -> None:
        self._arrays[field] = array
        setattr(self._native, field, address(array))

    def _scale(self, queries: np.ndarray, metric: int) -> np.ndarray:
        """Gives the queries for the bounds, and sets how a score compares with those."""
        error = (queries.shape[1] + 16) * np.finfo(self._dtype).eps
        scaling, rough = np.zeros(len(queries), job.Scaling.dtype), queries
        if metric == job.L2:  # A bound is on `query @ row - row @ row / 2`.
            squares = (queries * queries).sum(axis=1)
            scaling["factor"] = 0.5
            scaling["shift"] = np.where(squares < kernels.HUGE, (0.5 - np.float64(error)) * squares, -np.inf)
        else:
            rough, reciprocals = _directions(queries)
            scaling["factor"] = (
                1 if metric == job.COSINE else np.where(reciprocals < np.inf, reciprocals, np.nan)
            )
        self._give("exact_queries", rough if metric == job.COSINE else queries)
        self._give("scaling", scaling)
        self._native.rounding = float(error)
        return rough

    def exclude(self, lists: list[KeyList]) -> None:
        lengths = list(map(len, lists))
        if self._native.has_text:
            keys = pack([key for each in lists for key in each])
        else:
            keys = pack(np.concatenate([np.empty(0, np.int64), *filter(len, lists)]))
        keys = keys.take(np.lexsort((keys.tags, np.repeat(np.arange(len(lists)), lengths))))
        self._give("excluded_starts", np.cumsum([0, *lengths]))
        for field, array in zip(("excluded_tags", "excluded_spans", "excluded_text"), keys, strict=True):
            self._give(field, array)

    def run(self, scan: Scan, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The keys and scores, both (queries, k)."""
        native, table, kernel = self._native, self._open_table, _part_kernel(self._dtype)
        self._give("spans", spans)
        step = (
            max(1, _MOST_WORK // (self._work_per_row * int(spans[:, RowSpan.word_of("row_count")].max())))
            * native.parts
        )
        for first in range(0, len(spans), step):
            native.next_span, native.last_span = first, min(first + step, len(spans))
            damaged = kernels.run_parts.call(kernel, native.address)
            table.session.check_open()
            if damaged:
                raise scan.view.damaged(f"a key of {table.what} lies outside its blob")
        heaps.merge_and_sort.call(native.address)
        entries, scores = self._arrays["keys"][0, :, :-1], self._arrays["scores"][0, :, :-1]
        keys = self._texts(entries) if native.has_text else entries["key"]
        table.session.check_open()
        scan.view.check()
        return keys, scores

    def _texts(self, entries: np.ndarray) -> np.ndarray:
        keys, found = np.full(entries.shape[:2], None, object), entries["length"] != job.VACANT
        texts = map(ctypes.string_at, entries["key"][found].tolist(), entries["length"][found].tolist())
        keys[found] = decode_keys(texts, self._open_table.where)
        return keys
