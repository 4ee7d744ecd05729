"""Fetching rows from the ranks that own them.

Collectives need one order on all ranks, but threads meet lookups at their own pace, and some meet none. So the
threads of a rank wait for each other: when each has asked for rows or has finished, the last to arrive makes
one exchange for all. They go on so until no thread of any rank has asked.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from ag.backend import Barrier
from nn.core.table_param import TableImpl
from nn.distributed import keys as wire
from nn.distributed.communicator import Communicator
from storage.backend import KeyList, access, rows_of

T = TypeVar("T")

Fetched = tuple[np.ndarray, np.ndarray]  # Rows, and which of them are present.

_here = threading.local()


@dataclasses.dataclass
class _Request:
    shard: int
    entry: TableImpl
    keys: KeyList
    create: bool
    answer: Fetched | None = None


class _Abandoned(BaseException):
    """Ends a thread's work after another thread's error, which is the one to report."""


def ask(communicator: Communicator, shard: int, entry: TableImpl, keys: KeyList, create: bool) -> Fetched:
    exchange: LookupExchange | None = getattr(_here, "exchange", None)
    if exchange is None or exchange.communicator is not communicator:
        raise RuntimeError(
            f"the rows of {entry.label} are spread over the ranks, which must be ready to serve them. "
            "Use the model in a Trainer that has comm=, or inside `with store.serving():` on all ranks"
        )
    return exchange.ask(_Request(shard, entry, keys, create))


def without_lookups(items: Iterator[T]) -> Iterator[T]:
    """A lookup while making a batch would wait for threads that are waiting for their own batch."""
    while True:
        exchange, _here.exchange = getattr(_here, "exchange", None), None
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            _here.exchange = exchange
        yield item


class LookupExchange:
    """Each of `threads` threads, on every rank, runs its work inside `participating`. That can be done many times."""

    def __init__(self, communicator: Communicator, threads: int) -> None:
        self.communicator, self._barrier = communicator, Barrier(threads)
        self._requests: list[_Request] = []
        self._failed = self._broken = self._over = False

    @contextlib.contextmanager
    def participating(self) -> Iterator[None]:
        """After an exception in one thread, the others leave this quietly, with their work undone."""
        outer, _here.exchange = getattr(_here, "exchange", None), self
        try:
            yield
            self._wait()
            while not self._over:
                self._wait()
        except _Abandoned:
            pass
        except BaseException:
            if not self._broken:
                self._failed = True
                self._barrier.wait(self._exchange)
            raise
        finally:
            _here.exchange = outer

    def ask(self, request: _Request) -> Fetched:
        self._requests.append(request)
        self._wait()
        assert request.answer is not None
        return request.answer

    def _wait(self) -> None:
        if not self._broken:
            self._barrier.wait(self._exchange)
        if self._broken:
            raise _Abandoned

    def _exchange(self) -> None:
        requests, self._requests, self._broken = self._requests, [], True
        if self._failed:
            return
        alike = defaultdict(list)
        for request in requests:
            alike[request.entry, request.create, type(request.keys)].append(request)
        orders = [_Order(group, self.communicator.size) for group in alike.values()]
        parcels = [
            [part for order in orders for part in order.parcel(r)] for r in range(self.communicator.size)
        ]
        asked = self.communicator.exchange("asking for rows", parcels if orders else [])
        if asked:
            answers = self.communicator.exchange(
                "answering with rows", [self._serve(parcel) for parcel in asked]
            )
            for k, order in enumerate(orders):
                order.answer([parcel[2 * k : 2 * k + 2] for parcel in answers])
        self._over, self._broken = not asked, False

    def _serve(self, parcel: list[np.ndarray]) -> list[np.ndarray]:
        answer: list[np.ndarray] = []
        for start in range(0, len(parcel), 4):
            head, name, numbers, text = parcel[start : start + 4]
            number, create = head.view(np.int64).tolist()
            shard = self.communicator.shards[number].store()
            if shard is None:
                raise RuntimeError("another rank asked for rows of a store that this rank has dropped")
            rows = rows_of(shard.table(wire.decode(name)))
            answer += access.fetch(rows, rows.as_keys(wire.arrived(numbers, text)), bool(create))
        return answer


def _distinct(parts: list[Any]) -> tuple[KeyList, np.ndarray]:
    """The keys of all parts without repeats, and the place of each key among them."""
    if not isinstance(parts[0], list):
        return np.unique(np.concatenate(parts), return_inverse=True)
    keys = list(itertools.chain(*parts))
    places = dict(zip(dict.fromkeys(keys), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))


class _Order:
    """What several threads want from one table, with each key once."""

    def __init__(self, requests: list[_Request], ranks: int) -> None:
        first, self._requests = requests[0], requests
        self._entry, keys, self._places = first.entry, first.keys, None
        if len(requests) > 1:
            keys, self._places = _distinct([request.keys for request in requests])
        self._count, self._routes = len(keys), wire.route(keys, ranks)
        name = wire.encode(first.entry.table.name)
        self._head: list[np.ndarray] = [np.array([first.shard, first.create], np.int64), name]

    def parcel(self, rank: int) -> list[np.ndarray]:
        return self._head + self._routes[rank][1]

    def answer(self, parts: list[list[np.ndarray]]) -> None:
        rows = np.empty((self._count, self._entry.table.dim), self._entry.dtype)
        present = np.empty(self._count, np.bool_)
        for (places, _), (values, flags) in zip(self._routes, parts, strict=True):
            rows[places] = values.view(rows.dtype).reshape(len(places), rows.shape[1])
            present[places] = flags
        if self._places is None:
            self._requests[0].answer = rows, present
            return
        start = 0
        for request in self._requests:
            own = self._places[start : start + len(request.keys)]
            request.answer = rows[own], present[own]
            start += len(own)
