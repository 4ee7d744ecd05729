import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import storage
from storage.__main__ import main

VECTORS = "3 2\nking 1.0 0.0\nqueen 4.0 3.0\n\x1b[2J 0.0 1.0\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder where the store `db` has the table `words`."""
    monkeypatch.chdir(tmp_path)
    Path("w.vec").write_text(VECTORS)

    def cli(command, status=0):
        found, printed = main(command.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed.out + printed.err

    assert cli("import db words w.vec").startswith("3 rows of 2 values from a word2vec file")
    return cli


def test_info(cli):
    assert cli("info db").splitlines()[2].split()[:5] == ["words", "3", "2", "float32", "str"]
    assert json.loads(cli("info db --json"))["tables"]["words"]["rows"] == 3


def test_export_gives_back_the_imported_file(cli):
    assert cli("export db words again.vec") == "3 rows written to again.vec\n"
    assert Path("again.vec").read_text() == VECTORS


def test_nearest_shows_control_characters_as_text(cli):
    assert cli("nearest db words king") == "0.8000\tqueen\n0.0000\t'\\x1b[2J'\n"


def test_integer_keys(cli):
    np.save("rows.npy", np.eye(2))
    cli("import db rows rows.npy --dtype float16")
    assert cli("nearest db rows 0 -k 1") == "0.0000\t1\n"
    assert "integer keys, and 'king' is not one" in cli("nearest db rows king", 1)


def test_a_snapshot_follows_by_files_of_changes(cli):
    cli("import db other w.vec")
    assert cli("snapshot db copy --tables words --dtype int8 --no-state") == "commit 2 written to copy\n"
    for since, change in ((2, lambda t: t.put("prince", [1, 0])), (3, lambda t: t.delete("queen"))):
        with storage.Store("db") as store:
            change(store.table("words"))
        assert f"from commit {since} to {since + 1}" in cli(f"export-changes db {since}.bin --since {since}")
    assert "is at commit 2; export the changes since that one" in cli("apply-changes copy 3.bin", 1)
    assert "is not a file that export_changes wrote" in cli("apply-changes copy w.vec", 1)
    assert "there is no store at" in cli("apply-changes absent 2.bin", 1) and not Path("absent").exists()
    assert cli("apply-changes copy 2.bin 3.bin").endswith("3.bin applied; copy is at commit 4\n")
    assert cli("nearest copy words king") == "1.0000\tprince\n0.0000\t'\\x1b[2J'\n"
    assert [line.split()[:4] for line in cli("info copy").splitlines()[2:]] == [["words", "3", "2", "int8"]]


def test_a_wrong_count_names_its_option(cli):
    Path("short.vec").write_text("9 1\na 1\n")
    assert "--ignore-count imports" in cli("import db words short.vec --replace", 1)
    assert "the header declares 9" in cli("import db words short.vec --replace --ignore-count")


def test_options_for_columns(cli):
    Path("t.csv").write_text("gene,1,2,3,4\na,0.5,0,0,0\n")
    assert "give --header or --no-header" in cli("import db t t.csv", 1)
    assert cli("import db u t.csv --no-header --key-column 1 --value-columns 2 3").startswith("2 rows of 2")


def test_verify_finds_a_flipped_byte(cli):
    assert cli("verify db").startswith("intact; tables: 1, rows: 3")
    path = Path("db/data.mdb")
    path.write_bytes(path.read_bytes().replace(np.float32([4, 3]).tobytes(), np.float32([4, -3]).tobytes()))
    assert "checksum" in cli("verify db", 1)


def test_compact_shrinks_the_file(cli):
    with storage.Store("db") as store:
        store.table("big", dim=100).put(np.arange(10_000), np.ones((10_000, 100)))
        store.commit()
        store.delete_table("big")
    before = Path("db/data.mdb").stat().st_size
    assert "MiB before" in cli("compact db")
    assert Path("db/data.mdb").stat().st_size < before / 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info absent", "absent"),
        ("verify absent", "absent"),
        ("compact absent", "absent"),
        ("info w.vec", "w.vec"),
        ("import absent words absent.vec", "absent.vec: No such file"),
        ("import db words w.vec", "pass --replace"),
        ("import db other w.vec --dim 5", "dimension is 2, not 5"),
        ("import db other w.vec --key-file w.vec", "--key-file goes with a .npy"),
        ("export db other out.vec", "no table 'other', only ['words']"),
        ("nearest db words frog", "no key 'frog'"),
        ("nearest db words king -k -1", "k must not be negative"),
    ],
)
def test_a_failure_is_one_line_and_creates_nothing(cli, command, message):
    (line,) = cli(command, 1).splitlines()
    assert message in line
    assert sorted(path.name for path in Path().iterdir()) == ["db", "w.vec"]


def test_another_process_reads_beside_a_writer(cli, tmp_path):
    command = [sys.executable, "-m", "storage", "nearest", tmp_path / "db", "words", "king", "-k", "1"]
    with storage.Store("db") as store:
        store.table("words").put(["uncommitted"], [[1, 0]])
        assert subprocess.check_output(command, cwd=Path(__file__).parents[2]) == b"0.8000\tqueen\n"
