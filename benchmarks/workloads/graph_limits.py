"""That memory stays flat over a long run, and that a graph's cost is linear in its size."""

import time

import numpy as np

import ag
import nn
from benchmarks.harness import Result, limit, workload
from benchmarks.tables import MIB, anonymous_bytes


@workload
def flat_memory():
    rng = np.random.default_rng(0)
    model = nn.Sequential(
        nn.EmbeddingBag(1000, 16), nn.Linear(16, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4)
    )
    optimizer = nn.optim.Adam(model)

    def loss(keys, offsets, labels):
        return nn.cross_entropy(model(keys, offsets), labels)

    def eager(*batch):
        g = ag.Graph()
        g.backward(loss(*map(g.constant, batch)))

    for name, step in (("flat-memory, compiled", ag.compile(loss)), ("flat-memory, eager", eager)):
        sizes = []
        for number in range(100_000):
            # More shapes than a compiled function keeps, so that it records and forgets throughout.
            bags, length = rng.integers(1, 300), rng.integers(1, 4)
            step(rng.integers(1000, size=bags * length), np.arange(bags) * length, rng.integers(4, size=bags))
            optimizer.step()
            if number % 10_000 == 9_999:
                sizes.append(anonymous_bytes() / MIB)
        yield limit(
            name, max(sizes) - sizes[0], at_most=8, unit="MiB more than after 10,000 of 100,000 steps"
        )


@workload
def million_nodes():
    def seconds(nodes):
        start = time.perf_counter()
        g = ag.Graph()
        h = x = g.variable(np.full(4, 0.1, np.float32))
        for _ in range(nodes // 2):
            h = ag.tanh(h + x)
        g.backward(h.sum())
        assert np.isfinite(x.grad).all()
        return time.perf_counter() - start

    seconds(1000)
    small, large = np.median([(seconds(100_000), seconds(1_000_000)) for _ in range(5)], axis=0)
    text = (
        f"{large:.2f} s forward and backward, {large / small:.1f}x the time of 100,000 nodes  [at most 15x]"
    )
    yield Result("million-nodes", text, bool(large <= 15 * small))
