"""The neighbours of one key or vector, by cosine."""

import operator
from typing import Any

import numpy as np

from storage.engine import access
from storage.engine.table_rows import Rows
from storage.format.keys import pack
from storage.search.queries import search


def nearest(rows: Rows, key_or_vector: Any, k: int) -> list[tuple[Any, float]]:
    """A key is not its own neighbour. Rows without a direction (zero, or not finite) are left out."""
    if (k := operator.index(k)) < 0:
        raise ValueError(f"k must not be negative, but it is {k}")
    if isinstance(key_or_vector, str | int | np.integer):
        key, title = rows.as_keys([key_or_vector]), f"the row of {key_or_vector!r}"
        (vector,), present = access.read(rows, pack(key))
        rows.check_present(key, present | rows.is_padding(key))
    else:
        key, title, vector = [], "the vector", np.asarray(key_or_vector)
    if vector.shape != (rows.settings.dim,) or vector.dtype.kind not in "fiu":
        raise ValueError(
            f"nearest takes one key or a vector of {rows.settings.dim} numbers, "
            f"not an array of shape {vector.shape} and type {vector.dtype}"
        )
    if not (vector.any() and np.isfinite(vector).all()):
        raise ValueError(f"{title} is {'not finite' if vector.any() else 'zero'}, so it has no direction")
    rows.session.reconnect()
    (keys,), (cosines,) = search(rows, vector[None], min(k, rows.count), "cosine", [key])
    found = cosines > -np.inf
    return list(zip(keys[found].tolist(), cosines[found].tolist(), strict=True))
