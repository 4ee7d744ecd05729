"""Reading LMDB's pages, and flipped bits in them."""

import os
import shutil
import threading

import lmdb
import numpy as np
import pytest

from storage import CorruptStoreError, Store, StoreError
from storage.file import pages
from tests.storage.helpers import contents, in_child, load_kernels, rows_for, use_small_blocks

FLIPS = int(os.environ.get("THREADGRAD_FLIPS", 60))


def test_values_are_those_that_lmdb_gives(tmp_path, rng):
    """Some values shrink within a transaction, and so keep spare pages, as lists of free pages can."""
    keys = [rng.bytes(rng.integers(1, 200)) for _ in range(2000)]
    with lmdb.open(str(tmp_path), 1 << 28, sync=False, lib_version=0) as environment:
        for _ in range(12):
            with environment.begin(write=True) as transaction:
                for n in rng.integers(len(keys), size=600):
                    transaction.put(keys[n], rng.bytes(rng.choice([0, 7, 300, 2100, 9000])))
                for n in rng.integers(len(keys), size=400):
                    transaction.delete(keys[n])
        assert environment.stat()["depth"] > 2
        with environment.begin() as transaction, open(tmp_path / "data.mdb") as file:
            pages.check(file.fileno())
            meta = pages.metas(file.fileno())[1]
            for key in [*keys, b"\0", b"\xff" * 300]:
                assert pages.read(file.fileno(), meta, key) == transaction.get(key)


def rewrite(store):
    for n in range(3):
        store.table("t", 4).put(range(n, 1500, 2), rows_for(range(n, 1500, 2)))
        store.commit()


def structural_bytes(data, size):
    """The meta pages' fields, and the header, the offsets and the nodes of every page that has a header."""
    groups = [[*range(pages.META.size), *range(size, size + pages.META.size)], [], []]
    for start in range(2 * size, len(data), size):
        number, kind, lower, upper = pages.HEADER.unpack_from(data, start)
        if number == start // size and kind in (1, 2):
            groups[1] += range(start, start + min(lower, 32))
            groups[2] += [*range(start + 16, start + lower), *range(start + upper, start + size)]
        elif number == start // size and start % (16 * size) == 0:
            groups[1] += range(start, start + 16)
    return groups


def test_a_flipped_bit_is_reported_or_harmless(tmp_path, monkeypatch, rng):
    """THREADGRAD_FLIPS=600 is the long form."""
    load_kernels(tmp_path)
    use_small_blocks(monkeypatch)
    with Store(tmp_path / "good") as store:
        rewrite(store)
        commit, size = store.stats()["commit"], store._session.view.file.page_size
    data = (tmp_path / "good/data.mdb").read_bytes()
    groups, expected = structural_bytes(data, size), dict(enumerate(rows_for(range(1500)).tolist()))

    def is_reported(byte, bit):
        path, flipped = tmp_path / "flipped", bytearray(data)
        flipped[byte] ^= 1 << bit
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        (path / "data.mdb").write_bytes(flipped)
        try:
            with Store(path, readonly=True) as store:
                store.verify()
        except StoreError as error:  # The manifest's checksum does not cover the number of its format.
            assert isinstance(error, CorruptStoreError) or "has format" in str(error), (byte, bit, error)
            return True
        with Store(path) as store:
            assert store.stats()["commit"] == commit, (byte, bit)
            rewrite(store)
            assert store.verify() and contents(store.table("t")) == expected, (byte, bit)
        return False

    flips = [(int(rng.choice(groups[n % 3])), int(rng.integers(8))) for n in range(FLIPS)]
    numbers = [(start + pages.META.size - 8, bit) for start in (0, size) for bit in range(8)]
    numbers += [(10, 3), (size + 10, 3)]  # LMDB itself refuses a meta page without its flag.
    reported = in_child(lambda: [is_reported(*flip) for flip in numbers + flips])
    assert isinstance(reported, list), f"the process died of signal {-reported}"
    assert all(reported[: len(numbers)]) and FLIPS // 5 < sum(reported) < len(reported)


def test_verify_raises_no_false_alarm_beside_a_writer(tmp_path, monkeypatch, jumpy_threads):
    use_small_blocks(monkeypatch)
    stop = threading.Event()
    with Store(tmp_path) as store:
        rewrite(store)
        writer = threading.Thread(target=lambda: [rewrite(store) for _ in iter(stop.is_set, True)])
        writer.start()
        try:
            assert [store.verify()["rows"] for _ in range(10)] == [1500] * 10
        finally:
            stop.set()
            writer.join()


def test_a_damaged_key_names_its_table_and_the_cure(tmp_path):
    with Store(tmp_path) as store:
        store.table("words", 2000).put(["apple", "banana"], np.ones((2, 2000)))
    data = bytearray((tmp_path / "data.mdb").read_bytes())
    data[data.index(b"banana")] ^= 0x80
    (tmp_path / "data.mdb").write_bytes(data)
    with Store(tmp_path, readonly=True) as store:
        table = store.table("words")
        for call in (
            table.keys,
            lambda: list(table),
            lambda: list(table.batches()),
            lambda: table.nearest(np.ones(2000)),
        ):
            with pytest.raises(CorruptStoreError, match="'words' does not match its checksum; restore it"):
                call()
