"""The threads that wait for the disk, so that training does not. Each lasts only while it has work."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from ag.native.threads.critical import critical

Job = Callable[[], None]


def try_to_start(thread: threading.Thread) -> bool:
    """False if there can be no new thread, as while the interpreter ends."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class BackgroundWriter:
    """Runs one job at a time. A job that fails must lose nothing, and be fit to run again.

    Its methods need the store's lock exclusively. After `wait`, the caller is the only one who writes.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._job: Job | None = None
        self._thread: threading.Thread | None = None

    def start(self, job: Job, owner: object) -> None:
        """The last job has finished. `owner` is kept alive meanwhile, since its finalizer would close the file."""

        def attempt(owner: object = owner) -> None:
            with critical, contextlib.suppress(Exception):  # `finish` meets the cause again, and raises.
                job()
                self._job = None

        self._job = job
        self._thread = threading.Thread(target=attempt, name="threadgrad-writer", daemon=False)
        if not try_to_start(self._thread):
            self._thread = None

    @property
    def is_this_thread(self) -> bool:
        """True in a finalizer that the garbage collector runs in the middle of a job."""
        return self._thread is threading.current_thread()

    def wait(self) -> None:
        if (thread := self._thread) is not None and thread.is_alive() and not self.is_this_thread:
            thread.join()

    def finish(self) -> None:
        """Returns when the job is done. One that has failed runs again here, where its error reaches the caller."""
        self.wait()
        if self._job is not None:
            if self.is_this_thread:
                raise RuntimeError(
                    "a store cannot be written from a finalizer that interrupts its own writing"
                )
            self._job()
            self._job = None


class Prefetcher:
    """Runs jobs that are only advice. It drops their errors, and the oldest jobs when too many wait."""

    # Each waits for pages of the index now and then, and the others keep the disk busy meanwhile.
    _THREADS = 4
    _MOST_JOBS = 1024

    def __init__(self) -> None:
        self._jobs: deque[tuple[Job, threading.Event]] = deque(maxlen=self._MOST_JOBS)
        self._threads: list[threading.Thread] = []
        # It is set when the last job has run, unless that is dropped.
        self.newest: threading.Event | None = None

    def forget(self) -> None:
        self._jobs.clear()

    def submit(self, job: Job) -> None:
        with critical:
            self._jobs.append((job, done := threading.Event()))
            self.newest = done
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) < self._THREADS:
                self._threads.append(
                    threading.Thread(target=self._serve, name="threadgrad-prefetch", daemon=False)
                )
                try_to_start(self._threads[-1])

    def _serve(self) -> None:
        while self._jobs:
            with contextlib.suppress(Exception):
                job, done = self._jobs.popleft()
                try:
                    job()
                finally:
                    done.set()
