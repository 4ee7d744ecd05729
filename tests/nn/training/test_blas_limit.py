"""The Trainer's limit on BLAS threads, when fits come from several threads or the library keeps a limit per thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import threadpoolctl

from nn.training.workers import Workers


def counts():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def seen_by_workers(look=counts):
    seen = []
    with Workers(2) as workers:
        workers.run(lambda: seen.append(look()))
    return seen


@pytest.fixture
def two_blas_threads():
    with threadpoolctl.threadpool_limits(2, "blas"):
        yield


def test_workers_are_limited_although_another_thread_set_the_limit_first(two_blas_threads):
    with ThreadPoolExecutor(1) as other:
        assert other.submit(seen_by_workers).result() == [{1}, {1}]
        assert counts() == {2}
        with threadpoolctl.threadpool_limits(1, "blas"):  # This thread can still set it.
            assert counts() == {1}


def test_overlapping_fits_keep_the_limit_until_the_last_one_ends(two_blas_threads):
    late, seen = Workers(1), []
    with ThreadPoolExecutor(1) as other:
        with Workers(1):
            other.submit(late.__enter__).result()
        late.run(lambda: seen.append(counts()))
        other.submit(late.__exit__).result()
    assert seen == [{1}] and counts() == {2}


def test_a_limit_that_is_kept_per_thread_reaches_every_worker_and_not_the_caller(monkeypatch):
    class Library(threading.local):
        num_threads = 4

        def set_num_threads(self, count):
            self.num_threads = count

    library = Library()
    found = SimpleNamespace(lib_controllers=[library])
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "select", lambda self, user_api: found)
    assert seen_by_workers(lambda: library.num_threads) == [1, 1]
    assert library.num_threads == 4
