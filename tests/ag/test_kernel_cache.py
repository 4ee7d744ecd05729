import os
import subprocess
import sys
from pathlib import Path

import pytest

from ag.native.specialize import fingerprint

ROOT = Path(__file__).parents[2]
TANH = "import ag; print(round(ag.tanh(ag.Graph().constant(0.5)).item(), 4))"


def python(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_one_operator_compiles_only_its_own_kernels_and_only_once(tmp_path):
    def cached():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    assert python("import ag, nn, storage", NUMBA_CACHE_DIR=str(tmp_path)) == ""
    assert not cached()
    assert python(TANH, NUMBA_CACHE_DIR=str(tmp_path)) == "0.4621"
    first = cached()
    assert sorted(path.name.split("_")[0] for path in first) == ["binding.forward", "executor.run"]
    python(TANH, NUMBA_CACHE_DIR=str(tmp_path))
    assert cached() == first


def test_it_runs_where_no_folder_is_writable():
    refuse = "import tempfile\ndef refuse(*a, **k): raise PermissionError\ntempfile.TemporaryFile = refuse\n"
    assert python(refuse + TANH) == "0.4621"


def test_a_damaged_cache_is_not_fatal(tmp_path):
    python(TANH, NUMBA_CACHE_DIR=str(tmp_path))
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert python(TANH, NUMBA_CACHE_DIR=str(tmp_path)) == "0.4621"


@pytest.mark.parametrize("change", [("2.0", "3.0"), ("x *", "x +"), ("LIMIT = 1", "LIMIT = 2")])
def test_a_change_in_a_helper_or_a_global_changes_the_cache_key(change):
    source = "LIMIT = 1\ndef helper(x): return x * 2.0 + LIMIT\ndef kernel(x): return helper(x)"

    def key(text):
        scope = {}
        exec(text, scope)
        return fingerprint(scope["kernel"])

    assert key(source) == key(source) != key(source.replace(*change))
