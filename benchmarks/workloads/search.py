"""Exact search by dot product in a table whose file is in memory, beside faiss's flat index."""

import contextlib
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


@contextlib.contextmanager
def _both_sides(rows: int, dtype: str = "float32"):
    """A table that is opened for serving, and a flat index of its rows."""
    faiss, rng = _faiss_at_its_best(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with (
            storage.Store(folder) as store,
            importing(store, "rows", DIM, key_type="int", dtype=dtype) as load,
        ):
            load.add(np.arange(rows), rng.standard_normal((rows, DIM), np.float32))
        with storage.Store(folder, readonly=True) as store:
            table, index = store.table("rows"), faiss.IndexFlatIP(DIM)
            index.add(table.get(np.arange(rows)))
            read_into_page_cache(Path(folder))
            yield table, index


def _compare(name: str, count: int, searched, index, selector=None, **targets: float) -> Result:
    params = selector and _faiss_at_its_best().SearchParameters(sel=selector)
    batches = list(np.random.default_rng(1).standard_normal((8, count, DIM), np.float32))
    ours, theirs = itertools.cycle(batches), itertools.cycle(batches)
    keys, scores = searched.search(batches[0], K, metric="dot")
    expected = index.search(batches[0], K, params=params)
    np.testing.assert_allclose(scores, expected[0], rtol=1e-5)
    assert (keys == expected[1]).mean() > 0.999  # In float32, faiss may swap rows that all but tie.
    return compare(
        name,
        lambda: searched.search(next(ours), K, metric="dot"),
        lambda: index.search(next(theirs), K, params=params),
        peer="faiss IndexFlatIP" + (f" with an {type(selector).__name__}" if selector else ""),
        **targets,
    )


@workload
def search_1() -> Iterator[Result]:
    with _both_sides(ROWS) as sides:
        yield _compare("search-1", 1, *sides, required=1, goal=1.2)
    with _both_sides(ROWS, "int8") as sides:
        yield _compare("search-1-int8", 1, *sides, required=1, goal=3)


@workload
def search_256() -> Iterator[Result]:
    with _both_sides(ROWS) as sides:
        yield _compare("search-256", 256, *sides, required=0.9, goal=1.5)


@workload
def search_small() -> Iterator[Result]:
    with _both_sides(1000) as sides:
        yield _compare("search-small", 1, *sides, required=0.5, goal=1)


@workload
def search_subset() -> Iterator[Result]:
    """A random tenth of the rows. Each side prepares it once. faiss is faster with a list of ids than with a bitmap."""
    faiss, is_chosen = _faiss_at_its_best(), np.random.default_rng(2).permutation(ROWS) < ROWS // 10
    keys, bits = np.flatnonzero(is_chosen), np.packbits(is_chosen, bitorder="little")
    bitmap, listed = faiss.IDSelectorBitmap(bits), faiss.IDSelectorArray(keys)
    with _both_sides(ROWS) as (table, index):
        subset = table.subset(keys)
        for count in (1, 16):
            yield _compare(f"search-subset-{count}", count, subset, index, bitmap, required=1, goal=3)
            yield _compare(f"search-subset-{count}-listed", count, subset, index, listed, required=1, goal=3)
