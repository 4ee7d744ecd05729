"""The pool of threads that one call is split over."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import ag
import nn
from ag.native.jit.builtin import Integers, Native
from ag.native.jit.intrinsics import atomic_add, atomic_load, data_of, sleep, thread_id
from ag.native.threads import cores, pool
from ag.native.threads.parallel import parallel_for

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def _note_thread(start, stop, names, arrived, company):
    """Waits for a while, until `company` parts run at once."""
    atomic_add(arrived, 1)
    for _ in range(2000):
        if atomic_load(arrived) < company:
            sleep(100 if company > 8 else 5000)
    for i in range(start, stop):
        names[i] += thread_id()
    return stop - start


@Native
def _note_threads(names: Integers, grain: int, arrived: Integers, company: int) -> int:
    return parallel_for(len(names), grain, _note_thread, data_of(names), data_of(arrived), company)


def threads_of(count, grain=1, company=0):
    """For each item, the thread that ran it."""
    pool.enable()
    names = np.zeros(count, np.int64)
    assert _note_threads.call(names, grain, np.zeros(1, np.int64), company) == count
    return names


@pytest.mark.parametrize(("count", "grain"), [(0, 1), (1, 5), (5, 5), (6, 5), (1000, 7)])
def test_each_item_runs_once(num_threads, count, grain):
    num_threads(1)
    assert_array_equal(threads_of(count, grain), np.full(count, threads_of(1)[0]))


@pytest.mark.parametrize("n", [2, 5])
def test_a_job_gets_as_many_threads_as_were_set(num_threads, n):
    num_threads(n)
    assert ag.get_num_threads() == n
    for _ in range(2):  # The second time, the workers have to be woken.
        time.sleep(0.1)
        assert len(set(threads_of(n, company=n))) == n
    assert len(set(threads_of(n + 3, company=99))) <= n


def test_workers_keep_off_reserved_cores(num_threads):
    num_threads(3)
    with pool.reserved(2):
        assert len(set(threads_of(3, company=99))) <= 2
        with pool.reserved(1):
            assert len(set(threads_of(3, company=99))) == 1


def test_more_callers_than_slots_all_get_their_results(num_threads, rng):
    x = rng.standard_normal((600, 300), np.float32)
    softmax = ag.compile(ag.softmax, grad=False)
    num_threads(1)
    expected = softmax(x)
    num_threads(4)
    with ThreadPoolExecutor(24) as callers:
        for found in callers.map(softmax, [x] * 100):
            assert_array_equal(found, expected)


def test_cross_entropy_of_many_rows_is_right_on_any_number_of_cores(num_threads, rng):
    x, labels = rng.standard_normal((301, 700), np.float32), rng.integers(700, size=301)
    labels[::7], found = -100, []
    for count in (1, 5):
        num_threads(count)
        logits = (g := ag.Graph()).variable(x)
        g.backward(loss := nn.cross_entropy(logits, labels))
        found.append((loss.item(), logits.grad.tobytes()))
    used, shares = labels >= 0, scipy.special.softmax(x.astype(float), 1)
    assert found[0] == found[1] and loss.item() == pytest.approx(-np.log(shares[used, labels[used]]).mean())
    shares[used, labels[used]] -= 1
    np.testing.assert_allclose(logits.grad, shares * used[:, None] / used.sum(), atol=1e-8)


@pytest.mark.parametrize("n", [0, -1, 10**6, 1.5, None])
def test_a_wrong_number_of_threads_is_refused(n):
    before = ag.get_num_threads()
    with pytest.raises((ValueError, TypeError)):
        ag.set_num_threads(n)
    assert ag.get_num_threads() == before


@linux
@pytest.mark.parametrize(
    ("variable", "files", "expected"),
    [
        (None, {}, 8),
        ("3", {"cpu.max": "100000 100000"}, 3),
        ("4,2", {}, 4),
        ("0", {}, 8),
        ("many", {}, 8),
        (None, {"cpu.max": "max 100000\n"}, 8),
        (None, {"cpu.max": "250000 100000\n"}, 3),
        (None, {"cpu.max": "5000000 100000\n"}, 8),
        (None, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        (None, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        (None, {"own": "0::/a/b\n", "a/b/cpu.max": "200000 100000", "c/cpu.max": "1 100000"}, 2),
        (None, {"own": "0::/a/b\n", "a/b/cpu.max": "500000 100000", "a/cpu.max": "300000 100000"}, 3),
        (None, {"own": "0::/seen/from/the/host\n", "cpu.max": "400000 100000"}, 4),
        (
            None,
            {
                "own": "3:cpuset:/\n2:cpu,cpuacct:/a:b",
                "cpu/a:b/cpu.cfs_quota_us": "2",
                "cpu/a:b/cpu.cfs_period_us": "1",
            },
            2,
        ),
    ],
)
def test_the_default_number_of_threads(monkeypatch, tmp_path, variable, files, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(cores, "OWN_GROUPS", tmp_path / "own")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores() == expected


@linux
def test_workers_start_on_need_sleep_when_idle_and_start_again_after_a_fork():
    program = """
        import os, time, numpy as np, ag
        from pathlib import Path

        def states():
            return {t.name: (t / "stat").read_text().rsplit(") ")[1][0] for t in Path("/proc/self/task").iterdir()}

        def new_threads(rows):
            before = states()
            assert ag.softmax(ag.Graph().constant(np.zeros((rows, 512), "f4"))).value.min() == 1 / 512
            return states().keys() - before.keys()

        ag.set_num_threads(1)
        new_threads(512)  # Compiling may load NumPy's BLAS, with threads of its own.
        ag.set_num_threads(3)
        assert not new_threads(2)
        workers = new_threads(512)
        assert len(workers) == 2
        while {states()[worker] for worker in workers} != {"S"}:
            time.sleep(0.01)
        if os.fork() == 0:
            os._exit(len(new_threads(512)))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=120)
