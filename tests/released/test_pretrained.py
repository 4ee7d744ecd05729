"""A Transformer that a release fine-tuned gives its logits, from its store, its folder and its adapter."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nn
import storage
from tests.pretrained.tiny import TEXTS
from tests.released.pretrained import LABELS, fit

pytestmark = pytest.mark.parity


@pytest.fixture(params=sorted(Path(__file__).parent.glob("pretrained-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def assert_is_tuned(classifier, folder):
    assert list(classifier.labels) == LABELS
    np.testing.assert_allclose(classifier.logits(TEXTS), np.load(folder / "logits.npy"), atol=1e-4)


def test_the_store_has_the_model_and_knows_that_its_run_is_finished(folder):
    with storage.Store(folder / "store") as store:
        assert_is_tuned(classifier := nn.pretrained.Classifier(folder / "base", store=store), folder)
        fit(classifier)
        assert_is_tuned(classifier, folder)


def test_the_saved_folder_and_the_adapter_load(folder):
    assert_is_tuned(nn.pretrained.Classifier(folder / "saved"), folder)
    nn.pretrained.load_adapter(
        classifier := nn.pretrained.Classifier(folder / "base", LABELS), folder / "adapter"
    )
    assert_is_tuned(classifier, folder)
