import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ag.native.jit import cache
from ag.native.jit.builtin import Integers, Matrix, Native
from ag.native.jit.fingerprint import fingerprint
from ag.native.jit.machine import ObjectCode

ROOT = Path(__file__).parents[2]
TANH = "import ag; print(round(ag.tanh(ag.Graph().constant(0.5)).item(), 4))"


def python(program, folder=ROOT, stderr=subprocess.PIPE, **variables):
    inherited = {name: x for name, x in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "PYTHONPATH")}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-B", "-c", program]
    done = subprocess.run(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.strip()


def cached(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("k_*")}


def test_one_operator_compiles_only_its_own_kernels_once_and_says_so_on_a_terminal(tmp_path):
    def on_a_terminal():
        screen, terminal = pty.openpty()
        assert python(TANH, stderr=terminal, NUMBA_CACHE_DIR=tmp_path) == "0.4621"
        os.write(terminal, b".")
        try:
            return os.read(screen, 1000).decode()
        finally:
            os.close(screen), os.close(terminal)

    assert python("import ag, nn, storage", NUMBA_CACHE_DIR=tmp_path) == "" and not cached(tmp_path)
    assert on_a_terminal().count("compiling kernels") == 1
    first = cached(tmp_path)
    assert sorted(path.name.split("_")[1] for path in first) == ["forward", "runrow"]
    assert on_a_terminal() == "." and cached(tmp_path) == first


def test_a_damaged_or_misplaced_file_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache.write("k_a", ObjectCode(b"code\n" * 20, ["malloc"]))
    assert cache.read("k_a") == (b"code\n" * 20, ["malloc"])
    (path,) = cached(tmp_path)
    data = path.read_bytes()
    path.with_name("k_b").write_bytes(data)
    assert cache.read("k_b") is None
    for damaged in (b"", data[:-1], data[:50] + b"X" + data[51:]):
        path.write_bytes(damaged)
        assert cache.read("k_a") is None


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "ag", tmp_path / "ag", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_the_home_folder_serves_where_the_package_cannot_be_written_and_neither_is_needed(copy):
    blocked = copy / "ag" / "native" / "jit" / "__pycache__"
    blocked.write_text("a file, so that no folder can be made here or below")
    assert python(TANH, copy, XDG_CACHE_HOME=blocked) == "0.4621" and not cached(copy)
    assert python(TANH, copy, XDG_CACHE_HOME=copy / "home") == "0.4621" and cached(copy / "home")


def test_kernels_are_compiled_from_a_zip_archive_and_with_numba_switched_off(copy):
    archive = shutil.make_archive(copy / "packed", "zip", copy, "ag")
    shutil.rmtree(copy / "ag")
    program = f"{TANH}; import numba; print('.zip' in ag.__file__, numba.config.DISABLE_JIT)"
    found = python(program, copy, PYTHONPATH=archive, NUMBA_DISABLE_JIT=1, XDG_CACHE_HOME=copy / "home")
    assert found.split() == ["0.4621", "True", "1"] and cached(copy / "home")


RULE = """
import sys, nn
from ag.native import jit

class Rule(nn.optim.Optimizer):
    def state(self, width):
        return {"mean": 2}

    @staticmethod
    def update(value, grad, mean):
        mean[:] = grad
        value[:1] = mean.sum()

compiled, usual = [], jit._compile
jit._compile = lambda function, *rest: compiled.append(function.__name__) or usual(function, *rest)
sys.unraisablehook = lambda found: print(found.exc_value)
for grad in [1.0, 2.0], [1.0, 2.0, 3.0]:
    param = nn.Param([0.0] * len(grad))
    param.accumulate_grad(grad)
    try:
        Rule(param).step()
    except RuntimeError:
        continue
    print(param.value)
print("Rule" in compiled)
"""


def test_a_rule_that_can_raise_is_cached_and_keeps_its_message(tmp_path):
    first, second = (
        python(RULE, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1).splitlines() for _ in range(2)
    )
    assert first[0] == "[3. 0.]" and "(2,)" in first[1] and "(3,)" in first[1]
    assert first[:2] == second[:2] and (first[2], second[2]) == ("True", "False")


def test_a_change_in_any_file_that_emits_instructions_changes_the_key(copy):
    program = "from ag.native.jit.fingerprint import fingerprint; from ag.kernels import gemm"
    program += "; print(fingerprint(gemm.gemm).digest)"
    keys = [python(program, copy), python(program, copy)]
    for name in ("gemm_tiles", "vectors", "intrinsics"):
        (path,) = copy.rglob(f"{name}.py")
        path.write_text(path.read_text() + "\nCHANGED = True\n")
        keys.append(python(program, copy))
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.mark.parametrize(
    "change",
    [
        ("2.0", "3.0"),
        ("x *", "x +"),
        ("LIMIT = 1", "LIMIT = 2"),
        ("A=4", "A=5"),
        ("p q", "q p"),
        ("r s", "s r"),
        ("slice(1, 2)", "slice(1, 3)"),
        ("{7, 8}", "{7, 9}"),
    ],
)
def test_a_change_in_a_helper_or_a_global_changes_the_key(change):
    source = """import collections, enum
LIMIT = 1
Kind = enum.IntEnum("Kind", dict(A=4))
Pair, PAIR = collections.namedtuple("Pair", "p q"), collections.namedtuple("Other", "r s")(1, 2)
def helper(x): return x * 2.0 + LIMIT + Kind.A.value + Pair(1, 2).p + PAIR.r
PART = slice(1, 2)
def kernel(x): return helper(x[PART]) in {7, 8}"""

    def key(text):
        scope = {}
        exec(text, scope)
        return fingerprint(scope["kernel"])

    assert key(source) == key(source) != key(source.replace(*change))


def test_code_without_index_checks_has_a_key_of_its_own():
    program = "from ag.native.jit.fingerprint import toolchain; print(toolchain())"
    assert python(program) != python(program, NUMBA_BOUNDSCHECK=0)


def test_a_numba_without_the_parts_that_are_used_is_named():
    program = (
        "from numba.core import codegen\ndel codegen.CPUCodeLibrary._get_module_for_linking\n"
        "try: import ag\nexcept ImportError as error: print(error)"
    )
    assert "cannot use Numba" in python(program)


def test_calls_from_python_are_checked():
    @Native
    def total(rows: Matrix, picks: Integers, scale: float, negate: bool) -> tuple[float, int]:
        result = 0.0
        for i in range(len(picks)):
            result += rows[picks[i], 1]
        return -result * scale if negate else result * scale, len(picks)

    rows, picks, call = np.arange(6, dtype="f4").reshape(3, 2), np.array([2, 0]), total[np.dtype("f4")]
    assert call(rows, picks, 2, np.True_) == (-12.0, 2) and call(rows, picks.astype("q"), 0.5, False) == (
        3.0,
        2,
    )
    for wrong in (rows.T, rows.astype("f8"), rows.astype(">f4"), rows[0], rows.tolist()):
        with pytest.raises(TypeError, match="total.* takes"):
            call(wrong, picks, 1.0, False)
    for arguments in ((rows, picks, "1", False), (rows, picks, 1.0)):
        with pytest.raises(TypeError):
            call(*arguments)
