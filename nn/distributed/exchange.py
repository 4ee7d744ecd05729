"""Asking other ranks for what only they have, in the middle of a forward or backward pass.

Collectives need one order on all ranks, but threads come to ask at their own pace, and some never do. So the
threads of a rank wait for each other: when each has asked or has finished, the last to arrive makes one exchange
for all, and serves what the other ranks ask. A rank whose threads have all finished *concludes*: it sends what it has
to say at the end, and goes on serving until no rank has asked.
"""

import contextlib
import functools
import pickle
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ag.backend import Barrier
from nn.distributed.communicator import Communicator
from nn.distributed.lookups import RowFetcher
from nn.distributed.messages import ASKING, CLOSING, IDLE, Message, opened
from nn.sparse.sources import TableRows

T = TypeVar("T")

_ASKING = "asking for rows or products, or ending a round"
_here = threading.local()


class Question(Protocol):
    """A question to every rank, which Python answers."""

    server: int  # Its place in `Communicator.servers`.
    answers: list[Any]

    def to(self, rank: int) -> Any: ...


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


def fetch(communicator: Communicator, lookups: Sequence[TableRows]) -> None:
    """Returns once the lookups, which have their requests, have their rows."""
    exchange = current(communicator, lookups[0].trainable._label)
    exchange._lookups += lookups
    exchange._wait()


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
    """Each of `threads` threads, on every rank, runs its work inside `participating`. That can be done many times.

    With `concludes`, leaving that block concludes. Otherwise the caller has to, after each time.
    """

    def __init__(self, communicator: Communicator, threads: int, *, concludes: bool = True) -> None:
        self.communicator, self._barrier, self._concludes = communicator, Barrier(threads), concludes
        self._rows = RowFetcher(communicator)
        self._lookups: list[TableRows] = []
        self._questions: list[Question] = []
        self._closings: dict[int, tuple[np.ndarray, Any]] = {}  # From the ranks that have concluded.
        self._idle = [
            np.array(Message.values(kind=IDLE, note_bytes=0, section_count=0, may_overflow=0)).view(np.uint8)
        ] * communicator.size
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

    def ask(self, question: Question) -> None:
        """Returns once the question has its answers."""
        self._questions.append(question)
        self._wait()

    def _wait(self) -> None:
        if not self._broken:
            self._barrier.wait(self._exchange)
        if self._broken:
            raise _Abandoned

    def _exchange(self) -> None:
        lookups, questions, self._lookups, self._questions = self._lookups, self._questions, [], []
        self._broken, self._over = True, not (lookups or questions)
        if self._failed:
            return
        if not self._over:
            self._ask(lookups, questions)
        elif self._concludes:
            self.conclude(self._idle)
        self._broken = False

    def _ask(self, lookups: list[TableRows], questions: list[Question]) -> None:
        ranks = range(self.communicator.size if questions else 0)
        notes = [pickle.dumps([(each.server, each.to(rank)) for each in questions]) for rank in ranks]
        answers = self._turn(self._rows.questions(lookups, notes))
        self._rows.supply(lookups, answers)
        if questions:
            for question, *own in zip(questions, *(opened(each)[1] for each in answers), strict=True):
                question.answers = own

    def conclude(self, outgoing: Sequence[np.ndarray]) -> list[tuple[np.ndarray, Any]]:
        """Gives the closing message and its note of each rank that has sent one, in their order."""
        while self._turn(outgoing):
            outgoing = self._idle
        closings, self._closings = self._closings, {}
        return [closings[rank] for rank in sorted(closings)]

    def _turn(self, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Gives each rank's answer, or nothing if no rank has asked."""
        communicator, rows, asking = self.communicator, self._rows, {}
        incoming = communicator.exchange(_ASKING, outgoing)
        for rank, message in enumerate(incoming):
            kind, note = opened(message)
            if kind == CLOSING:
                self._closings[rank] = message, note
            elif kind == ASKING:
                asking[rank] = note
        if not asking:
            return []
        notes = []
        if any(asking.values()):
            notes = [
                pickle.dumps(list(map(self._serve, asking.get(rank) or ()))) for rank in range(len(incoming))
            ]
        answers, own = rows.blank_answers(incoming, notes), communicator.rank
        for rank in asking:
            if rank != own:
                rows.answer(incoming[rank], answers[rank])
        meanwhile = functools.partial(rows.answer, incoming[own], answers[own]) if own in asking else None
        return communicator.exchange("answering", answers, meanwhile)

    def _serve(self, question: tuple[int, Any]) -> Any:
        if (serve := self.communicator.servers[question[0]]()) is None:
            raise RuntimeError("another rank is using a SplitLinear that this rank has dropped")
        return serve(question[1])
