import csv
import gzip
import warnings

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

import storage
from storage.vectors import FORMATS


@pytest.fixture
def store(tmp_path):
    with storage.Store(tmp_path / "store") as store:
        yield store


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def filled(store, keys, rows, name="words"):
    table = store.table(name, dim=rows.shape[1], dtype=rows.dtype)
    table.put(keys, rows)
    return table


@pytest.mark.parametrize("format", FORMATS)
def test_every_float32_comes_back_with_the_same_bits(store, out, rng, format):
    anything = rng.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    powers = np.float32([10.0**n for n in range(-14, 11)] + [2.0**n for n in range(-45, 35)])
    edges = [powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), [0, -0.0, np.inf, -np.inf]]
    values = np.concatenate([anything[~np.isnan(anything)], rng.normal(size=5000), *edges], dtype=np.float32)
    keys = [f"w{i}" for i in range(len(values))]
    assert storage.export_vectors(filled(store, keys, values[:, None]), out / "w", format=format) == len(keys)
    report = storage.import_vectors(store, "again", out / "w")
    assert (report.format, report.rows) == (format, len(keys))
    assert report.table.get(keys).tobytes() == values.tobytes()


def test_text_is_short_and_plain(store, out):
    table = filled(store, ["é"], np.float32([[0.418, -0.00066023, 12, 0, 1 / 3, 1234567]]))
    storage.export_vectors(table, out / "w.vec.gz")
    text = gzip.decompress((out / "w.vec.gz").read_bytes()).decode()
    assert text == "1 6\né 0.418 -0.00066023 12.0 0.0 0.33333334 1234567.0\n"


@pytest.mark.parametrize(
    ("name", "format", "dtype"),
    [
        ("w.txt.bz2", "word2vec", "float64"),
        ("w.vec.zip", "word2vec", "float16"),
        ("w.BIN.xz", "word2vec-binary", "float16"),
        ("w.npy.gz", "npy", "float64"),
    ],
)
def test_the_name_chooses_format_and_compression(store, out, rng, name, format, dtype):
    keys, rows = rng.integers(-(2**63), 2**63, 50), rng.normal(size=(50, 7)).astype(dtype)
    storage.export_vectors(filled(store, keys, rows), out / name)
    report = storage.import_vectors(store, "again", out / name, key_type="int", dtype=dtype)
    assert report.format == format
    np.testing.assert_array_equal(report.table.get(keys), rows)


def test_numpy_opens_an_exported_array(store, out):
    storage.export_vectors(filled(store, ["a b", "c"], np.float32([[1, 2], [3, 4]])), out / "w.npy")
    found = zip((out / "w.keys.txt").read_text().splitlines(), np.load(out / "w.npy").tolist(), strict=True)
    assert dict(found) == {"a b": [1, 2], "c": [3, 4]}


@pytest.mark.parametrize("format", FORMATS)
def test_an_odd_key_comes_back_or_is_refused(store, out, format):
    refused = []
    for i, key in enumerate(["", " ", "a b", "a\tb", "a\nb", "a\r", "\xa0", "caf\udce9", "v 0.1234", "a "]):
        table = filled(store, ["first", key, "last"], np.float32([[1, 2], [3, 4], [5, 6]]), f"t{i}")
        try:
            storage.export_vectors(table, out / "w", format=format)
        except ValueError as error:
            assert "cannot hold the key" in str(error)
            refused.append(key)
        else:
            options = {"replace": True, "unicode_errors": "surrogateescape"}
            again = storage.import_vectors(store, "again", out / "w", **options).table
            assert again.get([key, "last"]).tolist() == [[3, 4], [5, 6]]
    with_spaces = [" ", "a b", "a\nb", "v 0.1234", "a "]
    expected = {
        **dict.fromkeys(("npy", "csv", "tsv", "safetensors"), ("a\nb", "a\r")),
        "glove": ["a\nb", "v 0.1234"],
        "parquet": ["caf\udce9"],
        "npz": [],
    }
    assert refused == list(expected.get(format, with_spaces))


def opened_by_its_own_library(path):
    match path.suffix:
        case ".csv" | ".tsv":
            with path.open(newline="") as file:
                _, *lines = csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t")
            return [line[0] for line in lines], [np.float32(line[1:]) for line in lines]
        case ".parquet":
            return pyarrow.parquet.read_table(path).to_pydict().values()
        case ".npz":
            with np.load(path) as arrays:
                return arrays["keys"], arrays["vectors"]
    arrays = safetensors.numpy.load_file(path)
    keys = arrays["keys"] if "keys" in arrays else arrays["key_lines"].tobytes().decode().splitlines()
    return keys, arrays["vectors"]


