import pytest

import nn


@pytest.fixture(autouse=True)
def seeded():
    nn.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
