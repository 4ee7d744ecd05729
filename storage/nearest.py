"""Exact cosine search: one pass over a table, keeping only the best rows so far."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from ag.native.builtin import Doubles, Matrix, Native
from ag.native.intrinsics import plus

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from storage.table import Table

_BATCH_VALUES = 1 << 19


def nearest(table: Table, key_or_vector: str | int | ArrayLike, k: int = 10) -> list[tuple[Any, float]]:
    """The `k` rows closest in direction to a key's row or a vector, as (key, cosine), best first.

    A key is not its own neighbour. Rows without a direction (zero, or not finite) are left out.
    """
    if (k := operator.index(k)) < 0:
        raise ValueError(f"k must not be negative, but it is {k}")
    is_key = isinstance(key_or_vector, str | int | np.integer)
    query: Any = key_or_vector
    vector = table.get([query])[0] if is_key else query
    direction = _direction(vector, table.dim, f"the row of {query!r}" if is_key else "the vector")

    wanted = k + is_key
    best_keys: list[Any] = []
    best = np.empty(0)
    for keys, rows in table.batches(max(1, min(_BATCH_VALUES // table.dim, 1 << 14))) if k else ():
        cosines = _cosines(rows, direction)
        # NaN, the cosine of a row without a direction, passes no comparison.
        (better,) = np.nonzero(cosines > (best[-1] if len(best) == wanted else -np.inf))
        if len(better):
            best_keys += keys[better].tolist() if isinstance(keys, np.ndarray) else [keys[i] for i in better]
            best = np.concatenate([best, cosines[better]])
            order = np.argsort(-best, kind="stable")[:wanted]
            best_keys, best = [best_keys[i] for i in order], best[order]

    if is_key and not isinstance(query, str):
        query = (int(query) + 2**63) % 2**64 - 2**63  # As the table reads an unsigned key.
    pairs = zip(best_keys, best.clip(-1, 1).tolist(), strict=True)
    return [(key, cosine) for key, cosine in pairs if not (is_key and key == query)][:k]


def _direction(vector: ArrayLike, dim: int, title: str) -> np.ndarray:
    values = np.asarray(vector)
    if values.shape != (dim,) or values.dtype.kind not in "fiu":
        raise ValueError(
            f"nearest takes one key or a vector of {dim} numbers, "
            f"not an array of shape {values.shape} and type {values.dtype}"
        )
    values = values.astype(np.float64)
    largest = np.abs(values).max()
    if not 0 < largest < np.inf:
        raise ValueError(f"{title} is {'zero' if largest == 0 else 'not finite'}, so it has no direction")
    values /= largest
    return values / np.linalg.norm(values)


def _cosines(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
    if rows.dtype == np.float64:  # Only these can overflow or vanish when squared in float64.
        with np.errstate(invalid="ignore"):
            rows = rows / np.abs(rows).max(axis=1, keepdims=True)
    else:
        rows = rows.astype(np.float32, copy=False)
    cosines = np.empty(len(rows))
    _fill_cosines[rows.dtype](rows, direction, cosines)
    return cosines


@Native
def _fill_cosines(rows: Matrix, direction: Doubles, cosines: Doubles) -> None:
    for row in range(len(rows)):
        product = squares = np.float64(0)
        for column in range(rows.shape[1]):
            value = np.float64(rows[row, column])
            product = plus(product, value * direction[column])
            squares = plus(squares, value * value)
        cosines[row] = product / np.sqrt(squares)
