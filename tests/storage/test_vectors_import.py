import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import sys
import tarfile
import threading
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

import storage
from storage.inputs.limits import LINE_BYTES
from storage.vectors.formats import MAX_DIM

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


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def npz(save=np.savez_compressed, **arrays):
    save(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def parquet(columns, metadata=None):
    pyarrow.parquet.write_table(
        pyarrow.table(columns, metadata=metadata), buffer := io.BytesIO(), compression="zstd"
    )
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


CSV = b'word,v1,v2,v3\nthe,0.5,-1.25,3\nof,0.001,2,-0.0\n",",7,8,9\n'
KEYS, ROWS = list(EXPECTED), np.float32(list(EXPECTED.values()))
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
    "tar": tarred({"README": b"x", "a/w.txt.gz": gzip.compress(CLEAN), "a/._w": b"x"}),
    "minus sign": CLEAN.replace(b"-", "\N{MINUS SIGN}".encode()),
    "csv": CSV,
    "csv without a header": CSV.partition(b"\n")[2],
    "csv with crlf and a mark": b"\xef\xbb\xbf" + CSV.replace(b"\n", b"\r\n"),
    "csv below a title": b"sep=,\nMy vectors,,,\n,,,\n" + CSV + b",,,\n",
    "csv files joined": CSV.replace(b"v1,v2,v3", b"0,1,2").replace(b"\nof", b"\nword,0,1,2\nof"),
    "csv with spaces": b'word, a, b, c\nthe, 0.5, -1.25, 3\nof, 0.001, 2, 0.0\n",", 7, 8, 9\n',
    "csv with an index": b',word,0,1,2\n0,the,0.5,-1.25,3\n1,of,0.001,2,0\n2,",",7,8,9\n',
    "csv reversed": b'v3,v2,v1,word\n3,-1.25,0.5,the\n0,2,0.001,of\n9,8,7,","\n',
    "decimal commas": b"the;0,5;-1,25;3,0;\nof;0,001;2;0;\n,;7;8;9;\n",
    "decimal commas and spaces": CLEAN.replace(b".", b",").replace(b"3", b"3,0"),
    "a list in a cell": b'text,embedding\nthe,"[0.5, -1.25, 3]"\nof,"[1e-3 2.\n 0. ]"\n",","[7,8,9]"\n',
    "commas after a tab": b"the\t0.5,-1.25,3\nof\t0.001,2,0\n,\t7,8,9\n",
    "pandas with tabs": b"\t0\t1\t2\n" + CLEAN.replace(b" ", b"\t"),
    "pandas with spaces": b" 0 1 2\n" + CLEAN,
    "R's write.table": b'"V1" "V2" "V3"\n"the" 0.5 -1.25 3\n"of" 0.001 2 0\n"," 7 8 9\n',
    "R's write.table without quotes": b"V1\tV2\tV3\n" + CLEAN.replace(b" ", b"\t"),
    "R's quotes without a header": b'"the" 0.5 -1.25 3\n"of" 0.001 2 0\n"," 7 8 9\n',
    "spaces after a comma": b'the,0.5 -1.25 3\nof,0.001 2 0\n",",7.0 8 9\n',
    "names formatted like values": CSV.replace(b"word,v1,v2,v3", b",0.00,1.00,2.00"),
    "one name formatted like values": CSV.replace(b"word,v1,v2,v3", b",0E+00,1,2"),
    "bars": CLEAN.replace(b" ", b"|"),
    "a count beside numbered columns": b'word,count,d0,d1,d2\nthe,9,0.5,-1.25,3\nof,8,0.001,2,0\n",",7,7,8,9\n',
    **{
        f"a cell such as {form}": (
            "word,embedding\n" + "".join(f'"{k}","{form.format(*row)}"\n' for k, row in EXPECTED.items())
        ).encode()
        for form in (
            "[np.float32({}), np.float32({}), np.float32({})]",
            "tensor([{}, {}, {}])",
            "tensor([[{}, {},\n {}]], device='cuda:0', grad_fn=<AddmmBackward0>)",
            "[tensor({}), tensor({}), tensor({}, dtype=torch.float64)]",
            "array([{}, {}, {}], dtype=float32)",
            "tf.Tensor([{} {} {}], shape=(3,), dtype=float32)",
            "[[{}, {}, {}]]",
            "({}, {}, {})",
        )
    },
    "npz": npz(vocab=KEYS, counts=[5, 4, 3], vectors=np.asfortranarray(ROWS)),
    "parquet of lists": parquet({"embedding": ROWS.tolist(), "word": KEYS}),
    "parquet of columns": parquet({**dict(zip("xyz", ROWS.T, strict=True)), "__index_level_0__": KEYS}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_ordinary_variations_read_like_a_clean_file(load, spelling):
    report = load(SPELLINGS[spelling])
    assert contents(report.table) == EXPECTED
    assert (report.rows, report.dim, report.duplicates) == (3, 3, 0)


@pytest.mark.parametrize("chunk", [90, 97, 131])
def test_blocks_may_end_anywhere(load, monkeypatch, chunk):
    monkeypatch.setattr("storage.inputs.text.BLOCK_BYTES", chunk)
    monkeypatch.setattr("storage.vectors.words.BLOCK_BYTES", chunk)
    expected = {f"é{n}": [n + 0.5, -1] for n in range(150)}

    def written(header, line):
        return header + "".join(line.format(key, *row) for key, row in expected.items())

    for content in (
        written("150 2\r\n", "{} {} {}\r\n\n").encode(),
        written("", "{} {} {}\n")[:-1].encode("utf-16"),
        written("word,vector\n", '{},"[{}\n {}]"\n').encode(),
        written("", "word,0,1\n{},{},{}\n").encode(),
        records(expected),
        records(expected, b""),
    ):
        assert contents(load(content).table) == expected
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
    keys += [b"a ", b" a", b"web 2.0s", b"1.5000", b"caf\xe9\0\xff", b"x" * 3000]
    lines = b"".join(b"%b %d 0.5\n" % (key, i) for i, key in enumerate(keys))
    report = load(header + lines, unicode_errors="surrogateescape")
    found = {key.encode("utf-8", "surrogateescape"): row for key, row in contents(report.table).items()}
    assert found == {key: [i, 0.5] for i, key in enumerate(keys)}


def test_keys_that_end_in_numbers_need_the_dimension(load):
    content = b"item 1 0.5 0.25\nitem 2.000 0.5 0.75\n"
    with pytest.raises(ValueError, match="line 2 .*more than 2 values.*`dim`"):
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
def test_a_wrong_count_is_refused_unless_it_is_ignored(load, declared, body):
    with pytest.raises(ValueError, match=f"holds 3 rows, but its header declares {declared:,}.*ignore_count"):
        load(b"%d 3\n" % declared + body)
    assert contents(load(b"%d 3\n" % declared + body, ignore_count=True).table) == EXPECTED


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
    monkeypatch.setattr("storage.vectors.named_arrays.BLOCK_BYTES", 50)
    array = np.arange(60).reshape(20, 3).astype(dtype, order)
    for content in (npy(array), gzip.compress(npy(array)), npz(rows=array), npz(np.savez, rows=array)):
        assert contents(load(content).table) == dict(enumerate(array.tolist()))


def test_arrays_take_their_keys_from_a_file(load, tmp_path):
    array, key_file = npy(np.array(list(EXPECTED.values()))), tmp_path / "vocab.txt"
    key_file.write_bytes(b"\xef\xbb\xbfthe\r\nof\r\n,\r\n\r\n")
    assert contents(load(array, key_file=key_file).table) == EXPECTED
    for lines in (2, 4):
        key_file.write_text("".join(f"k{i}\n" for i in range(lines)))
        with pytest.raises(ValueError, match=f"3 rows, but the key file has {lines} lines"):
            load(array, key_file=key_file)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_one_of_several_files_in_an_archive_must_be_chosen(load, pack):
    archive = pack({"50d.txt": b"a 1\n", "100d.txt": CLEAN})
    for options in ({}, {"member": "300d.txt"}):
        with pytest.raises(ValueError, match="holds '50d.txt', '100d.txt'"):
            load(archive, **options)
    assert contents(load(archive, member="100d.txt").table) == EXPECTED


@pytest.mark.parametrize("header", [b"", b"2 2\n"])
@pytest.mark.parametrize("between", [b"\t", b" "])
def test_a_tab_ends_a_key_that_ends_in_a_number(load, header, between):
    content = header + b"item 1\t0.5%b0.25\nitem 2\t0.5%b0.75\n" % (between, between)
    expected = {"item 1": [0.5, 0.25], "item 2": [0.5, 0.75]}
    assert contents(load(content).table) == expected
    assert contents(load(b"item 1,0.5,0.25\nitem 2,0.5,0.75\n").table) == expected
    assert contents(load(b"word\t0\t1\nitem 1\t0.5\t0.25\nitem 2\t0.5\t0.75\n").table) == expected


@pytest.mark.parametrize("keys", [["a|NOUN", "b|VERB"], ["user|17", "user|18"], ["a,1", "b,2"], ['"', '"a"']])
def test_delimiters_and_quotes_in_glove_keys_are_text(load, keys):
    content = "".join(f"{key} 0.5 0.25\n" for key in keys)
    assert contents(load(content.encode()).table) == {key: [0.5, 0.25] for key in keys}


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", "   "])
def test_a_matrix_without_keys_keeps_its_first_column(load, tmp_path, delimiter):
    np.savetxt(buffer := io.BytesIO(), ROWS, delimiter=delimiter)
    assert contents(load(buffer.getvalue()).table) == dict(enumerate(ROWS.tolist()))
    (tmp_path / "keys").write_text("\n".join(KEYS))
    assert contents(load(buffer.getvalue(), key_file=tmp_path / "keys").table) == EXPECTED


def test_the_dimension_says_whether_numbers_are_keys(load):
    assert contents(load(b"250.01 1 2\n401.9 3 4\n", dim=2).table) == {"250.01": [1, 2], "401.9": [3, 4]}
    assert contents(load(b"5,1,2\n6,3,4\n", dim=2).table) == {"5": [1, 2], "6": [3, 4]}
    assert contents(load(b"5,1,2\n6,3,4\n", dim=3).table) == {0: [5, 1, 2], 1: [6, 3, 4]}
    assert contents(load(b"5 0.5 2\n6 3 4\n").table) == {"5": [0.5, 2], "6": [3, 4]}


SUMMED = CSV + b"Total,7.50,8.75,12.00\n"
# Each has a file, a part of its refusal, and options with what they then give.
AMBIGUOUS = [
    (b"250.01 1 2\n401.9 3 4\n", "keys or values", {"dim": 2}, {"250.01": [1, 2], "401.9": [3, 4]}),
    (b"5,1,2\n6,3,4\n", "keys or values", {"key_type": "int"}, {5: [1, 2], 6: [3, 4]}),
    (b"1,0.5\n1,1.5\n", "keys or values", {"dim": 2}, {0: [1, 0.5], 1: [1, 1.5]}),
    (b"gene 0 1 2\na 0.5 1 2\n", "`header=True`", {"header": True}, {"a": [0.5, 1, 2]}),
    (b"gene 0 1 2\na 5 1 2\n", "`header=False`", {"header": False}, {"gene": [0, 1, 2], "a": [5, 1, 2]}),
    (b"land,1990,2000,2010\na,0.5,1,2\n", "`header=True`", {"header": True}, {"a": [0.5, 1, 2]}),
    (SUMMED, "'Total', is the sum.*`format`", {"format": "csv"}, EXPECTED | {"Total": [7.5, 8.75, 12]}),
    (b"a 1 2\nb 3 4\nSUM 4 6\n", "'SUM'", {"format": "glove"}, {"a": [1, 2], "b": [3, 4], "SUM": [4, 6]}),
    (b"word,n,x,y\na,90,0.5,1.5\n", "'n' may or may not", {"value_columns": ["x", "y"]}, {"a": [0.5, 1.5]}),
    (b"word,score,x\na,0.5,1.5\n", "'score' may or may not", {"dim": 2}, {"a": [0.5, 1.5]}),
    (b"word,mean,d0,d1\na,1.0,0.5,1.5\n", "'mean' may", {"value_columns": "d*"}, {"a": [0.5, 1.5]}),
    (b"id,word,d0,d1\n4,a,0.5,1.5\n", "'id', 'word' may hold", {"key_column": 1}, {4: [0.5, 1.5]}),
    (b"a 0.5\nb 0.5\nc 95 0.5\n", "line 3 .*`dim`", {"dim": 1}, {"a": [0.5], "b": [0.5], "c 95": [0.5]}),
    (b"a\t0.5\nb\tabout 0.5\n", "line 2 .*`dim`", {"dim": 1}, {"a": [0.5], "b\tabout": [0.5]}),
    (b"word,0\n,0.5\n,1.5\n,2.5\n", "most keys repeat", {"key_column": "word"}, {"": [0.5]}),
    (b"a|N,0.5\nb|V,1.5\n", "give the `delimiter`", {"delimiter": ","}, {"a|N": [0.5], "b|V": [1.5]}),
    (b"id,x\n1.2E+11,0.5\n", "a rounded number", {"key_type": "str"}, {"1.2E+11": [0.5]}),
    (b'id,x\n"1,205",0.5\n', "mark for thousands", {"key_type": "str"}, {"1,205": [0.5]}),
    (b"90 3\na 0.5", "declares 3 values.*`header=False`", {"header": False}, {"90": [3], "a": [0.5]}),
    (b"shop,x\n7.0,0.5\n8.0,1.5\n", "keys or values", {"key_column": "shop"}, {"7": [0.5], "8": [1.5]}),
    (
        parquet({"shop": [7.0, 8.0], "x": [0.5, 1.5]}),
        "keys or values",
        {"key_column": "shop"},
        {7: [0.5], 8: [1.5]},
    ),
    (b"gene,0.0,1.0,2.0\na,0.5,1,2\n", "may name the columns", {"header": True}, {"a": [0.5, 1, 2]}),
    (b"0.0,1.0,2.0\n-0.5,1,2\n", "may name the columns", {"header": True}, {0: [-0.5, 1, 2]}),
    (b"id,0.0,1.0\na,0.5,1\n", "may name the columns", {"header": False}, {"id": [0, 1], "a": [0.5, 1]}),
    (b"sku,0\na,0.5\n", "may name the columns", {"header": True}, {"a": [0.5]}),
    (b"sku,0,1\na,5,3\n", "may name the columns", {"header": False}, {"sku": [0, 1], "a": [5, 3]}),
    (b"word,x1,x2,y1\na,1,2,3\n", "'y1' may or may not", {"value_columns": "??"}, {"a": [1, 2, 3]}),
    (
        b"word,x,y\na,NA,0.5\nb,NA,1.5\nc,2.5,0.5\n",
        "'NA' is not a number",
        {"value_columns": "y"},
        {"a": [0.5], "b": [1.5], "c": [0.5]},
    ),
    (b"word;x\na;1.234\n", "thousands; give the `decimal`", {"decimal": ","}, {"a": [1234]}),
    (b"word;x\na;1,234\n", "thousands; give the `decimal`", {"decimal": "."}, {"a": [1234]}),
    (b"word,x\nc,0.5\n'a,b',1.5\n", "line 3 .*`quote`", {"quote": "'"}, {"c": [0.5], "a,b": [1.5]}),
    (b"by,me\nword,x\na,0.5\n", "line 2: 'x' is not a number", {"skip_lines": 1}, {"a": [0.5]}),
]


@pytest.mark.parametrize(("content", "message", "options", "expected"), AMBIGUOUS)
def test_an_ambiguous_file_is_refused_until_an_option_settles_it(load, content, message, options, expected):
    with pytest.raises(ValueError, match=message):
        load(content)
    assert contents(load(content, **options).table) == expected


@pytest.mark.parametrize("key", ["1.23457E+11", "1e+17", "9007199254740994.0", "1,000", "1.000", "777.0"])
@pytest.mark.parametrize("place", [0, 500])
def test_an_id_that_was_formatted_as_a_number_is_refused_wherever_it_is(load, key, place):
    keys = list(map(str, range(500)))
    keys.insert(place, key)
    content = ("item_id,x\n" + "".join(f'"{each}",0.5\n' for each in keys)).encode()
    with pytest.raises(ValueError, match="save the keys as text"):
        load(content)
    assert list(load(content, key_type="str").table) == keys


@pytest.mark.parametrize("dim", [20, 300])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [[], [["word", "vector"]]])
@pytest.mark.parametrize("count", [1, 30])
def test_vectors_that_numpy_has_wrapped_over_lines(load, rng, dim, delimiter, header, count):
    rows = {f"w{n}": rng.integers(-99, 99, dim) / 8 for n in range(count)}
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*header, *rows.items()])
    assert contents(load(text.getvalue().encode()).table) == {key: row.tolist() for key, row in rows.items()}


