import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import threading
import zipfile
from decimal import Decimal

import numpy as np
import pytest

import storage
from storage.vectors import binary, streams
from storage.vectors.formats import MAX_DIM, MAX_LINE_BYTES

CLEAN = b"the 0.5 -1.25 3\nof 0.001 2 -0.0\n, 7 8 9\n"
EXPECTED = {"the": [0.5, -1.25, 3], "of": [np.float32(0.001), 2, 0], ",": [7, 8, 9]}


def contents(table):
    return {
        key: row.tolist() for keys, rows in table.batches(1000) for key, row in zip(keys, rows, strict=True)
    }


def records(vectors, end=b"\n"):
    rows = [key.encode() + b" " + np.array(row, "<f4").tobytes() + end for key, row in vectors.items()]
    return b"%d %d\n" % (len(rows), len(next(iter(vectors.values())))) + b"".join(rows)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo("words.txt")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def store(tmp_path):
    with storage.Store(tmp_path / "store") as store:
        yield store


@pytest.fixture
def load(store, tmp_path):
    def load(content, **options):
        (tmp_path / "vectors").write_bytes(content)
        return storage.import_vectors(store, "words", tmp_path / "vectors", **{"replace": True} | options)

    return load


SPELLINGS = {
    "clean": CLEAN,
    "header": b"3 3\n" + CLEAN,
    "trailing spaces": b"3 3 \n" + CLEAN.replace(b"\n", b"  \n"),
    "crlf": (b"3 3\n" + CLEAN).replace(b"\n", b"\r\n"),
    "cr": (b"3 3\n" + CLEAN).replace(b"\n", b"\r"),
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "byte-order mark and header": b"\xef\xbb\xbf3 3\n" + CLEAN,
    "utf-16": CLEAN.decode().encode("utf-16"),
    "tabs": (b"3 3\n" + CLEAN).replace(b" ", b"\t"),
    "aligned": CLEAN.replace(b" ", b"   "),
    "two spaces after the key": b"the  0.5 -1.25 3\nof  0.001 2 -0.0\n,  7 8 9\n",
    "blank lines": b"\n3 3\n\n" + CLEAN.replace(b"\n", b"\n \r\n\n"),
    "no last newline": CLEAN[:-1],
    "other spellings": b"the +.5 -125E-2 3.\nof 1e-3 0.02e+2 -0\n, 007 8.000000000000000000000 9e0\n",
    "binary": records(EXPECTED),
    "binary without newlines": records(EXPECTED, b""),
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:9]) + gzip.compress(CLEAN[9:]),
    "gzip twice": gzip.compress(gzip.compress(CLEAN)),
    "bz2": bz2.compress(CLEAN),
    "xz": lzma.compress(records(EXPECTED)),
    "zip": zipped({"a/": b"", "a/w.txt": CLEAN, "__MACOSX/a/._w.txt": b"x", "README.md": b"x"}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_variations_read_like_a_clean_file(load, spelling):
    report = load(SPELLINGS[spelling])
    assert contents(report.table) == EXPECTED
    assert (report.rows, report.dim, report.duplicates) == (3, 3, 0)


@pytest.mark.parametrize("chunk", [2, 6, 18])
def test_chunks_may_end_anywhere(load, monkeypatch, chunk):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(binary, "CHUNK_BYTES", chunk)
    for spelling in ("crlf", "blank lines", "no last newline", "utf-16", "binary", "binary without newlines"):
        assert contents(load(SPELLINGS[spelling]).table) == EXPECTED
    with pytest.raises(ValueError, match="line 7"):
        load(b"\n4 3\n" + CLEAN + b"\nshort 1\n")


@pytest.mark.parametrize("header", [b"", b"17 2\n"])
def test_any_bytes_can_be_a_key(load, header):
    keys = [
        b". . .",
        b"a\tb",
        b"a\xc2\xa0b",
        b"\xc2\xa0",
        b" ",
        b"  ",
        b"\t",
        b"",
        b"\xc2\x85",
        b"a\rb",
        b"a",
    ]
    keys += [b"a ", b" a", b"windows 95", b"1.5000", b"caf\xe9\0\xff", b"x" * 3000]
    report = load(header + b"".join(b"%b %d 0.5\n" % (key, i) for i, key in enumerate(keys)))
    found = {key.encode("utf-8", "surrogateescape"): row for key, row in contents(report.table).items()}
    assert found == {key: [i, 0.5] for i, key in enumerate(keys)}


def test_keys_that_end_in_numbers_need_the_dimension(load):
    content = b"item 1 0.5 0.25\nitem 2.000 0.5 0.75\n"
    with pytest.raises(ValueError, match="dimension is 2, but the lines have 3"):
        load(b"2 2\n" + content)
    assert contents(load(content, dim=2).table) == {"item 1": [0.5, 0.25], "item 2.000": [0.5, 0.75]}


def test_two_integers_are_a_row_among_rows_of_one_value(load):
    assert contents(load(b"7 3\n8 0.5\n").table) == {"7": [3], "8": [0.5]}
    assert contents(load(b"1 1\n8 0.5\n").table) == {"8": [0.5]}
    assert contents(load(b"1 1\n8 0.5\n", format="glove").table) == {"1": [1], "8": [0.5]}


def test_the_first_duplicate_wins_and_the_rest_are_counted(load):
    report = load(b"5 3\n" + CLEAN + b"the 1 1 1\nthe 2 2 2\n")
    assert contents(report.table) == EXPECTED
    assert (report.rows, report.duplicates, report.declared) == (3, 2, 5)
    assert "duplicates left out: 2" in str(report)


@pytest.mark.parametrize("declared", [2, 10**15])
@pytest.mark.parametrize("body", [CLEAN, records(EXPECTED)[4:]])
def test_a_wrong_count_is_reported_and_every_row_is_read(load, declared, body):
    with pytest.warns(UserWarning, match=f"holds 3 rows, but its header declares {declared:,}"):
        assert contents(load(b"%d 3\n" % declared + body).table) == EXPECTED


def test_binary_values_may_look_like_text(load):
    vectors = {
        f"w{i}": np.frombuffer(row, "<f4").tolist() for i, row in enumerate([b"\n\n \n1 2\n", b" " * 8])
    }
    vectors["last"] = [1.0, 2.0]
    assert contents(load(records(vectors, b"")).table) == vectors


def test_values_that_are_not_finite_are_kept_and_counted(load):
    report = load(b"a nan 1\nb -inf Infinity\nc 1 2\n")
    assert report.not_finite == 2
    np.testing.assert_array_equal(report.table.get(["a", "b"]), [[np.nan, 1], [-np.inf, np.inf]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_are_rounded_as_python_rounds_them(load, rng, dtype):
    floats = rng.integers(0, 0x7F000000, 1500, np.uint32).view(np.float32)
    floats = np.concatenate([floats, rng.random(1500, np.float32)])
    ties = (floats.astype(float) + np.nextafter(floats, np.inf).astype(float)) / 2
    fields = [f"{Decimal(tie):.{digits}e}" for tie in ties for digits in (8, 15, 16, 17, 18, 40)]
    fields += [repr(x) for x in (rng.normal(size=3000) * 10.0 ** rng.integers(-50, 30, 3000)).tolist()]
    fields += [f"{x:.{digits}f}" for x in rng.normal(size=50) / 1000 for digits in range(30)]
    fields += ["1e-400", "0e99999", "-0.0", "3.4028235e38", "18446744073709551617", "9007199254740993"]
    content = "".join(f"{i} {field}\n" for i, field in enumerate(fields))
    table = load(content.encode(), dtype=dtype, key_type="int").table
    assert table.get(np.arange(len(fields))).tobytes() == np.array(list(map(float, fields)), dtype).tobytes()


def test_integer_keys(load):
    assert contents(load(b"-5 1 2\n18446744073709551615 3 4\n", key_type="int").table) == {
        -5: [1, 2],
        -1: [3, 4],
    }
    with pytest.raises(ValueError, match="'the' is not a 64-bit integer"):
        load(CLEAN, key_type="int")


def test_half_precision_refuses_to_overflow(load):
    assert load(CLEAN, dtype="float16").table.dtype == np.float16
    with pytest.raises(ValueError, match="row 4: 70000.0 is too large for float16"):
        load(CLEAN + b"big 1 70000 1\n", dtype="float16")


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<f2", "i1"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_are_keyed_by_row_number(load, monkeypatch, dtype, order):
    monkeypatch.setattr(binary, "CHUNK_BYTES", 50)
    array = np.arange(60).reshape(20, 3).astype(dtype, order)
    assert contents(load(gzip.compress(npy(array))).table) == dict(enumerate(array.tolist()))


def test_arrays_take_their_keys_from_a_file(load, tmp_path):
    array, key_file = npy(np.array(list(EXPECTED.values()))), tmp_path / "vocab.txt"
    key_file.write_bytes(b"\xef\xbb\xbfthe\r\nof\r\n,\r\n\r\n")
    assert contents(load(array, key_file=key_file).table) == EXPECTED
    for lines in (2, 4):
        key_file.write_text("".join(f"k{i}\n" for i in range(lines)))
        with pytest.raises(ValueError, match=f"3 rows, but the key file has {lines} lines"):
            load(array, key_file=key_file)


def test_one_of_several_files_in_a_zip_must_be_chosen(load):
    archive = zipped({"50d.txt": b"a 1\n", "100d.txt": CLEAN})
    for options in ({}, {"member": "300d.txt"}):
        with pytest.raises(ValueError, match="holds '50d.txt', '100d.txt'"):
            load(archive, **options)
    assert contents(load(archive, member="100d.txt").table) == EXPECTED


def test_a_pipe_can_be_read(store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(gzip.compress(CLEAN),))
    writer.start()
    assert contents(storage.import_vectors(store, "words", pipe).table) == EXPECTED
    writer.join()


FAULTS = {
    "the file is empty": b" \n",
    "line 4: expected a key and 3 values, found 2": CLEAN + b"x 1 2\n",
    "line 2: expected a key and 3 values, found 1": b"4 3\nx 1\n" + CLEAN,
    "line 4: more than 3 values": CLEAN + b"x 0.1234 1 2 3\n",
    "line 4: .* '0,5' is not a number": CLEAN + b"x 1 0,5 2\n",
    "line 4: .* '1_0' is not a number": CLEAN + b"x 1 1_0 2\n",
    "line 4: .* '1e' is not a number": CLEAN + b"x 1 1e 2\n",
    "line 4: .* '-.' is not a number": CLEAN + b"x 1 -. 2\n",
    "line 4: '1e39' is too large for float32": CLEAN + b"x 1 1e39 2\n",
    "expected a key and then numbers.*<html>": b"<html>\n<p>Not found</p>\n",
    "declares 3 rows, but none follow": b"3 3\n",
    "record 3 .* is incomplete": records(EXPECTED)[:-5],
    "damaged or cut short": gzip.compress(CLEAN)[:-6],
    "damaged or cut short .Compressed": bz2.compress(CLEAN)[:-6],
    "damaged or cut short .CRC": gzip.compress(CLEAN)[:-8] + bytes(8),
    "zip archive is damaged": zipped({"w.txt": CLEAN})[:-30],
    "tar archive": tarred(CLEAN),
    "fastText model.* .vec file": gzip.compress(b"\xba\x16\x4f\x2f\x0c\0\0\0" + bytes(50)),
    "this is a pickle": pickle.dumps(EXPECTED, 4),
    "dimension is 65,537; it must be from 1 to 65,536": b"1 %d\n" % (MAX_DIM + 1),
    "dimension is 0": b"1 0\na\n",
    "a line is longer than the limit": gzip.compress(b"a" * 2 * MAX_LINE_BYTES),
    "line is longer than the limit": gzip.compress(CLEAN + b"a" * MAX_LINE_BYTES + b" 1 2 3\n"),
    "record 4 is longer than the limit": gzip.compress(records(EXPECTED) + b"a" * 2 * MAX_LINE_BYTES),
    "expected a 2-D array.*shape .3,.": npy(np.zeros(3)),
    "expected a 2-D array.*object": npy(np.zeros((1, 1), object)),
    "does not hold the 4 rows": npy(np.zeros((4, 2)))[:-1],
    "does not hold the 5 rows": npy(np.zeros((5, 2), order="F"))[:-1],
    "header cannot be read": npy(np.zeros((4, 2)))[:20],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_file_is_named_and_changes_nothing(store, load, message):
    load(b"old 1 2\n")
    with pytest.raises(ValueError, match=f"vectors: .*{message}"):
        load(FAULTS[message])
    assert contents(store.table("words")) == {"old": [1, 2]}


def test_damage_is_never_a_crash(load, rng, recwarn):
    outcomes = set()
    for content in [bytearray(SPELLINGS[name]) for name in SPELLINGS for _ in range(8)]:
        content[rng.integers(len(content))] = rng.choice(list(b"\0\n\r\t -.e9\xff"))
        try:
            outcomes.add(load(content).rows <= 4)
        except ValueError as error:
            outcomes.add("refused" if "vectors: " in str(error) else str(error))
    assert outcomes == {True, "refused"}


def test_an_interrupted_import_leaves_no_table(tmp_path, monkeypatch):
    def interrupted(stream):
        yield CLEAN, len(CLEAN)
        raise KeyboardInterrupt

    monkeypatch.setattr("storage.vectors.text.whole_lines", interrupted)
    (tmp_path / "vectors").write_bytes(CLEAN)
    with storage.Store(tmp_path / "store") as store, pytest.raises(KeyboardInterrupt):
        storage.import_vectors(store, "words", tmp_path / "vectors")
    with storage.Store(tmp_path / "store") as store:
        assert "words" not in store


def test_an_existing_table_is_replaced_only_if_asked(store, load):
    load(CLEAN)
    with pytest.raises(ValueError, match="replace"):
        load(b"new 1 2\n", replace=False)
    assert contents(store.table("words")) == EXPECTED


def test_progress_is_shown_when_asked(load, capsys):
    load(CLEAN)
    assert capsys.readouterr().err == ""
    load(CLEAN, progress=True)
    assert "vectors:" in capsys.readouterr().err


def test_a_real_fasttext_model_is_recognised(store, data):
    with pytest.raises(ValueError, match="fastText model.* .vec"):
        storage.import_vectors(store, "words", data / "vectors" / "crime-and-punishment.bin")


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("test_glove.txt", "glove"),
        ("word2vec_pre_kv_c", "word2vec"),
        ("lee_fasttext.vec", "word2vec"),
        ("crime-and-punishment.vec", "word2vec"),
        ("euclidean_vectors.bin", "word2vec-binary"),
    ],
)
def test_public_files_give_the_same_bits_as_gensim(store, data, name, format):
    from gensim.models import KeyedVectors

    path = data / "vectors" / name
    theirs = KeyedVectors.load_word2vec_format(
        path,
        binary=format == "word2vec-binary",
        no_header=format == "glove",
        unicode_errors="surrogateescape",
    )
    report = storage.import_vectors(store, "words", path)
    assert (report.format, report.rows) == (format, len(theirs))
    assert report.table.get(theirs.index_to_key).tobytes() == theirs.vectors.tobytes()
