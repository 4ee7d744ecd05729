import pytest

from nn.__main__ import main


def test_every_part_runs(capsys):
    assert main(["precompile", "--dtype", "float64"]) == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        "operators",
        "layers",
        "rules",
        "tables",
    ]


def test_an_unknown_part_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["precompile", "everything"])
    assert "no part named 'everything'" in capsys.readouterr().err