def test_two_numbered_columns_are_no_word2vec_header(load):
    assert contents(load(b"\t0\t1\na\t0.5\t1.5\n").table) == {"a": [0.5, 1.5]}
    assert contents(load(b"0\t1\n0.5\t1.5\n").table) == {0: [0.5, 1.5]}


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize("header", [[], [["word", "0", "1"]], [["", "0", "1"]]])
def test_what_the_csv_module_writes_is_read(load, rng, delimiter, header):
    keys = ["the", '"', "New York", "a,b", "c;d", "12", "é", *(f"w{n}" for n in range(200)), 'say "so"']
    expected = dict(zip(keys, (rng.integers(-99, 99, (len(keys), 2)) / 4 + 0.125).tolist(), strict=True))
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [*header, *([key, *row] for key, row in expected.items())]
    )
    assert contents(load(text.getvalue().encode()).table) == expected


@pytest.mark.parametrize("name", ["", "key", "word"])
@pytest.mark.parametrize(
    "names", [",0.0,1.0,2.0", "\t0.00\t1.00\t2.00", ";0,0;1,0;2,0", ",0E+00,1E+00,2E+00"]
)
def test_numbered_names_that_were_formatted_like_values_are_no_vector(load, name, names):
    row = names[0].join(["a", "0,5" if names[0] == ";" else "0.5", "1", "2"])
    assert contents(load(f"{name}{names}\n{row}\n".encode()).table) == {"a": [0.5, 1, 2]}


