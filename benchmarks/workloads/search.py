"""Exact search by dot product in a table whose file is in memory, beside faiss's flat index."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import storage
from ag.kernels import vectors
from benchmarks.harness import Result, compare, workload
from benchmarks.workloads.lookup import read_into_page_cache
from storage.backend import importing

ROWS, DIM, K = 1_000_000, 64, 10


def _faiss_at_its_best():
    # It brings an old OpenBLAS, which runs at a quarter of its speed on a processor that it does not know.
    if "+avx2" in vectors.CPU_FEATURES:
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX" if vectors.BYTES == 64 else "Haswell")
    import faiss

    # By default, it may take a few hundred short queries one by one, at a tenth of the speed of BLAS.
    faiss.cvar.distance_compute_blas_threshold = 2 * DIM
    return faiss


def _compare(name: str, count: int, dtype: str, required: float | None, goal: float) -> Result:
    faiss, rng = _faiss_at_its_best(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with (
            storage.Store(folder) as store,
            importing(store, "rows", DIM, key_type="int", dtype=dtype) as load,
        ):
            load.add(np.arange(ROWS), rng.standard_normal((ROWS, DIM), np.float32))
        with storage.Store(folder, readonly=True) as store:
            table, index = store.table("rows"), faiss.IndexFlatIP(DIM)
            index.add(table.get(np.arange(ROWS)))
            batches = rng.standard_normal((8, count, DIM), np.float32)
            ours, theirs = itertools.cycle(batches), itertools.cycle(batches)
            read_into_page_cache(Path(folder))
            (keys, scores), expected = table.search(batches[0], K, metric="dot"), index.search(batches[0], K)
            np.testing.assert_allclose(scores, expected[0], rtol=1e-5)
            assert (keys == expected[1]).mean() > 0.999  # In float32, faiss may swap rows that all but tie.
            return compare(
                name,
                lambda: table.search(next(ours), K, metric="dot"),
                lambda: index.search(next(theirs), K),
                peer="faiss IndexFlatIP",
                required=required,
                goal=goal,
            )


@workload
def search_1() -> Iterator[Result]:
    yield _compare("search-1", 1, "float32", required=0.8, goal=1)
    yield _compare("search-1-int8", 1, "int8", required=0.8, goal=3)


@workload
def search_256() -> Iterator[Result]:
    yield _compare("search-256", 256, "float32", required=0.9, goal=1.5)
