"""Takes batches early while tables are being read from the disk, and has their rows read meanwhile."""

import contextlib
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from ag import Compiled
from nn.core.table_param import TableParam
from nn.training.batches import is_fixed
from nn.training.data import arguments_of
from nn.training.feed import Numbered

_USUAL_DEPTH = 4
_PATIENCE = 0.2  # In seconds. The reading may have been dropped, since it is only advice.


class ReadAhead:
    """Keeps up to `depth` batches waiting while a table is cold. Otherwise no batch is taken before its time.

    Without a depth it does so only for fixed batches. Others may depend on the training, or be gone once taken.
    """

    def __init__(self, depth: int | None) -> None:
        self.depth = depth

    def over(
        self, tables: Sequence[TableParam], loss: Compiled[Any], pairs: Numbered, origin: object
    ) -> Numbered:
        depth = _USUAL_DEPTH if self.depth is None and is_fixed(origin) else self.depth
        return _read(depth, tables, loss, pairs) if depth and tables else pairs


def _read(depth: int, tables: Sequence[TableParam], loss: Compiled[Any], pairs: Numbered) -> Numbered:
    waiting, failure = deque[tuple[tuple[int, Any], set[Any]]](), None
    try:
        for pair in pairs:
            reads = set()
            if is_cold := any(table._open_table.is_cold for table in tables):
                with contextlib.suppress(Exception):  # A wrong batch raises when its turn comes.
                    loss.prefetch(*arguments_of(pair[1]))
                    reads = {table._open_table.session.prefetcher.newest for table in tables} - {None}
            waiting.append((pair, reads))
            while len(waiting) > (depth if is_cold else 0):
                yield _when_read(*waiting.popleft())
    except Exception as error:
        failure = error  # It comes after the batches before it, as it would without reading ahead.
    yield from itertools.starmap(_when_read, waiting)
    if failure is not None:
        raise failure


def _when_read(pair: tuple[int, Any], reads: set[Any]) -> tuple[int, Any]:
    """A step that overtook the reading ahead would ask the disk for the same rows again, and take its processor."""
    for done in reads:
        done.wait(_PATIENCE)
    return pair
