"""The neighbours of one key or vector, by cosine."""

import operator
from typing import Any

import numpy as np

from storage.engine import access
from storage.format.keys import pack
from storage.search.queries import search
from storage.search.rows import Selection


def nearest(selection: Selection, key_or_vector: Any, k: int) -> list[tuple[Any, float]]:
    """A key is not its own neighbour. Rows without a direction (zero, or not finite) are left out."""
    table = selection.table
    if (k := operator.index(k)) < 0:
        raise ValueError(f"k must not be negative, but it is {k}")
    if isinstance(key_or_vector, str | int | np.integer):
        key, title = table.as_keys([key_or_vector]), f"the row of {key_or_vector!r}"
        (vector,), present = access.read(table, pack(key))
        table.check_present(key, present | table.is_padding(key))
    else:
        key, title, vector = [], "the vector", np.asarray(key_or_vector)
    if vector.shape != (table.settings.dim,) or vector.dtype.kind not in "fiu":
        raise ValueError(
            f"nearest takes one key or a vector of {table.settings.dim} numbers, "
            f"not an array of shape {vector.shape} and type {vector.dtype}"
        )
    if not (vector.any() and np.isfinite(vector).all()):
        raise ValueError(f"{title} is {'not finite' if vector.any() else 'zero'}, so it has no direction")
    table.session.reconnect()
    (keys,), (cosines,) = search(selection, vector[None], min(k, table.count), "cosine", [key])
    found = cosines > -np.inf
    return list(zip(keys[found].tolist(), cosines[found].tolist(), strict=True))
