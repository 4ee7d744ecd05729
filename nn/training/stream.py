"""A source of batches that says, with each batch, where it would go on after it."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Source = Callable[[Any], Iterable[tuple[Any, Any]]]


class Stream:
    """The batches of one call of a source. A cursor is kept as JSON text, since the source may change its object."""

    def __init__(self, pairs: Iterable[Any]) -> None:
        if not isinstance(pairs, Iterable):
            raise TypeError(f"the source must yield (batch, cursor), but it returned {pairs!r:.80}")
        self._pairs = pairs
        self.cursors: dict[int, str] = {}  # By a batch's number, until the batch has been computed.

    def numbered(self, start: int, stride: int = 1) -> Iterator[tuple[int, Any]]:
        for k, pair in enumerate(self._pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"the source must yield (batch, cursor), as in ((x, y), 7); got {pair!r:.80}")
            self.cursors[start + k * stride] = json.dumps(_plain(pair[1]))
            yield start + k * stride, pair[0]


def _plain(cursor: Any) -> Any:
    if isinstance(cursor, np.generic):
        cursor = cursor.item()
    if isinstance(cursor, list | tuple):
        return list(map(_plain, cursor))
    if isinstance(cursor, dict):
        # JSON would turn 0 into "0", and a source that then missed its key would start again.
        if not all(isinstance(key, str) for key in cursor):
            raise TypeError(f"the keys of a cursor must be str, as in JSON; got {cursor!r:.80}")
        return {key: _plain(value) for key, value in cursor.items()}
    if not isinstance(cursor, str | int | float | None):
        raise TypeError(
            f"a cursor must be a JSON value, got {type(cursor).__name__}; "
            "the source must yield (batch, cursor), as in ((x, y), 7)"
        )
    return cursor
