"""Stored tables as layers of a PyTorch model in inference, against PyTorch's own layers in memory."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

import storage
from benchmarks.harness import compare, workload
from benchmarks.workloads.bag import zipf_keys

ROWS, DIM, LENGTH, BATCHES = 1_000_000, 64, 8, 500


def race(name, ours, theirs, batches, required):
    import torch

    for batch in batches[:5]:
        torch.testing.assert_close(ours(*batch), theirs(*batch))
    our_batches, their_batches = itertools.cycle(batches), itertools.cycle(batches)
    return compare(
        name,
        lambda: ours(*next(our_batches)),
        lambda: theirs(*next(their_batches)),
        peer="PyTorch in memory",
        required=required,
        goal=1,
    )


@workload
def torch_lookup():
    import torch

    import nn.pytorch

    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, DIM), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        with storage.Store(Path(folder, "db")) as store:
            store.table("rows", DIM).put(np.arange(ROWS), values)
        with storage.Store(Path(folder, "db"), readonly=True) as store, torch.inference_mode():
            table, matrix = store.table("rows"), torch.from_numpy(values)
            rows = nn.pytorch.StoredEmbedding(table).eval(), torch.nn.Embedding.from_pretrained(matrix)
            bags = nn.pytorch.StoredEmbeddingBag(table).eval(), torch.nn.EmbeddingBag.from_pretrained(matrix)
            for count, required in ((32, 0.3), (4096, 0.5)):
                keys, offsets = (
                    torch.from_numpy(zipf_keys(rng, ROWS, (BATCHES, count))),
                    torch.arange(0, count, LENGTH),
                )
                yield race(f"torch-lookup-{count}", *rows, [(each,) for each in keys], required)
                yield race("  bags", *bags, [(each, offsets) for each in keys], required)
