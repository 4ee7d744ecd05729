"""Takes batches early while tables are being read from the disk, and has their rows read meanwhile."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ag.backend import Runner
from nn.core.table_param import TableImpl
from nn.training.epoch import arguments_of

Numbered = tuple[int, Any]


class ReadAhead:
    """Tables that are in memory cost it nothing, and then no batch is taken before its time."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._waiting = deque[Numbered]()  # Taken early, and not handed out yet.
        self._left_over = deque[Any]()  # What was waiting when an earlier `fit` stopped.

    def resumed(self, iterator: Iterator[Any], goes_on: bool) -> Iterator[Any]:
        """The batches of an iterator that cannot start again. If it `goes_on`, those taken early come first."""
        while self._waiting:
            self._left_over.appendleft(self._waiting.pop()[1])
        if not goes_on:
            self._left_over.clear()
        return itertools.chain((self._left_over.popleft() for _ in range(len(self._left_over))), iterator)

    def over(
        self, tables: Sequence[TableImpl], loss: Runner, batches: Iterator[Numbered]
    ) -> Iterator[Numbered]:
        self._waiting = deque()
        return self._read(tables, loss, batches) if self._depth and tables else batches

    def _read(
        self, tables: Sequence[TableImpl], loss: Runner, batches: Iterator[Numbered]
    ) -> Iterator[Numbered]:
        waiting, failure = self._waiting, None
        try:
            for number, batch in batches:
                is_cold = any(table.rows.is_cold for table in tables)
                waiting.append((number, _announced(loss, batch) if is_cold else batch))
                while len(waiting) > self._depth * is_cold:
                    yield waiting.popleft()
        except Exception as error:  # It comes after the batches before it, as it would without reading ahead.
            failure = error
        while waiting:
            yield waiting.popleft()
        if failure is not None:
            raise failure


def _announced(loss: Runner, batch: Any) -> Any:
    """Gives a copy, since a generator may fill the same arrays again."""
    with contextlib.suppress(Exception):  # A wrong batch raises when its turn comes.
        batch = tuple(map(copy.copy, arguments_of(batch)))
        loss.prefetch(batch)
    return batch
