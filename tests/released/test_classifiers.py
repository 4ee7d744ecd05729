"""Text classifiers of each version of the features answer as they did."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import storage
from nn.text import TextClassifier
from tests.released.classifiers import ASKED, train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("classifiers-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def assert_answers(model, expected):
    np.testing.assert_allclose(model.predict_proba(ASKED), expected, rtol=1e-5)
    np.testing.assert_allclose(model.predict_proba(ASKED * 9)[: len(ASKED)], expected, rtol=1e-5)


def test_saved_compressed_and_pickled_classifiers_give_their_probabilities(folder):
    answers = np.load(folder / "answers.npz")
    for name in "store", "int8":
        assert_answers(TextClassifier.load(folder / name), answers[name])
    assert_answers(pickle.loads((folder / "several.pickle").read_bytes()), answers["several"])


def test_a_finished_run_knows_its_texts_again(folder):
    with storage.Store(folder / "store") as store:
        assert_answers(train(store), np.load(folder / "answers.npz")["store"])
