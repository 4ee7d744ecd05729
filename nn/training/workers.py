"""The threads that a Trainer works with."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Self

from nn.training import blas_limit


class Workers:
    """Threads that last from one job to the next, and so keep what compiled functions have recorded.

    Ctrl-C reaches only the calling thread, which does none of the work: no step is ever cut in half.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.stopping = False  # Training looks at this between steps, and pauses.
        self.failing = False  # `run` is going to raise, so no work is worth finishing.
        self.idle = True

    def __enter__(self) -> Self:
        # A pool each, since the jobs of sync training wait for each other and must never share a thread.
        self._pools = [concurrent.futures.ThreadPoolExecutor(1, f"threadgrad-{k}") for k in range(self.count)]
        for pool in self._pools:
            pool.submit(blas_limit.enter).result()
        return self

    def __exit__(self, *error: object) -> None:
        self.stopping = True
        for pool in self._pools:
            pool.submit(blas_limit.leave)
        for pool in self._pools:
            pool.shutdown()

    def run(self, work: Callable[[], None], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Calls `work` in every thread, and `meanwhile` here ten times a second. Raises a worker's exception."""
        self.stopping = self.failing = self.idle = False
        errors: list[BaseException] = []
        go, abandoned = threading.Event(), False

        def guarded() -> None:
            go.wait()  # All or none: an interrupt must not leave some waiting for one that never starts.
            try:
                if not abandoned:
                    work()
            except BaseException as error:
                errors.append(error)
                self.stopping = self.failing = True

        jobs = []
        try:
            for pool in self._pools:
                jobs.append(pool.submit(guarded))
            go.set()
            while concurrent.futures.wait(jobs, 0.1).not_done:
                meanwhile()
        except BaseException:
            self.stopping = self.failing = True
            abandoned = not go.is_set()
            go.set()
            concurrent.futures.wait(jobs)
            self.idle = True
            if not errors:
                raise
        self.idle = True
        if errors:
            raise errors[0]
