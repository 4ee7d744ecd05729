"""Random reads from a read-only table, beside LMDB with one entry per row."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import storage
from benchmarks.harness import Result, compare, seconds_per_call, workload
from storage.backend import importing

ROWS, DIM, BATCH, WARM_UP = 2_000_000, 64, 4096, 50
BATCHES = 500  # between them they touch most rows, so that neither side reads from the processor's cache


def words(numbers: np.ndarray) -> list[str]:
    """A different word of 6 to 13 letters for each number below 26 ** 6."""
    digits = numbers[:, None] // 26 ** np.arange(6) % 26
    letters = np.hstack([digits, digits[:, ::-1], digits[:, :1]]).astype(np.uint8) + ord("a")
    letters[np.arange(13) >= 6 + numbers[:, None] % 8] = 0
    return letters.view("S13").ravel().astype(str).tolist()


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(8 << 20)
    with open(path / "data.mdb", "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _rates(seconds: float) -> str:
    """Random rows cannot be read faster than memory copies a long array."""
    source, target = np.ones((2, 256 << 20), np.uint8)
    bandwidth = len(source) / min(seconds_per_call(lambda: np.copyto(target, source), 0.1) for _ in range(3))
    share = BATCH * DIM * 4 / seconds / bandwidth
    return (
        f"{BATCH / seconds / 1e6:.1f} M rows/s, {share:.0%} of the copying rate, {bandwidth / 1e9:.1f} GB/s"
    )


def _compare(name: str, text: bool, required: float, goal: float) -> Result:
    import lmdb

    rng = np.random.default_rng(0)
    integers = rng.permutation(ROWS) * 1_000_003

    def keys_of(numbers: np.ndarray) -> np.ndarray | list[str]:
        return words(numbers) if text else integers[numbers]

    def encoded(keys: np.ndarray | list[str]) -> list[bytes]:
        return [key.encode() for key in keys] if text else np.asarray(keys, ">i8").view("V8").tolist()

    with tempfile.TemporaryDirectory() as folder:
        ours_path, theirs_path = Path(folder, "ours"), str(Path(folder, "theirs"))
        rows = rng.random((ROWS, DIM), np.float32)
        with (
            storage.Store(ours_path) as store,
            importing(store, "rows", DIM, key_type="str" if text else "int") as load,
        ):
            load.add(keys_of(np.arange(ROWS)), rows)
        with (
            lmdb.open(theirs_path, map_size=1 << 32) as environment,
            environment.begin(write=True) as writing,
        ):
            all_keys = encoded(keys_of(np.arange(ROWS)))
            order = sorted(range(ROWS), key=all_keys.__getitem__)  # appending in order packs its pages full
            writing.cursor().putmulti(((all_keys[i], rows[i].data) for i in order), append=True)
        del rows, all_keys, order

        batches = [keys_of(rng.integers(ROWS, size=BATCH)) for _ in range(BATCHES)]
        our_batches, their_batches = itertools.cycle(batches), itertools.cycle([encoded(b) for b in batches])
        with (
            storage.Store(ours_path, readonly=True) as store,
            lmdb.open(theirs_path, readonly=True, readahead=False) as environment,
            environment.begin() as reading,
        ):
            table, cursor = store.table("rows"), reading.cursor()

            def ours() -> np.ndarray:
                return table.get(next(our_batches))

            def theirs() -> np.ndarray:  # its keys are encoded ahead of time
                found = cursor.getmulti(next(their_batches))
                return np.frombuffer(b"".join([value for _, value in found]), np.float32).reshape(-1, DIM)

            # Some systems drop idle pages within seconds, which would send the side built first to the disk.
            read_into_page_cache(ours_path)
            read_into_page_cache(Path(theirs_path))
            for _ in range(WARM_UP):
                np.testing.assert_array_equal(ours(), theirs())
            return compare(
                name,
                ours,
                theirs,
                peer="LMDB getmulti",
                required=required,
                goal=goal,
                note=_rates,
            )


@workload
def lookup() -> Iterator[Result]:
    yield _compare("lookup", text=False, required=5, goal=20)


@workload
def lookup_str() -> Iterator[Result]:
    yield _compare("lookup-str", text=True, required=3, goal=8)
