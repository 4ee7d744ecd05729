"""Training steps of a bag of embeddings from a large table, with a linear head."""

import tempfile
from pathlib import Path

import numpy as np

import nn
import storage
from benchmarks import fbgemm
from benchmarks.harness import compare, workload
from benchmarks.steps import check, our_step, torch_step, with_state

CLASSES = 10
COMMIT_EVERY = 500
SGD_RATE = 0.1


def zipf_keys(rng, rows, shape):
    """Keys follow Zipf's law with exponent 1.1, and the frequent ones are scattered over the table."""
    odds = np.arange(1, rows + 1) ** -1.1
    return rng.permutation(rows)[rng.choice(rows, shape, p=odds / odds.sum())]


def make_batches(rows, bags, length, count):
    rng = np.random.default_rng(0)
    keys = zipf_keys(rng, rows, (count, bags * length))
    return [(flat, np.arange(bags) * length, rng.integers(CLASSES, size=bags)) for flat in keys]


def stored_model(store, values, mode="mean"):
    table = store.table("rows", values.shape[1])
    for start in range(0, len(values), 50_000):
        table.put(np.arange(start, min(start + 50_000, len(values))), values[start : start + 50_000])
    model = nn.Sequential(nn.StoredEmbeddingBag(table, mode), nn.Linear(values.shape[1], CLASSES))
    nn.attach(model, store)
    store.commit()
    return model


def loss_of(model):
    return lambda keys, offsets, labels: nn.cross_entropy(model(keys, offsets), labels)


def stored_step(model, optimizer, batches):
    return our_step(model, loss_of(model), batches, optimizer)


def their_sgd(table, head):
    import torch

    return [torch.optim.SGD([*table, *head], lr=SGD_RATE)]


def their_step(torch, values, head, optimizers, batches):
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(values), freeze=False, sparse=True)
    linear = with_state(torch.nn.Linear(*head.weight.shape[::-1]), head.state_dict())

    def loss(keys, offsets, labels):
        return torch.nn.functional.cross_entropy(linear(bag(keys, offsets)), labels)

    return torch_step(linear, loss, batches, optimizers(bag.parameters(), linear.parameters()))


def race_in_cache(name, rows, dim, bags, length):
    import torch

    def adam(table, head):
        return torch.optim.SparseAdam(table), torch.optim.Adam(head, fused=True)

    values = np.random.default_rng(1).standard_normal((rows, dim), np.float32)
    batches = make_batches(rows, bags, length, 1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        storage.Store(Path(folder, "db"), cache_bytes=2 << 30) as store,
    ):
        model = stored_model(store, values)
        theirs = their_step(torch, values, model[1], adam, batches)
        ours = stored_step(model, nn.optim.Adam(model), batches)
        check(ours, theirs, 1e-3)  # SparseAdam has one step count for all rows, so new rows move differently.
        return compare(name, ours, theirs, peer="PyTorch in memory", required=3, goal=8, seconds=0.5)


def race_fbgemm(name, rows, dim, bags, length):
    import torch

    values = np.random.default_rng(1).standard_normal((rows, dim), np.float32)
    their_tables = fbgemm.their_tables([values])
    batches = make_batches(rows, bags, length, 1000)
    their_batches = [(keys, np.append(offsets, len(keys)), labels) for keys, offsets, labels in batches]
    with (
        tempfile.TemporaryDirectory() as folder,
        storage.Store(Path(folder, "db"), cache_bytes=2 << 30) as store,
    ):
        model = stored_model(store, values, "sum")
        head = with_state(torch.nn.Linear(dim, CLASSES), model[1].state_dict())
        theirs = fbgemm.their_step(their_tables, head, torch.nn.functional.cross_entropy, their_batches)
        ours = our_step(model, loss_of(model), batches, *fbgemm.our_optimizers(model[0], model[1]))
        fbgemm.check_training(ours, theirs, [model[0].table], their_tables)
        return compare(name, ours, theirs, peer="FBGEMM in memory", required=2.5, goal=6, seconds=0.5)


def race_spilling(name, rows, dim, bags, length):
    import torch

    values = np.random.default_rng(1).standard_normal((rows, dim), np.float32)
    batches = make_batches(rows, bags, length, 4 * COMMIT_EVERY)
    with (
        tempfile.TemporaryDirectory() as folder,
        storage.Store(Path(folder, "db"), cache_bytes=32 << 20) as store,
    ):
        model = stored_model(store, values)
        mapped = np.memmap(Path(folder, "rows"), np.float32, "w+", shape=values.shape)
        mapped[:] = values
        mapped.flush()
        theirs = their_step(torch, mapped, model[1], their_sgd, batches)
        ours = stored_step(model, nn.optim.SGD(model, lr=SGD_RATE), batches)
        check(ours, theirs, 1e-5)

        def until_commit(step, commit):
            def run():
                for _ in range(COMMIT_EVERY):
                    step()
                commit()

            return run

        return compare(
            name,
            until_commit(ours, store.commit),
            until_commit(theirs, mapped.flush),
            peer="PyTorch over np.memmap",
            rounds=5,
            note=lambda seconds: f"for {COMMIT_EVERY} steps and a commit",
        )


@workload
def bag():
    yield race_in_cache("bag", 1_000_000, 64, 256, 20)
    yield race_in_cache("  800,000 x 50, 200 x 27", 800_000, 50, 200, 27)


@workload
def bag_fbgemm():
    yield race_fbgemm("bag-fbgemm", 1_000_000, 64, 256, 20)
    yield race_fbgemm("  800,000 x 52, 200 x 27", 800_000, 52, 200, 27)  # FBGEMM needs a multiple of 4.


@workload
def bag_spill():
    yield race_spilling("bag-spill", 1_000_000, 64, 256, 20)
    yield race_spilling("  800,000 x 50, 200 x 27", 800_000, 50, 200, 27)
