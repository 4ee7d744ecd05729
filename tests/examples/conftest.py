import importlib
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path):
    """Runs an example in a new process, from another folder. Returns what it printed, or its complaint."""

    def run(name, *arguments, status=0):
        command = [sys.executable, str(EXAMPLES / f"{name}.py"), *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.fixture
def example_here(tmp_path, monkeypatch, capsys):
    """Like `example`, but in this process, which is quicker. A complaint is a SystemExit."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [f"{name}.py", "--quiet", *map(str, arguments)])
        module = importlib.import_module(name)
        module.cli.run(module.main)
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


@pytest.fixture
def figure():
    """The number that follows a title in what was printed."""
    return lambda printed, title: float(printed.split(f"{title}: ")[1].split()[0])
