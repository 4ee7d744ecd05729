import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ag

DATA = Path(os.environ.get("THREADGRAD_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip("the public data sets are absent; set THREADGRAD_DATA to their folder")
    return DATA


@pytest.fixture(scope="session")
def torch():
    import torch

    torch.set_num_threads(1)
    return torch


@pytest.fixture
def jumpy_threads():
    """Makes Python switch threads as often as it can, so that races show."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "torch" in item.fixturenames:
            item.add_marker(pytest.mark.parity)


@pytest.fixture
def num_threads():
    """`ag.set_num_threads`, until the test ends."""
    before = ag.get_num_threads()
    yield ag.set_num_threads
    ag.set_num_threads(before)
