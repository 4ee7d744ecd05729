"""Models with many tables, whose lookups a compiled function runs in one native call."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from ag.runtime import executor
from storage import Store
from storage.rows.keyspace import Keyspace


class Fields(nn.Module):
    """Every kind of lookup, joined in a way that `seed` chooses."""

    def __init__(self, store, seed):
        nn.manual_seed(seed)
        rng = np.random.default_rng(seed)
        self.stacks = seed % 3 == 0
        dims = [5] * 4 if self.stacks else rng.choice([1, 5, 16, 19], 4).tolist()
        tables = [store.table(str(k), dim) for k, dim in enumerate(dims[:3])]
        self.rows = [
            nn.StoredEmbedding(tables[0]),
            nn.StoredEmbedding(tables[1]),
            nn.Embedding(9, dims[3], 2),
        ]
        self.bag = nn.StoredEmbeddingBag(tables[2], ["sum", "mean", "max"][seed % 3])
        self.head = nn.Linear(2 * dims[0] + sum(dims[1:]), 2)
        self.reads_twice = seed % 4 == 1
        self.rows[2].weight.requires_grad = seed % 5 != 2

    def forward(self, ids, numbers):
        first, second, memory = self.rows
        parts = [first(ids[:, 0]), self.bag(ids), second(ids[:, 1]), first(ids[:, 2]), memory(numbers)]
        joined = ag.stack(parts, 1).flatten(1) if self.stacks else ag.cat(parts, -1)
        loss = (self.head(joined).tanh() ** 2).sum() + joined.sum()
        return loss + parts[1].sum() if self.reads_twice else loss


@pytest.mark.parametrize("seed", range(8))
def test_lookups_that_are_joined_give_the_eager_bits(tmp_path, seed):
    outcomes = []
    for mode in ("eager", "compiled"):
        with Store(tmp_path / mode, cache_bytes=4000 if mode == "compiled" else 1 << 20) as store:
            model, rng, losses = Fields(store, seed), np.random.default_rng(seed), []
            optimizer, compiled = nn.optim.Adam(model, 0.1), ag.compile(model)
            for size in (7, 7, 1, 0, 7):
                ids, numbers = rng.integers(30, size=(size, 3)), rng.integers(9, size=size)
                batch = ids.astype(str) if seed % 2 else ids, numbers
                if mode == "eager":
                    g = ag.Graph()
                    g.backward(loss := model(*map(g.constant, batch)))
                losses.append(compiled(*batch) if mode == "compiled" else loss.value)
                optimizer.step()
            assert ("stride=" in compiled.describe(batch[0], numbers)) != model.reads_twice
            tables = map(store.table, store.tables())
            dense = nn.parameters_to_vector(model)
            outcomes.append([losses, dense, *(t.get(sorted(t)) for t in tables)])
    for eager, compiled in zip(*outcomes, strict=True):
        assert_array_equal(compiled, eager)


def test_a_step_on_many_tables_returns_to_python_no_more_often_than_one_without(tmp_path, monkeypatch):
    with Store(tmp_path) as store:
        layers = [nn.StoredEmbedding(store.table(str(k), 4, init="zeros")) for k in range(26)]
        step = ag.compile(lambda ids: ag.cat([layer(ids[:, k]) for k, layer in enumerate(layers)], 1).sum())
        optimizer, calls, run = nn.optim.SGD(layers, lr=1), [], executor.run.call
        step(np.zeros((3, 26), int)), optimizer.step()
        monkeypatch.setattr(executor.run, "call", lambda *arguments: calls.append(1) or run(*arguments))
        monkeypatch.setattr(
            "nn.optim.stepper.Stepper.slow_path", lambda *arguments: pytest.fail("the slow path")
        )
        assert step(np.eye(3, 26, dtype=int)) == -3 * 4 * (3 * 26 - 3)
        optimizer.step()
        assert len(calls) == 1 and layers[0].table.get([0, 1])[:, 0].tolist() == [-5, -1]


def test_commit_and_refresh_touch_only_the_tables_that_changed(tmp_path, monkeypatch):
    with Store(tmp_path) as writer:
        for k in range(50):
            writer.table(str(k), 1).put(0, [k])
        writer.commit()
        with Store(tmp_path, readonly=True) as reader:
            tables, touched, describe = [reader.table(str(k)) for k in range(50)], set(), Keyspace.describe
            monkeypatch.setattr(
                Keyspace, "describe", lambda k, **how: touched.add(k.what) or describe(k, **how)
            )
            for value in (100, 200, 300):  # By the last, the writer has reused the pages of the first.
                writer.table("7").put(0, [value])
                writer.commit()
                assert reader.refresh()
            assert touched == {"table '7'"}
            assert [table.get(0)[0] for table in tables] == [300 if k == 7 else k for k in range(50)]
