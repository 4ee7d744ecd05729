import os
import shutil
import subprocess
import sys
from pathlib import Path

import storage

HELPER = """
from storage.jit import kernel
@kernel
def answer():
    return {}
"""
CALLER = """
from storage.jit import kernel
from storage.helper import answer
@kernel
def ask():
    return answer()
"""
PROGRAM = "from storage.caller import ask; print(ask(), sum(ask._compiled.stats.cache_hits.values()))"


def run(program, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", program]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).split()


def tiny_package(folder):
    package = folder / "storage"
    package.mkdir()
    shutil.copy(Path(storage.__file__).with_name("jit.py"), package)
    for name, source in (("__init__", ""), ("helper", HELPER.format(1)), ("caller", CALLER)):
        (package / f"{name}.py").write_text(source)
    return package


def test_the_cache_is_used_and_never_stale(tmp_path):
    package = tiny_package(tmp_path)
    assert [run(PROGRAM, tmp_path) for _ in range(2)] == [["1", "0"], ["1", "1"]]
    (package / "helper.py").write_text(HELPER.format(2))
    assert run(PROGRAM, tmp_path) == ["2", "0"]


def test_a_damaged_cache_only_costs_a_compilation(tmp_path):
    cache = tiny_package(tmp_path) / "__pycache__"
    run(PROGRAM, tmp_path)
    for suffix in ("nbc", "nbi"):
        for file in cache.glob(f"*.{suffix}"):
            file.write_bytes(file.read_bytes()[:20])
        assert [run(PROGRAM, tmp_path) for _ in range(2)] == [["1", "0"], ["1", "1"]]


def test_kernels_run_where_no_folder_is_writable(tmp_path):
    blocked = tiny_package(tmp_path) / "__pycache__"
    blocked.write_text("a file, so that no folder can be made here or below")
    assert run(PROGRAM, tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == ["1", "0"]
