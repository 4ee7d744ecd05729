import gzip
import itertools
import signal

import ctr as program
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import storage
from common import clicks
from common.auc import AUC
from common.clicks import ClickLog
from common.made_up_clicks import write_clicks

ROWS = [
    ["label", "I1", "I2", "site", "user"],
    ["1", "5", "", "007", "1e5"],
    ["0", "-1", "2.5", "", "NA"],
    ["0", "", "0", "café", "7"],
]
EXPECTED = [["007", "1e5"], ["", "NA"], ["café", "7"]], [[5, np.nan], [-1, 2.5], [np.nan, 0]], [1, 0, 0]


@pytest.fixture
def ctr(example_here):
    return lambda *arguments: example_here("ctr", *arguments)


def text(rows, delimiter=",", end="\n"):
    return end.join(map(delimiter.join, rows))


def assert_reads(log, expected):
    windows = [window.take(np.arange(len(window.labels))) for window in log]
    for parts, wanted in zip(zip(*windows, strict=True), expected, strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), wanted)


def write_parity(path, rng, rows=3000):
    """A row is a click if its site and its user are both even or both odd."""
    pairs = rng.integers(6, size=(rows, 2))
    lines = [f"{site},u{user},{int((site + user) % 2 == 0)}" for site, user in pairs]
    path.write_text("\n".join(["site,user,Clicked", *lines]))


