"""Starts MPI jobs on this machine alone, for benchmarks and tests."""

import os
import shutil
import sys
from pathlib import Path

# Ranks talk through shared memory, and mpiexec reaches them over the loopback interface.
LOCAL = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}


def mpiexec(ranks: int, *arguments: object) -> dict:
    """The keywords for `subprocess` that run Python with these arguments on each rank, under MPICH."""
    program = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if program is None:
        raise FileNotFoundError("there is no mpiexec beside Python; install the packages mpich and mpi4py")
    here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    return {
        "args": [program, *here, "-n", str(ranks), sys.executable, *map(str, arguments)],
        "env": os.environ | LOCAL,
        "cwd": Path(__file__).parents[1],
        "text": True,
    }
