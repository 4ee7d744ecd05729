"""The threads that a Trainer works with."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Self

from ag.backend import interruptible, pool
from nn.training import blas_limit


class Workers:
    """Threads that last from one job to the next, and so keep what compiled functions have recorded.

    Signals reach only the calling thread, which does none of the work. It must defer them, and they are let
    through while it waits.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.stopping = False  # Training looks at this between steps, and pauses.
        self.failing = False  # `run` is going to raise, so no work is worth finishing.
        # A queue each, since the jobs of sync training wait for each other and must never share a thread.
        self._jobs = [queue.SimpleQueue[Callable[[], None] | None]() for _ in range(count)]
        self._finished = queue.SimpleQueue[None]()
        self._busy: set[int] = set()
        self._errors: list[BaseException] = []
        self._threads: list[threading.Thread] = []

    @property
    def idle(self) -> bool:
        """False only after a second Ctrl-C, which does not wait for the workers."""
        return not self._busy

    def __enter__(self) -> Self:
        try:
            for k in range(self.count):
                thread = threading.Thread(target=self._serve, args=(k,), name=f"threadgrad-{k}")
                thread.start()
                self._threads.append(thread)
            self.run(blas_limit.enter)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stopping = True
        for jobs in self._jobs:
            jobs.put(None)
        for thread in self._threads:
            thread.join() if self.idle else interruptible(thread.join)

    def run(self, work: Callable[[], None], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Calls `work` in every thread, and `meanwhile` here ten times a second. Raises a worker's exception."""
        self.stopping = self.failing = False
        errors = self._errors = list[BaseException]()
        self._busy.update(range(self.count))
        for jobs in self._jobs:
            jobs.put(work)
        try:
            with pool.reserved(self.count):
                while not self._wait():
                    meanwhile()
        except BaseException:
            self.stopping = self.failing = True
            while not self._wait():
                pass
            if not errors:
                raise
        if errors:
            raise errors[0]

    def _wait(self) -> bool:
        if self._busy:
            with contextlib.suppress(queue.Empty):
                interruptible(self._finished.get, True, 0.1)
        return self.idle

    def _serve(self, k: int) -> None:
        while work := self._jobs[k].get():
            try:
                work()
            except BaseException as error:
                self._errors.append(error)
                self.stopping = self.failing = True
            self._busy.discard(k)
            if not self._busy:
                self._finished.put(None)
        blas_limit.leave()
