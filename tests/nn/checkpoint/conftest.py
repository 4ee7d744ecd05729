import pytest


@pytest.fixture
def path(tmp_path):
    """A name that says nothing of the format."""
    return tmp_path / "checkpoint"
