"""A new process that imports the library and takes one small gradient."""

import os
import subprocess
import sys

from benchmarks.harness import compare, workload

OURS = """
import ag, nn
g = ag.Graph()
w = nn.Param([1.0, 2.0, 3.0])
g.backward(ag.tanh(g.constant([0.1, 0.2, 0.3]) * w).sum())
print(f"{w.grad.sum():.5f}")
"""

THEIRS = """
import torch
w = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
torch.tanh(torch.tensor([0.1, 0.2, 0.3]) * w).sum().backward()
print(f"{w.grad.sum():.5f}")
"""


@workload
def start():
    import torch  # noqa: F401 (to report it as missing)

    # Both sides start from bytecode, as installed packages do. The warm-up writes ours.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def running(program):
        return lambda: (
            subprocess.run(
                [sys.executable, "-c", program], env=environment, check=True, capture_output=True
            ).stdout
        )

    ours, theirs = running(OURS), running(THEIRS)
    assert ours() == theirs()
    yield compare("start", ours, theirs, peer="PyTorch", required=1.5, goal=3, rounds=5, seconds=0)
