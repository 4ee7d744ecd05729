"""Damage is reported and never spreads, and what is intact can be copied out.

THREADGRAD_FLIPS=2000 is the long form.
"""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from storage import CorruptStoreError, Store
from storage.__main__ import main
from storage.backend import Column, Record
from storage.format.checksums import damaged_pages
from tests.storage.helpers import (
    add,
    contents,
    in_child,
    lent,
    load_kernels,
    make_keys,
    read_state,
    rows_for,
    use_small_blocks,
)
from tests.storage.test_pages import structural_bytes

FLIPS = int(os.environ.get("THREADGRAD_FLIPS", 90))
KINDS, NUMBERS = ("int", "str"), np.arange(1200)
LIVE = NUMBERS[NUMBERS % 7 > 0]


def fill(path):
    """Several commits, so that the file also has earlier rows and manifests that damage could lead to."""
    with Store(path) as store:
        for step in range(4):
            for kind in KINDS:
                table = store.table(kind, 4)
                if step == 0:
                    table.put(make_keys(kind, NUMBERS), rows_for(NUMBERS) - 1)
                    table.delete(make_keys(kind, NUMBERS[::7]))
                else:
                    add(table, make_keys(kind, LIVE[step - 1 :: 3]))
            store._session.records.write("r", Record({"step": step}, {}))
            store.commit()
    return bytearray((path / "data.mdb").read_bytes())


def write(path, data):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    (path / "data.mdb").write_bytes(data)
    return path


def flipped(data, byte, bit=0):
    changed = bytearray(data)
    changed[byte] ^= 1 << bit
    return changed


def is_reported(call):
    try:
        call()
    except CorruptStoreError:
        return True
    return False


def reads_of(path, steps):
    """Each opens the store anew, so that none relies on another's checks."""

    def get(table, kind):
        expected = np.where((NUMBERS % 7 > 0)[:, None], rows_for(NUMBERS) + steps, -1)
        assert (table.get(make_keys(kind, NUMBERS), default=-1) == expected).all()

    def state(table, kind):
        keys = make_keys(kind, LIVE)
        assert (read_state(table, keys)["steps"] == 1 + steps).all() and (
            table.counts(keys) == 1 + steps
        ).all()

    def scan(table, kind):
        assert contents(table) == dict(
            zip(list(make_keys(kind, LIVE)), (rows_for(LIVE) + steps).tolist(), strict=True)
        )

    def search(table, kind):
        keys, scores = table.search([[1, 1, 1, 1]], len(LIVE), metric="dot")
        assert list(keys[0]) == list(make_keys(kind, LIVE[::-1]))
        assert (scores[0] == (rows_for(LIVE[::-1]) + steps).sum(axis=1)).all()

    @mock.patch("storage.search.rows.SMALL_BYTES", 0)
    def search_in_place(table, kind):
        search(table, kind)

    def search_subset(table, kind):
        search_in_place(table.subset(make_keys(kind, NUMBERS)), kind)

    def opened(read):
        with Store(path, readonly=True) as store:
            assert store._session.records.read("r").meta == {"step": 3}
            for kind in KINDS:
                read(store.table(kind), kind)

    reads = get, state, scan, search, search_in_place, search_subset
    return [is_reported(lambda read=read: opened(read)) for read in reads]


def train(path):
    with Store(path, cache_bytes=60_000) as store:
        for kind in KINDS:
            add(store.table(kind), make_keys(kind, LIVE))


@pytest.mark.filterwarnings("ignore:space is not being reclaimed")
def test_a_flipped_bit_gives_the_right_rows_or_an_error(tmp_path, monkeypatch, rng):
    load_kernels(tmp_path)
    use_small_blocks(monkeypatch, 1 << 14)
    data = fill(tmp_path / "good")
    assert not any(reads_of(tmp_path / "good", 0))
    groups = [*structural_bytes(data, 4096), *[range(len(data))] * 3]

    def outcome(byte, bit):
        path = write(tmp_path / "flipped", flipped(data, byte, bit))
        try:
            before, refused = reads_of(path, 0), is_reported(lambda: train(path))
            return any([*before, refused, *reads_of(path, int(not refused))])
        except Exception as error:
            raise AssertionError(f"bit {bit} of byte {byte}") from error

    for start in range(0, FLIPS, 500):
        flips = [
            (int(rng.choice(groups[n % 6])), int(rng.integers(8)))
            for n in range(start, min(start + 500, FLIPS))
        ]
        reported = in_child(lambda flips=flips: [outcome(*flip) for flip in flips])
        assert isinstance(reported, list), f"the process died of signal {-reported}"
        assert len(flips) // 10 < sum(reported) < len(flips)