@pytest.mark.parametrize("delimiter", ",\t ")
@pytest.mark.parametrize("cell", ["", "n/a", "#DIV/0!", "about 0.5"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_faulty_cell_does_not_turn_values_into_keys(load, delimiter, cell, place):
    rows = [[str(first), "0.25", "0.75"] for first in (0.5, -1.5, 2.5, -3.5, 4.5)]
    rows[place][0] = cell
    with pytest.raises(ValueError, match=f"line {place + 1}"):
        load("\n".join(map(delimiter.join, rows)).encode())


@pytest.fixture
def keys_from(load, tmp_path):
    def keys_from(text, **options):
        (tmp_path / "keys").write_text(text)
        return list(load(npy(np.ones((2, 3))), key_file=tmp_path / "keys", **options).table)

    return keys_from


@pytest.mark.parametrize("layout", ["{}\n{}\n", "{} \n{} \n", "id\tcount\n{}\t5\n{}\t6\n"])
def test_ids_in_a_key_file_stay_ids(keys_from, layout):
    assert keys_from(layout.format("7.0", "8.0")) == ["7", "8"]
    assert keys_from(layout.format("7.0", "nan")) == ["7", "nan"]
    assert keys_from(layout.format("7.0", "tea")) == ["7.0", "tea"]
    for key in ("1.2E+11", "1.205", "9007199254740994.0"):
        with pytest.raises(ValueError, match="save the keys as text"):
            keys_from(layout.format(key, 7))
        assert keys_from(layout.format(key, 7), key_type="str") == [key, "7"]


def test_whole_lines_of_a_key_file_are_kept_when_asked_for(keys_from):
    assert keys_from("7.0\n8.0\n", key_column=0) == ["7.0", "8.0"]


@pytest.mark.parametrize("layout", ['"{}"', "{},", "{};;", '"{}",'])
@pytest.mark.parametrize("header", [[], ["word"]])
@pytest.mark.parametrize("keys", [["tea", "New York"], ["7", "8"]])
def test_a_key_file_that_was_saved_as_one_column_of_csv(keys_from, layout, header, keys):
    assert keys_from("\n".join(map(layout.format, header + keys))) == keys


@pytest.mark.parametrize(
    ("lines", "firsts"), [(["tea", '"salt,fine"'], ["tea", "salt,fine"]), (["a,b", "c,d"], ["a", "c"])]
)
def test_lines_of_a_key_file_that_may_be_csv_are_refused(keys_from, lines, firsts):
    with pytest.raises(ValueError, match="quotes; give the `key_column`"):
        keys_from("\n".join(lines))
    assert keys_from("\n".join(lines), key_column=1) == firsts
    assert keys_from("\n".join(lines), key_column=0) == lines


def test_a_comma_in_a_name_is_no_delimiter(keys_from):
    assert keys_from("Paris, France\nRome, Italy\n") == ["Paris, France", "Rome, Italy"]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("place", [0, 700_000, -1])
def test_damage_anywhere_in_a_large_npz_is_found(load, order, place):
    rows = np.zeros((3000, 500), np.float32, order)
    rows.flat[place] = 7
    content = npz(np.savez, rows=rows)
    assert len(load(content).table) == 3000
    with pytest.raises(ValueError, match="fails its checksum"):
        load(content.replace(np.float32(7).tobytes(), np.float32(6).tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        load(content.replace(b"(3000, 500)", b"(2000, 500)"))


def test_the_word_total_is_a_key(load):
    assert contents(load(CSV + b"Total,1,2,3\n").table) == EXPECTED | {"Total": [1, 2, 3]}


def test_a_column_that_is_not_there_and_an_id_that_is_no_integer(load):
    with pytest.raises(ValueError, match="no column 'name'"):
        load(CSV, key_column="name")
    with pytest.raises(ValueError, match="'007' is not a 64-bit integer"):
        load(b"id,0\n" + b"".join(b"%d,0.5\n" % n for n in range(200)) + b"007,0.5\n")


def test_ids_that_pandas_made_floats_stay_ids(load):
    ids, rows = [7.0, 12345678901.0], [[0.5], [1.5]]
    for content in (
        b"id,x\n7.0,0.5\n12345678901.0,1.5\n",
        parquet({"id": ids, "v": rows}),
        npz(ids=ids, v=rows),
    ):
        assert contents(load(content).table) == {7: [0.5], 12345678901: [1.5]}
    assert list(load(b"user_id,x\n7.0,0.5\n8.0,1.5\n").table) == ["7", "8"]
    assert list(load(b"7.0\t0.5\n8.0\t1.5\n", dim=1).table) == ["7", "8"]
    assert contents(load(b"401.9\t0.5 1.5\n250.1\t2.5 3\n", dim=2).table) == {
        "401.9": [0.5, 1.5],
        "250.1": [2.5, 3],
    }
    assert list(load(b"word,x\n7.0,0.5\n7,1.5\n").table) == ["7.0", "7"]
    with pytest.raises(ValueError, match="not an exact whole number"):
        load(parquet({"id": [2.0**60], "v": [[0.5]]}))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("king \nqueen \napple \n", None),
        ("word\tcount\nking\t90\nqueen\t70\napple\t20\n", None),
        ("Rank\tLemma\n1\tking\n2\tqueen\n3\tapple\n", None),
        (',token,kind\n0,king,a\n1,"queen",b\n2,apple,c\n', None),
        ("word\nking\nqueen\napple\n", "word"),
        ("king\t90\nqueen\t70\napple\t20\n", 1),
        ("0,king\n1,queen\n2,apple\n", 2),
        ("king|90\nqueen|70\napple|20\n", 1),
        ("king 90\nqueen 70\napple 20\n", 1),
        ("word,label\na,king\nb,queen\nc,apple\n", "label"),
    ],
)
def test_a_key_file_may_have_a_header_and_columns(load, tmp_path, text, column):
    (path := tmp_path / "keys").write_text(text)
    for content in (npy(ROWS), b"0.9\t0.1\n0.8\t0.3\n0.2\t1.5\n"):
        assert list(load(content, key_file=path, key_column=column).table) == ["king", "queen", "apple"]
    if column:
        with pytest.raises(ValueError, match="`key_column`"):
            load(npy(ROWS), key_file=path)
    if text.count("\n") == 3:
        assert list(load(npy(ROWS), key_file=path, key_column=0).table) == text.splitlines()


@pytest.mark.parametrize("name", ["word", "city name"])
@pytest.mark.parametrize("keys", [["Rome", "New York", "Oslo"], ["San Jose", "New York", "Paris, TX"]])
def test_keys_below_a_single_name_keep_their_spaces(load, tmp_path, name, keys):
    with open(path := tmp_path / "keys", "w", newline="") as file:
        csv.writer(file).writerows(zip([name, *keys]))
    assert list(load(npy(ROWS), key_file=path, key_column=name).table) == keys


def test_an_unknown_binary_format_is_refused_without_its_bytes(load, rng):
    with pytest.raises(ValueError, match=r"binary data of an unknown format.*store.import_rows") as raised:
        load(rng.normal(size=(6, 8)).astype(np.float32).tobytes())
    assert str(raised.value).isascii() and "\\" not in str(raised.value)


def test_evenly_spaced_row_labels_of_pandas_are_keys(load):
    index = json.dumps({"index_columns": [{"kind": "range", "start": 100, "stop": 104, "step": 2}]})
    assert contents(load(parquet({"v": [[1.0], [2.0]]}, {"pandas": index})).table) == {100: [1], 102: [2]}


def test_parquet_without_pyarrow_names_the_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"threadgrad\[parquet\]"):
        load(SPELLINGS["parquet of lists"])


def test_one_matrix_of_a_model_in_bfloat16(load):
    content = safetensors.numpy.save({"words": np.uint16([[0x3F80, 0xC020]]), "other": ROWS})
    size = int.from_bytes(content[:8], "little") + 1
    content = size.to_bytes(8, "little") + content[8:].replace(b"U16", b"BF16")
    assert contents(load(content, member="words").table) == {0: [1, -2.5]}


def test_the_encoding_of_keys(load):
    texts = b"caf\xe9,0.5\n", b"1 1\ncaf\xe9 0.5\n", b"1 1\ncaf\xe9 " + np.float32(0.5).tobytes()
    columns = {"key": [b"caf\xe9"], "v": [[0.5]]}
    for content in (*texts, npz(**columns), parquet(columns)):
        with pytest.raises(
            ValueError, match="0xe9 after 'caf' is not utf-8 text; give the file's `encoding`"
        ):
            load(content)
        assert list(load(content, encoding="cp1252").table) == ["café"]
        assert list(load(content, unicode_errors="surrogateescape").table) == ["caf\udce9"]
    with pytest.raises(ValueError, match="`encoding`"):  # The kernel reads this line, far below the sample.
        load(b"".join(b"w%d 0.5\n" % n for n in range(200)) + b"caf\xe9 0.5\n")
    for name in ("klingon", "hex", ""):  # Python knows "hex", but it gives no text.
        with pytest.raises(ValueError, match=f"the encoding '{name}' is unknown"):
            load(b"74686520302e35", encoding=name)


def test_a_pipe_can_be_read(store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(gzip.compress(CLEAN),))
    writer.start()
    assert contents(storage.import_vectors(store, "words", pipe).table) == EXPECTED
    writer.join()


FAULTS = {
    "the file is empty": b" \n",
    "'Total', is the sum": b",0,1\na,0.5,0.5\nb,0.25,1.5\nTotal,0.75,3\n",
    "line 4: expected 3 values, found 2": CLEAN + b"x 1 2\n",
    "line 2: expected 3 values, found 1": b"4 3\nx 1\n" + CLEAN,
    "line 4 .*more than 3 values": CLEAN + b"x 0.1234 1 2 3\n",
    "line 4: '0,5' is not a number": CLEAN + b"x 1 0,5 2\n",
    "line 4: '1_0' is not a number": CLEAN + b"x 1 1_0 2\n",
    "line 4: '1e' is not a number": CLEAN + b"x 1 1e 2\n",
    "line 4: '-.' is not a number": CLEAN + b"x 1 -. 2\n",
    "line 4: '1e39' is too large for float32": CLEAN + b"x 1 1e39 2\n",
    "a web page": b"<html>\n<p>Not found</p>\n",
    "holds 0 rows, but its header declares 3": b"3 3\n",
    "record 3 is incomplete": records(EXPECTED)[:-5],
    "damaged or cut short": gzip.compress(CLEAN)[:-6],
    "damaged or cut short .Compressed": bz2.compress(CLEAN)[:-6],
    "damaged or cut short .CRC": gzip.compress(CLEAN)[:-8] + bytes(8),
    "fails its checksum": npz(np.savez, rows=np.full((2, 2), 7, "u1")).replace(b"\7" * 4, b"\7\7\7\6"),
    "zip archive is damaged": zipped({"w.txt": CLEAN})[:-30],
    "damaged or cut short .CRC check": tarred({"w": CLEAN})[:-8] + bytes(8),
    "tar header is longer than the limit": tarred({"w" * (2 << 20): CLEAN}),
    "limit of 10,000 members": tarred({f".{n}": b"" for n in range(10_001)}),
    "line 2: 'n/a' is not a number": CSV.replace(b"0.5", b"n/a"),
    "line 1: 'n/a' is not a number": b"n/a,0.5\n-0.5,0.5\n1.5,0.5\n",
    "line 5 .*expected 4 cells .*found 5; put quotes": CSV + b"a,b,1,2,3\n",
    "line 5 .*expected 4 cells .*found 3": CSV + b"a,1,2\n",
    "line 5 .*a quotation mark is unmatched": CSV + b'"a,1,2,3\nb,1,2,3\n',
    "line 5 .*a row is longer than the limit": CSV + b'"%b\n",' % (b"a" * 1000) * 5000,
    "line 5 .*each is a whole row": CSV + b'",1,2,3\n",1,2,3\n',
    "line 5 .* cell too long": CSV + b'"""%b",1,2,3\n' % (b"a" * 2**21),
    "line 3: expected 2 values, found 1": b"a\t1.5\t2\nb\t1.5\t2\nitem 7\t2\n",
    "'.0.5.' is not a number": b"a\t(0.5)\t1.5\nb\t(0.5)\t1.5\nc\t0.5\t1.5\n",
    "'1,234' the ',' may mark decimals or thousands": b"a;1,234;1.5\nb;2.5;1.5\n",
    "dimension is 65,537": b"a" + b",0.5" * (MAX_DIM + 1),
    "dimension is 65,537;": parquet({"v": [np.zeros(MAX_DIM + 1)]}),
    "'v' differ in length": parquet({"v": [[1.0], [1.0, 2.0, 3.0]]}),
    "a key is missing": parquet({"key": ["a", None], "v": [[1.0], [2.0]]}),
    "'a', 'b' all hold vectors; choose one": parquet({"a": [[1.0]], "b": [[1.0]]}),
    "Parquet file is damaged": SPELLINGS["parquet of lists"][:-9],
    "parquet file cannot be read from a pipe or archive": gzip.compress(SPELLINGS["parquet of lists"]),
    "type object; save them with astype": npz(words=np.array(KEYS, object), vectors=ROWS),
    "3 rows, but 'words' has the shape .2,.": npz(words=KEYS[:2], vectors=ROWS),
    "matrices are 'a', 'b': choose one": npz(a=ROWS, b=ROWS),
    "may be quantised": safetensors.numpy.save({"w": np.ones((2, 2), np.int8)}),
    "damaged or cut short: it has": safetensors.numpy.save({"w": ROWS})[:-1],
    "safetensors header declares .* limit": (1 << 30).to_bytes(8, "little") + b"{",
    "PyTorch checkpoint": zipped({"archive/data.pkl": b""}),
    "a spreadsheet or an Office document; save it as CSV": zipped({"xl/workbook.xml": b""}),
    "an HDF5 file": b"\x89HDF\r\n\x1a\n",
    "this is JSON": json.dumps({"a": [0.5, 1]}, indent=1).encode(),
    "this is JSON;": b'{"word": "a", "vector": [0.5, 1.5, 1]}\n',
    "rows are sparse": b"2 900\nfog 4:0.25 17:1.5\nfen 9:0.75\n",
    "fastText model.* .vec file": gzip.compress(b"\xba\x16\x4f\x2f\x0c\0\0\0" + bytes(50)),
    "this is a plain pickle": pickle.dumps(EXPECTED, 4),
    "dimension is 65,537; it must be from 1 to 65,536": b"1 %d\n" % (MAX_DIM + 1),
    "dimension is 0": b"1 0\na\n",
    "line 1 is longer than the limit": gzip.compress(b"a" * 2 * LINE_BYTES),
    "line 4 is longer than the limit": gzip.compress(CLEAN + b"a" * LINE_BYTES + b" 1 2 3\n"),
    "record 4 is longer than the limit": gzip.compress(records(EXPECTED) + b"a" * 2 * LINE_BYTES),
    "expected a 2-D array.*float64 .3,.": npy(np.zeros(3)),
    "expected a 2-D array.*object": npy(np.zeros((1, 1), object)),
    "needs 64 bytes of float64, but 63": npy(np.zeros((4, 2)))[:-1],
    "cut short: it ends after": gzip.compress(npy(np.zeros((5, 2), order="F"))[:-1]),
    "cut short: it has 20 bytes": npy(np.zeros((4, 2)))[:20],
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


def test_any_zeroed_byte_of_a_parquet_footer_is_harmless_or_refused(load):
    content, refused = SPELLINGS["parquet of lists"], 0
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for place in range(start, start + 200):
        try:
            assert contents(load(content[:place] + b"\0" + content[place + 1 :]).table) == EXPECTED
        except ValueError:
            refused += 1
    assert refused


def test_an_interrupted_import_leaves_no_table(tmp_path, monkeypatch):
    def interrupted(*arguments, **options):
        yield KEYS, ROWS
        raise KeyboardInterrupt

    monkeypatch.setattr("storage.vectors.words.read_text", interrupted)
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
