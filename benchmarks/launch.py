"""Starts MPI jobs on this machine alone, for benchmarks and tests."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Ranks talk through shared memory, and mpiexec reaches them over the loopback interface.
LOCAL = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
# Between hosts they use libfabric. With UCX over TCP, the first messages of plain MPI programs often hang.
TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"}
MPICH = "-launcher fork -hosts 127.0.0.1 -iface lo"
OPEN_MPI = "--host localhost --map-by :OVERSUBSCRIBE --bind-to none --mca pml ob1 --mca btl self,sm"
# Open MPI's launcher listens on every interface that there is, so it gets a network with only the loopback.
OWN_NETWORK = ["unshare", "--map-current-user", "--keep-caps", "--net"]
OWN_NETWORK += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
# All that starts in these namespaces ends with them.
OWN_WORLD = ["unshare", "--map-root-user", "--net", "--mount-proc", "--pid", "--kill-child"]


@functools.cache
def launcher() -> list[str]:
    """The mpiexec beside this Python, of MPICH or of Open MPI, with the options that keep a job local."""
    program = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if program is None:
        raise FileNotFoundError("there is no mpiexec beside Python; install mpi4py, and mpich or openmpi")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return [program, *MPICH.split()] if "HYDRA" in version else [*OWN_NETWORK, program, *OPEN_MPI.split()]


def mpiexec(ranks: int, *arguments: object) -> dict:
    """The keywords for `subprocess` that run Python with these arguments on each rank."""
    return {
        "args": [*launcher(), "-n", str(ranks), sys.executable, *map(str, arguments)],
        "env": os.environ | LOCAL,
        "cwd": Path(__file__).parents[1],
        "text": True,
    }


def mpiexec_on_hosts(ranks: int, folder: Path, *arguments: object) -> dict:
    """As `mpiexec`, with each rank on a host of its own, over TCP. See hosts.sh for `folder`. It needs MPICH."""
    script = Path(__file__).with_name("hosts.sh")
    return mpiexec(ranks) | {
        "args": [*OWN_WORLD, *map(str, (script, ranks, folder, launcher()[0], sys.executable, *arguments))],
        "env": os.environ | TCP,
    }