def test_a_pages_checksum_is_as_documented(rng):
    payload, expected = rng.integers(256, size=270_000, dtype=np.uint8), []
    for page in np.split(payload, 4096 * np.arange(1, 64) - 32):
        x = page.view(np.uint32) ^ np.arange(1, len(page) // 4 + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * np.uint32(factor)
        expected.append((77 + int(x.sum(dtype=np.uint64))) % 2**32)
    assert not damaged_pages(77, payload, np.uint32(expected)).any()
    assert damaged_pages(78, payload, np.uint32(expected)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_damage_costs_one_page_and_salvage_saves_the_rest(tmp_path, capsys, kind):
    keys, rows = make_keys(kind, NUMBERS), rows_for(NUMBERS)
    with Store(tmp_path / "good") as store:
        store.table("t", 4).put(keys, rows - 1)
        add(store.table("t"), keys)
        store.table("other", 1).put(1, [2])
        for name in ("kept", "lost"):
            store._session.records.write(name, Record({"name": f"<{name}>"}, {}))
    data = (tmp_path / "good/data.mdb").read_bytes()
    data = flipped(flipped(data, data.index(rows[600].tobytes())), data.index(b"<lost>"))
    with Store(write(tmp_path / "db", data)) as store:
        table = store.table("t")
        lost = [n for n in NUMBERS if is_reported(lambda n=n: table.get(keys[n]))]
        with pytest.raises(CorruptStoreError, match="table 't' does not match its checksum.*salvage"):
            add(table, keys[600:601])
    assert 600 in lost and len(lost) <= 4096 // 40 + 2

    assert main(["salvage", str(tmp_path / "db"), str(tmp_path / "saved")]) == 0
    printed = capsys.readouterr().out
    assert f"\t{keys[600]}\n" in printed and "the record 'lost'" in printed
    with Store(tmp_path / "saved", readonly=True) as saved:
        table = saved.table("t")
        intact = [n for n in NUMBERS if keys[n] in table]
        assert f"{len(NUMBERS) - len(intact)} of the 1,200 rows in table 't'" in printed
        assert 600 not in intact and len(intact) >= len(NUMBERS) - len(lost) - 1
        assert (table.get(make_keys(kind, intact)) == rows[intact]).all()
        assert (read_state(table, make_keys(kind, intact))["steps"] == 1).all()
        assert saved.verify() == {"tables": 2, "rows": len(intact) + 1, "records": 1}


def test_state_beyond_the_page_of_the_values_is_checked_too(tmp_path):
    state = (Column("wide", 3000, np.float32, 1234.5),)
    with Store(tmp_path / "good") as store:
        store.table("t", 4).put([1], np.ones((1, 4)))
        with lent(store.table("t"), [1], state):
            pass
    data = (tmp_path / "good/data.mdb").read_bytes()
    with Store(write(tmp_path / "db", flipped(data, data.rindex(np.float32(1234.5).tobytes())))) as store:
        table = store.table("t")
        assert table.get(1).sum() == 4
        assert is_reported(lambda: table.optimizer_state(1)) and is_reported(lambda: add(table, [1]))


def test_an_earlier_format_is_checked_too(tmp_path):
    sample = Path(__file__).parents[1] / "released/format-1/store"
    with Store(shutil.copytree(sample, tmp_path / "good"), readonly=True) as store:
        key = store.table("ids").keys()[-1]
        row = store.table("ids").get(key).astype(store.table("ids").dtype)
    data = (sample / "data.mdb").read_bytes()
    with Store(
        write(tmp_path / "db", flipped(data, data.rindex(key.tobytes() + row.tobytes()) + 8))
    ) as store:
        assert is_reported(lambda: store.table("ids").get(key))
