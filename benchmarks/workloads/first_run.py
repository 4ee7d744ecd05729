"""What programs cost when they have to compile their kernels."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, limit, workload

ROOT = Path(__file__).parents[2]


def cold_and_warm(*arguments: str | Path) -> tuple[float, float]:
    """The seconds that Python takes with these arguments on an empty kernel cache, and on the one that it leaves."""
    with tempfile.TemporaryDirectory() as cache:

        def seconds() -> float:
            with tempfile.TemporaryDirectory() as folder:
                environment, start = os.environ | {"NUMBA_CACHE_DIR": cache}, time.perf_counter()
                command = [sys.executable, *arguments]
                subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
                return time.perf_counter() - start

        return seconds(), seconds()


@workload
def first_run() -> Iterator[Result]:
    """The README's program with a model of its own."""
    programs = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    cold, warm = cold_and_warm("-c", next(text for text in programs if "nn.Trainer(" in text))
    yield Result("first-run", f"{cold:.1f} s, and {warm:.1f} s for a later run")


@workload
def first_demo() -> Iterator[Result]:
    """How much longer the demo takes when it has to compile its kernels."""
    cold, warm = cold_and_warm(ROOT / "examples" / "classify.py", "--threads", "2")
    yield limit("first-demo", cold - warm, at_most=30, unit="s more")
    yield Result("warm demo", f"{warm:.1f} s")