@pytest.mark.parametrize("format", ["csv", "tsv", "parquet", "npz", "safetensors"])
@pytest.mark.parametrize(
    "keys",
    [
        [7, -(2**63), 2**63 - 1],
        ["7", "8", "9"],
        ["0.5", "1.5", "nan"],
        ['"', 'a,"b"\t', " é "],
        ["[1, 2]", "a;1", ""],
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_name_says_what_is_written_and_keys_keep_their_type(store, out, rng, format, keys, dtype):
    rows = rng.normal(size=(3, 5)).astype(dtype)
    storage.export_vectors(filled(store, keys, rows), path := out / f"w.{format}")
    found = {str(key): list(row) for key, row in zip(*opened_by_its_own_library(path), strict=True)}
    assert found == dict(zip(map(str, keys), rows.tolist(), strict=True))
    with warnings.catch_warnings(action="error"):
        report = storage.import_vectors(store, "again", path)
    assert (report.format, set(report.table)) == (format, set(keys))
    np.testing.assert_array_equal(report.table.get(keys), rows)


@pytest.mark.parametrize("name", ["w.csv", "w.tsv"])
def test_no_key_is_a_formula_and_each_comes_back(store, out, name):
    keys = ["=1+1", "@SUM(1)", "+1", "-", "\t=1", " =1", "'=1", "''-", "'tis", "'", "7.0", "a=1"]
    rows = np.float32(np.arange(24).reshape(12, 2))
    storage.export_vectors(filled(store, keys, rows), out / name)
    cells, _ = opened_by_its_own_library(out / name)
    assert cells == [f"'{key}" for key in keys[:8]] + keys[8:]
    again = storage.import_vectors(store, "again", out / name).table
    assert list(again) == keys and again.get(keys).tolist() == rows.tolist()


def test_a_row_named_total_comes_back(store, out):
    table = filled(store, ["a", "b", "total"], np.float32([[1, 2], [2, 1], [3, 3]]))
    for name in ("w.csv", "w.tsv", "w.vec"):
        storage.export_vectors(table, out / name)
        assert list(storage.import_vectors(store, name, out / name).table) == ["a", "b", "total"]


@pytest.mark.parametrize("name", ["w.npy", "w.npz", "w.safetensors"])
def test_a_matrix_is_in_the_order_of_its_integer_keys(store, out, rng, monkeypatch, name):
    monkeypatch.setattr("storage.vectors.exporting._BATCH_VALUES", 30)
    keys, rows = np.r_[rng.permutation(50), 50:100], rng.normal(size=(100, 4)).astype(np.float32)
    storage.export_vectors(filled(store, keys, rows[keys]), out / name)
    if name == "w.npy":
        found = np.loadtxt(out / "w.keys.txt"), np.load(out / name)
    else:
        found = list(opened_by_its_own_library(out / name))
    assert found[0].tolist() == list(range(100)) and found[1].tolist() == rows.tolist()


def test_a_name_that_cannot_be_honoured_is_not_passed_over(store, out):
    table = filled(store, ["a"], np.ones((1, 2)))
    for name in ("w.h5", "w.json.gz", "w.vce"):
        with pytest.raises(ValueError, match="files cannot be written.*`format`"):
            storage.export_vectors(table, out / name)
    assert not list(out.iterdir())
    with pytest.raises(ValueError, match="leave .gz off"):
        storage.export_vectors(table, out / "w.parquet.gz")


@pytest.mark.parametrize("name", ["w.vec", "w.npy", "w.bin.gz"])
def test_a_refused_export_leaves_the_old_file_and_nothing_else(store, out, name):
    (out / name).write_text("old")
    with pytest.raises(ValueError, match=r"cannot hold the key 'a\\nb'"):
        storage.export_vectors(filled(store, ["fine", "a\nb"], np.ones((2, 2), np.float32)), out / name)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "old"}


def test_what_cannot_be_written_is_named(store, out):
    table = filled(store, ["a"], np.ones((1, 2)))
    with pytest.raises(ValueError, match="holds float32"):
        storage.export_vectors(table, out / "w.bin")
    with pytest.raises(ValueError, match="format must be one of .*'json'"):
        storage.export_vectors(table, out / "w", format="json")
    with pytest.raises(ValueError, match="not a regular file"):
        storage.export_vectors(table, out)
    with pytest.raises(FileNotFoundError, match="absent"):
        storage.export_vectors(table, out / "absent" / "w")


def test_an_empty_table_needs_a_header(store, out):
    table = store.table("words", dim=3)
    for name in ("w.vec", "w.bin", "w.npy", "w.csv", "w.parquet", "w.npz", "w.safetensors"):
        storage.export_vectors(table, out / name)
        report = storage.import_vectors(store, name, out / name)
        assert (report.rows, report.dim) == (0, 3)
    with pytest.raises(ValueError, match="empty table"):
        storage.export_vectors(table, out / "w", format="glove")


@pytest.mark.parity
@pytest.mark.parametrize("name", ["w.vec", "w.bin", "w.bin.gz", "w.glove"])
def test_gensim_opens_an_export(store, out, rng, name):
    from gensim.models import KeyedVectors

    keys, rows = [f"слово{i}" for i in range(300)], rng.normal(size=(300, 20)).astype(np.float32)
    is_glove = name == "w.glove"
    storage.export_vectors(filled(store, keys, rows), out / name, format="glove" if is_glove else None)
    theirs = KeyedVectors.load_word2vec_format(str(out / name), binary="bin" in name, no_header=is_glove)
    assert len(theirs) == 300
    assert theirs[keys].tobytes() == rows.tobytes()