@pytest.mark.parametrize("levels", [1, 3, 100_000])
def test_auc_equals_a_count_of_pairs(rng, levels):
    labels = rng.random(1000) < 0.3
    scores = (rng.integers(levels, size=1000) + labels * (levels // 3) - levels // 2) / 2**14
    auc = AUC()
    for part in np.split(np.arange(1000), [10, 400]):
        auc.add(scores[part].astype(np.float32), labels[part])
    assert auc.value() == pytest.approx(
        (np.sign(scores[labels, None] - scores[~labels]).mean() + 1) / 2, abs=1e-12
    )


def test_auc_at_its_edges():
    auc = AUC()
    auc.add(np.array([np.inf, 1e9]), np.ones(2))
    with pytest.raises(ValueError, match="needs both labels"):
        auc.value()
    auc.add(np.array([-np.inf]), np.zeros(1))
    assert auc.value() == 1
    with pytest.raises(FloatingPointError, match="NaN"):
        auc.add(np.array([np.nan]), np.zeros(1))


def test_the_default_clicks_are_learnt(ctr, figure):
    printed = ctr("--rows", 30_000, "--threads", 2, "--batch-size", 256)
    assert "13 columns of counts and 26 of ids" in printed
    assert 0.7 < figure(printed, "test AUC") < figure(printed, "best possible AUC") < 0.85


@pytest.mark.parametrize("end", ["\n", "\t\n"])
def test_criteo_layout_is_read_cell_for_cell(tmp_path, monkeypatch, end):
    monkeypatch.setattr(clicks, "WINDOW", 64)
    list(write_clicks(tmp_path / "day_0", 200))
    cells = np.array([line.split("\t") for line in (tmp_path / "day_0").read_text().splitlines()])
    assert cells.shape == (200, 40) and (cells[:, 1:14] == "").any() and (cells[:, 14:] == "").any()
    (tmp_path / "day_0").write_text(text(cells, "\t", end) + end)
    log = ClickLog(str(tmp_path / "day_0"))
    ids = cells[:, [13 + int(name[1:]) for name in log.id_names]]
    counts = cells[:, [int(name[1:]) for name in log.count_names]]
    assert (ids.shape, counts.shape) == ((200, 26), (200, 13))
    assert_reads(log, (ids, np.where(counts == "", "nan", counts).astype(float), cells[:, 0].astype(float)))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("plain.csv", text(ROWS).encode(), {}),
        ("excel.csv", text([*ROWS, [""] * 5], ";", "\r\n").encode("utf-8-sig"), {}),
        ("spaced.csv", ("\n" + text(ROWS, " , ", "\n  \n")).encode(), {}),
        ("reversed.csv", text([row[::-1] for row in ROWS]).encode(), {}),
        ("pandas.csv", text([[n, *row] for n, row in zip(["", *"012"], ROWS, strict=True)]).encode(), {}),
        ("packed.tsv.gz", gzip.compress(text(ROWS, "\t").encode(), mtime=0), {}),
        ("wide.txt", text(ROWS, "\t").encode("utf-16"), {}),
        ("windows.csv", text(ROWS).encode("cp1252"), {"encoding": "cp1252"}),
        ("german.csv", ("sep=;\nClicks;;\n" + text(ROWS, ";").replace(".", ",")).encode(), {}),
        ("mac.csv", text(ROWS).replace("é", "e\u0301").encode(), {}),
        ("gaps.csv", text(ROWS).replace(",7", ",7.0").encode(), {}),
        ("bare.csv", text(ROWS[1:]).encode(), {"counts": ["2", "3"]}),
        (
            "last.csv",
            text([[*r[1:], r[0]] for r in ROWS[1:]]).encode(),
            {"label": "5", "counts": ["1", "2"], "header": False},
        ),
        (
            "named.csv",
            text([["y", "n1", "n2", "a", "b"], *ROWS[1:]]).encode(),
            {"label": "Y", "counts": ["n*"]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_forms_of_text(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    assert_reads(ClickLog(str(tmp_path / name), **options), EXPECTED)


def test_ids_that_may_have_marks_for_thousands(tmp_path):
    def ids(**options):
        return next(iter(ClickLog(str(path), **options))).take(np.arange(2))[0].tolist()

    (path := tmp_path / "log.csv").write_text('label,address,user\n1,10.100.200.100,"1,205"\n0,10.0.0.1,7\n')
    with pytest.raises(ValueError, match="'1,205'.*`decimal`"):
        ids()
    assert ids(decimal=".") == [["10.100.200.100", "1205"], ["10.0.0.1", "7"]]


def test_parquet_of_any_types(tmp_path):
    columns = {
        "user": [2**63 - 1, None, 7],
        "site": pa.array(["007", None, "café"]).dictionary_encode(),
        "floats": [12345678901.0, np.nan, 4.5],
        "I1": [5, -1, None],
        "I2": [np.nan, 2.5, 0],
        "click": [True, False, False],
        "unused": [[1], [], [2]],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "data", row_group_size=2)
    ids = [["12345678901", "007", str(2**63 - 1)], ["", "", ""], ["4.5", "café", "7"]]
    assert_reads(ClickLog(str(tmp_path / "data"), ids=["site", "user", "floats"]), (ids, *EXPECTED[1:]))


@pytest.mark.parametrize("form", ["text", "parquet"])
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, monkeypatch, rng, form):
    monkeypatch.setattr(clicks, "WINDOW", 1000)
    path, ids = tmp_path / "data", [rng.bytes(100).hex() for _ in range(100_000)]
    if form == "text":
        path.write_text("".join(f"1\t{id}\n" for id in ids))
    else:
        pyarrow.parquet.write_table(
            pa.table({"label": [1] * len(ids), "id": ids}), path, row_group_size=len(ids)
        )
    before = pa.total_allocated_bytes()
    sizes = [pa.total_allocated_bytes() - before for _ in ClickLog(str(path))]
    assert len(sizes) == 100 and max(sizes) < path.stat().st_size / 3


def test_each_row_is_for_training_or_for_testing(tmp_path, monkeypatch):
    monkeypatch.setattr(clicks, "WINDOW", 300)
    (tmp_path / "data").write_text("".join(f"1,{n}\n" for n in range(1000)))
    log = ClickLog(str(tmp_path / "data"))
    first, second, test = (
        [int(id) for batch in program.batches(log, 64, 0, epoch) for id in batch[0].ravel()]
        for epoch in (0, 1, None)
    )
    assert sorted(first + test) == sorted(second + test) == list(range(1000))
    assert first != second and 70 < len(test) < 130


def test_an_interrupted_run_resumes_to_the_same_model(ctr, figure, tmp_path, monkeypatch, rng):
    write_parity(tmp_path / "c.csv", rng)
    options = "c.csv", "--batch-size", 16, "--epochs", 2, "--threads", 2, "--store"
    assert figure(ctr(*options, "whole"), "test AUC") > 0.99
    calls, features = itertools.count(), program.features

    def interrupting(counts):
        if next(calls) == 100:
            signal.raise_signal(signal.SIGINT)
        return features(counts)

    monkeypatch.setattr(program, "features", interrupting)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit, match="130"):
            ctr(*options, "resumed")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert "going on from the model" in ctr(*options, "resumed")
    with storage.Store(tmp_path / "whole") as whole, storage.Store(tmp_path / "resumed") as resumed:
        np.testing.assert_array_equal(
            whole.table("site").get(list("012345")), resumed.table("site").get(list("012345"))
        )
    with pytest.raises(SystemExit, match="other columns of ids"):
        ctr(*options, "whole", "--id-columns", "site")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"label,a\n", "there are no rows"),
        (b"label,a\n1,x\n2,y\n", "row 2, column 'label': '2' is not 0 or 1"),
        (b"label,a\n1,x\n,y\n", "row 2, column 'label': '' is not 0 or 1"),
        (b'label,I1,a\n1,"1,500",x\n', "row 1, column 'I1': .* give the --decimal mark"),
        (b"label,a\n1,1.23457E+11\n", "row 1, column 'a': .* has been rounded"),
        (b"label,I1,a\n1,1e99,x\n", "row 1, column 'I1': '1e99' is too large"),
        (b"label,a\n1,x\n0\n", "line 3 .*expected 2 cells"),
        (b"y,a\n1,x\n", "no column 'label' .*only 'y', 'a'"),
        (b"2,1,x\n0,1,y\n", "no column 'label' .* --no-header"),
        (b"label,a,A\n1,x,y\n", "'a' is there twice"),
        (b"label,I1\n1,2\n", "no column of ids"),
        (b"label,a\n1,caf\xe9\n", "give the file's --encoding"),
        (b"PAR1 cut short", "Parquet"),
    ],
)
def test_faults_are_named(ctr, tmp_path, content, message):
    (tmp_path / "c.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=f"c.csv: .*({message})"):
        ctr("c.csv")
