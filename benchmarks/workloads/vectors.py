"""Importing word vectors from text, beside gensim."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import storage
from benchmarks.harness import WORKLOADS, Result, compare

ROWS, DIM = 100_000, 100


def write_vectors(path: Path) -> None:
    """A file as the word2vec tool writes it: six decimals, and a space before each newline."""
    rng, numbers = np.random.default_rng(0), "%f " * DIM
    with path.open("w") as file:
        file.write(f"{ROWS} {DIM}\n")
        for i in range(ROWS):
            file.write(f"word{i} {numbers % tuple(rng.normal(0, 0.4, DIM).tolist())}\n")


def import_text() -> Iterator[Result]:
    """Ours ends with the table committed to a new store on disk; gensim's ends in memory."""
    from gensim.models import KeyedVectors

    with tempfile.TemporaryDirectory() as folder:
        path, runs = Path(folder, "vectors.txt"), itertools.count()
        write_vectors(path)

        def ours() -> None:
            with storage.Store(Path(folder, f"store{next(runs)}")) as store:
                storage.import_vectors(store, "words", path, progress=False)

        def theirs() -> KeyedVectors:
            return KeyedVectors.load_word2vec_format(path)

        def rate(seconds: float) -> str:
            return f"{path.stat().st_size / seconds / 1e6:.0f} MB/s"

        ours()
        expected = theirs()
        with storage.Store(Path(folder, "store0"), readonly=True) as store:
            assert store.table("words").get(expected.index_to_key).tobytes() == expected.vectors.tobytes()
        yield compare("import", ours, theirs, peer="gensim", required=5, goal=20, rounds=5, note=rate)


WORKLOADS["import"] = import_text  # A keyword cannot name a function.
