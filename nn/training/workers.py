"""The threads that a Trainer works with."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, Self

import threadpoolctl

from ag.native import blas


class _OneBlasThread:
    """BLAS has a pool of its own, which would fight ours for the cores. Trainers in several threads may overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limits: Any = None

    def enter(self) -> None:
        with self._lock:
            if not self._users:
                blas.link()  # A library that is not loaded yet cannot be limited.
                self._limits = threadpoolctl.threadpool_limits(1, "blas")
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limits.restore_original_limits()


_one_blas_thread = _OneBlasThread()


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
            pool.submit(int).result()
        _one_blas_thread.enter()
        return self

    def __exit__(self, *error: object) -> None:
        self.stopping = True
        _one_blas_thread.leave()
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
