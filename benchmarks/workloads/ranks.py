"""Examples per second on two MPI ranks of this machine, against one process without MPI. Each has one thread.

Both sides run in one job, in turn: while rank 0 trains alone, rank 1 sleeps.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import nn
import storage
from benchmarks.harness import Result, judge, workload
from benchmarks.launch import mpiexec, mpiexec_on_hosts
from benchmarks.workloads import bag, mlp, threads
from nn import distributed

PROGRAM = "-m", "benchmarks.workloads.ranks"
ROUNDS = 11
WIDE, WIDE_BATCH = (64, 512, 10_000), 32


def perceptron(open_store):
    return threads.perceptron((784, 256, 128, 10), 128)


def bags(open_store):
    """Rows are made when they are first used, which the warm-up does."""
    nn.manual_seed(0)
    table = open_store().table("rows", 64, init="normal", init_scale=1)
    model = nn.Sequential(nn.StoredEmbeddingBag(table), nn.Linear(64, bag.CLASSES))
    return threads.classification(model, bag.make_batches(threads.BAG_ROWS, 256, 20, 1000))


def measure(build, folder, stack):
    comm, cache = distributed.world(), 2 << 30
    if hasattr(os, "sched_setaffinity"):  # As `mpiexec -bind-to core` does, so that ranks never share one.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[comm.rank % len(cores)]])
    shared = build(lambda: stack.enter_context(distributed.Shard(folder / "shards", comm, cache_bytes=cache)))
    together, alone = shared.trainer(comm=comm), None
    loss = together.fit(shared.batches)["loss"]
    if comm.rank == 0:
        task = build(lambda: stack.enter_context(storage.Store(folder / "one", cache_bytes=cache)))
        np.testing.assert_allclose(task.trainer(accumulate=2).fit(task.batches)["loss"], loss, rtol=1e-3)
        alone = task.trainer(mode="async")  # The quickest form of one thread.
    steps, found = 100, {"one": [], "two": []}
    before = distributed.bytes_sent(comm)
    for _ in range(ROUNDS + 1):
        for side, trainer, batches in (("one", alone, steps), ("two", together, 2 * steps)):
            if trainer:
                found[side].append(
                    batches * shared.examples / trainer.fit(shared.take(batches))["seconds"][0]
                )
    if comm.rank == 0:
        print(json.dumps({**found, "bytes": (distributed.bytes_sent(comm) - before) / steps / (ROUNDS + 1)}))


def measure_split():
    """A wide output layer, split and replicated, from the same weights on the same batches."""
    comm, steps = distributed.world(), 10
    batches = mlp.make_batches(WIDE, WIDE_BATCH)
    tasks = {}
    for side, layer in {"split": partial(distributed.SplitLinear, comm=comm), "whole": nn.Linear}.items():
        nn.manual_seed(0)
        model = nn.Sequential(nn.Linear(*WIDE[:2]), nn.ReLU(), layer(*WIDE[1:]))
        tasks[side] = threads.classification(model, batches)
    trainers = {side: task.trainer(comm=comm) for side, task in tasks.items()}
    losses = [trainers[side].fit(task.take(2 * steps))["loss"] for side, task in tasks.items()]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    found = {side: {"seconds": []} for side in tasks}
    for _ in range(5):
        for side, task in tasks.items():
            found[side]["seconds"] += trainers[side].fit(task.take(2 * steps))["seconds"]
    for side, task in tasks.items():  # The difference leaves out what is sent once in a `fit`.
        sent = [distributed.bytes_sent(comm)]
        for count in (steps, 2 * steps):
            trainers[side].fit(task.take(2 * count))
            sent.append(distributed.bytes_sent(comm))
        found[side]["bytes"] = np.diff(sent, 2).item() / steps
    if comm.rank == 0:
        print(json.dumps(found))


def result_of(job):
    return json.loads(subprocess.run(**job, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def race(name, build, required=None, goal=None, *, hosts=False):
    """With `hosts`, the ranks have network namespaces of their own, and talk over TCP."""
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "job")
        for suffix in ("", ".0", ".1"):
            folder.with_suffix(suffix).mkdir()
        program = *PROGRAM, build.__name__, folder
        found = result_of(mpiexec_on_hosts(2, folder, *program) if hosts else mpiexec(2, *program))
    one, two = found["one"][1:], found["two"][1:]
    text = (
        f"{statistics.median(two):,.0f} examples/s; one process {statistics.median(one):,.0f}; "
        f"a rank sends {found['bytes']:,.0f} bytes a step"
    )
    return judge(name, np.divide(two, one).tolist(), text, required, goal)


@workload
def ranks_mlp_medium():
    yield race("mlp-medium, 2 ranks", perceptron, required=1.4)


@workload
def ranks_bag():
    yield race("bag, 2 ranks", bags, required=1, goal=1.6)


@workload
def ranks_tcp():
    yield race("mlp-medium, 2 hosts", perceptron, hosts=True)
    yield race("bag, 2 hosts", bags, hosts=True)


@workload
def ranks_split():
    split, whole = result_of(mpiexec(2, *PROGRAM, "split")).values()
    text = f"a rank sends {split['bytes']:,.0f} bytes a step; with a Linear {whole['bytes']:,.0f}"
    yield Result("split layer, bytes", f"{whole['bytes'] / split['bytes']:.1f}x fewer: {text}")
    yield judge(
        "split layer, speed", np.divide(whole["seconds"], split["seconds"]).tolist(), "against a Linear"
    )


if __name__ == "__main__":
    if sys.argv[1] == "split":
        measure_split()
    else:
        with contextlib.ExitStack() as stores:
            measure(globals()[sys.argv[1]], Path(sys.argv[2]), stores)
