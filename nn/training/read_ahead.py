"""Takes batches early while tables are being read from the disk, and has their rows read meanwhile."""

import contextlib
import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ag.backend import Runner, nested
from nn.core.table_param import TableImpl
from nn.training.data import Data, arguments_of

Numbered = tuple[int, Any]


@dataclasses.dataclass
class _Failure:
    """What the batches raised. It comes after the batches before it, as it would without reading ahead."""

    error: Exception


class ReadAhead:
    """Keeps up to `depth` batches waiting while a table is cold. Otherwise no batch is taken before its time."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._waiting = deque[Numbered]()  # Taken early, and not handed out yet.
        self._is_of_iterator = False
        self._left_over = deque[Any]()  # What was waiting when a `fit` on an iterator stopped.

    def begin(self, batches: Data, goes_on: bool) -> Data:
        """The batches for a `fit`. If they are an iterator that `goes_on`, those taken early from it come first."""
        while self._waiting and self._is_of_iterator:
            self._left_over.appendleft(self._waiting.pop()[1])
        self._waiting, self._is_of_iterator = deque(), isinstance(batches, Iterator)
        if not isinstance(batches, Iterator):
            return batches
        if not goes_on:
            self._left_over.clear()
        return itertools.chain((self._left_over.popleft() for _ in range(len(self._left_over))), batches)

    def over(
        self, tables: Sequence[TableImpl], loss: Runner, batches: Iterator[Numbered]
    ) -> Iterator[Numbered]:
        return self._read(tables, loss, batches) if self.depth and tables else batches

    def _read(
        self, tables: Sequence[TableImpl], loss: Runner, batches: Iterator[Numbered]
    ) -> Iterator[Numbered]:
        waiting, has_more = self._waiting, True
        while has_more or waiting:
            depth = self.depth * any(table.rows.is_cold for table in tables)
            while has_more and len(waiting) <= depth:
                try:
                    number, batch = next(batches)
                    waiting.append((number, _announced(loss, batch) if depth else batch))
                except StopIteration:
                    has_more = False
                except Exception as error:
                    waiting.append((-1, _Failure(error)))
                    has_more = False
            if waiting and isinstance(waiting[0][1], _Failure):
                raise waiting.popleft()[1].error
            if waiting:
                yield waiting.popleft()


def _announced(loss: Runner, batch: Any) -> Any:
    """Gives a copy, since a generator may fill the same arrays again."""
    with contextlib.suppress(Exception):  # A wrong batch raises when its turn comes.
        batch = tuple(x if k in loss.static else _copied(x) for k, x in enumerate(arguments_of(batch)))
        loss.prefetch(batch)
    return batch


def _copied(argument: Any) -> Any:
    structure = nested.flatten(argument, leaves := list[Any](), nested.holds_arrays)
    return nested.rebuild(structure, list(map(copy.copy, leaves)))
