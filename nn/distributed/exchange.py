"""Asking other ranks for what only they have, in the middle of a forward or backward pass.

Collectives need one order on all ranks, but threads come to ask at their own pace, and some never do. So the
threads of a rank wait for each other: when each has asked or has finished, the last to arrive makes one exchange
for all, and serves what the other ranks ask. They go on so until no thread of any rank has asked.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from ag.backend import Barrier
from nn.distributed.communicator import Communicator
from nn.distributed.parcels import Parcel, joined, separated

T = TypeVar("T")

_here = threading.local()


class Order(Protocol):
    """One question to every rank, on behalf of some requests."""

    server: int  # Its place in `Communicator.servers`.

    def question(self, rank: int) -> Parcel: ...

    def take(self, answers: list[list[np.ndarray]]) -> None:
        """Gives the requests their results, from the answer of each rank."""


class Request(Protocol):
    @property
    def group(self) -> Hashable:
        """Requests of one group go in one order."""

    def order(self, group: list[Any], ranks: int) -> Order: ...


class _Abandoned(BaseException):
    """Ends a thread's work after another thread's error, which is the one to report."""


def current(communicator: Communicator, what: str) -> "Exchange":
    """The exchange that this thread takes part in."""
    exchange: Exchange | None = getattr(_here, "exchange", None)
    if exchange is None or exchange.communicator is not communicator:
        raise RuntimeError(
            f"the rows of {what} are spread over the ranks, which must be ready to serve them. "
            "Use the model in a Trainer that has comm=, or inside `with store.serving():` on all ranks"
        )
    return exchange


def without_exchange(items: Iterator[T]) -> Iterator[T]:
    """A request while making a batch would wait for threads that are waiting for their own batch."""
    while True:
        exchange, _here.exchange = getattr(_here, "exchange", None), None
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            _here.exchange = exchange
        yield item


class Exchange:
    """Each of `threads` threads, on every rank, runs its work inside `participating`. That can be done many times."""

    def __init__(self, communicator: Communicator, threads: int) -> None:
        self.communicator, self._barrier = communicator, Barrier(threads)
        self._requests: list[Request] = []
        self._failed = self._broken = self._over = False
        self._thread = threading.local()

    @property
    def batch(self) -> int | None:
        """The number of the batch that the calling thread is training on, if it is training."""
        return getattr(self._thread, "batch", None)

    @batch.setter
    def batch(self, number: int) -> None:
        self._thread.batch = number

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

    def ask(self, request: Request) -> None:
        """Returns once the request has its result."""
        self._requests.append(request)
        self._wait()

    def _wait(self) -> None:
        if not self._broken:
            self._barrier.wait(self._exchange)
        if self._broken:
            raise _Abandoned

    def _exchange(self) -> None:
        communicator, ranks = self.communicator, range(self.communicator.size)
        requests, self._requests, self._broken = self._requests, [], True
        if self._failed:
            return
        groups = defaultdict(list)
        for request in requests:
            groups[request.group].append(request)
        orders = [group[0].order(group, len(ranks)) for group in groups.values()]
        questions = [joined([(order.server, order.question(rank)) for order in orders]) for rank in ranks]
        asked = communicator.exchange("asking for rows or products", questions if orders else [])
        if asked:
            replies = communicator.exchange("answering", list(map(self._serve, asked)))
            for order, *answers in zip(orders, *map(separated, replies), strict=True):
                order.take([answer for _, answer in answers])
        self._over, self._broken = not asked, False

    def _serve(self, parcel: list[np.ndarray]) -> Parcel:
        answers = []
        for number, question in separated(parcel):
            if (serve := self.communicator.servers[number]()) is None:
                raise RuntimeError(
                    "another rank is using a store or a SplitLinear that this rank has dropped"
                )
            answers.append((number, serve(question)))
        return joined(answers)
