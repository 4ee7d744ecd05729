"""Runs each workload in a process of its own, with one compute thread on both sides unless it is for two cores."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys

from benchmarks import workloads
from benchmarks.harness import BY_NAME_ONLY, ON_TWO_CORES, WORKLOADS

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


def run_here(name: str) -> bool:
    passed = True
    try:
        for result in WORKLOADS[name]():
            verdict = {True: "ok", False: "MISSED", None: ""}[result.passed]
            print(f"{result.name:<26}{verdict:<8}{result.text}", flush=True)
            passed &= result.passed is not False
    except (ModuleNotFoundError, FileNotFoundError) as error:
        print(f"{name:<26}{'missing':<8}{error}", flush=True)
    return passed


def main() -> int:
    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--here", action="store_true", help="run in this process, as for a profiler")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"no workload named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    def run_apart(name: str) -> bool:
        command = [sys.executable, "-m", "benchmarks", "--here", name]
        if WORKLOADS[name] not in ON_TWO_CORES:
            return subprocess.run(command, env=os.environ | ONE_THREAD).returncode == 0
        defaults = {key: value for key, value in os.environ.items() if key not in ONE_THREAD}
        two = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        return subprocess.run(["taskset", "--cpu-list", two, *command], env=defaults).returncode == 0

    names = options.names or [name for name in WORKLOADS if WORKLOADS[name] not in BY_NAME_ONLY]
    passed = [(run_here if options.here else run_apart)(name) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
