import functools
import json
import shutil

import pytest

import nn
from tests.pretrained import tiny


@pytest.fixture(autouse=True)
def seeded():
    nn.manual_seed(0)


@pytest.fixture(scope="session")
def model_of(torch, tmp_path_factory):
    """The folder of a small model, from the arguments of `tiny.write`. Tests share it, and must not change it."""

    @functools.cache
    def folder(family, task="", **settings):
        return tiny.write(tmp_path_factory.mktemp(family), family, task, **settings)

    return folder


@pytest.fixture
def changed(tmp_path_factory):
    """A copy of a model's folder, with more settings in one of its files."""

    def copy(folder, file="config.json", **settings):
        new = shutil.copytree(folder, tmp_path_factory.mktemp("changed"), dirs_exist_ok=True)
        old = json.loads((new / file).read_text()) if (new / file).exists() else {}
        (new / file).write_text(json.dumps(old | settings))
        return new

    return copy
